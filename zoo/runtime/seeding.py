"""Repeatable draws that leave the user's random state as it was."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch


@contextmanager
def seeded_on(device: torch.device, seed: int) -> Iterator[None]:
    """On the CPU and `device` alone. `torch.manual_seed` would reach other ranks' GPUs too."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(devices=gpus):
        torch.default_generator.manual_seed(seed)
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(seed)
        yield
