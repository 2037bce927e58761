"""Reads Compose text from the form. It may come from anywhere, so it gets nothing of this machine.

It has no variables, and each key that would make the reader open a file is refused before that happens. The
keys are looked for after the reader's own parsing, interpolation and expansion, so no spelling hides one.
"""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from fogorch.client import Client, ComposeError, ComposeFile, InputError, NotFoundError
from fogorch.compose.node import Node
from fogorch.compose.project import load_compose
from fogorch.compose.reader import compose_in
from fogorch.compose.schema import PROJECT
from fogorch.compose.services import SECCOMP_FILE
from fogorch.compose.shapes import Scope
from fogorch.compose.source import quote
from fogorch.compose.values import Relative
from fogorch.compose.variables import Variables
from fogorch.spec.names import suggestion
from fogorch.spec.stack import Service


def read_form(text: str, name: str) -> ComposeFile:
    """Errors and warnings start with `line N:`."""
    with tempfile.TemporaryDirectory(prefix="fogorch-") as folder:
        path = Path(folder, "compose.yaml")
        path.write_bytes(text.encode(errors="surrogatepass"))
        try:
            compose = _read(path, name)
        except ComposeError as error:
            raise InputError(f"line {error.line}: {error.cause}") from None
    return replace(compose, warnings=tuple(each.replace(f"{path}:", "line ", 1) for each in compose.warnings))


def with_radars(compose: ComposeFile, radars: object) -> ComposeFile:
    """`radars` has levels by service and axis. They replace those of the text, and its other axes stay."""
    if not isinstance(radars, dict) or not all(map(_is_chart, radars.values())):
        raise InputError("radars must give a number for each service and axis")
    stack = compose.stack
    for name in sorted(radars.keys() - stack.services.keys()):
        raise InputError(f"there is no service {name[:80]!r}{suggestion(name, stack.services)}")

    def charted(service: Service) -> Service:
        levels = dict(sorted({**service.radar, **radars.get(service.name, {})}.items()))
        return replace(service, radar=levels)

    return replace(compose, stack=stack.with_services(charted))


def _is_chart(levels: object) -> bool:
    return isinstance(levels, dict) and all(isinstance(level, float) for level in levels.values())


def _read(path: Path, name: str) -> ComposeFile:
    root = load_compose(path)
    scope = Scope(path.parent, Variables({}))
    # The reader sets this one variable itself, and the name may be the text's own choice.
    name = name or _stated_name(root, scope)
    scope = replace(scope, variables=replace(scope.variables, values={"COMPOSE_PROJECT_NAME": name}))
    for what, node in _local_files(PROJECT.expand(scope.variables.interpolate(root), scope, "")):
        raise node.error(
            f"{what} would read from this machine, which pasted text may not; use `fogorch deploy FILE`"
        )
    compose = compose_in(root, name, {})
    if (stated := scope.variables.interpolate(root["name"]).text(name)) != name:
        text = f"the text is named {quote(stated)}, but goes to the stack {name}, which is in the Stack field"
        return replace(compose, warnings=(root["name"].place.say(text), *compose.warnings))
    return compose


def _stated_name(root: Node, scope: Scope) -> str:
    if name := scope.variables.interpolate(root["name"]).text(""):
        return name
    raise InputError("the stack needs a name: fill in the field, or give the text a 'name'")


def _local_files(model: Node) -> Iterator[tuple[str, Node]]:
    yield from (("'include'", entry) for entry in model["include"].items())
    for section in ("secrets", "configs"):
        yield from (("'file'", each["file"]) for each in model[section].mapping().values() if each["file"])
    for service in model["services"].mapping().values():
        yield from ((f"'{key}'", service[key]) for key in ("env_file", "label_file") if service[key].items())
        if service["extends"]["file"]:
            yield "'extends' with a 'file'", service["extends"]
        for mount in service["volumes"].items():
            if isinstance(mount["source"].value, Relative):
                yield "a relative mount", mount
        for option in service["security_opt"].items():
            if SECCOMP_FILE.match(option.text("")):
                yield "a seccomp profile", option


class StackExistsError(InputError):
    """The name is that of a stack whose present version the user has not agreed to replace."""


@dataclass(frozen=True, slots=True)
class ExistingStack:
    """A deploy sends `token` back, to say that the user has agreed to replace this very version."""

    stack: str
    version: int
    author: str
    token: str


def find_existing(client: Client, stack: str, zone: str) -> ExistingStack | None:
    """Uses the same look-up as a deploy: a stack may have no tasks, and `history` needs every zone."""
    try:
        state = client._records.look_up(stack, zone)
    except NotFoundError:
        return None
    if not state.signed or state.request.deleted:
        return None
    return ExistingStack(stack, state.request.counter, state.author, f"{state.signed.digest:x}")


def check_replacement(existing: ExistingStack | None, token: str) -> None:
    """Keeps the form from replacing a stack that the user has not chosen to replace."""
    if existing and existing.token != token:
        raise StackExistsError(
            f"the stack {existing.stack} exists; preview what would change in version {existing.version}, "
            "and agree to replace it"
        )
