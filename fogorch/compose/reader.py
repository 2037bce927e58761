"""The steps from paths to a stack.

The first half does what Docker Compose does: load, interpolate, merge, complete. The second reads that model
into records, packs the files that travel, and forms groups.
"""

import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from fogorch.compose.envfiles import default_env_files, with_env_files
from fogorch.compose.extension import read_window
from fogorch.compose.groups import form_groups
from fogorch.compose.loader import load_files, merge_documents
from fogorch.compose.model import complete
from fogorch.compose.node import Node
from fogorch.compose.options import warn_of_ignored
from fogorch.compose.project import NAME_VARIABLE, find_project, stack_name
from fogorch.compose.resolved import as_compose_prints
from fogorch.compose.services import read_service
from fogorch.compose.shapes import Scope
from fogorch.compose.source import ComposeError, Place, absolute
from fogorch.compose.uploads import Uploads
from fogorch.compose.variables import Variables
from fogorch.errors import InputError
from fogorch.spec.bundles import Content
from fogorch.spec.names import several
from fogorch.spec.stack import Stack

PathName = str | os.PathLike[str]


@dataclass(frozen=True)
class ComposeFile:
    """Each warning is `file:line: text`. `resolved` is shaped like `docker compose config --format json`.

    `blobs` has the secrets and `bundles` the relative mounts, under the names that mounts give in `blob`.
    `files` are those that were merged, in order.
    """

    stack: Stack
    warnings: tuple[str, ...]
    resolved: Mapping[str, Any] = field(repr=False)
    blobs: Mapping[str, bytes] = field(default_factory=dict, repr=False)
    files: tuple[Path, ...] = ()
    bundles: Mapping[str, Content] = field(default_factory=dict, repr=False)

    @property
    def name(self) -> str:
        return self.stack.name


def read_compose(
    paths: PathName | Sequence[PathName] | None = None,
    *,
    name: str | None = None,
    environ: Mapping[str, str] | None = None,
    profiles: Iterable[str] = (),
    env_files: Iterable[PathName] = (),
    project_directory: PathName | None = None,
) -> ComposeFile:
    """Reads a Compose file, those of a folder, or several, each merged into those before it.

    Without `paths`, it finds the files as `docker compose` does. `env_files` take the place of `.env`, and
    `project_directory` that of the first file's folder. Anything wrong with a file is a `ComposeError`.
    """
    model, scope, files = _load(paths, name, environ, profiles, env_files, project_directory)
    return replace(_deployable(model, scope), files=files)


def resolve_compose(
    paths: PathName | Sequence[PathName] | None = None, **options: Any
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """As `read_compose`, but returns `resolved` and the warnings. What only stops a deploy is a warning."""
    model, scope, _ = _load(paths, **options)
    obstacles: list[ComposeError] = []
    try:
        _deployable(model, scope, obstacles)
    except ComposeError as error:
        obstacles.append(error)
    for each in obstacles:
        scope.variables.warnings.add(Place(each.file, each.line), f"this cannot be deployed: {each.cause}")
    return as_compose_prints(model), tuple(scope.variables.warnings)


def compose_in(root: Node, name: str | None, environ: Mapping[str, str]) -> ComposeFile:
    """`root` is a whole document, or a part of one."""
    folder = Path(root.place.file).parent
    variables = with_env_files(Variables(environ), default_env_files(folder))
    return _deployable(*_model([root], absolute(folder), name, (), variables))


def _load(
    paths: PathName | Sequence[PathName] | None,
    name: str | None = None,
    environ: Mapping[str, str] | None = None,
    profiles: Iterable[str] = (),
    env_files: Iterable[PathName] = (),
    project_directory: PathName | None = None,
) -> tuple[Node, Scope, tuple[Path, ...]]:
    given = [] if paths is None else _paths(paths)
    if paths is not None and not given:
        raise InputError("name at least one Compose file")
    directory = Path(project_directory) if project_directory else None
    project = find_project(given, directory, _paths(env_files), os.environ if environ is None else environ)
    documents = load_files(project.files, project.variables.budgets)
    return *_model(documents, project.folder, name, profiles, project.variables), project.files


def _paths(given: PathName | Iterable[PathName]) -> list[Path]:
    return [Path(given)] if isinstance(given, str | os.PathLike) else [Path(path) for path in given]


def _model(
    documents: Sequence[Node], folder: Path, name: str | None, profiles: Iterable[str], variables: Variables
) -> tuple[Node, Scope]:
    if not any(document.mapping() for document in documents):
        raise documents[0].error("the file is empty")
    name = stack_name(name, documents, folder, variables)
    scope = Scope(folder, replace(variables, values={**variables.values, NAME_VARIABLE: name}))
    active = set(several(profiles) or map(str.strip, variables.values.get("COMPOSE_PROFILES", "").split(",")))
    return complete(merge_documents(documents, scope), name, active, scope), scope


def _deployable(model: Node, scope: Scope, obstacles: list[ComposeError] | None = None) -> ComposeFile:
    """Given `obstacles`, it goes on past a service's error, and keeps that there."""
    warnings, services = scope.variables.warnings, model["services"].mapping()
    warn_of_ignored(model, warnings)
    if not services:
        raise model["services"].error("the file has no services, or only some whose profiles are off")
    uploads, members = Uploads(scope.folder, services, warnings), []
    for name in services:
        try:
            members.append(read_service(name, model, uploads, warnings))
        except ComposeError as error:
            if obstacles is None:
                raise
            obstacles.append(error)
    with model.place.blamed():
        groups = () if obstacles else form_groups(members, warnings)
        stack = Stack(model["name"].text(), groups, read_window(model, warnings))
    return ComposeFile(
        stack, tuple(warnings), as_compose_prints(model), uploads.blobs, bundles=uploads.bundles
    )
