import random

import numpy as np
import pytest
import torch

from zoo.runtime.atomic import drafted_folder
from zoo.runtime.hashing import tensor_bytes, tensor_digest
from zoo.runtime.seeding import kept_generators
from zoo.runtime.versions import Format, VersionError

MATRIX = torch.arange(6.0).reshape(2, 3)


@pytest.mark.parametrize(
    "tensor", [MATRIX.T, MATRIX[1], MATRIX[1:, 1], MATRIX[1, 1], MATRIX[:0], MATRIX > 2]
)
def test_a_tensors_bytes_are_numpys(tensor):
    assert bytes(tensor_bytes(tensor)) == tensor.numpy().tobytes()


def test_a_digest_tells_shapes_and_dtypes_apart_but_not_layouts():
    zeros = torch.zeros(2, 3)
    assert len({tensor_digest([z]) for z in (zeros, zeros.T, zeros.int(), zeros.bfloat16())}) == 4
    assert tensor_digest([MATRIX]) == tensor_digest([MATRIX.to_sparse()])


def test_a_seeded_block_repeats_and_leaves_the_generators_alone():
    def draws():
        return torch.rand(1).item(), np.random.rand(), random.random()  # noqa: NPY002

    with kept_generators():
        next_draws = draws()
    with kept_generators(2**40):
        first = draws()
    with kept_generators(2**40):
        assert draws() == first
    assert draws() == next_draws != first


def test_migrations_run_in_order_from_a_documents_version():
    steps = {v: lambda d, v=v: d | {"steps": [*d["steps"], v]} for v in (1, 3)}
    for version, taken in (1, [1, 3]), (2, [3]), (4, []):
        read = Format(4, steps).read({"version": version, "steps": []}, "f")
        assert read == {"version": 4, "steps": taken}


@pytest.mark.parametrize(("version", "mend"), [(4, "Upgrade"), ("x", "Upgrade"), (1, "Delete")])
def test_other_versions_are_refused(version, mend):
    with pytest.raises(VersionError, match=f"^f has format .*{mend}"):
        Format(3, oldest=2).read({"version": version}, "f")


def test_of_two_drafts_of_a_folder_the_quicker_stays(tmp_path):
    folder = tmp_path / "new" / "set"
    with drafted_folder(folder) as slow, drafted_folder(folder) as quick:
        for name, draft in ("slow", slow), ("quick", quick):
            (draft / name).mkdir(parents=True)
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["new", "quick", "set"]
