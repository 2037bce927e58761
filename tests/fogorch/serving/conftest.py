from contextlib import ExitStack, closing

import pytest

from fogorch.serving.loader import ModelLoader
from fogorch.serving.server import Options, serving
from tests.support.serving import Mosquitto, in_thread


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def prepare(tmp_path):
    """A model is an ONNX file's bytes, or what the command takes."""

    def prepared(model, *, split="", cut="", tails=False, **options):
        if isinstance(model, bytes):
            (tmp_path / "m.onnx").write_bytes(model)
            model = str(tmp_path / "m.onnx")
        loader = ModelLoader(model, split=split, cut=cut, offers_tails=tails)
        return serving(loader, Options(tmp_path / "store", **options), pytest.fail)

    return prepared


@pytest.fixture
def serve(prepare, cleanup):
    return lambda *args, **options: cleanup.enter_context(in_thread(prepare(*args, **options)))


@pytest.fixture
def broker(cleanup):
    return cleanup.enter_context(closing(Mosquitto()))
