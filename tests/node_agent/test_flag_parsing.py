import pytest

from fogorch.errors import InputError
from node_agent import flag_parsing
from node_agent.settings import Monitoring, TaintRules


def test_thresholds_are_one_number_or_one_for_each_axis():
    assert flag_parsing.taint_rules([], "60", "", strict=False) == TaintRules()
    rules = flag_parsing.taint_rules(["lab:avoid"], "CPU=70%, disk=100", "memory=95", strict=True)
    assert rules.tainted_at == {"cpu": 0.7, "memory": 0.6, "disk": 1}
    assert rules.full_at == {"cpu": 0.9, "memory": 0.95, "disk": 1}
    assert list(map(str, rules.own)) == ["lab:avoid"]


def test_a_step_is_a_whole_number_of_samples():
    assert flag_parsing.monitoring("5s", "1m", "", "default", "64M") == Monitoring()
    assert flag_parsing.monitoring("7s", "1m", "63m", "paper", "1M") == Monitoring(7, 63, 60, "paper", 2**20)


def test_handlers_without_a_kind_apply_to_any_anomaly():
    chosen = flag_parsing.responses(["Memory = restart, taint", "move"], "", "1m", "2m", 3).on_anomaly
    assert [(r.kind, *r.handlers) for r in chosen] == [("memory", "restart", "taint"), ("any", "move")]


@pytest.mark.parametrize(
    ("act", "cause"),
    [
        (lambda: flag_parsing.taint_rules([], "0.6", "", strict=False), "not a percentage from 1 to 100"),
        (
            lambda: flag_parsing.taint_rules([], "80", "70", strict=False),
            "--full-at 70% is below --taint-at 80%",
        ),
        (lambda: flag_parsing.monitoring("2m", "1m", "", "off", "64M"), "between 0.05s and --step"),
        (lambda: flag_parsing.monitoring("5s", "1m", "5m", "off", "64M"), "20 to 10,080 times --step"),
        (
            lambda: flag_parsing.monitoring("5s", "60", "", "off", "64M"),
            "--step '60' is not a length of time",
        ),
        (lambda: flag_parsing.monitoring("5s", "1m", "", "off", "64"), "give it a unit"),
        (lambda: flag_parsing.responses(["memroy=restart"], "", "1m", "1m", 1), "did you mean 'memory'"),
        (lambda: flag_parsing.responses(["cpu=reboot"], "", "1m", "1m", 1), "no handler 'reboot'"),
        (lambda: flag_parsing.responses(["cpu=taint", "cpu=move"], "", "1m", "1m", 1), "names a kind twice"),
        (lambda: flag_parsing.responses(["webhook"], "", "1m", "1m", 1), "give its address with --webhook"),
        (lambda: flag_parsing.responses([], "alerts.example", "1m", "1m", 1), "http:// or https://"),
    ],
)
def test_a_mistake_is_named(act, cause):
    with pytest.raises(InputError, match=cause):
        act()
