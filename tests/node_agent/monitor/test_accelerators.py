import asyncio
import os

import psutil
import pytest

from fogorch.errors import InputError
from fogorch.spec.accelerators import Accelerator
from node_agent.monitor.accelerators import discover, parse_accelerator, rediscover


@pytest.fixture
def smi(tmp_path, monkeypatch):
    """Installs a script as the only nvidia-smi."""

    def install(script):
        (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\nPATH={os.defpath}\n{script}\n")
        (tmp_path / "nvidia-smi").chmod(0o755)

    monkeypatch.setenv("PATH", str(tmp_path))
    return install


def test_nvidia_gpus_are_read_from_the_drivers_tool(smi, tmp_path):
    smi("echo '0, GPU-5fd4, Tesla T4, 15360, 535.104.05'; echo '1, GPU-77a0, Orin (nvgpu), [N/A], 540.3.0'")
    assert discover(tmp_path) == (
        Accelerator("GPU-5fd4", "gpu", "Tesla T4", 15 * 2**30, "nvidia", "535.104.05"),
        Accelerator("GPU-77a0", "gpu", "Orin (nvgpu)", 0, "nvidia", "540.3.0", index=1),
    )


@pytest.mark.parametrize("script", [None, "echo NVIDIA-SMI has failed; exit 9", "exec sleep 600"])
def test_a_tool_that_is_absent_fails_or_hangs_finds_nothing(smi, tmp_path, script):
    if script:
        smi(script)
    assert discover(tmp_path, patience_s=0.2) == ()


ORIN = "NVIDIA Jetson Orin Nano Developer Kit"
JETPACK_5 = {"etc/nv_tegra_release": "# R35 (release), REVISION: 4.1, GCID: 33958178, BOARD: t186ref\n"}
JETPACK_6 = {"etc/nv_tegra_release": "# R36 (release), REVISION: 4.3, GCID: 38968081, BOARD: generic\n"}


@pytest.mark.parametrize(
    ("files", "script", "version", "others"),
    [
        (JETPACK_5, None, "35.4.1", []),
        (JETPACK_6, "echo '0, 9f16fab1, Orin (nvgpu), [N/A], 540.4.0'", "540.4.0", []),
        (JETPACK_6, "echo NVIDIA-SMI has failed; exit 9", "36.4.3", []),
        (JETPACK_6, "echo '0, GPU-5fd4, NVIDIA RTX A6000, 49140, 535.104.05'", "36.4.3", ["GPU-5fd4"]),
        ({"sys/devices/soc0/family": "Tegra\n"}, None, "", []),
    ],
    ids=["no tool", "no memory", "early boot", "with a card", "another distribution"],
)
def test_a_jetson_is_found_once_and_has_the_machines_memory(smi, tmp_path, files, script, version, others):
    for path, text in (files | {"sys/firmware/devicetree/base/model": f"{ORIN}\0"}).items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    if script:
        smi(script)
    own, *cards = discover(tmp_path)
    memory_bytes = psutil.virtual_memory().total
    assert own == Accelerator("tegra", "gpu", ORIN, memory_bytes, "nvidia", version, index=len(others))
    assert [card.id for card in cards] == others


def test_a_gpu_whose_driver_loads_late_is_found_and_outlasts_a_failure_of_the_tool(smi, tmp_path):
    coral, working = Accelerator("apex_0", "tpu"), "echo '0, GPU-5fd4, Tesla T4, 15360, 535.104.05'"
    scripts = ["exit 9", "echo No devices were found", working, *["exit 9", working] * 5]
    pauses_s, changes = [], []

    async def sleep(pause_s):
        if not scripts:
            raise asyncio.CancelledError
        pauses_s.append(pause_s)
        smi(scripts.pop(0))

    def note(devices):
        changes.append((sum(pauses_s), [device.id for device in devices]))

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(rediscover((coral,), lambda: discover(tmp_path), note, sleep))
    assert changes == [(35, ["apex_0", "GPU-5fd4"])]
    assert pauses_s[-2:] == [3600, 3600]


def test_render_nodes_and_corals_are_found_by_their_files(smi, tmp_path):
    files = dict.fromkeys(["dev/kfd", "dev/apex_0"], "") | {"sys/module/amdgpu/version": "6.7.0\n"}
    for number, vendor, driver in [(128, "0x8086", "i915"), (129, "0x1002", "amdgpu"), (130, "0x10de", "nv")]:
        card = tmp_path / f"sys/class/drm/renderD{number}/device"
        card.mkdir(parents=True)
        (card / "driver").symlink_to(f"../../bus/pci/drivers/{driver}")
        files |= {card / "vendor": f"{vendor}\n", card / "device": "0x46d1\n", f"dev/dri/renderD{number}": ""}
    files["sys/class/drm/renderD129/device/mem_info_vram_total"] = f"{2**33}\n"
    for path, text in files.items():
        (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / path).write_text(text)
    assert [(a.type, a.name, a.memory_bytes, a.driver_version, *a.paths) for a in discover(tmp_path)] == [
        ("gpu", "Intel 0x46d1", 0, os.uname().release, "/dev/dri/renderD128"),
        ("gpu", "AMD 0x46d1", 2**33, "6.7.0", "/dev/dri/renderD129", "/dev/kfd"),
        ("tpu", "Coral Edge TPU", 0, "", "/dev/apex_0"),
    ]


def test_an_operator_can_tell_of_other_kinds():
    assert parse_accelerator("type=TPU, name=coral,memory=8M,path=/dev/a,path=/dev/b,count=2") == tuple(
        Accelerator(name, "tpu", "coral", 2**23, paths=("/dev/a", "/dev/b"), index=index)
        for index, name in enumerate(["a", "a.1"])
    )
    assert parse_accelerator("type=gpu,driver=nvidia,id=MIG-1") == (
        Accelerator("MIG-1", "gpu", driver="nvidia"),
    )


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("", "has no ''"),
        ("type=tpu,pth=/dev/a", "path"),
        ("type=tpu", "needs a type, and a path"),
        ("path=/dev/a", "needs a type"),
        ("type=,path=/dev/a", "type needs a value"),
        ("type=tpu,path=a", "absolute"),
        ("type=tpu,path=/dev/a,count=0", "from 1 to 64"),
        ("type=tpu,path=/dev/a,memory=much", "not a size"),
    ],
)
def test_a_bad_description_is_explained(text, reason):
    with pytest.raises(InputError, match=reason):
        parse_accelerator(text)
