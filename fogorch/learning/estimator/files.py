"""The estimator as a file. `starting.npz` is the one that every cluster begins with; `make model` remakes it.

It is trained on these traces, whose use must be acknowledged: GWA-T-12, provided by Bitbrains IT Services
Inc. (Shen, van Beek and Iosup, CCGrid 2015); GWA-T-13, provided by Materna GmbH (Kohne et al., 2014 and
2016), both from the Grid Workloads Archive; and the Google cluster-usage traces v3 (Wilkes; CC BY 4.0).
"""

from functools import cache
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from fogorch.errors import InputError, ProtocolError
from fogorch.learning import models
from fogorch.learning.arrays import from_bytes, to_bytes
from fogorch.learning.estimator.network import weights_in
from fogorch.learning.estimator.starting import SUPPORT_SHAPE, StartingModel

FORMAT = 2
SEEN_TRACES = "the shipped model was trained on Bitbrains' rnd of August 2013, on Materna and on Borg 2019"


@cache
def shipped_model() -> StartingModel:
    return read_model(Path(__file__).with_name("starting.npz"))


def read_model(path: Path) -> StartingModel:
    """Format 1 does not say what the model was trained on. It is taken to know what the shipped one does."""
    try:
        arrays = from_bytes(path.read_bytes())
        if not 1 <= (found := int(arrays.pop("format"))) <= FORMAT:
            raise InputError(f"{path} has format {found}, and this release reads 1 to {FORMAT}")
        support = arrays.pop("support").astype(float) if found > 1 else shipped_model().support
        if support.shape != SUPPORT_SHAPE or not (support >= 0).all():
            raise ValueError("its counts of charts are not counts")
        return StartingModel(weights_in(models.pack(arrays)), support)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, EOFError, BadZipFile, ProtocolError):
        raise InputError(f"{path} is damaged, or is no model that `fogorch replay train` made") from None


def write_model(path: Path, model: StartingModel) -> None:
    path.write_bytes(to_bytes(model.weights | {"support": model.support, "format": np.array(FORMAT)}))
