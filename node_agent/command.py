"""`fogorch agent`."""

from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated

import typer

from fogorch.daemon import units
from fogorch.daemon.handover import hand_over
from fogorch.daemon.settings import Action, ActionArgument, DaemonCommand, SettingsFile
from fogorch.errors import InputError
from fogorch.learning.estimator import RISK
from node_agent import flags

app = typer.Typer(add_completion=False)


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
    samples_size: flags.SamplesSize = "64M",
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
    purge: Annotated[
        bool,
        typer.Option(
            "--purge", help="With uninstall: also delete its containers, volumes, data and settings."
        ),
    ] = False,
) -> None:
    """Run this machine's agent."""
    if purge and action is not Action.UNINSTALL:
        raise InputError("--purge goes only with `fogorch agent uninstall`")
    if not action:
        hand_over("node_agent.startup:run", ctx.params)
    if action is Action.UNINSTALL:
        from node_agent.uninstall import uninstall

        return uninstall(data_dir, Path(ctx.params["settings"]), runtime, purge=purge)
    if action is Action.INSTALL:
        units.check_rights()
    from node_agent.startup import Startup  # It loads the whole agent, which would be lost at a handover.

    startup = Startup(**ctx.params)
    if action is Action.CHECK:
        return print("The settings can be used.")
    startup.check_address()
    startup.enrol_if_new()
    return units.install(ctx, data_dir)
