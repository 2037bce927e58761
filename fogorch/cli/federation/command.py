"""The commands of `fogorch federation`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any
from zipfile import BadZipFile

import typer

from fogorch.cli.connection import connect
from fogorch.cli.federation import example, views
from fogorch.cli.federation.defining import FederationName, define
from fogorch.cli.model_views import pairs
from fogorch.cli.options import Json, Via, parse_values
from fogorch.cli.output import print_json, remark, say, warn
from fogorch.client import Federation, FleetParticipants, FogorchError, InputError, ProtocolError, Status
from fogorch.client.code import find_code
from fogorch.daemon.memory import reuse_freed_memory
from fogorch.learning import arrays, models
from fogorch.security.identity import parse_labels
from fogorch.spec.durations import parse_duration

app = typer.Typer()
federation = typer.Typer(no_args_is_help=True, epilog="Example: fogorch federation example")
app.add_typer(federation, name="federation", help="Train a model together, with no data leaving its place.")

Seat = Annotated[
    str, typer.Option(envvar="FOGORCH_NODE", help="For a user with many participants: which one this is.")
]
_CODE = "FILE.py:NAME"

federation.command("example", epilog="Example: fogorch federation example")(example.run)
federation.command(
    "create",
    help="Create a federation.",
    epilog="Example: fogorch federation create air --rounds 20 --invite north --invite south",
)(define)
federation.command(
    "update",
    help="Change a federation, from its next round on.",
    epilog="Example: fogorch federation update air --shape ring --set epochs=2",
)(define)


@federation.command("list", epilog="Example: fogorch federation list")
def list_federations(*, json: Json = False, via: Via = None) -> None:
    """List the open federations, and your own."""
    (print_json if json else views.print_federations)(connect(via).federations.list())


@federation.command(epilog="Example: fogorch federation show air")
def show(name: FederationName, *, json: Json = False, via: Via = None) -> None:
    """Show a federation's definition, with scores and rewards: all for its owner, or else your own."""
    (print_json if json else views.print_federation)(connect(via).federations.show(name))


@federation.command(epilog="Example: fogorch federation join air --run site.py:Site")
def join(
    name: FederationName,
    *,
    run: Annotated[str, typer.Option(metavar=_CODE, help="Also train with this, until it is over.")] = "",
    zone: Annotated[str, typer.Option(envvar="FOGORCH_ZONE", help="Go through this zone's gateway.")] = "",
    seat: Seat = "",
    train_below: Annotated[
        float | None,
        typer.Option(metavar="PERCENT", min=1, max=100, help="Sit rounds out while the machine is busier."),
    ] = None,
    json: Json = False,
    via: Via = None,
) -> None:
    """Join a federation. Your data stays here, and nothing listens on this machine."""
    client = connect(via)
    if run:
        reuse_freed_memory()
        found = client.federations.participate(
            name, _load_code(run), zone=zone, seat=seat, train_below=train_below, on_notice=remark
        )
    else:
        found = client.federations.join(name, zone=zone, seat=seat)
    _tell(found, json=json)


@federation.command(epilog="Example: fogorch federation aggregate air --run owner.py:Checker")
def aggregate(
    name: FederationName,
    *,
    run: Annotated[str, typer.Option(metavar=_CODE, help="It has `evaluate`, `aggregate` or `serve`.")],
    json: Json = False,
    via: Via = None,
) -> None:
    """Do the owner's part until it is over: for the rules validation and own, and for split learning."""
    _tell(connect(via).federations.aggregate(name, _load_code(run), on_notice=remark), json=json)


@federation.command(epilog="Example: fogorch federation leave air")
def leave(name: FederationName, *, seat: Seat = "", json: Json = False, via: Via = None) -> None:
    """Leave a federation. You may join it again."""
    connect(via).federations.leave(name, seat=seat)
    print_json({"federation": name, "left": True}) if json else say(f"You have left {name}")


@federation.command(epilog="Example: fogorch federation expel air south")
def expel(
    name: FederationName,
    member: Annotated[str, typer.Argument(metavar="PARTICIPANT", help="As `federation show` lists it.")],
    *,
    json: Json = False,
    via: Via = None,
) -> None:
    """Put a participant out for good."""
    _tell(connect(via).federations.expel(name, member), json=json)


@federation.command(epilog="Example: fogorch federation start air --from first.safetensors --watch")
def start(
    name: FederationName,
    *,
    first: Annotated[Path | None, typer.Option("--from", metavar="FILE", help="The first weights.")] = None,
    version: Annotated[str, typer.Option(help="Or else a version of its model to begin from.")] = "",
    follow: Annotated[bool, typer.Option("--watch", help="Then watch it.")] = False,
    json: Json = False,
    via: Via = None,
) -> None:
    """Start the rounds, or go on with them. With no weights to begin from, a member is asked for its own."""
    found = connect(via).federations.start(name, _load_weights(first) if first else None, version=version)
    watch(name, json=json, via=via) if follow else _tell(found, json=json)


@federation.command(epilog="Example: fogorch federation watch air")
def watch(name: FederationName, *, json: Json = False, via: Via = None) -> None:
    """Print each round until the federation is over. It fails if that is because it was cancelled."""
    client = connect(via)
    for report in client.federations.watch(name, on_notice=remark):
        print_json(report, indent=None) if json else views.print_round(report)
    found = client.federations.show(name)
    if found.status is Status.CANCELLED:
        raise FogorchError(f"{name} was cancelled")
    remark(views.one_line(found))


@federation.command(epilog="Example: fogorch federation cancel air")
def cancel(name: FederationName, *, json: Json = False, via: Via = None) -> None:
    """Stop a federation. Its results stay, and `start` goes on from the last."""
    _tell(connect(via).federations.cancel(name), json=json)


@federation.command(epilog="Example: fogorch federation delete air")
def delete(name: FederationName, *, json: Json = False, via: Via = None) -> None:
    """Delete a federation with its lineage and its messages. Its model stays in the registry."""
    connect(via).federations.delete(name)
    print_json({"federation": name, "deleted": True}) if json else say(f"{name} is deleted")


@federation.command(epilog="Example: fogorch federation lineage air --json")
def lineage(name: FederationName, *, json: Json = False, via: Via = None) -> None:
    """List every update with its SHA-512 and what became of it. A participant sees only its own."""
    (print_json if json else views.print_lineage)(connect(via).federations.lineage(name))


@federation.command(epilog='Example: fogorch federation note air "Paused until the sensors are serviced"')
def note(
    name: FederationName,
    text: Annotated[str, typer.Argument(metavar="TEXT", help="The note.")],
    *,
    json: Json = False,
    via: Via = None,
) -> None:
    """Store a word on how things stand, which all participants can read."""
    _tell(connect(via).federations.note(name, text), json=json)


@federation.command(epilog="Example: fogorch federation send air ask=statistics --to north")
def send(
    name: FederationName,
    body: Annotated[
        list[str], typer.Argument(metavar="KEY=VALUE...", help="The message. A value may be JSON.")
    ],
    *,
    to: Annotated[
        str, typer.Option(help="For the owner, one participant. For others, `next` in the ring.")
    ] = "",
    seat: Seat = "",
    json: Json = False,
    via: Via = None,
) -> None:
    """Send a message: from the owner to all, or from a participant to the owner.

    It waits until it is read.
    """
    connect(via).federations.send(name, parse_values(body), to=to, seat=seat)
    print_json({"sent": True}) if json else say("Sent")


@federation.command(epilog="Example: fogorch federation receive air --timeout 1m")
def receive(
    name: FederationName,
    *,
    timeout: Annotated[str, typer.Option(metavar="TIME", help="For the first, if none is there.")] = "0s",
    seat: Seat = "",
    json: Json = False,
    via: Via = None,
) -> None:
    """Print the messages that wait for you. Each is received once."""
    timeout_s = parse_duration("--timeout", timeout)
    client = connect(via)
    while message := client.federations.receive(name, timeout_s=timeout_s, seat=seat):
        content, timeout_s = {name: array.tolist() for name, array in message.arrays.items()}, 0
        if json:
            print_json(asdict(message) | {"arrays": content}, indent=None)
        else:
            say(f"{message.sender}, in round {message.round}: {pairs(message.body | content)}")


@federation.command(
    epilog="Example: fogorch federation deploy air --image lab/air --run site:Site --as boxes.toml --count 5"
)
def deploy(
    name: FederationName,
    *,
    image: Annotated[str, typer.Option(help="It has fogorch, and your participant.")],
    run: Annotated[str, typer.Option(metavar=_CODE, help="The participant, in the image.")],
    credentials: Annotated[
        Path, typer.Option("--as", metavar="FILE", help="From `fogorch user add NAME --role participant`.")
    ],
    count: Annotated[
        int, typer.Option(min=1, metavar="N", help="On so many nodes: those with most to spare.")
    ] = 1,
    label: Annotated[
        list[str] | None, typer.Option(metavar="KEY=VALUE", help="Nodes must have it. Repeatable.")
    ] = None,
    cpus: Annotated[float, typer.Option(min=0, metavar="N", help="Nodes must have so many to spare.")] = 0,
    memory: Annotated[str, typer.Option(metavar="SIZE", help="Nodes must have so much to spare.")] = "",
    volume: Annotated[
        list[str] | None, typer.Option(metavar="FROM:TO", help="As in Compose. Repeatable.")
    ] = None,
    train_below: Annotated[
        float,
        typer.Option(metavar="PERCENT", min=1, max=100, help="Sit rounds out while the node is busier."),
    ] = 50,
    python: Annotated[str, typer.Option(metavar="PROGRAM", help="In the image.")] = "python",
    stack: Annotated[str, typer.Option(help="By default, OWNER-NAME.")] = "",
    json: Json = False,
    via: Via = None,
) -> None:
    """Run participants on the fleet, as a stack."""
    labels = parse_labels(label or [])
    participants = FleetParticipants(
        image, run, credentials, count, labels, cpus, memory, volume or (), train_below, python
    )
    receipt = connect(via).federations.deploy(name, participants, stack=stack)
    warn(receipt.warnings)
    line = f"{receipt.stack} is deployed; `fogorch ps {receipt.stack}` shows where"
    print_json(receipt) if json else say(line)


def _load_code(text: str) -> Any:
    """A class or a function is called with no arguments."""
    return found() if callable(found := find_code(text)) else found


def _load_weights(path: Path) -> arrays.Arrays:
    try:
        data = path.read_bytes()
        return models.from_file(
            models.to_file(arrays.from_bytes(data)) if path.suffix.lower() == ".npz" else data
        )
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ProtocolError, ValueError, TypeError, EOFError, BadZipFile):
        raise InputError(
            f"{path} must be a .safetensors or .npz file of finite numbers; pickles are never read"
        ) from None


def _tell(found: Federation, *, json: bool) -> None:
    print_json(found) if json else say(views.one_line(found))
