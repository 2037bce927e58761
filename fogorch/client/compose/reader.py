"""The steps from paths to a stack.

The first half does what Docker Compose does: load, interpolate, merge, complete. The second reads that model
into records, packs the files that travel, and forms groups.
"""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fogorch.client.compose.cargo import Cargo
from fogorch.client.compose.document import load_document
from fogorch.client.compose.envfiles import with_env_files
from fogorch.client.compose.groups import form_groups
from fogorch.client.compose.loader import load_files, merge_documents
from fogorch.client.compose.model import complete
from fogorch.client.compose.node import Node
from fogorch.client.compose.options import warn_of_ignored
from fogorch.client.compose.resolved import as_compose_prints
from fogorch.client.compose.services import read_service
from fogorch.client.compose.shapes import Scope
from fogorch.client.compose.source import Budgets, ComposeError, Place, Warnings, absolute, quote
from fogorch.client.compose.variables import Variables
from fogorch.core.errors import InputError
from fogorch.core.names import check_name, several
from fogorch.core.stack import Stack

PathName = str | os.PathLike[str]

FILE_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")
OVERRIDE_NAMES = tuple(
    f"{s}.override.{end}" for s in ("compose", "docker-compose") for end in ("yml", "yaml")
)

_NAME_VARIABLE = "COMPOSE_PROJECT_NAME"


@dataclass(frozen=True)
class ComposeFile:
    """Each warning is `file:line: text`. `resolved` is shaped like `docker compose config --format json`.

    `parcels` has the content of bundles and secrets, under the names that mounts give in `parcel`.
    """

    stack: Stack
    warnings: tuple[str, ...]
    resolved: Mapping[str, Any] = field(repr=False)
    parcels: Mapping[str, bytes] = field(default_factory=dict, repr=False)

    @property
    def name(self) -> str:
        return self.stack.name


def read_compose(
    paths: PathName | Sequence[PathName],
    *,
    name: str | None = None,
    environ: Mapping[str, str] | None = None,
    profiles: Iterable[str] = (),
    env_files: Iterable[PathName] = (),
) -> ComposeFile:
    """Reads a Compose file, those of a folder, or several, each merged into those before it.

    `env_files` take the place of `.env`. Anything wrong with a file is a `ComposeError`.
    """
    return _deployable(*_load(paths, name, environ, profiles, env_files))


def resolve_compose(
    paths: PathName | Sequence[PathName],
    *,
    name: str | None = None,
    environ: Mapping[str, str] | None = None,
    profiles: Iterable[str] = (),
    env_files: Iterable[PathName] = (),
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """`resolved` and the warnings. What would only stop a deploy is one of those, and no error."""
    model, scope = _load(paths, name, environ, profiles, env_files)
    obstacles: list[ComposeError] = []
    try:
        _deployable(model, scope, obstacles)
    except ComposeError as error:
        obstacles.append(error)
    for each in obstacles:
        scope.variables.warnings.add(Place(each.file, each.line), f"this cannot be deployed: {each.cause}")
    return as_compose_prints(model), tuple(scope.variables.warnings)


def load_compose(path: Path) -> Node:
    """One document, for `compose_in`."""
    return load_document(_files_of(path)[0])


def compose_in(root: Node, name: str | None, environ: Mapping[str, str]) -> ComposeFile:
    """`root` is a whole document, or a part of one."""
    folder = Path(root.place.file).parent
    variables = with_env_files(Variables(environ, Warnings(), Budgets()), (), folder)
    return _deployable(*_model([root], name, (), variables))


def _load(
    paths: PathName | Sequence[PathName],
    name: str | None,
    environ: Mapping[str, str] | None,
    profiles: Iterable[str],
    env_files: Iterable[PathName],
) -> tuple[Node, Scope]:
    given = _paths(paths)
    if not given:
        raise InputError("name at least one Compose file")
    with Place(str(given[0])).reading():
        is_folder = given[0].is_dir()
    variables = Variables(os.environ if environ is None else environ, Warnings(), Budgets())
    variables = with_env_files(variables, _paths(env_files), given[0] if is_folder else given[0].parent)
    if is_folder and (listed := variables.values.get("COMPOSE_FILE")):
        given[:1] = [given[0] / each for each in listed.split(os.pathsep)]
    files = [file for path in given for file in _files_of(path)]
    return _model(load_files(files, variables.budgets), name, profiles, variables)


def _paths(given: PathName | Iterable[PathName]) -> list[Path]:
    return [Path(given)] if isinstance(given, str | os.PathLike) else [Path(path) for path in given]


def _files_of(path: Path) -> list[Path]:
    with Place(str(path)).reading():
        if not path.is_dir():
            return [path]
        main, override = (
            [path / name for name in names if (path / name).exists()]
            for names in (FILE_NAMES, OVERRIDE_NAMES)
        )
    if not main:
        raise Place(str(path)).error(f"this folder has none of {', '.join(FILE_NAMES)}")
    return main[:1] + override[:1]


def _model(
    documents: Sequence[Node], name: str | None, profiles: Iterable[str], variables: Variables
) -> tuple[Node, Scope]:
    if not any(document.mapping() for document in documents):
        raise documents[0].error("the file is empty")
    folder = absolute(documents[0].place.file).parent
    name = _stack_name(name, documents, folder, variables)
    scope = Scope(folder, replace(variables, values={**variables.values, _NAME_VARIABLE: name}))
    active = set(several(profiles)) or set(
        map(str.strip, variables.values.get("COMPOSE_PROFILES", "").split(","))
    )
    return complete(merge_documents(documents, scope), name, active, scope), scope


def _stack_name(given: str | None, documents: Sequence[Node], folder: Path, variables: Variables) -> str:
    if name := given or variables.values.get(_NAME_VARIABLE):
        with Place(documents[0].place.file).blamed():
            return check_name("stack", name)
    stated = next(filter(None, (document["name"] for document in reversed(documents))), documents[0]["name"])
    written = variables.interpolate(stated).text("") or folder.name
    name = re.sub(r"[^a-z0-9_-]", "", written.lower()).lstrip("_-")
    if not name:
        raise stated.error(f"{quote(written)} cannot name a stack; give the file a 'name' such as my-stack")
    return name


def _deployable(model: Node, scope: Scope, obstacles: list[ComposeError] | None = None) -> ComposeFile:
    """Given `obstacles`, it goes on past a service's error, and keeps that there."""
    warnings, services = scope.variables.warnings, model["services"].mapping()
    warn_of_ignored(model, warnings)
    if not services:
        raise model["services"].error("the file has no services, or only some whose profiles are off")
    cargo, members = Cargo(scope.folder, services, warnings), []
    for name in services:
        try:
            members.append(read_service(name, model, cargo, warnings))
        except ComposeError as error:
            if obstacles is None:
                raise
            obstacles.append(error)
    with model.place.blamed():
        stack = Stack(model["name"].text(), () if obstacles else form_groups(members, warnings))
    return ComposeFile(stack, tuple(warnings), as_compose_prints(model), cargo.parcels)
