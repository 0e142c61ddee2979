"""Pickles of plain data and NumPy arrays, read without calling anything that the file names."""

import pickle
from typing import IO, Any

import numpy as np

from zoo.errors import DataError

_RECORDED = {
    "numpy.ndarray",
    "numpy.dtype",
    "numpy.core.multiarray._reconstruct",
    "numpy.core.multiarray.scalar",
    "numpy.core.numeric._frombuffer",
}


class Record:
    """Stands in for an array or a dtype, because NumPy's own trust the state that they are sent."""

    state: Any = None

    def __init__(self, *arguments: object) -> None:
        self.arguments = arguments

    def __setstate__(self, state: object) -> None:
        self.state = state

    def rebuilt(self) -> Any:
        """An array of numbers or text, an object array's items as a list, or else None."""
        if self.state is not None:
            _, shape, dtype, fortran, data = self.state
        elif len(self.arguments) == 2:  # a scalar
            shape, fortran, (dtype, data) = (), False, self.arguments
        else:  # protocol 5
            data, dtype, shape, order = self.arguments
            fortran = order == "F"
        code, byte_order = dtype.arguments[0], dtype.state[1]
        if code[0] == "O":
            if all(isinstance(item, int | float) for item in data):
                return np.array(data).reshape(shape)
            return data if shape else data[0]
        if code[0] not in "biufcU" or code == "U0":
            return None
        data = data.encode("latin1") if isinstance(data, str) else data  # Python 2's bytes
        return np.frombuffer(data, byte_order + code).reshape(shape, order="F" if fortran else "C")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}".replace("numpy._core", "numpy.core") in _RECORDED:
            return Record
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 spells bytes
            return lambda text, _: text.encode("latin1")
        raise DataError(
            f"it holds a pickled {module}.{name}, which could run code. If you trust it, load it "
            "with numpy.load(path, allow_pickle=True) and save plain arrays with numpy.savez."
        )


def unpickle(stream: IO[bytes]) -> Any:
    """With a `Record` in the place of each array."""
    return _Unpickler(stream, encoding="latin1").load()
