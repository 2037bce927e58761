"""The daemons' settings file, through the agent's command."""

import os

import pytest
import typer

from fogorch.daemon.settings import read_table
from fogorch.errors import InputError
from node_agent.command import app
from node_agent.settings import Settings
from node_agent.startup import Startup


@pytest.fixture
def parse(tmp_path):
    def parse(text, *words):
        (tmp_path / "settings.toml").write_bytes(text.encode() if isinstance(text, str) else text)
        arguments = ["check", "--settings", str(tmp_path / "settings.toml"), *words]
        return typer.main.get_command(app).make_context("agent", arguments).params

    return parse


def test_an_agent_without_flags_has_the_settings_that_the_simulator_gives_it(parse):
    settings = Startup(**parse('[agent]\nruntime = "process"')).settings
    assert settings == Settings(settings.address, plugin=settings.plugin)


def test_flags_override_the_environment_which_overrides_the_file(parse, monkeypatch):
    monkeypatch.setenv("FOGORCH_AGENT_ZONE", "env")
    monkeypatch.setenv("FOGORCH_AGENT_NAME", "env")
    monkeypatch.setenv("FOGORCH_AGENT_TAINT", "one two")
    found = parse(
        '[agent]\nmemory = "1G"\nzone = "file"\nname = "file"\n[sdn]\nname = "other"', "--name", "flag"
    )
    assert [found[key] for key in ("memory", "zone", "name", "timing")] == ["1G", "env", "flag", "lan"]
    assert list(found["taint"]) == ["one", "two"]


@pytest.mark.parametrize(
    "text",
    [
        '[agent]\ndata_dir = "state"\ntaint_at = "70"\nlabel = ["camera=true"]\nstrict_taints = true',
        '\ufeff[agent]\r\ndata-dir = "state"\r\nTaint-At = 70\r\n'
        'label = "camera=true"\r\nstrict-taints = "yes"\r\n',
        'format = 1\n[agent]\n--data-dir = "state"\ntaint_at = 70\n'
        "strict_taints = true\n[agent.label]\ncamera = true",
    ],
)
def test_a_file_as_people_write_it_reads_the_same(parse, tmp_path, text):
    found = parse(text)
    assert (str(found["data_dir"]), found["taint_at"]) == (str(tmp_path / "state"), "70")
    assert (list(found["label"]), found["strict_taints"]) == (["camera=true"], True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[agent]\nlistn = 'a:1'", "has no setting 'listn'; did you mean 'listen'"),
        ("listen = 'a:1'", r"settings go under \[agent\]"),
        ("[agnt]", "did you mean 'agent'"),
        ("[agent]\ncpus = 'many'", "settings.toml: cpus: .*valid"),
        ("[agent]\nzone = ['a', 'b']", "zone must be one value"),
        ("[agent]\ntaint-at = 1\ntaint_at = 2", "twice"),
        ("[agent]\nlisten = 10.0.0.5:7400", "is not TOML: .* line 2"),
        ("format = 2", "this release reads 1"),
        ("[agent]".encode("utf-16"), "save it as UTF-8"),
        ("a = " + "[" * 9000, "is not TOML"),
        ("#" * 70_000, "up to 64 KiB"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_wrong_file_is_refused_with_its_cause(parse, text, message):
    with pytest.raises(InputError, match=message):
        parse(text)


def test_a_pipe_or_a_device_is_no_settings_file(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(InputError, match="is not a file"):
        read_table(tmp_path / "pipe", "agent")
