"""`fogorch check`, and the arguments of every command that reads Compose files."""

from pathlib import Path
from typing import Annotated, Any

import typer

from fogorch.cli.options import Json
from fogorch.cli.output import print_json, print_table, say, warn
from fogorch.compose import read_compose, resolve_compose

app = typer.Typer()

Files = Annotated[
    list[Path] | None,
    typer.Argument(
        metavar="[FILE]...",
        help="A Compose file, a folder with one, or - for standard input. Each further file is merged into "
        "those before it. By default, those that `docker compose` would take.",
        default_factory=list,
        callback=lambda files: files or None,
        show_default=False,
        readable=False,
    ),
]
Name = Annotated[
    str | None, typer.Option(metavar="STACK", help="By default, the file's or its folder's name.")
]
ProjectDirectory = Annotated[
    Path | None,
    typer.Option(
        metavar="FOLDER", help="Where paths start and .env is. By default, the first file's folder."
    ),
]
Profiles = Annotated[
    list[str] | None,
    typer.Option("--profile", metavar="NAME", help="Add the services of this profile. May be repeated."),
]
EnvFiles = Annotated[
    list[Path] | None,
    typer.Option("--env-file", metavar="FILE", help="Read this in place of .env. May be repeated."),
]


@app.command(epilog="Example: fogorch check compose.yaml compose.prod.yaml --resolved")
def check(
    files: Files,
    *,
    name: Name = None,
    profiles: Profiles = None,
    env_files: EnvFiles = None,
    project_directory: ProjectDirectory = None,
    resolved: Annotated[bool, typer.Option("--resolved", help="Print the file as it is understood.")] = False,
    json: Json = False,
) -> None:
    """Check a Compose file, and show how it would be split. Needs no cluster."""
    options: dict[str, Any] = {
        "name": name,
        "profiles": profiles or (),
        "env_files": env_files or (),
        "project_directory": project_directory,
    }
    if resolved:
        shown, warnings = resolve_compose(files, **options)
        warn(warnings)
        print_json(shown)
        return
    compose = read_compose(files, **options)
    warn(compose.warnings)
    rows = [
        (g.name, [s.name for s in g.services], "global" if g.everywhere else g.replicas, g.on_loss)
        for g in compose.stack.groups
    ]
    if json:
        groups = [dict(zip(("name", "services", "replicas", "on_loss"), row, strict=True)) for row in rows]
        print_json({"stack": compose.stack.name, "groups": groups, "warnings": compose.warnings})
    else:
        say(f"{' with '.join(map(str, compose.files))} is valid, as the stack {compose.stack.name}:")
        header = ("GROUP", "SERVICES", "REPLICAS", "ON LOSS")
        print_table(header, ((group, ", ".join(services), *rest) for group, services, *rest in rows))
