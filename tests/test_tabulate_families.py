import pytest

from scripts.tabulate_families import FAMILIES, table


def rows():
    shared = {"metric": "accuracy", "train_samples": 1000, "test_samples": 50, "test_stderr": 0.02}
    return [
        shared | {"recipe": recipe, "label": label, "test": (10 * family + column) / 100 + extra}
        for family, recipes in enumerate(FAMILIES.values())
        for column, recipe in enumerate(recipes)
        for label, extra in {"network": 0.5, "NTK (approximate)": 0.3, "NNGP": 0.0}.items()
    ]


def test_each_score_is_in_its_cell():
    assert table(rows()[::-1]).splitlines()[-6:-1] == [
        "| network | **70.0% ± 2.0** | **71.0% ± 2.0** | **72.0% ± 2.0** |",
        "| its samples | 1,000 / 50 | 1,000 / 50 | 1,000 / 50 |",
        "| matched network | the same | the same | the same |",
        "| NTK | 50.0% ± 2.0 | 51.0% ± 2.0 | 52.0% ± 2.0 |",
        "| NNGP | 20.0% ± 2.0 | 21.0% ± 2.0 | 22.0% ± 2.0 |",
    ]


def test_missing_repeated_and_incomparable_rows_are_refused():
    first, *others = rows()
    for wrong in others, [first, first, *others], [first | {"test_samples": 49}, *others]:
        with pytest.raises(SystemExit, match="cifar10/continuous-mlp"):
            table(wrong)
