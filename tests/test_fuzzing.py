from contextlib import suppress
from random import Random

import pytest

from benchmarks import fuzz
from fogorch.client import FogorchError


@pytest.mark.parametrize("reader", ["compose", "scenario", "trace", "graphml", "token", "wire"])
def test_damaged_input_is_read_or_refused_with_a_cause(tmp_path, reader):
    case, read = fuzz.readers(tmp_path, tmp_path)[reader], 0
    for seed in range(100):
        with suppress(FogorchError):
            case(Random(seed))[1]()
            read += 1
    assert 0 < read < 100
