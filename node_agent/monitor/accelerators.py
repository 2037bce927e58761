"""Finds this node's GPUs and the like, and reads what an operator says of others."""

import asyncio
import contextlib
import csv
import os
import re
import subprocess
from collections.abc import Awaitable, Callable, Iterator
from pathlib import Path

import psutil

from fogorch.errors import InputError
from fogorch.spec.accelerators import Accelerator
from fogorch.spec.names import suggestion
from fogorch.spec.resources import parse_size

_SMI = (
    "nvidia-smi",
    "--query-gpu=index,uuid,name,memory.total,driver_version",
    "--format=csv,noheader,nounits",
)
_VENDORS = {"0x1002": "AMD", "0x8086": "Intel"}
_KEYS = ("type", "name", "memory", "path", "count", "driver", "driver_version", "id")
_MAX_COUNT = 64
_FIRST_PAUSE_S = 5.0
_LONGEST_PAUSE_S = 3600.0


def discover(root: Path = Path("/"), patience_s: float = 10) -> tuple[Accelerator, ...]:
    """It blocks. `root` is where `sys`, `dev` and `etc` are."""
    return (*_with_tegra(tuple(_nvidia(patience_s)), root), *_render_nodes(root), *_corals(root))


async def rediscover(
    known: tuple[Accelerator, ...],
    find: Callable[[], tuple[Accelerator, ...]],
    on_change: Callable[[tuple[Accelerator, ...]], None],
    sleep: Callable[[float], Awaitable[None]],
) -> None:
    """Looks again for ever, less and less often: at boot, a driver may load after the agent has started.

    A device stays once it is known, since `nvidia-smi` also fails now and then on one that is at work.
    """
    pause_s = _FIRST_PAUSE_S
    while True:
        await sleep(pause_s)
        found = await asyncio.to_thread(find)
        if (merged := tuple({device.id: device for device in (*known, *found)}.values())) != known:
            on_change(known := merged)
        pause_s = min(2 * pause_s, _LONGEST_PAUSE_S)


def parse_accelerator(text: str) -> tuple[Accelerator, ...]:
    """Parses text like `type=tpu,name=coral,memory=8M,path=/dev/apex_0`, where `path` may be repeated.

    With a `count` there are that many, which share the paths.
    """
    pairs = [(key.strip(), value.strip()) for key, _, value in (p.partition("=") for p in text.split(","))]
    for key, value in pairs:
        if key not in _KEYS:
            hint = suggestion(key, _KEYS) or f"; it has {', '.join(_KEYS)}"
            raise InputError(f"an accelerator has no {key[:40]!r}{hint}")
        if not value or (key == "path" and not value.startswith("/")):
            raise InputError(f"an accelerator's {key} needs {'an absolute path' if value else 'a value'}")
    given, paths = dict(pairs), tuple(value for key, value in pairs if key == "path")
    if "type" not in given or not (paths or {"driver", "id"} <= given.keys()):
        example = "type=tpu,path=/dev/apex_0"
        raise InputError(
            f"an accelerator needs a type, and a path or else a driver and an id, as in {example}"
        )
    count = given.get("count", "1")
    if not re.fullmatch("[0-9]{1,2}", count) or not 0 < int(count) <= (_MAX_COUNT if paths else 1):
        raise InputError(f"an accelerator's count goes from 1 to {_MAX_COUNT}, and above 1 it needs a path")
    name = given.get("id") or Path(paths[0]).name
    return tuple(
        Accelerator(
            f"{name}.{index}" if index else name,
            given["type"].lower(),
            given.get("name", ""),
            parse_size(given.get("memory", "0")),
            given.get("driver", ""),
            given.get("driver_version", ""),
            paths,
            index,
        )
        for index in range(int(count))
    )


def _nvidia(patience_s: float) -> Iterator[Accelerator]:
    for row in csv.reader(_output_of_smi(patience_s).splitlines(), skipinitialspace=True):
        if len(row) >= 5 and row[0].isdecimal():
            index, uuid, *name, mebibytes, version = row
            # A GPU that shares the machine's memory says [N/A].
            memory_bytes = int(mebibytes) * 2**20 if mebibytes.isdecimal() else 0
            yield Accelerator(uuid, "gpu", ", ".join(name), memory_bytes, "nvidia", version, index=int(index))


def _with_tegra(listed: tuple[Accelerator, ...], root: Path) -> tuple[Accelerator, ...]:
    """A Jetson is known by the files that NVIDIA's toolkit goes by, and its GPU uses the machine's memory.

    JetPack 6 and later also list that GPU in `nvidia-smi`, beside any that is plugged in.
    """
    release = _text(root / "etc/nv_tegra_release")
    if not release and not _text(root / "sys/devices/soc0/family").lower().startswith("tegra"):
        return listed
    cards = [gpu for gpu in listed if gpu.memory_bytes and "nvgpu" not in gpu.name]
    own = next((gpu for gpu in listed if gpu not in cards), None)
    model = _text(root / "sys/firmware/devicetree/base/model").rstrip("\0") or "NVIDIA Jetson"
    linux = re.search(r"R(\d+) .*?REVISION: ([\d.]+)", release)
    version = own.driver_version if own else ".".join(linux.groups() if linux else ())
    memory_bytes, index = psutil.virtual_memory().total, own.index if own else len(cards)
    return (Accelerator("tegra", "gpu", model, memory_bytes, "nvidia", version, index=index), *cards)


def _output_of_smi(patience_s: float) -> str:
    """Not `subprocess.run`, which waits for what it has killed: a hung driver keeps its callers alive."""
    try:
        smi = subprocess.Popen(
            _SMI, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
    except OSError:
        return ""
    try:
        return smi.communicate(timeout=patience_s)[0].decode(errors="replace")
    except subprocess.TimeoutExpired:
        smi.kill()
        with contextlib.suppress(subprocess.TimeoutExpired):
            smi.communicate(timeout=1)
        return ""


def _render_nodes(root: Path) -> Iterator[Accelerator]:
    drivers: list[str] = []
    for node in sorted(root.glob("sys/class/drm/renderD*")):
        card = node / "device"
        vendor = _VENDORS.get(_text(card / "vendor"))
        if vendor and (root / "dev/dri" / node.name).exists():
            driver, memory = (card / "driver").resolve().name, _text(card / "mem_info_vram_total")
            can_compute = driver == "amdgpu" and (root / "dev/kfd").exists()
            yield Accelerator(
                node.name,
                "gpu",
                _text(card / "product_name") or f"{vendor} {_text(card / 'device')}",
                int(memory) if memory.isdecimal() else 0,
                driver,
                _text(root / "sys/module" / driver / "version") or os.uname().release,
                (f"/dev/dri/{node.name}", *(["/dev/kfd"] if can_compute else [])),
                drivers.count(driver),
            )
            drivers.append(driver)


def _corals(root: Path) -> Iterator[Accelerator]:
    version = _text(root / "sys/module/apex/version")
    for index, path in enumerate(sorted(root.glob("dev/apex_*"))):
        yield Accelerator(
            path.name, "tpu", "Coral Edge TPU", 0, "apex", version, (f"/dev/{path.name}",), index
        )


def _text(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""
