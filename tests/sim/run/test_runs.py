"""Whole runs of small scenarios, whose figures can be worked out by hand."""

from dataclasses import replace

import pytest

from fogorch.errors import InputError
from sim.run.baselines import Baseline
from sim.run.runner import run_plan
from sim.scenario.model import Scheduler

APP = "workloads__web__compose__services__app__"
CORES = f"{APP}deploy__resources__reservations__cpus"


def test_every_scheduler_places_what_fits_and_is_measured_alike(run):
    outcomes = run(workloads__web__use__cpu=0.6, workloads__web__use__noise=0)
    assert list(outcomes) == ["fogorch", "random", "round-robin", "central", "vpa", "all-knowing"]
    for outcome in outcomes.values():
        figures, last = outcome.figures, outcome.timeline[-1]
        assert (figures.placed, figures.outages, figures.overload) == (8, 0, 0)
        assert 0.97 < figures.placed_work < 1
        assert 0.02 < figures.delay_median_s < 1
        assert (last.running, last.waiting, last.cpu_used) == (8, 0, pytest.approx(8 * 0.6 / 24))
        assert last.cpu_reserved >= 0.999 * 8 / 24
    assert outcomes["central"].figures.nodes_scored_per_placement == 6
    hosts = {
        name: [deployment.nodes[0] for deployment in outcome.deployment_results]
        for name, outcome in outcomes.items()
    }
    assert hosts["round-robin"] == [f"box-{n % 6 + 1}" for n in range(8)]
    assert (len(set(hosts["central"])), len(set(hosts["all-knowing"]))) == (6, 2)


def test_no_scheduler_gives_out_more_than_there_is(run):
    for outcome in run(deployments=20, **{CORES: 1.5}).values():
        assert (outcome.figures.placed, outcome.timeline[-1].waiting) == (12, 8)
        assert outcome.figures.placed_work == pytest.approx(0.6, abs=0.05)


def test_work_that_uses_more_than_it_asked_for_overloads_all_but_the_all_knowing(run):
    outcomes = run(deployments=12, workloads__web__use__cpu=3, workloads__web__use__noise=0)
    assert outcomes["central"].timeline[-1].overload == 1
    assert (outcomes["all-knowing"].figures.overload, outcomes["all-knowing"].figures.placed) == (0, 6)


def test_work_that_ends_is_removed_and_makes_room(run):
    for outcome in run(deployments=20, workloads__web__lifetime="5s", **{CORES: 3}).values():
        assert outcome.figures.placed > 6
        assert (outcome.timeline[-1].cpu_used, outcome.figures.outages) == (0, 0)


def test_recovery_from_a_crash_takes_each_schedulers_own_time(run):
    outcomes = run("faults: [{at: 20s, crash: box-1}]", duration="7m", deployments=12, agent__detector="off")
    recovery_s = {name: outcome.figures.recovery_longest_s for name, outcome in outcomes.items()}
    assert recovery_s["all-knowing"] < 1 < recovery_s["fogorch"] < 7
    assert 350 < recovery_s["central"] < 351
    assert outcomes["fogorch"].figures.placed_work > outcomes["central"].figures.placed_work


@pytest.mark.parametrize("fault", ["isolate: edge-*", "cut: [fog-1, cloud]"])
def test_an_edge_that_is_cut_off_places_work_only_without_a_control_plane(run, fault):
    outcomes = run(f"faults: [{{at: 0s, for: 40s, {fault}}}]")
    assert outcomes["fogorch"].figures.delay_p99_s < 1
    assert 30 < outcomes["central"].figures.delay_median_s < 41


@pytest.mark.parametrize("sdn", [True, False])
def test_work_lands_at_its_device(run, sdn):
    outcomes = run(sdn=sdn, **{f"{APP}x-fogorch__near": "${DEVICE}"})
    assert outcomes["fogorch"].figures.round_trip_ms == outcomes["all-knowing"].figures.round_trip_ms == 0
    assert outcomes["central"].figures.round_trip_ms > 0


@pytest.mark.parametrize("links", ["delay: 100ms", "bandwidth: 20kbit", "loss: 20%"])
def test_poor_links_slow_down_work_that_has_to_cross_them(run, links):
    spilling = {"compare": "none", "deployments": 6, "workloads__web__sites": "edge-1-1", CORES: 3}
    good, poor = (run(more, **spilling)["fogorch"].figures for more in ("", f"links: {{{links}}}"))
    assert good.placed == poor.placed == 6
    assert poor.delay_median_s > 1.4 * good.delay_median_s


def test_lost_messages_cost_more_of_them(run):
    calm, rough = (run(more, compare="none")["fogorch"] for more in ("", "faults: [{at: 11s, loss: 15%}]"))
    assert rough.figures.idle_messages_per_node_s > 1.3 * calm.figures.idle_messages_per_node_s
    assert rough.timeline[-1].running == 8


LEARNING = {"duration": "4h", "compare": "none", "nodes": 2, "deployments": 4, "agent__timing": "wan"}
LEARNING |= {"timers__stretch": 12, "agent__detector": "off", "controller__round_every": "1h"}


def test_the_real_controller_gives_a_learning_curve_and_a_plugged_in_aggregator_changes_it(run, tmp_path):
    last = run(**LEARNING)["fogorch"].timeline[-1]
    assert last.loss_zone < 0.9 * last.loss_starting
    assert last.loss_global < 0.9 * last.loss_starting
    (tmp_path / "idle.py").write_text("def aggregate(base, contributions):\n    return base\n")
    last = run(plugin=tmp_path / "idle.py", **LEARNING)["fogorch"].timeline[-1]
    assert last.loss_global == last.loss_starting


def test_a_plugged_in_scorer_and_estimator_decide_where_work_goes_and_how_much_fits(run, tmp_path):
    plugin = tmp_path / "mine.py"
    plugin.write_text(
        "def score(site, group):\n    return site.reserved.cpu_millis / site.capacity.cpu_millis\n"
    )
    one_zone = {"compare": "none", "topology": "tree/1x1"}
    assert len({deployment.nodes for deployment in run(**one_zone)["fogorch"].deployment_results}) > 3
    assert (
        len({deployment.nodes for deployment in run(plugin=plugin, **one_zone)["fogorch"].deployment_results})
        == 2
    )
    plugin.write_text("def estimate(service, history, usual):\n    return {'cpu': 3}\n")
    assert run(plugin=plugin, **one_zone)["fogorch"].figures.placed == 6


def test_a_plug_in_that_fails_ends_the_run_with_its_line(plan, tmp_path):
    (tmp_path / "mine.py").write_text("def score(site, group):\n    return 1 / 0\n")
    with pytest.raises(InputError, match=r"mine.py:2: score failed: ZeroDivisionError"):
        run_plan(plan(), tmp_path / "mine.py")


def test_every_scheduler_keeps_to_constraints(run):
    outcomes = run("""\
        # Continues the workloads.
          db:
            count: 3
            compose:
              services:
                db: {image: "db:1", deploy: {placement: {constraints: [node.zone == edge-1-2]}}}
        """)
    for outcome in outcomes.values():
        hosts = [
            node
            for deployment in outcome.deployment_results
            if deployment.workload == "db"
            for node in deployment.nodes
        ]
        assert len(hosts) == 3
        assert set(hosts) <= {"box-4", "box-5", "box-6"}


def test_every_scheduler_fills_a_node_to_the_last_tenth_of_a_core(run):
    memory = f"{APP}deploy__resources__reservations__memory"
    outcomes = run(nodes=1, nodes__box__cpus=2, deployments=22, duration="20s", **{CORES: 0.1, memory: "10M"})
    assert {outcome.figures.placed for outcome in outcomes.values()} == {20}


def test_a_control_plane_replaces_work_whose_user_has_been_cut_off_since(plan):
    drawn = plan(
        "faults: [{at: 20s, cut: [fog-1, edge-1-1]}, {at: 21s, crash: edge-1-1}]",
        duration="7m",
        workloads__web__sites="edge-1-1",
    )
    figures = Baseline(drawn, Scheduler.ROUND_ROBIN).run().figures
    assert (figures.outages, figures.unrecovered) == (5, 0)


def test_the_all_knowing_looks_past_waiting_work_that_will_grow_too_large(plan):
    drawn = plan(nodes=1, nodes__box__cpus=1, deployments=3, duration="9m", workloads__web__use__noise=0)
    leaving, growing, steady = drawn.deployments
    for deployment in drawn.deployments:
        deployment.use["app"][:, 1:] = 0
    growing.use["app"][1, 0] = 2
    drawn = replace(drawn, deployments=(replace(leaving, end_s=20), growing, steady))
    deployment_results = Baseline(drawn, Scheduler.ALL_KNOWING).run().deployment_results
    assert [bool(deployment.nodes) for deployment in deployment_results] == [True, False, True]


@pytest.mark.parametrize("more", ["", "links: {loss: 1%}", "faults: [{at: 1s, loss: 1%}]"])
def test_a_run_says_if_the_baselines_were_spared_lost_messages(plan, more):
    notes = run_plan(plan(more, duration="5s", nodes=2)).notes
    assert any("only fogorch loses messages" in note for note in notes) == bool(more)


def test_what_a_plug_in_prints_stays_out_of_the_results(plan, tmp_path, capsys):
    (tmp_path / "mine.py").write_text("def score(site, group):\n    print('scored')\n    return 1\n")
    run_plan(plan(duration="12s", compare="none"), tmp_path / "mine.py")
    printed = capsys.readouterr()
    assert (printed.out, printed.err.split()[0]) == ("", "scored")
