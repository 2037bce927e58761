import logging

import pytest


@pytest.mark.parametrize(
    ("kind", "level"),
    [
        *((kind, "WARNING") for kind in ("exited", "unmeasured", "anomaly", "rolled-back", "old-data")),
        *((kind, "WARNING") for kind in ("start-failed", "node-lost", "state-damaged", "name-clash")),
        *((kind, "INFO") for kind in ("started", "admitted", "rolled-out", "round", "node-back")),
    ],
)
def test_trouble_is_logged_as_a_warning(zone, caplog, kind, level):
    with caplog.at_level(logging.INFO):
        caplog.clear()
        zone.machines["a"].agent.events.record(kind, "it happened")
    assert [(record.levelname, record.getMessage()) for record in caplog.records] == [
        (level, f"{kind}: it happened")
    ]


def test_a_routine_event_is_not_logged_as_a_warning(zone, caplog):
    with caplog.at_level(logging.INFO):
        caplog.clear()
        zone.machines["a"].agent.events.record("exited", "with 0", is_routine=True)
    assert [record.levelname for record in caplog.records] == ["INFO"]
