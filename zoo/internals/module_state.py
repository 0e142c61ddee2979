"""What torch keeps private of a module's state, of a scheduler and of an exported program."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.optim.lr_scheduler import LRScheduler

Module = TypeVar("Module", bound=nn.Module)


class WithMetadata(nn.Module):
    """A module that keeps plain values in its `state_dict`, beside the tensors and under no key."""

    def state_metadata(self) -> dict[str, Any]:
        """Return the values to keep."""
        return {}

    def before_loading(self, state: Mapping[str, Tensor], metadata: Mapping[str, Any]) -> None:
        """Get ready for a state, whose keys are without this module's prefix."""

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if hasattr(destination, "_metadata"):
            destination._metadata[prefix[:-1]].update(self.state_metadata())

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        state, prefix, metadata = args[:3]
        own = {key.removeprefix(prefix): state[key] for key in state if key.startswith(prefix)}
        self.before_loading(own, metadata)
        super()._load_from_state_dict(*args, **kwargs)


def uncompiled(name: str) -> str:
    """Return a weight's name without what `torch.compile`'s wrappers add to it."""
    return name.replace("_orig_mod.", "")


def shallow_copy(module: Module) -> Module:
    """Return a module with the same children and buffers, any of which may be replaced."""
    other = copy.copy(module)
    other._modules, other._buffers = dict(module._modules), dict(module._buffers)
    return other


def forward_pre_hooks(module: nn.Module) -> dict[int, Callable[..., object]]:
    """Return the module's own table of them, from which one may be deleted."""
    return module._forward_pre_hooks


def forward_hooks(module: nn.Module) -> list[list[Callable[..., object]]]:
    """Return those that run before its `forward`, and those that run after it."""
    return [list(module._forward_pre_hooks.values()), list(module._forward_hooks.values())]


def unsaved_buffers(module: nn.Module) -> set[str]:
    """Return the names of the buffers that are not persistent."""
    return module._non_persistent_buffers_set


def chained_schedulers(scheduler: LRScheduler | Mapping[str, Any]) -> list[Any]:
    """Return the parts of a `SequentialLR` or a `ChainedScheduler`, or of its `state_dict`."""
    state = scheduler if isinstance(scheduler, Mapping) else vars(scheduler)
    return list(state.get("_schedulers", ()))


def drop_guards(program: ExportedProgram) -> None:
    """Remove the assumptions on sizes that a trace made, which a loaded program would check."""
    program._guards_code = []
