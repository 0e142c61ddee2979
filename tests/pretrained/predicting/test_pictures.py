from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from zoo.cli import main
from zoo.report.pictures import sketches

PICTURE = Path("out/picture.predicted.png")


@pytest.fixture
def drawn(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    kept, save = [], sketches.save
    monkeypatch.setattr(sketches, "save", lambda some, file: (kept.extend(some), save(some, file)))
    return kept


def predict(*words):
    assert main(["predict", *words, "--out", "out"]) == 0


def test_the_first_images_are_drawn_and_the_picture_is_never_an_input(drawn):
    Path("out").mkdir()
    for at in range(9):
        Image.new("RGB", (32, 32), (25 * at, 90, 200)).save(f"out/{at}.png")
    predict("cifar10/convnet", "out")
    assert [sketch.file for sketch in drawn] == [f"{at}.png" for at in range(8)]
    assert drawn[2].sample[:, 0, 0].tolist() == [50, 90, 200]
    predict("cifar10/convnet", "out", "--no-picture")
    rows = Path("out/predictions.csv").read_text().splitlines()[1:]
    assert (len(drawn), len(rows)) == (8, 9)
    assert drawn[0].prediction.split()[0] == rows[0].split(",")[1]


def test_a_scan_is_drawn_in_the_axes_and_the_unit_that_the_model_saw(drawn):
    street = np.random.default_rng(0).uniform([-4, -4, -1.8, 0], [4, 4, -1.6, 1], (3000, 4))
    np.save("scan.npy", street[:, [1, 2, 0, 3]] * [100, 100, 100, 1])
    flags = "--up y --scale 0.01 --format npy --columns x,y,z,remission"
    predict("kitti/pccn-segmentation", "scan.npy", *flags.split())
    np.testing.assert_allclose(drawn[0].pos, street[:, :3])
    assert len(set(zip(drawn[0].classes, np.load("out/scan.npy"), strict=True))) == len(
        set(drawn[0].classes)
    )
    assert Image.open(PICTURE).width > 500


def test_only_what_moves_beside_a_turning_scene_is_coloured():
    pos = np.random.default_rng(0).uniform(-20, 20, (1000, 3))
    motion, is_car = np.cross([0, 0, 0.05], pos) + np.r_[1, 0, 0], pos[:, 0] > 14
    motion[is_car, 1] += 0.5
    np.testing.assert_allclose(sketches.own_motion(pos + 5e6, motion), 0.5 * is_car, atol=1e-6)


def test_frames_of_a_curve_are_drawn_as_one_plane(drawn):
    start = np.sin(np.arange(16) * np.pi / 8) / 4
    np.save("start.npy", start)
    predict("burgers/stepper", "start.npy", "--steps", "3")
    np.testing.assert_allclose(drawn[0].values, start, atol=1e-6)
    np.testing.assert_allclose(drawn[0].prediction.T, np.load("out/start.npz")["prediction"])
