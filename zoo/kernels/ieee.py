"""Keeps float32 products in float32. TF32 has 11 bits, which spoils a Gram matrix's small modes."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


@contextmanager
def ieee_float32() -> Iterator[None]:
    """Suspends TF32, oneDNN's bfloat16 and autocast. cuDNN's convolutions take TF32 by default."""
    backends: Any = torch.backends
    libraries = backends.cudnn, backends.mkldnn
    flags = [backends.cuda.matmul, backends.mkldnn.matmul]
    flags += [flag for library in libraries for flag in (library.conv, library.rnn)]
    with ExitStack() as stack:
        _keep_older_switch_in_step(stack)
        for flag in flags:
            if (precision := flag.fp32_precision) not in ("none", "ieee"):
                stack.callback(_restore, flag, precision)
                flag.fp32_precision = "ieee"
        for device in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device):
                stack.enter_context(torch.autocast(device, enabled=False))
        yield


def _keep_older_switch_in_step(stack: ExitStack) -> None:
    """`cudnn.flags`, which a model may use, fails where `allow_tf32` differs from the flags."""
    cudnn: Any = torch.backends.cudnn
    with suppress(RuntimeError):  # as it does already, after the user has set one of them
        if cudnn.allow_tf32:
            for flag in cudnn.conv, cudnn.rnn:  # which the switch sets too
                stack.callback(_restore, flag, flag.fp32_precision)
            cudnn.allow_tf32 = False
            stack.callback(setattr, cudnn, "allow_tf32", True)


def _restore(flag: Any, precision: str) -> None:
    flag.fp32_precision = "none"  # a value that it inherited must go on following its source
    if flag.fp32_precision != precision:
        flag.fp32_precision = precision
