"""The chaos benchmark's verdicts."""

import pytest

from benchmarks.chaos_checks import Found, judge
from benchmarks.chaos_users import UserRequest

FIRST = UserRequest("shop", 1, {"web": 1}, copies=3, disks=3)
SECOND = UserRequest("shop", 2, {"web": 1}, copies=3, disks=4)
UNANSWERED = UserRequest("shop", 2, {"web": 1})
REMOVAL = UserRequest("shop", 2, {}, copies=1, disks=1)
GLOBAL = UserRequest("shop", 1, {"probe": 1}, copies=3, disks=3)


def web(serial, host="h1", state="running"):
    return Found(host, "shop", "web", 0, serial, state)


@pytest.mark.parametrize(
    ("requests", "found", "lost", "differences"),
    [
        ([FIRST, SECOND], [web(2)], 0, 0),
        ([FIRST, UNANSWERED], [web(1)], 0, 0),
        ([FIRST, UNANSWERED], [web(2)], 0, 0),
        ([UNANSWERED], [], 0, 0),
        ([FIRST, REMOVAL], [], 0, 0),
        ([FIRST, SECOND], [web(1)], 1, 1),
        ([UserRequest("shop", 1, {"web": 1}), SECOND], [web(1)], 1, 1),
        ([FIRST], [], 1, 1),
        ([FIRST, REMOVAL], [web(1, state="exited")], 1, 1),
        ([UserRequest("shop", 1, {"web": 1}, copies=3, disks=2), SECOND], [web(2)], 1, 0),
        ([FIRST], [web(1), web(1, "h2")], 0, 1),
        ([FIRST], [web(1, state="exited")], 0, 1),
        ([GLOBAL], [Found("h1", "shop", "probe", 0, 1)], 0, 1),
        ([], [web(1)], 0, 1),
    ],
)
def test_only_what_was_last_asked_passes(requests, found, lost, differences):
    assert [len(verdict) for verdict in judge(requests, found, ["h1", "h2"])] == [lost, differences]
