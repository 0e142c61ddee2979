"""Keeps out of the output what Lightning says on every run."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

_HINTS = (
    *("many workers", "logging interval", "no optimizer", "LeafSpec", "of `list`", "tensorboardX"),
    "sync_dist=True",  # the tasks log what they have summed over the ranks
    *("`srun` command", "Checkpoint directory"),
    "Grad strides do not match",  # DDP minds the stride of an axis of one entry too
    r"following callbacks: \['Curves'\]",  # ours, which scoring does not need
    "torch.jit.script",  # PyG calls it when imported
)
_REMARKS = "Tip: For seamless", "TPU available: False", "to estimate number of stepping batches"
_PACKAGES = "pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric"
"""All of them speak through the logger of the one that was imported last."""


@contextmanager
def without_hints() -> Iterator[None]:
    def is_news(record: logging.LogRecord) -> bool:
        return not any(remark in record.getMessage() for remark in _REMARKS)

    loggers = [logging.getLogger(f"{name}.utilities.rank_zero") for name in _PACKAGES]
    for logger in loggers:
        logger.addFilter(is_news)
    try:
        with warnings.catch_warnings():
            for hint in _HINTS:
                warnings.filterwarnings("ignore", f".*{hint}")
            yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_news)


@contextmanager
def quiet_lightning() -> Iterator[None]:
    """Without its banners too, which would be repeated for each predictor."""
    loggers = [logging.getLogger(name) for name in _PACKAGES]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        with without_hints():
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
