import itertools
import os
from dataclasses import replace

import pytest

from fogorch.errors import EngineError
from fogorch.spec.bundles import Bundle, File
from node_agent.runtime.bundle_files import BundleFiles

FIRST = {".": None, "same": b"1", "newer": b"1", "edited": b"1", "gone": b"1", "sub": None, "sub/gone": b"1"}
SECOND = {".": None, "same": b"1", "newer": b"2", "edited": b"2", "added": b"2"}


@pytest.fixture
def bundle_files(tmp_path):
    return BundleFiles(tmp_path / "files")


@pytest.fixture
def tree(tmp_path):
    return tmp_path / "files/shop/0/tree"


@pytest.fixture
def deploy(bundle_files, story_of):
    def deploy(files, source="conf", **fields):
        owner = {"uid": os.geteuid(), "gid": os.getegid()} | fields
        return bundle_files.place(story_of.bundling(story_of.launch(), source, files, **owner))

    return deploy


def contents(folder):
    found = {str(p.relative_to(folder)): None if p.is_dir() else p.read_bytes() for p in folder.rglob("*")}
    return {".": None} | found


def test_a_deploy_changes_only_what_is_still_as_it_was_written(deploy, tree):
    assert deploy(FIRST) == []
    assert contents(tree / "conf") == FIRST
    written = {"edited": b"mine", "gone": b"mine", "added": b"mine", "own": b"mine"}
    for name, content in written.items():
        (tree / "conf" / name).write_bytes(content)
    (tree / "conf/newer").chmod(0o600)
    same = (tree / "conf/same").stat().st_ino
    for _ in range(2):
        assert deploy(SECOND) == ["conf/added", "conf/edited", "conf/gone"]
        assert contents(tree / "conf") == SECOND | written
    assert (tree / "conf/same").stat().st_ino == same


def test_nothing_is_written_when_nothing_has_changed(deploy, monkeypatch):
    deploy(FIRST)
    monkeypatch.delattr(os, "fsync")
    assert deploy(FIRST) == []


def test_a_file_and_a_folder_can_take_each_others_place_unless_data_is_there(deploy, tree):
    for files in ({}, {".": b"file"}, FIRST, {".": b"again"}, {}):
        assert deploy(files) == []
        assert (tree / "conf").is_dir() == (files.get(".") is None)
    (tree / "conf/data").write_bytes(b"mine")
    assert deploy({".": b"file"}) == ["conf"]
    assert (tree / "conf/data").read_bytes() == b"mine"


def test_sources_inside_each_other_share_their_files(deploy, bundle_files, tree):
    deploy({".": b"1"}, "conf/same")
    deploy({}, "conf/data")
    assert deploy(FIRST, "conf") == []
    assert (tree / "conf").stat().st_mode & 0o777 == 0o755
    assert contents(tree / "conf") == FIRST | {"data": None}
    bundle_files.remove("shop")
    assert not tree.parents[1].exists()


def test_no_link_that_a_container_planted_is_followed(deploy, bundle_files, story_of, tree, tmp_path):
    outside = tmp_path / "outside"
    outside.mkdir()
    (outside / "gone").write_bytes(b"1")
    deploy(FIRST)
    for name in ("newer", "edited", "sub/gone"):
        (tree / "conf" / name).unlink()
    (tree / "conf/sub").rmdir()
    (tree / "conf/sub").symlink_to(outside)
    (tree / "conf/newer").symlink_to(outside / "gone")
    (tree / "conf/added").symlink_to(outside / "made")
    os.mkfifo(tree / "conf/edited")
    left = ["conf/added", "conf/edited", "conf/newer", "conf/sub", "conf/sub/new"]
    assert deploy(SECOND | {"sub": None, "sub/new": b"2"}) == left
    for source in ("conf/sub", "conf/sub/gone"):
        with pytest.raises(EngineError, match="a link is in its way"):
            bundle_files.path_of(story_of.launch().key, source)
    bundle_files.remove("shop")
    assert contents(outside) == {".": None, "gone": b"1"}


def test_a_path_that_leads_out_of_its_bundle_is_refused(bundle_files, story_of, tmp_path):
    launch = story_of.bundling(story_of.launch(), "conf", FIRST)
    forged = Bundle((File("xx/xx/x"),)).header.replace(b"xx/", b"../")
    with pytest.raises(EngineError, match="not a plain path"):
        bundle_files.place(replace(launch, bundles=dict.fromkeys(launch.bundles, (forged,))))
    assert list(tmp_path.rglob("x")) == []


@pytest.mark.parametrize("after", [FIRST, SECOND])
def test_a_crash_at_any_step_is_made_good_by_the_next_deploy(deploy, bundle_files, tree, monkeypatch, after):
    class Crash(BaseException):
        pass

    def step(_):
        if next(steps) == last:
            raise Crash

    monkeypatch.setattr(os, "fsync", step)
    for last in itertools.count():  # noqa: B007
        steps = itertools.repeat(-1)
        bundle_files.remove("shop")
        deploy(FIRST)
        steps = itertools.count()
        try:
            deploy(SECOND)
            break
        except Crash:
            assert deploy(after) == []
            assert contents(tree / "conf") == after
    assert last > 5


def test_an_agent_that_cannot_give_files_away_opens_them_up(deploy, tree, monkeypatch):
    monkeypatch.setattr(os, "geteuid", lambda: 4321)
    monkeypatch.setattr(os, "fchown", lambda *_: None)
    deploy(FIRST, uid=1000)
    assert [(tree / path).stat().st_mode & 0o777 for path in ("conf", "conf/same")] == [0o777, 0o666]


def test_a_manifest_from_a_later_release_is_refused(deploy, tree):
    deploy(FIRST)
    (tree.parent / "manifest.json").write_text('{"format": 2}')
    with pytest.raises(EngineError, match="has format 2"):
        deploy(SECOND)


def test_nothing_is_deleted_from_a_writable_source_even_through_one_around_it(bundle_files, story_of, tree):
    def deploy(files):
        launch = story_of.bundling(story_of.launch(), "app", files, uid=os.geteuid(), gid=os.getegid())
        return bundle_files.place(replace(launch, writable=("app/data",)))

    data = {"data": None, "data/settings": b"EUR", "data/db": b"tables"}
    deploy({".": None, "code": b"1"} | data)
    assert deploy({".": None}) == []
    assert deploy({".": None, "data": None, "data/db": None}) == ["app/data/db"]
    assert contents(tree / "app") == {".": None} | data
