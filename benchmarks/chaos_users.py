"""One user of the chaos benchmark, who changes stacks without end and prints each request as a line of JSON.

It never repeats a request and never waits for one to take effect. Most stacks get a few requests and are then
left alone for good, so that a later request does not hide the loss of an earlier one.
"""

import json
import shutil
import sqlite3
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, replace
from itertools import count
from pathlib import Path
from random import Random

from fogorch.client import Client, FogorchError
from fogorch.codec import wire
from fogorch.compose import read_compose
from fogorch.records.requests import Request, request_key
from fogorch.security.signing import Signed
from node_agent.store.records import RECORDS

LABEL = "chaos.request"
_OPEN_STACKS = 3
_MOST_KEPT = 6
_FILE_BYTES = 100_000
_PAUSE_S = (0.5, 4)
_POLICIES = {"web": "replace", "db": "wait", "solo": "fence"}


@dataclass(frozen=True)
class UserRequest:
    """`replicas` is by service, and empty for a removal. The service `probe` is global."""

    stack: str
    serial: int
    replicas: dict[str, int]
    copies: int = 0
    """As acknowledged, and 0 if it was refused."""
    disks: int = 0
    """How many were found to hold it just after that."""
    version: int = 0
    error: str = ""

    def write(self, folder: Path, image: str) -> Path:
        """Its containers stay up only if their file, secret and variable all belong to this request."""
        (folder / "file").write_bytes(b"%d\n" % self.serial + Random(self.serial).randbytes(_FILE_BYTES))
        (folder / "secret").write_text(str(self.serial))
        read = "$$(head -n 1 /file) $$(cat /run/secrets/key) $$SERIAL"
        script = f'test "{read}" = "{self.serial} {self.serial} {self.serial}" && exec sleep 100000'
        lines = ["volumes: {data: {}}"] if "db" in self.replicas else []
        lines += ["secrets: {key: {file: ./secret}}", "configs: {file: {file: ./file}}", "services:"]
        for service, replicas in self.replicas.items():
            size = "mode: global" if service == "probe" else f"replicas: {replicas}"
            # A rollback would be right after a full disk, and would leave open what was asked for.
            pace = "update_config: {monitor: 1s, failure_action: continue}"
            keys = [f"image: {image}", f"command: [sh, -c, '{script}']", "stop_signal: SIGKILL"]
            keys += [f"labels: {{{LABEL}: '{self.serial}'}}", f"environment: {{SERIAL: '{self.serial}'}}"]
            keys += ["secrets: [key]", "configs: [file]"]
            policy = f", on_loss: {_POLICIES[service]}" if service in _POLICIES else ""
            keys += [f"deploy: {{{size}, {pace}}}", f"x-fogorch: {{radar: {{disk: 0}}{policy}}}"]
            keys += ["volumes: [data:/data]"] if service == "db" else []
            lines += [f"  {service}:", *(f"    {key}" for key in keys)]
        (folder / "compose.yaml").write_text("\n".join(lines))
        return folder / "compose.yaml"


def requests(user: str, rng: Random) -> Iterator[UserRequest]:
    names, serials, kept = (f"{user}-{number}" for number in count()), count(1), []

    def life(stack: str) -> Iterator[UserRequest]:
        extra = rng.choice(("", "", "db", "db", "solo", "probe"))
        for step in range(rng.randint(1, 4)):
            replicas = {"web": rng.randint(1, 3)} | ({extra: 1} if extra else {})
            yield UserRequest(stack, next(serials), {} if step == 1 and rng.random() < 0.2 else replicas)
        kept.append(stack)
        if len(kept) > _MOST_KEPT:
            yield UserRequest(kept.pop(rng.randrange(len(kept))), next(serials), {})

    lives = [life(next(names)) for _ in range(_OPEN_STACKS)]
    while True:
        index = rng.randrange(len(lives))
        if request := next(lives[index], None):
            yield request
        else:
            lives[index] = life(next(names))


def version_on(folder: Path, stack: str) -> int:
    """Reads a copy, which leaves the agent's files as they are. 0 if it is not there, or the copy is torn."""
    with tempfile.TemporaryDirectory() as scratch, suppress(sqlite3.DatabaseError):
        for name in ("state.sqlite-wal", "state.sqlite"):
            with suppress(FileNotFoundError):
                shutil.copy(folder / name, scratch)
        with closing(sqlite3.connect(Path(scratch, "state.sqlite"))) as db:
            query = "SELECT value FROM records WHERE kind = ? AND key = ?"
            for (value,) in db.execute(query, [RECORDS.name, request_key(stack)]):
                return wire.decode(Request, wire.decode(Signed, value).payload).counter
    return 0


def submit(
    request: UserRequest, image: str, via: str, folders: list[Path], *, with_volumes: bool
) -> UserRequest:
    try:
        with Client.connect(via=via) as client, tempfile.TemporaryDirectory() as folder:
            if request.replicas:
                file = request.write(Path(folder), image)
                receipt = client.deploy(read_compose(file, name=request.stack), pin=False)
            else:
                receipt = client.remove(request.stack, volumes=with_volumes)
    except FogorchError as error:
        return replace(request, error=str(error))
    disks = sum(
        any(version_on(folder, request.stack) >= receipt.version for _ in range(2)) for folder in folders
    )
    return replace(request, copies=receipt.copies, disks=disks, version=receipt.version)


def main(user: str, seed: str, seconds: str, images: str, *nodes: str) -> None:
    """Each node is `ADDRESS=DATA_FOLDER`."""
    rng, ends_at = Random(f"{user} {seed}"), time.monotonic() + float(seconds)
    folders = {address: Path(folder) for address, folder in (node.split("=") for node in nodes)}
    for request in requests(user, rng):
        if time.monotonic() > ends_at:
            return
        image, via = rng.choice(images.split(",")), rng.choice(list(folders))
        done = submit(request, image, via, [*folders.values()], with_volumes=rng.random() < 0.5)
        print(json.dumps(asdict(done)), flush=True)
        time.sleep(rng.uniform(*_PAUSE_S))


if __name__ == "__main__":
    main(*sys.argv[1:])
