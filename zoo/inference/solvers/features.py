"""Ridge regression on a kernel's features, at a cost that is linear in the samples."""

import math
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import cast

import torch
from torch import Tensor

from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.inference.checks import cannot_pass, require_signal, wants_gradient
from zoo.inference.features import layout
from zoo.inference.features.expansion import SAVED_ENTRIES, FeatureExpansion, lightened
from zoo.inference.features.journal import FORMAT, Journal, Tensors
from zoo.inference.features.pieces import Piece, Survey
from zoo.inference.features.regression import Regression, RowRegression, Solved
from zoo.inference.posterior import count_rows
from zoo.inference.problem import Estimate, Problem, Workload
from zoo.inference.solvers.base import Fit, Solver
from zoo.kernels.feature_map import FeatureMap
from zoo.kernels.gram.store.keys import key_of
from zoo.kernels.gram.store.store import require_disk
from zoo.kernels.kernel import Kernel, Kind
from zoo.runtime.memory import require_memory
from zoo.runtime.progress import progress_bar
from zoo.runtime.ranks import Ranks

_PILOT = 512  # rows, whose mean and main directions are taken off all others
_CHEAP_DIAGONAL = 1e5  # nanoseconds a sample
_REMEDY = "Lower n_components: in a recipe, twin.n_components."


class Features(Solver):
    """Regress on about `n_components` features of the kernel, which are computed once.

    The ranks share the features' work through a folder, and the first solves for all.
    """

    name = "features"
    is_approximate = True
    expansion_type = FeatureExpansion

    def estimate(self, workload: Workload) -> Estimate:
        kernel, kinds, x = workload.kernel, workload.kinds, workload.x
        cost = kernel.features(kinds, self.options.n_components).cost(x)
        samples = workload.samples * (1 + workload.copies)
        rows = samples * count_rows(x, kernel.output_positions(x)) // batches.count(x)
        solving = layout.layout(rows, cost.width, workload.outputs).cost
        fitting = cost.fit_work * min(workload.samples / cost.samples, 1)
        seconds = (fitting + cost.work * (samples + workload.others)) / 1e9
        # The kinds are solved in turn, but what they keep is held together.
        memory = max(cost.memory, solving.memory + (len(kinds) - 1) * solving.disk)
        return Estimate(seconds + len(kinds) * solving.seconds, memory, len(kinds) * solving.disk)

    def require(self, workload: Workload) -> None:
        rank, samples = self.options.n_components, workload.samples
        what = f"Solving {samples:,} samples with features of the rank {rank:,}"
        require_memory(self.estimate(workload).memory, workload.device, what, _REMEDY)

    def fit(self, problem: Problem) -> Fit:
        x, y = next(iter(problem.train))
        if wants_gradient([y]):
            raise cannot_pass("solver='features'", "Use an exact solver, detach the targets")
        with torch.no_grad():
            return self._fitted(problem, x, y.shape[1])

    def _fitted(self, problem: Problem, x: Inputs, outputs: int) -> Fit:
        kernel, store = problem.kernel, problem.store
        ranks = Ranks(store is not None and store.distributed)
        features = kernel.features(problem.kinds, self.options.n_components)
        cost, positions = features.cost(x), kernel.output_positions(x)
        size = layout.piece_rows(cost.width) * batches.count(x) // count_rows(x, positions)
        survey = Survey(problem, 2 ** int(math.log2(max(size, 1))), cost.samples, positions is None)
        workload = Workload(
            kernel, problem.kinds, x, survey.samples, 0, outputs, len(problem.copies)
        )
        ranks.each(partial(self.require, workload))
        folder = self._folder(survey, ranks)
        job = _Job(survey, features, Journal(folder, workload.device), ranks)
        done = ranks.first(job.journal.finished)
        if folder and not done:
            ranks.first(partial(require_disk, folder, self.estimate(workload).disk))
        job.prepare(outputs, self.options.tolerance)
        shares = job.work(done)
        if store is not None:
            store.reused = sum(map(len, done.values())) / len(survey.digests)
        solved = ranks.first(partial(job.solved, shares))
        return self._fit(job, solved)

    def _folder(self, survey: Survey, ranks: Ranks) -> Path | None:
        """Its name is a hash of all that the sums depend on. The ridge is not among that."""
        problem = survey.problem
        if problem.store is None:
            return None
        settings = FORMAT.version, self.options.n_components, list(problem.kinds), survey.size
        data = survey.digests, survey.samples, len(problem.copies), problem.class_weights
        key = key_of((_identity(problem.kernel, survey.landmarks), settings, data))
        if len(set(ranks.each(lambda: key))) > 1:
            raise ValueError("The ranks differ in their model or data: seed them alike")
        return problem.store.path / "features" / key

    def _fit(self, job: "_Job", solved: dict[Kind, Solved]) -> Fit:
        problem = job.survey.problem
        shared = {
            "kinds": list(problem.kinds),
            "n_components": self.options.n_components,
            "map": job.features.state(),
            "has_prior": job.has_prior,
        }
        if problem.is_shared:
            shared = batches.map_tensors(Tensor.cpu, shared)
        expansions = {}
        for kind, (solution, *_) in solved.items():
            solution = solution._replace(state=(solution.state or {}) | shared)
            if not problem.is_shared:
                solution = batches.map_tensors(lambda t: t.to(job.journal.device), solution)
            expansions[kind] = self.expansion(problem.kernel, kind, solution, job.support)
        if any(found.means is None for found in solved.values()):
            return Fit(expansions)
        means, halves = (
            {k: cast(Tensor, found[at]) for k, found in solved.items()} for at in (1, 2)
        )
        return Fit(expansions, [None, means], halves)


class _Job:
    """One pass over the pieces of a problem, which any ranks share and any later run continues."""

    def __init__(
        self, survey: Survey, features: FeatureMap, journal: Journal, ranks: Ranks
    ) -> None:
        self.survey, self.features, self.journal, self.ranks = survey, features, journal, ranks
        self.kernel, self.kinds = survey.problem.kernel, survey.problem.kinds
        self.support = batches.map_tensors(Tensor.clone, batches.take(survey.landmarks, slice(2)))
        self.has_prior = _has_cheap_diagonal(self.kernel, self.support)
        self.regressions: dict[Kind, Regression] = {}

    def prepare(self, outputs: int, tolerance: float) -> None:
        """Fit the features on the first rank. All others, and all later runs, read them."""

        def fitted() -> Tensors:
            return self.features.fit(self.survey.landmarks).state()

        def begin() -> None:
            self.features.load(self.journal.kept("map", fitted, always=True))
            for kind, pilot in self._pilots().items():
                parts = self.survey, self.journal, pilot, self.features.half(kind)
                self.regressions[kind] = RowRegression(kind, *parts, outputs, tolerance)

        self.ranks.first(begin)
        self.ranks.each(begin if self.ranks.rank else lambda: None)

    def work(self, done: dict[str, list[int]]) -> list[str]:
        """Add the pieces that are not `done`, and return the shares that the first rank lacks."""
        finished, ranks = {number for pieces in done.values() for number in pieces}, self.ranks
        missing = [number for number in range(len(self.survey.digests)) if number not in finished]
        is_shown = self.kernel.progress and ranks.rank == 0
        with progress_bar("Features", total=len(missing), shown=is_shown, unit=" pieces") as bar:
            own = set(missing[ranks.rank :: ranks.size])
            ranks.work(self._added(own), lambda count: bar.update(count - bar.n))
        return [*done, *filter(None, ranks.each(lambda: self.journal.name)[1:])]

    def solved(self, shares: list[str]) -> dict[Kind, Solved]:
        """Solve for each kind, from the work of all processes."""
        self.journal.collect(shares)
        problem, found = self.survey.problem, {}
        errors = self.features.error(self.survey.unseen)
        for kind, regression in self.regressions.items():
            solution, *means = regression.solve()
            first = next(self.survey.pieces())
            require_signal(self.kernel, kind, solution.signal, first.x, first.targets)
            rank, error = len(solution.coefficients), errors[kind]
            details = {"n_components": rank, "centred_error": error} | (solution.details or {})
            note = (
                f"The {kind.upper()} is approximate: it has {rank:,} features. On samples that are "
                f"not among their landmarks, its centred error is {error:.1%}."
            )
            solution = solution._replace(details=details, note=note)
            found[kind] = Solved(
                lightened(solution, SAVED_ENTRIES) if problem.is_shared else solution, *means
            )
        if problem.is_shared or self.ranks.size > 1:
            return batches.map_tensors(Tensor.cpu, found)
        return found

    def _added(self, own: set[int]) -> Iterator[int]:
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
        diagonal = cache(
            partial(self.kernel.diagonal, piece.x, dtype=torch.float64, against=self.support)
        )
        for kind, features in self.features(piece.x).items():
            prior = (lambda kind=kind: getattr(diagonal(), kind)) if self.has_prior else None
            self.regressions[kind].add(piece, features, prior)

    def _pilots(self) -> dict[Kind, Tensor]:
        """Return the features of some rows, and refuse stored work that they do not agree with."""
        x = self.survey.landmarks
        rows = count_rows(x, self.kernel.output_positions(x)) / batches.count(x)
        found = self.features(batches.take(x, slice(math.ceil(_PILOT / rows))))
        pilots = {kind: own[:: math.ceil(len(own) / _PILOT)] for kind, own in found.items()}
        stored = self.journal.kept("rows", lambda: {k: v[:4] for k, v in pilots.items()}, True)
        for kind, pilot in pilots.items():
            now, before = pilot[:4], stored[kind]
            if now.shape != before.shape or (now - before).norm() > 1e-2 * before.norm():
                raise ValueError(
                    f"The features in {self.journal.folder} differ from what their kernel gives "
                    "now, so a rule has changed. Delete that folder."
                )
        return pilots


def _has_cheap_diagonal(kernel: Kernel, x: Inputs) -> bool:
    if kernel.output_positions(x) != () or batches.of(x).is_ragged:
        return False
    return 0 < kernel.cost(x).work <= _CHEAP_DIAGONAL * batches.count(x) ** 2


def _identity(kernel: Kernel, x: Inputs) -> object:
    steps = kernel.job(batches.take(x, slice(1)), None).program.in_order()
    places = {step: place for place, step in enumerate(steps)}
    return [(s.op, s.positions, [places[source] for source in s.inputs]) for s in steps]
