import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import zoo
from datamodules import DataError, Tensors

X = torch.arange(240.0).reshape(40, 2, 3)
Y = torch.arange(40) // 20


@pytest.mark.parametrize(
    "given",
    [(X, Y), (X.double().numpy(), Y.bool().numpy()), Subset(TensorDataset(X, Y), range(40))],
)
def test_a_test_set_is_served_as_given(given):
    data = Tensors(given, test=given)
    x, y = next(iter(data.test_dataloader()))
    torch.testing.assert_close((x, y), (X, Y))
    assert data.description.task_arguments == {"num_classes": 2}


def test_regression_keeps_its_units_and_float64_tensors():
    pair = X.double(), Y.double() * 4
    data = Tensors(pair, test=pair, val=(pair[0][:3], pair[1][:3]), view="vector")
    x, y = next(iter(data.test_dataloader()))
    torch.testing.assert_close((x, y), (pair[0].flatten(1), pair[1][:, None]))
    assert data.description.task_arguments["target_mean"] == pytest.approx([2])
    assert data.description.task_arguments["target_std"] == pytest.approx([2])
    assert (len(data.splits.train), len(data.splits.val)) == (40, 3)


def test_caps_on_sorted_data_keep_both_classes():
    data = Tensors((X, Y), test=(X, Y), max_train_samples=10, max_test_samples=10)
    for loader in data.train_dataloader(), data.test_dataloader():
        assert set(next(iter(loader))[1].tolist()) == {0, 1}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([(X.where(X != 20, np.nan), Y)], "NaN.*sample 3"),
        ([(X, Y[1:])], "40 inputs and 39 targets"),
        ([(X, Y), (X[:, 0], Y)], "shape"),
        ([(X, Y - 1)], "label -1"),
        ([(X, Y * 10**6)], "regression"),
        ([(X[:0], Y[:0])], "no samples"),
        ([(X, ["a"] * 40)], "numbers"),
        ([X], "pair"),
        ([(X[:30], Y[:30]), (X, Y)], "include all 30"),
        ([(X, np.ma.masked_equal(np.arange(40), 5))], "masked.*sample 5"),
        ([(list(np.ma.masked_equal(X.numpy(), 20)), Y)], "masked.*sample 3"),
        ([(torch.stack([X[:, 0, 0].sin(), X[:, 0, 0] / 6], 1), Y)], r"x\[:, 1\] counts the rows"),
    ],
)
def test_bad_data_is_refused(arguments, message):
    with pytest.raises(DataError, match=message):
        Tensors(*arguments).load()


def whole(samples):
    return samples.__getitems__(list(range(len(samples))))


@pytest.mark.parametrize("dtype", [">f4", ">f8", ">i2", ">u2", "u4", "f2"])
def test_any_type_of_array_is_numbers(dtype):
    pair = np.ma.array(X.numpy().astype(dtype)), Y.numpy().astype(dtype)
    data = Tensors(pair, test=pair, task="classification")
    torch.testing.assert_close(whole(data.splits.tests["test"]), (X, Y))
    torch.testing.assert_close(data.preparation().samples(pair[0]), X)


def test_training_goes_without_the_copies_of_given_sets():
    splits = Tensors((X, Y), test=(X[:10], 1 - Y[:10]), val=(X[5:15], Y[5:15])).splits
    firsts = [sorted(whole(part)[0][:, 0, 0] / 6) for part in (splits.train, splits.val)]
    assert firsts == [list(range(15, 40)), list(range(10, 15))]
    assert len(splits.tests["test"]) == 10


@pytest.mark.parametrize("kind", [np.asarray, torch.tensor, lambda x: x.astype("int64")])
@pytest.mark.parametrize("shape", [(2,), (2, 5), (5, 2)])
def test_inputs_and_targets_on_a_large_offset_keep_their_digits(shape, kind):
    signal = np.random.default_rng(0).integers(-20, 20, (60, *shape)).astype(float)
    offset = np.array([1.7e9, 0]).reshape(2, 1) if shape == (2, 5) else np.array([1.7e9, 0])
    y = 1.7e9 + signal.reshape(60, -1)[:, :1]
    pair = kind(signal + offset), y
    data = Tensors(pair, test=pair)
    x, served = whole(data.splits.tests["test"])
    np.testing.assert_allclose(x - x[0], signal - signal[0], atol=1e-5)
    assert x.abs().max() < 30
    assert served.tolist() == y.tolist()
    assert torch.equal(data.preparation().samples(pair[0]), x)
    assert whole(Tensors(pair, as_is=True).splits.train)[0].max() > 1e9


@pytest.mark.parametrize("embeds", [True, False])
def test_integers_reach_a_model_in_the_type_that_it_takes(embeds, tmp_path):
    def network():
        first = nn.Embedding(6, 1) if embeds else nn.Identity()
        return nn.Sequential(first, nn.Flatten(), nn.Linear(4, 2))

    tokens = torch.randint(6, (40, 4), generator=torch.Generator().manual_seed(0))
    task = zoo.tasks.Classification(network(), num_classes=2)
    trainer = pl.Trainer(max_epochs=1, barebones=True, accelerator="cpu")
    trainer.fit(task, Tensors((tokens.numpy().astype("uint8"), tokens[:, 0] % 2)))
    zoo.save(task, tmp_path / "m.safetensors")
    loaded = zoo.load(tmp_path / "m.safetensors", model=network())
    expected = task.model(tokens if embeds else tokens.float()).softmax(1).detach()
    for given in tokens, tokens.double().numpy():
        found = loaded.predict(given).filter(like="probability_")
        np.testing.assert_allclose(found, expected, atol=1e-6)
    if embeds:
        with pytest.raises(DataError, match="whole numbers"):
            loaded.predict(tokens + 0.5)


def test_a_folder_that_lacks_a_class_keeps_the_training_labels(tmp_path):
    from torchvision.datasets import ImageFolder
    from torchvision.transforms import ToTensor

    def folder(split, names, **options):
        for name in names:
            (tmp_path / split / name).mkdir(parents=True)
            for number in range(3):
                shade = len(list(tmp_path.rglob("*.png")))
                Image.new("L", (2, 2), shade).save(tmp_path / split / name / f"{number}.png")
        return ImageFolder(tmp_path / split, ToTensor(), **options)

    train, test = folder("train", "abc"), folder("test", "bc", target_transform=torch.tensor)
    for given, labels in (test, [1, 1, 1, 2, 2, 2]), (Subset(test, [5, 0]), [2, 1]):
        data = Tensors(Subset(train, range(9)), given)
        assert whole(data.splits.tests["test"])[1].tolist() == labels
        assert data.description.class_names == ("a", "b", "c")
    with pytest.raises(DataError, match="class 'C', which train lacks"):
        Tensors(train, folder("renamed", "abC")).load()
    with pytest.raises(DataError, match="two labels"):
        Tensors(ConcatDataset([train, test])).load()
