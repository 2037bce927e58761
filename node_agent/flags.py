"""The flags that say how an agent watches itself and learns."""

from enum import StrEnum, auto
from pathlib import Path
from typing import Annotated, Any

import typer


class DetectorName(StrEnum):
    DEFAULT = auto()
    PAPER = auto()
    OFF = auto()


def _option(panel: str, text: str, metavar: str | None = None, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, metavar=metavar, rich_help_panel=panel, **more)


OwnTaints = Annotated[list[str] | None, _option("Taints", "A taint of your own. Repeatable.", "NAME[:avoid]")]
TaintAt = Annotated[
    str, _option("Taints", "The load that taints, in percent: 60, or cpu=70,disk=100.", "PERCENT")
]
FullAt = Annotated[str, _option("Taints", "The load at which it takes no work. By default, 90.", "PERCENT")]
Strict = Annotated[bool, _option("Taints", "Take no work while tainted.", None, "--strict-taints")]

SampleEvery = Annotated[str, _option("Monitoring", "Between samples.", "TIME")]
Step = Annotated[str, _option("Monitoring", "What one stored and judged row covers.", "TIME")]
LearnFor = Annotated[
    str, _option("Monitoring", "The history that the default detector needs. By default, 6h.", "TIME")
]
Detector = Annotated[DetectorName, _option("Monitoring", "What finds anomalies.")]
SamplesSize = Annotated[str, _option("Monitoring", "The cap on stored samples and models.", "SIZE")]
Metrics = Annotated[str, _option("Monitoring", "Serve Prometheus metrics here.", "HOST:PORT")]

OnAnomaly = Annotated[
    list[str] | None,
    _option("Responses", "Such as memory=restart,webhook or any=taint. Repeatable.", "KIND=DO"),
]
Webhook = Annotated[str, _option("Responses", "Where `webhook` posts.", "URL")]
CoolDown = Annotated[str, _option("Responses", "Before a handler acts again, or more work is shed.", "TIME")]
ShedAfter = Annotated[
    str, _option("Responses", "How long it stays nearly full before it sheds work.", "TIME")
]
MovesPerDay = Annotated[
    int,
    _option(
        "Responses",
        "How often it may move work away, unless the kernel kills for memory.",
        "N",
        min=0,
        max=1000,
    ),
]

Risk = Annotated[
    float,
    _option(
        "Learning",
        "The most that a node may be overloaded, in percent of the time. 0 takes charts at their word.",
        "PERCENT",
    ),
]
TrainBelow = Annotated[
    int,
    _option(
        "Learning", "The CPU load under which it trains. With 0 it never does.", "PERCENT", min=0, max=100
    ),
]
RoundEvery = Annotated[
    str, _option("Learning", "Between its zone's rounds, while no controller answers.", "TIME")
]
PluginFile = Annotated[
    Path | None, _option("Learning", "A Python file with your own score, estimate or aggregate.", "FILE")
]
