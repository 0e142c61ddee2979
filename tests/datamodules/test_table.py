import shlex

import openpyxl
import pytest
import torch
import yaml

from datamodules import DataError, Table

ROWS = [[n * 7 % 11 + 0.5, ["é", "b"][n % 2], n * n + 0.25] for n in range(12)]
BODY = "".join(",".join(map(str, row)) + "\n" for row in ROWS)
CLEAN = "size,site,Net mass\n" + BODY
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


@pytest.fixture
def table(tmp_path):
    def write(text, **options):
        (tmp_path / "t.csv").write_text(text, options.get("encoding", "utf-8"))
        return Table("t.csv", root=tmp_path, **options)

    return write


def assert_clean(data):
    source = data.read()
    assert source.x.tolist() == [[size, site == "b", site == "é"] for size, site, _ in ROWS]
    assert source.y.tolist() == [row[2:] for row in ROWS]


def prefixed(name):
    return "\n".join(f"{n or name},{line}" for n, line in enumerate(CLEAN.splitlines()))


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (CLEAN, {"target": "netMASS "}),
        (BODY, {}),
        (GERMAN, {}),
        ("Trial 3, May\nby us, here\n\n" + GERMAN, {}),
        ("sep=;\n" + GERMAN, {}),
        ("Trial,,\nDate,2024,\n" + CLEAN, {}),
        ("\ufeff" + CLEAN.replace("\n", "\r\n,,\r\n"), {}),
        (CLEAN.replace(",", "\t"), {"encoding": "utf-16"}),
        (CLEAN.replace("é", "e\u0301", 1), {}),
        (prefixed(""), {"ignore": ["column 1"]}),
        ("1,site,2\n" + BODY, {"header": True}),
    ],
)
def test_variants_give_the_clean_result(table, text, options):
    assert_clean(table(text, **options))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        (CLEAN.replace("7.5", "7.5x"), {}, "line 3, column 'size', holds '7.5x'"),
        (CLEAN.replace("7.5", "NaN"), {}, "line 3, column 'size'"),
        (CLEAN.replace("7.5", "1e999"), {}, "line 3, column 'size'"),
        (CLEAN.replace("7.5", ""), {}, "line 3, column 'size', is empty"),
        (CLEAN.replace("7.5", "7,5"), {}, "line 3 has more cells"),
        (BODY.replace("0.5", "", 1), {}, "line 1, column 'column 1', is empty"),
        (GERMAN.replace("7,5", "7.5"), {}, "line 3.*decimal mark"),
        (CLEAN.replace(",b,", ",B,", 1), {}, "Spell them alike"),
        (CLEAN.replace(",b,", ",b.,", 1), {}, "Spell them alike"),
        (CLEAN + "60,Total,509\n", {}, "line 14.*summary"),
        (prefixed(""), {}, "no name.*ignore"),
        (prefixed("Sample ID"), {}, "identifier"),
        ("1,site,2\n" + BODY, {}, "data.header"),
        ("2000,2005,2010\n3,1,4\n1,5,9\n", {}, "data.header"),
        ("a;b\n1.234;2\n987;3\n", {}, "thousands"),
        (CLEAN, {"target": "sise"}, "Did you mean 'size'"),
        (CLEAN, {"target": "site", "task": "regression"}, "needs numbers"),
        ("", {}, "empty"),
    ],
)
def test_doubtful_files_are_refused(table, text, options, message):
    with pytest.raises(DataError, match=r"t\.csv: .*" + message):
        table(text, **options).read()


def test_incomplete_rows_are_dropped_only_on_request(table):
    text = CLEAN + ",b,1.5\n2.5,,1.5\n2.5,b,#N/A\nn/a,,\n"
    with pytest.raises(DataError, match=r"line 14.*4 of 16 lines.*drop_incomplete"):
        table(text).read()
    with pytest.warns(UserWarning, match="4 of 16 .*2 in 'size', 2 in 'site', 2 in 'Net mass'"):
        assert_clean(table(text, drop_incomplete=True))


def test_dropped_rows_do_not_hide_a_counter(table):
    text = prefixed("run").replace("7.5", "")
    with pytest.warns(UserWarning, match="left out"), pytest.warns(UserWarning, match="counts the"):
        table(text, drop_incomplete=True).read()
    with pytest.raises(DataError, match="identifier"):
        table(text.partition("\n")[2], drop_incomplete=True).read()


def test_an_empty_cell_is_no_class(table):
    options = {"target": "site", "categorical": ["site"]}
    text = CLEAN + "1.5,,2.5\n1.5,NA,2.5\n"
    with pytest.raises(DataError, match="line 14, column 'site', is empty"):
        table(text, **options).read()
    with pytest.warns(UserWarning, match="1 of 14"):
        assert table(text, drop_incomplete=True, **options).read().class_names == ("b", "NA", "é")


@pytest.mark.parametrize("name", ["Notes", "Bob's notes, if any", "no", "#", "a: [b]", "1e3"])
@pytest.mark.parametrize("ignore", [[], ["ID"]])
def test_one_message_gives_the_options_that_mend_every_column(table, name, ignore):
    notes = [f'"{name}"', "late", *[""] * 11]
    text = "\n".join(map(",".join, zip(prefixed("ID").splitlines(), notes, strict=True)))
    with pytest.raises(DataError, match="11 of its 12 cells") as caught:
        table(text, ignore=ignore, drop_incomplete=True, header=True).read()
    flag, names = shlex.split(str(caught.value).rpartition("leave out: ")[2])
    assert flag == "--data.ignore"
    assert_clean(table(text, ignore=yaml.safe_load(names), header=True))


def test_the_reading_is_logged(table, caplog):
    caplog.set_level("INFO", "datamodules")
    table(CLEAN).read()
    assert "regression of 'Net mass' from 2 columns, in 12 rows" in caplog.text


def test_workbook(tmp_path):
    book, path = openpyxl.Workbook(), tmp_path / "t.xlsx"
    for row in [["Title"], [], ["size", "site", "mass"], *ROWS]:
        book.active.append(row)
    book.copy_worksheet(book.active)
    book.save(path)
    assert_clean(Table(path, sheet="sheet"))
    with pytest.raises(DataError, match=r"data\.sheet"):
        Table(path).read()


def test_timestamps_constants_and_numbered_classes(table):
    text = "t,c,y\n" + "".join(f"{1.7e12 + 3 * n},0.1,{(2, 10)[n % 2]}\n" for n in range(30))
    data = table(text, max_train_samples=9)
    x, _ = next(iter(data.train_dataloader()))
    torch.testing.assert_close(x.std(dim=0, correction=0), torch.tensor([1.0, 0.0]))
    torch.testing.assert_close(x.mean(dim=0), torch.zeros(2))
    assert data.description.class_names == ("2", "10")
    assert table(text, task="regression").description.task == "regression"


def test_targets_keep_their_units_and_describe_the_training_part(table):
    data = table(CLEAN)
    _, y = next(iter(data.train_dataloader()))
    assert set(y[:, 0].tolist()) < {row[2] for row in ROWS}
    assert data.description.task_arguments["target_mean"] == pytest.approx([y.mean().item()])


@pytest.mark.parametrize("path", [None, "absent.csv"])
def test_no_file(path):
    with pytest.raises(DataError, match=r"data\.path"):
        Table(path).read()
