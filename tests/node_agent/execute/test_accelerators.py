import os

import pytest

from fogorch.core.accelerators import Accelerator
from fogorch.core.errors import InputError
from node_agent.monitor.accelerators import discover, parse_accelerator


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
