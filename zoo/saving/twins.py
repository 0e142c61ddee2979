"""The networks of a saved twin. A sum of kernels has several."""

import copy
import itertools
from collections.abc import Iterator

from torch import nn

from zoo.inference import restoring
from zoo.inference.restoring import Estimator
from zoo.runtime.documents import Settings
from zoo.saving import architecture
from zoo.saving.spec import ArchitectureSpec, ModelSpec


def twin_spec(estimator: Estimator) -> ModelSpec:
    """Describe a fitted estimator and its networks."""
    network, twin = restoring.network_of(estimator), restoring.describe(estimator)
    if isinstance(network, nn.ModuleList):
        return ModelSpec(None, twin=twin | {"networks": _described(network)})
    return ModelSpec(None if network is None else architecture.describe(network), twin=twin)


def _described(network: nn.Module) -> object:
    """The networks of a sum of kernels, in lists that are nested as the sum is."""
    if isinstance(network, nn.ModuleList):
        return list(map(_described, network))
    return None if type(network) is nn.Identity else architecture.describe(network).to_document()


def build_estimator(spec: ModelSpec, model: nn.Module | None) -> Estimator:
    """Build a bare estimator again. `model` stands in for a network that no file can hold."""
    assert spec.twin is not None
    network = architecture.build(spec.architecture, model) if spec.architecture else None
    if "networks" in spec.twin:
        own = model if isinstance(model, nn.ModuleList) else [] if model is None else [model]
        network = _networks(spec.twin["networks"], itertools.cycle(own))
    return restoring.build_estimator(spec.twin, copy.deepcopy(network))


def _networks(saved: list | Settings | None, own: Iterator[nn.Module]) -> nn.Module:
    """Those of a sum of kernels. The user's own stand in turn for those that a file cannot hold."""
    if isinstance(saved, list):
        return nn.ModuleList(_networks(term, own) for term in saved)
    if saved is None:
        return nn.Identity()
    spec = ArchitectureSpec.from_document(saved)
    return copy.deepcopy(architecture.build(spec, None if spec.name else next(own, None)))
