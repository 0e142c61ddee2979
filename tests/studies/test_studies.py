"""The studies run, resume, and compute their statistics as SciPy does."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from scipy import stats


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "scripts")
    return importlib.import_module


def test_ranking_runs_and_resumes(script, tmp_path, monkeypatch, capsys):
    study, words = script("study_ranking"), ["--quick", "--out", str(tmp_path)]
    results = study.main(words)
    assert min(results["MLP, depth 1"]["seeds"]) > 0.5
    assert min(result["scores"]["NTK"] for result in results.values()) > 0.5
    assert (tmp_path / "study-ranking.png").is_file()
    printed = capsys.readouterr().out
    monkeypatch.setattr(study, "train", None)
    monkeypatch.setattr(study, "solve_twin", None)
    study.main(words)
    assert capsys.readouterr().out == printed
    with pytest.raises(SystemExit, match="other settings"):
        study.main(words[1:])


def test_mup_keeps_the_changes_and_the_best_rate_over_sixteen_times_the_width(script, tmp_path):
    study = script("study_mup")
    results = study.main(["--quick", "--out", str(tmp_path)])
    for optimizer in study.OPTIMIZERS:
        ours, standard = (results["MLP", optimizer, name] for name in ("mup", "standard"))
        sizes, changes, output = study.spreads(ours)
        assert sizes < 1.25
        assert changes < 2
        assert output < 3 < 6 < max(study.spreads(standard))
        narrow, wide = study.best_powers(ours)
        assert abs(narrow - wide) <= 1
    assert (tmp_path / "mup-rates.png").is_file()


def test_rank_correlations_with_ties(script):
    study = script("study_ranking")
    a, b = np.random.default_rng(0).integers(6, size=(2, 5, 16))
    for ours, theirs in ((study.spearman, stats.spearmanr), (study.kendall, stats.kendalltau)):
        assert ours(a, b) == pytest.approx([theirs(*pair)[0] for pair in zip(a, b, strict=True)])


@pytest.mark.parametrize("peak", [-3, 0, 2])
def test_the_search_for_a_rate_finds_the_peak(script, peak):
    assert script("study_ranking").best_power(lambda power: -abs(power - peak)) == peak


def test_pieces_runs_and_never_chooses_on_test_data(script, tmp_path, monkeypatch):
    study = script("study_pieces")
    (result,) = study.main(["--quick", "--out", str(tmp_path)]).values()
    (errors,) = result["widths"].values()
    assert errors[study.OURS][0]["test"] < errors[study.UNIFORM][0]["test"]
    assert (tmp_path / "study-pieces.png").is_file()

    case = study.Case("digits", 8, 1, steps=1, seeds=1)
    monkeypatch.setattr(case, "scores", lambda rate: {"val": abs(rate - 3), "test": rate})
    tuning = study.Study(case, study.Ledger(tmp_path / "other.json", {}))
    found = tuning.tuned("name", lambda seed, rate: rate, {"rate": 1}, {"rate": [0, 1, 2, 3, 4]})
    assert found == [{"val": 0, "test": 3}]
