"""Context window sizes learned from provider errors."""

from typing import NamedTuple

from acsd.store.connection import Connection


class Window(NamedTuple):
    """A model's context window size, and when it was learned."""

    tokens: int
    learned_at: float


def load_windows(db: Connection) -> dict[str, Window]:
    return {model: Window(tokens, learned_at) for model, tokens, learned_at in db.execute("SELECT * FROM windows")}


def save_window(db: Connection, model: str, window: Window) -> None:
    db.execute("INSERT OR REPLACE INTO windows VALUES (?, ?, ?)", (model, *window))
