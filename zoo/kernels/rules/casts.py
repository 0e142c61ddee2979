"""Calls that change a tensor's device or precision, and none of its values."""

from typing import Any

import torch
from torch import Tensor

from zoo.errors import NoTwinError
from zoo.kernels.program.registry import Call, kernel_rule
from zoo.kernels.program.signal import Known


@kernel_rule(Tensor.to, Tensor.type_as, Tensor.float, Tensor.double, Tensor.cpu)
def cast(call: Call, input: Any, *args: Any, **kwargs: Any) -> Any:
    for option in (*args, *kwargs.values()):
        option = option.example if isinstance(option, Known) else option
        dtype = getattr(option, "dtype", option)
        if isinstance(dtype, torch.dtype) and dtype not in (torch.float32, torch.float64):
            raise NoTwinError(f"it rounds to {dtype}")
    return input
