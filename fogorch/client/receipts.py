"""What a change to a stack returns."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Receipt:
    """`copies` nodes had the change on disk when it was acknowledged. `digest` tells equal versions apart."""

    stack: str
    version: int
    digest: str
    changed: bool
    copies: int
    warnings: tuple[str, ...] = ()


def digest_text(digest: int) -> str:
    return f"{digest:016x}"
