from collections import Counter

import networkx
import numpy as np
import pytest
from scipy.spatial.distance import pdist

from fogorch.errors import InputError
from sim.run.memory import check_memory
from sim.scenario.plan import draw_plan
from sim.scenario.reader import find_scenario, read_scenario, shipped


@pytest.mark.parametrize("name", shipped())
def test_shipped_scenarios_read_without_warnings(name):
    plan = draw_plan(read_scenario(find_scenario(name)))
    assert plan.deployments
    assert not [note for note in plan.notes if ".yaml" in note or "ends before" in note]


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ("fault: []", "did you mean 'faults'?"),
        ("version: 2", "this release reads 1"),
        ("zone_size: 500", "from 0 to 200"),
        ("links: {delay: 5}", "not a length of time"),
        ("links: {bandwidth: 100M}", "such as 100Mbit or 2MB/s"),
        ("links: {bandwidth: 0Mbit}", "must be above 0"),
        ("links: {loss: 0.1}", "a percentage such as 5%"),
        ("links: {between: [cloud, edge-1-1]}", "no link joins cloud and edge-1-1"),
        ("agent: {timing: slow}", "one of lan, wan"),
        ("agent: {risk: 80%}", "to 50 percent"),
        ("timers: {probe_interval: 0s}", "1ms or more"),
        ("compare: [kubernetes]", "must be one of"),
        ("faults: [{at: 1s}]", "exactly one of crash, isolate, cut, loss"),
        ("faults: [{crash: 1}]", "'at' must be a single value"),
        ("faults: [{at: 1s, crash: bx-1}]", "did you mean 'box-1'?"),
        ("faults: [{at: 1s, crash: 7}]", "from 0 to 6"),
        ("faults: [{at: 1s, crash: controller}]\nlearning: zone", "no node, zone or site is called"),
        ("measure: {from: 30s, until: 10s}", "after 'from'"),
        ("  db: {count: 1, per_site: 1, compose: {services: {a: {image: b}}}}", "either a count"),
        ("  db: {count: 1, compose: missing.yaml}", "there is no file"),
        ("  db: {count: 1, every: 1s, compose: {services: {a: {image: b}}}}", "either a count"),
        ("  db: {count: 0, compose: {services: {a: {imag: b}}}}", "did you mean 'image'?"),
        ("  db: {count: 1, sites: cloud, compose: {services: {a: {image: b}}}}", "no nodes at these sites"),
        ("  db: {count: 1, use: {traces: none}, compose: {services: {a: {image: b}}}}", "is not a folder"),
    ],
)
def test_a_mistake_names_its_line(write, more, cause):
    path = write()
    path.write_text(path.read_text() + more)
    with pytest.raises(InputError) as caught:
        draw_plan(read_scenario(path))
    assert str(caught.value).startswith(f"{path}:12: ")
    assert cause in str(caught.value)


def test_a_mistake_in_a_flag_is_not_blamed_on_the_file(plan):
    with pytest.raises(InputError, match=r"^the command line: there is no topology .* 'topozoo/Geant2012'"):
        plan(topology="topozoo/Geant2021")
    with pytest.raises(InputError, match=r"^the command line: 'cpu' is not a key .* 'cpus'"):
        plan(nodes__box__cpu=2)
    with pytest.raises(InputError, match=r"^the command line: 'duration' must be a single value"):
        plan(duration__most="1m")


def test_a_file_as_windows_saves_it_with_other_letter_case_reads_the_same(write):
    path = write("links: {bandwidth: 8Mbit, loss: 1 %}")
    clean = read_scenario(path)
    text = path.read_text().replace("duration: 1m", "Duration: 60 S").replace("tree", "Tree")
    path.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    saved = read_scenario(path)
    assert (saved.duration_s, saved.classes, saved.network.losses) == (
        60,
        clean.classes,
        clean.network.losses,
    )
    assert {(link.bytes_per_s, loss) for link, loss in saved.network.losses.items()} == {(10**6, 0.01)}


def test_totals_scale_classes_and_workloads_in_proportion():
    scenario = read_scenario(find_scenario("backbone"), {"nodes": "1001", "deployments": "7"})
    assert [kind.count for kind in scenario.classes] == [751, 250]
    assert [workload.count for workload in scenario.workloads] == [5, 2]


def test_zones_are_sites_unless_a_size_is_given(plan):
    assert Counter(box.zone for box in plan(nodes=130).layout.boxes) == {
        "edge-1-1": 32,
        "edge-1-1-z2": 33,
        "edge-1-2": 32,
        "edge-1-2-z2": 33,
    }
    boxes = plan(topology="Geant2012", nodes=74, zone_size=20).layout.boxes
    assert sorted(Counter(box.zone for box in boxes).values()) == [18, 18, 19, 19]
    assert len({box.site for box in boxes}) == 37
    assert len({box.host for box in boxes}) == 74


def test_a_graph_in_two_parts_with_no_coordinates_or_delays_runs_with_stated_defaults(run, plan, tmp_path):
    networkx.write_graphml(networkx.Graph([("Zürich", "=B"), ("c", "d")]), tmp_path / "net.graphml")
    drawn = plan(topology=tmp_path / "net.graphml")
    assert drawn.scenario.network.sites == ["zurich", "b", "c", "d"]
    assert {link.delay_ms for link in drawn.layout.topology.links} == {1}
    for words in ("1 ms", "no coordinates", "2 parts"):
        assert any(words in note for note in drawn.notes)
    outcomes = run(topology=tmp_path / "net.graphml")
    assert outcomes["fogorch"].figures.placed == 8 > outcomes["central"].figures.placed


def test_a_run_of_weeks_lengthens_the_timers_and_says_so(plan):
    short, long = plan(), plan(duration="3w")
    assert long.scenario.settings.timing.suspicion_s == 519 * short.scenario.settings.timing.suspicion_s
    assert any("519 times as long" in note for note in long.notes)
    assert not any("as long" in note for note in short.notes)


def test_a_run_too_large_for_memory_is_refused_with_an_estimate():
    scenario = read_scenario(find_scenario("backbone"), {"nodes": "5000000"})
    with pytest.raises(
        InputError, match=r"5,000,000 nodes .* would take about [\d.]+ TiB .* limit is 16 GiB"
    ):
        check_memory(scenario, 16 * 2**30)


def test_made_up_use_has_the_stated_mean_and_keeps_to_limits(plan):
    use = {"workloads__web__use__cpu": 0.4, "workloads__web__use__daily": "50%", "duration": "2d"}
    series = plan(**use).deployments[0].use["app"]
    assert series[:, 0].mean() == pytest.approx(0.4, rel=0.02)
    assert series[:, 0].max() > 2.5 * series[:, 0].min()
    limit = {"workloads__web__compose__services__app__deploy__resources__limits__cpus": 1}
    assert plan(**use | limit | {"workloads__web__use__cpu": 1}).deployments[0].use["app"][:, 0].max() == 1


def test_traces_are_replayed_with_their_requests_and_over_their_gaps(plan, tmp_path):
    rows = [f"{300 * n},{n % 3 + 1},1000000,4,2000000" for n in range(300) if n != 50]
    (tmp_path / "traces").mkdir()
    header = "time,cpu_cores,memory_bytes,requested_cpu_cores,requested_memory_bytes"
    (tmp_path / "traces" / "vm.csv").write_text("\n".join([header, *rows]))
    app = "workloads__web__compose__services__app__deploy__resources__reservations__cpus"
    drawn = plan(duration="2d", workloads__web__use__traces=tmp_path / "traces", **{app: 0})
    (service,), use = drawn.deployments[0].stack.groups[0].services, drawn.deployments[0].use["app"]
    assert service.radar["cpu"] == pytest.approx(4.5)
    assert set(np.unique(use[1:, 0])) == {1, 2, 3}


def test_changing_one_workload_leaves_the_others_and_the_faults_as_they_were(write):
    def drawn(count):
        more = f"  db: {{count: {count}, compose: {{services: {{a: {{image: b}}}}}}}}\n"
        more += "faults: [{at: 1s, crash: 50%}]"
        path = write()
        path.write_text(path.read_text() + more)
        plan = draw_plan(read_scenario(path))
        return [(d.start_s, d.entry.name) for d in plan.deployments if d.workload == "web"], plan.incidents[
            0
        ].nodes

    assert drawn(1) == drawn(5)
    assert len(drawn(1)[1]) == 3


@pytest.mark.parametrize(("share", "count"), [("7%", 7), ("0.1%", 1), ("100%", 100)])
def test_a_share_of_nodes_is_rounded_up_only_if_it_is_not_whole(plan, share, count):
    assert len(plan(f"faults: [{{at: 1s, crash: {share}}}]", nodes=100).incidents[0].nodes) == count


def test_a_site_that_runs_out_of_addresses_names_the_line_of_the_class(plan):
    with pytest.raises(InputError, match=r"small.yaml:4: the site cloud has addresses for 2,046 nodes"):
        plan(topology="tree/1x4500", nodes__box__count=3000, nodes__box__sites="cloud")


def test_a_change_inside_a_compose_file_keeps_the_rest_of_it(write, tmp_path):
    (tmp_path / "db.yaml").write_text("services: {db: {image: db}, cache: {image: cache}}")
    path = write()
    path.write_text(path.read_text() + "  db: {count: 1, compose: db.yaml}")
    drawn = draw_plan(read_scenario(path, {"workloads.db.compose.services.db.deploy.replicas": "3"}))
    (stack,) = (each.stack for each in drawn.deployments if each.workload == "db")
    assert {group.services[0].name: group.replicas for group in stack.groups} == {"db": 3, "cache": 1}


def test_a_change_keeps_the_rest_of_a_section_that_is_spelled_another_way(plan):
    assert "agents use wan timing" in plan("Agent: {timing: wan}", agent__risk="5%").notes


def test_a_change_can_be_a_list(plan):
    drawn = plan("faults: [{at: 1s, crash: 1}]", faults="[]", nodes__box__sites="[cloud, fog-*]")
    assert ({box.site for box in drawn.layout.boxes}, drawn.incidents) == ({"cloud", "fog-1"}, ())


def test_the_parts_of_a_graph_with_no_coordinates_are_drawn_large_enough_to_read(plan, tmp_path):
    parts = [networkx.cycle_graph(6), networkx.star_graph(4), networkx.empty_graph(2)]
    networkx.write_graphml(networkx.disjoint_union_all(parts), tmp_path / "net.graphml")
    vertices = plan(topology=tmp_path / "net.graphml").layout.topology.vertices
    gaps = pdist([(vertex.position.x, vertex.position.y) for vertex in vertices])
    assert gaps.min() > gaps.max() / 15
