"""A request whose answer never came may have been stored all the same."""

import pytest

from fogorch.client import UnreachableError
from sim.stacks import compose_of, group_of_one


@pytest.mark.parametrize("replicas", [1, 2])
def test_an_unanswered_request_does_not_undo_a_later_one_that_was_acknowledged(zone, replicas):
    zone.client().wait(zone.deploy("shop"))
    zone.run_for(1)
    zone.partition("a", "bcde")

    def crash_once_it_is_stored(changes):
        if any(key == "request/shop" for _, key in changes):
            zone.loop.call_soon(zone.machines["a"].kill_agent)

    zone.machines["a"].store.on_written.append(crash_once_it_is_stored)
    with pytest.raises(UnreachableError):
        zone.client("a").remove("shop")
    zone.client("b").deploy(compose_of("shop", group_of_one("app", replicas=replicas)))
    zone.machines["a"].store.on_written.remove(crash_once_it_is_stored)
    zone.heal()
    zone.start()
    zone.settle()
    assert zone.running_slots("shop") == list(range(replicas))
