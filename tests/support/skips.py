"""Sums up in one line what was skipped. `make test` runs pytest twice, and then this module."""

import os
import re
from pathlib import Path

_LACKS = {
    "root": "root",
    "FOGORCH_TEST_DATA": "outside data in FOGORCH_TEST_DATA",
}


def forbidden_in_ci(report):
    """With FOGORCH_TEST_NO_SKIPS set, a test or a module that lacks something fails instead of skipping."""
    if report.skipped and not hasattr(report, "wasxfail") and os.environ.get("FOGORCH_TEST_NO_SKIPS"):
        report.outcome = "failed"
        report.longrepr = f"may not be skipped here: {report.longrepr[2]}"
    return report


def note(reasons):
    """Returns the summary, unless FOGORCH_TEST_SKIPS names a file that gathers several runs."""
    if not (file := os.environ.get("FOGORCH_TEST_SKIPS")):
        return summary(reasons)
    with Path(file).open("a") as gathered:
        gathered.writelines(f"{' '.join(reason.split())}\n" for reason in reasons)
    return ""


def summary(reasons):
    if not reasons:
        return ""
    counts = {lack: sum(bool(re.search(rf"\b{word}\b", r)) for r in reasons) for word, lack in _LACKS.items()}
    others = "".join(f", {count} of them for want of {lack}" for lack, count in counts.items() if count)
    return (
        f"Tests skipped: {len(reasons)}{others}. `make test-deps` installs all the programs that tests need."
    )


if __name__ == "__main__" and (
    line := summary(Path(os.environ["FOGORCH_TEST_SKIPS"]).read_text().splitlines())
):
    print(line)
