"""Stored numbers are read as the values that they stand for."""

import h5py
import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from datamodules import DataError, FunctionPairs
from zoo.data.functions.files.arrays import Deferred
from zoo.data.functions.files.formats import read_arrays

NAN = np.nan


@pytest.mark.parametrize(
    ("stored", "attributes", "fill", "values"),
    [
        (np.int16([-2, 0, 4]), {"scale_factor": 0.5, "add_offset": [280.0]}, 0, [279, 280, 282]),
        (np.int16([-9, 0, 4]), {"scale_factor": 2, "_FillValue": np.int16(-9)}, 0, [NAN, 0, 8]),
        (np.float32([1e20, 0, 4]), {"missing_value": [1e20, 4]}, 0, [NAN, 0, NAN]),
        (np.float32([-999, 0, 4]), {"missing_value": "-999"}, 0, [NAN, 0, 4]),
        (np.float64([-1, 0, 4]), {}, -1, [NAN, 0, 4]),
        (np.uint8([255, 0, 4]), {}, 255, [255, 0, 4]),
        (np.int8([-1, -2, 4]), {"_Unsigned": "true", "_FillValue": np.int8(-1)}, 0, [NAN, 254, 4]),
        (
            np.int16([-2, 0, 4]),
            {"valid_range": np.int16([0, 3]), "add_offset": 9},
            0,
            [NAN, 9, NAN],
        ),
        (np.int16([-2, 0, 4]), {"valid_min": 8.0, "add_offset": 9}, 0, [NAN, 9, 13]),
        (np.array([-2, 0, 4], ">i2"), {"scale_factor": 3}, 0, [-6, 0, 12]),
    ],
)
def test_hdf5_values_are_decoded(tmp_path, stored, attributes, fill, values):
    with h5py.File(path := tmp_path / "a.nc", "w") as file:
        file.create_dataset("u", data=stored, fillvalue=fill).attrs.update(attributes)
    assert_array_equal(read_arrays(path)["u"].read(()), values)
    assert_array_equal(read_arrays(path, decoded=False)["u"].read(()), stored)


@pytest.mark.parametrize("memory_gb", [0, 1])
def test_packed_pairs_are_in_their_units_and_gaps_need_a_mask(tmp_path, random, memory_gb, served):
    a = random(6, 16)
    packed = np.round(1000 * a.cumsum(1)).astype("int16")
    packed[:, 3] = -1
    with h5py.File(path := tmp_path / "pairs.h5", "w") as file:
        file["a"], file["u"], file["sea"] = a, packed, np.arange(16) != 3
        file["u"].attrs.update(scale_factor=0.001, add_offset=280.0, _FillValue=np.int16(-1))
    with pytest.raises(DataError, match=r"u \[6, 16\] has NaN, a missing value"):
        served(path, memory_gb=memory_gb, spacing="open")
    y = served(path, memory_gb=memory_gb, mask="sea")[1][:, 0]
    assert_allclose(y, (280 + a.cumsum(1)) * (np.arange(16) != 3), atol=1e-3)


def test_a_virtual_array_needs_all_its_sources(tmp_path, random, served):
    u = random(6, 8)
    layout = h5py.VirtualLayout(u.shape, u.dtype)

    def join():
        with h5py.File(tmp_path / "pairs.h5", "w") as file:
            file["a"] = u
            file.create_virtual_dataset("u", layout)
        return tmp_path / "pairs.h5"

    for start in 0, 3:
        with pytest.raises(DataError, match="parts that have no source"):
            served(join())
        with h5py.File(tmp_path / f"from-{start}.h5", "w") as file:
            file["u"] = u[start : start + 3]
        layout[start : start + 3] = h5py.VirtualSource(f"from-{start}.h5", "u", (3, 8))
    assert_allclose(served(path := join())[1][:, 0], u, 1e-6)
    assert [file.name for file in FunctionPairs(path).sources()][1:] == ["from-0.h5", "from-3.h5"]
    with h5py.File(tmp_path / "from-3.h5", "a") as file:
        file.move("u", "v")
    with pytest.raises(DataError, match=r"source u in from-3\.h5"):
        served(path)
    (tmp_path / "from-0.h5").unlink()
    with pytest.raises(DataError, match=r"source u in from-0\.h5"):
        served(path)


def test_masked_arrays_within_lists_hide_their_values():
    arrays = Deferred(lambda: {"u": [np.ma.masked_equal([1, 2], 2)]}).arrays()
    assert_array_equal(arrays["u/0"].read(()), [1, NAN])


@pytest.mark.parametrize("form", ["data.npz", "compressed.npz", "data.h5"])
def test_big_endian_arrays_are_read(save, served, random, form):
    arrays = {"a": random(6, 8), "u": random(6, 8), "params": random(6), "x": np.arange(8.0)}
    x, y, _ = served(save({key: array.astype(">f8") for key, array in arrays.items()}, form))
    assert_allclose(y[:, 0], arrays["u"], 1e-6)
    assert_allclose(x["values"][:, 1, 0], arrays["params"], 1e-6)


@pytest.mark.parametrize("memory_gb", [0, 1])
@pytest.mark.parametrize("far", ["a", "u", "params", None])
def test_values_on_a_large_offset_keep_their_digits(save, served, random, far, memory_gb):
    arrays = {"a": random(6, 8), "u": 300 + 9 * random(6, 8), "params": random(6)}
    arrays = {key: array + 1.7e9 * (key == far) for key, array in arrays.items()}
    x, y, _ = served(save(arrays), memory_gb=memory_gb)
    assert y.dtype == x["values"].dtype == (torch.float64 if far else torch.float32)
    for key, values in ("a", x["values"][:, 0]), ("u", y[:, 0]), ("params", x["values"][:, 1, 0]):
        assert_allclose(values, arrays[key], rtol=0, atol=1e-4)
