"""`fogorch agent uninstall`: takes the agent off a machine. It deletes data only with `--purge`."""

import asyncio
import os
import shutil
import time
from contextlib import suppress
from pathlib import Path

from fogorch.daemon import units
from fogorch.daemon.settings import delete_table
from fogorch.errors import EngineError, StoreError
from fogorch.rpc.joining import locked
from fogorch.security.signing import Trust
from node_agent.daemon import open_runtime, owner_of
from node_agent.docker.api import Api
from node_agent.docker.client import Client
from node_agent.docker.containers import OWNER
from node_agent.doctor.membership import runtime_of
from node_agent.folder import DataFolder
from node_agent.network.names import range_of
from node_agent.network.sockets import HostSockets
from node_agent.runtime.interface import ContainerKey, Runtime
from node_agent.runtime.volatile import MEMORY, Secrets
from node_agent.runtime.watchdogs import WatchdogHandle, Watchdogs
from node_agent.volumes.storage import image_volumes_in

_OWN_FILES = (
    *("blobs", "files", "processes", "models", "samples.sqlite*", "state.sqlite*", "state.count"),
    *("admin.toml", "joining.toml", "node.spare.toml", "node.toml"),
)
"""The data folder may hold other files too. The identity goes last, so that a purge can be repeated."""


def uninstall(data_dir: Path, settings: Path, runtime_kind: str, *, purge: bool) -> None:
    folder = DataFolder(data_dir)
    os.environ.update(units.environment_of("agent"))
    print(f"{units.remove('agent')}.")
    if folder.is_enrolled:
        with locked(folder.path, "agent"):
            asyncio.run(_clean_up(folder, runtime_of(folder) or runtime_kind, purge=purge))
            if purge:
                _delete_folder(folder.path)
    if purge:
        delete_table(settings, "agent")
    elif folder.is_enrolled:
        print(
            f"Its containers, its volumes, {folder.path} and its settings stay, so that no data is lost and "
            "`fogorch agent install` can carry on with them.\n"
            f"To delete them all, run `{_purge_command()}`."
        )


def _purge_command() -> str:
    """Includes DOCKER_HOST, since the unit has gone and nothing else names the engine."""
    engine = f"DOCKER_HOST={host} " if (host := os.environ.get("DOCKER_HOST")) else ""
    return f"{engine}fogorch agent uninstall --purge"


async def _clean_up(folder: DataFolder, kind: str, *, purge: bool) -> None:
    credentials = folder.read().credentials
    node, owner = credentials.identity.name, owner_of(credentials)
    if kind == "docker":
        await HostSockets().release(range_of(Trust(credentials.authority).cluster, node))
    runtime = open_runtime(kind, owner, folder)
    try:
        if purge:
            await _delete_work(runtime, owner)
            print(
                f"The containers, networks and volumes of {node} are deleted, and its images stay. "
                f"If its cluster lives on, run `fogorch node rm {node}`."
            )
        else:
            await _leave_work(runtime, folder.files if kind == "docker" else folder.processes)
    except EngineError as error:
        if purge:
            raise EngineError(
                f"{error}; run `{_purge_command()}` once that is mended, or delete {folder.path}"
            ) from None
        print(f"Secrets may be left in {MEMORY} until you run this again, or reboot: {error}.")
    finally:
        await runtime.close()


async def _leave_work(runtime: Runtime, home: Path) -> None:
    watchdogs = Watchdogs(home)
    if fenced := [key for key in (await runtime.survey()).containers if watchdogs.handle_of(key).ask()]:
        print(f"Fenced work cannot run without an agent, and stops as its lease ends: {_named(fenced)}.")
    for key in fenced:
        await asyncio.to_thread(_wait_out, watchdogs.handle_of(key))
    containers = (await runtime.survey()).containers
    for key in (key for key, container in containers.items() if not container.running):
        Secrets(home, key).remove()
        watchdogs.handle_of(key).clear()
    if running := [key for key, container in containers.items() if container.running]:
        print(f"These run on, with no restarts and no calls between groups: {_named(running)}.")


def _wait_out(handle: WatchdogHandle) -> None:
    while handle.ask():
        time.sleep(0.1)
    handle.wait_until_gone()


async def _delete_work(runtime: Runtime, owner: str) -> None:
    def delete_rest(api: Client) -> None:
        ours = {"label": [f"{OWNER}={owner}"]}
        api.post("networks/prune", filters=ours)
        for volume in api.get("volumes", filters=ours)["Volumes"] or ():
            api.delete(f"volumes/{volume['Name']}")

    containers = (await runtime.survey()).containers
    await asyncio.gather(*map(runtime.remove, containers))
    for key, container in containers.items():  # Release 0.1.0 put no label on these.
        for path in image_volumes_in(runtime, key, container):
            await runtime.remove_volume(container.volumes[path])
    if runtime.kind == "docker":
        await Api().call("delete the volumes", delete_rest)


def _delete_folder(folder: Path) -> None:
    try:
        for path in (path for pattern in _OWN_FILES for path in folder.glob(pattern)):
            shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    except OSError as error:
        raise StoreError(f"cannot delete {error.filename}: {error.strerror}") from None
    with suppress(OSError):
        folder.rmdir()
    print(f"The agent's files in {folder} are deleted." if folder.exists() else f"{folder} is deleted.")


def _named(keys: list[ContainerKey]) -> str:
    return ", ".join(map(str, sorted(keys)))
