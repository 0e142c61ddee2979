import csv
import io
import random
import warnings
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamodules import DataError, Table
from zoo.data.points.readers.files import read_finite
from zoo.data.tables.delimited import Delimited
from zoo.data.tables.numbers import parse

CELLS = st.sampled_from(["1", "-2.5", "1,5", "1e3", "inf", "NA", "True", "", " a ", 'b"', "c\nd"])


@settings(max_examples=100)
@given(st.lists(st.lists(CELLS, min_size=2, max_size=3), min_size=1), st.sampled_from(",;\t"))
def test_cells_numbers_and_lines_are_those_that_were_written(rows, separator):
    text, expected = io.StringIO(), {}
    for row in rows:
        if any(row):
            expected[text.getvalue().count("\n") + 1] = [*map(str.strip, row), ""]
        csv.writer(text, delimiter=separator, lineterminator="\n").writerow(row)
    body = Delimited(text.getvalue().encode(), separator).body(0)
    assert body.lines.tolist() == list(expected)
    assert body.widths.tolist() == [len(row) - 1 for row in expected.values()]
    for at, cells in enumerate(body.columns):
        written = [row[at] for row in expected.values()]
        assert cells.map(str, object).tolist() == written
        for decimal in ".,":
            numbers = np.array([parse(cell, decimal) for cell in written], float)
            np.testing.assert_array_equal(cells.numbers(decimal), numbers)


def test_numbers_keep_their_last_bit():
    values = np.random.default_rng(0).normal(size=500) * 10.0 ** np.arange(-10, 15).repeat(20)
    text = "".join(f"{value!r},{value:.30f}\n" for value in values.tolist())
    short, _ = Delimited(text.encode()).body(0).columns
    assert short.numbers(".").tolist() == values.tolist()


@pytest.mark.parametrize(
    ("spoilt", "message"),
    [
        ("7,5,a,1", "line 1003 has more cells"),
        ("7.5,a", "line 1003, column 'y', is empty"),
        ("7x,a,1", "line 1003, column 'x', holds '7x'"),
        ('7.5,"a,1\n7.5,"b,1', "line 1003 is not valid CSV"),
        ('7.5,"a"b,1', "line 1003 is not valid CSV"),
        ("7\x005,a,1", "not utf-8 text"),
        ("," * 20_000 + "1", "line 1003 has 20,001 cells"),
    ],
    ids=["long", "short", "text", "open quote", "stray quote", "NUL", "endless"],
)
def test_a_fault_far_below_the_first_rows_is_found(tmp_path, spoilt, message):
    rows = "".join(f"{n}.5,a,{n % 2}\n" for n in range(1000))
    (tmp_path / "t.csv").write_text(f"Title\nx,note,y\n{rows}{spoilt}\n{rows}")
    with pytest.raises(DataError, match=message):
        Table(tmp_path / "t.csv", ignore="note").read()


def test_a_decimal_mark_that_shows_late_holds_for_all_rows(tmp_path):
    rows = "".join(f"{n % 7};1.{n:03}\n" for n in range(900))
    (tmp_path / "t.csv").write_text(f"x;y\n{rows}2,5;7\n")
    assert Table(tmp_path / "t.csv").read().y[:, 0].tolist() == [*range(1000, 1900), 7]


PIECES = [
    *(bytes([byte]) for byte in b"\"',;|\t \n\r\0\x1a\xff#.-e0"),
    *(b"NA", b"nan", b"-inf", b"1e999", b"9" * 30, b"9" * 400, b"True", b"1,5", b"1.234", b"//"),
    *(b"\n\n", b"\n7\n", b"sep=;\n", b",0,1,2\n", b"Mean", "\ufeff".encode(), "\u00a0".encode()),
]


def spoilt_text(seed):
    rng = random.Random(seed)
    separator = rng.choice(",;\t ")
    rows = [["x", "y", "z", "kind"]][: rng.randrange(2)] + [
        [rng.choice([n, n / 8]), rng.randrange(9), round(rng.gauss(0, 99), 3), rng.choice("ab")]
        for n in range(rng.choice([1, 3, 14]))
    ]
    text = "".join(separator.join(map(str, row)) + "\n" for row in rows).encode()
    for _ in range(rng.randrange(5)):
        at = rng.randrange(len(text) + 1)
        text = text[:at] + rng.choice(PIECES) + text[at + rng.choice([0, 0, 1, 6, 999]) :]
    return text


@pytest.mark.parametrize(
    "read",
    [read_finite, lambda path: Table(path, drop_incomplete=True).splits],
    ids=["cloud", "table"],
)
def test_spoilt_text_gives_a_result_or_a_data_error(tmp_path, read):
    results = []
    for seed in range(300):
        (tmp_path / "a.csv").write_bytes(spoilt_text(seed))
        with suppress(DataError), warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)
            warnings.simplefilter("error", RuntimeWarning)
            results.append(read(tmp_path / "a.csv"))
    assert 20 < len(results) < 280


@pytest.mark.parametrize("second", [b"3,y", b'3,"y\n\nz"'])
def test_empty_lines_between_rows_keep_each_rows_line(second):
    body = Delimited(b"a,b\n\n1,x\n\n\n%b\n\n5,w\n\n" % second).body(1)
    assert body.lines.tolist() == [3, 6, 8 + second.count(b"\n")]
    assert body.columns[0].parsed.tolist() == [1, 3, 5]
