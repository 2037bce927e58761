"""`fogorch controller`."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from controller.context import Context
from controller.database import Database
from controller.estimator.rounds import Policy
from controller.folder import DataFolder
from controller.service import Controller
from fogorch.daemon import units
from fogorch.daemon.manager import Manager, start_logging
from fogorch.daemon.memory import reuse_freed_memory
from fogorch.daemon.settings import Action, ActionArgument, DaemonCommand, SettingsFile
from fogorch.errors import InputError
from fogorch.learning.estimator.files import read_model, shipped_model
from fogorch.learning.plugins import load_plugin
from fogorch.rpc import server
from fogorch.rpc.joining import JoinOptions, locked
from fogorch.security.identity import Role
from fogorch.security.tokens import Token
from fogorch.spec.addresses import Address
from fogorch.spec.durations import parse_duration
from fogorch.spec.names import check_name
from fogorch.spec.resources import parse_size

app = typer.Typer(add_completion=False)


@app.command(
    cls=DaemonCommand,
    epilog="Example: fogorch controller --data-dir /var/lib/models --listen 10.9.0.1:7500 --join TOKEN",
)
def controller(
    ctx: typer.Context,
    action: ActionArgument = None,
    *,
    settings: SettingsFile = None,
    data_dir: Annotated[
        Path, typer.Option(metavar="DIR", help="Where it keeps its identity and its models.")
    ],
    listen: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Nodes and users dial this.")
    ] = "127.0.0.1:7500",
    advertise: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="Where nodes reach it, if not at --listen.")
    ] = "",
    join: Annotated[
        str, typer.Option(metavar="TOKEN", help="Join with a token from `fogorch token --controller`.")
    ] = "",
    name: Annotated[str, typer.Option(help="By default `controller`, with a number if that is taken.")] = "",
    database: Annotated[
        str,
        typer.Option(
            metavar="URL",
            help="A PostgreSQL database, which controllers can share.",
        ),
    ] = "",
    round_every: Annotated[
        str, typer.Option(metavar="TIME", help="From the start of a round to the next.")
    ] = "1h",
    deadline: Annotated[
        str, typer.Option(metavar="TIME", help="How long zones get to train, and then to judge.")
    ] = "10m",
    start_from: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="The first model of a new database, from `fogorch replay train`."),
    ] = None,
    plugin: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A Python file with your own `aggregate`.")
    ] = None,
    space_per_user: Annotated[
        str, typer.Option(metavar="SIZE", help="What the models of one owner may take in the registry.")
    ] = "20G",
) -> None:
    """Run learning rounds and federations, and keep the models. Placement never needs it."""
    start_logging()
    if action is Action.UNINSTALL:
        return units.uninstall("controller", data_dir)
    if action is Action.INSTALL:
        units.check_rights()
    address, reachable = Address.parse(listen), Address.parse(advertise or listen)
    policy = Policy(
        parse_duration("--round-every", round_every),
        parse_duration("--deadline", deadline),
        load_plugin(plugin),
    )
    space_bytes = parse_size(space_per_user)
    if min(policy.every_s, policy.deadline_s) < 1:
        raise InputError("--round-every and --deadline must be a second or more")
    if reachable.host in ("0.0.0.0", "[::]"):
        raise InputError("say with --advertise HOST:PORT where nodes reach this controller")
    if database and not database.startswith(("postgresql://", "postgres://")):
        raise InputError(
            "--database must look like postgresql://USER@HOST/NAME; without it, models go into --data-dir"
        )
    first, folder = (read_model(start_from) if start_from else shipped_model()).weights, DataFolder(data_dir)
    store = Database.postgres(database) if database else Database.sqlite(folder.database)
    join_options = JoinOptions(check_name("node", name or "controller"), not name, role=Role.CONTROLLER)
    if action is Action.CHECK:
        return print("The settings can be used.")
    manager = Manager()
    reuse_freed_memory(in_all_threads=True)

    async def serve() -> None:
        ended, loop = manager.run(), asyncio.get_running_loop()
        with closing(store), ThreadPoolExecutor(1) as thread:
            in_thread = partial(loop.run_in_executor, thread)
            context = Context(
                folder.credentials, store, time.time, in_thread, asyncio.to_thread, folder.ask_soon
            )
            service = Controller(context, first, policy, space_bytes)
            listener = await server.listen(
                lambda: folder.credentials, address, context.router, user_rate=server.NODE_RATE
            )

            def take_up_renewal() -> None:
                context.trust.adopt(folder.credentials)
                folder.announce(str(reachable))

            try:
                folder.keep_renewed(take_up_renewal)
                await asyncio.to_thread(folder.announce, str(reachable))
                manager.ready(f"{context.name} is listening on {address}")
                await ended
            finally:
                service.close()
                await listener.stop(grace=1)

    with nullcontext() if action and folder.is_enrolled else locked(folder.path, "controller"):
        if not folder.is_enrolled:
            if not join:
                raise InputError(
                    f"{folder.path} belongs to no cluster yet: give --join with a token "
                    "from `fogorch token --controller`"
                )
            folder.join(join_options, Token.from_text(join))
        if not action:
            asyncio.run(serve())
    return units.install(ctx, data_dir) if action else manager.finish()
