"""`fogorch replay cache`."""

from pathlib import Path
from typing import Annotated

import typer

from fogorch.cli.options import Json
from fogorch.cli.output import print_json, print_table
from fogorch.extras import needing

app = typer.Typer()


@app.command(epilog="Example: fogorch replay cache gate.mp4 yard.mp4 --model resnet-50.onnx")
def cache(
    videos: Annotated[list[Path], typer.Argument(metavar="VIDEO...", help="Video files.", readable=False)],
    *,
    model: Annotated[
        Path, typer.Option(metavar="FILE.onnx", help="A classifier, as the cloud.", readable=False)
    ],
    agreement: Annotated[float, typer.Option(metavar="SHARE", help="What the cache is to hold.")] = 0.95,
    cloud_delay: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, max=3600, help="Of each miss.")
    ] = 1.5,
    seed: Annotated[int, typer.Option(help="Chooses the hits that are checked.")] = 0,
    json: Json = False,
) -> None:
    """Play every frame through the semantic cache, which is empty at the start of each video."""
    with needing("serve", "replaying the cache"):
        from fogorch.serving.cache.model import Policy
        from fogorch.serving.loader import ModelLoader
        from sim.replay import caching

    policy, cloud = Policy(agreement, seed=seed), ModelLoader(str(model.absolute())).build()
    for path in videos:
        caching.check_readable(path)
    played = [
        (str(path), [*caching.replay(caching.inputs_of(path, cloud), cloud, policy)]) for path in videos
    ]
    each = [{"video": name, **caching.figures_of(frames, cloud_delay)} for name, frames in played]
    total = caching.figures_of([frame for _, frames in played for frame in frames], cloud_delay)
    if json:
        return print_json({**total, "videos": each})
    columns = {
        "frames": "{:,}",
        "hit_rate": "{:.1%}",
        "agreement": "{:.1%}",
        "checks": "{:,}",
        "encoding_ms": "{:.1f}",
        "mean_delay_s": "{:.3f}",
        "median_delay_s": "{:.3f}",
    }
    rows = [
        [
            str(row["video"]),
            *("-" if row[key] is None else form.format(row[key]) for key, form in columns.items()),
        ]
        for row in [*each, {"video": "all", **total}]
    ]
    return print_table(["VIDEO", *(key.upper().replace("_", " ") for key in columns)], rows)
