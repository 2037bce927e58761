import copy
import json
import re
from pathlib import Path

import pytest
import yaml
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from fogorch.codec import wire
from fogorch.compose import ComposeError, read_compose, resolve_compose
from fogorch.spec.stack import Stack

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
    healthcheck: {test: ok, interval: 1m}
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
    container_name: store
    volumes: ["data:/data", {type: bind, source: /srv, target: /srv, read_only: true}]
volumes:
  data: {external: false}
  unused:
"""


def test_what_is_resolved_reads_back_the_same(read):
    resolved = read(SAMPLE).resolved
    assert resolved["services"]["web"]["command"] == ["echo", "$$HOME", "Zürich"]
    assert read(json.dumps(resolved)).resolved == resolved


def test_a_file_saved_on_windows_reads_the_same(read):
    assert read(SAMPLE.replace("\n", "\r\n").encode("utf-8-sig")) == read(SAMPLE)


def test_the_examples_read_without_a_warning():
    files = sorted((Path(__file__).parents[3] / "examples").glob("*/compose.yaml"))
    assert len(files) >= 7
    for file in files:
        compose = read_compose(file.parent, environ={"DB_PASSWORD": "open sesame", "VIEWER_KEY": "key"})
        assert (compose.stack.name, compose.warnings) == (file.parent.name, ())
        assert_sound(compose)


def test_every_key_gives_a_sound_stack(read, write):
    specimens = Path(__file__).with_name("specimens") / "keys"
    write({file.name: file.read_text() for file in specimens.iterdir()} | {"key.pem": "", "conf/a": ""})
    text = (specimens / "compose.yaml").read_text()
    for undeployable, instead in {
        "- C:\\data:/windows": "",
        ", {source: outside}": "",
        ", gw_priority: 1": "",
        "- {type: image, source: alpine, target: /image, image: {subpath: bin}}": "",
        "job: {build:": "job: {image: job, build:",
    }.items():
        text = text.replace(undeployable, instead)
    compose = read(text, HOME="/home/ada", USER="ada")
    assert_sound(compose)
    assert sum(len(group.services) for group in compose.stack.groups) == 6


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
def test_a_path_with_no_compose_file_is_refused(tmp_path, name, cause):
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
    ("services: {a: {image: a, profiles: [b]}}", "1: the file has no services, or only some whose profiles"),
    ("name: shop\nservice: {}", "2: 'service' is not a key of the top level; did you mean 'services'?"),
    (SMALL + "name: 店", "2: '店' cannot name a stack"),
    (SMALL + "volumes: {a/b: }", "2: 'a/b' cannot name a volume"),
    (SMALL + SMALL, "2: the key 'services' is already on line 1"),
    (SMALL + "x-a: {b:}", "2: this is not valid YAML: found unexpected ':'; put a space"),
    (SMALL + "x-a: {1: b}", "2: a key must be text in quotes, but is 1"),
    ("services:\n\tweb:", "2: YAML does not allow a tab"),
    ("services:\n  web: 'a\n", "3: this is not valid YAML: found unexpected end of stream (while scanning"),
    (
        "a:\xa0b\nc: d",
        "2: this is not valid YAML: mapping values are not allowed in this context (line 1 has a no-",
    ),
    (SMALL + 'x-a: "\\UFFFFFFFF"', "2: this is not valid YAML"),
    (SMALL + "x-a: !%ED%A0%80 a", "1: this is not valid YAML: a tag"),
    ("%YAML 1.9\n---\n" + SMALL, "1: this is not valid YAML"),
    (SMALL + "x-a: \0", "2: YAML does not allow the character U+0000"),
    (SMALL.encode() + b"# \xfc", "2: this is not UTF-8"),
    (SMALL.encode("utf-16"), "1: this is not UTF-8"),
    (SMALL + "x-a: !!python/name:os.getcwd a", "2: the YAML tag"),
    (SMALL + "x-a: &a [*a]", "2: no anchor 'a' is complete"),
    (SMALL + "x-a: {<<: 1}", "2: '<<' must be a mapping"),
    (SMALL + "[a]: b", "2: a key must be text"),
    ("#" * (256 * 1024 + 1), "1: the file is larger than 256 KiB"),
    ("x-a:\n" + "- " * 100_000, "2: values are nested more than 32 deep"),
    ("x-a: " + "[" * 100_000, "1: "),
    (f"x-a: &a {'[' * 20}{']' * 20}\nx-b: {'[' * 20}*a{']' * 20}", "2: values are nested more than 32 deep"),
    (alias_bomb("lol", 10), "6: the file comes to more than 50,000 keys and values"),
    (alias_bomb("l" * 10_000, 4), "4: the file comes to more than 2,000,000 characters"),
]


@pytest.mark.parametrize(("content", "start"), BAD_FILES, ids=[start for _, start in BAD_FILES])
def test_a_bad_file_gets_its_line_and_cause(refusal, content, start):
    assert refusal(content).startswith(start)


def test_real_files_are_deployed_or_told_why_not(test_data):
    files = sorted((test_data / "compose").glob("*/*.y*ml"))
    refused = {}
    for file in files:
        try:
            assert_sound(read_compose(file, environ={"HOME": "/home/ada"}))
        except ComposeError as error:
            refused[file.parent.name.partition("__")[2]] = error.cause
    assert len(files) >= 18
    assert refused.keys() == {"docker-install", "dogvscat", "Powerwall-Dashboard", "swarmprom"}
    assert "both publish port 8091/tcp" in refused.pop("docker-install")
    assert all("does not exist" in cause for cause in refused.values())


def test_what_only_stops_a_deploy_is_a_warning_beside_the_resolved_file(write, folder):
    text = "services:\n  a: {build: .}\n  b: {image: b, secrets: [key]}\nsecrets:\n  key: {file: absent}"
    write({"compose.yaml": text})
    resolved, warnings = resolve_compose(folder, environ={})
    assert resolved["services"].keys() == {"a", "b"}
    push, missing = (warning.partition("this cannot be deployed: ")[2] for warning in warnings[-2:])
    assert "push an image for 'a' first" in push
    assert "absent does not exist" in missing


def assert_sound(compose):
    assert wire.decode(Stack, wire.encode(compose.stack)) == compose.stack
    assert {blob for g in compose.stack.groups for s in g.services for blob in s.blobs} == {
        *compose.blobs,
        *compose.bundles,
    }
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


DOCUMENT = yaml.safe_load(SAMPLE)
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
def test_damaged_bytes_give_a_stack_or_a_one_line_error(read, edits):
    content = bytearray(SAMPLE.encode())
    for start, length, replacement in edits:
        content[start : start + length] = replacement
    assert_read_or_refused(read, bytes(content))


@rewrites_its_file
@given(st.sampled_from(range(len(list(holders(DOCUMENT))))), VALUES)
def test_any_value_anywhere_gives_a_stack_or_a_one_line_error(read, index, value):
    document = copy.deepcopy(DOCUMENT)
    holder, key = list(holders(document))[index]
    holder[key] = value
    assert_read_or_refused(read, json.dumps(document).encode())
