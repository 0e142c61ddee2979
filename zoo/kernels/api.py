"""`zoo.infinite_width`."""

from collections.abc import Callable

from torch import Tensor, nn

from zoo.errors import NoTwinError, require_positive
from zoo.kernels.exact import Backend, ExactKernel
from zoo.kernels.finite.monte_carlo import MonteCarloKernel
from zoo.kernels.kernel import Kernel, Method
from zoo.kernels.program.priors import Priors
from zoo.kernels.tracing.trace import Trace
from zoo.layers.gaussian import Parameterization


def infinite_width(
    model: nn.Module | Callable[[], nn.Module],
    parameterization: Parameterization | None = None,
    w_std: float | Tensor | None = None,
    b_std: float | Tensor | None = None,
    *,
    method: Method = "exact",
    samples: int = 32,
    seed: int = 0,
    rank: int | None = None,
    assume_wide: bool = False,
    backend: Backend = "auto",
    progress: bool = True,
) -> Kernel:
    """Return a model's twin: its NNGP and its NTK in the limit where every hidden layer is wide.

    Over random initial weights w, the NNGP is E[f(x) f(x')] and the NTK is
    E[df(x)/dw . df(x')/dw], for each output f (Lee et al., 2018; Jacot et al., 2018).

    Without options it describes the model as it was initialised: each layer's distribution is
    read from its weights. Each of the first three options replaces that setting in every layer,
    makes the weights Gaussian, and gives the twin of `parameterize(model, ...)`.

    Args:
        model: Traced with `torch.fx`, and left unchanged. For "monte_carlo", a function that
            builds a new one.
        parameterization: "standard" or "ntk".
        w_std: The weights' standard deviation, times the root of their fan-in. The kernels are
            differentiable in a tensor.
        b_std: The biases' standard deviation, as a number or a tensor.
        method: "exact" rules, or the "monte_carlo" mean over random networks of the given width.
        samples: The number of random networks in a Monte Carlo mean.
        seed: The seed of those networks.
        rank: Approximate each continuous convolution's kernel MLP at this rank, which is faster
            than the sum over all pairs of edges. `approximation_error` measures what it costs.
        assume_wide: Take a narrow hidden layer to widen too, and do not refuse it.
        backend: "plain" torch, the "fused" code (Numba's on the CPU, Triton's on CUDA), or
            whichever is faster.
        progress: Show a bar for work that takes more than two seconds.

    Returns:
        A kernel. For samples `[n1, ...]` and `[n2, ...]`, `kernel(x1, x2)` has `nngp` and `ntk`,
        each `[n1, n2]`. `kernel.method` says how they are found.

    Raises:
        NoTwinError: The model has a part without an exact rule, which the message names. Or no
            initialisation explains its weights, and `w_std` and `b_std` do not replace them.

    Example:
        >>> kernel = zoo.infinite_width(zoo.models.MLP(4, 1))
        >>> kernel(torch.randn(5, 4), torch.randn(3, 4)).ntk.shape
        torch.Size([5, 3])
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
        return ExactKernel(Trace(model, priors, rank, assume_wide), backend, progress)
    except NoTwinError as error:
        error.add_note("infinite_width(build_model, method='monte_carlo') estimates the kernels.")
        raise
