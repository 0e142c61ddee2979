import csv

import numpy as np
import pandas as pd
import pytest

from datamodules import DataError, read_points

POS = np.random.default_rng(0).uniform(-5, 5, (40, 3)).round(4)
LABEL = np.arange(40) % 3
IDS = {
    "from 0": np.arange(40),
    "from 1001 with gaps": 1001 + np.random.default_rng(0).integers(1, 4, 40).cumsum(),
    "scattered": np.random.default_rng(0).permutation(10**5)[:40],
    "names": [f"P{at}" for at in range(40)],
}


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "a.txt").write_text(text)
        return read_points(tmp_path / "a.txt", **options)

    return read


def bare(*columns, **options):
    frame = pd.DataFrame(dict(enumerate(columns)))
    return frame.to_csv(index=False, header=False, **options)


@pytest.mark.parametrize("ids", IDS.values(), ids=IDS)
@pytest.mark.parametrize("separator", " ,")
def test_a_leading_id_is_not_x(read, ids, separator):
    cloud = read(bare(ids, *POS.T, LABEL, sep=separator))
    np.testing.assert_allclose(cloud.pos, POS, atol=1e-6)
    assert (cloud.column_0.tolist(), cloud.column_4.tolist()) == (list(ids), list(LABEL))


def test_an_index_that_is_written_with_decimals_is_not_x(read):
    np.testing.assert_allclose(read(bare(np.arange(40.0), *POS.T)).pos, POS, atol=1e-6)


@pytest.mark.parametrize("columns", [(range(40), *POS.T[:2], LABEL), (LABEL, *POS.T)])
def test_whole_numbers_that_may_be_x_or_an_id_must_be_named(read, columns):
    with pytest.raises(DataError, match=r"a\.txt.*index or x.*columns"):
        read(bare(*columns))
    cloud = read(bare(*columns), columns=["x", "y", "z", "other"])
    assert cloud.pos[:, 0].tolist() == list(columns[0])


def test_whole_coordinates_are_no_index(read):
    for pos in np.indices([3, 4, 5]).reshape(3, -1).T, (1e4 * POS).astype(int):
        assert read(bare(*pos.T, pos[:, 2] % 2)).pos.tolist() == pos.tolist()
    assert read(bare(range(40), *POS.T[:2])).pos[:, 0].tolist() == list(range(40))


@pytest.mark.parametrize("names", [None, ["x", "y", "z", "label"], ["V1", "V2", "V3", "V4"]])
@pytest.mark.parametrize("separator", ",; \t")
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"index": False},
        {"quoting": csv.QUOTE_NONNUMERIC},
        {"index_label": False},
        {"index_label": False, "quoting": csv.QUOTE_NONNUMERIC},
    ],
    ids=["pandas", "no index", "write.csv", "write.table without quotes", "write.table"],
)
def test_the_headers_of_pandas_and_r(read, names, separator, options):
    frame = pd.DataFrame(POS, index=[str(7 * at % 41) for at in range(1, 41)])
    frame[3], frame.columns = LABEL, names or range(4)
    cloud = read(frame.to_csv(sep=separator, decimal=".,"[separator == ";"], **options))
    np.testing.assert_allclose(cloud.pos, POS, atol=1e-6)
    label = "label" if "label" in frame else f"column_{3 + options.get('index', True)}"
    assert cloud[label].tolist() == LABEL.tolist()


@pytest.mark.parametrize("header", [",0,1,2", "Unnamed: 0,a,b,c", "X,x,y,z", ",X1,X2,X3"])
def test_row_names_under_the_headings_that_programs_give_them(read, header):
    assert read(f"{header}\n5,1,2,3\n8,4,5,6\n").pos.tolist() == [[1, 2, 3], [4, 5, 6]]


def test_a_last_column_without_a_heading_is_no_sign_of_row_names(read):
    cloud = read("x y z\n" + bare(*POS.T, LABEL, sep=" "))
    np.testing.assert_allclose(cloud.pos, POS, atol=1e-6)


def test_column_numbers_above_whole_numbers_may_be_a_point(read):
    with pytest.raises(DataError, match="may be a point"):
        read("0,1,2\n5,3,4\n")
    assert len(read("x,y,z\n0,1,2\n5,3,4\n").pos) == len(read("0 1 2\n5 3 4\n").pos) == 2


def test_several_scans_in_one_file(read):
    first, second = (bare(*part.T, sep=" ") for part in (POS[:25], POS[25:]))
    cloud = read(f"25\n{first}0\n\n# the next\n  15 \n{second}")
    np.testing.assert_allclose(cloud.pos, POS, atol=1e-6)
    with pytest.raises(DataError, match="claims 24 points, and it holds 25"):
        read(f"24\n{first}16\n{second}")
    with pytest.raises(DataError, match="claims 15 points, and it holds 0"):
        read(f"25\n{first}15\n")


@pytest.mark.parametrize("mark", ".,")
def test_three_digits_after_a_mark_are_decimals_unless_whole_hundreds_stand_beside_them(read, mark):
    text = "1.250\t2.500\t987.000\n3.750\t4.125\t1.500\n".replace(".", mark)
    assert read(text).pos.tolist() == [[1.25, 2.5, 987], [3.75, 4.125, 1.5]]
    with pytest.raises(DataError, match=r"the line '3.750.*thousands"):
        read(text.replace(f"987{mark}000", "987"))


def test_marks_for_thousands_beside_a_clear_decimal_mark(read):
    assert read("1.234,5;2,5;3.000\n").pos.tolist() == [[1234.5, 2.5, 3000]]


def test_attributes_keep_their_kinds(read):
    cloud = read("x,y,z,n,seen,atom,i\n1,2,3,4,True,Na,NA\n,,,,,,\n4,5,6,7,false,?,0.5\n")
    assert (cloud.n.tolist(), cloud.seen.tolist()) == ([4, 7], [True, False])
    assert not cloud.n.is_floating_point()
    assert cloud.atom.tolist() == ["Na", "?"]
    np.testing.assert_array_equal(cloud.i, [np.nan, 0.5])


@pytest.mark.parametrize(
    "columns",
    [
        (IDS["scattered"].astype(float), *POS.T),
        (IDS["scattered"][:5], *POS[:5].T),
        (np.sort(IDS["scattered"]), *POS.T[:2], 0.0),
        (np.sort(IDS["scattered"]), *(1e3 * POS.T).astype(int)),
    ],
    ids=["as savetxt writes them", "few", "of a plane", "of millimetres"],
)
def test_ids_that_cannot_be_told_from_x_are_not_read_as_x(read, columns):
    with pytest.raises(DataError, match="index or x"):
        read(bare(*columns))


def test_an_index_with_an_empty_cell_is_not_x(read):
    text = bare([None, *range(1, 40)], *POS.T)
    np.testing.assert_allclose(read(text).pos, POS, atol=1e-6)


@pytest.mark.parametrize(
    "header",
    ["# t,x,y,z", "# t, x, y, z", "t;x;y;z", "% t x y z", "t [s] X [m] Y [m] Z [m]", "t\tx y z"],
)
def test_a_header_that_is_written_otherwise_than_the_points(read, header):
    cloud = read(f"{header}\n" + bare(LABEL / 2, *POS.T, sep=" "))
    np.testing.assert_allclose(cloud.pos, POS, atol=1e-6)
    assert cloud.t.tolist() == (LABEL / 2).tolist()


@pytest.mark.parametrize("start", ["%", "# columns:", "// Data format:"])
def test_the_start_of_a_comment_is_no_heading(read, start):
    for columns in POS.T, (*POS.T, LABEL):
        cloud = read(f"{start} x y z\n" + bare(*columns, sep=" "))
        np.testing.assert_allclose(cloud.pos, POS, atol=1e-6)


def test_coordinates_between_spaces_are_no_name_of_a_point(read):
    text = bare(*POS.T, sep=" ")
    np.testing.assert_allclose(read(text.replace("\n", "\t1\t2\t3\n")).pos, POS, atol=1e-6)
    with pytest.raises(DataError, match="no number"):
        read(text.replace("\n", ";1;2;3\n"))
