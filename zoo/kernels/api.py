"""`zoo.infinite_width`."""

from collections.abc import Callable
from typing import Any, Literal

from torch import Tensor, nn

from zoo.errors import NoTwinError, require_positive
from zoo.kernels.finite.monte_carlo import MonteCarloKernel
from zoo.kernels.kernel import Backend, Kernel
from zoo.kernels.program.priors import Priors
from zoo.kernels.tracing.trace import Trace
from zoo.layers.gaussian import Parameterization


def infinite_width(
    model: nn.Module | Callable[[], nn.Module],
    parameterization: Parameterization | None = None,
    w_std: float | Tensor | None = None,
    b_std: float | Tensor | None = None,
    *,
    method: Literal["exact", "monte_carlo"] = "exact",
    samples: int = 32,
    seed: int = 0,
    rank: int | None = None,
    assume_wide: bool = False,
    backend: Backend = "auto",
    progress: bool = True,
) -> Any:
    """The model's NNGP and NTK as every hidden layer widens.

    Without options it describes the model as it was initialised: each layer's distribution is
    read from its weights. Each of the first three options replaces that setting in every layer,
    makes the weights Gaussian, and gives the twin of `parameterize(model, ...)`.

    Args:
        model: Traced with `torch.fx`, and left unchanged. For "monte_carlo", a function that
            builds a new one.
        parameterization: "standard" or "ntk".
        w_std: Deviation of the weights, times the root of their fan-in. The kernels are
            differentiable in a tensor.
        b_std: Deviation of the biases, likewise.
        method: "exact" rules, or the "monte_carlo" mean over random networks of the given width.
        samples: Networks in that mean.
        seed: Seed of those networks.
        rank: Approximate each continuous convolution's kernel MLP at this rank, which is faster
            than the sum over all pairs of edges. `approximation_error` measures what it costs.
        assume_wide: Take a narrow hidden layer to widen too, and do not refuse it.
        backend: "plain" torch, the "fused" code (Numba's on the CPU, Triton's on CUDA), or
            whichever is faster.
        progress: Show a bar for work that takes more than two seconds.

    Raises:
        NoTwinError: The model has a part without an exact rule, which the message names. Or no
            initialisation explains its weights, and `w_std` and `b_std` do not replace them.
    """
    priors = Priors(parameterization, w_std, b_std)
    if method == "monte_carlo":
        return MonteCarloKernel(model, priors, samples, seed, progress)
    if method != "exact":
        raise ValueError(f"method must be 'exact' or 'monte_carlo', not {method!r}")
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"model must be a torch.nn.Module, not {type(model).__name__}. A function that builds "
            "one goes with method='monte_carlo'."
        )
    if rank is not None:
        require_positive(rank=rank)
    try:
        return Kernel(Trace(model, priors, rank, assume_wide), backend, progress)
    except NoTwinError as error:
        error.add_note("infinite_width(build_model, method='monte_carlo') estimates the kernels.")
        raise
