"""A fitted regressor as plain values and back: its samples and coefficients, but no factor."""

from typing import Any

import torch
from torch import Tensor, nn

from zoo.data import batches
from zoo.inference.predictor import costly_grams
from zoo.inference.regressor import KernelRegressor
from zoo.kernels.kernel import Kernel, Kernels
from zoo.kernels.program.priors import Priors
from zoo.kernels.sign import SignKernel
from zoo.kernels.tracing.trace import Trace

_FITTED = (
    *("ridge_", "penalty_", "dual_coef_", "intercept_", "solver_", "residual_"),
    *("has_channels_", "has_target_", "is_float64_", "columns_"),
)
_FORMAT_1 = {"penalty_": None, "is_float64_": False, "columns_": None}


def network_of(regressor: KernelRegressor) -> nn.Module | None:
    """The model whose twin it is, without the weights' values. A `SignKernel` has none."""
    regressor._require_unchanged()
    if type(regressor.kernel) is SignKernel:
        return None
    if not isinstance(regressor.kernel, Kernel):
        kind = "precomputed" if regressor.x_ is None else f"a {type(regressor.kernel).__name__}"
        raise ValueError(
            "Only a regressor with an exact twin or a SignKernel can be saved, and this one's "
            f"kernel is {kind}"
        )
    return regressor.kernel._trace.recording.model


def describe(regressor: KernelRegressor) -> dict[str, Any]:
    model, kernel = network_of(regressor), regressor.kernel
    x = batches.map_tensors(Tensor.detach, regressor.x_)
    options = regressor.get_params(deep=False)
    return {
        "kernel": {"delta": kernel.delta} if model is None else _describe_twin(kernel, model, x),
        "options": {k: _plain(v) for k, v in options.items() if k not in ("kernel", "store")},
        "fitted": {name: _plain(getattr(regressor, name)) for name in _FITTED},
        "samples": x.to_dict() if batches.is_clouds(x) else x,
        "are_clouds": batches.is_clouds(x),
        "grams": costly_grams(kernel, x, regressor.grams_),
    }


def build(saved: dict[str, Any], model: nn.Module | None) -> KernelRegressor:
    """`model` is changed to the mode and the frozen weights that the twin was made with."""
    options, x = saved["kernel"], saved["samples"]
    if saved["are_clouds"]:
        from torch_geometric.data import Data

        x = Data(**x)
    elif isinstance(x, dict):  # a grid's axes are a tuple
        x = {key: tuple(value) if isinstance(value, list) else value for key, value in x.items()}
    kernel = SignKernel(options["delta"]) if model is None else _twin(options, model, x)
    # Format 1 knew no calibration, and no file names a store's path.
    regressor = KernelRegressor(kernel, store=None, **{"calibrate": False} | saved["options"])
    fitted = _FORMAT_1 | saved["fitted"]
    grams = saved["grams"] and Kernels(*saved["grams"])
    return regressor._adopt(x_=x, grams_=grams, **{name: fitted[name] for name in _FITTED})


def _plain(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach() if value.ndim else value.item()


def _describe_twin(kernel: Kernel, model: nn.Module, x: Any) -> dict[str, Any]:
    priors = kernel._trace.priors
    stds = (None if std is None else float(std) for std in (priors.w_std, priors.b_std))
    return {
        "priors": [priors.parameterization, *stds],
        "weights": kernel._trace.described_weights(),
        "rank": kernel._trace.rank,
        "backend": "plain" if priors.is_differentiable else kernel._backend,
        "training": model.training,
        "frozen": [name for name, weight in model.named_parameters() if not weight.requires_grad],
        "probe": _probe(kernel, x),
    }


def _twin(options: dict[str, Any], model: nn.Module, x: Any) -> Kernel:
    model.train(options["training"])
    for name, weight in model.named_parameters():
        weight.requires_grad_(name not in options["frozen"])
    # The given model's values are not read. Version 1 took all weights for default and Gaussian.
    weights = options.get("weights", {})
    trace = Trace(model, Priors(*options["priors"]), options["rank"], weights=weights)
    kernel = Kernel(trace, options["backend"], progress=True)
    found, expected = _probe(kernel, x), options["probe"]
    if found.shape != expected.shape or not found.allclose(expected, rtol=1e-4, atol=0):
        raise ValueError(
            f"The twin was fitted with another kernel than this {type(model).__name__}'s. "
            "Pass the model that it was made of."
        )
    return kernel


@torch.no_grad()
def _probe(kernel: Kernel, x: Any) -> Tensor:
    """A twin has no weights whose shapes would tell a wrong model. A few of its entries do."""
    return torch.stack(kernel.diagonal(batches.take(x, slice(2)), dtype=torch.float64))
