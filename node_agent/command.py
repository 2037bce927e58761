"""`fogorch agent`."""

import asyncio
import logging
import re
import socket
from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated

import psutil
import typer

from fogorch.core.accelerators import Accelerator
from fogorch.core.addresses import Address
from fogorch.core.backups import Backup, ask_passphrase
from fogorch.core.daemons import units
from fogorch.core.daemons.manager import Manager, start_logging
from fogorch.core.daemons.settings import Action, ActionArgument, DaemonCommand, SettingsFile
from fogorch.core.errors import InputError
from fogorch.core.identity import Identity, parse_labels
from fogorch.core.joining import Wishes, locked
from fogorch.core.names import check_name
from fogorch.core.resources import parse_size
from fogorch.core.tokens import Token
from fogorch.learning.estimator.forecasts import RISK
from fogorch.learning.plugins import load_plugin
from node_agent import flags
from node_agent.daemon import Machine, serve
from node_agent.execute.accelerators import discover, parse_accelerator
from node_agent.folder import DataFolder
from node_agent.monitor.meter import is_physical
from node_agent.settings import TIMINGS, Settings

app = typer.Typer(add_completion=False)
log = logging.getLogger(__name__)

_MAX_CPUS = 100_000


class RuntimeKind(StrEnum):
    DOCKER = auto()
    PROCESS = auto()


class TimingName(StrEnum):
    LAN = auto()
    WAN = auto()


@app.command(
    cls=DaemonCommand,
    epilog="Example: fogorch agent --data-dir /var/lib/fogorch --listen 10.0.0.5:7400 --init",
)
def agent(
    ctx: typer.Context,
    action: ActionArgument = None,
    *,
    settings: SettingsFile = None,
    data_dir: Annotated[
        Path, typer.Option(metavar="DIR", help="Where the node keeps its identity and state.")
    ],
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="A signer also uses the next port.")
    ] = "127.0.0.1:7400",
    advertise: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where others reach it, if not at --listen.")
    ] = "",
    init: Annotated[bool, typer.Option("--init", help="Found a new cluster.")] = False,
    join: Annotated[
        str | None, typer.Option(metavar="TOKEN", help="Join with a token from `fogorch token`.")
    ] = None,
    restore: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Become a signer of the cluster that this is a backup of."),
    ] = None,
    name: Annotated[str, typer.Option(help="The node's name. By default, the host's.")] = "",
    zone: Annotated[str, typer.Option(help="The node's zone.")] = "",
    label: Annotated[
        list[str] | None, typer.Option(metavar="K=V", help="A label for constraints. Repeatable.")
    ] = None,
    cpus: Annotated[float | None, typer.Option(help="Offer only this many cores.")] = None,
    memory: Annotated[
        str, typer.Option(metavar="SIZE", help="Offer only this much memory, such as 2G.")
    ] = "",
    accelerator: Annotated[
        list[str] | None,
        typer.Option(
            metavar="K=V,...", help="One that is not found by itself: type=tpu,path=/dev/tpu0. Repeatable."
        ),
    ] = None,
    runtime: Annotated[
        RuntimeKind, typer.Option(help="`process` runs commands with no container.")
    ] = RuntimeKind.DOCKER,
    timing: Annotated[
        TimingName, typer.Option(help="`wan` is patient and frugal. Use one per zone.")
    ] = TimingName.LAN,
    certificate_life: Annotated[
        str, typer.Option(metavar="TIME", help="For a signer: how long the certificates that it issues last.")
    ] = "365d",
    taint: flags.OwnTaints = None,
    taint_at: flags.TaintAt = "60",
    full_at: flags.FullAt = "",
    strict_taints: flags.Strict = False,
    sample_every: flags.SampleEvery = "5s",
    step: flags.Step = "1m",
    learn_for: flags.LearnFor = "",
    detector: flags.Detector = flags.DetectorName.DEFAULT,
    history_size: flags.HistorySize = "64M",
    metrics: flags.Metrics = "",
    on_anomaly: flags.OnAnomaly = None,
    webhook: flags.Webhook = "",
    cool_down: flags.CoolDown = "15m",
    shed_after: flags.ShedAfter = "5m",
    moves_per_day: flags.MovesPerDay = 6,
    risk: flags.Risk = 100 * RISK,
    train_below: flags.TrainBelow = 50,
    round_every: flags.RoundEvery = "1h",
    plugin: flags.PluginFile = None,
) -> None:
    """Run this machine's agent."""
    start_logging()
    if action is Action.UNINSTALL:
        return units.uninstall("agent", data_dir)
    if action is Action.INSTALL:
        units.check_rights()
    if cpus is not None and not 0.001 <= cpus <= _MAX_CPUS:
        raise InputError(f"--cpus must be between 0.001 and {_MAX_CPUS}, not {cpus:g}")
    if memory and parse_size(memory) < 2**20:
        raise InputError(f"--memory {memory} is under 1 MiB; give it a unit, as in 512M or 2G")
    share = (round(1000 * (cpus or 0)), parse_size(memory or "0"))
    machine = Machine(Address.parse(listen), runtime, *share, Address.parse(metrics) if metrics else None)
    chosen = Settings(
        str(Address.parse(advertise) if advertise else _reachable(machine.listen)),
        TIMINGS[timing],
        flags.taint_rules(taint or [], taint_at, full_at, strict=strict_taints),
        flags.monitoring(sample_every, step, learn_for, detector, history_size),
        flags.responses(on_anomaly or [], webhook, cool_down, shed_after, moves_per_day),
        flags.learning(risk, train_below, round_every),
        load_plugin(plugin),
        _accelerators(accelerator or []) if runtime is RuntimeKind.DOCKER else (),
        flags.certificate_life_s(certificate_life),
    )
    wishes = Wishes(
        check_name("node", name or _host_name()),
        may_rename=not name,
        zone=zone and check_name("zone", zone),
        labels=parse_labels(label or []),
    )
    folder, manager = DataFolder(data_dir), Manager()
    if action is Action.CHECK:
        return print("The settings can be used.")
    if not (action and folder.is_enrolled):  # Or else its service may be running, and have the lock.
        with locked(folder.path, "agent"):
            _enrol(folder, wishes, chosen, init, join, restore)
            if not action:
                asyncio.run(serve(chosen, machine, folder, folder.read(mends=True), manager))
    return units.install(ctx, data_dir) if action else manager.finish()


def _enrol(
    folder: DataFolder, wishes: Wishes, chosen: Settings, init: bool, join: str | None, restore: Path | None
) -> None:
    address = chosen.address
    if folder.is_enrolled:
        _warn_of_ignored(wishes, folder.read().credentials.identity)
        folder.point_admin_at(address)
    elif init + (join is not None) + (restore is not None) != 1:
        raise InputError(
            f"{folder.path} belongs to no cluster yet: give one of --init, --join TOKEN and --restore FILE"
        )
    elif join is not None:
        token = Token.from_text(join)
        _check_reachable(address, token)
        folder.join_cluster(wishes, token)
    else:
        backup = Backup.read(restore, ask_passphrase()) if restore else None
        folder.found_cluster(wishes, address, chosen.certificate_life_s, backup)
        log.warning(
            "%s holds the administrator's key: move it off this machine, and name it in FOGORCH_CONFIG",
            folder.admin_config,
        )


def _accelerators(told: list[str]) -> tuple[Accelerator, ...]:
    """What the operator says of a device overrules what was found."""
    given = [device for text in told for device in parse_accelerator(text)]
    paths = {path for device in given for path in device.paths}
    found = (device for device in discover() if paths.isdisjoint(device.paths))
    return tuple({device.id: device for device in (*found, *given)}.values())


def _host_name() -> str:
    return re.sub(r"[^a-z0-9]+", "-", socket.gethostname().split(".")[0].lower())[:56].strip("-") or "node"


def _reachable(listen: Address) -> Address:
    """The address to tell others, given one that may stand for all of this machine's."""
    if listen.host not in ("0.0.0.0", "[::]"):
        return listen
    links = (addresses for link, addresses in psutil.net_if_addrs().items() if is_physical(link))
    hosts = [
        address.address for addresses in links for address in addresses if address.family is socket.AF_INET
    ]
    if len(hosts) != 1:
        found = ", ".join(hosts) or "none"
        raise InputError(
            f"say with --advertise HOST:PORT where other nodes reach this one; its addresses are: {found}"
        )
    return Address(hosts[0], listen.port)


def _check_reachable(address: str, token: Token) -> None:
    if Address.parse(address).is_loopback and not any(Address.parse(d).is_loopback for d in token.doors):
        raise InputError(f"the other nodes could not reach {address}; give --listen an address that they can")


def _warn_of_ignored(wishes: Wishes, identity: Identity) -> None:
    for flag, wished, granted in (
        ("--name", "" if wishes.may_rename else wishes.name, identity.name),
        ("--zone", wishes.zone, identity.zone),
        ("--label", wishes.labels, identity.labels),
    ):
        if wished and wished != granted:
            log.warning(
                "%s is ignored: this node was granted %s when it joined", flag, granted or "no labels"
            )
