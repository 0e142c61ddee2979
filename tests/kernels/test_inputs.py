"""Arrays and frames reach a kernel with the values that they stand for."""

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import zoo
from zoo.kernels.inputs import as_tensor

TIMES = 1_700_000_000 + np.arange(6).reshape(3, 2)


@pytest.mark.parametrize("dtype", ["f8", ">f8", "i8", ">i4", np.longdouble, object])
def test_a_large_offset_keeps_its_digits(dtype):
    assert as_tensor(TIMES.astype(dtype), "x").tolist() == TIMES.tolist()
    kernel = zoo.infinite_width(nn.Linear(2, 1, bias=False), "ntk", 1.0)
    np.testing.assert_allclose(kernel(TIMES.astype(dtype)).nngp, TIMES @ TIMES.T / 2, rtol=1e-15)


def test_a_masked_value_is_missing():
    kernel = zoo.infinite_width(nn.Linear(2, 1))
    assert torch.equal(kernel(np.ma.array(TIMES)).ntk, kernel(TIMES).ntk)
    with pytest.raises(ValueError, match="NaN or infinity, first in sample 1"):
        kernel(np.ma.masked_equal(TIMES, TIMES[1, 0]))


def test_two_frames_need_the_same_columns():
    frame = pd.DataFrame(TIMES, columns=["a", "b"])
    with pytest.raises(ValueError, match="same names in the same order"):
        zoo.infinite_width(nn.Linear(2, 1))(frame[["b", "a"]], frame)
