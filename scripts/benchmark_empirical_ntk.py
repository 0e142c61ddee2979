"""`zoo.empirical_ntk` against the contraction of Jacobians from `torch.func`, in one run."""

import time
from collections.abc import Callable

import torch
from torch import Tensor, nn

import zoo


def by_jacobians(model: nn.Module, x: Tensor) -> Tensor:
    """One Jacobian serves both sides, and only matching outputs are contracted."""
    weights = {name: weight.detach() for name, weight in model.named_parameters()}

    def output(weights: dict[str, Tensor], sample: Tensor) -> Tensor:
        return torch.func.functional_call(model, weights, sample[None])[0]

    jacobians = torch.vmap(torch.func.jacrev(output), (None, 0))(weights, x).values()
    outputs = next(iter(jacobians)).shape[1]
    return sum(rows @ rows.T for rows in (j.flatten(1) for j in jacobians)) / outputs


def best_time(method: Callable[[nn.Module, Tensor], Tensor], model: nn.Module, x: Tensor) -> float:
    seconds = []
    for _ in range(3):
        start = time.process_time()
        method(model, x)
        seconds.append(time.process_time() - start)
    return min(seconds)


def main() -> None:
    torch.manual_seed(0)
    cases = {
        "MLP of width 512, 1 output": (zoo.models.MLP(512, 1, 512), (256, 512)),
        "MLP of width 512, 10 outputs": (zoo.models.MLP(64, 10, 512), (256, 64)),
        "ConvNet of width 32, 1 output": (zoo.models.ConvNet((3, 32, 32), 1, 32), (256, 3, 32, 32)),
        "ConvNet of width 64, 10 outputs": (zoo.models.ConvNet((1, 8, 8), 10, 64), (256, 1, 8, 8)),
        "ConvNet of width 32, 10 outputs": (
            zoo.models.ConvNet((3, 32, 32), 10, 32),
            (128, 3, 32, 32),
        ),
        "Pooled ConvNet of width 128, 10 outputs": (
            zoo.models.ConvNet((3, 16, 16), 10, 128, depth=4, pool_every=1),
            (64, 3, 16, 16),
        ),
    }
    for name, (model, shape) in cases.items():
        x = torch.randn(shape)
        truth = by_jacobians(model, x)
        difference = (zoo.empirical_ntk(model, x) - truth).abs().max() / truth.abs().max()
        ours, theirs = (best_time(method, model, x) for method in (zoo.empirical_ntk, by_jacobians))
        print(
            f"{name}, {len(x)} inputs: {theirs:.3f} s against our {ours:.3f}, "
            f"{theirs / ours:.1f} times as fast. The results differ by {difference:.0e}."
        )


if __name__ == "__main__":
    main()
