"""Which method solves a Gram matrix, and what it costs."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, get_args

import torch
from torch import Tensor

from zoo.data import batches
from zoo.errors import require_positive
from zoo.inference.cholesky import factor_bytes, inverse_by_panels
from zoo.inference.iterative import Centred, Iterative, preconditioner_rank
from zoo.inference.nystrom import landmarks_among
from zoo.kernels.gram.store.estimate import duration
from zoo.kernels.gram.store.store import GramStore, Pairs, gram_matrices
from zoo.kernels.gram.structured import DenseGram, Gram, Inverse, ModalGram
from zoo.kernels.kernel import Kernel, Kernels
from zoo.runtime.memory import free_bytes, require_memory
from zoo.runtime.ranks import Ranks

Method = Literal["auto", "cholesky", "cg", "nystrom"]


@dataclass(frozen=True)
class Solver:
    """`tolerance` is that of "cg", and `landmarks` the rank of "nystrom" and of "cg"'s helper."""

    method: Method = "auto"
    tolerance: float = 1e-6
    landmarks: int = 4096

    def __post_init__(self) -> None:
        if self.method not in get_args(Method):
            raise ValueError(f"solver must be one of {get_args(Method)}, not {self.method!r}")
        if not 0 < self.tolerance < 1:
            raise ValueError(f"tolerance must be above 0 and below 1, not {self.tolerance}")
        require_positive(landmarks=self.landmarks)

    @property
    def is_approximate(self) -> bool:
        return self.method == "nystrom"

    def support(self, kernel: Kernel, x: Any) -> Any:
        """The samples that predictions need the kernel to: x itself, unless approximate."""
        if not self.is_approximate:
            return x
        if kernel.output_positions(x) != ():
            raise ValueError("solver='nystrom' takes a model whose outputs have no positions")
        picked = landmarks_among(batches.count(x), self.landmarks).tolist()
        return batches.join([batches.take(x, slice(at, at + 1)) for at in picked])

    def entries(self, count: int, others: int) -> int:
        """Of the kernel, to fit so many samples and predict so many others."""
        if self.is_approximate:
            return min(count, self.landmarks) * (count + others)
        return count * (count + 1) // 2 + count * others

    def matrices(
        self,
        kernel: Kernel,
        x: Any,
        support: Any,
        others: Pairs,
        store: GramStore | None,
        leave_one_out: bool,
    ) -> list[Kernels]:
        """From x to its support, and then of the `others`. What cannot be solved is not begun."""
        rows, device = batches.count(x), batches.values_of(x).device
        if kernel.output_positions(x) != ():
            rows, leave_one_out = kernel.cost(x).rows, False
        if store is None:
            what = f"Solving a {rows:,} by {rows:,} Gram matrix without a store"
            require_memory(self._held_bytes(rows, leave_one_out), device, what)
        else:
            Ranks(store.distributed).first(partial(self.require_memory, rows, device))
        pairs = [(x, None if support is x else support), *others]
        return gram_matrices(kernel, pairs, store, partial(self._cost, rows, device))

    def inverses(self, gram: Gram, centre: bool) -> tuple[str, Callable[[Any], Inverse | None]]:
        """The method that is used, and its inverse for each noise.

        With `centre`, conjugate gradients invert the centred matrix.
        """
        if isinstance(gram, ModalGram):
            return "modes", gram.inverse
        is_held = isinstance(gram, DenseGram)
        if is_held and self.method != "cg":
            return "cholesky", gram.inverse
        method = self.require_memory(gram.shape[0], gram.device)
        if method == "cholesky":
            return method, partial(inverse_by_panels, gram)
        matrix = gram.dense() if is_held else gram
        iterative = Iterative(Centred(matrix) if centre else matrix, self.tolerance, self.landmarks)
        return method, iterative.inverse

    def require_memory(self, rows: int, device: torch.device) -> str:
        """For a stored matrix. It gives the method that fits."""
        method = self.method
        if method == "auto":
            method = "cholesky" if factor_bytes(rows) < 0.9 * free_bytes(device) else "cg"
        require_memory(self._bytes(method, rows), device, f"Solving {rows:,} rows by {method!r}")
        return method

    def _cost(self, rows: int, device: torch.device) -> str:
        """Of one solve of a stored matrix, in words."""
        method = self.require_memory(rows, device)
        rank = min(self.landmarks, rows)
        operations = rows**3 / 3 if method == "cholesky" else 4 * rows * rank**2 + 20 * rank**3
        steps = ", then a pass over the tiles for each step," * (method == "cg")
        return (
            f"Each solve by {method!r} takes about {duration(operations / _speed(device))}{steps} "
            f"and {self._bytes(method, rows) / 1e9:,.1f} GB more memory."
        )

    def fits_without_store(self, rows: int, device: torch.device, leave_one_out: bool) -> bool:
        return self._held_bytes(rows, leave_one_out) <= free_bytes(device)

    def _held_bytes(self, rows: int, leave_one_out: bool) -> int:
        """Both Gram matrices, and a factor or an eigendecomposition with its workspace."""
        if self.is_approximate:
            return 16 * rows * min(self.landmarks, rows) + self._bytes(self.method, rows)
        return (6 if leave_one_out else 4) * 8 * rows**2

    def _bytes(self, method: str, rows: int) -> int:
        if method == "cholesky":
            return factor_bytes(rows)
        if method == "nystrom":
            return 8 * 8 * min(self.landmarks, rows) ** 2
        rank = preconditioner_rank(rows, self.landmarks)
        return 8 * rank * (rows + 8 * rank)


def _speed(device: torch.device) -> float:
    """Operations a second, in float64."""
    side = 4096 if device.type == "cuda" else 1024
    matrix: Tensor = torch.ones(side, side, dtype=torch.float64, device=device)
    for _ in range(2):  # the first warms up
        start = time.perf_counter()
        (matrix @ matrix)[0, 0].item()
    return 2 * side**3 / (time.perf_counter() - start)
