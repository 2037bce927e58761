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
from fogorch.learning.arrays import Arrays, from_bytes, to_bytes
from fogorch.learning.estimator.network import untrained

FORMAT = 1


@cache
def starting_weights() -> Arrays:
    return read_weights(Path(__file__).with_name("starting.npz"))


def read_weights(path: Path) -> Arrays:
    try:
        arrays = from_bytes(path.read_bytes())
        if (found := int(arrays.pop("format"))) != FORMAT:
            raise InputError(f"{path} has format {found}, and this release reads {FORMAT}")
        return models.unpack(models.pack(arrays), like=untrained())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError, EOFError, BadZipFile, ProtocolError):
        raise InputError(f"{path} is damaged, or is no model that `fogorch replay train` made") from None


def write_weights(path: Path, weights: Arrays) -> None:
    path.write_bytes(to_bytes(weights | {"format": np.array(FORMAT)}))
