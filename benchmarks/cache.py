"""Replayed: the semantic cache on every frame of some videos, with ResNet-50 as a cloud that takes 1.5 s.

The model answers each frame once. The cache then plays them for each wanted agreement and each seed. Needs
`make resnet`.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from benchmarks.serving import RESNET
from fogorch.serving.cache.model import Policy
from fogorch.serving.loader import ModelLoader
from sim.replay import caching


class Memo:
    """Gives the model's answers again, for inputs that are still the same objects."""

    def __init__(self, model) -> None:
        self.version, self.signature, self._model, self._answers = model.version, model.signature, model, {}

    def infer(self, inputs, parameters):
        if id(inputs) not in self._answers:
            self._answers[id(inputs)] = self._model.infer(inputs, parameters)
        return self._answers[id(inputs)]


def rounded(frames) -> dict:
    return {name: figure and round(figure, 4) for name, figure in caching.figures_of(frames, 1.5).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "videos", type=Path, nargs="*", default=sorted(Path("../shared/data/learning/video").glob("*.mp4"))
    )
    parser.add_argument("--resnet", type=Path, default=RESNET)
    parser.add_argument("--agreements", type=float, nargs="+", default=[0.95, 0.9, 0.99])
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    model = ModelLoader(str(options.resnet.absolute())).build()
    played = defaultdict(lambda: defaultdict(list))
    for path in options.videos:
        inputs, memo = list(caching.inputs_of(path, model)), Memo(model)
        for wanted in options.agreements:
            for seed in range(options.seeds):
                played[wanted][path.stem] += caching.replay(inputs, memo, Policy(wanted, seed=seed))
    figures = {
        wanted: rounded([frame for frames in videos.values() for frame in frames])
        | {"videos": {name: rounded(frames) for name, frames in videos.items()}}
        for wanted, videos in played.items()
    }
    print(json.dumps({"simulated": False, **figures[options.agreements[0]], "by_wanted_agreement": figures}))


if __name__ == "__main__":
    main()
