import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jsonargparse import ArgumentParser

from datamodules import Burgers, BurgersSteps, Darcy, DataError, FunctionPairs


def same(tensor, array):
    expected = torch.tensor(np.asarray(array).tolist(), dtype=torch.float32)
    torch.testing.assert_close(tensor, expected, rtol=1e-6, atol=1e-6)


def whole(samples):
    return samples.__getitems__(range(len(samples)))


@pytest.mark.parametrize("memory_gb", [0, 1])
def test_every_format_gives_the_same_batch(save, random, any_format, memory_gb):
    a, u = np.asfortranarray(random(10, 2, 9, 13)), random(10, 9, 13)
    path = save({"a": a, "u": u}, any_format)
    test = FunctionPairs(path, path, stride=2, memory_gb=memory_gb).splits.tests["test"]
    assert isinstance(test.targets, torch.Tensor) == bool(memory_gb)
    order = [7, 2, 3, 2, 9]
    x, y, y_weights = test.__getitems__(order)
    same(x["values"], a[order, :, ::2, ::2])
    same(y, u[order, None, ::2, ::2])
    same(x["points"][1], np.arange(0, 13, 2) / 13)
    same(y_weights, np.full((1, 1, 5, 7), 1 / 35))
    assert "weights" not in x
    # As a spawned worker gets it: without the arrays, if they are read lazily.
    same(pickle.loads(pickle.dumps(test)).__getitems__(order)[1], y)


def test_lazy_files_are_not_sent_to_workers(save, random, any_format):
    path = save({"a": random(100, 200), "u": random(100, 200)}, any_format)
    assert len(pickle.dumps(FunctionPairs(path, memory_gb=0).splits.train)) < 20_000


def test_workers_read_a_lazy_file(save, random):
    u = random(12, 8)
    path = save({"a": u, "u": u}, "data.h5")
    data = FunctionPairs(path, path, memory_gb=0, num_workers=2, batch_size=3)
    same(torch.cat([y for _, y, _ in data.test_dataloader()])[:, 0], u)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.permutations("ncxy"), st.integers(1, 3), st.sampled_from([0, 1]))
def test_given_axes_in_any_order(save, served, order, stride, memory_gb):
    a, axes = np.arange(3 * 2 * 5 * 4).reshape(3, 2, 5, 4), "".join(order)
    path = save({"a": np.einsum(f"ncxy->{axes}", a)}, prefix=axes)
    x, *_ = served(
        path, inputs=f"a:{axes}", targets=f"a:{axes}", stride=stride, memory_gb=memory_gb
    )
    same(x["values"], a[..., ::stride, ::stride])


@pytest.mark.parametrize(
    ("inputs", "targets", "values", "y"),
    [
        ((16,), (16,), (1, 16), (1, 16)),
        ((16, 1), (1, 16), (1, 16), (1, 16)),
        ((7, 11), (7, 11), (1, 7, 11), (1, 7, 11)),
        ((3, 8, 8), (8, 8, 2), (3, 8, 8), (2, 8, 8)),
        ((6, 7, 8), (6, 7, 8), (1, 6, 7, 8), (1, 6, 7, 8)),
        ((8, 8), (16, 16), (1, 8, 8), (1, 16, 16)),
    ],
)
def test_axes_with_one_reading(save, served, random, inputs, targets, values, y):
    batch = served(save({"x": random(6, *inputs), "y": random(6, *targets)}))
    assert (batch[0]["values"].shape[1:], batch[1].shape[1:]) == (values, y)


@pytest.mark.parametrize(("inputs", "targets"), [((16,), (17, 16)), ((4, 9, 9), (4, 9, 9))])
def test_axes_with_several_readings(save, served, random, inputs, targets):
    with pytest.raises(DataError, match=r"more than one reading.*:ncx"):
        served(save({"x": random(6, *inputs), "y": random(6, *targets)}))


@pytest.mark.parametrize("dtype", [bool, np.uint8, np.int64, np.float16, ">f8"])
def test_any_real_type(save, served, random, dtype):
    a = (random(5, 8) * 2).astype(int).astype(dtype)
    same(served(save({"x": a, "y": a}))[0]["values"][:, 0], a.astype(float))


@pytest.mark.parametrize("form", ["v5.mat", "v73.mat"])
def test_files_of_the_fno_paper(save, served, random, form):
    darcy = {key: random(5, 9, 9) for key in ("coeff", "Kcoeff", "Kcoeff_x", "Kcoeff_y", "sol")}
    x, y, weights = served(save(darcy, form), stride=2, equal_weights=True)
    same(x["values"][:, 0], darcy["coeff"][:, ::2, ::2])
    same(y[:, 0], darcy["sol"][:, ::2, ::2])
    same(x["points"][0], np.linspace(0, 1, 5))
    same(weights, np.full((1, 1, 5, 5), 1 / 25))

    burgers = {key: random(5, 16) for key in ("a", "a_smooth", "a_smooth_x", "a_x", "u")}
    x, y, _ = served(save(burgers, form))
    same(x["values"][:, 0], burgers["a"])
    same(y[:, 0], burgers["u"])


def test_darcy_of_pdebench(save, served, random):
    centres = (np.arange(8) + 0.5) / 8
    arrays = {"nu": random(5, 8, 8), "tensor": random(5, 1, 8, 8)}
    x, y, weights = served(
        save(arrays | {"x-coordinate": centres, "y-coordinate": centres}, "data.h5")
    )
    same(x["values"][:, 0], arrays["nu"])
    same(y, arrays["tensor"])
    same(weights, np.full((1, 1, 8, 8), 1 / 64))


def test_files_of_deepxde(save, served, random):
    v, t, u = random(5, 9), np.linspace(0, 1, 9)[:, None], random(5, 9)
    for arrays in [{"X": [v, t], "y": u}, {"X_train0": v, "X_train1": t, "y_train": u}]:
        x, y, weights = served(save(arrays))
        same(x["values"][:, 0], v)
        same(y[:, 0], u)
        same(weights[0, 0], np.array([1, *[2] * 7, 1]) / 16)
    x, y, _ = served(save({"X": [v, random(30, 2)], "y": random(5, 30)}))
    assert (x["points"][0].shape, x["queries"].shape, y.shape) == ((9,), (30, 2), (5, 1, 30))
    with pytest.raises(DataError, match="unaligned"):
        served(save({"X_train0": v, "X_train1": random(5, 1), "y_train": random(5, 1)}))


@pytest.mark.parametrize("protocol", [2, 3, 4])
def test_object_arrays_of_older_numpy(tmp_path, served, random, protocol):
    v, path = np.asfortranarray(random(5, 9)), tmp_path / "old.npz"
    np.savez(path, y=v)
    with zipfile.ZipFile(path, "a") as archive, archive.open("X.npy", "w") as entry:
        header = {"descr": "|O", "fortran_order": False, "shape": (2,)}
        np.lib.format.write_array_header_1_0(entry, header)
        pickle.dump(np.fromiter([v, np.arange(9.0)], object), entry, protocol)
    same(served(path)[0]["values"][:, 0], v)


@pytest.mark.parametrize("suffix", [".npz", ".pt"])
def test_a_pickle_runs_no_code(tmp_path, suffix):
    class Folder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    path = tmp_path / f"data{suffix}"
    if suffix == ".npz":
        np.savez(path, X=np.fromiter([Folder()], object))
    else:
        torch.save({"x": Folder()}, path)
    with pytest.raises(DataError, match=r"could run code.*save"):
        FunctionPairs(path).load()
    assert not (tmp_path / "made").exists()


def test_one_file_with_a_training_and_a_test_part(save, random):
    arrays = {f"{k}_{part}": random(n, 8) for k in "xy" for part, n in [("train", 10), ("test", 3)]}
    for keys in [{}, {"inputs": "x_train", "targets": "y_train"}]:
        splits = FunctionPairs(save(arrays), **keys).splits
        assert (len(splits.train), len(splits.val)) == (9, 1)
        same(whole(splits.tests["test"])[1][:, 0], arrays["y_test"])


def test_splits_are_disjoint_seeded_and_capped_without_bias(save):
    ids = np.arange(100.0)[:, None].repeat(8, 1)
    data = FunctionPairs(save({"x": ids, "y": ids}))

    def members(data):
        parts = data.splits.train, data.splits.val, data.splits.tests["test"]
        return [set(whole(part)[1][:, 0, 0].tolist()) for part in parts]

    full, capped = members(data), members(data.capped(max_train_samples=18, max_test_samples=5))
    assert [len(part) for part in full] == [72, 8, 20]
    assert len(set.union(*full)) == 100
    assert [len(part) for part in capped] == [18, 2, 5]
    assert all(part <= bigger for part, bigger in zip(capped, full, strict=True))
    assert max(capped[0]) > 50
    assert members(FunctionPairs(data.path)) == full != members(FunctionPairs(data.path, seed=1))
    assert data.description.task_arguments["target_mean"] == pytest.approx([np.mean([*full[0]])])


def test_test_files_at_other_resolutions(save, random):
    paths = [save({"x": random(6, n, n), "y": random(6, n, n)}, prefix=str(n)) for n in (12, 24)]
    with pytest.raises(DataError, match=r"24x24 points.*--data\.spacing"):
        FunctionPairs(paths[0], paths).load()
    data = FunctionPairs(paths[0], paths, spacing="open")
    assert list(data.splits.tests) == ["test", "test_24"]
    tests = data.capped(max_points=40).splits.tests
    assert {name: test[0][1].shape[-1] for name, test in tests.items()} == {
        "test": 6,
        "test_12": 12,
    }
    with pytest.raises(DataError, match="2 input channels"):
        FunctionPairs(paths[0], save({"x": random(6, 2, 12, 12), "y": random(6, 12, 12)})).load()


def test_an_uneven_grid_on_its_own_domain(save, random):
    s, t, f = np.sort(random(11)) * 5 - 2, np.linspace(10, 20, 6), random(7, 11, 6)
    data = FunctionPairs(save({"f": f, "u": f, "x": s, "y": t}), val_fraction=0)
    _, y, weights = whole(data.splits.train)
    integrals = np.trapezoid(np.trapezoid(y.numpy(), t), s)
    same((y * weights).sum((2, 3)), integrals)
    domain = data.description.sizes["domain"]
    assert domain == ((s[0], s[-1]), (10, 20))
    mean = integrals.mean() / (10 * np.ptp(s))
    assert data.description.task_arguments["input_mean"] == pytest.approx([mean])


def test_the_advice_on_a_meshgrid_in_numpys_order_works(save, random, served):
    axes = {"xs": np.linspace(0, 2, 9), "ys": np.linspace(0, 1, 6)}
    path = save({"heat": random(5, 6, 9), "warmth": random(5, 6, 9), **axes})
    with pytest.raises(DataError, match=r"--data\.inputs and --data\.targets"):
        served(path)
    keys = {"inputs": "heat", "targets": "warmth"}
    with pytest.raises(DataError, match=r"--data\.points '\[ys, xs\]'"):
        served(path, **keys)
    as_stored = served(path, **keys, points=["ys", "xs"])[1]
    with pytest.raises(DataError, match="name it as heat:nyx"):
        served(path, **keys, points=["xs", "ys"])
    turned = served(path, inputs="heat:nyx", targets="warmth:nyx", points=["xs", "ys"])[1]
    assert torch.equal(turned, as_stored.mT)


def test_queries_on_another_domain(save, random):
    path = save({"a": random(5, 8), "u": random(5, 12), "hertz": np.linspace(0, 50, 12)})
    sizes = FunctionPairs(path, queries="hertz", domain=[[0, 2]]).description.sizes
    assert (sizes["domain"], sizes["out_domain"]) == (((0, 2),), ((0, 50),))
    with pytest.raises(DataError, match=r"hertz.*may hold coordinates"):
        FunctionPairs(path).load()


def test_parameters_constant_channels_and_zero_targets(save, random, any_format):
    viscosity = random(6)
    arrays = {"a": 1e2 + random(6, 8), "u": np.zeros((6, 8)), "nu": viscosity, "g": np.array(0.1)}
    path = save(arrays, any_format)
    data = FunctionPairs(path, path, parameters=["nu", "g"], val_fraction=0)
    values = whole(data.splits.tests["test"])[0]["values"]
    same(values[:, 1:], np.stack([viscosity, np.full(6, 0.1)], 1)[..., None].repeat(8, 2))
    arguments = data.description.task_arguments
    assert arguments["input_std"] == pytest.approx([arrays["a"].std(), viscosity.std(), 0], 1e-3)
    assert (arguments["target_mean"], arguments["target_std"]) == ([0], [0])


def test_parameters_alone_as_inputs(save, served, random):
    arrays = {"u": random(6, 8, 9), "params": random(6, 2)}
    x, *_ = served(save(arrays), targets="u", parameters="params")
    same(x["values"][:, :, 3, 4], arrays["params"])


@pytest.mark.parametrize("memory_gb", [0, 1])
@pytest.mark.parametrize("mask_shape", [(6, 8, 9), (8, 9)])
def test_masked_points_may_be_nan(save, random, mask_shape, memory_gb):
    mask = random(*mask_shape) > 0.3
    u = np.where(mask, random(6, 8, 9), np.nan)
    path = save({"a": u, "u": u, "mask": mask}, "data.h5")
    data = FunctionPairs(path, path, val_fraction=0, memory_gb=memory_gb)
    x, y, weights = whole(data.splits.tests["test"])
    same(x["values"][:, 0], np.nan_to_num(u))
    same(y[:, 0], np.nan_to_num(u))
    same(x["weights"], np.isfinite(u) / 72)
    same(weights.expand_as(y)[:, 0], x["weights"])
    assert data.description.task_arguments["target_std"] == pytest.approx([np.nanstd(u)])


def test_given_weights_keep_their_total_under_a_stride(save, served, random):
    weights = random(8)
    x, _, y_weights = served(
        save({"a": random(5, 8), "u": random(5, 8), "weights": weights}), stride=2
    )
    same(y_weights[0, 0], 2 * weights[::2])
    same(x["weights"], np.tile(2 * weights[::2], (5, 1)))


@pytest.mark.parametrize("memory_gb", [0, 1])
@pytest.mark.filterwarnings("ignore:.*scale them")
def test_meshes_of_their_own(save, random, any_format, memory_gb):
    counts = [20, 31, 12, 25, 17, 9, 22, 14, 28, 11, 30]
    sizes = {"nodes": 2, "a": 3, "u": 1, "weights": 1}
    arrays = {key: [random(count, size) for count in counts] for key, size in sizes.items()}
    path = save(arrays, any_format)
    x, y, weights = (
        FunctionPairs(path, path, memory_gb=memory_gb).splits.tests["test"].__getitems__([2, 0])
    )
    assert (x["points"].shape, x["values"].shape) == ((2, 20, 2), (2, 3, 20))
    same(x["points"][0, :12], arrays["nodes"][2])
    same(x["values"][1], arrays["a"][0].T)
    same(y[0, 0], np.pad(arrays["u"][2][:, 0], (0, 8)))
    same(x["weights"][0], np.pad(arrays["weights"][2][:, 0], (0, 8)))
    same(weights[:, 0], x["weights"])


def test_padded_meshes_with_estimated_weights(save, random):
    square = np.array([[0, 0], [0, 1], [1, 0], [1, 1], [0.4, 0.5], [np.nan, np.nan]])
    arrays = {"a": random(3, 6), "u": random(3, 6), "counts": np.array([5, 4, 5])}
    paths = [save(arrays | {"pos": np.stack([square * k] * 3)}, prefix=str(k)) for k in (1, 2)]
    data = FunctionPairs(*paths)
    x, *_ = whole(data.splits.tests["test"])
    same(x["weights"].sum(1), [4, 4, 4])
    assert x["weights"][1, 4] == x["values"][1, 0, 4] == 0
    assert x["points"].isfinite().all()
    assert data.description.sizes["domain"] == ((0, 2), (0, 2))


def test_shared_and_curvilinear_points(save, served, random):
    nodes = random(30, 2)
    x, y, _ = served(save({"a": random(4, 30), "u": random(4, 30, 2), "points": nodes}))
    same(x["points"], nodes)
    assert (x["weights"].shape, y.shape) == ((30,), (4, 2, 30))

    arrays = {key: random(4, 6, 7) for key in ("X", "Y", "a", "u")}
    x, y, weights = served(
        save(arrays), inputs="a", targets="u", points=["X:npp", "Y:npp"], equal_weights=True
    )
    same(x["points"][..., 1], arrays["Y"].reshape(4, 42))
    same(y, arrays["u"].reshape(4, 1, 42))
    areas = np.ptp(arrays["X"], axis=(1, 2)) * np.ptp(arrays["Y"], axis=(1, 2))
    same(weights, np.broadcast_to(areas[:, None, None] / 42, (4, 1, 42)))


def test_equal_weights_are_in_the_domains_units(save, served, random):
    path = save({"a": random(4, 30), "u": random(4, 30), "points": random(30, 2) * [400, 100]})
    x, _, _ = served(path, equal_weights=True, domain=[[0, 400], [0, 100]])
    same(x["weights"], np.full(30, 400 * 100 / 30))


def test_plain_keys_beside_test_keys_are_the_training_part(save, random):
    arrays = {"x": random(9, 8), "y": random(9, 8), "x_test": random(4, 8), "y_test": random(4, 8)}
    splits = FunctionPairs(save(arrays), val_fraction=0).splits
    same(whole(splits.train)[1][:, 0].sort(0).values, np.sort(arrays["y"], 0))
    same(whole(splits.tests["test"])[1][:, 0], arrays["y_test"])


def test_coordinates_in_one_file_only(save, random):
    arrays = {"a": random(4, 8), "u": random(4, 8)}
    bare, placed = save(arrays, prefix="bare_"), save(arrays | {"x": np.linspace(0, 1, 8)})
    for paths in (bare, placed), (placed, bare):
        with pytest.raises(DataError, match=r"bare_data\.npz: it has no points"):
            FunctionPairs(*paths).load()
    test = FunctionPairs(placed, bare, spacing="closed").splits.tests["test"]
    same(test.points.points[0], np.linspace(0, 1, 8))


def test_an_unused_number_for_each_sample_is_warned_of(save, random):
    with pytest.warns(UserWarning, match=r"viscosity \[5\] has a number for each sample"):
        FunctionPairs(save({"a": random(5, 20), "u": random(5, 20), "viscosity": random(5)})).load()


def test_the_log_names_every_inferred_role(save, random, caplog):
    caplog.set_level("INFO")
    FunctionPairs(save({"a": random(5, 8), "u": random(5, 8, 2), "mask": np.ones(8)})).load()
    assert "inputs a:nx; targets u:nxc; mask mask; spacing not known" in caplog.text


ONES, STEPS = np.ones((5, 8)), np.arange(8.0)
HOLED = np.where(np.arange(40).reshape(5, 8) == 27, np.nan, 1)


@pytest.mark.parametrize(
    ("arrays", "options", "message"),
    [
        ({"u": ONES[:4]}, {}, r"a \[5, 8\] has 5 samples, but u \[4, 8\] has 4"),
        ({}, {"inputs": "b"}, r"no key 'b'.*a \[5, 8\], u \[5, 8\]"),
        ({"f": ONES}, {}, "no single reading"),
        ({"other": ONES}, {}, "role of other"),
        ({"a": HOLED}, {}, r"a \[5, 8\] has NaN.*sample 3"),
        ({"u": HOLED}, {"memory_gb": 0}, r"u \[5, 8\] has NaN.*sample 3"),
        ({"u": ONES * 1e300}, {}, "too large for float32"),
        ({"u": ONES * 1j}, {}, "not real"),
        ({"x": STEPS[::-1]}, {}, "not in rising order: 7, then 6"),
        ({"x": STEPS // 2}, {}, "repeats a coordinate"),
        ({"x": np.array([*STEPS[:7], 6 + 1e-9])}, {}, "rounded to float32"),
        ({"x": HOLED[3]}, {}, "NaN or infinite coordinates"),
        ({"x": STEPS[:7]}, {}, r"does not fit points of shape \[7\]"),
        ({"x": STEPS}, {"domain": [[0, 1]]}, "not within the domain"),
        ({"x": STEPS, "grid": STEPS}, {}, "both grid and x"),
        ({"xy": np.ones((5, 8, 2))}, {"inputs": "a", "targets": "u"}, "may hold coordinates"),
        ({"mask": ONES * 2}, {}, "not all 0 or 1"),
        ({"mask": ONES * 0}, {}, "leaves no point"),
        ({"weights": -ONES}, {}, "negative"),
        ({"params": STEPS}, {}, "one row of parameters"),
        ({"params": HOLED}, {}, "NaN or infinite parameters"),
        ({"pos": np.ones((8, 2))}, {}, "do not fill 2 dimensions"),
        ({"pos": np.eye(8)[:, :2]}, {"stride": 2}, "scattered"),
        ({"pos": [np.eye(n)[:, :2] for n in (8, 7, 8, 8, 8)]}, {}, "numbers of points in sample 1"),
        ({"a": [np.ones(n) for n in (8, 7, 8, 8, 8)]}, {}, "not on one grid"),
        ({}, {"inputs": "a:nxy"}, "cannot have the axes"),
        ({}, {"history": 2}, "need trajectories"),
    ],
)
def test_bad_files_are_named_with_their_cause(save, served, arrays, options, message):
    with pytest.raises(DataError, match=r"data\.npz.*" + message):
        served(save({"a": ONES, "u": ONES} | arrays), **options)


@pytest.mark.parametrize("kept", [0, 0.5])
def test_a_cut_off_file(save, random, any_format, kept):
    path = save({"a": random(50, 8), "u": random(50, 8)}, any_format)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * kept)])
    with pytest.raises(DataError, match=any_format):
        FunctionPairs(path).load()


def test_missing_files(tmp_path):
    with pytest.raises(DataError, match=r"--data\.path"):
        FunctionPairs().load()
    with pytest.raises(DataError, match="not a file"):
        FunctionPairs(tmp_path / "data.pt").load()
    with pytest.raises(DataError, match=r"darcy_train_16\.pt is not in"):
        Darcy(root=tmp_path).load()


def test_darcy(data_root):
    splits = Darcy(root=data_root, val_fraction=0).splits
    coarse, fine = (whole(splits.tests[name]) for name in ("test", "test_32"))
    assert len(splits.train) == 1000
    same(fine[0]["points"][0], np.arange(32) / 32)
    same(fine[1][..., ::2, ::2], coarse[1])
    assert fine[2].unique().tolist() == [1 / 1024]


def test_burgers(data_root):
    file = torch.load(data_root / "operators/burgers_test_16.pt")
    for data in (Burgers(root=data_root), BurgersSteps(root=data_root / "operators")):
        x, y, _ = whole(data.splits.tests["test"])
        same(x["values"][:, 0], file["x"].numpy())
        same(x["points"][0], np.arange(16) / 16)
        same(y.view(400, 16, 16), file["y"][:, 1:].numpy())


def test_pickled_download_of_deepxde(data_root, served):
    x, y, _ = served(data_root / "operators/deepxde_pickled.npz")
    plain = np.load(data_root / "operators/antiderivative_train.npz")
    same(x["values"][:, 0], plain["v"])
    same(y[:, 0], plain["u"])


def test_a_domain_settles_the_number_of_axes(save, served, random):
    path = save({"x": random(6, 4, 9, 9), "y": random(6, 4, 9, 9)})
    assert served(path, domain=[[0, 1]] * 2)[1].shape == (6, 4, 9, 9)
    assert served(path, domain=[[0, 1]] * 3)[1].shape == (6, 1, 4, 9, 9)


def test_groups_that_lack_a_key_are_not_misaligned(save, served):
    arrays = {f"{i}/{key}": STEPS for key, ids in [("a", "012"), ("u", "123")] for i in ids}
    with pytest.raises(DataError, match=r"no key 'a'.*0/a"):
        served(save(arrays, "data.h5"), inputs="a", targets="u")


def test_options_from_the_command_line(save, random):
    parser = ArgumentParser()
    parser.add_class_arguments(FunctionPairs, "data")
    path = save({"b": random(10, 8, 2), "c": random(10, 8), "d": random(10, 6, 8)})
    options = {"path": path, "inputs": "[b, c]", "targets": "d:ntx", "frames": "[1, null]"}
    options |= {"domain": "[[0, 2]]", "batch_size": 4}
    settings = parser.parse_args([f"--data.{key}={value}" for key, value in options.items()])
    x, y, _ = next(iter(FunctionPairs(**settings.data).train_dataloader()))
    assert (x["values"].shape, y.shape, x["points"][0][4]) == ((4, 3, 8), (4, 5, 8), 1)
