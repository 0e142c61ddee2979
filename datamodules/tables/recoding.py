"""Another table's features, laid out as those of the table that a model was trained on."""

from typing import Any

import torch
from torch import Tensor

from zoo.data.base import DataError
from zoo.data.tables.preparation import TablePreparation


def recoded(x: Tensor, layout: dict[str, Any], trained: TablePreparation) -> Tensor:
    """`x` with the trained features in their order, and with the trained codes for its labels.

    Columns are matched by name, or by their place if a table has no header.
    """
    names = {name: name for name in layout["columns"]}
    if not (layout["named"] and trained.named):
        if len(names) != len(trained.columns):
            raise DataError(
                f"it has {len(names)} columns, and the model was trained on {len(trained.columns)}."
            )
        names = dict(zip(names, trained.columns, strict=True))
    own = {names[f["name"]]: (x[:, at], f["labels"]) for at, f in enumerate(layout["features"])}
    target = names[layout["target"]]
    if target != trained.target and trained.target in own:
        raise DataError(f"the model predicts {trained.target!r}. Pass that as --data.target.")
    columns = []
    for feature in trained.features:
        name, known = feature["name"], feature["labels"]
        if name not in own:
            raise DataError(f"the model takes the column {name!r}, which is no feature here.")
        values, labels = own[name]
        if (labels is None) != (known is None):
            kind, option = ("numbers", "numeric") if known is None else ("labels", "categorical")
            raise DataError(f"the model takes {kind} in column {name!r}. See --data.{option}.")
        if known is not None:
            codes = {label: code for code, label in enumerate(known)}
            if new := [label for label in labels if label not in codes]:
                raise DataError(f"column {name!r} holds {new[0]!r}, which the model has not seen.")
            values = x.new_tensor([codes[label] for label in labels])[values.long()]
        columns.append(values)
    return torch.stack(columns, dim=1)
