"""Networks that live on a continuum, each compared with its infinite-width twin."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from zoo import layers, models, tasks
    from zoo.comparison import compare
    from zoo.errors import NoTwinError
    from zoo.inference import KernelRegressor, TrainingDynamics, linearize, log_marginal_likelihood
    from zoo.kernels import (
        GramStore,
        SignKernel,
        empirical_ntk,
        infinite_width,
        kernel_rule,
        parameterize,
    )
    from zoo.saving.catalog import list_models
    from zoo.serving.creating import create_model, from_recipe
    from zoo.serving.loading import load
    from zoo.serving.trained import TrainedModel, save
    from zoo.training.callbacks import KeepBest

__all__ = [
    "GramStore",
    "KeepBest",
    "KernelRegressor",
    "NoTwinError",
    "SignKernel",
    "TrainedModel",
    "TrainingDynamics",
    "compare",
    "create_model",
    "empirical_ntk",
    "from_recipe",
    "infinite_width",
    "kernel_rule",
    "layers",
    "linearize",
    "list_models",
    "load",
    "log_marginal_likelihood",
    "models",
    "parameterize",
    "save",
    "tasks",
]

_HOMES = {
    "GramStore": "kernels",
    "KeepBest": "training.callbacks",
    "KernelRegressor": "inference",
    "NoTwinError": "errors",
    "SignKernel": "kernels",
    "TrainedModel": "pretrained.trained",
    "TrainingDynamics": "inference",
    "compare": "comparison",
    "create_model": "pretrained.creating",
    "empirical_ntk": "kernels",
    "from_recipe": "pretrained.creating",
    "infinite_width": "kernels",
    "kernel_rule": "kernels",
    "linearize": "inference",
    "list_models": "pretrained.catalog",
    "load": "pretrained.loading",
    "log_marginal_likelihood": "inference",
    "parameterize": "kernels",
    "save": "pretrained.trained",
}


def __getattr__(name: str) -> Any:
    """Import on first use, so that `zoo --help` does not wait for torch."""
    if name in _HOMES:
        return getattr(import_module(f"zoo.{_HOMES[name]}"), name)
    if name in __all__:
        return import_module(f"zoo.{name}")
    raise AttributeError(f"module 'zoo' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
