import pytest

from scripts.tabulate_families import FAMILIES, table


def rows():
    shared = {"metric": "accuracy", "train_samples": 1000, "test_samples": 50, "test_stderr": 0.02}
    features = {"method": "features", "n_components": 2048, "centred_error": 0.04}
    own = {"network": (0.5, {}), "ntk": (0.3, features), "nngp": (0.0, {"method": "exact"})}
    return [
        shared
        | {"recipe": recipe, "model": "Net", "predictor": name, "label": name, **columns}
        | {"test": (10 * family + column) / 100 + extra}
        for family, recipes in enumerate(FAMILIES.values())
        for column, recipe in enumerate(recipes)
        for name, (extra, columns) in own.items()
    ]


def test_each_score_is_in_its_cell():
    assert table(rows()[::-1]).splitlines()[-5:] == [
        "| network | **70.0% ± 2.0** | **71.0% ± 2.0** | **72.0% ± 2.0** |",
        "| NTK | 50.0% ± 2.0 (4%) | 51.0% ± 2.0 (4%) | 52.0% ± 2.0 (4%) |",
        "| NNGP | 20.0% ± 2.0 | 21.0% ± 2.0 | 22.0% ± 2.0 |",
        "| their method |" + 3 * " features, rank 2,048; exact |",
        "| samples | 1,000 / 50 | 1,000 / 50 | 1,000 / 50 |",
    ]


def test_a_missing_row_is_said_to_be_not_run():
    assert table(rows()[1:]).splitlines()[3].startswith("| network | not run | **51.0%")


def test_repeated_and_incomparable_rows_are_refused():
    first, *others = rows()
    for wrong in [first, first, *others], [first | {"test_samples": 49}, *others]:
        with pytest.raises(SystemExit, match="cifar10/continuous-mlp"):
            table(wrong)
