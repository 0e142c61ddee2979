import warnings

import numpy as np
import pytest
import torch

import zoo
from datamodules import DataError, FunctionPairs, GeneratedMeshes, GeneratedOperator
from tests.pretrained.predicting.models import run, saved, served
from zoo.data.functions.files.formats import read_arrays
from zoo.data.functions.samples import Sampling
from zoo.models import MLP, BasisAfterFunctional, OperatorNetwork
from zoo.serving.predicting.fields import interpolated

SMALL = {"width": 4, "depth": 1, "modes": 4}
COUNT = 6


def noise(*shape):
    return np.random.default_rng(shape).random(shape, np.float32)


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-5)


def trained_on(folder, arrays, network=OperatorNetwork, arguments=SMALL, **options):
    np.savez(path := folder / "train.npz", **arrays)
    data = FunctionPairs(path, path, **options)
    return saved(network, data, folder, **arguments), data


def ragged(*trailing):
    return np.array([noise(9 + at, *trailing) for at in range(COUNT)], dtype=object)


UNEVEN = np.linspace(1, 2, 9) ** 2
LAYOUTS = {
    "channels last": ({"a": noise(COUNT, 8, 7, 2), "u": noise(COUNT, 8, 7)}, {}),
    "samples last": (
        {"f": noise(9, COUNT), "g": noise(COUNT, 9)},
        {"inputs": "f:xn", "targets": "g"},
    ),
    "stride": (
        {"a": noise(COUNT, 16), "u": noise(COUNT, 1, 16)},
        {"stride": 2, "spacing": "centred", "domain": [[-1, 3]]},
    ),
    "uneven": ({"a": noise(COUNT, 9), "u": noise(COUNT, 2, 9), "x": UNEVEN}, {}),
    "mask and parameters": (
        {
            "a": noise(COUNT, 8, 8),
            "u": noise(COUNT, 1, 8, 8),
            "mask": noise(8, 8) > 0.2,
            "params": noise(COUNT, 2),
        },
        {},
    ),
    "parameters alone": (
        {"k": noise(COUNT, 2), "u": noise(COUNT, 9)},
        {"parameters": "k", "targets": "u"},
    ),
    "other queries": (
        {"a": noise(COUNT, 12), "u": noise(COUNT, 10), "queries": noise(10, 2)},
        {},
    ),
    "one mesh": ({"a": noise(COUNT, 20), "u": noise(COUNT, 1, 20), "nodes": noise(20, 2)}, {}),
    "meshes": ({"a": ragged(), "u": ragged(), "nodes": ragged(2)}, {"equal_weights": True}),
    "frames at once": (
        {"a": noise(COUNT, 9), "u": noise(COUNT, 4, 9, 2)},
        {"inputs": "a", "targets": "u:ntxc", "frames": (1, None)},
    ),
    "trajectories": (
        {"u": noise(COUNT, 8, 9), "v": noise(COUNT, 8, 9) ** 2, "a": noise(COUNT, 8)},
        {
            "trajectories": ["u:nxt", "v:nxt"],
            "inputs": "a",
            "history": 2,
            "frames": (1, None),
            "time_stride": 2,
        },
    ),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_file_gives_what_the_datamodule_gives(tmp_path, layout):
    arrays, options = LAYOUTS[layout]
    model, data = trained_on(tmp_path, arrays, **options)
    expected, weights = served(model, data)[0], next(iter(data.test_dataloader()))[2].numpy()
    values = model.predict(data.path, batch_size=4).values.reshape(expected.shape)
    used = np.broadcast_to(weights[:, None] if layout == "trajectories" else weights, values.shape)
    close(values[used > 0], expected[used > 0])
    assert np.isnan(values[used == 0]).all()
    if "trajectories" not in options:
        target = "g" if "g" in arrays else "u"
        alone = model.predict({key: array for key, array in arrays.items() if key != target})
        close(alone.values.reshape(values.shape), values)


@pytest.mark.parametrize("operator", ["antiderivative", "fourier"])
def test_generated_inputs_are_taken_at_any_resolution(tmp_path, operator):
    data = GeneratedOperator(operator, 16, 8, 3, refinements=[2])
    model = saved(OperatorNetwork, data, tmp_path, **SMALL)
    for name in "test", "test_32":
        (x, _, _), expected = (
            data.splits.tests[name].__getitems__([0, 1, 2]),
            served(model, data, name)[0],
        )
        fields = model.predict(x["values"][:, 0].numpy())
        close(fields, expected.squeeze())
        close(fields.coordinates["x"], x["queries"][0])
        close(model.predict(x["values"][1, 0].tolist()), expected[1].squeeze())


def test_generated_meshes_are_taken_with_their_nodes(tmp_path):
    data = GeneratedMeshes(20, 8, 1, refinements=[])
    model, (x, _, _) = saved(OperatorNetwork, data, tmp_path, **SMALL), data.splits.tests["test"][0]
    f, c = x["values"][0]
    given = {"f": f, "c": c[0], "points": x["points"], "weights": x["weights"]}
    fields = model.predict(given)
    assert fields.axes == "p"
    close(fields, served(model, data)[0][0, 0])
    assert model.predict(given, resolution=5).shape == (5, 5)
    with pytest.raises(DataError, match="needs the nodes' coordinates"):
        model.predict({"f": f, "c": 1.0})


@pytest.fixture(scope="module")
def square(tmp_path_factory):
    arrays = {"x": noise(COUNT, 8, 8), "y": noise(COUNT, 1, 8, 8)}
    return trained_on(tmp_path_factory.mktemp("square"), arrays, spacing="open")[0], arrays["x"]


def test_the_output_has_the_resolution_that_is_asked_for(square):
    model, x = square
    queries = torch.arange(20) / 20, torch.arange(5) / 5
    fields = model.predict(x, resolution="20x5")
    close(fields, model(torch.from_numpy(x), queries=queries)[:, 0].detach())
    close(fields.coordinates["x"], queries[0])
    assert (fields.axes, model.predict(x[0], resolution=3).axes) == ("nxy", "xy")


def test_the_input_is_found_whatever_it_is_called(square):
    (model, x), axis = square, np.arange(8) / 8
    expected = model.predict(x).values
    for raw in x[..., None], list(x), {"K": x}, {"x": axis, "y": axis, "medium": x}:
        close(model.predict(raw), expected)
    close(model.predict({"a": x.T, "b": x}, inputs="a:yxn"), expected)
    for raw, options, message in [
        ({"y": x}, {}, "Say which to use with --inputs"),
        ({"a": x, "b": x}, {}, "Say which to use with --inputs"),
        ({"x": x, "east": axis}, {}, "east .* may hold coordinates"),
        ({"a": x, "x": axis * 9, "y": axis}, {}, "not within the domain"),
        ({"a": x[:, 0], "x": axis}, {}, "gives 1-D points, and the model takes 2-D"),
        (x[0, 0], {}, "takes 1 channel on a 2-D grid"),
        (np.where(x > 0.9, np.nan, x), {}, "has NaN"),
        (x, {"resolution": 10**6}, "would take .* GB"),
        (x, {"resolution": "3x3x3"}, "2-D grid"),
        (x, {"steps": 2}, "no frames in time"),
    ]:
        with pytest.raises(ValueError, match=message):
            model.predict(raw, **options)


def test_an_input_in_other_units_draws_a_warning(square):
    model, x = square
    with pytest.warns(UserWarning, match="Check its units"):
        model.predict(3 + 9 * x)


@pytest.mark.parametrize("format", ["npz", "npy", "pt", "mat", "h5"])
def test_each_format_holds_the_prediction(square, tmp_path, format):
    model, x = square
    np.save(tmp_path / "a.npy", x)
    (tmp_path / "cut.npy").write_bytes((tmp_path / "a.npy").read_bytes()[:300])
    (failure,) = run(model, tmp_path, out=tmp_path / "out", format=format, resolution="5")
    assert "cut.npy cannot be read" in failure
    (path,) = (tmp_path / "out").iterdir()
    arrays = {key: array.read(()) for key, array in read_arrays(path).items()}
    close(arrays["data" if format == "npy" else "prediction"], model.predict(x, resolution=5))
    if format != "npy":
        close(arrays["y"].ravel(), np.arange(5) / 5)


def test_a_stepper_takes_any_number_of_steps(tmp_path):
    u = noise(COUNT, 4, 8)
    arrays = {"u": u, "t": np.arange(4) / 2}
    model, _ = trained_on(tmp_path, arrays, trajectories="u:ntx", spacing="open")
    fields = model.predict(u[:, 0], steps=7)
    close(fields, model.task.rollout(torch.from_numpy(u[:, 0]), 7)[:, :, 0].detach())
    close(fields.coordinates["t"], np.arange(1, 8) / 2)
    assert fields.axes == "ntx"
    close(model.predict(u[0, 0]), fields[0, :3])
    close(model.predict(u[0], inputs=":tx"), fields[0, :3])
    close(model.predict(u, steps=7, resolution=16)[..., ::2], fields)


@pytest.mark.parametrize("periodic", [True, False])
def test_interpolation_follows_a_smooth_function(periodic):
    coarse, fine = (Sampling.grid((torch.arange(n) / n,), ((0.0, 1.0),)) for n in (16, 50))
    known, asked = (
        torch.sin((2 * torch.pi if periodic else 2) * s.points[0]) for s in (coarse, fine)
    )
    np.testing.assert_allclose(interpolated(known, coarse, fine, periodic), asked, atol=2e-4)


def test_a_twin_gives_its_deviation(tmp_path):
    arrays = {"a": noise(COUNT, 9), "u": noise(COUNT, 1, 9)}
    arguments = {"twin": True, "modes": 4}
    model, data = trained_on(tmp_path, arrays, BasisAfterFunctional, arguments, spacing="open")
    assert not run(model, data.path, out=tmp_path / "out")
    written, (mean, std) = np.load(tmp_path / "out/train.npz"), served(model, data)
    close(written["prediction"], mean[:, 0])
    close(written["std"], std[:, 0])
    assert model.predict(arrays["a"], resolution=20).std.shape == (COUNT, 20)


def test_a_model_of_vectors_takes_its_own_grid_alone(tmp_path):
    arrays = {"a": noise(COUNT, 9), "u": noise(COUNT, 1, 9)}
    model, data = trained_on(tmp_path, arrays, MLP, {"width": 8}, spacing="open")
    close(model.predict(arrays["a"], resolution=18)[:, ::2], served(model, data)[0][:, 0])
    with pytest.raises(DataError, match=r"knows only the grid \[9\]"):
        model.predict(noise(COUNT, 18))


def test_a_grid_that_may_be_misread_is_refused_until_it_is_named():
    darcy, line = zoo.load("darcy/operator"), zoo.load("antiderivative/operator")
    media, functions = noise(20, 16, 16).round(), noise(40, 256)
    with pytest.raises(DataError, match=r"training had 16x16.*flattened"):
        darcy.predict(media.reshape(20, -1))
    for model, first, axes in (darcy, media, ":xyn"), (line, functions, ":xn"):
        with pytest.raises(DataError, match=f"{axes} for samples last"):
            model.predict(np.moveaxis(first, 0, -1))
        with warnings.catch_warnings(action="error"):
            named = model.predict(np.moveaxis(first, 0, -1), inputs=axes)
            close(named.values, model.predict(first).values)


def test_a_spacing_that_comes_from_the_keys_draws_a_warning_until_it_is_named():
    darcy, media = zoo.load("darcy/operator"), noise(2, 16, 16).round()
    with pytest.warns(UserWarning, match="spacing closed.*--spacing open"):
        darcy.predict({"coeff": media, "sol": media})
    with warnings.catch_warnings(action="error"):
        named = darcy.predict({"coeff": media, "sol": media}, spacing="open")
        close(named.values, darcy.predict(media).values)


def test_a_grid_on_a_part_of_the_domain_is_refused():
    darcy, medium, whole = zoo.load("darcy/operator"), noise(16, 16).round(), np.linspace(0, 1, 16)
    with pytest.raises(DataError, match=r"its y spans only 0 to 0\.5"):
        darcy.predict({"a": medium, "x": whole, "y": whole / 2})
    with warnings.catch_warnings(action="error"):
        darcy.predict({"a": medium, "x": whole, "y": whole})


def test_masked_values_are_not_taken_for_data():
    darcy, medium = zoo.load("darcy/operator"), np.ma.masked_array(np.ones((16, 16)), np.eye(16))
    for raw in medium, {"a": medium}:
        with pytest.raises(DataError, match="NaN"):
            darcy.predict(raw)
