import hashlib
from random import Random

import pytest

from controller.registry.store import SPACE_BYTES
from fogorch.client import DeniedError, FogorchError, InputError, NotFoundError
from fogorch.learning.federated import calls
from fogorch.learning.federated.transfers import PIECE_BYTES, BlobRef, Piece
from fogorch.rpc.pipes import Chunk
from tests.support.federations import zero

CONTENT = Random(0).randbytes(5 * PIECE_BYTES + 17)


@pytest.fixture
def file(tmp_path):
    (path := tmp_path / "model.onnx").write_bytes(CONTENT)
    return path


@pytest.fixture
def registry(world):
    return world.owner.registry


def cut_short(done, total):
    if done == 3 * PIECE_BYTES:
        raise KeyboardInterrupt


def stored_pieces(world):
    with world.controller.database.transaction() as records:
        return list(records.sizes(Chunk))


def test_a_file_comes_back_whole_by_number_tag_or_as_the_one_in_use(registry, file, tmp_path):
    first = registry.push("m:v1", file, metadata={"input": "640x640"})
    registry.push("m", zero(), interim=True)
    assert (first.sha512, first.metadata) == (hashlib.sha512(CONTENT).hexdigest(), {"input": "640x640"})
    for reference in ("m", "m:1", "m:v1"):
        assert (registry.pull(reference, tmp_path / "out").number, (tmp_path / "out").read_bytes()) == (
            1,
            CONTENT,
        )
    assert list(registry.weights("m:latest")) == ["w"]
    with pytest.raises(NotFoundError, match="did you mean"):
        registry.weights("m:v11")


def test_a_version_is_promoted_only_if_it_is_no_worse(registry):
    pushed = [registry.push("m", zero(n + 1), loss=loss) for n, loss in enumerate([2, 3, 2])]
    assert [(v.is_interim, v.verdict) for v in pushed[1:]] == [
        (True, "worse than version 1"),
        (False, "no worse than version 1"),
    ]
    assert (registry.show("m").current, registry.promote("m:2").current) == (3, 2)


def test_tags_move_and_metadata_is_laid_over(registry):
    for size in (1, 2):
        registry.push("m", zero(size), tags=["stable", f"v{size}"])
    registry.describe("m", "Finds people", {"a": 1, "b": 2})
    registry.untag("m", "v2")
    info = registry.describe("m", metadata={"a": None})
    assert (info.description, info.metadata, info.tags) == ("Finds people", {"b": 2}, {"stable": 2, "v1": 1})


def test_transfers_go_on_where_they_were_even_through_a_restart(world, registry, file, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        registry.push("m", file, on_progress=cut_short)
    world.restart_controller()
    world.network.reset_counts()
    registry.push("m", file)
    with pytest.raises(KeyboardInterrupt):
        registry.pull("m", tmp_path / "out", on_progress=cut_short)
    assert not (tmp_path / "out").exists()
    registry.pull("m", tmp_path / "out")
    assert (world.network.calls["Upload"], world.network.calls["Download"]) == (1 + 3, 6)
    assert ((tmp_path / "out").read_bytes(), len(list(tmp_path.iterdir()))) == (CONTENT, 2)


def test_a_spoilt_part_is_fetched_anew_and_a_spoilt_store_is_named(world, registry, file, tmp_path):
    registry.push("m", file)
    with pytest.raises(KeyboardInterrupt):
        registry.pull("m", tmp_path / "out", on_progress=cut_short)
    next(tmp_path.glob(".out.*")).write_bytes(bytes(2 * PIECE_BYTES))
    registry.pull("m", tmp_path / "out")
    key = stored_pieces(world)[0]
    with world.controller.database.transaction() as records:
        records.put(Chunk(bytes(PIECE_BYTES)), key)
    with pytest.raises(FogorchError, match="SHA-512 is wrong"):
        registry.pull("m", tmp_path / "out")
    assert (tmp_path / "out").read_bytes() == CONTENT


def test_a_file_that_changes_while_it_is_pushed_is_refused(registry, file):
    with pytest.raises(InputError, match="another SHA-512"):
        registry.push("m", file, on_progress=lambda *_: file.write_bytes(CONTENT[::-1]))
    assert registry.show("m").versions == ()


def test_of_two_pushes_at_once_the_later_one_goes_on(world, registry, file):
    def begin_another(done, total):
        if done == PIECE_BYTES:
            world.owner._controllers.call(calls.UPLOAD, Piece("m", BlobRef("0" * 128, 9)))

    with pytest.raises(InputError, match="another push of yours"):
        registry.push("m", file, on_progress=begin_another)


def test_an_unfinished_push_is_named_when_room_runs_out_and_ends_with_its_users_access(world, registry, file):
    registry.push("m", zero())
    registry.share("m", writers="other")
    world.of("other", "provider")._controllers.call(
        calls.UPLOAD, Piece("m", BlobRef("0" * 128, SPACE_BYTES - 999))
    )
    with pytest.raises(InputError, match="a push to m that other has not finished"):
        registry.push("n", file)
    registry.share("m", readers="other")
    assert registry.push("n", file).number == 1


def test_access_lists_decide_who_reads_and_writes(world, registry):
    registry.push("m", zero())
    other = world.of("other", "provider").registry
    for act in (other.show, other.weights, other.promote, other.delete, world.client().registry.weights):
        with pytest.raises(NotFoundError, match="you have no model 'm'"):
            act("m")
    with pytest.raises(DeniedError, match="another user has"):
        other.push("m", zero())
    registry.share("m", readers="other")
    assert (list(other.weights("m")), other.show("m").readers) == (["w"], ())
    with pytest.raises(DeniedError, match="not change it"):
        other.push("m", zero())
    registry.share("m", writers="other")
    assert other.push("m", zero(2)).author == "other"
    for act in (lambda: other.share("m", readers="*"), lambda: other.delete("m")):
        with pytest.raises(DeniedError, match="only owner"):
            act()
    registry.share("m", remove="other")
    assert other.list() == ()


def test_knowing_a_checksum_does_not_give_the_bytes(world, registry):
    secret, other = registry.push("m", zero()), world.of("other", "provider")
    other.registry.push("own", zero(2))
    with pytest.raises(NotFoundError):
        other._controllers.call(calls.DOWNLOAD, Piece("own", secret.blob))
    assert other._controllers.call(calls.UPLOAD, Piece("own", secret.blob)).wanted == 0


def test_deleting_frees_the_bytes_but_not_those_of_the_version_in_use(world, registry, file):
    registry.push("m", file)
    with pytest.raises(InputError, match="is in use"):
        registry.delete("m:1")
    registry.push("m", zero())
    registry.delete("m:1")
    assert len(stored_pieces(world)) == 1
    registry.delete("m")
    assert stored_pieces(world) == []


def test_what_cannot_be_stored_is_refused_before_it_is_sent(world, registry, file, tmp_path):
    (tmp_path / "empty").touch()
    for source, options, why in (
        (tmp_path / "empty", {}, "is empty"),
        (tmp_path, {}, "no plain file"),
        (tmp_path / "none", {}, "cannot read"),
        (file, {"tags": ["7"]}, "cannot be a tag"),
        (file, {"metadata": {"a": "x" * 10**5}}, "limit"),
        ({"w": object()}, {}, "arrays of numbers"),
    ):
        with pytest.raises(InputError, match=why):
            registry.push("m", source, **options)
    assert not world.network.calls["Upload"]
    with pytest.raises(InputError, match="this needs"):
        world.owner._controllers.call(calls.UPLOAD, Piece("m", BlobRef("0" * 128, SPACE_BYTES + 1)))
