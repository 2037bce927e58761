"""Optional parts of fogorch, whose libraries may not be installed."""

from collections.abc import Iterator
from contextlib import contextmanager

from fogorch.errors import FogorchError


@contextmanager
def needing(extra: str, purpose: str) -> Iterator[None]:
    """For a block of imports."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise FogorchError(
            f"{purpose} needs {error.name}, of the extra `{extra}`; in a clone, run pip install '.[{extra}]'"
        ) from None
