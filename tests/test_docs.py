"""The manual's commands exist, its links lead somewhere, and a cluster comes up as its guide says."""

import json
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from tests.support import hosts, reference, surface
from tests.support.fleet import FOGORCH, Fleet, eventually

ROOT = Path(__file__).parents[1]
PAGES = {
    path: path.read_text()
    for path in (ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/**/*.md")))
}
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda path: path.name)


def commands_in(text):
    """The words after `fogorch`, for each command of a shell block that has it."""
    for kind, block in re.findall(r"```(sh|console)\n(.*?)```", text, flags=re.DOTALL):
        typed = [line for line in block.replace("\\\n", "").splitlines() if kind == "sh" or line[:2] == "$ "]
        for words in (shlex.split(line, comments=True) for line in typed):
            if "fogorch" in words:
                yield words[words.index("fogorch") + 1 :]


@pytest.fixture(scope="module")
def known():
    return {words[1:]: command for words, command in surface.commands()}


@each_page
def test_commands_and_their_flags_exist(page, known):
    quoted = (re.sub(r"[][]", "", text).split() for text in re.findall(r"`fogorch ([^`]+)`", PAGES[page]))
    for words in (*commands_in(PAGES[page]), *quoted):
        name = max((name for name in known if tuple(words[: len(name)]) == name), key=len)
        assert name or not words[0].isalpha() or words[0].isupper(), words
        flags = {flag for each in known[name].params for flag in (*each.opts, *each.secondary_opts)}
        own = words[: words.index("--")] if "--" in words else words
        assert {word for word in own if word.startswith("--")} <= {*flags, "--help"}, words


@each_page
def test_links_and_paths_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!\w+:)([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (page.parent / file).resolve() if file else page
        assert target.exists(), file
        titles = re.findall(r"^#+ (.+)", PAGES.get(target, ""), flags=re.MULTILINE)
        assert anchor in ("", *(re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles)), anchor
    folders = "tests|fogorch(?!/results)|sdn|examples|benchmarks|protos|node_agent|controller|sim"
    assert not [p for p in re.findall(rf"`((?:{folders})/[\w./]*)`", PAGES[page]) if not (ROOT / p).exists()]


def test_the_architecture_names_classes_where_they_are():
    found = re.findall(r"`(\w+)` in `([\w/]+\.py)`", PAGES[ROOT / "docs/how-it-works/architecture.md"])
    assert len(found) > 10
    for name, path in found:
        file = ROOT / path if (ROOT / path).exists() else ROOT / "node_agent" / path
        assert f"\nclass {name}" in file.read_text(), (name, path)


def test_the_generated_reference_matches_the_code():
    assert not [path.name for path, text in reference.pages() if text != PAGES[path]], "run `make reference`"


@pytest.mark.live
@pytest.mark.engines
@pytest.mark.skipif(bool(hosts.missing()), reason=hosts.missing() or "")
def test_the_installation_guides_three_machines():
    section = PAGES[ROOT / "docs/guides/install.md"].partition("## Run a cluster")[2].partition("\n## ")[0]
    found, _, invite, join, deploy, why, logs, ui = commands_in(section)

    def start(host, words, token=""):
        """These hosts have no systemd. `make test-systemd` follows the guide to the letter."""
        own = {"install": f"--data-dir={host.home}/agent", "TOKEN": token}
        argv = [own.get(word, re.sub(r"10\.0\.0\.\d", host.ip, word)) for word in words]
        host.popen([*FOGORCH, *argv], stderr=subprocess.DEVNULL)

    with hosts.lan(3) as site:
        cluster, (first, *others) = Fleet(site, ()), site.hosts
        cluster.env["BUSYBOX"] = hosts.IMAGE
        start(first, found)
        token = eventually(lambda: cluster.run(*invite, check=False).stdout.strip(), "the first node")
        for host in others:
            start(host, join, token)
        cluster.await_everyone()
        cluster.run(*(ROOT / word if "/" in word else word for word in deploy))
        assert cluster.run(*why).stdout.count(" won ") == 3
        cluster.run(*logs)
        dashboard = cluster.popen(*ui, "--json", stdout=subprocess.PIPE)
        assert json.loads(dashboard.stdout.readline())["url"].startswith("http://127.0.0.1")
        for host in site.hosts:
            page = ["busybox", "wget", "-Y", "off", "-qO-", f"http://{host.ip}:8080"]
            eventually(lambda page=page: site.run(page, capture_output=True).stdout, "its web server")
