"""The `config` commands: init, check and show."""

import os
from typing import Any

import click

from acsd.cli.options import json_option
from acsd.cli.output import print_json
from acsd.config.document import get_config_path
from acsd.errors import UserError
from acsd.resources import get_resource_path


@click.group(name="config")
def config_group() -> None:
    """Create, validate or print the configuration."""


@config_group.command(name="init")
def init_config() -> None:
    """Create a configuration file that documents every setting."""
    path = get_config_path()
    if path.suffix.lower() == ".json":
        raise UserError(f"{path} would be parsed as JSON; set ACS_CONFIG to a .toml path")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600, exist_ok=False)
        path.write_bytes(get_resource_path("config.example.toml").read_bytes())
    except FileExistsError:
        raise UserError(f"{path} already exists and was not modified") from None
    except OSError as error:
        raise UserError(f"cannot write {path}: {error.strerror}") from None
    click.echo(f"Wrote {path}")


@config_group.command(name="check")
def check_config() -> None:
    """Validate the configuration."""
    from acsd.config.loading import ConfigSources

    sources = ConfigSources(os.environ)
    sources.load_config()
    click.echo(
        f"{sources.path} is valid." if sources.path.exists() else f"There is no {sources.path}; the defaults apply."
    )


@config_group.command(name="show")
@json_option
def show_config(as_json: bool) -> None:
    """Print every setting, with environment overrides applied and keys and headers masked."""
    from acsd.config.loading import ConfigSources

    tree = _mask_urls(ConfigSources(os.environ).load_config().model_dump(mode="json", exclude_none=True))
    if as_json:
        print_json(tree)
    else:
        import tomli_w

        click.echo(tomli_w.dumps(tree), nl=False)


def _mask_urls(tree: Any) -> Any:
    """Return `tree` with the credentials in each URL masked, whichever setting holds it."""
    from acsd.recall.redaction import mask_url

    if isinstance(tree, dict):
        return {key: _mask_urls(value) for key, value in tree.items()}
    if isinstance(tree, list):
        return list(map(_mask_urls, tree))
    return mask_url(tree) if isinstance(tree, str) else tree


COMMANDS = [config_group]
