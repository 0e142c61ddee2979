"""What a loader's worker processes and its pinning thread need, on any platform."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from multiprocessing import resource_tracker
from typing import Any

from torch import Tensor
from torch.utils.data import DataLoader

from zoo.internals.pytree import tree_map


@contextmanager
def starting_workers(loader: DataLoader) -> Iterator[None]:
    """Workers that start in this block outlast the signals that end a run.

    A scheduler or a terminal signals every process of a job, and a worker must serve on until its
    run is saved. It inherits the blocked signals, for all its threads and from its first moment.
    """
    if not loader.num_workers or sys.platform != "linux":
        yield
        return
    if multiprocessing.get_start_method() != "fork":
        loader.multiprocessing_context = "spawn"  # a fork server would die of such a signal
        resource_tracker.ensure_running()  # its own start unblocks signals
    ending = {signal.SIGINT, signal.SIGTERM, signal.SIGUSR1}
    before = signal.pthread_sigmask(signal.SIG_BLOCK, ending)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def obey_parent_alone(worker: int) -> None:
    """The `worker_init_fn` that goes with `starting_workers`."""

    def end_when_told() -> None:
        while signal.sigwaitinfo({signal.SIGTERM}).si_pid != os.getppid():
            pass
        os._exit(0)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform == "linux":  # macOS and Windows do not tell who has sent a signal
        threading.Thread(target=end_when_told, daemon=True).start()


def pinning(loader: DataLoader) -> DataLoader:
    """Have the loader put its batches in page-locked memory, which a GPU reads faster."""
    loader.collate_fn, loader.pin_memory = partial(_collated_densely, loader.collate_fn), True
    return loader


def _collated_densely(collate: Callable[[list], object], samples: list) -> object:
    return tree_map(_dense, collate(samples))


def _dense(value: Any) -> object:
    """Pinning keeps a tensor's strides, and so fails on an expanded one."""
    if isinstance(value, Tensor):
        is_expanded = not value.is_sparse and 0 in value.stride()
        return value.contiguous() if is_expanded else value
    return value.apply(_dense) if hasattr(value, "edge_attrs") else value  # PyG's
