"""A store gives the kernel's own matrix, or an error."""

import errno
import json
import shutil
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import zoo
from tests.kernels import test_function_twins as functions
from tests.kernels import test_point_twins as points
from tests.kernels.wide_copies import dense
from zoo.data import batches
from zoo.kernels.gram.store import store
from zoo.kernels.gram.store.keys import key_of
from zoo.kernels.gram.store.matrix import TiledMatrix
from zoo.kernels.program import duals, ops
from zoo.kernels.program.formulas import Formula
from zoo.models import MLP, ConvNet
from zoo.runtime.progress import duration


@pytest.fixture
def kernel():
    return zoo.infinite_width(MLP(3, 1, 16))


@pytest.fixture
def computed(monkeypatch):
    """The names of the tiles that are computed."""
    names, compute = [], TiledMatrix.compute

    def noted(self, row, column):
        compute(self, row, column)
        names.append(self.tile(row, column).name)

    monkeypatch.setattr(TiledMatrix, "compute", noted)
    return names


def tiles(folder):
    return sorted(folder.rglob("*.npz"))


def assert_same(ours, theirs, tolerance=1e-12):
    for one, other in zip(ours, theirs, strict=True):
        torch.testing.assert_close(dense(one), dense(other).double(), rtol=tolerance, atol=1e-12)


FAMILIES = {
    "vectors": lambda: (MLP(3, 1, 16), torch.randn(7, 3)),
    "images": lambda: (ConvNet((2, 6, 6), 1, 16, pool_every=2), torch.randn(7, 2, 6, 6)),
    "functions": lambda: (functions.network()(8), functions.on_a_line(7)),
    "meshes": lambda: (functions.network(mixing="dense")(8), functions.on_meshes(7)),
    "clouds": lambda: (points.classifier(), points.clouds(5, 6, 4, 7, 5)),
    "points": lambda: (points.segmenter(), points.clouds(5, 6, 4, 7, 5)),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_is_stored_and_found_again_by_a_new_model(family, tmp_path, computed):
    (model, x), grams = FAMILIES[family](), zoo.GramStore(tmp_path, block=3)
    kernel = zoo.infinite_width(model, assume_wide=True)
    for pair in ((x, None), (batches.take(x, slice(1, 5)), x)):
        assert_same(grams.compute(kernel, *pair), kernel(*pair, dtype=torch.float64), 1e-5)
    computed.clear()
    redrawn = FAMILIES[family]()[0]
    grams.compute(zoo.infinite_width(redrawn, assume_wide=True), x)
    assert computed == []


def test_only_half_is_computed_and_more_samples_reuse_it(kernel, tmp_path, computed):
    x, grams = torch.randn(12, 3), zoo.GramStore(tmp_path, block=3)
    grams.compute(kernel, x[:9])
    assert len(computed) == 6
    assert_same(grams.compute(kernel, x), kernel(x, dtype=torch.float64))
    assert len(computed) == len(set(computed)) == 10


def test_threads_do_not_change_a_bit(tmp_path):
    kernel, x = zoo.infinite_width(ConvNet((2, 6, 6), 1, 16)), torch.randn(40, 2, 6, 6)
    before, found = torch.get_num_threads(), []
    for threads in (1, 2):
        torch.set_num_threads(threads)
        found.append(zoo.GramStore(tmp_path / str(threads)).compute(kernel, x).ntk.dense())
    torch.set_num_threads(before)
    assert torch.equal(*found)


def test_another_model_data_or_precision_shares_no_tile(tmp_path, computed):
    def twin(activation=torch.tanh, **options):
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.conv, self.out = nn.Conv2d(2, 16, 3, padding=1), nn.Linear(16, 1)
                self.activation = activation

            def forward(self, x):
                return self.out(self.activation(self.conv(x)).mean((2, 3)))

        return zoo.infinite_width(Net(), **options)

    x, grams = torch.randn(2, 2, 4, 4), zoo.GramStore(tmp_path)
    nudged = x.clone()
    nudged[1, 1, 3, 3] += 1e-6
    jobs = [
        (twin(), x),
        (twin(), nudged),
        (twin(w_std=1.0), x),
        (twin(w_std=1.0 + 1e-9), x),
        (twin(parameterization="ntk"), x),
        (twin(torch.relu), x),
        (twin(torch.relu, backend="plain"), x),
        (twin(nn.LeakyReLU(0.1)), x),
        (twin(nn.LeakyReLU(0.2)), x),
        (twin(nn.ELU(1.0)), x),
        (twin(nn.ELU(1.0001)), x),
        (twin(lambda h: h * torch.sigmoid(h)), x),
        (twin(lambda h: h * torch.sigmoid(1.0001 * h)), x),
    ]
    for job in jobs:
        grams.compute(*job)
    assert len(set(computed)) == len(jobs)


def test_a_rule_that_has_changed_is_noticed(kernel, tmp_path, monkeypatch):
    x, grams, entry = torch.randn(4, 3), zoo.GramStore(tmp_path), TiledMatrix.corner
    grams.compute(kernel, x)
    monkeypatch.setattr(TiledMatrix, "corner", lambda *given: 1.1 * entry(*given))
    with pytest.raises(ValueError, match="a rule has changed"):
        grams.compute(kernel, x)


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    kernel, x = zoo.infinite_width(MLP(3, 1, 16)), torch.randn(11, 3).double()
    grams = zoo.GramStore(tmp_path_factory.mktemp("grams"), block=4)
    return grams, kernel, x, grams.compute(kernel, x).ntk


PICKS = st.integers(-11, 10) | st.lists(st.integers(0, 10), max_size=6) | st.builds(
    slice, st.integers(0, 11), st.integers(0, 11), st.integers(1, 5)
)  # fmt: skip


@given(PICKS, PICKS)
def test_any_part_can_be_read(stored, rows, columns):
    _, kernel, x, gram = stored
    torch.testing.assert_close(gram[rows, columns], kernel(x).ntk[rows][..., columns])


def test_it_opens_as_an_array_without_its_kernel(stored):
    grams, kernel, x, gram = stored
    (both,), expected = zoo.GramStore(grams.path).values(), kernel(x)
    np.testing.assert_allclose(np.asarray(both.nngp), expected.nngp)
    torch.testing.assert_close(gram @ x, expected.ntk @ x)
    torch.testing.assert_close(gram.diagonal(), expected.ntk.diagonal())
    with pytest.raises(KeyError, match="has no matrix"):
        grams["11x11"]


def test_format_1_opens(tmp_path):
    """Written as docs/methods.md describes it, and not by the store."""
    whole, blocks = np.arange(9.0).reshape(3, 3) + np.arange(9.0).reshape(3, 3).T, {"a": 2, "b": 1}
    for name, part in {"a/a": whole[:2, :2], "a/b": whole[:2, 2:], "b/b": whole[2:, 2:]}.items():
        file = tmp_path / f"tiles/k/{name}.npz"
        file.parent.mkdir(parents=True, exist_ok=True)
        np.savez(file, version=1, name=f"k/{name}", nngp=part[None], ntk=2 * part[None])
    index = {"version": 1, "kernel": "k", "backend": "plain", "dtype": "float64", "matrices": 1}
    index |= {"rows": list(blocks.items()), "columns": list(blocks.items()), "symmetric": True}
    (tmp_path / "3x3-0.json").write_text(json.dumps(index))
    np.testing.assert_array_equal(zoo.GramStore(tmp_path)["3x3-0"].ntk, 2 * whole)
    for text, message in ((json.dumps(index | {"version": 99}), "Upgrade"), ("{", "not a Gram")):
        (tmp_path / "3x3-0.json").write_text(text)
        with pytest.raises(ValueError, match=message):
            zoo.GramStore(tmp_path)["3x3-0"]


@given(st.floats(0, 1, exclude_max=True), st.sampled_from(["flip", "cut", "swap", "delete"]))
def test_a_damaged_tile_is_never_read_and_is_computed_again(stored, where, damage):
    grams, kernel, x, gram = stored
    before, (file, other, *_) = gram.dense(), tiles(grams.path)
    raw = bytearray(file.read_bytes())
    raw[at := int(where * len(raw))] ^= 0x10
    file.write_bytes({"flip": raw, "cut": raw[:at]}.get(damage, other.read_bytes()))
    if damage == "delete":
        file.unlink()
    try:
        read = gram.dense()
    except OSError as error:
        read = file.name in str(error) and before
    assert torch.equal(read, before)
    assert torch.equal(grams.compute(kernel, x).ntk.dense(), before)


def test_a_full_disk_stops_the_job_and_keeps_its_tiles(kernel, tmp_path, computed, monkeypatch):
    x, grams, save = torch.randn(9, 3), zoo.GramStore(tmp_path, block=3), np.savez

    def filling(stream, **arrays):
        if len(computed) == 4:
            stream.write(b"PK")
            raise OSError(errno.ENOSPC, "No space left on device")
        save(stream, **arrays)

    with monkeypatch.context() as patch:
        patch.setattr(np, "savez", filling)
        with pytest.raises(OSError, match="No space left"):
            grams.compute(kernel, x)
    assert (len(tiles(tmp_path)), list(tmp_path.rglob("*.partial"))) == (4, [])
    assert_same(grams.compute(kernel, x), kernel(x, dtype=torch.float64))
    assert len(computed) == 6


def test_a_job_too_large_for_the_disk_is_not_begun(kernel, tmp_path, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(free=1000)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    with pytest.raises(OSError, match="GB free"):
        zoo.GramStore(tmp_path / "new").compute(kernel, torch.randn(9, 3))
    assert list(tmp_path.iterdir()) == []


def test_two_jobs_share_a_store(tmp_path):
    x, kernels = torch.randn(30, 3), [zoo.infinite_width(MLP(3, 1, 16)) for _ in range(2)]
    expected = [kernel(x, dtype=torch.float64) for kernel in kernels]
    with ThreadPoolExecutor() as pool:
        found = pool.map(
            lambda kernel: zoo.GramStore(tmp_path, block=3).compute(kernel, x), kernels
        )
    for ours, theirs in zip(found, expected, strict=True):
        assert_same(ours, theirs)


def test_a_long_job_says_what_it_will_cost(kernel, tmp_path, monkeypatch, capsys):
    clock = iter([0.0, 3600.0, *range(100)])
    monkeypatch.setattr(store, "perf_counter", lambda: next(clock))
    regressor = zoo.KernelRegressor(kernel, ridge=0, store=zoo.GramStore(tmp_path, block=3))
    regressor.fit(torch.randn(9, 3), torch.randn(9))
    words = capsys.readouterr().err  # an hour for 9 of the 45 entries
    assert "about 5.0 hours for 45 entries on 1 rank" in words
    assert all(part in words for part in ("GB of disk", "GB of memory", "by 'cholesky'"))
    assert duration(30 * 86400) == "30 days"


def test_a_store_in_a_file_is_refused(kernel, tmp_path):
    Path(tmp_path, "file").write_text("mine")
    with pytest.raises(OSError, match="Cannot write to the Gram store"):
        zoo.GramStore(tmp_path / "file").compute(kernel, torch.randn(2, 3))


def test_a_new_process_finds_the_tiles_of_every_family(tmp_path, computed):
    script = (
        "import torch, zoo\n"
        "from tests.kernels.store.test_store import FAMILIES\n"
        "torch.manual_seed(0)\n"
        "for model, x in (family() for family in FAMILIES.values()):\n"
        "    zoo.GramStore(folder).compute(zoo.infinite_width(model, assume_wide=True), x)\n"
    )
    command = [sys.executable, "-c", f"folder = {str(tmp_path)!r}\n{script}"]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[3])
    exec(script, {"folder": tmp_path})
    assert (computed, len(tiles(tmp_path))) == ([], len(FAMILIES))


@pytest.mark.parametrize("block", [1, 3])
def test_dropout_raises_a_sample_with_itself_but_not_with_its_copy(block, tmp_path):
    model = nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Dropout(0.5), nn.Linear(16, 1))
    kernel, x = zoo.infinite_width(zoo.parameterize(model)), torch.randn(3, 3).double().repeat(2, 1)
    grams = zoo.GramStore(tmp_path, block=block)
    for pair in 2 * [(x, None), (x, x.clone()), (x, x), (x[:3], x)]:
        assert_same(grams.compute(kernel, *pair), kernel(*pair))


def test_a_changed_rule_that_keeps_the_diagonal_is_noticed(kernel, tmp_path, monkeypatch):
    x, grams, activate = torch.randn(4, 3), zoo.GramStore(tmp_path), ops.Activation.__call__

    def changed(self, context, k):
        left, right = context.variances(k)
        return activate(self, context, k._replace(nngp=(k.nngp + (left * right).sqrt()) / 2))

    grams.compute(kernel, x)
    monkeypatch.setattr(ops.Activation, "__call__", changed)
    with pytest.raises(ValueError, match="a rule has changed"):
        grams.compute(kernel, x)


@pytest.mark.parametrize(
    "source",
    [
        "class A(nn.Module):\n def forward(self, u): return N * u\nf = A()",
        "class A:\n def __call__(self, u): return N * u\nclass B(A): pass\nf = B()",
        "class A:\n gain = N\nf = A()",
        "class A:\n gain = property(lambda _: N)\nf = A()",
        "class A:\n act = staticmethod(lambda u: N * u)\nf = A()",
        "@dataclass\nclass A:\n _gain: int\nf = A(N)",
        "gain = N\nf = lambda u: (lambda: gain)() * u",
        "config = ModuleType('config')\nconfig.gain = N\nf = lambda u: config.gain * u",
        "f = torch.tensor(N).mul",
    ],
)
def test_a_key_follows_an_edit_to_a_users_activation(source):
    def key(number):
        names = {"nn": nn, "torch": torch, "dataclass": dataclass, "ModuleType": ModuleType}
        exec(source.replace("N", number), names := names | {"__name__": __name__})
        return key_of(names["f"])

    assert key("2") == key("2") != key("3")


def test_a_damaged_index_is_written_again(kernel, tmp_path):
    x, grams = torch.randn(4, 3), zoo.GramStore(tmp_path)
    expected = grams.compute(kernel, x)
    next(tmp_path.glob("*.json")).write_text("{")
    grams.compute(kernel, x)
    assert_same(*grams.values(), expected)


def as_format_1(folder):
    """Under a key that this release would not give."""
    (file,) = folder.glob("*.json")
    index = json.loads(file.read_text())
    for tile in tiles(folder):
        arrays = dict(np.load(tile))
        np.savez(tile, **arrays | {"name": f"old/{tile.parent.name}/{tile.stem}", "version": 1})
    (folder / "tiles" / index["kernel"]).rename(folder / "tiles/old")
    del index["inherited"]
    file.unlink()
    (folder / "1x1-old.json").write_text(json.dumps(index | {"version": 1, "kernel": "old"}))


@pytest.mark.parametrize("family", FAMILIES)
def test_tiles_of_format_1_are_found_by_their_samples(family, tmp_path, computed):
    (model, x), grams = FAMILIES[family](), zoo.GramStore(tmp_path, block=4)
    kernel = zoo.infinite_width(model, assume_wide=True)
    expected = [dense(gram) for gram in grams.compute(kernel, x)]
    as_format_1(tmp_path)
    computed.clear()
    assert_same(grams.compute(kernel, x), expected)
    assert computed == []


def test_only_those_tiles_of_format_1_that_a_correction_changes_are_computed(
    kernel, tmp_path, computed
):
    x, grams = torch.randn(12, 3), zoo.GramStore(tmp_path, block=4)
    grams.compute(kernel, x)
    as_format_1(tmp_path)
    block, _ = json.loads((tmp_path / "1x1-old.json").read_text())["rows"][1]
    for file in tiles(tmp_path):  # as if the rule had been wrong for the seventh sample alone
        arrays = dict(np.load(file))
        arrays["ntk"][:, 2] *= 1 + 1e-5 * (file.parent.name == block)
        arrays["ntk"][..., 2] *= 1 + 1e-5 * (file.stem == block)
        np.savez(file, **arrays)
    computed.clear()
    expected = kernel(x, dtype=torch.float64)
    assert_same(grams.compute(kernel, x), expected)
    assert len(computed) == 3
    (name,) = set(grams) - {"1x1-old"}
    assert_same(zoo.GramStore(tmp_path)[name], expected)


def test_another_model_inherits_no_tile(tmp_path, computed):
    x, grams, model = torch.randn(6, 3), zoo.GramStore(tmp_path, block=3), MLP(3, 1, 16)
    grams.compute(zoo.infinite_width(model, w_std=1.0), x)
    as_format_1(tmp_path)
    grams.compute(zoo.infinite_width(model, w_std=1.00001), x)
    assert len(computed) == 6


@pytest.mark.parametrize("definition", [ops.Affine, duals.relu])
def test_a_formula_keeps_its_tiles_when_renamed_but_not_when_corrected(
    definition, kernel, tmp_path, computed, monkeypatch
):
    x, grams = torch.randn(4, 3), zoo.GramStore(tmp_path)
    grams.compute(kernel, x)
    names = definition.__name__, definition.__qualname__
    definition.__name__ = definition.__qualname__ = "Renamed"
    try:
        grams.compute(kernel, x)
    finally:
        definition.__name__, definition.__qualname__ = names
    assert len(computed) == 1
    name, version = definition.stored_as
    monkeypatch.setattr(definition, "stored_as", Formula(name, version + 1))
    grams.compute(kernel, x)
    assert len(set(computed)) == 2


def test_a_key_follows_a_weak_reference_to_its_value():
    one, same, other = torch.ones(2), torch.ones(2), torch.zeros(2)
    keys = [key_of(weakref.ref(tensor)) for tensor in (one, same, other)]
    assert keys[0] == keys[1] != keys[2]
