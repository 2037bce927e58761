"""The list of commands. A sub-command's module is loaded only when it is called."""

from functools import cache, cached_property
from importlib import import_module, metadata
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from fogorch.errors import InputError
from fogorch.spec.names import suggestion

_BUILT_IN = {
    "demo": "demo.command",
    "check": "check",
    **dict.fromkeys(("deploy", "scale", "move", "rebalance", "restart", "rollback", "rm"), "changes"),
    **dict.fromkeys(("ps", "status", "nodes", "why", "history", "events", "top"), "reports"),
    **dict.fromkeys(("logs", "exec"), "containers"),
    "advise": "reports",
    "models": "models",
    "federation": "federation.command",
    **dict.fromkeys(("taint", "cordon", "drain", "uncordon", "token", "node"), "nodes"),
    "zone": "zones",
    **dict.fromkeys(("backup", "restore"), "backups"),
    **dict.fromkeys(("user", "users", "audit"), "users"),
    "authority": "authority",
    "topology": "topology.command",
    "ui": "ui",
    **dict.fromkeys(("serve", "twin"), "serving"),
}
_NAMES_IN_OTHER_TOOLS = {
    "up": "deploy",
    "apply": "deploy",
    "down": "rm",
    "stop": "rm",
    "ls": "ps",
}


@cache
def _group_in(module: str) -> TyperGroup:
    return typer.main.get_group(import_module(f"fogorch.cli.{module}").app)


class _LazyGroup(TyperGroup):
    @cached_property
    def _added(self) -> metadata.EntryPoints:
        return metadata.entry_points(group="fogorch.commands")

    def list_commands(self, ctx: Any) -> list[str]:
        return [*_BUILT_IN, *sorted(self._added.names)]

    def get_command(self, ctx: Any, cmd_name: str) -> Any:
        if cmd_name in _BUILT_IN:
            return _group_in(_BUILT_IN[cmd_name]).commands[cmd_name]
        if cmd_name in self._added.names:
            return typer.main.get_command(self._added[cmd_name].load())
        hint = suggestion(_NAMES_IN_OTHER_TOOLS.get(cmd_name, cmd_name), self.list_commands(ctx))
        raise InputError(f"there is no command {cmd_name!r}{hint}")


app = typer.Typer(cls=_LazyGroup, no_args_is_help=True, pretty_exceptions_enable=False)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"fogorch {metadata.version('fogorch')}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Print the version.")
    ] = False,
) -> None:
    """Run Compose files on fleets of small, badly connected machines, with no control plane."""
