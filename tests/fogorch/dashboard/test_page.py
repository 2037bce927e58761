"""The page in Chromium, on one simulated fleet that the stories share."""

import contextlib
import re
from dataclasses import replace
from random import Random

import pytest
from playwright.sync_api import expect

from fogorch.client import DeniedError, Event, EventReport, UnreachableError
from fogorch.client.stack_change import DataLossError
from node_agent.settings import Monitoring
from sim.stacks import MIB, compose_of, group_of_one
from sim.world import World
from tests.fogorch.dashboard.browser import CHROMIUM, chromium, meanwhile, serving
from tests.support.learners import PACE

pytestmark = [pytest.mark.live, pytest.mark.skipif(not CHROMIUM, reason="chromium is not on the PATH")]

MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
PATIENCE_MS = 60_000


class Doubled:
    """The fleet's client, with some methods replaced for the length of a story."""

    def __init__(self, client, instead):
        self._client, self._instead = client, instead

    def __getattr__(self, name):
        return self._instead.get(name) or getattr(self._client, name)


@pytest.fixture(scope="module")
def fleet():
    """Zone a runs `shop`, whose replica 0 has leaked. a2 is tainted. Zone c is cloud. A round is over."""
    with contextlib.closing(World(0)) as fleet:
        noise, leak = Random(0), {}
        fleet.settings = replace(
            fleet.settings, monitoring=Monitoring(sample_s=0.25, step_s=0.25, learn_rows=60)
        )
        for name, labels in {"a1": {"note": MARKUP}, "a2": {}, "a3": {}, "c1": {"tier": "cloud"}}.items():
            fleet.add(name, labels=labels, zone=name[0]).meter.behaviour = lambda subject: {
                "cpu": noise.gauss(0.4, 0.01),
                "memory": (noise.gauss(40, 1) + leak.get(subject.replica, 0)) * MIB,
            }
        fleet.start()
        fleet.run_for(15)
        client, group = fleet.client(), group_of_one("app", replicas=2)
        client.taint("a2", "repairs")
        group = replace(group, services=(replace(group.services[0], radar={"cpu": 4.0}),))
        client.wait(client.deploy(compose_of("shop", group)))
        fleet.run_for(45)
        fleet.add_controller("cloud", PACE)
        fleet.run_for(25)
        leak[0] = 200
        fleet.run_for(6)
        yield fleet


@pytest.fixture(scope="module")
def shared(fleet):
    instead = {}
    expect.set_options(timeout=PATIENCE_MS)
    with serving(lambda: Doubled(fleet.client(), instead)) as dashboard, chromium() as browser:
        page = browser.new_page(viewport={"width": 1300, "height": 900}, locale="en-GB")
        page.set_default_timeout(PATIENCE_MS)
        page.clock.install()
        page.goto(dashboard.url)
        yield Visit(page, dashboard, instead)


class Visit:
    def __init__(self, page, dashboard, instead):
        self.page, self.dashboard, self.instead = page, dashboard, instead
        self.requests, self.faults = [], []
        page.on("request", lambda request: self.requests.append(request.url))
        page.on("pageerror", lambda error: self.faults.append(error))
        page.on("console", self._note)

    def open(self, place):
        """Afresh: the query differs each time, so the page is loaded anew."""
        self.page.goto(f"{self.dashboard.origin}/?{len(self.requests)}#{place}")

    def panel(self, title):
        return self.page.get_by_role("region", name=title, exact=True)

    def until(self, locator, text):
        """Moves the page's clock on, so that no story waits for the next poll."""
        for _ in range(100):
            self.page.clock.fast_forward(3000)
            with contextlib.suppress(AssertionError):
                return expect(locator).to_contain_text(text, timeout=300)
        return expect(locator).to_contain_text(text)

    def _note(self, message):
        if message.type == "error" and "Failed to load resource" not in message.text:
            self.faults.append(message.text)


@pytest.fixture
def visit(shared):
    """No story may cause an error in a script, a breach of the policy or a request to the outside."""
    yield shared
    shared.instead.clear()
    faults, shared.faults = shared.faults, []
    assert faults == []
    assert all(url.startswith(shared.dashboard.origin) for url in shared.requests)


def failing(error):
    def fail(*_, **__):
        raise error

    return fail


def test_the_token_leaves_the_address_and_a_wrong_one_shows_nothing(visit):
    visit.page.goto(f"{visit.dashboard.origin}/#token=wrong")
    expect(visit.page.locator("main")).to_have_text(re.compile("^Locked.*open the address"))
    visit.page.goto(visit.dashboard.url)
    expect(visit.panel("Map")).to_contain_text("a1")
    assert visit.page.url == f"{visit.dashboard.origin}/"


def test_the_map_shows_zones_load_and_taints_and_follows_a_change(visit, fleet):
    visit.open("fleet")
    expect(visit.page.locator(".tier h3, .zone b")).to_have_text(["cloud", "c", "edge", "a"])
    expect(visit.page.get_by_role("link", name="a2: 0%, 0 tasks, tainted by repairs")).to_be_visible()
    visit.page.get_by_role("link", name=re.compile(r"^a3: (9|10|11)%, 1 task$")).click()
    expect(visit.panel("Its tasks")).to_contain_text("shop/app/")
    meanwhile(visit.dashboard, lambda client: (client.cordon("a3"), fleet.run_for(2)))
    visit.until(visit.panel("a3"), "cordon: closed")
    meanwhile(visit.dashboard, lambda client: client.uncordon("a3"))


def test_a_stack_shows_its_chart_its_tasks_and_the_bids_behind_each(visit):
    visit.open("stacks?stack=shop")
    chart = visit.panel("Asked, estimated and used")
    expect(chart.get_by_role("row", name="CPU")).to_have_text(
        re.compile(r"CPU2 cores.*0\.4 cores0\.4\d? cores")
    )
    height = {
        name: float(chart.locator(f".{name} circle").first.get_attribute("cy"))
        for name in ("asked", "estimated", "used")
    }
    assert height["asked"] < height["estimated"] <= height["used"]
    visit.panel("Tasks").get_by_role("link", name="app/1").click()
    host = meanwhile(visit.dashboard, lambda client: client.tasks("shop"))[1].node
    expect(visit.panel("Bids for app/1").locator(".won")).to_contain_text(host)
    expect(visit.panel("Bids for app/1").locator("details")).to_contain_text(
        re.compile("1 node .*repairs.*a2")
    )


def test_an_anomaly_is_flagged_where_its_series_jumps(visit):
    visit.open("anomalies")
    visit.panel("Anomalies").get_by_role("link", name="shop/app/0").first.click()
    chart = visit.panel("Memory")
    expect(chart.locator(".flag").first).to_contain_text("Memory rose")
    flag, box = chart.locator(".flag").first.bounding_box(), chart.locator(".plot").bounding_box()
    for x, reading in ((flag["x"] - box["width"] / 8, r"mean [34]\d"), (flag["x"] + 8, r"mean 2[34]\d")):
        visit.page.mouse.move(x, box["y"] + box["height"] / 2)
        expect(chart.locator(".probe span:visible")).to_contain_text(re.compile(reading))


def test_rounds_show_their_outcome_and_leaders(visit):
    first = meanwhile(visit.dashboard, lambda client: client.estimator()).releases.rounds[0]
    visit.open("learning")
    visit.panel("Rounds").get_by_text(first.outcome).last.click()
    expect(visit.panel("Rounds").get_by_text(f"led by {first.zones[0].leader}").last).to_be_visible()
    expect(visit.panel("Loss by round").get_by_role("img")).to_have_attribute(
        "aria-label", re.compile(f"from {first.loss:.3g}")
    )
    expect(visit.panel("Nodes").locator("tbody tr")).to_have_count(4)


def test_a_chart_edited_by_mouse_and_keyboard_reaches_the_deployed_request(visit):
    page = visit.page
    visit.open("deploy")
    page.get_by_label("Compose text").fill("name: web\nservices: {www: {image: app, env_file: .env}}")
    expect(visit.panel("Compose file")).to_contain_text("line 2: 'env_file' would read from this machine")
    expect(page.get_by_role("button", name="Deploy")).to_be_disabled()
    page.get_by_label("Compose text").fill(
        "name: web\nservices: {www: {image: app, x-fogorch: {radar: {cpu: 3, disk: 2}}}}"
    )
    page.get_by_role("slider", name="Net in").drag_to(page.locator("text.axis", has_text="Net in"))
    expect(page.get_by_role("slider", name="Net in")).to_have_attribute("aria-valuenow", "5")
    for axis, key in (("CPU", "ArrowDown"), ("CPU", "PageDown"), ("Memory", "Home"), ("Memory", "ArrowLeft")):
        page.get_by_role("slider", name=axis).press(key)
    page.get_by_role("button", name="Preview").click()
    expect(visit.panel("Outcome")).to_contain_text("would start on")
    assert {task.stack for task in meanwhile(visit.dashboard, lambda client: client.tasks())} == {"shop"}
    page.get_by_role("button", name="Deploy").click()
    expect(visit.panel("Outcome")).to_contain_text("Version 1 of web is stored on 3 nodes")
    (advice,) = meanwhile(visit.dashboard, lambda client: client.advise("web")).services
    assert advice.radar == {"cpu": 1.5, "memory": 0, "disk": 2, "net_in": 5}
    meanwhile(visit.dashboard, lambda client: client.wait(client.remove("web")))


def services_of(visit, stack):
    """What the stack's last version added, and its number."""
    last = meanwhile(visit.dashboard, lambda client: client.history(stack))[-1]
    return [change.service for change in last.changes if change.new], last.number


def deploy_text(visit, text):
    visit.page.get_by_label("Compose text").fill(text)
    visit.page.get_by_role("button", name="Deploy").click()


def test_a_name_that_is_left_in_the_form_replaces_nothing(visit):
    page, outcome = visit.page, visit.panel("Outcome")
    visit.open("deploy")
    page.get_by_label("Stack", exact=True).fill("first")
    deploy_text(visit, "services: {db: {image: app}}")
    expect(outcome).to_contain_text("Version 1 of first")
    deploy_text(visit, "name: second\nservices: {blog: {image: app}}")
    expect(outcome).to_contain_text(re.compile("The stack first exists, in version 1.*dbremoved"))
    expect(visit.panel("Compose file")).to_contain_text("named 'second', but goes to the stack first")
    page.get_by_label("Stack", exact=True).clear()
    expect(page.get_by_role("button", name="Replace first")).to_have_count(0)
    page.get_by_role("button", name="Deploy").click()
    expect(outcome).to_contain_text("Version 1 of second")
    assert (services_of(visit, "first"), services_of(visit, "second")) == ((["db"], 1), (["blog"], 1))
    meanwhile(visit.dashboard, lambda client: [client.wait(client.remove(s)) for s in ("first", "second")])


def test_only_the_version_that_was_shown_is_replaced_even_if_it_runs_nothing(visit):
    page, outcome = visit.page, visit.panel("Outcome")
    visit.open("deploy")
    page.get_by_label("Compose text").fill("name: idle\nservices: {new: {image: app}}")
    page.get_by_role("button", name="Preview").click()
    expect(outcome).to_contain_text("would start on")
    for version in (1, 2):
        theirs = compose_of("idle", group_of_one(f"old{version}", replicas=0))
        meanwhile(visit.dashboard, lambda client, theirs=theirs: client.deploy(theirs))
        page.get_by_role("button", name="Deploy" if version == 1 else "Replace idle").click()
        expect(outcome).to_contain_text(f"The stack idle exists, in version {version}")
        assert services_of(visit, "idle") == ([f"old{version}"], version)
    page.get_by_role("button", name="Replace idle").click()
    expect(outcome).to_contain_text("Version 3 of idle")
    assert services_of(visit, "idle") == (["new"], 3)
    meanwhile(visit.dashboard, lambda client: client.wait(client.remove("idle")))


def test_a_refusal_to_start_empty_comes_into_view_with_the_command_that_does_it(visit):
    cause = "db would start without the volume data; keep its name, or add --allow-empty"
    visit.instead["deploy"] = failing(DataLossError(cause))
    size = visit.page.viewport_size
    visit.page.set_viewport_size({"width": 1366, "height": 500})
    visit.open("deploy")
    deploy_text(visit, "name: store\nservices: {db: {image: app}}")
    expect(visit.panel("Outcome").get_by_text(cause)).to_be_in_viewport(ratio=1)
    expect(visit.panel("Outcome").locator("code")).to_have_text(
        "fogorch deploy FILE --name store --allow-empty"
    )
    expect(visit.page.get_by_role("button", name="Deploy")).to_be_enabled()
    visit.page.set_viewport_size(size)


def test_markup_stays_text(visit):
    tasks = meanwhile(visit.dashboard, lambda client: client.tasks("shop"))
    visit.instead["tasks"] = lambda **_: [replace(task, service=MARKUP, detail=MARKUP) for task in tasks]
    visit.instead["events"] = lambda: EventReport((Event(1e99, MARKUP, 1, "odd", "", MARKUP),))
    shown = {
        "fleet?node=a1": "a1",
        "fleet": "Events",
        "stacks?stack=shop": "Tasks",
        f"fleet?node={MARKUP}": MARKUP,
    }
    for place, title in shown.items():
        visit.open(place)
        expect(visit.panel(title)).to_contain_text(MARKUP)
        expect(visit.page.locator("main img, main b:text-is('bold')")).to_have_count(0)


def test_a_panel_that_is_refused_says_so_and_the_others_keep_working(visit):
    visit.instead["advise"] = failing(DeniedError("a viewer may not ask for advice"))
    visit.open("stacks?stack=shop")
    expect(visit.panel("Asked, estimated and used")).to_contain_text("a viewer may not ask for advice")
    expect(visit.panel("Bids for app/0")).to_contain_text("won attempt")
    visit.until(visit.page.locator(".status"), "Live")
    expect(visit.page.get_by_role("alert")).to_be_empty()


def test_old_data_stays_and_is_marked_while_calls_fail_or_hang(visit):
    status, chart = visit.page.locator(".status"), visit.panel("Map")
    visit.open("fleet")
    expect(chart).to_contain_text("a1")
    visit.instead["nodes"] = failing(UnreachableError("cannot reach the cluster"))
    visit.until(visit.page.get_by_role("alert"), "cannot reach the cluster")
    expect(chart).to_contain_text(re.compile("stale for .*a1"))
    visit.instead.clear()
    visit.until(status, "Live")
    with visit.dashboard.clients.lend():
        visit.until(chart, "stale for")
        expect(status).to_contain_text("Stale for")
    visit.until(status, "Live")


def test_a_new_stack_is_deployed_while_a_zone_is_silent(visit, fleet):
    meanwhile(visit.dashboard, lambda _: fleet.cut_off("c1"))
    visit.open("deploy")
    deploy_text(visit, "name: lone\nservices: {www: {image: app}}")
    expect(visit.panel("Outcome")).to_contain_text("Version 1 of lone")
    meanwhile(
        visit.dashboard, lambda client: (fleet.heal(), fleet.run_for(30), client.wait(client.remove("lone")))
    )


def test_a_silent_zone_keeps_its_place_on_the_map(visit, fleet):
    visit.open("fleet")
    expect(visit.panel("Map")).to_contain_text("c1")
    meanwhile(visit.dashboard, lambda _: fleet.cut_off("c1"))
    visit.until(visit.page.locator(".zone").first, re.compile("silent for .*c1"))
    expect(visit.page.get_by_role("group", name="Nodes")).to_contain_text("3of 4 alive")
    meanwhile(visit.dashboard, lambda _: (fleet.heal(), fleet.run_for(10)))
    visit.until(visit.page.get_by_role("group", name="Nodes"), "4of 4 alive")


def test_a_large_fleet_is_drawn_whole_and_its_tasks_a_page_at_a_time(visit):
    node, task = meanwhile(visit.dashboard, lambda client: (client.nodes()[0], client.tasks("shop")[0]))
    nodes = [replace(node, name=f"n{n}", zone=f"z{n % 5}") for n in range(200)]
    tasks = [replace(task, replica=n, node=f"n{n % 200}") for n in range(4000)]
    visit.instead |= {"nodes": lambda **_: nodes, "tasks": lambda **_: tasks}
    visit.open("fleet")
    expect(visit.page.locator(".cell")).to_have_count(200)
    visit.page.get_by_label("Find a node").fill("n17 z2")
    expect(visit.page.locator(".cell:not(.faded)")).to_have_count(3)
    visit.page.get_by_role("link", name="Stacks").click()
    visit.panel("Tasks").get_by_role("button", name="Next").click()
    expect(visit.panel("Tasks")).to_contain_text(re.compile("13.24 of 4,000 rows"))
    visit.page.get_by_label("Find a task").fill("app/3999")
    expect(visit.panel("Tasks").locator("tbody tr")).to_have_text([re.compile("app/3999.*n199")])
