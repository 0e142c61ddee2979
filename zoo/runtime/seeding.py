"""Repeatable draws that leave the user's random state as it was."""

import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def seed_generators(seed: int) -> None:
    """Seed the CPU generators of torch, NumPy and Python.

    `torch.manual_seed` takes a hundred times as long, and would reach other ranks' GPUs too.
    """
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002 (a user's code may draw from it)
    random.seed(seed % 2**32)


@contextmanager
def kept_generators(seed: int | None = None, device: torch.device | None = None) -> Iterator[None]:
    """Put back the generators of torch, NumPy and Python after the block.

    Args:
        seed: Seeds them for the block.
        device: A GPU whose generator counts too. No other is touched, since a process that has
            started CUDA can no longer fork.
    """
    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    gpus = [device] if device is not None and device.type == "cuda" else []
    try:
        with torch.random.fork_rng(devices=gpus):
            if seed is not None:
                seed_generators(seed)
                for gpu in gpus:
                    with torch.cuda.device(gpu):
                        torch.cuda.manual_seed(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
