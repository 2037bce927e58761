from dataclasses import replace

from node_agent.api.audit import AUDIT_ENTRIES
from node_agent.settings import WAN, Monitoring, Settings
from sim.churn import Churn


def test_once_every_name_has_been_used_more_changes_leave_nothing_behind():
    timing = replace(WAN, probe_interval_s=30, lease_s=180)
    settings = Settings("", timing, monitoring=Monitoring(sample_s=60, detector="off"))
    *_, before, after = Churn(settings, every_s=60, names=2).run(2, 4 * 3600)
    assert after.changes.total() - before.changes.total() > 150
    capped = {"samples", "events", AUDIT_ENTRIES.name}  # The 20 past versions that are kept differ in size.
    assert sum(size for table, size in (after.disk - before.disk).items() if table not in capped) < 30_000
    grown = after.memory - before.memory
    assert sum(grown[kind] for kind in ("Task", "LocalTask", "Request", "TimerHandle", "Future")) < 3000
