"""What torch's modules and parameters keep in private."""

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm, _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.nn.parallel import DistributedDataParallel

BatchNorm = _BatchNorm
"""The base class of every BatchNorm."""
NormWithStatistics = _NormBase
"""The base class of every BatchNorm and InstanceNorm."""
Convolution = _ConvNd
"""The base class of every convolution, transposed ones too."""


def has_hooks(module: nn.Module) -> bool:
    """Whether a hook sits on the module, in either direction, or on one of its own parameters."""
    forward = module._forward_hooks or module._forward_pre_hooks
    backward = module._backward_hooks or module._backward_pre_hooks
    weights = any(weight._backward_hooks for weight in module.parameters(recurse=False))
    return bool(forward or backward or weights)


def is_compiled(module: nn.Module) -> bool:
    """Whether it is the wrapper that `torch.compile` puts around a module."""
    return "_orig_mod" in module._modules


def children_by_name(module: nn.Module) -> dict[str, nn.Module]:
    """As `named_children`, but a child that has several names is listed under each."""
    return {name: child for name, child in module._modules.items() if child is not None}


def mode_padding(layer: Convolution) -> list[int]:
    """The padding that a convolution gives `F.pad`, where its mode is not "zeros"."""
    return list(layer._reversed_padding_repeated_twice)


def convolve(layer: Convolution, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Run a convolution's forward pass with other parameters."""
    return layer._conv_forward(input, weight, bias)


def writes_to(tensor: Tensor) -> int:
    """Count the operations that have changed a tensor in place."""
    return tensor._version


def is_wrapper(module: nn.Module) -> bool:
    """It computes what its one child does, as `torch.compile`'s does."""
    is_parallel = isinstance(module, nn.DataParallel | DistributedDataParallel)
    return is_parallel or is_compiled(module)


def unwrapped(module: nn.Module) -> nn.Module:
    """The module itself, from within the wrappers around it."""
    while is_wrapper(module):
        module = next(module.children())
    return module
