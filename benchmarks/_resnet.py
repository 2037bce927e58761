"""Exports `microsoft/resnet-50` (Apache-2.0) to the ONNX file that the first argument names."""

import json
import sys
from pathlib import Path

import onnx
import torch
from transformers import ResNetForImageClassification


def export(path: Path) -> None:
    network = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").eval()
    part = path.with_suffix(".part")
    names = {"input_names": ["pixel_values"], "output_names": ["logits"]}
    torch.onnx.export(network, (torch.zeros(1, 3, 224, 224),), part, dynamo=False, **names)
    model = onnx.load(part, "protobuf")
    labels = [label.partition(",")[0] for _, label in sorted(network.config.id2label.items())]
    onnx.helper.set_model_props(model, {"labels": json.dumps(labels)})
    onnx.save(model, part, "protobuf")
    part.replace(path)


if __name__ == "__main__":
    export(Path(sys.argv[1]))
