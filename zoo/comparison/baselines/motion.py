"""What a motion network has to beat."""

from typing import Any

import torch
from torch import Tensor

from zoo.comparison.baselines.base import Baseline, register
from zoo.tasks import Flow
from zoo.tasks.flow import truth_of
from zoo.tasks.motion_baselines import ICP, geometric_median

_FITTED_PAIRS, _FITTED_POINTS = 300, 4096


class _Motion(Baseline):
    def applies(self) -> bool:
        return isinstance(self.setup.task, Flow)

    def fit(self) -> None:
        """Learn nothing."""


@register
class ZeroMotion(_Motion):
    """Every point stays where it is."""

    label = "zero motion"

    def predict(self, batch: Any) -> Tensor:
        return self.setup.task.predict(batch, lambda pairs: torch.zeros_like(pairs.pos))


@register
class BestConstant(_Motion):
    """Every point moves by the one vector with the least error on the training pairs."""

    label = "best constant"

    def fit(self) -> None:
        some = self.setup.data.capped(max_train_samples=_FITTED_PAIRS)
        some.serve(some.view)  # without the network's neighbour lists
        motions = []
        for batch in some.loader(some.splits.train):
            truth, static, moving = truth_of(batch)
            motions.append(truth[static | moving][:: len(truth) // _FITTED_POINTS + 1].clone())
        self.motion = geometric_median(torch.cat(motions))

    def predict(self, batch: Any) -> Tensor:
        return self.setup.task.predict(batch, lambda x: self.motion.to(x.pos).expand_as(x.pos))


@register
class RigidMotion(_Motion):
    """The whole scan moves rigidly, as `ICP` finds it."""

    label = "ICP"

    def predict(self, batch: Any) -> Tensor:
        return self.setup.task.predict(batch, ICP())
