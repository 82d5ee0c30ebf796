"""Escapes client-supplied text for logs and terminals."""


def escape_unprintable(text: str) -> str:
    """Escape line breaks, control sequences and every other unprintable character in `text`."""
    return text if text.isprintable() else "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
