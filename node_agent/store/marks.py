"""A number that a node stores, such as a fencing token or a purge number."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class StoredNumber:
    number: int
