"""Every shipped recipe runs, on a few samples and for one step."""

import math

import pytest
import torch

import zoo
from zoo.recipes import load_recipe, shipped_recipes
from zoo.training.config import RunConfig

FEW = {"train_samples": 3, "test_samples": 1}
BENCHMARKS = {
    "DarcyBenchmark": FEW | {"solver_points": 13, "resolution": 7, "test_resolutions": [13]},
    "BurgersBenchmark": FEW | {"resolution": 16, "test_resolutions": [32]},
    "NavierStokesBenchmark": FEW | {"resolution": 8, "duration": 12, "rollout": 2},
}
GENERATED = ("Digits", "GeneratedOperator", "GeneratedMeshes", "GeneratedShapes", *BENCHMARKS)
BRIEFLY = {
    "trainer.max_steps": 1,
    "trainer.accelerator": "cpu",
    "trainer.devices": 1,
    "trainer.precision": "32-true",
    "data.max_train_samples": 3,
    "data.max_test_samples": 1,
}


def users_scans(folder):
    for name in "abcd":
        points = torch.rand(60, 3) * 5
        lines = (f"{x} {y} {z} {int(z > 2)}" for x, y, z in points.tolist())
        (folder / f"{name}.txt").write_text("\n".join(["x y z label", *lines]))
    return folder


def users_spectra(folder):
    torch.save({"spectra": torch.randn(12, 16), "y": torch.randn(12)}, folder / "spectra.pt")
    return folder / "spectra.pt"


def data_options(kind, root, scratch):
    """Points a recipe at the data that there is, and keeps its samples small."""
    cache = {"cache_dir": scratch / "cache"}
    return {
        "Table": lambda: {"path": root / "tabular/yacht.csv"},
        "FunctionPairs": lambda: {"path": root / "operators/darcy_train_16.pt"},
        "FunctionLabels": lambda: {"path": users_spectra(scratch)},
        "ModelNet": lambda: {"classes": 10, "max_points": 64, **cache},
        "CloudFolder": lambda: {"root": root / "ModelNet10", "max_points": 64, **cache},
        "LabelledScans": lambda: {"root": users_scans(scratch), **cache},
        "SemanticKITTI": lambda: {"max_points": 200},
        "KITTIFlow": lambda: {"max_points": 200},
    }.get(kind, lambda: BENCHMARKS.get(kind, {}))()


@pytest.mark.parametrize("name", shipped_recipes())
def test_a_recipes_keys_and_values_are_valid(name):
    recipe = load_recipe(name)
    assert RunConfig(recipe.for_twin()).values.description


@pytest.mark.filterwarnings("ignore", "error:.* failed")  # as a baseline may
@pytest.mark.parametrize("name", shipped_recipes())
def test_a_recipe_runs(name, request, tmp_path, with_baselines):
    config = load_recipe(name).config
    kind = config["data"]["class_path"]
    root = tmp_path if kind in GENERATED else request.getfixturevalue("data_root")
    data = {"root": root, **data_options(kind, root, tmp_path)}
    if "uncapped_statistics" in config["data"]:
        data["uncapped_statistics"] = False
    if config["data"].get("num_workers"):
        data["num_workers"] = 1
    options = BRIEFLY | {f"data.{key}": value for key, value in data.items()}
    # On so few samples "auto" would be exact, and pair all edges or pixels.
    if ("pccn" in name or "blurred" in name) and kind not in GENERATED:
        options |= {"twin.solver": "features", "twin.n_components": 16}
    if kind == "KITTIFlow":  # each feature of its Monte Carlo twin takes a pass
        options |= {"twin.samples": 2, "twin.n_components": 4}
    if kind in BENCHMARKS:
        small = {"width": 4, "depth": 1, "nodes": 5, "modes": 3, "out_modes": 3}
        options |= {f"model.{key}": small[key] for key in small.keys() & config["model"].keys()}
        options |= {"twin.n_components": 16}
    rows = zoo.compare(name, **options)

    assert all(map(math.isfinite, rows["test"]))
    asked = set(config.get("predictors", ["network", "ntk", "nngp", "baseline"]))
    assert set(rows["predictor"]) == asked


def test_cntk_2k_gives_the_independently_measured_accuracy(data_root):
    rows = zoo.compare("cifar10/cntk-2k", predictors=["ntk"], data={"root": data_root})
    assert rows["test"].item() == pytest.approx(0.410, abs=0.003)
