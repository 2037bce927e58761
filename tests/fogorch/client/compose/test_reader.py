import copy
import json
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from ruamel.yaml import YAML

from fogorch.client.compose import ComposeError, read_compose
from fogorch.core import wire
from fogorch.core.stack import Stack

SMALL = "services: {web: {image: nginx}}\n"
SAMPLE = """\
version: "3"
x-base: &base
  image: base
  restart: on-failure:2
services:
  web:
    <<: *base
    image: nginx:${TAG:-1.27}
    container_name: front
    command: echo "$$HOME" Zürich
    environment:
      DEBUG: true
      SCRIPT: |
        one
        two
    ports: ["[::1]:8080:80", {target: 53, protocol: udp}]
    user: ${UID-1000}
    depends_on: [db]
    deploy:
      replicas: "3"
      resources: {limits: {cpus: "0.5", memory: 1k}}
      placement: {constraints: [node.zone == north], max_replicas_per_node: 1}
    x-fogorch: {radar: {cpu: 4}, on_loss: replace}
  db:
    <<: [*base, {image: other, entrypoint: []}]
    volumes: ["data:/data", {type: bind, source: /srv, target: /srv, read_only: true}]
volumes:
  data: {external: false}
  unused:
"""


def test_resolved_has_the_shape_of_compose_config(read):
    resolved = read(SAMPLE).resolved
    assert resolved == {
        "name": "shop",
        "services": {
            "db": {
                "image": "base",
                "restart": "on-failure:2",
                "command": None,
                "entrypoint": [],
                "volumes": [
                    {"type": "volume", "source": "data", "target": "/data", "volume": {}},
                    {"type": "bind", "source": "/srv", "target": "/srv", "read_only": True},
                ],
            },
            "web": {
                "image": "nginx:1.27",
                "restart": "on-failure:2",
                "container_name": "front",
                "command": ["echo", "$$HOME", "Zürich"],
                "entrypoint": None,
                "environment": {"DEBUG": "true", "SCRIPT": "one\ntwo\n"},
                "ports": [
                    {
                        "mode": "ingress",
                        "host_ip": "::1",
                        "target": 80,
                        "published": "8080",
                        "protocol": "tcp",
                    },
                    {"mode": "ingress", "target": 53, "protocol": "udp"},
                ],
                "user": "1000",
                "depends_on": {"db": {"condition": "service_started", "required": True}},
                "deploy": {
                    "replicas": 3,
                    "resources": {"limits": {"cpus": 0.5, "memory": "1024"}},
                    "placement": {"constraints": ["node.zone == north"], "max_replicas_per_node": 1},
                },
                "x-fogorch": {"radar": {"cpu": 4}, "on_loss": "replace"},
            },
        },
        "volumes": {"data": {"name": "shop_data"}},
        "x-base": {"image": "base", "restart": "on-failure:2"},
    }
    assert read(json.dumps(resolved)).resolved == resolved


def test_a_file_saved_on_windows_reads_the_same(read):
    assert read(SAMPLE.replace("\n", "\r\n").encode("utf-8-sig")) == read(SAMPLE)


def test_top_level_keys_without_effect_are_named(read):
    compose = read(SMALL + "version: '3'\nnetworks: {back: }\nvolumes: {data: {driver: nfs}}")
    assert [warning.partition(".yaml:")[2] for warning in compose.warnings] == [
        "2: version is obsolete and is ignored",
        "3: networks is not supported yet and is ignored",
        "4: volumes.data.driver is not supported yet and is ignored",
    ]


@pytest.mark.parametrize(
    ("argument", "environ", "stated", "name"),
    [
        ("given", {"COMPOSE_PROJECT_NAME": "variable"}, "name: stated", "given"),
        (None, {"COMPOSE_PROJECT_NAME": "variable"}, "name: stated", "variable"),
        (None, {"SITE": "North"}, "name: Shop-$SITE", "shop-north"),
        (None, {}, "", "shop"),
    ],
)
def test_the_stack_is_named_by_the_first_that_says(read, argument, environ, stated, name):
    stack = read(f"{stated}\nservices: {{web: {{image: $COMPOSE_PROJECT_NAME}}}}", argument, **environ).stack
    assert stack.name == stack.groups[0].services[0].image == name


@pytest.mark.parametrize("name", ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"])
def test_a_folder_gives_its_file_and_its_name(tmp_path, monkeypatch, name):
    folder = tmp_path / "_My App.v2"
    folder.mkdir()
    (folder / name).write_text("services: {web: {image: $IMAGE}}")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("IMAGE", "nginx")
    monkeypatch.delenv("COMPOSE_PROJECT_NAME", raising=False)
    stack = read_compose(".").stack
    assert (stack.name, stack.groups[0].services[0].image) == ("myappv2", "nginx")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("", "this folder has none of"), ("gone.yaml", "No such file"), ("n" * 300, "too long")],
    ids=["folder", "missing", "long"],
)
def test_a_path_without_a_file(tmp_path, name, cause):
    with pytest.raises(ComposeError, match=cause) as caught:
        read_compose(tmp_path / name)
    assert caught.value.file == str(tmp_path / name)


def alias_bomb(first, levels):
    return f"x-0: &a0 {first}\n" + "".join(
        f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]\n" for n in range(1, levels)
    )


BAD_FILES = [
    ("# nothing\n---\n", "1: the file is empty"),
    ("- web", "1: the file must be a mapping, but is a list"),
    ("name: shop", "1: the file has no services"),
    ("services: {a: {image: a, profiles: [b]}}", "1: the file has no services without a profile"),
    ("name: shop\nservice: {}", "2: 'service' is not a key of the top level; did you mean 'services'?"),
    (SMALL + "name: 店", "2: '店' cannot name a stack"),
    (SMALL + "volumes: {a/b: }", "2: 'a/b' cannot name a volume"),
    (SMALL + SMALL, "2: the key 'services' is already on line 1"),
    (SMALL + "---\n" + SMALL, "3: a second YAML document"),
    ("services:\n\tweb:", "2: YAML does not allow a tab"),
    ("services:\n  web: 'a\n", "3: this is not valid YAML: found unexpected end of stream (while scanning"),
    (
        "a:\xa0b\nc: d",
        "2: this is not valid YAML: mapping values are not allowed here (line 1 has a no-break",
    ),
    (SMALL + 'x-a: "\\UFFFFFFFF"', "2: this is not valid YAML"),
    (b"a: |\n \n   b", "3: this is not valid YAML: more indented"),
    ("%YAML 1.9\n---\n" + SMALL, "1: this is not valid YAML"),
    (SMALL + "x-a: \0", "2: YAML does not allow the character U+0000"),
    (SMALL.encode() + b"# \xfc", "2: this is not UTF-8"),
    (SMALL.encode("utf-16"), "1: this is not UTF-8"),
    (SMALL + "x-a: !!python/name:os.getcwd a", "2: the YAML tag"),
    (SMALL + "x-a: &a [*a]", "2: no anchor 'a' is complete"),
    (SMALL + "x-a: {<<: 1}", "2: '<<' must be a mapping"),
    (SMALL + "[a]: b", "2: a key must be text"),
    ("#" * (256 * 1024 + 1), "1: the file is larger than 256 KiB"),
    ("x-a: " + "[" * 100_000, "1: values are nested more than 32 deep"),
    (f"x-a: &a {'[' * 20}{']' * 20}\nx-b: {'[' * 20}*a{']' * 20}", "2: values are nested more than 32 deep"),
    (alias_bomb("lol", 10), "6: the file comes to more than 20,000 keys and values"),
    (alias_bomb("l" * 10_000, 4), "4: the file comes to more than 2,000,000 characters"),
]


@pytest.mark.parametrize(("content", "start"), BAD_FILES, ids=[start for _, start in BAD_FILES])
def test_a_bad_file_gets_its_line_and_cause(refusal, content, start):
    assert refusal(content).startswith(start)


def test_real_files_are_read_or_refused_clearly(test_data):
    files = sorted((test_data / "compose").glob("*/*.y*ml"))
    refused = {}
    for file in files:
        try:
            compose = read_compose(file, environ={"HOME": "/home/ada"})
        except ComposeError as error:
            refused[file.parent.name] = error.cause
        else:
            assert_sound(compose)
    assert len(files) >= 18
    assert refused == {
        "sdr-enthusiasts__docker-install": "'acarshub' and 'vrs' share a node, and both publish port 8091/tcp"
    }


def assert_sound(compose):
    assert wire.decode(Stack, wire.encode(compose.stack)) == compose.stack
    assert json.loads(json.dumps(compose.resolved, allow_nan=False)) == compose.resolved
    assert all(re.fullmatch(r".+:\d+: .+", warning) for warning in compose.warnings)


def assert_read_or_refused(read, content):
    try:
        compose = read(content)
    except ComposeError as error:
        message = str(error)
    else:
        assert_sound(compose)
        return
    assert re.fullmatch(r".+compose\.yaml:[1-9]\d*: .+", message)
    assert message.isprintable()


def holders(data):
    """Each list or mapping in the data, with each of its indexes or keys."""
    for key in list(data) if isinstance(data, dict) else range(len(data)):
        yield data, key
        if isinstance(data[key], dict | list):
            yield from holders(data[key])


DOCUMENT = YAML(typ="safe").load(SAMPLE)
WORDS = st.sampled_from(["", "web", "db", "data", "/a", "0", "1-3", "${", "$A", "global", "tmpfs", "target"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text("a1:/.$ \n\0é") | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=3,
)
SYNTAX = st.sampled_from([bytes([byte]) for byte in b"\n\t\r \"'\\:-?,[]{}&*!|>%#$~09"])
rewrites_its_file = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])


@rewrites_its_file
@given(st.lists(st.tuples(st.integers(0, len(SAMPLE)), st.integers(0, 5), SYNTAX | st.binary()), max_size=3))
def test_damaged_bytes_give_a_stack_or_one_line(read, edits):
    content = bytearray(SAMPLE.encode())
    for start, length, replacement in edits:
        content[start : start + length] = replacement
    assert_read_or_refused(read, bytes(content))


@rewrites_its_file
@given(st.sampled_from(range(len(list(holders(DOCUMENT))))), VALUES)
def test_any_value_anywhere_gives_a_stack_or_one_line(read, index, value):
    document = copy.deepcopy(DOCUMENT)
    holder, key = list(holders(document))[index]
    holder[key] = value
    assert_read_or_refused(read, json.dumps(document).encode())
