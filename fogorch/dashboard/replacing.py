"""Keeps the form from replacing a stack that the user has not chosen to replace."""

from dataclasses import dataclass

from fogorch.client import Client, InputError, NotFoundError


class StackExistsError(InputError):
    """The name is that of a stack whose present version the user has not agreed to replace."""


@dataclass(frozen=True, slots=True)
class Existing:
    """A deploy sends `token` back, to say that the user has agreed to replace this very version."""

    stack: str
    version: int
    author: str
    token: str


def find_existing(client: Client, stack: str, zone: str) -> Existing | None:
    """By the look-up that a deploy makes: a stack may have no tasks, and `history` needs every zone."""
    try:
        state = client._records.look_up(stack, zone)
    except NotFoundError:
        return None
    if not state.signed or state.request.deleted:
        return None
    return Existing(stack, state.request.counter, state.author, f"{state.signed.digest:x}")


def check_replacement(existing: Existing | None, token: str) -> None:
    if existing and existing.token != token:
        raise StackExistsError(
            f"the stack {existing.stack} exists; preview what would change in version {existing.version}, "
            "and agree to replace it"
        )
