"""Function pairs for models that take vectors or clouds.

The batches are the same in every view. The task standardises a function before a model sees it,
so it is the task that then lays it out, by the argument that is made here.
"""

import math
from typing import Any

from zoo.data.base import DataError, Description
from zoo.data.functions.samples import Pairs, Sampling


def in_view(
    view: str, description: Description, pairs: Pairs, tests: dict[str, Pairs]
) -> tuple[Description, dict[str, Pairs]]:
    """The description for that view, and the test sets that it serves: the first alone.

    The others have other resolutions, at which a vector has another length, and a window of
    neighbours another size.
    """
    if view == "grid":
        return description, tests
    describe = _as_vectors if view == "vector" else _as_clouds
    sizes, layout = describe(description.sizes, pairs, tests["test"])
    arguments = description.task_arguments | {"view": {"name": view, **layout}}
    description = Description("operator", sizes, arguments, target_name=description.target_name)
    return description, {"test": tests["test"]}


def _as_vectors(sizes: dict[str, Any], pairs: Pairs, test: Pairs) -> tuple[dict, dict]:
    points, queries = _axes(pairs.points), _axes(pairs.queries)
    if (_axes(test.points), _axes(test.queries)) != (points, queries):
        raise DataError(
            "The test set has another grid than the training set, and a model of vectors knows "
            "one only. Use a function machine, such as OperatorNetwork."
        )
    lengths = {
        "in_features": sizes["in_channels"] * math.prod(map(len, points)),
        "out_features": sizes["out_channels"] * math.prod(map(len, queries)),
    }
    return lengths, {"points": points, "queries": queries}


def _axes(sampling: Sampling) -> list[list[float]]:
    if not isinstance(sampling.points, tuple):
        raise DataError(
            "Functions on scattered points have no 'vector' view. "
            "Use a model that takes their 'grid' or 'points' view."
        )
    return [axis.tolist() for axis in sampling.points]


def _as_clouds(sizes: dict[str, Any], pairs: Pairs, test: Pairs) -> tuple[dict, dict]:
    for given, asked in ((part.points, part.queries) for part in (pairs, test)):
        if asked.points is not given.points or not (given.mask is None or given.mask is asked.mask):
            raise DataError(
                "The targets are not known at the inputs' own points, where a model of clouds "
                "answers. Use a function machine, such as OperatorNetwork."
            )
    dim = len(sizes["domain"])
    channels = {"in_channels": sizes["in_channels"] + dim, "out_features": sizes["out_channels"]}
    return {"dim": dim, **channels}, {"domain": [list(bounds) for bounds in sizes["domain"]]}
