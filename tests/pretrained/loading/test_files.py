"""The model file: what comes back, and what is refused."""

import enum
import sys

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import zoo
from datamodules import Digits
from tests.models.shipped import ARGUMENTS, example, tiny
from tests.pretrained.loading.examples import Net, batch_of, fitted, header_of, predicted, rewrite
from zoo.data import batches
from zoo.saving import format
from zoo.tasks import Classification, Regression


@pytest.fixture
def file(tmp_path):
    return tmp_path / "new folder/model.safetensors"


@pytest.mark.parametrize("name", ARGUMENTS)
def test_every_architecture_comes_back_with_the_same_bits(name, file):
    model, x = tiny(name), example(name)
    batches.call(model, x)  # moves running statistics, and fills caches
    zoo.save(model, file)
    assert model.training
    before = torch.get_rng_state()
    loaded = zoo.load(file)
    assert torch.equal(before, torch.get_rng_state())
    assert not loaded.model.training
    assert torch.equal(loaded(x), batches.call(model.eval(), x))


def test_a_file_predicts_from_raw_input_and_names_the_classes(saved, digits):
    loaded = zoo.load(saved.file)
    assert saved.is_given_by(loaded)
    assert loaded.class_names == tuple("0123456789")
    assert type(loaded.preparation) is type(digits.preparation())
    assert loaded.outputs(saved.batch).std is None


def test_saving_what_was_loaded_gives_the_same_bytes(saved, file):
    for source in (saved.file, saved.checkpoint):
        zoo.load(source).save(file)
        assert file.read_bytes() == saved.file.read_bytes()


def test_other_programs_read_the_weights(saved):
    weights = safetensors.torch.load_file(saved.file)
    state = zoo.load(saved.file).task.state_dict()
    assert all(torch.equal(weights[name], value) for name, value in state.items())


def test_plain_values_of_every_kind_come_back(file):
    kind = enum.StrEnum("Kind", "wide")
    card = {
        "labels": {10: "car", 252: "car"},
        "columns": {"$tensor": "a/b", "a/b": torch.ones(2), "a": {"b": torch.zeros(0)}},
        "numbers": (np.float32(0.5), float("inf"), kind.wide, "Größe", torch.tensor(True)),
    }
    format.write(file, {"card": card}, {"tied": (w := torch.ones(3)), "to": w})
    document, weights = format.read(file)
    card["numbers"] = [0.5, float("inf"), "wide", "Größe", torch.tensor(True)]
    assert repr(document["card"]) == repr(card)
    assert set(weights) == {"tied", "to"}


def test_a_regression_keeps_its_units_and_its_precision(file):
    task = Regression(zoo.models.MLP(3, 2).double(), [1e6, -4.0], [10.0, 0.1])
    zoo.save(task, file)
    x = torch.randn(5, 3)
    assert torch.equal(zoo.load(file).outputs((x,)).mean, task(x.double()))


def test_a_parameterized_model_keeps_its_priors(file):
    model, x = zoo.parameterize(tiny("mlp"), "ntk", w_std=3.0), example("mlp")
    zoo.save(model, file)
    assert torch.equal(zoo.load(file)(x), model(x))
    with pytest.raises(ValueError, match="another parameterization"):
        zoo.load(file, model=tiny("mlp"))


def test_a_users_class_is_asked_for_and_restored(digits, file):
    fitted(task := Classification(Net(), 10), digits)
    zoo.save(task, file)
    with pytest.raises(ValueError, match=r"zoo.load\(source, model=Net\(...\)\)"):
        zoo.load(file)
    with pytest.raises(TypeError, match="an instance"):
        zoo.load(file, model=Net)
    loaded = zoo.load(file, model=Net())
    assert torch.equal(loaded.outputs(batch_of(digits)).mean, predicted(task, digits))
    assert loaded.preparation is not None


def test_a_changed_model_or_a_subclass_is_not_rebuilt_as_the_original(file):
    class Doubled(zoo.models.MLP):
        def forward(self, x):
            return 2 * super().forward(x)

    swapped, strided = tiny("mlp"), tiny("convnet")
    path = next(path for path, layer in swapped.named_modules() if isinstance(layer, nn.ReLU))
    swapped.set_submodule(path, nn.Tanh())
    next(layer for layer in strided.modules() if isinstance(layer, nn.Conv2d)).stride = (2, 2)
    for model, cause in ((swapped, path), (strided, "stride"), (Doubled(5, 3), "Doubled")):
        zoo.save(model, file)
        with pytest.raises(ValueError, match=f"{cause}.*holds no code"):
            zoo.load(file)


def test_a_given_model_of_other_arguments_is_refused(saved):
    with pytest.raises(ValueError, match="activation was 'relu' and is 'tanh'"):
        zoo.load(saved.file, model=zoo.models.MLP(64, 10, 6, activation="tanh"))


def test_a_users_transform_is_never_silently_left_out(file):
    data = Digits(view="vector", max_train_samples=60, transform=torch.neg)
    fitted(task := Classification(zoo.models.MLP(64, 10, 6)), data)
    zoo.save(task, file)
    for _ in range(2):
        with pytest.warns(UserWarning, match="your transform .*neg"):
            loaded = zoo.load(file)
        loaded.save(file)
    with pytest.raises(ValueError, match="raw input"):
        loaded.predict(np.zeros((1, 8, 8)))


def test_mismatched_shapes_are_listed_and_nothing_is_loaded(saved):
    class Own(zoo.models.MLP):
        pass

    model = Own(64, 10, 7, depth=3)
    before = [weight.clone() for weight in model.parameters()]
    with pytest.raises(ValueError, match="do not fit") as error:
        zoo.load(saved.file, model=model)
    assert "is [6, 64] there and [7, 64] here" in str(error.value)
    assert "is missing there" in str(error.value)
    assert all(map(torch.equal, before, model.parameters()))


def test_a_file_that_lacks_a_weight_is_refused(saved):
    rewrite(saved.file, lambda _, weights: weights.popitem())
    with pytest.raises(ValueError, match="is missing there"):
        zoo.load(saved.file)


@pytest.mark.parametrize("kind", ["file", "checkpoint"])
def test_a_file_cut_off_anywhere_says_so(saved, kind):
    content = (file := getattr(saved, kind)).read_bytes()
    for length in (0, 5, 9, 200, len(content) // 2, len(content) - 1):
        file.write_bytes(content[:length])
        with pytest.raises(ValueError, match=r"is damaged.*cut off"):
            zoo.load(file)


@pytest.mark.parametrize("kind", ["file", "checkpoint"])
def test_no_flipped_bit_changes_a_prediction(saved, kind):
    content, refused = (file := getattr(saved, kind)).read_bytes(), []
    for at in np.random.default_rng(0).choice(len(content), 150):
        file.write_bytes(content[:at] + bytes([content[at] ^ 1 << at % 8]) + content[at + 1 :])
        try:
            loaded = zoo.load(file)
        except ValueError as error:
            refused.append(str(error))
        else:  # a zip has padding
            assert saved.is_given_by(loaded)
    assert all(str(file) in message for message in refused)
    assert sum("checksum" in message for message in refused) > 50


def test_an_edited_class_name_fails_the_checksum(saved):
    saved.file.write_bytes(saved.file.read_bytes().replace(rb"\"7\"", rb"\"x\""))
    with pytest.raises(ValueError, match="checksum is wrong"):
        zoo.load(saved.file)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.update(version=99), "has format 99.*Upgrade"),
        (lambda d: d["architecture"].update(name="this.Zen"), "no model 'this.Zen'"),
        (lambda d: d["architecture"]["arguments"].update(heads=4), "heads.*Upgrade"),
        (lambda d: d["task"].update(name="this.Zen"), "this.Zen.*Upgrade"),
        (lambda d: d["data"]["preparation"].update(kind="sound"), "sound.*Upgrade"),
        (lambda d: d.pop("data"), "description is not as"),
    ],
)
def test_what_this_release_does_not_know_is_named_and_never_imported(saved, change, message):
    rewrite(saved.file, lambda document, _: change(document))
    with pytest.raises(ValueError, match=message):
        zoo.load(saved.file)
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0", "Git LFS"),
        (b"model:\n  class_path: MLP\n", "neither a model file nor a checkpoint"),
    ],
)
def test_another_kind_of_file_is_named(saved, content, message):
    saved.file.write_bytes(content)
    with pytest.raises(ValueError, match=message):
        zoo.load(saved.file)


def test_another_programs_safetensors_go_into_a_given_model(tmp_path):
    model, x = Net(), torch.randn(2, 64)
    safetensors.torch.save_file(model.state_dict(), file := tmp_path / "other.safetensors")
    assert "__metadata__" not in header_of(file)
    with pytest.raises(ValueError, match="does not say of which network"):
        zoo.load(file)
    assert torch.equal(zoo.load(file, model=Net())(x), model(x))


def test_a_prediction_in_the_midst_of_training_is_right_and_changes_nothing():
    network = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout())
    x = torch.randn(5, 3)
    expected = network.eval()(x)
    network.train()[0].eval()
    model = zoo.TrainedModel.of(Classification(network))
    assert torch.equal(model.outputs((x,)).mean, expected)
    assert torch.equal(model(x), expected)
    assert [layer.training for layer in network] == [False, True, True]
    assert not network[1].running_mean.any()


@pytest.mark.filterwarnings("ignore:Found .* in eval mode")
def test_a_loaded_model_follows_its_task_to_new_data(saved, file):
    model, other = zoo.load(saved.file), Digits(view="vector", max_train_samples=20)
    model.card, before = {"score": 1}, model.preparation.statistics["mean"]
    fitted(model.task, other)
    model.save(file)
    for refitted in (model, zoo.load(file)):
        assert refitted.card == {}
        mean = refitted.preparation.statistics["mean"]
        assert torch.equal(mean, other.preparation().statistics["mean"])
        assert not torch.equal(mean, before)


def test_two_ranks_may_save_to_one_path_at_once(saved, file, monkeypatch):
    model = zoo.load(saved.file)

    def other_rank(_):
        monkeypatch.undo()
        model.save(file)

    monkeypatch.setattr("os.fsync", other_rank)
    model.save(file)
    assert saved.is_given_by(zoo.load(file))
    assert list(file.parent.iterdir()) == [file]
