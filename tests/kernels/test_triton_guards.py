"""What only the Triton back end has: its self-check, its launches and its largest images."""

import pytest
import torch

import zoo
from tests.kernels.fused_back_end import DEVICE, FUSED
from zoo.kernels.backends import self_check
from zoo.models import ConvNet

if FUSED != "triton":
    pytest.skip("test_triton.py runs these", allow_module_level=True)

from zoo.kernels.backends.triton import encoding, stack


@pytest.fixture(autouse=True)
def _first_use(monkeypatch):
    monkeypatch.setattr(self_check, "_faults", {})


def twin(shape=(1, 2, 3), **options):
    model = ConvNet(shape, 1, width=4, depth=1, readout="gap")
    return zoo.infinite_width(model, **options), torch.randn(3, *shape, device=DEVICE)


def plant_a_wrong_gain(monkeypatch, column, factor):
    def encode(*arguments, right=encoding.encode):
        encoded = right(*arguments)
        encoded.reals[0][column] *= factor
        return encoded

    monkeypatch.setattr(encoding, "encode", encode)


def plant_a_compiler_error(monkeypatch):
    def launch(*_):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(stack.Stack, "_launch", launch)


@pytest.mark.parametrize(
    ("plant", "cause"),
    [
        (lambda patch: plant_a_wrong_gain(patch, encoding.W_VAR, 1.001), "differs from the plain"),
        (lambda patch: plant_a_wrong_gain(patch, encoding.W_RATE, 1.01), "differs from the plain"),
        (lambda patch: plant_a_wrong_gain(patch, encoding.W_RATE, torch.nan), "OverflowError"),
        (plant_a_compiler_error, "C compiler"),
    ],
    ids=["nngp", "only the ntk", "nan", "compiler"],
)
def test_a_fault_warns_and_falls_back(plant, cause, monkeypatch):
    plant(monkeypatch)
    kernel, x = twin()
    with pytest.warns(UserWarning, match=f"failed its self-check.*{cause}"):
        k, names = kernel(x), {kernel.backend(x), kernel.job(x, None).backend}
    assert names == {"plain"}
    assert torch.equal(torch.stack(k), torch.stack(twin(backend="plain")[0](x)))
    with pytest.raises((RuntimeError, OverflowError)):
        twin(backend="fused")[0](x)


@pytest.mark.filterwarnings("error")
def test_it_is_chosen_and_checked_once(monkeypatch):
    kernel, x = twin()
    assert kernel.job(x, None).backend == "triton"
    plant_a_compiler_error(monkeypatch)
    assert kernel.backend(x) == "triton"


def test_an_entry_has_the_same_bits_in_any_launch(monkeypatch):
    kernel, x = twin(backend="fused")
    whole = torch.stack(kernel(x, dtype=torch.float64))
    monkeypatch.setattr(stack, "_SCRATCH_NUMBERS", 1)  # a launch for each pair
    assert torch.equal(torch.stack(kernel(x[:1], x[1:], dtype=torch.float64)), whole[:, :1, 1:])


@pytest.mark.filterwarnings("error")
def test_images_too_large_for_the_registers_are_plain():
    kernel, x = twin((1, 65, 2))
    assert kernel.backend(x) == "plain"
