import pytest
import torch

from datamodules import CIFAR10, DataError
from zoo.data.images.whitening import Whitening

pytestmark = pytest.mark.filterwarnings("ignore:.*cannot be learnt")


def smooth_images(count):
    return (torch.rand(count, 2, 4, 4).cumsum(2).cumsum(3) * 15).to(torch.uint8)


def test_it_is_the_formula_and_the_same_in_any_batch():
    x, rows = smooth_images(300), torch.arange(200)
    units = x.flatten(1).double() - x.flatten(1).double().mean(1, keepdim=True)
    units /= units.norm(dim=1, keepdim=True)
    _, sizes, axes = torch.linalg.svd(units[rows] / 200**0.5, full_matrices=False)
    expected = units @ axes.T / (sizes**2 + 1e-4).sqrt() @ axes
    whiten = Whitening.fitted(x, rows, 1e-4)
    whole = whiten(x / 255)
    torch.testing.assert_close(whole.flatten(1), expected.float(), atol=3e-3, rtol=0)
    assert torch.equal(whole, torch.cat([whiten(part / 255) for part in x.split(7)]))
    assert not whiten(torch.ones(1, 2, 4, 4)).any()


def test_mirror_images_follow_their_originals_in_training_alone(data_root):
    options = {"root": data_root, "max_train_samples": 5, "val_fraction": 0.5}
    plain, doubled = CIFAR10(**options).splits, CIFAR10(**options, mirror=True).splits
    (x, y), (both, labels) = (s.train.__getitems__(range(len(s.train))) for s in (plain, doubled))
    assert torch.equal(both[::2], x)
    assert torch.equal(both[1::2], x.flip(-1))
    assert torch.equal(labels, y.repeat_interleave(2))
    assert (len(doubled.val), len(doubled.tests["test"])) == (len(plain.val), 10_000)


def test_uncapped_statistics_are_those_of_the_whole_training_part(data_root):
    data = CIFAR10(root=data_root, uncapped_statistics=True)
    first = CIFAR10(root=data_root).splits.train[0][0]
    assert torch.equal(data.capped(max_train_samples=3).splits.train[0][0], first)


def test_a_bias_of_zero_is_refused():
    with pytest.raises(DataError, match="zca must be positive"):
        CIFAR10(zca=0)
