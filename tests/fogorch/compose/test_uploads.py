import json
import os
from dataclasses import replace

import pytest

from fogorch.client import InputError
from fogorch.compose import ComposeError
from fogorch.spec.bundles import MAX_FILES, MAX_SECRET_BYTES, MAX_STACK_BYTES, BundleReader, File
from fogorch.spec.stack import Mount, MountKind


def files_in(bundle):
    reader = BundleReader(bundle.pieces())
    return [
        replace(f, content=b"".join(reader.content_of(f)), size_bytes=0, digest=b"") for f in reader.files
    ]


@pytest.fixture
def pack(read_web):
    """The source of one relative mount, its files by path, and the warnings."""

    def pack(source, keys=""):
        compose = read_web(f"volumes: ['{source}:/in']\n    {keys}")
        (mount,) = compose.stack.groups[0].services[0].mounts
        assert mount.kind is MountKind.BUNDLE
        files = files_in(compose.bundles[mount.blob]) if mount.blob else ()
        return mount.source, {file.path: file for file in files}, compose.warnings

    return pack


def sparse(path, size_bytes):
    with path.open("wb") as file:
        file.truncate(size_bytes)


def test_a_folder_travels_in_order_with_its_permissions(pack, write, folder):
    write({"conf/z": "last", "conf/bin/run": "#!/bin/sh"})
    (folder / "conf/bin/run").chmod(0o4750)
    source, files, warnings = pack("./x/../conf/")
    assert (source, list(files), warnings) == ("conf", [".", "bin", "bin/run", "z"], ())
    assert files["bin"].is_folder
    assert files["bin/run"] == File("bin/run", content=b"#!/bin/sh", mode=0o750)


@pytest.mark.parametrize(
    ("written", "source", "paths"),
    [
        ("./conf/a", "conf/a", ["."]),
        ("./absent", "absent", []),
        (".", ".", [".", "compose.yaml", "conf", "conf/a"]),
        ("../shop/conf", "conf", [".", "a"]),
        ("../common", ".outside-1/common", [".", "b"]),
    ],
)
def test_a_source_has_a_plain_name(pack, write, written, source, paths):
    write({"conf/a": "", "../common/b": ""})
    found, files, _ = pack(written)
    assert (found, list(files)) == (source, paths)


def test_nested_sources_are_each_whole_and_named_by_their_hash(read_web, write):
    write({"a/b/c": "text"})
    compose = read_web("volumes: [./a:/a, ./a/b:/b, ./a/b:/c]")
    bundles = [compose.bundles[mount.blob] for mount in compose.stack.groups[0].services[0].mounts]
    assert [len(files_in(bundle)) for bundle in bundles] == [3, 2, 2]
    assert compose.bundles.keys() == {bundle.digest.hex() for bundle in bundles}


def test_any_part_of_a_bundle_can_be_read_and_a_file_that_has_changed_is_noticed(read_web, write):
    write({"conf/a": "first", "conf/b": "", "conf/c": "second"})
    (bundle,) = read_web("volumes: [./conf:/a]").bundles.values()
    whole = b"".join(bundle.pieces())
    assert all(bundle.read(start, 7) == whole[start : start + 7] for start in range(len(whole) - 6))
    write({"conf/c": "other!"})
    with pytest.raises(InputError, match="conf/c has changed since the Compose file was read"):
        list(bundle.pieces())


@pytest.mark.parametrize(("user", "owner"), [("app", (0, 0)), ("'472'", (472, 0)), ("'7:8'", (7, 8))])
def test_files_belong_to_a_numeric_user(pack, write, user, owner):
    write({"conf/a": ""})
    assert {(file.uid, file.gid) for file in pack("./conf", f"user: {user}")[1].values()} == {owner}


def test_only_links_that_stay_inside_are_followed(pack, write, folder):
    write({"conf/a": "", "common/b": "shared", "../private": "mine"})
    for name, target in {
        "in": "../common",
        "out": "../../private",
        "up": ".",
        "no": "gone",
        "me": "me",
    }.items():
        (folder / "conf" / name).symlink_to(target)
    os.mkfifo(folder / "conf/pipe")
    (folder / "conf" / os.fsdecode(b"caf\xe9")).touch()
    _, files, warnings = pack("./conf")
    assert {path: file.content for path, file in files.items() if not file.is_folder} == {
        "a": b"",
        "in/b": b"shared",
    }
    assert [warning.rpartition("/conf/")[2].removesuffix(", so it is left out") for warning in warnings] == [
        r"caf\udce9 has a name that is not UTF-8",
        "me is a link to nothing",
        "no is a link to nothing",
        "out is a link that leaves the project's folder",
        "pipe is a socket, a pipe or a device",
        "up is a link to a folder that holds it",
    ]


@pytest.mark.parametrize("source", ["./link", "./link/private"])
def test_a_source_cannot_leave_through_a_link(pack, write, folder, source):
    write({"../private": "mine"})
    (folder / "link").symlink_to("..")
    with pytest.raises(ComposeError, match=r"leaves the project's folder.*absolute path"):
        pack(source)


def test_too_large_an_upload_is_refused_with_advice(pack, read_web, folder):
    sparse(folder / "video", 2**40)
    with pytest.raises(ComposeError, match=r"shop/video is over 1 GiB.*absolute path"):
        pack("./video")
    sparse(folder / "video", MAX_STACK_BYTES)
    sparse(folder / "small", 1)
    with pytest.raises(ComposeError, match=r"shop/video, the stack's files exceed 1 GiB"):
        read_web("volumes: [./small:/a, ./video:/b]")


def test_a_secret_has_to_fit_in_memory(refusal, folder):
    sparse(folder / "key", MAX_SECRET_BYTES + 1)
    assert "key is over 6 MiB" in refusal(
        "services: {web: {image: web, secrets: [key]}}\nsecrets: {key: {file: key}}"
    )


def test_links_that_fan_out_count_as_files(pack, folder):
    for level in range(30):
        (folder / str(level)).mkdir()
        for name in range(100):
            (folder / f"{level}/{name}").symlink_to(f"../{level + 1}")
    with pytest.raises(ComposeError, match=f"more than {MAX_FILES:,} files"):
        pack("./0")


def test_a_source_that_may_not_be_created_must_exist(read_web):
    with pytest.raises(ComposeError, match="create_host_path is false"):
        read_web("volumes: [{type: bind, source: absent, target: /a, bind: {create_host_path: false}}]")


def test_secrets_and_configs_are_read_only_files(read, write):
    write({"key.pem": "from a file\r\n"})
    text = """
        services:
          web:
            image: web
            secrets: [key, {source: token, target: api/token, uid: "7", mode: 0400}]
            configs: [motd, {source: motd, target: /etc/motd}]
        secrets: {key: {file: key.pem}, token: {environment: TOKEN}}
        configs: {motd: {content: "cost $$5"}}
    """
    compose = read(text, TOKEN="open sesame")
    mounts = compose.stack.groups[0].services[0].mounts
    assert {mount.target: compose.blobs[mount.blob] for mount in mounts} == {
        "/etc/motd": b"cost $5",
        "/motd": b"cost $5",
        "/run/secrets/api/token": b"open sesame",
        "/run/secrets/key": b"from a file\r\n",
    }
    token = mounts[2]
    assert token == Mount(
        MountKind.SECRET, "token", token.target, True, token.blob, {"mode": "256", "uid": '"7"'}
    )
    assert "sesame" not in repr(compose) + json.dumps(compose.resolved)


@pytest.mark.parametrize(
    ("declared", "cause"),
    [
        ("{external: true}", "write 'file: PATH' or 'environment: NAME' instead"),
        ("{file: absent}", "absent does not exist"),
        ("{file: .}", "is not a file"),
        ("{environment: UNSET}", "needs the variable UNSET"),
        ("{content: 424242}", "'content' must be text in quotes"),
    ],
)
def test_a_config_without_content_is_named(refusal, declared, cause):
    found = refusal(f"services: {{web: {{image: web, configs: [pin]}}}}\nconfigs: {{pin: {declared}}}")
    assert found.startswith("2: ")
    assert cause in found
    assert "424242" not in found
