"""Numba's compiler, with a cache on disk where one can be written."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from numba import njit


def cached_njit(**options: object) -> Callable[[Callable], Any]:
    """As `njit(cache=True, **options)`, but a read-only or full disk only costs the cache."""

    def decorate(function: Callable) -> Any:
        try:
            compiled = njit(cache=True, **options)(function)
        except RuntimeError:  # no folder can be written, beside the source or in the user's home
            return njit(**options)(function)
        if cache := getattr(compiled, "_cache", None):  # NUMBA_DISABLE_JIT leaves a function
            cache.save_overload = _unless_full(cache.save_overload)
        return compiled

    return decorate


def _unless_full(save: Callable[..., None]) -> Callable[..., None]:
    def attempt(*args: object) -> None:
        with suppress(OSError):
            save(*args)

    return attempt
