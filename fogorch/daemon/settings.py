"""The daemons' settings file: a table for each, whose keys are its flags. Variables and flags override it."""

import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args, get_type_hints

import typer
from typer.core import TyperCommand

from fogorch.codec import files
from fogorch.errors import InputError, StoreError
from fogorch.spec.names import suggestion

FORMAT = 1
USUAL_FILE = Path("/etc/fogorch/settings.toml")
DAEMONS = ("agent", "controller", "sdn")

_MAX_BYTES = 64 * 1024
_NOT_SETTINGS = ("ctx", "action", "settings", "purge", "return")
_USED_ONCE = ("init", "join", "restore")


class Action(StrEnum):
    INSTALL = auto()
    UNINSTALL = auto()
    CHECK = auto()


ActionArgument = Annotated[
    Action | None,
    typer.Argument(
        metavar="[install|uninstall|check]",
        help="Instead of running: set it up as a systemd service, undo that, or only check its settings.",
        show_default=False,
    ),
]
SettingsFile = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE", help=f"A TOML file of flags. After install, uninstall or check: {USUAL_FILE}."
    ),
]


class _Flag(NamedTuple):
    is_path: bool
    is_list: bool

    def words(self, value: object, where: str, folder: Path) -> str | list[str]:
        """A value from the file, as it would be typed on the command line."""
        if self.is_list and isinstance(value, dict):
            value = [f"{key}={_word(each)}" for key, each in value.items()]
        values = value if self.is_list and isinstance(value, list) else [value]
        if not all(isinstance(each, str | int | float) for each in values):
            raise InputError(f"{where} must be {'a list of values' if self.is_list else 'one value'}")
        words = [str(folder / _word(each)) if self.is_path else _word(each) for each in values]
        return words if self.is_list else words[0]


class DaemonCommand(TyperCommand):
    """Its flags' defaults come from the settings file and the environment."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        daemon, flags, named = str(self.name), _flags_of(self), _named_file(args)
        path, action = named or USUAL_FILE, next((each for each in Action if args[:1] == [each]), None)
        defaults: dict[str, object] = {"data_dir": usual_folder(daemon)} if action else {}
        origins: dict[str, str] = {}
        if (named or action) and (os.path.exists(path) or (named and action is not Action.INSTALL)):  # noqa: PTH110
            for key, value in read_table(path, daemon).items():
                if key not in flags:
                    raise InputError(
                        f"{path}: [{daemon}] has no setting {key[:40]!r}{suggestion(key, flags)}"
                    )
                origins[key] = f"{path}: {key}"
                defaults[key] = flags[key].words(value, origins[key], path.parent)
        for key, flag in flags.items():
            if text := os.environ.get(_variable(daemon, key)):
                origins[key], defaults[key] = _variable(daemon, key), text.split() if flag.is_list else text
        ctx.default_map = defaults | {"settings": path}
        try:
            return super().parse_args(ctx, args)
        except typer.BadParameter as error:
            key = str(error.param and error.param.name)
            is_typed = any(word.partition("=")[0] == f"--{key.replace('_', '-')}" for word in args)
            if key in origins and not is_typed:
                raise InputError(f"{origins[key]}: {error.message}") from None
            raise


def usual_folder(daemon: str) -> Path:
    return Path("/var/lib", "fogorch" if daemon == "agent" else f"fogorch-{daemon}")


def read_table(path: Path, daemon: str) -> dict[str, Any]:
    """A key may be spelt as its flag is."""
    table = _read(path).get(daemon, {})
    settings = {key.lower().lstrip("-").replace("-", "_"): value for key, value in table.items()}
    if len(settings) < len(table):
        raise InputError(f"{path}: [{daemon}] has one setting twice, in two spellings")
    return settings


def save_given(ctx: typer.Context, path: Path) -> None:
    """Adds what flags and variables have said to the file. If they add nothing, it keeps its comments."""
    daemon = str(ctx.command.name)
    before = read_table(path, daemon) if path.exists() else {}
    given = dict(_given(ctx, before))
    if not given.items() <= before.items():
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise StoreError(f"cannot make {path.parent}: {error.strerror}") from None
        files.write_private(path, FORMAT, (_read(path) if path.exists() else {}) | {daemon: before | given})


def delete_table(path: Path, daemon: str) -> None:
    """The file goes with its last table."""
    tables = _read(path) if path.exists() else {}
    if tables.pop(daemon, None) is None:
        return
    if tables:
        files.write_private(path, FORMAT, tables)
        return
    try:
        path.unlink()
    except OSError as error:
        raise StoreError(f"cannot delete {path}: {error.strerror}") from None
    if path == USUAL_FILE:
        with suppress(OSError):
            path.parent.rmdir()


def _given(ctx: typer.Context, stored: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, flag in _flags_of(ctx.command).items():
        source, value = ctx.get_parameter_source(key), ctx.params[key]
        origin = source.name if source else "DEFAULT"
        is_in_environment = _variable(str(ctx.command.name), key) in os.environ
        is_stored = origin == "DEFAULT_MAP" and key in stored and not is_in_environment
        if key not in _USED_ONCE and origin != "DEFAULT" and not is_stored:
            yield key, str(Path(value).absolute()) if flag.is_path else list(value) if flag.is_list else value


def _flags_of(command: Any) -> dict[str, _Flag]:
    hints = get_type_hints(inspect.unwrap(command.callback))
    kinds = {key: (hint, *get_args(hint)) for key, hint in hints.items() if key not in _NOT_SETTINGS}
    return {key: _Flag(Path in each, list[str] in each) for key, each in kinds.items()}


def _variable(daemon: str, key: str) -> str:
    return f"FOGORCH_{daemon}_{key}".upper()


def _named_file(args: Sequence[str]) -> Path | None:
    named = os.environ.get("FOGORCH_SETTINGS", "")
    for word, following in zip(args, [*args[1:], ""], strict=False):
        if word == "--settings" or word.startswith("--settings="):
            named = word.partition("=")[2] or following
    return Path(named) if named else None


def _read(path: Path) -> dict[str, Any]:
    content = files.read_toml(path, _MAX_BYTES)
    if (found := content.pop("format", FORMAT)) != FORMAT:
        raise InputError(f"{path} has format {found!r}, and this release reads {FORMAT}")
    for name, table in content.items():
        if name not in DAEMONS or not isinstance(table, dict):
            hint = suggestion(name, DAEMONS) or "; settings go under [agent], [controller] or [sdn]"
            raise InputError(f"{path}: {name[:40]!r} is no daemon's table{hint}")
    return content


def _word(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
