"""`fogorch topology`."""

from pathlib import Path
from typing import Annotated

import typer

from fogorch.cli.connection import connect
from fogorch.cli.options import Json, Via
from fogorch.cli.output import print_json, remark
from fogorch.cli.topology.views import chart_of, print_charts, print_round_trips
from fogorch.client import InputError

app = typer.Typer()


@app.command(epilog="Example: fogorch topology --draw network.svg")
def topology(
    *,
    draw: Annotated[Path | None, typer.Option(metavar="FILE.svg", help="Also draw it.")] = None,
    json: Json = False,
    via: Via = None,
) -> None:
    """Show the network: switches, links, hosts, and where the nodes are."""
    if draw and draw.suffix.lower() != ".svg":
        raise InputError(f"--draw writes SVG: end the name with .svg, not {draw.name!r}")
    client = connect(via)
    report, nodes = client.topology(), client.nodes()
    addresses = {node.name: node.address for node in nodes}
    charts = [chart_of(graph, addresses) for graph in report.graphs]
    if json:
        print_json({"graphs": charts, "node": report.node, "round_trips_ms": report.round_trips_ms})
    else:
        print_charts(charts)
        if all(chart.is_stale for chart in charts):
            print_round_trips(report)
    if draw:
        from fogorch.cli.topology.drawing import drawing

        try:
            draw.write_text(drawing(charts, report), encoding="utf-8")
        except OSError as error:
            raise InputError(f"cannot write {draw}: {error.strerror}") from None
        remark(f"Drawn in {draw}.")
