"""Chooses a project's files, folder, variables and name, by Docker Compose's rules.

A folder that is named stands for running Compose in it, except that its parents are not searched.
"""

import os
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from fogorch.compose.document import load_document
from fogorch.compose.envfiles import default_env_files, with_env_files
from fogorch.compose.node import Node
from fogorch.compose.source import Place, Warnings, absolute, quote, read_text
from fogorch.compose.variables import Variables
from fogorch.errors import InputError
from fogorch.spec.names import check_name

FILE_NAMES = ("compose.yaml", "compose.yml", "docker-compose.yml", "docker-compose.yaml")
OVERRIDE_NAMES = tuple(
    f"{s}.override.{end}" for s in ("compose", "docker-compose") for end in ("yml", "yaml")
)
NAME_VARIABLE = "COMPOSE_PROJECT_NAME"

_STDIN = Path("/dev/stdin")
_FLAGS = dict.fromkeys(("1", "t", "T", "true", "True", "TRUE"), True)
_FLAGS |= dict.fromkeys(("0", "f", "F", "false", "False", "FALSE"), False)


@dataclass(frozen=True, slots=True)
class Project:
    files: tuple[Path, ...]
    folder: Path
    variables: Variables


def find_project(
    paths: Sequence[Path], directory: Path | None, env_files: Sequence[Path], environ: Mapping[str, str]
) -> Project:
    """Without `paths`, the files are those of `COMPOSE_FILE`, or of the nearest folder that has any."""
    cwd = _working_directory(environ)
    paths = [_path(cwd, path) for path in paths]
    env_files = [_path(cwd, path) for path in env_files]
    directory = directory and _path(cwd, directory)
    if directory and not _is_folder(directory):
        raise InputError(f"the project directory {directory} is not a folder")
    names_folder = bool(paths) and _is_folder(paths[0])
    cwd = paths[0] if names_folder else cwd
    start = directory or (cwd if names_folder else _folder_of(paths, cwd))
    env_files = env_files or [_path(cwd, p) for p in environ.get("COMPOSE_ENV_FILES", "").split(",") if p]

    read = cache(read_text)  # One may be a pipe, which can be read only once.
    environ = _with_settings(environ, env_files or _dotenv(start, environ), read)
    variables = Variables({"PWD": str(absolute(cwd)), **environ})
    variables = with_env_files(variables, env_files or _dotenv(start, environ), read)
    if not env_files and variables.values.get("COMPOSE_ENV_FILES"):
        text = "COMPOSE_ENV_FILES counts only in the environment, so it is ignored here"
        variables.warnings.add(Place(str(start / ".env"), 0), text)

    if "COMPOSE_FILE" in variables.values and (names_folder or not paths):
        paths[:1] = _listed_files(variables.values, cwd)
    elif not paths:
        paths = [_nearest_project(start)]
    files = tuple(file for path in paths for file in _files_of(path, variables.warnings))
    folder = directory or _folder_of(files, cwd)
    if not env_files and folder != start:
        variables = with_env_files(variables, _dotenv(folder, environ), read)
    return Project(files, absolute(folder), variables)


def load_compose(path: Path) -> Node:
    """The one document of a file, or of a folder's main file, for `compose_in`."""
    return load_document(_files_of(path, Warnings())[0])


def stack_name(given: str | None, documents: Sequence[Node], folder: Path, variables: Variables) -> str:
    if name := given or variables.values.get(NAME_VARIABLE):
        with Place(documents[0].place.file).blamed():
            return check_name("stack", name)
    stated = [document["name"] for document in documents if document["name"].text("")]
    source = stated[-1] if stated else documents[0]["name"]
    written = variables.interpolate(source).text() if stated else folder.name
    name = re.sub(r"[^a-z0-9_-]", "", written.lower()).lstrip("_-")
    if not name:
        raise source.error(f"{quote(written)} cannot name a stack; give the file a 'name' such as my-stack")
    if not stated and (target := folder.resolve().name) != folder.name:
        text = f"the stack is named {name} after a link to the folder {target}; give the file a 'name'"
        variables.warnings.add(source.place, text)
    return name


def _working_directory(environ: Mapping[str, str]) -> Path:
    """As the shell spells it: after `cd current`, a link to `v42`, the project is `current`."""
    with Place(".", 0).reading("the working directory"):
        real, spelt = Path.cwd(), Path(environ.get("PWD", ""))
    with suppress(OSError):
        if spelt.is_absolute() and spelt != real and spelt.samefile(real):
            return spelt
    return Path()


def _path(cwd: Path, name: str | Path) -> Path:
    return _STDIN if str(name) == "-" else Path(os.path.normpath(cwd / name))


def _is_folder(path: Path) -> bool:
    with Place(str(path)).reading():
        return path.is_dir()


def _folder_of(files: Sequence[Path], cwd: Path) -> Path:
    return next((file.parent for file in files if file != _STDIN), cwd)


def _with_settings(
    environ: Mapping[str, str], env_files: Sequence[Path], read: Callable[[Path], str]
) -> dict[str, str]:
    """Compose first takes its own variables from the files, so these hold even if they turn `.env` off."""
    found = with_env_files(Variables(environ), env_files, read).values
    return {name: value for name, value in found.items() if name in environ or name.startswith("COMPOSE_")}


def _dotenv(folder: Path, environ: Mapping[str, str]) -> list[Path]:
    disabled = environ.get("COMPOSE_DISABLE_ENV_FILE", "false")
    if disabled not in _FLAGS:
        raise InputError(f"COMPOSE_DISABLE_ENV_FILE must be true or false, not {quote(disabled)}")
    return [] if _FLAGS[disabled] else default_env_files(folder)


def _listed_files(values: Mapping[str, str], cwd: Path) -> list[Path]:
    separator, files = values.get("COMPOSE_PATH_SEPARATOR") or os.pathsep, []
    for name in values["COMPOSE_FILE"].split(separator):
        files.append(file := _path(cwd, name))
        if _is_folder(file) or not file.exists():
            raise InputError(
                f"COMPOSE_FILE names {quote(name)}, which is not a file; "
                f"list files with {quote(separator)} between them, or unset it"
            )
    return files


def _nearest_project(start: Path) -> Path:
    for folder in (start, *absolute(start).parents):
        if _present(folder, FILE_NAMES):
            return folder
    raise InputError(f"there is no compose.yaml in {absolute(start)} or in a folder above it; name a file")


def _files_of(path: Path, warnings: Warnings) -> list[Path]:
    if not _is_folder(path):
        return [path]
    main, override = _present(path, FILE_NAMES), _present(path, OVERRIDE_NAMES)
    if not main:
        raise Place(str(path)).error(f"this folder has none of {', '.join(FILE_NAMES)}")
    for found in (main, override):
        for other in found[1:]:
            warnings.add(Place(str(other), 0), f"this file is ignored, because {found[0].name} comes first")
    return main[:1] + override[:1]


def _present(folder: Path, names: Sequence[str]) -> list[Path]:
    with Place(str(folder)).reading("the folder"):
        return [folder / name for name in names if (folder / name).exists()]
