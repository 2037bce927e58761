"""`fogorch sdn`."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from ipaddress import IPv4Network
from pathlib import Path
from typing import Annotated

import typer

from fogorch.daemon import units
from fogorch.daemon.manager import Manager, start_logging
from fogorch.daemon.settings import Action, ActionArgument, DaemonCommand, SettingsFile
from fogorch.errors import InputError
from fogorch.extras import needing
from fogorch.rpc.joining import JoinOptions, locked
from fogorch.security.identity import Role
from fogorch.security.tokens import Token
from fogorch.spec.addresses import Address
from fogorch.spec.names import check_name
from sdn.changes import ChangeFilter
from sdn.folder import DataFolder
from sdn.publisher import Publisher
from sdn.source import Source

DEFAULT_OPENFLOW = "127.0.0.1:6653"
MAX_SCANNED = 4096
_LOOK_EVERY_S = 0.25

app = typer.Typer(add_completion=False)


@app.command(
    cls=DaemonCommand,
    epilog="Example: fogorch sdn --data-dir /var/lib/sdn --openflow 10.9.0.1:6653 --join TOKEN",
)
def sdn(
    ctx: typer.Context,
    action: ActionArgument = None,
    *,
    settings: SettingsFile = None,
    data_dir: Annotated[Path, typer.Option(metavar="DIR", help="Where it keeps its identity.")],
    join: Annotated[
        str, typer.Option(metavar="TOKEN", help="Join with a token from `fogorch token --sdn`.")
    ] = "",
    name: Annotated[str, typer.Option(help="By default `sdn`, with a number if that is taken.")] = "",
    openflow: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help=f"Switches dial this. The default source, at {DEFAULT_OPENFLOW}."
        ),
    ] = None,
    watch: Annotated[bool, typer.Option("--watch", help="Leave forwarding to something else.")] = False,
    scan: Annotated[
        list[str] | None, typer.Option(metavar="NETWORK", help="Ask by ARP for every address in it.")
    ] = None,
    onos: Annotated[str | None, typer.Option(metavar="URL", help="Read ONOS.")] = None,
    onos_user: Annotated[str, typer.Option(metavar="NAME", help="To log in there.")] = "",
    onos_password: Annotated[
        str, typer.Option(metavar="TEXT", help="Better set FOGORCH_SDN_ONOS_PASSWORD.", show_default=False)
    ] = "",
    graphml: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Read a file, again at each change.")
    ] = None,
) -> None:
    """Tell the cluster what its network looks like. Placement never needs it."""
    start_logging()
    if action is Action.UNINSTALL:
        return units.uninstall("sdn", data_dir)
    if action is Action.INSTALL:
        units.check_rights()
    if sum(flag is not None for flag in (openflow, onos, graphml)) > 1:
        raise InputError("give one of --openflow, --onos and --graphml; run it again for a second source")
    if (watch or scan) and (onos is not None or graphml):
        raise InputError("--watch and --scan go with --openflow only")
    join_options = JoinOptions(check_name("node", name or "sdn"), not name, role=Role.SDN)
    folder = DataFolder(data_dir)
    address, manager = Address.parse(openflow or DEFAULT_OPENFLOW), Manager()
    if graphml:
        from sdn.graphml import GraphFile

        start_source: Callable[[], Source] = partial(GraphFile, graphml)
    elif onos is not None:
        from sdn.onos import Onos

        start_source = partial(Onos, onos, onos_user, onos_password)
    else:
        start_source = _switches(address, scan or [], watch=watch)
    if action and (graphml or onos is not None):
        start_source()  # These call nobody until they are looked at.
    if action is Action.CHECK:
        return print("The settings can be used.")
    if not (folder.is_enrolled or join):
        raise InputError(
            f"{folder.path} belongs to no cluster yet: give --join with a token from `fogorch token --sdn`"
        )
    token = None if folder.is_enrolled else Token.from_text(join)
    if action:
        if token:
            with locked(folder.path, "topology source"):
                folder.join(join_options, token)
        return units.install(ctx, data_dir)
    manager.listen()
    with suppress(KeyboardInterrupt), locked(folder.path, "topology source"):
        # The source starts first: the way to the signer may lead through the switches.
        source = start_source()
        if token:
            folder.join(join_options, token)
        folder.keep_renewed()
        publisher = Publisher(folder, ChangeFilter(is_measured=not graphml))
        manager.ready("the topology source is running")
        while True:
            manager.feed()
            publisher.step(source.look(publisher.wanted, time.monotonic()), time.monotonic())
            time.sleep(_LOOK_EVERY_S)
    return manager.finish()


def _switches(address: Address, scan: list[str], *, watch: bool) -> Callable[[], Source]:
    try:
        networks = [IPv4Network(text, strict=False) for text in scan]
    except ValueError as error:
        raise InputError(f"--scan takes an IPv4 network such as 10.1.2.0/24: {error}") from None
    if (count := sum(network.num_addresses for network in networks)) > MAX_SCANNED:
        raise InputError(f"--scan covers {count:,} addresses; the most is {MAX_SCANNED:,}, which is a /20")
    with needing("sdn", "OpenFlow"):
        from sdn.openflow.switches import Switches

    return partial(
        Switches, address, [str(host) for network in networks for host in network.hosts()], watch=watch
    )
