"""A fitted regressor as plain values and back: its samples and coefficients, but no factor."""

from typing import Any

from torch import Tensor, nn

from zoo.data import batches
from zoo.inference.posterior import Solution
from zoo.inference.regressor import KernelRegressor
from zoo.kernels.exact import ExactKernel
from zoo.kernels.kernel import Kernels
from zoo.kernels.sampling.monte_carlo import MonteCarloKernel
from zoo.kernels.sign import SignKernel

# The keys of a file, each with its field of `Solution` or its argument of `KernelRegressor.adopt`.
_SOLUTION = {
    "ridge_": "ridge",
    "penalty_": "penalty",
    "dual_coef_": "coefficients",
    "intercept_": "intercept",
    "solver_": "method",
    "residual_": "residual",
    "has_target_": "has_target",
    "state_": "state",
    "details_": "details",
}
_LAYOUT = "has_channels_", "is_float64_", "columns_"
_OPTIONAL = "state_", "details_"
_ABSENT = {
    "penalty_": None,
    "state_": None,
    "details_": None,
    "is_float64_": False,
    "columns_": None,
}


def network_of(regressor: KernelRegressor) -> nn.Module | None:
    """Return the model whose twin it is, without the weights' values. A `SignKernel` has none."""
    regressor.require_unchanged()
    if regressor.x_ is None:
        raise ValueError(
            "Only a regressor with a twin or a SignKernel can be saved, and this one's "
            "kernel is precomputed"
        )
    return regressor.kernel.network()


def describe(regressor: KernelRegressor) -> dict[str, Any]:
    """Return the tensors and plain values that a file holds of a fitted regressor."""
    network_of(regressor)  # which refuses one that is stale or precomputed
    expansion = regressor.expansion_
    solution = expansion.saved()
    fitted = {key: getattr(solution, field) for key, field in _SOLUTION.items()}
    fitted |= {key: getattr(regressor, key) for key in _LAYOUT}
    x = batches.map_tensors(Tensor.detach, regressor.x_)
    options = regressor.get_params(deep=False)
    return {
        "kernel": expansion.kernel.state(None if expansion.probed is None else x),
        "options": {k: _plain(v) for k, v in options.items() if k not in ("kernel", "store")},
        "fitted": {k: _plain(v) for k, v in fitted.items() if k not in _OPTIONAL or v is not None},
        "samples": batches.of(x).plain(),
        "are_clouds": batches.of(x).is_ragged,
        "grams": expansion.costly_grams(),
    }


def build(saved: dict[str, Any], model: nn.Module | None) -> KernelRegressor:
    """Restore what `describe` gave. `model` is changed to the mode that the twin was made with."""
    options, x = saved["kernel"], saved["samples"]
    if saved["are_clouds"]:
        from torch_geometric.data import Data

        x = Data(**x)
    elif isinstance(x, dict):  # a grid's axes are a tuple
        x = {key: tuple(value) if isinstance(value, list) else value for key, value in x.items()}
    twin = MonteCarloKernel if options.get("method") == "monte_carlo" else ExactKernel
    kernel = SignKernel(**options) if model is None else twin.from_state(options, model, x)
    # Format 1 knew no calibration, and no file names a store's path.
    regressor = KernelRegressor(kernel, store=None, **{"calibrate": False} | saved["options"])
    fitted = _ABSENT | saved["fitted"]
    grams = saved["grams"] and Kernels(*saved["grams"])
    fields = {field: fitted[key] for key, field in _SOLUTION.items()}
    solution = Solution(**fields, has_intercept=regressor.fit_intercept)
    solver = regressor.chosen_solver(solution.method)
    expansion = solver.expansion(kernel, regressor.kind, solution, x, grams)
    return regressor.adopt(expansion, *(fitted[key] for key in _LAYOUT))


def _plain(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach() if value.ndim else value.item()
