"""Making and calling a twin changes nothing that another thread can see."""

import math
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import zoo
from tests.reference.wide import Net


def mlp():
    return nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Dropout(0.2), nn.Linear(32, 1))


def process_state():
    patchable = nn.Module.__call__, nn.Module.__getattr__, math.sqrt
    return *patchable, torch.get_default_dtype(), torch.get_rng_state().tolist()


def test_another_thread_sees_no_change_while_a_model_is_traced_and_checked():
    other, x, seen = nn.Linear(4, 1), torch.randn(3, 4), []

    def look():
        seen.append((process_state(), other(torch.zeros(4)).dtype))

    def function(m, x):
        (thread := threading.Thread(target=look)).start()
        thread.join()
        return m.inner(x)

    model = Net(function, inner=mlp())
    expected = process_state(), torch.float32
    zoo.infinite_width(model)(x)
    assert len(seen) > 2
    assert all(state == expected for state in seen)


@pytest.fixture
def switching_often():
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    yield
    sys.setswitchinterval(interval)


def test_threads_share_a_new_kernel_while_another_draws_random_numbers(switching_often):
    model = Net(lambda m, x: m.inner(x / math.sqrt(x.shape[1])), inner=mlp())
    x, done = torch.randn(5, 4), threading.Event()
    expected = zoo.infinite_width(model)(x)

    def draw():
        while not done.wait(1e-3):
            torch.rand(1)

    with ThreadPoolExecutor(4) as pool:
        pool.submit(draw)
        try:
            kernels = list(pool.map(zoo.infinite_width, [model] * 3))
            found = list(pool.map(kernels[0], [x] * 3))
        finally:
            done.set()
    torch.testing.assert_close(found, [expected] * 3)
    assert torch.get_default_dtype() == torch.float32
