"""The solvers that join all batches, and work on their Gram matrix in memory or in a store."""

import time
from abc import abstractmethod
from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import ClassVar

import torch
from torch import Tensor

from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.errors import NoTwinError
from zoo.inference.checks import require_graph, require_signal, wants_gradient
from zoo.inference.memo import Memo
from zoo.inference.posterior import SAVED_ROWS, Expansion, Solution, means_of, to_rows
from zoo.inference.problem import Estimate, Example, Problem, Workload, joined
from zoo.inference.ridge import Validation, by_rollouts
from zoo.inference.solvers.base import Fit, Solver
from zoo.kernels.gram.store.store import GramStore, Pairs, gram_matrices
from zoo.kernels.gram.structured import DenseGram, Gram, ModalGram
from zoo.kernels.kernel import Kernel, Kernels, Kind
from zoo.runtime.core_speed import FLOAT64_SPEED
from zoo.runtime.memory import free_bytes, require_memory
from zoo.runtime.progress import duration
from zoo.runtime.ranks import Ranks

_ENTRY_BYTES = 8  # of a store, at least: both kernels, in float32
_WEIGHTS = "solver={!r} takes neither class weights nor augmented copies. Use solver='features'."


class GramExpansion(Expansion):
    """A store holds the kernel from new samples to the support too."""

    def designs(self, x: Inputs, store: GramStore | None) -> Iterable[Kernels]:
        if store is None or wants_gradient(self.sources(x)):
            return super().designs(x, store)
        return gram_matrices(self.kernel, [(x, self.support)], store)


class GramSolver(Solver):
    """A subclass solves one matrix, and says what that takes."""

    passes: ClassVar[str] = ""
    """Words on the work that `operations` leaves out."""
    searched: ClassVar[int] = 1
    """About the number of solves that choosing the ridge costs."""

    @abstractmethod
    def solve(
        self, gram: Tensor | Gram, y: Tensor, problem: Problem, validation: Validation | None
    ) -> Solution:
        """Fit y, `[rows, outputs]`, given the kernel from the training samples to the support."""

    @abstractmethod
    def solve_bytes(self, rows: int) -> int:
        """Return the memory of solving a stored matrix."""

    @abstractmethod
    def held_bytes(self, rows: int, leave_one_out: bool) -> int:
        """Return the memory of both matrices and their solve, without a store."""

    def operations(self, rows: int) -> float:
        """Return the arithmetic of one solve. By default it is that of Nystrom's features."""
        rank = min(self.options.landmarks, rows)
        return 4 * rows * rank**2 + 20 * rank**3

    def support(self, kernel: Kernel, x: Inputs) -> Inputs:
        """Return the training samples that predictions need the kernel to."""
        return x

    def stand_in(self, rows: int, device: torch.device) -> "GramSolver":
        """Return the solver that takes a stored matrix of this size."""
        return self

    def fit(self, problem: Problem) -> Fit:
        if problem.class_weights is not None or problem.copies:
            raise ValueError(_WEIGHTS.format(self.name))
        inputs, targets = zip(*(_joined(s, problem.is_shared) for s in problem.splits), strict=True)
        kernel, x, y, store = problem.kernel, inputs[0], to_rows(targets[0]), problem.store
        self._require_matrices(kernel, x, store is not None)
        support = self.support(kernel, x)
        others = [(other, support) for other in inputs[1:]]
        leave_one_out = problem.chooses_ridge and not problem.validation
        own, *crosses = self.matrices(
            kernel, x, support, others, store, leave_one_out, problem.memo
        )
        own = _checked(own, problem, x, y)
        if problem.weights is not None and kernel.output_positions(x) != ():
            sizes = torch.tensor(own.ntk.rows, device=y.device)
            problem = replace(problem, weights=problem.weights.repeat_interleave(sizes))

        def solved(kind: Kind) -> Solution:
            held = (getattr(crosses[0], kind), to_rows(targets[1])) if problem.validation else None
            solution = self.solve(getattr(own, kind), y, problem, held)
            require_signal(kernel, kind, solution.signal, x, y)
            if (error := problem.rollout_error) is None or not problem.chooses_ridge:
                return solution

            def at(ridge: float) -> Solution:
                if ridge == solution.ridge:
                    return solution
                return self.solve(getattr(own, kind), y, replace(problem, ridge=ridge), None)

            def judged(ridge: float) -> float:
                return error(self.expansion(kernel, kind, at(ridge), support))

            return at(by_rollouts(solution.ridge, judged))

        def solved_for_all() -> tuple[dict[Kind, Solution], list[dict[Kind, Tensor]]]:
            solutions = {kind: solved(kind).portable() for kind in problem.kinds}
            shapes = (target.shape[2:] for target in targets)
            return solutions, list(map(partial(means_of, solutions), [own, *crosses], shapes))

        if problem.is_shared:
            solutions, means = Ranks(store is not None and store.distributed).first(solved_for_all)
        else:
            solutions, means = {kind: solved(kind) for kind in problem.kinds}, []
        kept = None if self.is_approximate or (problem.is_shared and len(y) > SAVED_ROWS) else own
        found = {k: self.expansion(kernel, k, s, support, kept) for k, s in solutions.items()}
        return Fit(found, means)

    def matrices(
        self,
        kernel: Kernel,
        x: Inputs,
        support: Inputs,
        others: Pairs,
        store: GramStore | None,
        leave_one_out: bool,
        memo: Memo | None = None,
    ) -> list[Kernels]:
        """Return those of x and its support, then the `others`, unless they cannot be solved."""
        rows, device = batches.count(x), batches.values_of(x).device
        if kernel.output_positions(x) != ():
            rows, leave_one_out = kernel.cost(x).rows, False
        if store is None:
            what = f"Solving a {rows:,} by {rows:,} Gram matrix without a store"
            require_memory(self.held_bytes(rows, leave_one_out), device, what)
        else:
            Ranks(store.distributed).first(partial(self.fitting, rows, device))
        pairs = [(x, None if support is x else support), *others]
        estimate = partial(self._estimate, rows, device)
        compute = partial(gram_matrices, kernel, store=store, afterwards=estimate)
        return memo.matrices(pairs, compute) if memo else compute(pairs)

    def fitting(self, rows: int, device: torch.device) -> "GramSolver":
        """Return the `stand_in` for a stored matrix, and refuse one that does not fit in memory."""
        solver = self.stand_in(rows, device)
        require_memory(
            solver.solve_bytes(rows), device, f"Solving {rows:,} rows by {solver.name!r}"
        )
        return solver

    def estimate(self, workload: Workload) -> Estimate:
        count, cost = batches.count(workload.x), workload.kernel.cost(workload.x)
        rows = workload.samples * cost.rows // count
        entries = self.entries(workload.samples, workload.others)
        seconds = cost.work / count**2 * entries / 1e9
        solves = len(workload.kinds) * (self.searched if workload.chooses_ridge else 1)
        seconds += solves * self.operations(rows) / FLOAT64_SPEED
        if not workload.has_store:
            return Estimate(seconds, self.held_bytes(rows, workload.chooses_ridge))
        # A store holds a matrix between positions too, but it is solved in memory.
        is_tiled = rows == workload.samples
        solver = self.stand_in(rows, workload.device)
        memory = solver.solve_bytes(rows) if is_tiled else self.held_bytes(rows, False)
        return Estimate(seconds, memory, _ENTRY_BYTES * entries * (rows // workload.samples) ** 2)

    def require(self, workload: Workload) -> None:
        if workload.is_weighted or workload.copies:
            raise ValueError(_WEIGHTS.format(self.name))
        self._require_matrices(workload.kernel, workload.x, workload.has_store)
        self.support(workload.kernel, workload.x)
        self.fitting(workload.samples, workload.device)

    def _require_matrices(self, kernel: Kernel, x: Inputs, is_stored: bool) -> None:
        if kernel.method == "monte_carlo" and (is_stored or kernel.output_positions(x) != ()):
            raise NoTwinError(
                f"solver={self.name!r} takes a monte_carlo twin only in memory, and for outputs "
                "without positions. Use solver='features'."
            )

    def fits_without_store(self, rows: int, device: torch.device, leave_one_out: bool) -> bool:
        return self.held_bytes(rows, leave_one_out) <= free_bytes(device)

    def _estimate(self, rows: int, device: torch.device) -> str:
        solver = self.fitting(rows, device)
        length = duration(solver.operations(rows) / _speed(device))
        return (
            f"Each solve by {solver.name!r} takes about {length}{solver.passes} "
            f"and {solver.solve_bytes(rows) / 1e9:,.1f} GB more memory."
        )


def _checked(grams: Kernels, problem: Problem, x: Inputs, y: Tensor) -> Kernels:
    """Refuse matrices that fit neither the targets nor the gradients that are wanted."""
    used = [getattr(grams, kind) for kind in problem.kinds]
    require_graph([*batches.tensors_of(x), *problem.kernel.settings().values()], used)
    if len(y) != (rows := grams.ntk.shape[0]):
        raise ValueError(f"y has {len(y)} rows for {rows} output points")
    if isinstance(grams.ntk, ModalGram) and wants_gradient([*used, problem.ridge, problem.noise]):
        return Kernels(*(DenseGram(k.dense(), k.rows, k.rows) for k in grams))
    return grams


def _joined(examples: Iterable[Example], is_loaded: bool) -> Example:
    """Joining also drops what a loader adds to clouds. A user's own batch stays as it is."""
    first, *others = examples
    return joined([first, *others]) if is_loaded or others else (first[0], first[1].double())


def _speed(device: torch.device) -> float:
    """Operations a second, in float64."""
    side = 4096 if device.type == "cuda" else 1024
    matrix: Tensor = torch.ones(side, side, dtype=torch.float64, device=device)
    for _ in range(2):  # the first warms up
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
    return 2 * side**3 / (time.perf_counter() - start)
