"""A fitted regressor as plain values and back: its samples and coefficients, but no factor."""

from typing import Any

from torch import Tensor, nn

from zoo.data import batches
from zoo.inference.predictor import costly_grams
from zoo.inference.regressor import KernelRegressor
from zoo.kernels.exact import ExactKernel
from zoo.kernels.kernel import Kernels
from zoo.kernels.sign import SignKernel

_FITTED = (
    *("ridge_", "penalty_", "dual_coef_", "intercept_", "solver_", "residual_"),
    *("has_channels_", "has_target_", "is_float64_", "columns_"),
)
_FORMAT_1 = {"penalty_": None, "is_float64_": False, "columns_": None}


def network_of(regressor: KernelRegressor) -> nn.Module | None:
    """The model whose twin it is, without the weights' values. A `SignKernel` has none."""
    regressor._require_unchanged()
    if regressor.x_ is None:
        raise ValueError(
            "Only a regressor with an exact twin or a SignKernel can be saved, and this one's "
            "kernel is precomputed"
        )
    return regressor.kernel.network()


def describe(regressor: KernelRegressor) -> dict[str, Any]:
    network_of(regressor)
    kernel = regressor.kernel
    x = batches.map_tensors(Tensor.detach, regressor.x_)
    options = regressor.get_params(deep=False)
    return {
        "kernel": kernel.state(x),
        "options": {k: _plain(v) for k, v in options.items() if k not in ("kernel", "store")},
        "fitted": {name: _plain(getattr(regressor, name)) for name in _FITTED},
        "samples": batches.of(x).plain(),
        "are_clouds": batches.of(x).is_ragged,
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
    kernel = SignKernel(**options) if model is None else ExactKernel.from_state(options, model, x)
    # Format 1 knew no calibration, and no file names a store's path.
    regressor = KernelRegressor(kernel, store=None, **{"calibrate": False} | saved["options"])
    fitted = _FORMAT_1 | saved["fitted"]
    grams = saved["grams"] and Kernels(*saved["grams"])
    return regressor._adopt(x_=x, grams_=grams, **{name: fitted[name] for name in _FITTED})


def _plain(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach() if value.ndim else value.item()
