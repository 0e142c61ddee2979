"""Keeps a call from changing the process that makes it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from zoo.runtime.seeding import kept_generators


@contextmanager
def kept_import_path() -> Iterator[None]:
    """Put back `sys.path`, to which a recipe adds the folders of its classes."""
    path = list(sys.path)
    try:
        yield
    finally:
        sys.path[:] = path


@contextmanager
def kept_process() -> Iterator[None]:
    """Put back all that seeding and a Trainer change: generators, environment and torch's flags."""
    environment, benchmark = dict(os.environ), torch.backends.cudnn.benchmark
    is_deterministic = torch.are_deterministic_algorithms_enabled()
    only_warns = torch.is_deterministic_algorithms_warn_only_enabled()
    gpus = range(torch.cuda.device_count() if torch.cuda.is_available() else 0)
    try:
        with kept_import_path(), kept_generators(), torch.random.fork_rng(devices=gpus):
            yield
    finally:
        torch.backends.cudnn.benchmark = benchmark
        if torch.are_deterministic_algorithms_enabled() or is_deterministic:
            torch.use_deterministic_algorithms(is_deterministic, warn_only=only_warns)
        for name in os.environ.keys() - environment.keys():
            del os.environ[name]
        os.environ.update(environment)
