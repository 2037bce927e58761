"""How a check says that it has failed."""

from collections.abc import Callable


class ViolationError(AssertionError):
    """A promise was broken. A subclass carries the evidence by which a known fault is recognised."""


Report = Callable[[ViolationError], None]
"""Raises, unless the run is to go on after this violation."""
