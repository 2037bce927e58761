"""Helpers for the text that people read."""


def counted(number: int, noun: str, plural: str = "") -> str:
    """Such as "1 link" or "3 links". Give `plural` for a noun that does not just take an s."""
    return f"{number} {noun if number == 1 else plural or noun + 's'}"


def printable(text: str) -> str:
    """Escapes control characters, so that the text stays on one line and cannot steer a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
