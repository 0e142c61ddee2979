"""One pass over the pieces of a problem, which any ranks share and any later run continues."""

import math
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import torch
from torch import Tensor

from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.inference.checks import require_signal
from zoo.inference.features.expansion import (
    SAVED_ENTRIES,
    are_alike,
    distinct,
    expansion_of,
    lightened,
)
from zoo.inference.features.journal import FORMAT, Journal, Tensors
from zoo.inference.features.layout import is_tiny
from zoo.inference.features.modes import ModalRegression
from zoo.inference.features.pieces import Piece, Survey
from zoo.inference.features.regression import Judge, Regression, RowRegression, Solved
from zoo.inference.posterior import Solution, count_rows, from_rows
from zoo.kernels.backends.features.by_mode import ModalFeatures
from zoo.kernels.feature_error import measured_error
from zoo.kernels.feature_map import FeatureMap
from zoo.kernels.gram.store.keys import key_of
from zoo.kernels.gram.store.store import require_disk
from zoo.kernels.kernel import Kernel, Kernels, Kind
from zoo.runtime.progress import progress_bar
from zoo.runtime.ranks import Ranks

_PILOT = 512  # rows, whose mean and main directions are taken off all others
_CHECKED = 4  # of those, which a later run computes again
_SUPPORT_POINTS = 64
_CHEAP_DIAGONAL = 1e5  # nanoseconds a sample


class Job:
    """Fits the features, hands each piece's to a regression for each kind, and solves those.

    Attributes:
        ranks: The processes that share the job.
        support: Two training samples, on which a file checks its kernel.
    """

    def __init__(self, survey: Survey, features: FeatureMap, device: torch.device) -> None:
        self.survey, self.problem, self.features = survey, survey.problem, features
        self.kernel, store = self.problem.kernel, self.problem.store
        self.ranks = Ranks(store is not None and store.distributed)
        self.support = batches.map_tensors(Tensor.clone, batches.take(survey.landmarks, slice(2)))
        if batches.of(self.support).is_ragged:  # their exact kernel costs the square of the points
            self.support = batches.cut_clouds(self.support, _SUPPORT_POINTS, is_compact=False)
        self.journal = Journal(None if store is None else self._folder(store.path), device)
        self._has_prior = _has_cheap_diagonal(self.kernel, self.support)
        self._regressions: dict[Kind, Regression] = {}

    def run(self, outputs: int, tolerance: float, disk: int) -> dict[Kind, Solved]:
        """Return the same solutions on all ranks, which are portable if the problem is shared.

        Args:
            outputs: The number of the targets' channels.
            tolerance: As in `RowRegression`.
            disk: The bytes that the whole job is expected to store.
        """
        ranks, journal, store = self.ranks, self.journal, self.problem.store
        done = ranks.first(journal.finished)
        finished = {number for pieces in done.values() for number in pieces}
        if store is not None:
            store.reused = len(finished) / len(self.survey.digests)
            ranks.first(partial(require_disk, store.path, int(disk * (1 - store.reused))))
        # The first rank fits the features. The others, and all later runs, read them.
        begin = partial(self._begin, outputs, tolerance)
        ranks.first(begin)
        ranks.each(begin if ranks.rank else lambda: None)
        missing = [number for number in range(len(self.survey.digests)) if number not in finished]
        is_shown = self.kernel.progress and ranks.rank == 0
        with progress_bar("Features", total=len(missing), shown=is_shown, unit=" pieces") as bar:
            own = set(missing[ranks.rank :: ranks.size])
            ranks.work(self._added(own), lambda count: bar.update(count - bar.n))
        others = filter(None, ranks.each(lambda: journal.name)[1:])
        solved = ranks.first(partial(self._solved, [*done, *others]))
        device = torch.device("cpu") if self.problem.is_shared else journal.device
        completed = {
            kind: found._replace(solution=self._with_features(found.solution))
            for kind, found in solved.items()
        }
        return batches.map_tensors(lambda tensor: tensor.to(device), completed)

    def _folder(self, store: Path) -> Path:
        """Its name is a hash of all that the sums depend on, so other ridges reuse them."""
        survey, problem = self.survey, self.problem
        settings = FORMAT.version, self.features.n_components, list(problem.kinds)
        precision = is_tiny(problem.ridge)
        data = survey.digests, survey.samples, len(problem.copies), problem.class_weights
        key = key_of((self.kernel.identity(self.support), settings, precision, data))
        if len(set(self.ranks.each(lambda: key))) > 1:
            raise ValueError("The ranks differ in their model or data: seed them alike")
        return store / "features" / key

    def _begin(self, outputs: int, tolerance: float) -> None:
        def fitted() -> Tensors:
            return self.features.fit(self.survey.landmarks).state()

        self.features.load(self.journal.kept("map", partial(self._once, "map", fitted), True))
        for kind, pilot in self._pilots().items():
            given, half = (kind, self.survey, self.journal), self.features.half(kind)
            if isinstance(self.features, ModalFeatures):
                self._regressions[kind] = ModalRegression(*given, self.features, half)
            else:
                self._regressions[kind] = RowRegression(*given, pilot, half, outputs, tolerance)

    def _once(self, name: str, compute: Callable[[], Tensors]) -> Tensors:
        """Return what is the same for all the fits that share the problem's memo."""
        memo = self.problem.memo
        return memo.kept(name, compute, self.journal.device) if memo else compute()

    def _errors(self) -> Tensors:
        errors, count, is_cut = measured_error(self.kernel, self.features, self.survey.unseen)
        found = {str(kind): error for kind, error in errors.items()}
        found |= {"samples": count, "is_cut": is_cut}
        return {name: torch.tensor(value, dtype=torch.float64) for name, value in found.items()}

    def _pilots(self) -> dict[Kind, Tensor]:
        """Return the features of some rows, and refuse stored work that they do not agree with."""
        x = self.survey.landmarks
        rows = count_rows(x, self.kernel.output_positions(x)) / batches.count(x)
        some = batches.take(x, slice(math.ceil(_PILOT / rows)))
        found, _ = distinct(self.features, some, self.problem.memo)
        pilots = {kind: own[:: math.ceil(len(own) / _PILOT)].clone() for kind, own in found.items()}
        firsts: Tensors = {kind: pilot[:_CHECKED] for kind, pilot in pilots.items()}
        for kind, before in self.journal.kept("first-rows", lambda: firsts, always=True).items():
            if not are_alike(firsts[kind], before):
                raise ValueError(
                    f"The features in {self.journal.folder} differ from what their kernel gives "
                    "now, so a rule has changed. Delete that folder."
                )
        return pilots

    def _added(self, own: set[int]) -> Iterator[int]:
        """Add these pieces, and yield 1 after each."""
        digests, count = self.survey.digests, 0
        for piece in self.survey.pieces() if own else ():
            count += 1
            if piece.number not in own:
                continue
            if self.journal.folder and piece.digest != digests[piece.number]:
                raise ValueError(
                    "The batches differ from one reading to the next, so their work can be neither "
                    "continued nor shared. Switch shuffling off, and seed any augmentation."
                )
            self._add(piece)
            self.journal.note(piece.number)
            yield 1
        if own and count != len(digests):
            raise ValueError("The batches must give the same samples each time that they are read")
        self.journal.save()

    def _add(self, piece: Piece) -> None:
        @cache
        def diagonals() -> Kernels:
            return self.kernel.diagonal(piece.x, dtype=torch.float64, against=self.support)

        def prior(kind: Kind) -> Tensor | None:
            return getattr(diagonals(), kind) if self._has_prior else None

        found, places = distinct(self.features, piece.x, self.problem.memo)
        if (start := self.features.start(piece.x)) is not None:
            start = from_rows(start, self.kernel.output_positions(piece.x))
            if start.shape != piece.y.shape:
                raise ValueError(
                    "The twin starts from the model's mean output, so y must have its shape "
                    f"{list(start.shape)}, and not {list(piece.y.shape)}"
                )
            piece = piece._replace(y=piece.y - start)
        for kind, features in found.items():
            self._regressions[kind].add(
                piece._replace(places=places), features, partial(prior, kind)
            )

    def _solved(self, shares: list[str]) -> dict[Kind, Solved]:
        """Solve for each kind, from the work of all processes."""
        self.journal.collect(shares)
        first, found = next(self.survey.pieces()), {}
        errors = {name: value.item() for name, value in self._once("errors", self._errors).items()}
        count, is_cut = int(errors["samples"]), bool(errors["is_cut"])
        unseen = f"{'smaller versions of ' if is_cut else ''}{count} samples that are not landmarks"
        measured = f"measured on {unseen}" if count else "unknown, as exact entries cost too much"
        has_start = self.features.has_start
        for kind, regression in self._regressions.items():
            solved = regression.solve(self._judge(kind))
            solution = solved.solution
            require_signal(self.kernel, kind, solution.signal, first.x, first.targets)
            rank, count = self.features.n_components, len(solution.coefficients)
            solution = solution._replace(
                details={"n_components": rank, "features": count, "centred_error": errors[kind]}
                | (solution.details or {}),
                note=self.features.note
                or f"The twin is approximate: it regresses on features of rank {rank:,}. Their "
                f"error is {measured}.",
            )
            if self.problem.is_shared:
                solution = lightened(solution, SAVED_ENTRIES)
            # The regression's own outputs would lack the start.
            found[kind] = Solved(solution) if has_start else solved._replace(solution=solution)
        return batches.map_tensors(Tensor.cpu, found) if self.ranks.size > 1 else found

    def _judge(self, kind: Kind) -> Judge | None:
        if (error := self.problem.rollout_error) is None:
            return None
        return lambda solution: error(
            expansion_of(self.kernel, kind, self._with_features(solution), self.support)
        )

    def _with_features(self, solution: Solution) -> Solution:
        state = (solution.state or {}) | {
            "kinds": list(self.problem.kinds),
            "n_components": self.features.n_components,
            "map": self.features.state(),
            "has_prior": self._has_prior,
        }
        if isinstance(self.features, ModalFeatures):
            state["is_modal"] = True
        return solution._replace(state=state)


def _has_cheap_diagonal(kernel: Kernel, x: Inputs) -> bool:
    if kernel.output_positions(x) != () or batches.of(x).is_ragged:
        return False
    return 0 < kernel.cost(x).work <= _CHEAP_DIAGONAL * batches.count(x) ** 2
