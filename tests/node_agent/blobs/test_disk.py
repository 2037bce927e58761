"""What the real disk and the simulated one both promise, and what only the real one has to mind."""

import shutil
from contextlib import closing
from random import Random

import pytest

from fogorch.errors import InputError, StoreError
from node_agent.blobs.disk import FileChunkDisk
from sim.hardware import SimChunkDisk, SimStore

ONE, TWO = bytes([1] * 32), bytes([2] * 32)


@pytest.fixture
def real(tmp_path):
    with closing(FileChunkDisk(tmp_path / "blobs")) as disk:
        yield disk


@pytest.mark.parametrize("is_real", [True, False])
def test_each_space_has_its_own_chunks(real, is_real):
    disk = real if is_real else SimChunkDisk(SimStore(Random()))
    assert (disk.spaces(), disk.size_of("shop", ONE), disk.read("shop", ONE, 0, 9)) == ([], 0, b"")
    disk.write("shop", {ONE: b"first", TWO: b"second"}, 0)
    disk.flush()
    disk.write("web", {bytes([number] * 32): b"other" for number in range(50)}, 0)
    disk.flush()
    assert (disk.spaces(), dict(disk.chunks("shop"))) == (["shop", "web"], {ONE: 5, TWO: 6})
    assert [disk.read("shop", TWO, *span) for span in ((0, 99), (3, 2), (6, 1))] == [b"second", b"on", b""]
    disk.remove("shop", ONE)
    assert (disk.size_of("shop", ONE), disk.size_of("web", ONE)) == (0, 5)
    disk.remove_space("web")
    assert disk.spaces() == ["shop"]


def test_a_large_blob_leaves_room_for_others_and_a_secret_still_fits(real, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: (10**10, 0, 10**8))
    for chunks in ({ONE: b"a part of 1 GiB"}, {}):
        with pytest.raises(StoreError, match="is full"):
            real.write("shop", chunks, 2**30)
    real.write("shop", {TWO: b"secret"}, 6)
    assert dict(real.chunks("shop")) == {TWO: 6}


def test_a_space_is_never_a_path(real):
    with pytest.raises(InputError, match="cannot name a stack"):
        real.remove_space("..")
