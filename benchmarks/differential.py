"""Measured on real Docker engines: the same steps under Docker Compose and under fogorch must end alike.

After each step both hosts must run the same services, in the same versions, on the same ports and with the
same data. Each container's storage gets a mark after each step, so that lost, swapped or cloned data shows.
"""

import argparse
import contextlib
import json
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from benchmarks import differential_files as files
from benchmarks.differential_compose import ComposeStack
from benchmarks.differential_files import File
from benchmarks.differential_fogorch import FogorchStack, agent
from benchmarks.differential_hosts import POLL_S, Facts, Stack
from benchmarks.differential_intended import Intended, may_restart, refusal
from benchmarks.differential_sequences import sequence
from benchmarks.differential_steps import Down, Step, Up, describe
from fogorch.client import FogorchError, InputError
from tests.support import compose, hosts
from tests.support.fleet import PATIENCE_S


class DifferenceError(AssertionError):
    pass


class Comparison:
    """One stack, on both hosts."""

    def __init__(self, reference: ComposeStack, subject: FogorchStack, used: Counter[Intended]) -> None:
        self.reference = reference
        self.subject = subject
        self.steps: list[Step] = []
        self.compared: Counter[str] = Counter()
        self._used = used
        self._agreed_at = time.time()

    def apply(self, step: Step, patience_s: float = PATIENCE_S) -> None:
        """Raises `DifferenceError` unless the two hosts come to agree."""
        self.steps.append(step)
        last = self.reference.file
        if reason := refusal(step, last):
            self._used[reason] += 1
            with contextlib.suppress(InputError):
                self.subject.apply(step, patience_s)
                raise DifferenceError(f"it was not refused: {reason.value}")
        elif isinstance(step, Up) and self.reference.has_lost_volume(step.file):
            self._used[Intended.MISSING_VOLUME_REPORTED] += 1
            self.reference.apply(step)
            if not self.subject.start_afresh(step, patience_s):
                raise DifferenceError(f"it started on empty data: {Intended.MISSING_VOLUME_REPORTED.value}")
        else:
            with ThreadPoolExecutor(1) as pool:
                applied = pool.submit(self.reference.apply, step)
                try:
                    self.subject.apply(step, patience_s)
                except FogorchError as error:
                    raise DifferenceError(f"fogorch failed: {error}") from error
                finally:
                    applied.result()
        expected = self._facts(self.reference, last)
        deadline = time.monotonic() + patience_s
        while differences := self._differences(expected, last):
            if time.monotonic() > deadline:
                raise DifferenceError("\n".join([*differences, "fogorch ps:", *self.subject.report()]))
            time.sleep(POLL_S)
        self._agreed_at = time.time()
        if isinstance(step, Up) and not reason:
            self._used.update(may_restart(last, step.file).values())
        self.compared["containers"] += sum(fact == "version" for _, fact in expected)
        self.compared["ports"] += sum(fact.startswith("port") for _, fact in expected)
        self.compared["marks"] += sum(len(v) for (_, fact), v in expected.items() if fact in files.TARGETS)
        for stack in (self.reference, self.subject):
            stack.mark(len(self.steps))

    def _differences(self, expected: Facts, last: File) -> list[str]:
        try:
            found = self._facts(self.subject, last)
        except (OSError, LookupError) as error:
            return [f"fogorch's containers keep changing: {error}"]
        keys = {key for key in {*expected, *found} if expected.get(key) != found.get(key)}
        return sorted(
            f"{what} {fact}: {expected.get(key)} under Compose, {found.get(key)} under fogorch"
            for key in keys
            for what, fact in [key]
            if fact == "state" or (what, "state") not in keys
        )

    def _facts(self, stack: Stack, last: File) -> Facts:
        facts, step = stack.facts(self._agreed_at), self.steps[-1]
        if isinstance(step, Down):
            facts |= stack.out_of_order(last, self._agreed_at, is_stopping=True)
            facts["stack", "volumes left"] = step.volumes and len(stack.api.volumes()["Volumes"] or ())
        if isinstance(step, Up) and not refusal(step, last):
            facts |= stack.out_of_order(step.file, self._agreed_at, is_stopping=False)
            either = may_restart(last, step.file)
            facts = {
                k: value for k, value in facts.items() if k[1] != "started" or k[0].service not in either
            }
        return facts


def missing() -> str | None:
    return hosts.missing() or (None if compose.program() else "this needs Docker's Compose (make compose)")


@contextlib.contextmanager
def engines(used: Counter[Intended]) -> Iterator[Callable[[], Comparison]]:
    """Yields a function that begins a comparison. The one before must end with `Down(volumes=True)`."""
    with hosts.lan(1) as site, agent() as (cluster, client):
        names = (f"shop{number}" for number in count(1))

        def begin() -> Comparison:
            name = next(names)
            return Comparison(ComposeStack(site, name, used), FogorchStack(cluster, client, name), used)

        yield begin
        assert "Traceback" not in cluster.logs(), cluster.logs()


def replay(comparison: Comparison, seed: int, patience_s: float, skipped: Sequence[int] = ()) -> str:
    """Returns the report of a failure, if there is one."""
    lines = []
    for number, step in enumerate(sequence(seed), 1):
        if number in skipped:
            continue
        lines.append(f"  {number}. {describe(step, comparison.reference.file)}")
        try:
            comparison.apply(step, patience_s)
        except Exception as error:  # noqa: BLE001
            cause = str(error) if isinstance(error, DifferenceError) else traceback.format_exc()
            flags = " ".join(map(str, ["--seeds", seed, *(["--skip", *skipped] if skipped else [])]))
            command = f"make bench NAME=differential ARGS='{flags}'"
            return "\n".join([f"Seed {seed} failed at its step {number}:", *lines, cause, command])
    return ""


def work(seeds: list[int], options: argparse.Namespace) -> tuple[list[int], Counter[str], Counter[Intended]]:
    """Takes seeds until none is left. Returns those that failed, what it compared, and what it allowed."""
    failed, compared, used = [], Counter[str](), Counter[Intended]()
    while seeds:
        with engines(used) as begin, contextlib.suppress(IndexError):
            report = ""
            while not report:  # After a failure the engines are not clean.
                seed, comparison, began_at = seeds.pop(0), begin(), time.monotonic()
                report = replay(comparison, seed, options.patience, options.skip)
                print(report or f"Seed {seed} agrees, in {time.monotonic() - began_at:.0f} s", flush=True)
                compared.update(comparison.compared, steps=len(comparison.steps))
            failed.append(seed)
    return failed, compared, used


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=1, help="the seed to begin or resume with")
    parser.add_argument("--last", type=int, default=200)
    parser.add_argument("--seeds", type=int, nargs="+", help="only these")
    parser.add_argument("--skip", type=int, nargs="+", default=(), help="steps to leave out, by number")
    parser.add_argument("--workers", type=int, default=2, help="each has two engines of its own")
    parser.add_argument("--patience", type=float, default=60, help="the seconds that a step may take")
    options = parser.parse_args()
    if reason := missing():
        sys.exit(reason)
    seeds, began_at = options.seeds or list(range(options.first, options.last + 1)), time.monotonic()
    workers = min(options.workers, len(seeds))
    if not workers:
        parser.error("there is no seed to run, or no worker")
    with ThreadPoolExecutor(workers) as pool:
        queue = list(seeds)
        try:
            failed, compared, used = zip(*pool.map(work, [queue] * workers, [options] * workers), strict=True)
        finally:
            queue.clear()  # After Ctrl-C, the workers are to stop too.
    figures = {
        "simulated": False,
        "sequences": len(seeds),
        "failed": sorted(seed for each in failed for seed in each),
        "compared": sum(compared, Counter()),
        "intended": {each.name.lower(): sum(counts[each] for counts in used) for each in Intended},
        "minutes": round((time.monotonic() - began_at) / 60, 1),
    }
    print(json.dumps(figures))
    sys.exit(bool(figures["failed"]))


if __name__ == "__main__":
    main()
