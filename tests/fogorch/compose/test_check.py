import json

import pytest
from typer.testing import CliRunner

from fogorch.cli.check import app
from fogorch.compose import ComposeError


@pytest.fixture
def check(folder, monkeypatch):
    monkeypatch.chdir(folder)
    return lambda *words: CliRunner().invoke(app, words, catch_exceptions=False)


def test_check_takes_files_profiles_and_variables(check, write):
    write({"a.yaml": "services: {web: {image: web}}", "site.env": "COPIES=3\nPIN=424242"})
    write({"b.yaml": "services: {job: {image: a, scale: $COPIES, profiles: [p], configs: [pin]}}"})
    write({"c.yaml": "configs: {pin: {content: $PIN}}"})
    words = ("a.yaml", "b.yaml", "c.yaml", "--profile", "p", "--env-file", "site.env")
    assert json.loads(check(*words, "--json").stdout) == {
        "stack": "shop",
        "groups": [
            {"name": "default", "services": ["web"], "replicas": 1, "on_loss": "replace"},
            {"name": "job", "services": ["job"], "replicas": 3, "on_loss": "replace"},
        ],
        "warnings": [],
    }
    assert check(*words).stdout.startswith("a.yaml with b.yaml with c.yaml is valid, as the stack shop")


def test_a_file_that_cannot_be_deployed_is_still_resolved(check, write):
    write({"compose.yaml": "services: {web: {build: .}}"})
    done = check(".", "--resolved")
    assert json.loads(done.stdout)["services"]["web"]["build"]["dockerfile"] == "Dockerfile"
    assert "warning: compose.yaml:1: this cannot be deployed: nodes do not build" in done.stderr
    with pytest.raises(ComposeError, match="push an image"):
        check(".")


def test_check_finds_the_files_by_itself_and_names_them(check, write):
    write({"compose.yaml": "services: {web: {image: web}}", "compose.override.yaml": "", "live/.env": ""})
    assert check().stdout.startswith("compose.yaml with compose.override.yaml is valid, as the stack shop")
    assert json.loads(check("--project-directory", "live", "--json").stdout)["stack"] == "live"
