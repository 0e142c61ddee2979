"""A command's imports, without the collector's searches through all that they make."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def starting() -> Iterator[None]:
    """Pause the garbage collector, and spare it what the block has made, for good.

    Modules last as long as the process, and searching them again and again takes a quarter of the
    time to import torch. A program that has imported torch already is left as it is.
    """
    if "torch" in sys.modules or not gc.isenabled():
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
