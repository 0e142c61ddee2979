"""Files of every format version keep loading, and keep their predictions.

For a new version, write its folder once: python -m tests.pretrained.loading.test_formats
"""

import json
import math
import tempfile
from pathlib import Path

import pandas as pd
import pytest

import zoo
from tests.pretrained.loading.examples import fitted
from zoo.pretrained.format import VERSION
from zoo.tasks import KernelBaseline

FORMATS = Path(__file__).with_name("formats")
ROWS = {"size": [2.5, 11.0], "kind": ["a", "b"]}
FILES = "network.safetensors", "twin.safetensors", "network.ckpt"


@pytest.mark.parametrize("version", range(1, VERSION + 1))
@pytest.mark.parametrize("name", FILES)
def test_a_stored_file_predicts_as_it_did(version, name):
    expected = json.loads((FORMATS / f"{version}/expected.json").read_text())[name]
    found = zoo.load(FORMATS / f"{version}/{name}").predict(ROWS)
    pd.testing.assert_frame_equal(found, pd.DataFrame(expected), rtol=1e-5)


def write(folder, table):
    rows = "".join(f"{at},{'ab'[at % 2]},{100 + 20 * math.sin(at / 3):.1f}\n" for at in range(20))
    table.write_text(f"size,kind,price\n{rows}")
    options = {"model": {"width": 4, "depth": 1}, "data": {"path": str(table)}}
    task, data = zoo.from_recipe("table/continuous-mlp", **options)
    fitted(twin := KernelBaseline(task, ridge=0.01), data)
    folder.mkdir(parents=True)
    fitted(task, data).save_checkpoint(folder / FILES[2], weights_only=True)
    expected = {}
    for name, module in zip(FILES, (task, twin, task), strict=True):
        trained = zoo.TrainedModel.of(module)
        expected[name] = trained.predict(ROWS).to_dict("list")
        if name.endswith(".safetensors"):
            trained.save(folder / name)
    (folder / "expected.json").write_text(json.dumps(expected, indent=1) + "\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        write(FORMATS / str(VERSION), Path(scratch, "table.csv"))
