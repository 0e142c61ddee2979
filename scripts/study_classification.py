"""Twins against trees and an SVM on 90 small UCI tables. See docs/figures-twins.md."""

import itertools
import math
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from scipy.stats import rankdata
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier
from sklearn.metrics.pairwise import euclidean_distances
from sklearn.model_selection import KFold
from sklearn.svm import SVC
from studying import Ledger, mean_and_error, print_table, uci_options
from torch import nn

import zoo

Split = tuple[np.ndarray, np.ndarray]
Cell = tuple[int, int]
LARGE = 1200  # training rows, beyond which an SVM climbs its grid and does not try all of it
SVM_STEPS = 100_000  # a linear kernel with a large C would take hours to converge


class Table(NamedTuple):
    x: np.ndarray
    y: np.ndarray
    tuning: Split
    """The published training and validation rows, which overlap the folds' test rows."""
    folds: list[Split]


def description(folder: Path) -> dict[str, str]:
    words = (folder / f"{folder.name}.txt").read_text().split()
    return {key.rstrip("="): value for key, value in zip(words[::2], words[1::2], strict=True)}


def load(folder: Path) -> Table:
    def splits(name: str) -> list[Split]:
        lines = (folder / name).read_text().splitlines()
        rows = [np.array(line.split(), dtype=int) for line in lines if line.strip()]
        return list(zip(rows[::2], rows[1::2], strict=True))

    values = np.loadtxt(folder / description(folder)["fich1"], skiprows=1)
    x, y = values[:, 1:-1], values[:, -1].astype(int)
    return Table(x, y, splits("conxuntos.dat")[0], splits("conxuntos_kfold.dat"))


def svm_hits(gram: np.ndarray, y: np.ndarray, split: Split, cs: Sequence[float]) -> np.ndarray:
    """Count an SVM's correct held-out rows for each C, from the smallest up."""
    (train, held), hits = split, np.zeros(len(cs))
    own, cross = gram[np.ix_(train, train)], gram[np.ix_(held, train)]
    for place, c in enumerate(cs):
        svm = SVC(kernel="precomputed", C=c, max_iter=SVM_STEPS).fit(own, y[train])
        hits[place:] = (svm.predict(cross) == y[held]).sum()
        # A larger C changes nothing once no coefficient is at its bound, or converges even less.
        if svm.fit_status_ or np.abs(svm.dual_coef_).max() < c:
            break
    return hits


def published_ntk(x: np.ndarray, layers: int, frozen: int) -> np.ndarray:
    """The NTK of a ReLU network without biases, scaled so that one layer gives x . x'."""
    sizes = [x.shape[1], *[256] * (layers - 1), 1]
    linears = [nn.Linear(*pair, bias=False) for pair in itertools.pairwise(sizes)]
    for linear in linears[:frozen]:
        linear.requires_grad_(False)
    model = nn.Sequential(*[part for linear in linears for part in (nn.ReLU(), linear)][1:])
    kernel = zoo.infinite_width(model, "ntk", w_std=2**0.5, progress=False)
    return kernel(torch.from_numpy(x)).ntk.numpy() * (x.shape[1] / 2)


def published(table: Table) -> list[float]:
    """Arora et al.'s protocol: depth, frozen layers and C are chosen once, on the tuning split."""
    x, y, cs = table.x, table.y, [10.0**power for power in range(-2, 5)]
    networks = [(layers, frozen) for layers in range(1, 6) for frozen in range(layers)]
    hits = np.array([svm_hits(published_ntk(x, *n), y, table.tuning, cs) for n in networks])
    network, c = np.unravel_index(hits.argmax(), hits.shape)
    gram = published_ntk(x, *networks[network])
    return [svm_hits(gram, y, fold, [cs[c]])[0] / len(fold[1]) for fold in table.folds]


def held_out(y: np.ndarray, rows: int) -> Iterator[Split]:
    """Yield folds of a five-fold split of the training rows, until so many have been held out."""
    folds = KFold(5, shuffle=True, random_state=0).split(y)
    for train, held in itertools.islice(folds, math.ceil(5 * rows / len(y))):
        held = held[np.isin(y[held], y[train])]
        if len(held) and len(set(y[train])) > 1:
            yield train, held


def rbf_svm(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    """C and gamma are those with the most held-out hits. A tie goes to the smaller C."""
    gammas, cs = 4.0 ** np.arange(-3, 3) / x.shape[1], 4.0 ** np.arange(-1, 6)
    distances, splits = euclidean_distances(x, squared=True), list(held_out(y, 600))

    def hits(gamma: int, cs: Sequence[float]) -> np.ndarray:
        gram = np.exp(-gammas[gamma] * distances)
        return sum(svm_hits(gram, y, split, cs) for split in splits)

    if len(y) <= LARGE:
        grid = np.array([hits(gamma, cs) for gamma in range(len(gammas))]).T
        c, gamma = np.unravel_index(grid.argmax(), grid.shape)
    else:
        c, gamma = climbed(lambda c, gamma: hits(gamma, [cs[c]])[0], (2, 3), (len(cs), len(gammas)))
    return SVC(C=cs[c], gamma=gammas[gamma]).fit(x, y).predict(new)


def climbed(score: Callable[[int, int], float], at: Cell, shape: Cell) -> Cell:
    """Move to the best neighbour in a grid, until none is better."""
    score, steps = cache(score), [(0, 0), (-1, 0), (0, -1), (0, 1), (1, 0), (-1, 1), (1, -1)]
    while True:
        near = [(at[0] + i, at[1] + j) for i, j in steps]
        near = [(i, j) for i, j in near if 0 <= i < shape[0] and 0 <= j < shape[1]]
        if (best := max(near, key=lambda cell: score(*cell))) == at:
            return at
        at = best


def forest(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The best of three forests by the Brier score out of bag is grown to 250 trees."""
    new_forest = partial(RandomForestClassifier, 50, oob_score=True, random_state=0)
    wider = min(x.shape[1], 2 * math.isqrt(x.shape[1]))
    options = {}, {"min_samples_leaf": 5}, {"max_features": wider}
    forests = [new_forest(**option).fit(x, y) for option in options]
    best = min(
        forests, key=lambda f: ((f.oob_decision_function_ - (y[:, None] == f.classes_)) ** 2).sum()
    )
    return (
        best.set_params(n_estimators=250, warm_start=True, oob_score=False).fit(x, y).predict(new)
    )


def boosting(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    """The trees' size and number are those of the least held-out log loss."""
    booster = partial(
        HistGradientBoostingClassifier,
        learning_rate=0.15,
        min_samples_leaf=min(10, 1 + len(y) // 50),
        l2_regularization=1.0,
        max_features=0.5,
        max_bins=63,
        random_state=0,
    )
    splits, found = list(held_out(y, 150))[:3], []
    for leaves in (4, 16) if len(set(y)) < 50 else (4,):  # a class of a dozen rows needs few
        stopped = booster(max_leaf_nodes=leaves, max_iter=300, early_stopping=True, tol=1e-3)
        scores = [
            stopped.fit(x[a], y[a], X_val=x[b], y_val=y[b]).validation_score_ for a, b in splits
        ]
        rounds = max(1, round(np.mean([score.argmax() for score in scores])))
        found.append((np.mean([score.max() for score in scores]), leaves, rounds))
    _, leaves, rounds = max(found)
    return (
        booster(max_leaf_nodes=leaves, max_iter=rounds, early_stopping=False).fit(x, y).predict(new)
    )


def twin(x: np.ndarray, y: np.ndarray, new: np.ndarray) -> np.ndarray:
    return zoo.KernelClassifier(fit_prior=True).fit(x, y).predict(new)


def on_folds(predict: Callable[..., np.ndarray], table: Table) -> list[float]:
    """A method sees the training rows of each fold, and the inputs of its test rows."""
    x, y = table.x, table.y
    return [np.mean(predict(x[train], y[train], x[test]) == y[test]) for train, test in table.folds]


METHODS = {
    "twin": partial(on_folds, twin),
    "published": published,
    "svm": partial(on_folds, rbf_svm),
    "forest": partial(on_folds, forest),
    "boosting": partial(on_folds, boosting),
}


def measure(method: str, folder: Path) -> dict:
    table, start = load(folder), time.process_time()
    with warnings.catch_warnings(action="ignore"):
        accuracies = METHODS[method](table)
    return {"accuracies": accuracies, "seconds": time.process_time() - start}


def main(argv: Sequence[str] | None = None) -> None:
    root, out, methods = uci_options(__doc__, "classification", list(METHODS), argv)
    folders = [folder for folder in root.iterdir() if folder.is_dir()]
    folders.sort(key=lambda folder: (int(description(folder)["n_patrons1"]), folder.name))
    ledgers = {method: Ledger(out / f"{method}.json", {"method": method}) for method in methods}
    found = [[ledgers[m].get(f.name, measure, m, f) for m in methods] for f in folders]
    accuracies = np.array([[100 * np.mean(each["accuracies"]) for each in row] for row in found])
    seconds = np.array([[each["seconds"] for each in row] for row in found]).sum(0)
    ranks, gaps = rankdata(-accuracies.round(9), axis=1).mean(0), accuracies - accuracies[:, :1]
    print_table(
        ["method", "mean accuracy", f"less {methods[0]}'s", "mean rank", "seconds"],
        (
            [m, f"{own.mean():.2f}%", mean_and_error(gap), f"{rank:.2f}", f"{spent:.0f}"]
            for m, own, gap, rank, spent in zip(
                methods, accuracies.T, gaps.T, ranks, seconds, strict=True
            )
        ),
    )
    rows = zip(folders, accuracies, strict=True)
    print_table(["data", *methods], ([f.name, *(f"{a:.1f}" for a in row)] for f, row in rows))


if __name__ == "__main__":
    main()
