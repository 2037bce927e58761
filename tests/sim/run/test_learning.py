"""The means to see what learning does: its arms, the starting model, kills, and a scheduler with a VPA."""

import numpy as np
import pytest

from fogorch.errors import InputError
from fogorch.learning.estimator.files import shipped_model, write_model
from fogorch.learning.estimator.starting import StartingModel
from fogorch.learning.plugins import Plugin
from sim.run.baselines import Baseline
from sim.run.fleet import Fleet
from sim.run.node_loads import NodeLoads
from sim.run.vpa import VpaBaseline
from sim.scenario.model import Arm, Scheduler, Window
from sim.scenario.plan import draw_plan
from sim.scenario.reader import read_scenario, shipped

USE = "workloads__web__use__"
HOURS = {"duration": "3.5h", "nodes": 4, "timers__stretch": 60, "agent__detector": "off", "compare": "none"}


@pytest.mark.parametrize(
    ("arm", "models", "sources"),
    [
        ("none", set(), {"chart"}),
        ("node", {"zone"}, {"node"}),
        ("zone", {"zone"}, {"zone"}),
        ("federated", {"zone", "global"}, {"fleet"}),
        ("pooled", {"global"}, {"fleet"}),
    ],
)
def test_each_arm_shares_models_and_profiles_as_far_as_it_says(plan, arm, models, sources):
    fleet = Fleet(plan(learning=arm, starting_model="untrained", **HOURS), Plugin(), lambda *_: None)
    try:
        fleet.run()
        agents = [machine.agent for machine in fleet.world.machines.values()]
        assert all(agent.selector.weights.keys() - {"starting"} == models for agent in agents)
        identities = [next(iter(agent.estimator.held.values())).names.identity for agent in agents]
        assert {
            a.profiles.peers_of(identity).source for a, identity in zip(agents, identities, strict=True)
        } >= sources
        zone_models = {
            agent.selector.weights["zone"]["bias0"].tobytes() for agent in agents if "zone" in models
        }
        assert len(zone_models) == {"node": 4, "zone": 2, "federated": 2}.get(arm, 0)
    finally:
        fleet.world.close()


def test_learning_is_federated_unless_there_is_to_be_no_controller(plan):
    assert (plan().scenario.learning, bool(plan().scenario.controller)) == (Arm.FEDERATED, True)
    assert plan(controller="false").scenario.learning is Arm.ZONE
    assert plan(learning="zone").scenario.controller is None
    with pytest.raises(InputError, match="needs a controller"):
        plan(controller="false", learning="federated")
    with pytest.raises(InputError, match="federated"):
        plan(learning="federal")


def test_the_starting_model_is_the_shipped_one_an_untrained_one_or_a_file(plan, tmp_path):
    write_model(
        tmp_path / "mine.npz", StartingModel(shipped_model().weights, 0 * shipped_model().support + 7)
    )
    (tmp_path / "broken.npz").write_text("no model")
    found = [
        plan(f"starting_model: {name}\n").scenario.settings.learning.starting
        for name in ("Shipped", "untrained", "mine.npz")
    ]
    assert (found[0], found[1].is_trained, found[2].support.max()) == (None, False, 7)
    for name, cause in (("absent.npz", "there is no file"), ("broken.npz", "is damaged")):
        with pytest.raises(InputError, match=rf"small.yaml:12: .*{cause}"):
            plan(f"starting_model: {name}\n")


def test_kills_are_counted_and_their_time_is_overload(run):
    hungry = {f"{USE}memory": "1500M", f"{USE}noise": 0, "duration": "5m", "compare": "central"}
    outcomes = run(nodes=1, deployments=2, workloads__web__until=0, **hungry)
    ours, central = (outcome.figures for outcome in outcomes.values())
    assert (ours.oom_kills > 3, ours.overload > 0.95, central.oom_kills) == (True, True, None)


def test_time_lost_to_kills_counts_once_and_a_short_overload_is_not_missed():
    loads, use = NodeLoads(np.array([[1.0, 1.0]]), Window(0, 300_000)), np.zeros((1001, 5))
    use[7, 0] = 2
    loads.add(0, use, 0, np.inf)
    loads.add_outage(0, 6000, 6100)
    loads.add_outage(0, 6050, 6150)
    assert loads.means(np.array([True]))[2] == pytest.approx((300 + 150) / 300_000)


def test_figures_can_be_confined_to_a_time_and_to_sites(run):
    lost = "faults: [{at: 30s, crash: edge-1-1}]\n"
    pinned = {
        "workloads__web__compose__services__app__deploy__placement__constraints": "[node.zone == ${ZONE}]"
    }

    def work(**measure):
        return run(lost, compare="none", **pinned, **{f"measure__{k}": v for k, v in measure.items()})[
            "fogorch"
        ].figures.placed_work

    assert (work(**{"from": "40s"}, sites="edge-1-1"), work(**{"from": "40s"}, sites="edge-1-2")) == (0, 1)
    assert work(**{"from": "15s"}, until="25s") == 1


def test_a_vpa_shrinks_requests_after_a_day_and_evicts_what_outgrows_its_node(plan):
    idle = plan(duration="2d", deployments=48, **{f"{USE}cpu": 0.1})
    assert Baseline(idle, Scheduler.CENTRAL).run().figures.placed == 24
    assert VpaBaseline(idle, Scheduler.VPA).run().figures.placed == 48
    busy = VpaBaseline(plan(duration="2d", deployments=24, **{f"{USE}cpu": 1.5}), Scheduler.VPA).run()
    assert (busy.figures.outages > 0, busy.timeline[-1].overload, busy.timeline[-1].running) == (True, 0, 12)


def test_the_shipped_scenario_gives_each_of_forty_shops_one_stack_of_twelve():
    found = draw_plan(read_scenario(shipped()["learning"]))
    assert len({deployment.entry.site for deployment in found.deployments}) == len(found.deployments) == 40
    assert {len(deployment.stack.groups) for deployment in found.deployments} == {12}


def test_mistakes_get_plain_words_and_a_late_workload_only_a_note(plan):
    assert plan(learning="Zone").scenario.learning is Arm.ZONE
    assert (
        "learning is federated, and the starting model is untrained" in plan(starting_model="untrained").notes
    )
    assert plan(workloads__web__from="2h", workloads__web__until="3h").deployments == ()
    for change, cause in (
        ({"learning": "federatd"}, "did you mean 'federated'"),
        ({"compare": "vpaa"}, "did you mean 'vpa'"),
        ({"measure__sites": "cloud"}, "no nodes to measure at cloud"),
    ):
        with pytest.raises(InputError, match=cause):
            plan(**change)
