"""Chooses what the report shows."""

from collections.abc import Callable, Iterator

import jinja2

from fogorch.spec.durations import format_duration
from fogorch.spec.resources import format_size
from sim.report import charts
from sim.report import map as maps
from sim.report.charts import Chart
from sim.run.outcome import Outcome, Result
from sim.run.results import COLUMNS, percent, plain, summary_of, table_of
from sim.scenario.plan import Plan

_HEADLINES = (
    "placed_work",
    "delay_median_s",
    "round_trip_ms",
    "recovery_median_s",
    "cpu_used",
    "overload",
    "messages_per_placement",
)
_MOST_HEADLINES = 5
_MOST_CALLS = 9


def render_report(plan: Plan, result: Result) -> str:
    summary, pages = summary_of(plan, result), jinja2.PackageLoader("sim.report", "")
    environment = jinja2.Environment(
        loader=pages, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {"duration": format_duration, "size": format_size, "plain": plain}
    own, columns = next(iter(summary["schedulers"].values())), {column.key: column for column in COLUMNS}
    headlines = [
        (columns[key].show(own[key]), columns[key].title) for key in _HEADLINES if own[key] is not None
    ]
    return environment.get_template("page.html").render(
        scenario=plan.scenario,
        incidents=plan.incidents,
        summary=summary,
        headlines=headlines[:_MOST_HEADLINES],
        table=table_of(summary["schedulers"]),
        map=maps.draw_map(plan, result.outcomes[0].sites),
        maps=maps,
        frame=charts,
        charts=list(_charts(plan, result)),
        calls=list(result.calls.items())[:_MOST_CALLS],
    )


def _charts(plan: Plan, result: Result) -> Iterator[Chart]:
    outcomes, own = {outcome.figures.scheduler: outcome for outcome in result.outcomes}, result.outcomes[0]

    def series(outcome: Outcome, key: str) -> charts.Points:
        return [(point.time_s, y) for point in outcome.timeline if (y := getattr(point, key)) is not None]

    def over_time(title: str, caption: str, show: Callable[[float], str], **lines: charts.Points) -> Chart:
        return charts.over_time(title, caption, lines, show, plan.scenario.duration_s, plan.incidents)

    def compared(title: str, caption: str, key: str, show: Callable[[float], str]) -> Chart:
        return over_time(title, caption, show, **{name: series(each, key) for name, each in outcomes.items()})

    delays = {
        name: (
            [deployment.delay_s for deployment in each.deployment_results if deployment.delay_s is not None],
            len(each.deployment_results),
        )
        for name, each in outcomes.items()
    }
    yield compared("Running", "Containers that are wanted, and run.", "running", plain)
    yield charts.spread_of("Placement delay", "Share of deployments that ran within this time.", delays)
    yield compared("CPU utilisation", "Share of the fleet's cores in use.", "cpu_used", percent)
    yield compared("Memory utilisation", "Share of the fleet's memory in use.", "memory_used", percent)
    yield compared(
        "Overload", "Share of working nodes asked for more CPU or memory than they have.", "overload", percent
    )
    recoveries = {name: (each.recoveries_s, each.figures.outages) for name, each in outcomes.items()}
    yield charts.spread_of(
        "Recovery", "Share of stopped containers that ran again within this time.", recoveries
    )
    yield compared("Traffic", "Messages per node and second.", "messages_per_node_s", plain)
    shares = {
        f"{axis} {what}": series(own, f"{axis}_{what}")
        for axis in ("cpu", "memory")
        for what in ("reserved", "used")
    }
    yield over_time(
        "Reserved and used", "What fogorch set aside, as it learned what services use.", percent, **shares
    )
    losses = {f"{model} model": series(own, f"loss_{model}") for model in ("starting", "zone", "global")}
    yield over_time(
        "Learning", "Quantile loss on nodes' held-back samples. Lower is better.", plain, **losses
    )
