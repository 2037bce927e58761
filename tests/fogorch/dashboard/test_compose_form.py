"""Compose text from the form gets nothing of the operator's machine."""

import pytest

from fogorch.client import InputError
from fogorch.dashboard.compose_form import read_form, with_radars

WEB = "services:\n  web:\n    image: app\n"


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("    env_file: PATH", "line 4: 'env_file'"),
        ("    env_file: [{path: PATH, required: false}]", "line 4: 'env_file'"),
        ("    <<: {env_file: PATH}", "line 4: 'env_file'"),
        ("    label_file: PATH", "line 4: 'label_file'"),
        ("    extends: {file: PATH, service: web}", "line 4: 'extends' with a 'file'"),
        ("    volumes: ['../../..PATH:/x']", "line 4: a relative mount"),
        ("    volumes: ['${UNSET:-.}:/x']", "line 4: a relative mount"),
        ("    volumes: [{type: bind, source: a/../..PATH, target: /x}]", "line 4: a relative mount"),
        ("    volumes: ['~/.ssh:/x']", "line 4: '~/.ssh' needs the variable HOME"),
        ("    security_opt: ['seccomp:PATH']", "line 4: a seccomp profile"),
        ("    security_opt: ['${COMPOSE_PROJECT_NAME:+seccomp=}PATH']", "line 4: a seccomp profile"),
        ("    secrets: [s]\nsecrets: {s: {file: PATH}}", "line 5: 'file'"),
        ("    configs: [s]\nconfigs: {s: {file: PATH}}", "line 5: 'file'"),
        ("    secrets: [s]\nsecrets: {s: {environment: PRIVATE}}", "line 5: 's' needs the variable PRIVATE"),
        ("include: [PATH]", "line 4: 'include'"),
        ("---\ninclude: [PATH]", "line 5: a second YAML document"),
        ("    imag: app", "line 4: 'imag' is not a key"),
    ],
)
def test_what_would_read_this_machine_is_refused_with_its_line(tmp_path, monkeypatch, more, cause):
    monkeypatch.setenv("PRIVATE", "private")
    (file := tmp_path / "private").write_text("{}")
    with pytest.raises(InputError) as caught:
        read_form(WEB + more.replace("PATH", str(file)), "shop")
    assert str(caught.value).startswith(cause)


def test_variables_come_from_neither_the_environment_nor_the_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("PRIVATE", "private")
    monkeypatch.chdir(tmp_path)
    (tmp_path / ".env").write_text("NEAR=private")
    compose = read_form(WEB + "    environment: ['A=${PRIVATE}', 'B=${NEAR:-usual}', PRIVATE]", "shop")
    assert compose.stack.services["web"].environment == {"A": "", "B": "usual"}
    assert compose.warnings == ("line 4: the variable PRIVATE is not set, so it is read as empty",)


def test_what_needs_no_file_here_is_allowed():
    text = f"""name: shop\n{WEB}
    volumes: ['data:/data', '/srv/on-the-node:/srv']
    security_opt: ['seccomp=unconfined']
    configs: [motd]
  twin: {{extends: web}}
volumes: {{data: }}
configs: {{motd: {{content: hello}}}}"""
    compose = read_form(text, "")
    assert (compose.stack.name, sorted(compose.stack.services)) == ("shop", ["twin", "web"])
    assert list(compose.blobs.values()) == [b"hello"]


@pytest.mark.parametrize(
    ("text", "name", "cause"),
    [(WEB, "", "needs a name"), (WEB, "<b>", "cannot name a stack"), ("\ud800", "shop", "not UTF-8")],
)
def test_a_bad_name_or_text_is_named(text, name, cause):
    with pytest.raises(InputError, match=cause):
        read_form(text, name)


@pytest.mark.parametrize(
    ("radars", "cause"),
    [
        ({"wbe": {}}, "no service 'wbe'; did you mean 'web'"),
        ({"web": {"gpu": 1.0}}, "no axis 'gpu'"),
        ({"web": {"cpu": 5.5}}, "from 0 to 5"),
        ({"web": {"cpu": float("nan")}}, "from 0 to 5"),
        ({"web": {"cpu": True}}, "must give a number"),
        ([], "must give a number"),
    ],
)
def test_a_bad_chart_is_named(radars, cause):
    with pytest.raises(InputError, match=cause):
        with_radars(read_form(WEB, "shop"), radars)
