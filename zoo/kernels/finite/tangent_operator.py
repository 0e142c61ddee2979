"""A finite network's NTK as an operator, whose matrix is never formed."""

import math

import torch
from torch import Tensor, nn

from zoo.data import batches
from zoo.data.batches import Inputs
from zoo.errors import require_positive
from zoo.kernels.finite.empirical import TangentKernels, differentiating
from zoo.kernels.finite.gradients import Gradients
from zoo.kernels.finite.jacobian import Network
from zoo.kernels.finite.modes import Replica
from zoo.kernels.gram.krylov import Lanczos, Product, top_eigenpairs
from zoo.kernels.gram.structured import Gram
from zoo.kernels.inputs import as_input, as_tensor
from zoo.runtime.memory import require_memory
from zoo.runtime.progress import progress_bar

_BATCH_BYTES = 2**25  # of a batch's graph: few enough to stay near the cache
_STEPS = 500  # of one Lanczos basis, after which a solve starts again from its residual
_DIAGONAL_SAMPLES = 16


class TangentOperator(Gram):
    """The NTK J J^T of any module, trained or not, where J is the outputs' Jacobian in the weights.

    It has a row for each output of each sample, in the order of `model(x).flatten()`. A product
    takes one backward and one forward pass over the samples, batch by batch, so its time is linear
    in their number. The model's mode counts as in `empirical_ntk`: with BatchNorm in training mode,
    all samples are one batch.

    Args:
        model: Any module that returns one tensor. It is left as it was, and later changes of its
            trainable weights do not reach the operator.
        x: The samples, `[n, ...]`.

    Attributes:
        output_shape: That of `model(x)`.

    Example:
        >>> ntk = zoo.TangentOperator(nn.Linear(4, 2), torch.randn(100, 4))
        >>> values, vectors = ntk.eigh(3)
        >>> ntk.shape, (ntk @ torch.ones(100, 2)).shape, vectors.shape
        ((200, 200), torch.Size([100, 2]), torch.Size([200, 3]))
    """

    @differentiating()
    def __init__(self, model: nn.Module, x: Inputs) -> None:
        self._x = x = as_input(x, "x")
        replica, count = Replica(model, x), batches.count(x)
        gradients = Gradients(replica, replica.example, replica.takes_statistics)
        self._network = Network(replica)
        size = max(_BATCH_BYTES // gradients.graph_bytes(1), 1)
        if gradients.is_coupled:
            what = f"One batch of {count:,} samples that depend on each other"
            remedy = "Use fewer samples, or call model.eval()."
            require_memory(2 * gradients.graph_bytes(count), self.device, what, remedy)
        # Batches of even size, since a `squeeze()` takes the batch axis off a last single sample.
        size = count if gradients.is_coupled else math.ceil(count / max(count // size, 1))
        self._batches = list(batches.split(x, size))
        shapes = [self._network(self._network.start, part).shape for part in self._batches]
        self._sizes = [shape.numel() for shape in shapes]
        is_joined = len(shapes) > 1
        self.output_shape = (
            (sum(self._sizes) // shapes[0][1:].numel(), *shapes[0][1:])
            if is_joined
            else tuple(shapes[0])
        )
        dtype = torch.promote_types(self._network.start.dtype, torch.float32)
        self._like = torch.empty(sum(self._sizes), dtype=dtype, device=self.device)
        self._require_transposes(batches.take(x, slice(3)))

    @property
    def shape(self) -> tuple[int, int]:
        return len(self._like), len(self._like)

    @property
    def device(self) -> torch.device:
        return self._network.start.device

    def __matmul__(self, v: Tensor) -> Tensor:
        """Return K v, for v shaped as the model's output, as `[rows]` or as `[rows, columns]`."""
        v = as_tensor(v, "v")
        return self._times(self._columns(v, "v")).reshape(v.shape)

    def eigh(self, k: int, tolerance: float = 1e-3) -> tuple[Tensor, Tensor]:
        """Return the k largest eigenvalues, `[k]` in falling order, and their vectors, `[rows, k]`.

        Args:
            k: The number of pairs.
            tolerance: The largest |K v - lambda v| / lambda, which bounds lambda's relative error.
        """
        require_positive(k=k)
        if k > self.shape[0]:
            raise ValueError(f"k is {k}, but the NTK has only {self.shape[0]} rows")
        return top_eigenpairs(self._times, k, self._like, tolerance)

    def solve(self, y: Tensor, ridge: float, tolerance: float = 1e-4) -> Tensor:
        """Return (K + ridge I)^-1 y, in the shape of y.

        Args:
            y: Shaped as the model's output, as `[rows]` or as `[rows, columns]`.
            ridge: The absolute penalty. `eigh(1)` gives a scale for it.
            tolerance: The largest |(K + ridge I) solution - y| / |y| of a column.

        Raises:
            ArithmeticError: Rounding keeps the residual above the tolerance.
        """
        if not 0 <= ridge < math.inf:
            raise ValueError(f"ridge must be finite and not negative, not {ridge}")
        y = as_tensor(y, "y")
        with progress_bar("Finite NTK", unit=" products") as bar:

            def times(v: Tensor) -> Tensor:
                bar.update()
                return self._product(v)

            solved = [_refined(times, b, ridge, tolerance) for b in self._columns(y, "y").T]
        return torch.stack(solved, 1).reshape(y.shape)

    def dense(self) -> Tensor:
        """Return the matrix, `[rows, rows]`."""
        return self._blocks(self._x).transpose(1, 2).reshape(self.shape)

    def diagonal(self) -> Tensor:
        """Return the matrix's diagonal, `[rows]`."""
        blocks = map(self._blocks, batches.split(self._x, _DIAGONAL_SAMPLES))
        return torch.cat([torch.einsum("iikk->ik", block).flatten() for block in blocks])

    @differentiating()
    def _blocks(self, x: Inputs) -> Tensor:
        replica = Replica(self._network.module(self._network.start).get_submodule("model"), x)
        return TangentKernels(replica).between([x], self._x, block=True)[0]

    def _require_transposes(self, x: Inputs) -> None:
        """Check u . J J^T u = |J^T u|^2, since a derivative that torch lacks may count as zero."""
        network, seeded = self._network, torch.Generator().manual_seed(0)
        output = network(network.start, x)
        u = torch.randn(output.shape, generator=seeded).to(output)
        direction = network.gradient(network.start, [x], lambda y, _: (y * u).sum())[1]
        image, square = network.pushed(network.start, direction)(x), direction.double().norm() ** 2
        if (
            not ((image * u).double().sum() - square).abs()
            <= torch.finfo(u.dtype).eps ** 0.4 * square
        ):
            raise ValueError(
                "The model's gradients are not finite, or one of its operations has neither a "
                "forward-mode derivative nor a second backward pass. Give its autograd.Function a "
                "jvp, or form the matrix with zoo.empirical_ntk."
            )

    def _columns(self, v: Tensor, name: str) -> Tensor:
        rows = self.shape[0]
        if v.shape != self.output_shape and (v.ndim not in (1, 2) or len(v) != rows):
            raise ValueError(
                f"{name} must have the shape {list(self.output_shape)} of the model's output, or "
                f"[{rows}], or [{rows}, columns], but has {list(v.shape)}"
            )
        return as_input(v.detach().reshape(rows, -1).to(self._like), name)

    def _times(self, y: Tensor) -> Tensor:
        return torch.stack([self._product(column) for column in y.T], 1)

    @differentiating()
    def _product(self, v: Tensor) -> Tensor:
        network, parts = self._network, v.clone().split(self._sizes)

        def along(output: Tensor, number: int) -> Tensor:
            return output.flatten().to(v) @ parts[number]

        direction = network.gradient(network.start, self._batches, along)[1]
        images = map(network.pushed(network.start, direction), self._batches)
        return torch.cat([image.detach().flatten() for image in images]).to(v)


def _refined(times: Product, y: Tensor, ridge: float, tolerance: float) -> Tensor:
    """Solve for what each solution leaves, until the true residual is within the tolerance."""
    solution, residual, goal = torch.zeros_like(y), y, tolerance * y.norm().item()
    while (size := residual.norm().item()) > goal:
        lanczos = Lanczos(times, residual, _STEPS)
        solution = solution + lanczos.vector(lanczos.solve(ridge, goal / size / 2)[0])
        residual = y - times(solution) - ridge * solution
        if not residual.norm() <= max(0.9 * size, goal):
            raise ArithmeticError(
                f"The solve has stalled at a relative residual of {size / y.norm():.1e}. Raise the "
                "ridge or the tolerance, or give the model in float64."
            )
    return solution
