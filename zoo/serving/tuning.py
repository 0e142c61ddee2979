"""Fine-tuning: a network that starts from the weights of any source of `zoo.load`."""

import hashlib
import logging
import os
import warnings
import zipfile
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from zoo import models
from zoo.data.base import DataModule
from zoo.internals.module_state import uncompiled
from zoo.layers.continuous_hidden import continuous_layers
from zoo.layers.stock import SEQUENTIAL
from zoo.models.registry import create_model, origin_of
from zoo.recipes import Recipe, merged, shipped_recipes
from zoo.runtime.documents import Keywords, Settings
from zoo.runtime.hashing import tensor_bytes
from zoo.runtime.seeding import kept_generators
from zoo.saving import architecture, catalog, transfer
from zoo.saving.channel_mapping import Side, input_end, output_end
from zoo.saving.sources import locate
from zoo.saving.spec import ModelSpec
from zoo.saving.weights import prefix_of
from zoo.serving.loading import read
from zoo.tasks.operator import OperatorRegression
from zoo.tasks.scored import describe_data
from zoo.tasks.task import Task
from zoo.training.assembly import FineTuning
from zoo.training.linking import LINKED
from zoo.training.migration import with_old_defaults
from zoo.training.schema import class_of

_log = logging.getLogger(__name__)

_ONE_ANSWER = {"classification", "regression"}
_SPACING_FACTOR = 3
"""Points that lie so many times closer or farther apart, in cells, are unlike the source's."""


@dataclass(frozen=True)
class Source:
    """A trained network as its file has it. Nothing is built, so it may be of a user's class."""

    name: str
    weights: dict[str, Tensor]
    spec: ModelSpec
    """Empty for a file that holds weights alone."""
    statistics: dict[str, Tensor]
    """The task's own buffers, which a fine-tuning takes from its new data instead."""
    file: Path

    @classmethod
    def read(cls, name: str | os.PathLike) -> "Source":
        spec, saved = read(file := locate(name))
        if spec and spec.twin:
            raise ValueError(
                f"{name} is a twin, which has no weights to fine-tune. Name a network."
            )
        if spec and spec.architecture and spec.architecture.name == SEQUENTIAL:
            raise ValueError(
                f"{name} is resampled, and no recipe builds it. Start from the wide model and "
                "resample the result, or fit zoo.load(source).task with a Trainer of your own."
            )
        weights = {uncompiled(key): value for key, value in saved.items()}
        statistics = {}
        if spec:
            statistics = {key: value for key, value in weights.items() if "." not in key}
            weights = _under("model.", weights)
        if broken := [key for key, weight in weights.items() if not weight.isfinite().all()]:
            raise ValueError(f"{name} cannot be fine-tuned: its {broken[0]} is not finite")
        return cls(os.fspath(name), weights, spec or ModelSpec(None), statistics, file)

    @property
    def network_name(self) -> str | None:
        """The network's registered name, if it is one of the zoo's."""
        return self.spec.architecture.name if self.spec.architecture else None

    @property
    def arguments(self) -> Keywords:
        """Empty, unless the network is one of the zoo's."""
        return architecture.arguments_of(self.spec.architecture) if self.spec.architecture else {}

    @property
    def side(self) -> Side:
        return Side(self.arguments, self.spec.data)

    @property
    def is_zero_on_the_edge(self) -> bool:
        """Whether it ends in sines about 0. About the new data's mean, its edges would be wrong."""
        mean, ending = self.statistics.get("target_mean"), self.arguments.get("out_basis")
        return ending == "sine" and mean is not None and not mean.any()

    def digest(self) -> str:
        digest = hashlib.sha256()
        for name in sorted(self.weights):
            digest.update(tensor_bytes(self.weights[name].double()))
        return digest.hexdigest()[:12]


def with_source(recipe: Recipe, is_scored: bool = False, checkpoint: str | None = None) -> Recipe:
    """The recipe with the architecture and the weights of its key `pretrained`, if it has one.

    That architecture replaces a shipped recipe's. What the user has written overrides it.
    `is_scored` says that it is scored without training, so that it must fit the data as it is.
    A `checkpoint` that the command loads stands in for a shipped source, which may be newer.
    """
    name = recipe.config.get("pretrained")
    if name in (None, "null") or isinstance(recipe, FineTuning):
        return recipe
    if not isinstance(name, str | os.PathLike):
        raise ValueError(f"pretrained takes a source of zoo.load, such as a name, not {name!r}")
    source, settings = Source.read(name), recipe.settings
    digest, start = source.digest(), partial(_start_task, source, is_scored)
    if is_superseded := bool(checkpoint and name in catalog.names() and Path(checkpoint).is_file()):
        source = replace(Source.read(Path(str(checkpoint))), name=source.name)
    is_checkpoint = zipfile.is_zipfile(source.file)
    if is_scored and source.spec.version == 1:  # so it was split as then
        old = with_old_defaults(recipe)
        split = {key: value for key, value in old.overrides.items() if key == "data.split"}
        recipe = old if is_checkpoint else recipe.overridden(split)
    if (network := source.spec.architecture) and network.arguments:
        with kept_generators():
            cls = type(architecture.build(network))
        section = {k: v for k, v in network.arguments.items() if k not in LINKED}
        if not getattr(class_of(recipe, "data"), "keeps_origin", True):
            section.pop("radial", None)  # its kernels then all face one way
        written = {} if recipe.folder is None else {"model": settings.get("model")}
        asked, section["class_path"] = replace(recipe, settings=written), cls.__name__
        if class_of(asked, "model") is cls:  # another spelling would count as another class
            section["class_path"] = asked.config["model"]["class_path"]
        settings = merged({**settings, "model": section}, written)
        if class_of(asked := replace(recipe, settings=settings), "model") is models.ContinuousMLP:
            kept = _kept_features(source, asked.config["model"])
            settings = merged(settings, {"model": kept})
    if source.is_zero_on_the_edge and class_of(recipe, "task") is OperatorRegression:
        settings = {**settings, "task": {"target_mean": 0.0, **settings.get("task", {})}}
    # A twin knows no pretraining, so the network that is matched with it has none either.
    changes = {"twin.network.pretrained": None, "twin.network.freeze_body": False}
    overrides = {**recipe.overrides, "pretrained": source.name, **changes}
    known = vars(replace(recipe, settings=settings, overrides=overrides))
    trained_by = (source.spec.card or {}).get("recipe")
    return FineTuning(
        **known,
        start=None if is_superseded else start,
        digest=digest,
        checkpoint=source.file if is_checkpoint else None,
        trained_by=trained_by if trained_by in shipped_recipes() else None,
    )


def adapted(name: str | os.PathLike, freeze_body: bool, overrides: Keywords) -> nn.Module:
    """The source's network with other arguments, such as `out_features`."""
    source = Source.read(name)
    if not (source.network_name and (arguments := source.arguments)):
        raise ValueError(
            f"{name} holds none of the zoo's architectures. Name its class in a recipe: "
            "zoo.from_recipe(recipe, model='my_file.Net', pretrained=source)."
        )
    if "input_shape" in arguments and "in_channels" in overrides:
        shape = (arguments | overrides)["input_shape"]
        overrides["input_shape"] = (overrides.pop("in_channels"), *shape[1:])
    arguments |= overrides
    arguments |= _kept_features(source, arguments)
    model = create_model(source.network_name, **arguments)
    _start(source, model, Side(arguments), freeze_body)
    return model


def _kept_features(source: Source, asked: Settings) -> Keywords:
    """A `ContinuousMLP` takes other pieces, and the features between its layers stay."""
    if source.network_name != "continuous-mlp" or asked.get("features") is not None:
        return {}
    width, depth = source.arguments["width"], source.arguments["depth"]
    if depth == 1 or _comparable(asked.get("width", width)) == width:
        return {}
    return {"features": width if isinstance(width, int) else list(width[:-1])}


def _start_task(
    source: Source,
    is_scored: bool,
    task: Task,
    arguments: Keywords,
    data: DataModule,
    freeze_body: bool,
) -> None:
    before = source.spec.task.name if source.spec.task else "bare"
    if len(tasks := {before, task.saved_as} - {"bare"}) > 1 and tasks != _ONE_ANSWER:
        raise ValueError(f"{source.name} is for {before}, and this data is for {task.saved_as}")
    old, new = source.side, Side(arguments, describe_data(data))
    _start(source, task.model, new, freeze_body, is_scored)
    if is_scored and not (old.raw_scans or new.raw_scans):
        # The weights of KITTI's features are converted. Any other data is prepared as the source's.
        if (end := input_end(old, new)) and end.change:
            raise ValueError(
                f"{source.name} takes other inputs than this data's: {end.change}. "
                "Fine-tune it by `zoo fit`, and score that run."
            )
        task.load_state_dict(source.statistics, strict=False)
        task.trained_on = old.data if source.spec.task else None


def _start(
    source: Source, model: nn.Module, new: Side, freeze_body: bool, is_scored: bool = False
) -> None:
    old, network = source.side, source.spec.architecture
    name, arguments = origin_of(model) or ("", new.sizes)
    new, is_same_class = new._replace(sizes=arguments), name == source.network_name
    has_pieces = is_same_class and isinstance(model, models.ContinuousMLP)
    if has_pieces and _comparable(width := arguments["width"]) != old.sizes["width"]:
        before = {"width": old.sizes["width"]}
        kept = _kept_features(source, {**arguments, "features": old.sizes.get("features")})
        if kept and _comparable(arguments["features"]) == _comparable(kept["features"]):
            before["features"] = None  # they widened with its pieces, which muP's rates know
        with kept_generators():
            same = models.ContinuousMLP(**arguments | before)
        _start(source, same, new, freeze_body, is_scored)
        _log.info("Its width is %s, and was %s", width, old.sizes["width"])
        model.layers = same.with_width(width).layers
        pairs = zip(continuous_layers(model), continuous_layers(same), strict=True)
        if any(now.pieces < was.pieces and not now.basis for now, was in pairs):
            _log.warning(
                "Fewer pieces keep only some of the source's knots, so it must be trained again. "
                "`zoo export --width` fits fewer units to the same function."
            )
        return
    _log.info("%s starts from %s", type(model).__name__, source.name)
    if network and is_same_class:
        architecture.set_priors(model, network)
        for key in sorted(arguments.keys() - LINKED - {"features"}):
            if _comparable(now := arguments[key]) != _comparable(was := old.sizes.get(key, now)):
                _log.info("Its %s is %s, and was %s", key, now, was)
    ends = input_end(old, new), output_end(old, new)
    known = old.sizes if is_same_class else {}
    weights = _under(prefix_of(model, source.weights), source.weights)
    if (unused := len(source.weights) - len(weights)) > 0:
        _log.warning("%d of the source's tensors lie outside that network, and are unused", unused)
    trained = transfer.take_over(model, weights, arguments, known, *ends, is_scored)
    if network:
        architecture.build(network, model)  # it refuses another parameterization
    if is_same_class and "voxels" in arguments:
        _follow_scale(model, old, new)
    if freeze_body:
        transfer.freeze_all_but(model, trained)


@torch.no_grad()
def _follow_scale(model: nn.Module, old: Side, new: Side) -> None:
    """Kernels see offsets in cells, so other `voxels` suit the same weights to other units."""
    factor = new.sizes["voxels"][0] / old.sizes["voxels"][0]
    if isinstance(model, models.PCCNFlow) and model.own_motion is not None:
        model.get_parameter("own_motion.head.1.weight")[:3] *= factor  # the one output in units
    before, now = (getattr(side.preparation, "spacing", None) for side in (old, new))
    if before and now and not 1 / _SPACING_FACTOR < now / before / factor < _SPACING_FACTOR:
        voxels = ", ".join(f"{size * now / before:.2g}" for size in old.sizes["voxels"])
        warnings.warn(
            f"These points lie {now:.2g} apart, and the pretrained model's lay {before:.2g} apart. "
            f"If that is another unit or a scene of another size, set model.voxels to [{voxels}].",
            stacklevel=1,
        )


def _under(prefix: str, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}


def _comparable(value: object) -> object:
    return tuple(value) if isinstance(value, list) else value
