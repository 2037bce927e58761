"""Commands about users."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, astuple
from pathlib import Path
from typing import Annotated

import typer

from fogorch.cli.connection import connect
from fogorch.cli.options import Json, Via
from fogorch.cli.output import print_json, print_table, say, warn, warn_of_silence
from fogorch.cli.views import format_time
from fogorch.client import Client, Quota, Role, User
from fogorch.errors import InputError, NotFoundError
from fogorch.security.grants import parse_grants
from fogorch.spec.names import suggestion
from fogorch.spec.resources import format_size, parse_size

app = typer.Typer()
user_app = typer.Typer(no_args_is_help=True, epilog="Example: fogorch user add acme --role provider")
app.add_typer(user_app, name="user", help="Add, change and revoke users.")

_GRANTS = "privileged, host-paths, devices or host-network. Repeatable."

UserName = Annotated[str, typer.Argument(metavar="NAME", help="The user's name.")]
Grants = Annotated[list[str] | None, typer.Option(metavar="WHAT", help=f"For a provider: {_GRANTS}")]
Stacks = Annotated[
    int | None, typer.Option(min=0, max=10**6, metavar="N", help="Quota of stacks. 0 is none.")
]
Containers = Annotated[int | None, typer.Option(min=0, max=10**9, metavar="N", help="Quota of containers.")]
Cpus = Annotated[float | None, typer.Option(metavar="N", help="Quota of cores, counted by limits.")]
Memory = Annotated[str | None, typer.Option(metavar="SIZE", help="Quota of memory, counted by limits.")]


@user_app.command(epilog="Example: fogorch user add acme --role provider --containers 20 --memory 8G")
def add(
    name: UserName,
    *,
    role: Annotated[str, typer.Option(metavar="admin|provider|viewer|participant", help="It cannot change.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="For its key. By default, NAME.toml.")
    ] = None,
    grant: Grants = None,
    stacks: Stacks = None,
    containers: Containers = None,
    cpus: Cpus = None,
    memory: Memory = None,
    json: Json = False,
    via: Via = None,
) -> None:
    """Add a user, and write the file that it names in FOGORCH_CONFIG."""
    path, quota = out or Path(f"{name}.toml"), _quota(Quota(), stacks, containers, cpus, memory)
    user = connect(via).add_user(name, role, path, grants=grant or (), quota=quota)
    if user.stacks:
        warn(f"these stacks are now {name}'s, by their names: {', '.join(user.stacks)}")
    if json:
        print_json(asdict(user) | {"config": str(path)})
        return
    say(f"{path} holds the key of {name}: hand it over, and keep no copy.")
    if user.role is Role.PROVIDER:
        say(f"Its stacks have names such as {name} and {name}-shop.")


@user_app.command("set", epilog="Example: fogorch user set acme --grant devices --containers 40")
def change(
    name: UserName,
    *,
    grant: Grants = None,
    deny: Annotated[
        list[str] | None, typer.Option(metavar="WHAT", help="Take a grant back. Repeatable.")
    ] = None,
    stacks: Stacks = None,
    containers: Containers = None,
    cpus: Cpus = None,
    memory: Memory = None,
    json: Json = False,
    via: Via = None,
) -> None:
    """Change a provider's grants or quota. What runs already runs on."""
    client = connect(via)
    old = next((user for user in client.users() if user.name == name), None)
    grants = {*(old.grants if old else ()), *parse_grants(grant or ())} - {*parse_grants(deny or ())}
    quota = _quota(old.quota if old else Quota(), stacks, containers, cpus, memory)
    user = client.change_user(name, grants=grants, quota=quota)
    print_json(user) if json else _print_users([user])


@user_app.command(epilog="Example: fogorch user revoke acme")
def revoke(name: UserName, *, json: Json = False, via: Via = None) -> None:
    """End a user's key on every node, with its open sessions and its tokens. Its stacks run on."""
    warn(connect(via).revoke_user(name))
    print_json({"user": name, "revoked": True}) if json else say(f"{name} is revoked")


@user_app.command(epilog="Example: fogorch user rekey")
def rekey(*, json: Json = False) -> None:
    """Replace your own key.

    Every copy of the old one stops working, and your stacks and models stay yours.
    """
    Client.rekey()
    print_json({"changed": True}) if json else say("Your settings have a new key, and the old one has ended.")


@app.command(epilog="Example: fogorch users --json")
def users(*, json: Json = False, via: Via = None) -> None:
    """List the users, with each provider's grants and what it uses of its quota."""
    found = connect(via).users()
    (print_json if json else _print_users)(found)


@app.command(epilog="Example: fogorch audit --user acme")
def audit(
    stack: Annotated[str | None, typer.Argument(metavar="[STACK]", help="By default, everything.")] = None,
    *,
    user: Annotated[str, typer.Option(metavar="NAME", help="Only what this user did.")] = "",
    json: Json = False,
    via: Via = None,
) -> None:
    """Show who changed what, oldest first."""
    client = connect(via)
    report = client.audit(stack)
    names = [known.name for known in client.users()] if user else [user]
    if user not in names:
        raise NotFoundError(f"there is no user {user[:80]!r}{suggestion(user, names)}")
    warn_of_silence("copies", report.unreachable)
    entries = [entry for entry in report.deeds if user in ("", entry.user)]
    if json:
        print_json(entries)
    else:
        rows = ((format_time(entry.time), entry.node, entry.kind, entry.message) for entry in entries)
        print_table(("TIME", "NODE", "KIND", "WHAT"), rows)


def _quota(
    old: Quota, stacks: int | None, containers: int | None, cpus: float | None, memory: str | None
) -> Quota:
    if cpus and not 0.001 <= cpus <= 10**9:
        raise InputError(f"--cpus must be 0, or between 0.001 and 1,000,000,000, not {cpus:g}")
    if memory and 0 < parse_size(memory) < 2**20:
        raise InputError(f"--memory {memory} is under 1 MiB; give it a unit, as in 512M or 2G")
    cpu_millis = None if cpus is None else round(1000 * cpus)
    given = (stacks, containers, cpu_millis, parse_size(memory) if memory else None)
    return Quota(*(was if new is None else new for was, new in zip(astuple(old), given, strict=True)))


def _print_users(found: Sequence[User]) -> None:
    def row(user: User) -> tuple[str, ...]:
        role = f"{user.role}, revoked" if user.is_revoked else str(user.role)
        if user.role is not Role.PROVIDER:
            return (user.name, role, "", "", "", "", "")
        formats: tuple[Callable[[int], str], ...] = (str, str, lambda cpu: f"{cpu / 1000:g}", format_size)
        amounts = zip(formats, astuple(user.used), astuple(user.quota), strict=True)
        shares = (f"{show(used)} of {show(limit)}" if limit else show(used) for show, used, limit in amounts)
        return (user.name, role, *shares, ",".join(user.grants))

    print_table(("NAME", "ROLE", "STACKS", "CONTAINERS", "CPUS", "MEMORY", "GRANTS"), map(row, found))
