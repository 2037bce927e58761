from random import Random

import pytest
import zstandard
from hypothesis import given
from hypothesis import strategies as st

from fogorch.blobs.chunks import LEAF, children_of, content_of, digest_of
from fogorch.blobs.cutting import ChunkTree
from fogorch.blobs.keys import fits, name_of, root_of
from fogorch.blobs.pacing import MAX_PIECE_BYTES, Pacer
from fogorch.errors import ProtocolError
from fogorch.security.encryption import Cipher
from fogorch.spec.bundles import Bundle, BundleReader, File, InMemory

SECRET = bytes(32)


def chunks_of(tree, digest=None):
    chunk = tree.read(digest or tree.root.digest)
    below = (chunks_of(tree, child.digest) for child in children_of(chunk))
    return {digest_of(chunk): chunk} | {key: value for each in below for key, value in each.items()}


@given(st.binary(max_size=100), st.sampled_from([0, 1, 5000, 40_000]))
def test_any_content_comes_back(piece, times):
    tree = ChunkTree(InMemory(piece * times), SECRET)
    assert b"".join(content_of(tree.root.digest, tree.key, tree.read)) == piece * times


def test_an_insertion_anywhere_changes_few_chunks_and_another_secret_changes_all():
    content = Random(0).randbytes(8_000_000)
    before = chunks_of(tree := ChunkTree(InMemory(content), SECRET))
    assert len(content) < tree.root.tree_bytes == sum(map(len, before.values())) < 1.01 * len(content)
    for at in (0, 3_000_000, len(content)):
        after = chunks_of(ChunkTree(InMemory(content[:at] + b"a line\n" + content[at:]), SECRET))
        assert 0 < sum(len(after[digest]) for digest in after.keys() - before.keys()) < 100_000
    assert before.keys().isdisjoint(chunks_of(ChunkTree(InMemory(content), bytes([1] * 32))))


def test_short_secrets_are_all_of_one_size():
    assert len({ChunkTree(InMemory(b"x1" * n), SECRET).root.size_bytes for n in range(20)}) == 1


def test_a_chunk_that_would_unpack_to_too_much_is_refused():
    bomb = LEAF + Cipher(SECRET).encrypt(zstandard.compress(bytes(10**7)))
    with pytest.raises(ProtocolError, match="more than a chunk may"):
        list(content_of(digest_of(bomb), SECRET, lambda _: bomb))


def test_a_name_takes_only_its_own_key_and_never_leads_out_of_the_store():
    name = name_of(SECRET, b"key")
    assert (root_of(name), fits(name, b"key"), fits(name, b"other")) == (SECRET, True, False)
    for bad in ("/etc/passwd", "abcd", "zz" * 32):
        with pytest.raises(ProtocolError, match="not the name of a blob"):
            root_of(bad)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ([File("a", size_bytes=2**31)], "too large"),
        ([File("a"), File("a")], "a path twice"),
        ([File("a", size_bytes=9)], "ends too early"),
    ],
)
def test_a_bundle_that_lies_is_refused(files, cause):
    def read():
        reader = BundleReader([Bundle(tuple(files)).header, b"short"])
        return list(reader.content_of(reader.files[0]))

    with pytest.raises(ProtocolError, match=cause):
        read()


@pytest.mark.parametrize(
    ("bytes_per_s", "piece_bytes"), [(1000, 512), (30_000, 7500), (10**8, MAX_PIECE_BYTES)]
)
@pytest.mark.parametrize("round_trip_s", [0.001, 0.3])
def test_pieces_come_to_hold_a_link_up_for_the_set_time(bytes_per_s, piece_bytes, round_trip_s):
    pacer = Pacer()
    pacer.note_round_trip(round_trip_s)
    for _ in range(40):
        pacer.note_piece(pacer.piece_bytes, round_trip_s + pacer.piece_bytes / bytes_per_s, 0.25)
    assert pacer.piece_bytes == pytest.approx(piece_bytes, rel=0.01)
