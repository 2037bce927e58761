"""Played on real Docker engines, with `tc`: updates while nodes and zones are away, windows and holds.

Each story uses the command line, as an operator would. It is judged by what the engines run, by when they
start and end containers, and by whether fogorch then says the same. The exit status is 1 if any ends wrong.
"""

import argparse
import json
import os
import shutil
import sys
import time
import traceback
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from pathlib import Path
from subprocess import CompletedProcess, TimeoutExpired

from benchmarks.blobs import slow_down, zones
from node_agent.docker.containers import REPLICA
from tests.support import hosts, registry
from tests.support.fleet import Fleet, containers_of, eventually
from tests.support.hosts import Host
from tests.support.tills import COMPLAINT, HOLD, WARM_UP_S, Change, in_till, shop, tills, versions, watching

FIVE, CLOUD_AND_SHOP = ["shop"] * 5, ["cloud", "shop", "shop", "shop"]
STEADY_S = 20
"""For how long an outcome must last."""


@dataclass
class Story:
    fleet: Fleet
    changes: list[Change]
    options: argparse.Namespace

    @property
    def hosts(self) -> list[Host]:
        return list(self.fleet.hosts)

    @property
    def far(self) -> Host:
        return self.hosts[self.options.cut - 1]

    @property
    def near(self) -> list[Host]:
        return [host for host in self.hosts if host is not self.far]

    def run(self, *words: str | Path, check: bool = True) -> CompletedProcess[str]:
        done: CompletedProcess[str] = self.fleet.run(*words, check=False)
        if self.options.verbose:
            status = f"(exit status {done.returncode})\n" if done.returncode else ""
            print("$ fogorch", *words, f"\n{done.stdout}{done.stderr}{status}", file=sys.stderr, flush=True)
        assert not (check and done.returncode), done.stderr
        return done

    def deploy(self, text: str, *flags: str, check: bool = True) -> CompletedProcess[str]:
        (file := self.fleet.site.home / "compose.yaml").write_text(text)
        return self.run("deploy", file, "--name", "shop", *flags, check=check)

    def says(self, command: str, phrase: str) -> None:
        def has_phrase() -> bool:
            return phrase in self.fleet.run(command, "shop", check=False).stdout

        eventually(has_phrase, f"`{command}` to say {phrase!r}", 1)
        self.run(command, "shop")

    def ends_with(self, wanted: list[int], patience_s: float = 120) -> None:
        """Those versions come to run, by host, and then nothing changes."""
        deadline = time.monotonic() + patience_s

        def is_steady() -> bool:
            return versions(self.hosts) == wanted and time.time() - self.changes[-1].at > STEADY_S

        while not is_steady():
            assert time.monotonic() < deadline, f"versions {versions(self.hosts)} run, not {wanted} for good"
            time.sleep(1)

    def starts(self, version: int, among: Sequence[Host] = (), since: float = 0) -> list[Change]:
        matching = (each for each in self.changes if (each.action, each.version) == ("start", version))
        return [each for each in matching if each.host in (among or self.hosts) and each.at > since]

    def restart_agent(self, host: Host) -> None:
        self.fleet.kill_agent(host)
        self.fleet.start_agent(host)
        self.fleet.await_everyone()

    @contextmanager
    def cut_off_in_mid_update(self, text: str) -> Iterator[None]:
        """The far node is away from 0.3 s after the deploy, for at least `--away`."""
        slow_down(self.fleet, self.far)
        self.deploy(text)
        time.sleep(0.3)
        self.far.cut_off()
        time.sleep(self.options.away)
        yield
        self.far.reconnect()
        self.fleet.await_everyone()

    @contextmanager
    def shop_offline(self) -> Iterator[None]:
        """Its nodes still reach each other. Afterwards its uplink is slow."""
        cloud, *in_shop = self.hosts
        with ExitStack() as cuts:
            for host in in_shop:
                cuts.enter_context(host.dropping("--source", f"{cloud.ip},{self.fleet.site.ip}"))
                cuts.enter_context(cloud.dropping("--source", host.ip))
            yield
            slow_down(self.fleet, cloud)


@contextmanager
def story_in(options: argparse.Namespace, *names: str) -> Iterator[Story]:
    with zones(*names) as fleet, watching(fleet.hosts) as changes:
        story = Story(fleet, changes, options)
        try:
            yield story
            assert "Traceback" not in fleet.logs(), "an agent has logged a traceback"
        except (AssertionError, TimeoutExpired):
            for words in (["status", "shop"], ["ps"], ["events"]):
                print(fleet.run(*words, check=False).stdout, file=sys.stderr)
            print(fleet.logs(), file=sys.stderr)
            raise
        finally:
            for each in sorted(changes, key=lambda each: each.at) if options.verbose else ():
                what = f"{each.action} of till/{each.replica} on {each.host.name} in version {each.version}"
                print(f"{datetime.fromtimestamp(each.at):%T.%f}"[:-5], what, file=sys.stderr)


def least_gap_s(changes: Iterable[Change]) -> float:
    return min(later - earlier for earlier, later in pairwise(sorted(each.at for each in changes)))


def cannot_pull(options: argparse.Namespace) -> str:
    """One of five nodes is cut off before it has the image. The update stands, and that node follows."""
    with story_in(options, *FIVE) as story, registry.registry(story.fleet.site) as images:
        image = images.publish(story.hosts[0], "till")
        story.deploy(shop(1, image=image, replicas=5), "--wait")
        images.publish(story.hosts[0], "till", os.urandom(60_000).hex())
        had, began_at = story.far.docker.api.images(quiet=True), time.time()
        with story.cut_off_in_mid_update(shop(2, image=image, replicas=5)):
            eventually(lambda: versions(story.near) == [2] * 5, "the others to finish", 1)
            assert story.far.docker.api.images(quiet=True) == had, "the node had pulled before the cut"
        story.ends_with([2] * 5)
        assert not story.starts(1, story.near, began_at), "a node went back to version 1"
        assert "rolled back" not in story.run("history", "shop").stdout, "the history has a rollback"
        return "all five replicas run version 2"


def delay(options: argparse.Namespace) -> str:
    """The same with a long delay, and the node has the image. The pace holds through its return."""
    with story_in(options, *FIVE) as story:
        pace = {"delay": f"{options.delay}s"}
        story.deploy(shop(1, replicas=5, pace=pace), "--wait")
        old = {each["Id"] for host in story.near for each in tills(host)}
        with story.cut_off_in_mid_update(shop(2, replicas=5, pace=pace)):
            assert 1 in versions(story.near), "the update was over before the node returned"
        story.ends_with([2] * 5, patience_s=120 + 5 * options.delay)
        gap_s = least_gap_s(each for each in story.changes if each.action == "die" and each.container in old)
        assert gap_s >= options.delay, f"two replicas changed {gap_s:.1f} s apart"
        assert len(tills(story.far)) < 4, "most replicas ended up on the node that was away"
        return f"replicas changed at least {gap_s:.1f} s apart, with a delay of {options.delay} s"


def pause(options: argparse.Namespace) -> str:
    """A bad update has paused when the node returns, and stays so."""
    with story_in(options, *FIVE) as story:
        pace = {"failure_action": "pause"}
        story.deploy(shop(1, replicas=5, pace=pace), "--wait")
        with story.cut_off_in_mid_update(shop(2, replicas=5, pace=pace, broken_on=story.hosts)):
            story.says("status", "paused")
            before = len(versions(story.near))
        time.sleep(3 * STEADY_S)
        after = len({each["Labels"][REPLICA] for host in story.hosts for each in tills(host)})
        assert after >= before >= 3, f"{before} replicas were healthy before the return, and {after} after it"
        assert "paused" in story.run("status", "shop").stdout, "the pause has vanished"
        story.run("ps", "shop")
        return f"still paused, with {after} of 5 replicas healthy"


def late_zone(options: argparse.Namespace) -> str:
    """A zone of three nodes is offline during an update, and then changes one node at a time."""
    with story_in(options, *CLOUD_AND_SHOP) as story:
        story.deploy(shop(1, pace=(pace := {"delay": "5s"})), "--wait")
        with story.shop_offline():
            story.deploy(shop(2, pace=pace))
            time.sleep(options.away)
            eventually(lambda: versions(story.hosts) == [2, 1, 1, 1], "the cloud to change alone", 1)
        story.ends_with([2] * 4)
        gap_s = least_gap_s(story.starts(2, story.hosts[1:]))
        assert gap_s >= WARM_UP_S + 5, f"two nodes changed {gap_s:.1f} s apart"
        story.run("status", "shop")
        return f"its nodes changed at least {gap_s:.1f} s apart, with a delay of 5 s"


def late_failure(options: argparse.Namespace) -> str:
    """The new version fails only in that zone. One node tries it, goes back by itself, and says so."""
    with story_in(options, *CLOUD_AND_SHOP) as story:
        story.deploy(shop(1), "--wait")
        with story.shop_offline():
            story.deploy(shop(2, broken_on=story.hosts[1:]))
            time.sleep(options.away)
        eventually(lambda: story.starts(2, story.hosts[1:]), "the zone to try the update", 1)
        story.ends_with([2, 1, 1, 1])
        tried = {each.host.name for each in story.starts(2, story.hosts[1:])}
        assert len(tried) == 1, f"{len(tried)} nodes tried it"
        story.says("status", "version 2 failed here")
        story.says("history", f"failed: till/0 on {tried.pop()}")
        story.run("ps", "shop")
        assert COMPLAINT in story.run("logs", "shop", "--failed").stdout, "its last lines are gone"
        return "one node tried it and went back; `status` and `history` say so"


def subnet(options: argparse.Namespace) -> str:
    """Only a network's subnet changes, to one that is taken. It rolls back every time."""

    def on_subnet(cidr: str) -> str:
        networks = {"default": {"ipam": {"config": [{"subnet": cidr}]}}}
        return str(shop(1, replicas=1, till={"healthcheck": {"disable": True}}, networks=networks))

    with story_in(options, "shop") as story:
        (host,) = story.hosts

        def addresses() -> list[str]:
            joined = (each["NetworkSettings"]["Networks"] for each in containers_of(host, "shop"))
            return [network["IPAddress"] for networks in joined for network in networks.values()]

        host.docker.networks.create("taken", ipam={"Config": [{"Subnet": "10.202.0.0/24"}]})
        for _ in range(options.tries):
            story.deploy(on_subnet("10.201.0.0/24"), "--wait")
            done = story.deploy(on_subnet("10.202.0.0/24"), "--wait", check=False)
            assert (done.returncode, "rolled back" in done.stderr) == (1, True), done.stdout + done.stderr
            assert "10.201.0.2" in addresses(), f"after the rollback the addresses are {addresses()}"
        return f"rolled back in {options.tries} of {options.tries} tries"


def wait(options: argparse.Namespace) -> str:
    """`deploy --wait` fails and names a zone that is offline, and `ps` and `status` list it."""
    with story_in(options, "cloud", "shop") as story:
        story.deploy(shop(1), "--wait")
        story.run("status", "shop")
        with story.shop_offline():
            done = story.deploy(shop(2), "--wait", "--timeout", f"{options.away}s", check=False)
            assert versions(story.hosts) == [2, 1], f"versions {versions(story.hosts)} run"
            assert (done.returncode, "zone shop" in done.stderr) == (1, True), done.stdout + done.stderr
            listed = [(each["zone"], each["version"]) for each in story.fleet.ask("ps", "shop")]
            assert sorted(listed) == [("cloud", 2), ("shop", 1)], f"`ps --json` lists {listed}"
            story.says("status", "offline")
            story.run("ps", "shop")
        story.ends_with([2, 2])
        return done.stderr.strip().splitlines()[-1]


def second_admin(options: argparse.Namespace) -> str:
    """Another administrator deploys a checkout of the same files, and nothing restarts."""
    with story_in(options, "shop", "shop") as story:
        home, mounts = story.fleet.site.home, {"secrets": ["token"], "volumes": ["./site:/site:ro"]}
        text = shop(1, till=mounts, secrets={"token": {"file": "./token"}})

        def check_out(name: str) -> Path:
            (home / name / "site").mkdir(parents=True)
            for path, content in {"compose.yaml": text, "token": "sesame", "site/prices": "tea 2"}.items():
                (home / name / path).write_text(content)
            return home / name

        story.run("deploy", check_out("first"), "--name", "shop", "--wait")
        checkout, began_at = check_out("second"), time.time()
        story.run("user", "add", "bea", "--role", "admin", "--out", home / "bea.toml")
        story.fleet.env |= {"FOGORCH_CONFIG": str(home / "bea.toml"), "XDG_STATE_HOME": str(home / "bea")}
        for flag, phrase in (("--dry-run", "no service changes"), ("--wait", "unchanged")):
            said = story.run("deploy", checkout, "--name", "shop", flag).stdout
            assert phrase in said, f"`deploy {flag}` says {said}"
        time.sleep(STEADY_S)
        assert not story.starts(1, since=began_at), "a till restarted"
        return "unchanged, and nothing restarted"


def job_runs(options: argparse.Namespace) -> str:
    """`rollback` still works after ten runs of a job."""
    with story_in(options, "shop") as story:
        job = {"report": {"image": hosts.IMAGE, "command": ["true"], "deploy": {"mode": "replicated-job"}}}
        for version in (1, 2):
            story.deploy(shop(version, services=job), "--wait")
        for _ in range(10):
            story.run("restart", "shop", "report", "--wait")
        story.run("history", "shop")
        story.run("rollback", "shop", "--wait")
        story.ends_with([1])
        return "version 1 runs again"


def last_lines(options: argparse.Namespace) -> str:
    """After a rollback the failed container's last lines are shown, also by an agent that has restarted."""
    with story_in(options, "shop", "shop") as story:
        story.deploy(shop(1), "--wait")
        done = story.deploy(shop(2, broken_on=story.hosts), "--wait", check=False)
        assert (done.returncode, COMPLAINT in done.stderr) == (1, True), done.stdout + done.stderr
        story.ends_with([1, 1])
        story.restart_agent(story.starts(2)[0].host)
        assert COMPLAINT in story.run("logs", "shop", "--failed").stdout, "its last lines are gone"
        story.says("status", "rolled back")
        story.says("history", "rolled back")
        return "`deploy --wait` and `logs --failed` show them"


def restore(options: argparse.Namespace) -> str:
    """A node returns with a version newer than the backup. What was deployed after the restore stands."""
    with story_in(options, "shop", "shop") as story:
        fleet, (lost, away) = story.fleet, story.hosts
        backup = fleet.site.home / "fleet.backup"
        fleet.env["FOGORCH_PASSPHRASE"] = os.environ["FOGORCH_PASSPHRASE"] = "correct horse"
        story.deploy(shop(1), "--wait")
        story.run("backup", backup)
        for version in (2, 3, 4):
            story.deploy(shop(version))
        story.deploy(shop(5), "--wait")
        away.cut_off()
        fleet.kill_agent(lost)
        shutil.rmtree(lost.home / "agent")
        for container in lost.docker.containers.list(all=True):
            container.remove(force=True)
        fleet.env["XDG_STATE_HOME"] = str(fleet.site.home / "new")
        fleet.start_agent(lost, "--restore", backup, "--name", "new", "--zone", "shop")
        eventually(lambda: not fleet.run("nodes", check=False).returncode, "the new signer")
        story.run("restore", backup)
        story.deploy(shop(6))
        eventually(lambda: versions([lost]) == [6], "the deploy after the restore", 1)
        slow_down(fleet, away)
        away.reconnect()
        story.ends_with([6, 6])
        story.run("history", "shop")
        return "both nodes run what was deployed after the restore"


def window(options: argparse.Namespace) -> str:
    """An update waits for its window, across a restart of the agent, and `status` says so."""
    with story_in(options, "cloud", "shop") as story:
        story.deploy(shop(1), "--wait")
        opens = (datetime.now(UTC) + timedelta(seconds=100)).replace(second=0, microsecond=0)
        hours = f"{opens:%H:%M}-{opens + timedelta(hours=3):%H:%M}"
        story.deploy(shop(2, **{"x-fogorch": {"update_window": hours, "timezone": "UTC"}}))
        story.says("status", f"waits for the update window {hours}")
        story.restart_agent(story.hosts[1])
        story.says("status", f"on h2: version 2 waits for the update window {hours}")
        story.run("ps", "shop")
        story.ends_with([2, 2], patience_s=180)
        late_s = min(each.at for each in story.changes if each.action == "die") - opens.timestamp()
        assert late_s >= 0, f"a till stopped {-late_s:.1f} s before the window"
        return f"the first till stopped {late_s:.1f} s after the window opened"


def hold(options: argparse.Namespace) -> str:
    """An update waits for a hold, across a restart of the agent, and `status` says so. `--now` does not."""
    with story_in(options, "cloud", "shop") as story:
        story.deploy(shop(1), "--wait")
        in_till(busy := story.hosts[1], "touch", HOLD)
        story.deploy(shop(2))
        story.says("status", "waits for the hold of till")
        story.restart_agent(busy)
        story.ends_with([2, 1])
        story.says("status", "waits for the hold of till")
        story.run("ps", "shop")
        assert story.deploy(shop(2), "--wait", "--timeout", "5s", check=False).returncode, "`--wait` passed"
        assert len(story.starts(1, [busy])) == 1, "the till that holds has restarted"
        in_till(busy, "rm", HOLD)
        released_at = time.time()
        eventually(lambda: versions(story.hosts) == [2, 2], "the update to go on", 1)
        in_till(busy, "touch", HOLD)
        story.deploy(shop(3), "--now", "--wait")
        assert versions(story.hosts) == [3, 3], "`--now` did not override the hold"
        return f"the new till started {story.starts(2, [busy])[0].at - released_at:.1f} s after the release"


STORIES = (cannot_pull, delay, pause, late_zone, late_failure, subnet, wait)
STORIES += (second_admin, job_runs, last_lines, restore, window, hold)


def main() -> None:
    stories = {story.__name__.replace("_", "-"): story for story in STORIES}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="STORY", help=f"By default all of {', '.join(stories)}.")
    parser.add_argument("--away", type=int, default=45, help="Seconds for which a node or a zone is away.")
    parser.add_argument("--delay", type=int, default=30, help="The long delay of an update, in seconds.")
    parser.add_argument(
        "--cut", type=int, default=5, choices=range(2, 6), help="Which of five nodes is away."
    )
    parser.add_argument("--tries", type=int, default=15, help="How often the subnet changes.")
    parser.add_argument("--verbose", action="store_true", help="Show what commands print and engines do.")
    options, wrong = parser.parse_args(), []
    if why := registry.missing() or next(
        (f"there is no story {n}" for n in options.names if n not in stories), ""
    ):
        sys.exit(why)
    for name in options.names or stories:
        try:
            print(f"{name:13} right  {stories[name](options)}", flush=True)
        except (AssertionError, TimeoutExpired) as error:
            wrong.append(name)
            traceback.print_exc()
            print(f"{name:13} wrong  {' '.join(str(error).split())}", flush=True)
    print(json.dumps({"stories": len(options.names or stories), "wrong": wrong}))
    sys.exit(1 if wrong else 0)


if __name__ == "__main__":
    main()
