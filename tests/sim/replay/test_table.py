import gzip

import numpy as np
import pytest

from fogorch.errors import InputError
from sim.replay import table
from sim.replay.table import read_columns

CLEAN = "time,cpu,memory\n1,0.5,1234.5\n2,,-3\n3,2e-1,7\n"
ROWS = [[0.5, 1234.5], [np.nan, -3], [0.2, 7]]


@pytest.fixture
def read(tmp_path):
    def read(content, names=("cpu", "memory"), name="trace.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_columns(tmp_path / name, names, **options)

    return read


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", ";\t"),
        CLEAN.replace(",", ", "),
        "Load of web-1, in May;;\n;;\nTime;CPU ;Memory\n1;0,5;1.234,5\n;;\n2;#N/A;-3\n\n3;2E-1;7\n",
        'sep=,\n"time","cpu","memory",\n1,"0,5","1 234,5",\n2,NaN,\u22123\n3,"0,2",7,\n',
        'cpu usage by hour\nmemory,cpu\n"1,234.5",0.5\n-3\nmemory,cpu\n7,.2',
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(read, content):
    np.testing.assert_equal(read(content), ROWS)


def test_a_gzipped_file_and_a_single_column_with_decimal_commas_are_read(read):
    np.testing.assert_equal(read(gzip.compress(CLEAN.encode()), name="trace.CSV.GZ"), ROWS)
    assert read("cpu\n0,5\n12\n", ["cpu"]).tolist() == [[0.5], [12]]


def test_thousands_that_could_be_fractions_take_an_option(read):
    content = "cpu;memory\n1;999\n2;1.250\n"
    with pytest.raises(InputError, match=r"trace.csv:3: 1.250 may be a fraction or thousands; .* --decimal"):
        read(content)
    assert (read(content, decimal=",")[1, 1], read(content, decimal=".")[1, 1]) == (1250, 1.25)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        ("cpu,memory\n\n", "no rows below its header"),
        ("cpu,memroy\n1,2\n", "no column 'memory'; did you mean 'memroy'"),
        ("a,b\n1,2\n", "no column 'cpu'; it has a, b"),
        ("cpu,memory,cpu\n1,2,3\n", "2 columns named 'cpu'"),
        ("cpu,memory\n1,2\n3,lots\n", r"csv:3: 'lots' in the column 'memory' is no number"),
        ("cpu;memory\n0,5;2\n0.25;1\n", r"csv:3: '0.25' .* is no number with a decimal comma"),
        ("cpu,memory\n0,5,2\n", "csv:2: the row has more values than the header"),
        ("cpu,memory\n1e999,2\n", "too large"),
        ("cpu,memory\n" + "9" * 200_000, "csv:2: the line is longer than"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        (gzip.compress(CLEAN.encode()), "name it .gz"),
    ],
    ids=range(12),
)
def test_a_bad_file_is_refused_with_the_reason(read, content, cause):
    with pytest.raises(InputError, match=cause):
        read(content)


@pytest.mark.parametrize("limit", ["MAX_LINES", "MAX_CELLS"])
def test_a_file_past_a_limit_is_refused(read, monkeypatch, limit):
    monkeypatch.setattr(table, limit, 3)
    with pytest.raises(InputError, match="more than 3 "):
        read(CLEAN)
