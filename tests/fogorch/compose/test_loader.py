import os

import pytest

from fogorch.compose import ComposeError, read_compose


def images(compose):
    return {service.name: service.image for group in compose.stack.groups for service in group.services}


def test_only_a_folder_brings_its_override(write, folder):
    write(
        {
            "compose.yaml": "services: {a: {image: one}}",
            "compose.override.yaml": "services: {a: {image: two}}",
        }
    )
    assert images(read_compose(folder, environ={})) == {"a": "two"}
    assert images(read_compose(folder / "compose.yaml", environ={})) == {"a": "one"}
    reversed_order = [folder / "compose.override.yaml", str(folder / "compose.yaml")]
    assert images(read_compose(reversed_order, environ={})) == {"a": "one"}


def test_an_override_may_be_all_comments(write, folder):
    write({"compose.yaml": "services: {a: {image: one}}", "docker-compose.override.yml": "# services:"})
    assert images(read_compose(folder, environ={})) == {"a": "one"}


def test_a_folder_may_list_its_files_in_a_variable(write, folder):
    write({".env": "COMPOSE_FILE=a.yaml:b.yaml", "a.yaml": "services: {a: {image: a}}"})
    write({"b.yaml": "services: {b: {image: b}}"})
    assert images(read_compose(folder, environ={})) == {"a": "a", "b": "b"}


@pytest.mark.parametrize(
    ("profiles", "variable", "running"),
    [((), "", "a"), (["p"], "q", "ab"), ((), "p, q", "abc"), (["*"], "", "abc")],
)
def test_profiles_choose_which_services_run(write, folder, profiles, variable, running):
    text = "services: {a: {image: a}, b: {image: b, profiles: [p]}, c: {image: c, profiles: [q]}}"
    write({"compose.yaml": text})
    compose = read_compose(folder, environ={"COMPOSE_PROFILES": variable}, profiles=profiles)
    assert ("".join(images(compose)), compose.warnings) == (running, ())


def test_given_env_files_replace_dotenv_and_the_last_wins(write, folder):
    write({"compose.yaml": "services: {a: {image: '${A}-${B}-${C:-unset}'}}", ".env": "C=c"})
    write({"one": "A=1\nB=1", "two": "B=${A}2"})
    compose = read_compose(folder, environ={}, env_files=[folder / "one", folder / "two"])
    assert images(compose) == {"a": "1-12-unset"}


def test_an_included_project_brings_its_own_files_and_variables(read, write):
    text = "services: {a: {image: a, secrets: [s], volumes: ['./c:/c']}}\nsecrets: {s: {environment: S}}"
    write({"part/compose.yaml": text, "part/.env": "S=inner", "part/c": ""})
    compose = read("include: [part/compose.yaml]")
    bundle, secret = compose.stack.groups[0].services[0].mounts
    assert (bundle.source, compose.blobs[secret.blob]) == ("part/c", b"inner")


def test_a_mistake_is_blamed_on_the_file_that_has_it(read, write, folder):
    write({"base.yaml": "services:\n  base:\n    image: a\n    restart: allways"})
    with pytest.raises(ComposeError, match="did you mean 'always'") as caught:
        read("services: {a: {extends: {file: base.yaml, service: base}}}")
    assert (caught.value.file, caught.value.line) == (str(folder / "base.yaml"), 4)


def chain(template, count):
    return {f"{n}.yaml": template.format(n + 1) for n in range(count)} | {f"{count}.yaml": "services: {}"}


HEAVY = f"base: {{image: a, dns: [{', '.join(map('a{}'.format, range(1000)))}]}}"


@pytest.mark.parametrize(
    ("text", "files", "cause"),
    [
        (
            "include: [a.yaml]",
            {"a.yaml": "include: [compose.yaml]"},
            "compose.yaml -> a.yaml -> compose.yaml",
        ),
        ("services: {a: {extends: b}, b: {extends: a}}", {}, "extend each other in a cycle: a -> b -> a"),
        (
            "services: {a: {extends: {file: b.yaml, service: b}}}",
            {"b.yaml": "services: {b: {extends: {file: compose.yaml, service: a}}}"},
            "extend each other in a cycle",
        ),
        ("include: [0.yaml]", chain("include: [{}.yaml]", 40), "'include' is nested more than 32 deep"),
        ("include: [0.yaml]", chain("include: [{0}.yaml, {0}.yaml]", 30), "more than 256 Compose files"),
        (
            f"services: {{{', '.join(f's{n}: {{extends: s{n + 1}}}' for n in range(50))}}}",
            {},
            "'extends' is nested more than 32 deep",
        ),
        (
            f"services: {{{HEAVY}, {', '.join(f's{n}: {{extends: base}}' for n in range(500))}}}",
            {},
            "more than 50,000 keys and values",
        ),
        (
            f"services: {{{', '.join(f's{n}: {{image: a, env_file: e}}' for n in range(500))}}}",
            {"e": "#" * 200_000},
            "characters of other files",
        ),
        ("include: ['oci://registry.example/a']", {}, "only files on this machine"),
        ("services: {a: {image: a, env_file: absent}}", {}, "required: false"),
        ("services: {a: {image: a, depends_on: [b]}, b: {image: b, profiles: [p]}}", {}, "add --profile p"),
    ],
    ids=range(11),
)
def test_loops_fan_out_and_missing_parts_are_refused(refusal, write, text, files, cause):
    write(files)
    assert cause in refusal(text)


@pytest.mark.parametrize("text", ["include: [pipe]", "services: {a: {image: a, env_file: pipe}}"])
def test_a_pipe_is_not_waited_for(refusal, folder, text):
    os.mkfifo(folder / "pipe")
    assert "pipe is not a file" in refusal(text)
