"""`fogorch doctor`. It finds the data folder in the same way as the agent does."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from fogorch.daemon.settings import USUAL_FILE, read_table, usual_folder
from node_agent.doctor.agent_process import AgentProcess
from node_agent.doctor.checks import check_machine
from node_agent.doctor.findings import Level
from node_agent.doctor.membership import check_membership, runtime_of
from node_agent.folder import DataFolder
from node_agent.monitor.accelerators import discover

app = typer.Typer(add_completion=False)


@app.command(epilog="Example: fogorch doctor --data-dir /var/lib/fogorch")
def doctor(
    *,
    data_dir: Annotated[
        Path | None,
        typer.Option(metavar="DIR", envvar="FOGORCH_AGENT_DATA_DIR", help="By default, the settings'."),
    ] = None,
    settings: Annotated[
        Path | None,
        typer.Option(metavar="FILE", envvar="FOGORCH_SETTINGS", help=f"By default, {USUAL_FILE}."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Check this machine as a node: Docker, measuring, clock, disk, certificates and reachability."""
    file = settings or USUAL_FILE
    table = read_table(file, "agent") if settings or os.path.exists(file) else {}  # noqa: PTH110
    folder = DataFolder(data_dir or file.parent / str(table.get("data_dir", usual_folder("agent"))))
    runtime = (
        os.environ.get("FOGORCH_AGENT_RUNTIME") or table.get("runtime") or runtime_of(folder) or "docker"
    )
    agent = AgentProcess.using(folder.path)
    accelerators = discover() if runtime == "docker" else ()
    findings = [*check_machine(agent, runtime, folder.path, accelerators), *check_membership(folder)]
    if as_json:
        print(json.dumps(list(map(asdict, findings)), indent=2))
    for finding in () if as_json else findings:
        # What a peer says is in the text.
        text = finding.text if finding.text.isprintable() else ascii(finding.text)
        print(f"{finding.level:8} {finding.subject:13} {text}")
        if finding.remedy:
            print(f"{'':23}-> {finding.remedy}")
    raise typer.Exit(any(finding.level is Level.FAULT for finding in findings))
