"""The steps that lose something: Nystrom's method for activations, and principal components."""

import math
from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from zoo.kernels.backends.features.blocks import Block, Features
from zoo.kernels.backends.features.landmarks import (
    centroids,
    exhausts_float32,
    principal,
    random_rows,
    whitening,
)
from zoo.kernels.backends.features.linear import BY_ENTRY, Stacked
from zoo.kernels.backends.features.rule import Given, Request, Rule, features_rule, only
from zoo.kernels.backends.features.stage import Stage
from zoo.kernels.backends.products import inner, inner_lower
from zoo.kernels.feature_map import Kind
from zoo.kernels.program import ops
from zoo.kernels.program.non_gaussian import NonGaussianActivation, NonGaussianMeans
from zoo.kernels.program.steps import Side, Step

_ROWS_A_LANDMARK = 8  # for k-means
_ROWS_A_SAMPLE = 32  # that count as different
_CHUNK = 2**17  # responses whose temporaries stay in the cache
_FAINT = 1e-3  # the least share of the variance that tells samples apart, for float32
_COMPARED = 4  # samples, on which that is measured
_PRODUCT = 0.02  # nanoseconds for a multiplication and an addition within a matrix product
_DUAL = 8  # nanoseconds for a step of a stage, on one response


@features_rule(ops.Activation, NonGaussianActivation, NonGaussianMeans)
class Nystrom(Rule):
    """For a stage with the kernel F and landmarks Z: z' = F(z, Z) F(Z, Z)^-1/2, and t' likewise.

    Register it for any operation that is pointwise and not linear.

    Attributes:
        stage: The steps from its input to its own.
        landmarks: Their number.
        kept: The principal components that are kept, which are all where it equals `landmarks`.
        pooling: The maps that follow, which it applies before the costlier whitening.
        rate: Where the output's NTK reads T + rate K of this step and nothing else, that rate.
            The sum then has features of its own.
        is_normalised: A later step reads its variances, so that even the NTK alone needs K.
        is_precise: It takes float64 where float32 would waste most of its landmarks. That pays
            for functions, whose targets are often known to many digits.
    """

    def __init__(self, step: Step, inputs: Sequence[Rule], request: Request) -> None:
        super().__init__(step, inputs, request)
        self.stage = Stage(inputs[0].step, step)
        self.landmarks = self.kept = request.n_components
        self.pooling: list[Stacked] = []
        self.rate: float | None = None
        self.is_normalised = self.is_precise = False

    @classmethod
    def is_pointwise(cls, step: Step) -> bool:
        return True

    @classmethod
    def refusal(cls, step: Step, request: Request) -> str | None:
        op = step.op.gaussian if isinstance(step.op, NonGaussianActivation) else step.op
        is_by_entry = isinstance(op, ops.Activation) and op.gain == "by entry"
        return BY_ENTRY if is_by_entry and request.has_ntk and step.positions > 1 else None

    @property
    def heads(self) -> dict[str, tuple[float, float]]:
        """The blocks that it gives, and for each the shares of K and of T in its kernel."""
        heads = {"nngp": (1.0, 0.0), "ntk": (self.rate or 0.0, 1.0)}
        if not self._shares_nngp:
            return {kind: shares for kind, shares in heads.items() if kind in self.request.kinds}
        return heads if self.request.has_ntk else {"nngp": heads["nngp"]}

    def planned_width(self) -> int:
        return self.kept

    def limit(self, samples: int) -> None:
        self.landmarks = min(self.landmarks, samples * self.inputs[0].positions)
        self.kept = min(self.kept, self.landmarks)

    @property
    def samples(self) -> int:
        rows = min(self.inputs[0].positions, _ROWS_A_SAMPLE)
        # Whole samples cost a pass through all earlier layers, so k-means gets fewer of them.
        for_landmarks = min(_ROWS_A_LANDMARK / rows, 2) * self.landmarks
        for_components = (self.kept < self.landmarks) * 2 * self.landmarks / self.positions
        return math.ceil(max(for_landmarks, for_components))

    @property
    def work(self) -> float:
        source, heads = self.inputs[0], len(self.heads)
        products = source.positions * source.products * (1 + self.request.has_ntk)
        products += self.positions * self.kept * heads
        duals = source.positions * self.stage.effort
        return self.landmarks * (_PRODUCT * products + _DUAL * duals) * self._slowness

    @property
    def fit_work(self) -> float:
        clustering = 4 * self._rows * self.landmarks * self.inputs[0].width
        factoring = (1 if self.kept == self.landmarks else 40) * self.landmarks**3 * len(self.heads)
        return _PRODUCT * (clustering + factoring) + _DUAL * self.stage.effort * self.landmarks**2

    @property
    def numbers(self) -> int:
        return self.inputs[0].positions * self.landmarks

    @property
    def fit_bytes(self) -> int:
        rows = self._rows * self.inputs[0].width * (1 + self.request.has_ntk)
        matrices = 3 + self.request.has_ntk + 3 * _ROWS_A_LANDMARK * (self.kept < self.landmarks)
        return max(20 * rows, 8 * matrices * self.landmarks**2)

    def fit(self, given: Sequence[Given], generator: torch.Generator) -> None:
        inputs = [x for _, (x,) in given]
        weights = inputs[0].weights()
        variance = float(torch.cat([x.variances.flatten() for x in inputs]).mean())
        on_sphere = variance > 0 and self.stage.is_homogeneous(variance, 1e-2)
        landmarks = centroids(
            random_rows(inputs, self._rows, generator), weights[0], self.landmarks, on_sphere
        ).double()
        variances = (landmarks.square() @ weights[0]).clamp(min=0)
        is_float32 = given[0].side.memos["dtype"] == torch.float32 and self._slowness == 1
        is_float32 = is_float32 and 1e-12 < variance < 1e12 and not _is_faint(given)
        dtype = torch.float32 if is_float32 else torch.float64
        self.state = {"landmarks": landmarks.to(dtype), "variances": variances}
        if self.request.has_ntk:
            blocks = zip(inputs[0].blocks, inputs[0].are_tangents(), strict=True)
            columns = torch.cat([torch.full([block.width], flag) for block, flag in blocks])
            self.state[only("ntk", "columns")] = columns.to(landmarks.device)
        grams = self._grams(landmarks, weights)
        if is_float32 and self.is_precise and exhausts_float32(grams[0]):
            self.state["landmarks"], dtype = landmarks, torch.float64
        samples = self._some_responses(given, generator) if self.kept < len(landmarks) else None
        for head in self.heads:
            projection = whitening(grams.pop(0), dtype)
            if samples is not None:
                white = samples.pop(0).double() @ projection
                projection = projection @ principal(white, white.new_ones(()), self.kept)
            self.state[self._name(head)] = projection.T.to(dtype).contiguous()

    def __call__(self, side: Side, x: Features) -> Features:  # type: ignore[override]
        weights = {"nngp": (1.0, -(self.rate or 0.0)), "ntk": (0.0, 1.0)}
        found = zip(self.heads, self.projected(side, x), strict=True)
        blocks = [Block(values, *weights[head]) for head, values in found]
        if self.pooling:
            return Features.of(blocks)
        rows = self.stage.side(x.variances.flatten(), self._data_of(x))
        return Features(tuple(blocks), self.stage.variances(rows).view_as(x.variances))

    def projected(self, side: Side, x: Features) -> list[Tensor]:
        """Each head's features, [samples, kept, positions]."""
        found = zip(self.heads, self.pooled_responses(side, x), strict=True)
        return [self._whitened(responses.mT, head).mT for head, responses in found]

    def pooled_responses(self, side: Side, x: Features) -> list[Tensor]:
        """Each head's kernel to the landmarks, after `pooling`: [samples, landmarks, positions]."""
        landmarks = self.state["landmarks"]
        k, t = x.covariances(landmarks, self.request.has_ntk)
        data = self._data_of(x), self._data(landmarks, x.weights())
        rows = k.flatten(0, 1), None if t is None else t.flatten(0, 1)
        found = self._responses(*rows, x.variances.flatten(), *data)
        found = [responses.view(k.shape).mT for responses in found]
        for rule in self.pooling:
            found = [rule.apply(responses, side) for responses in found]
        return found

    def _responses(
        self,
        k: Tensor,
        t: Tensor | None,
        variances: Tensor,
        data: Tensor | None,
        landmarks: Tensor | None,
    ) -> list[Tensor]:
        """Each head's kernel, [rows, landmarks], written over K and T before the stage."""
        right = self.stage.side(self.state["variances"], landmarks)
        step = max(_CHUNK // k.shape[1], 1)
        for start in range(0, len(k), step):
            part = slice(start, start + step)
            left = self.stage.side(variances[part], None if data is None else data[part])
            nngp, ntk = self.stage(k[part], None if t is None else t[part], left, right)
            if t is not None and ntk is not None:
                t[part] = ntk.add(nngp, alpha=self.rate) if self.rate else ntk
            k[part] = nngp
        return [k if head == "nngp" else cast(Tensor, t) for head in self.heads]

    def _grams(self, landmarks: Tensor, weights: Tensor) -> list[Tensor]:
        """Each head's kernel between the landmarks."""
        k = (landmarks * weights[0]) @ landmarks.T
        t = (landmarks * weights[1]) @ landmarks.T if self.request.has_ntk else None
        data = self._data(landmarks, weights)
        return self._responses(k, t, self.state["variances"], data, data)

    def _some_responses(self, given: Sequence[Given], generator: torch.Generator) -> list[Tensor]:
        """Each head's pooled responses at random positions, for their principal components."""
        rows = sum(x.variances.numel() for _, (x,) in given) * self.positions
        share = max(_ROWS_A_LANDMARK * self.landmarks, 4096) * self.inputs[0].positions / rows
        found: list[list[Tensor]] = []
        for side, (x,) in given:
            heads = [part.mT.flatten(0, 1) for part in self.pooled_responses(side, x)]
            chosen = (torch.rand(len(heads[0]), generator=generator) < share).nonzero()[:, 0]
            found.append([part[chosen.to(side.device)] for part in heads])
        return [torch.cat(parts) for parts in zip(*found, strict=True)]

    def _name(self, head: str) -> str:
        """Of a head's projection in the state: [features, landmarks]."""
        is_shared = head == "nngp" and self._shares_nngp
        return "projection" if is_shared else only(head, "projection")

    def _whitened(self, responses: Tensor, head: str) -> Tensor:
        projection = self.state[self._name(head)]
        is_triangular = self.kept >= projection.shape[1]
        return (inner_lower if is_triangular else inner)(responses, projection)

    def _data_of(self, x: Features) -> Tensor | None:
        if not self.stage.reads_data:
            return None
        return self._data(x.blocks[0].dense().mT.flatten(0, 1), x.weights())

    def _data(self, rows: Tensor, weights: Tensor) -> Tensor | None:
        """The rows as an input's channels, whose mean square is their variance."""
        return rows * (weights[0] * rows.shape[1]).sqrt() if self.stage.reads_data else None

    @property
    def _rows(self) -> int:
        return min(_ROWS_A_LANDMARK * self.landmarks, self.samples * self.inputs[0].positions)

    @property
    def _shares_nngp(self) -> bool:
        """Whether the NTK's features need those of K."""
        return self.rate is None or self.is_normalised

    @property
    def _slowness(self) -> int:
        """A sample of one position is cheap, and takes float64."""
        return 2 if self.inputs[0].positions == 1 else 1


def _is_faint(given: Sequence[Given]) -> bool:
    """Whether a few samples hardly differ at matching positions or, for clouds, a few points do."""
    parts = []
    for side, (x,) in given[:_COMPARED]:
        samples, positions = x.variances.shape
        places = torch.linspace(0, positions - 1, 64, device=side.device).long()
        starts = torch.arange(min(samples, _COMPARED), device=side.device)[:, None] * positions
        parts.append(x.rows((starts + places).flatten()).double().unflatten(0, (-1, 64)))
    rows, weights = torch.cat(parts)[:_COMPARED], given[0].inputs[0].weights()[0]
    rows = rows[0] if given[0].side.is_clouds else rows
    return bool(
        ((rows - rows.mean(0)).square() @ weights).sum() < _FAINT * (rows.square() @ weights).sum()
    )


class Principal(Rule):
    """Keeps the leading principal components of K and of T, where sums or stacks have grown wide.

    Args:
        source: The rule whose features it reads.
        kept: The number of components, for each kernel.
        outputs: At the end of a program, the kinds that it acts on. Another passes unchanged.
    """

    def __init__(self, source: Rule, kept: int, outputs: Sequence[Kind] = ()) -> None:
        super().__init__(source.step, [source], source.request)
        self.positions, self.width, self.kept = source.positions, kept, kept
        self.kinds = outputs or ("nngp", "ntk")[: 1 + self.request.has_ntk]
        self._names = {kind: only(kind, "projection") for kind in self.kinds}
        if not outputs:
            self._names["nngp"] = "projection"

    def planned_width(self) -> int:
        return self.kept

    def limit(self, samples: int) -> None:
        self.kept = min(self.kept, samples * self.positions)

    @property
    def samples(self) -> int:
        return math.ceil(self._rows / min(self.positions, _ROWS_A_SAMPLE))

    @property
    def work(self) -> float:
        return (
            _PRODUCT * self.positions * self.inputs[0].width * self.kept * 3**self.request.has_ntk
        )

    @property
    def fit_work(self) -> float:
        small, large = sorted((self._rows, self.inputs[0].width * (1 + self.request.has_ntk)))
        return _PRODUCT * small**2 * (4 * large + 40 * small) * len(self.kinds)

    @property
    def fit_bytes(self) -> int:
        small, large = sorted((self._rows, self.inputs[0].width * (1 + self.request.has_ntk)))
        return 8 * small * (4 * large + 4 * small)

    def fit(self, given: Sequence[Given], generator: torch.Generator) -> None:
        inputs = [x for _, (x,) in given]
        rows, weights = random_rows(inputs, self._rows, generator), inputs[0].weights()
        is_float32 = given[0].side.memos["dtype"] == torch.float32 and self.positions > 1
        for kind, name in self._names.items():
            shares = weights[int(kind == "ntk")]
            used = shares.nonzero()[:, 0] if shares.any() else slice(inputs[0].blocks[0].width)
            found = principal(rows[:, used], shares[used], self.kept).T
            self.state[name] = found.float() if is_float32 else found

    def __call__(self, side: Side, x: Features) -> Features:  # type: ignore[override]
        blocks = []
        for kind, name in self._names.items():
            used = [block for block in x.blocks if getattr(block, kind)] or x.blocks[:1]
            values = Features(tuple(used), x.variances).times(self.state[name], [1] * len(used))
            blocks.append(Block(values.mT, float(kind == "nngp"), float(kind == "ntk")))
        others = x.reweighted(
            lambda k, t: (k * ("nngp" not in self.kinds), t * ("ntk" not in self.kinds))
        )
        blocks += [b for b in others if any(getattr(b, kind) for kind in self.request.kinds)]
        return Features(tuple(blocks), x.variances)

    @property
    def _rows(self) -> int:
        return self.kept * (_ROWS_A_LANDMARK if self.positions > 1 else 1)
