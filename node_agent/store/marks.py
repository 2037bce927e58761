"""A number that a node must not forget."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class StoredNumber:
    number: int
