"""Quarantines a corrupt database. Under a budget the user must do that, because recorded spending is lost."""

import logging
from contextlib import suppress

from acsd.config.loading import get_database_path
from acsd.config.schema import Config
from acsd.errors import UserError
from acsd.store import backups, integrity
from acsd.store.connection import StoreError, get_suspect_marker_path

log = logging.getLogger(__name__)


def check_corruption(config: Config) -> str | None:
    """Return the corruption of a database marked as suspect, or None. Raise UserError if a budget depends on it."""
    path, corruption = get_database_path(config), None
    if get_suspect_marker_path(path).exists():
        with suppress(StoreError):
            corruption = integrity.find_corruption(path)
    if corruption and any(budget.action != "warn" for budget in config.budget.get_active_budgets().values()):
        raise UserError(
            f"the database {path} is damaged ({corruption}), so acsd cannot tell how much of your budgets is spent."
            " To start with every budget at zero, run `acsd stop` and move that file to another directory."
        )
    return corruption


def quarantine_corrupt_database(config: Config) -> bool:
    """Rename a corrupt database and return whether there was one. The caller must hold the state directory's lock."""
    path = get_database_path(config)
    if corruption := check_corruption(config):
        log.error(
            "the database is damaged (%s); it is kept as %s and a new one begins",
            corruption,
            backups.move_corrupt_database(path),
        )
    get_suspect_marker_path(path).unlink(missing_ok=True)
    return corruption is not None
