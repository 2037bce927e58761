"""Which files, folder, variables and name a project gets, compared with Docker's own Compose."""

import json
import os
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import pytest

from fogorch.compose import read_compose, resolve_compose
from fogorch.errors import InputError
from tests.support.compose import program

needs_compose = pytest.mark.skipif(not program(), reason="this needs Docker's Compose: run `make compose`")


def compose_text(mark):
    """What it resolves to shows the file, the folder, the variables and the profiles that were chosen."""
    return (
        f"services:\n  web:\n    image: '{mark}:${{TAG:-none}}'\n"
        f"    labels: {{{mark}: '${{OTHER:-}} ${{PWD:-}} $COMPOSE_PROJECT_NAME'}}\n"
        f"    volumes: ['./{mark}:/{mark}']\n"
        "  extra: {image: extra, profiles: [p]}\n"
    )


TREE = {
    "compose.yaml": compose_text("main"),
    "other.yaml": compose_text("other"),
    "prod/compose.yaml": compose_text("prod"),
    "src/deep/notes.txt": "",
    ".env": "TAG=dev",
    "prod/.env": "TAG=prod\nOTHER=beside-$TAG",
    "a.env": "TAG=a",
    "b.env": "TAG=${TAG}b",
}


@dataclass
class Command:
    """It is run in `cwd`, a path from the project's folder."""

    environ: dict = field(default_factory=dict)
    cwd: str = "."
    files: tuple = ()
    env_files: tuple = ()
    profiles: tuple = ()
    name: str | None = None
    directory: str | None = None

    def ours(self):
        return resolve_compose(
            self.files or None,
            name=self.name,
            environ=self.environ,
            profiles=self.profiles,
            env_files=self.env_files,
            project_directory=self.directory,
        )[0]

    def theirs(self):
        """None if it is refused."""
        options = {
            "--file": self.files,
            "--env-file": self.env_files,
            "--profile": self.profiles,
            "--project-name": [self.name],
            "--project-directory": [self.directory],
        }
        words = [f"{option}={value}" for option, values in options.items() for value in values if value]
        argv = [program(), *words, "config", "--format", "json"]
        done = subprocess.run(argv, env={"HOME": "/nonexistent"} | self.environ, capture_output=True)
        return None if done.returncode else json.loads(done.stdout)


CHOICES = {
    "this folder": (Command(), {}, "shop main:dev"),
    "a parent": (Command(cwd="src/deep"), {}, "shop main:dev"),
    "a parent, and a .env here": (Command(cwd="src"), {"src/.env": "TAG=near"}, "shop main:near"),
    "listed env files": (Command({"COMPOSE_ENV_FILES": "a.env,,b.env"}), {}, "shop main:ab"),
    "the option over the list": (
        Command({"COMPOSE_ENV_FILES": "b.env"}, env_files=["a.env"]),
        {},
        "shop main:a",
    ),
    "the list with a file": (
        Command({"COMPOSE_ENV_FILES": "a.env"}, files=["prod/compose.yaml"]),
        {},
        "prod prod:a",
    ),
    "no .env": (Command({"COMPOSE_DISABLE_ENV_FILE": "1"}), {}, "shop main:none"),
    "a .env that turns itself off": (
        Command(),
        {".env": "TAG=dev\nCOMPOSE_DISABLE_ENV_FILE=true\nCOMPOSE_PROJECT_NAME=kept"},
        "kept main:none",
    ),
    "an included .env stays on": (
        Command({"COMPOSE_DISABLE_ENV_FILE": "true"}),
        {"compose.yaml": "include: [prod/compose.yaml]"},
        "shop prod:prod",
    ),
    "a separator": (
        Command({"COMPOSE_FILE": "compose.yaml;other.yaml", "COMPOSE_PATH_SEPARATOR": ";"}),
        {},
        "shop other:dev",
    ),
    "the .env beside a listed file": (
        Command({"COMPOSE_FILE": "prod/compose.yaml"}),
        {".env": ""},
        "prod prod:prod",
    ),
    "a name in that .env": (
        Command(),
        {".env": "COMPOSE_FILE=prod/compose.yaml", "prod/.env": "COMPOSE_PROJECT_NAME=live"},
        "live prod:none",
    ),
    "a file over the list": (Command({"COMPOSE_FILE": "gone"}, files=["other.yaml"]), {}, "shop other:dev"),
    "a project directory": (Command(files=["other.yaml"], directory="prod"), {}, "prod other:prod"),
    "an empty name": (
        Command(),
        {"compose.yaml": compose_text("main") + "name: first", "compose.override.yaml": "name: ''"},
        "first main:dev",
    ),
}
REFUSALS = {
    "COMPOSE_FILE names '', which is not a file": Command({"COMPOSE_FILE": ""}),
    "COMPOSE_FILE names 'prod', which is not a file": Command({"COMPOSE_FILE": "prod"}),
    "list files with ':' between them": Command({"COMPOSE_FILE": "compose.yaml,other.yaml"}),
    "gone.env:1: cannot read the file": Command({"COMPOSE_ENV_FILES": "gone.env"}),
    "must be true or false, not 'yes'": Command({"COMPOSE_DISABLE_ENV_FILE": "yes"}),
    "'' cannot name a stack": Command(files=["compose.yaml", "unnamed.yaml"]),
    "or in a folder above it; name a file": Command(cwd=".."),
}


@pytest.fixture
def enter(write, folder, monkeypatch):
    def enter(cwd=".", changes=()):
        write(TREE | {"unnamed.yaml": "name: $UNSET"} | dict(changes))
        monkeypatch.chdir(folder / cwd)

    return enter


@pytest.mark.parametrize(("command", "changes", "chosen"), CHOICES.values(), ids=CHOICES)
def test_a_project_is_chosen_as_compose_chooses_it(enter, command, changes, chosen):
    enter(command.cwd, changes)
    found = command.ours()
    assert f"{found['name']} {found['services']['web']['image']}" == chosen
    assert not program() or found == command.theirs()


@pytest.mark.parametrize(("cause", "command"), REFUSALS.items(), ids=REFUSALS)
def test_a_choice_that_compose_refuses_is_refused_with_its_cause(enter, cause, command):
    enter(command.cwd)
    with pytest.raises(InputError, match=cause):
        command.ours()
    assert not program() or command.theirs() is None


def random_project(random, folder):
    """A command, and the files that differ from `TREE`. `current` is a link to `prod`."""
    cwd = random.choice([".", ".", "prod", "src/deep", "current"])

    def some(chance, choices):
        return random.sample(choices, random.randint(1, 2)) if random.random() < chance else []

    def paths(chance, *names):
        return [random.choice([str(folder / n), os.path.relpath(n, cwd)]) for n in some(chance, names)]

    def files(chance):
        return paths(chance, "compose.yaml", "other.yaml", "prod/compose.yaml", "current/compose.yaml")

    def variables(mark):
        separator = random.choice(":::,")
        settings = {
            "COMPOSE_FILE": separator.join(files(0.3)),
            "COMPOSE_PATH_SEPARATOR": separator.strip(":"),
            "COMPOSE_ENV_FILES": ",".join(paths(0.15, "a.env", "b.env")),
            "COMPOSE_DISABLE_ENV_FILE": "".join(some(0.2, ["true", "0", "T"])[:1]),
            "COMPOSE_PROJECT_NAME": "".join(some(0.2, [mark, "-x"])),
            "COMPOSE_PROFILES": ", ".join(some(0.3, ["p", "q"])),
            "TAG": "".join(some(0.5, [mark, "x"])),
            "OTHER": "".join(some(0.5, [mark, "${TAG:-}", "${COMPOSE_PROFILES:-}", "${PWD:-}"])),
        }
        return dict(random.sample(list(settings.items()), len(settings)))

    changes = {
        name: "\n".join(f"{key}={value}" for key, value in variables(f"file{number}").items() if value)
        for number, name in enumerate([".env", "prod/.env", "src/deep/.env", "a.env", "b.env"])
    }
    for name in some(0.5, ["compose.override.yml", "docker-compose.override.yaml", "prod/compose.yml"]):
        changes[name] = compose_text(Path(name).stem) + random.choice(["", "name: Stated-${TAG:-}"])
    environ = variables("shell") | {"PWD": random.choice([str(folder / cwd)] * 3 + ["", "/"])}
    command = Command(
        {key: value for key, value in environ.items() if value},
        cwd,
        files(0.25),
        paths(0.15, "a.env", "b.env"),
        some(0.15, ["p", "q"]),
        *[random.choice([None] * 6 + [value]) for value in ("given", paths(1, "prod", "src", ".")[0])],
    )
    return command, changes


@needs_compose
@pytest.mark.parametrize("seed", range(40))
def test_any_mix_of_options_variables_and_files_resolves_as_in_docker(enter, folder, seed):
    command, changes = random_project(Random(seed), folder)
    (folder / "current").symlink_to("prod")
    enter(command.cwd, changes)
    try:
        found = command.ours()
    except InputError:
        found = None
    assert found == command.theirs(), (command, changes)


def image_of(compose):
    return compose.stack.services["web"].image


def test_a_named_folder_is_where_listed_files_start_and_its_parents_are_not_searched(enter, folder):
    enter("..")
    environ = {"COMPOSE_FILE": "other.yaml", "COMPOSE_ENV_FILES": "a.env"}
    assert image_of(read_compose("shop", environ=environ)) == "other:a"
    with pytest.raises(InputError, match="this folder has none of"):
        read_compose(folder / "src", environ={})


def test_a_link_to_the_latest_release_keeps_its_name(enter, folder):
    (folder / "current").symlink_to("prod")
    enter("current")
    compose = read_compose(".", environ={"PWD": str(folder / "current")})
    assert compose.name == "current"
    assert "the stack is named current after a link to the folder prod" in compose.warnings[0]


def test_what_is_passed_over_is_warned_of(enter):
    enter(changes={".env": "COMPOSE_ENV_FILES=a.env", "docker-compose.yml": compose_text("old")})
    assert [each for each in read_compose(environ={}).warnings if "ignored" in each] == [
        ".env: COMPOSE_ENV_FILES counts only in the environment, so it is ignored here",
        "docker-compose.yml: this file is ignored, because compose.yaml comes first",
    ]


def test_variables_may_come_through_a_pipe(enter, folder):
    enter()
    source, sink = os.pipe()
    with os.fdopen(source) as held:
        with os.fdopen(sink, "w") as file:
            file.write("TAG=piped")
        (folder / ".env").unlink()
        (folder / ".env").symlink_to(f"/dev/fd/{held.fileno()}")
        assert image_of(read_compose(".", environ={})) == "main:piped"


def test_a_file_on_standard_input_belongs_to_the_working_directory(enter):
    enter()
    argv = [sys.executable, "-m", "fogorch", "check", "-", "--resolved"]
    found = json.loads(subprocess.check_output(argv, input=compose_text("piped"), text=True))
    assert (found["name"], found["services"]["web"]["image"]) == ("shop", "piped:dev")


def test_neither_an_empty_list_nor_a_mistyped_directory_stands_for_the_default(enter):
    enter()
    with pytest.raises(InputError, match="name at least one"):
        read_compose([], environ={})
    with pytest.raises(InputError, match="the project directory porod is not a folder"):
        read_compose(project_directory="porod", environ={})
