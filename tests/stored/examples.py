"""What was done with a release to make its stored files, for the tests to do again."""

import csv
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn

import zoo

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/expected.npz"))

_BRIEF = (
    "--trainer.max_epochs 3 --trainer.enable_progress_bar false "
    "--trainer.enable_model_summary false"
)
_TABLE = f"table/continuous-mlp --model.width 4 --model.depth 1 --data.batch_size 8 {_BRIEF}"
_PAIRS = (
    "pairs/operator --data.path data/pairs.npz --model.width 4 --model.depth 1 --model.modes 3 "
    f"--data.batch_size 4 {_BRIEF}"
)
FITS = {
    "table": f"{_TABLE} --data.path data/classes.csv",
    "pairs": _PAIRS,
    "clouds": "clouds/pccn --data.root data/clouds --data.cache_dir cache --data.max_points 16 "
    "--data.batch_size 4 --model.width 4 --model.points [8] --model.blocks [0] --model.k 4 "
    f"--model.pooled_levels 1 {_BRIEF}",
    "scans": "scans/pccn-segmentation --data.root data/scans --data.cache_dir cache "
    "--data.features [intensity] --data.batch_points 60 --model.width 4 --model.voxels [1,2] "
    f"--model.k 4 --seed_everything 1 {_BRIEF}",
}
"""Each is stored as a run that a signal has stopped."""
COMPARISON = f"{_TABLE} --data.path data/prices.csv"
"""It is stored finished, and also stopped between the network and the twin."""

RAW_INPUTS = {
    "models/table.safetensors": "data/classes.csv",
    "models/table.ckpt": "data/classes.csv",
    "models/pairs.safetensors": "data/pairs.npz",
    "models/pairs-ntk.safetensors": "data/pairs.npz",
    "models/clouds.safetensors": "data/clouds/ball/0.npy",
    "models/scans.safetensors": "data/scans/0.txt",
    "models/images.safetensors": "data/image.png",
    "models/images-nngp.safetensors": "data/image.png",
    "models/tensors.safetensors": "data/vectors.npy",
    "runs/finished": "data/prices.csv",
    "runs/finished/table-continuous-mlp/ntk.safetensors": "data/prices.csv",
    "runs/finished/table-continuous-mlp/nngp.safetensors": "data/prices.csv",
}
REGRESSORS = "ntk", "nngp", "own"


def own_network():
    """With PyTorch's uniform weights, on so few inputs that their sums are not Gaussian."""
    return nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 1))


def vectors():
    return torch.from_numpy(np.load("data/vectors.npy"))


def stored_kernels():
    """By name: a kernel, and the samples whose Gram matrix the store holds."""
    images = torch.from_numpy(np.load("data/images.npy"))
    return {
        "plain": (zoo.infinite_width(zoo.models.MLP(3, 1)), vectors()),
        "fused": (zoo.infinite_width(zoo.models.ConvNet((1, 8, 8), 2, depth=2)), images),
    }


def numbers_of(prediction):
    """All that a prediction holds of numbers, as one vector."""
    if isinstance(prediction, pd.DataFrame):
        parts = [prediction.select_dtypes("number")]
    elif isinstance(prediction, tuple):
        parts = prediction
    else:
        parts = [prediction, getattr(prediction, "std", None)]
    arrays = [np.asarray(part) for part in parts if part is not None and not callable(part)]
    return np.concatenate([array.astype(float).ravel() for array in arrays])


def regressed(name):
    model = own_network() if name == "own" else None
    regressor = zoo.load(f"models/regressor-{name}.safetensors", model=model)
    return numbers_of(regressor.predict(vectors() + 0.25, return_std=True))


def weights_of(checkpoint):
    state = torch.load(checkpoint, weights_only=True)["state_dict"]
    return np.concatenate([v.numpy().ravel() for k, v in state.items() if k.startswith("model.")])


def score_in(folder):
    """The headline score that `zoo test` wrote."""
    with Path(folder, "scores.csv").open() as stream:
        (row,) = csv.DictReader(stream)
    names = "test_miou", "test_accuracy", "test_relative_l2", "test_rmse"
    return next(float(row[name]) for name in names if name in row)
