import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from pytorch_lightning import Trainer
from scipy.optimize import minimize
from scipy.spatial.transform import Rotation
from sklearn.metrics import jaccard_score
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Batch, Data
from torch_geometric.loader import DataLoader

from datamodules import GeneratedShapes
from zoo.comparison.baselines.motion import ICP, geometric_median
from zoo.metric_specs import metric_spec
from zoo.models import PCCNSegmentation
from zoo.saving.cards import with_baseline_rows
from zoo.tasks import Classification, Flow, Segmentation
from zoo.tasks.lovasz import lovasz_softmax

NOTHING = nn.Identity()


def trainer(**options):
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    return Trainer(accelerator="cpu", **dict.fromkeys(quiet, False), **options)


def scores(task, *pairs):
    metric = task.new_metric()
    for prediction, batch in pairs:
        task.update_metric(metric, prediction, batch)
    return {name: value.item() for name, value in metric.compute().items()}


def labelled(labels):
    return Data(pos=torch.rand(len(labels), 3), y=torch.as_tensor(labels))


@pytest.mark.parametrize(
    "task", [Classification(NOTHING, 3), Segmentation(NOTHING, 3), Flow(NOTHING)]
)
def test_neither_model_nor_twin_is_given_the_truth(task):
    truth = {"y": torch.ones(2, 3) if isinstance(task, Flow) else torch.tensor([0, 1])}
    truth |= dict.fromkeys(["moving", "known", "variant"], torch.tensor([True, False]))
    batch = Batch.from_data_list([Data(pos=torch.rand(2, 3), normal=torch.rand(2, 3), **truth)] * 2)
    seen = [task.twin_example(batch)[0]]
    task.predict(batch, lambda inputs: seen.append(inputs) or inputs.pos)
    for inputs in seen:
        assert set(inputs.keys()) == {"pos", "normal", "batch", "ptr"}
        assert set(inputs[1].keys()) == {"pos", "normal"}
    assert set(truth) < set(batch.keys())


@given(st.integers(0, 1000), st.integers(1, 6))
def test_iou_is_scikit_learns_over_all_batches(seed, classes):
    rng = np.random.default_rng(seed)
    labels, logits = rng.integers(-1, classes, 30), torch.tensor(rng.normal(size=(30, 6)))
    labels[0] = 0
    task = Segmentation(NOTHING, class_names="abcdef")
    found = scores(task, (logits[:7], labelled(labels[:7])), (logits[7:], labelled(labels[7:])))
    truth, guess = labels[labels >= 0], logits.argmax(1).numpy()[labels >= 0]
    iou = jaccard_score(truth, guess, labels=range(6), average=None, zero_division=0)
    assert [found[f"iou_{name}"] for name in "abcdef"] == pytest.approx(iou)
    assert found["miou"] == found["present_miou"] == pytest.approx(iou[np.unique(truth)].mean())
    benchmark = Segmentation(NOTHING, class_names="abcdef", mean_over="all")
    assert scores(benchmark, (logits, labelled(labels)))["miou"] == pytest.approx(iou.mean())
    assert found["present_classes"] == len(np.unique(truth))
    assert found["accuracy"] == pytest.approx((truth == guess).mean())


def test_a_prediction_that_is_not_finite_is_a_miss():
    logits = torch.tensor([[1.0, 0], [torch.nan, torch.nan]])
    assert scores(Segmentation(NOTHING, 2), (logits, labelled([0, 0])))["iou_0"] == 0.5


def test_class_weights_join_the_given_loss_and_stay_out_of_checkpoints():
    logits, weights = torch.randn(5, 3), torch.tensor([1.0, 4.0, 0.5])
    loss = nn.CrossEntropyLoss(label_smoothing=0.1)
    for cls, labels in ((Segmentation, [0, 1, -1, 2, 1]), (Classification, [0, 1, 0, 2, 1])):
        task, batch = cls(NOTHING, 3, class_weights=weights.tolist(), loss=loss), labelled(labels)
        expected = F.cross_entropy(logits, batch.y, weights, ignore_index=-1, label_smoothing=0.1)
        assert task.loss_of(logits, batch) == pytest.approx(expected.item())
        assert not task.state_dict()
    assert loss.weight is None


def test_shapes_are_weighed_by_their_training_split():
    data = GeneratedShapes(train_samples=7, val_fraction=0, class_weights="inverse")
    weights = data.description.task_arguments["class_weights"]
    assert weights == pytest.approx([0.7, 0.7, 1.4, 1.4, 1.4])


@pytest.mark.parametrize(
    ("task", "batch"),
    [
        (Segmentation(NOTHING, 3), labelled([-1, -1])),
        (Segmentation(NOTHING, 3, class_weights=[0, 1, 1]), labelled([0, -1])),
        (Flow(NOTHING), Data(y=torch.full((2, 3), torch.nan), known=torch.zeros(2).bool())),
    ],
)
def test_a_batch_with_nothing_to_learn_has_no_loss_and_no_gradient(task, batch):
    prediction = torch.randn(2, 3, requires_grad=True)
    loss = task.loss_of(prediction, batch)
    loss.backward()
    assert loss == 0
    assert prediction.grad.eq(0).all()


def test_the_twins_targets_have_nan_rows_where_there_is_no_truth():
    _, targets = Segmentation(NOTHING, 4).twin_example(labelled([2, -1]))
    assert targets[0].tolist() == [-0.25, -0.25, 0.75, -0.25]
    assert targets[1].isnan().all()
    _, targets = Flow(NOTHING).twin_example(Data(y=torch.ones(2, 3), known=torch.tensor([1, 0])))
    assert targets[0].tolist() == [1, 1, 1]
    assert targets[1].isnan().all()


@pytest.mark.parametrize(
    ("act", "message"),
    [
        (lambda: Segmentation(NOTHING), "needs num_classes"),
        (lambda: Segmentation(NOTHING, class_names=["a", "a"]), "2 different names"),
        (lambda: Segmentation(NOTHING, 2, class_weights=[1]), "needs 2 numbers"),
        (lambda: Segmentation(NOTHING, 1, class_weights=[1], loss=nn.MSELoss()), "CrossEntropy"),
        (lambda: Segmentation(NOTHING, 2).predict(labelled([0]), lambda d: d.pos), "points, 2"),
        (lambda: Segmentation(NOTHING, 2).loss_of(torch.ones(1, 2), labelled([255])), "label 255"),
        (lambda: Segmentation(NOTHING, 2).loss_of(torch.ones(3, 2), labelled([1])), "3 points"),
        (lambda: Flow(NOTHING).loss_of(torch.ones(1, 3), Data(y=torch.ones(4, 3))), "y is .4, 3"),
        (lambda: Flow(NOTHING).loss_of(torch.ones(1, 3), Data()), "no `y`"),
    ],
)
def test_mistakes_are_named(act, message):
    with pytest.raises(ValueError, match=message):
        act()


def test_motion_is_scored_and_weighed_by_known_point():
    prediction = torch.tensor([[0, 0.04, 0], [0, 0, 0.21], [3, 4, 0], [9, 9, 9]])
    flags = {
        "moving": torch.tensor([0, 0, 1, 1]).bool(),
        "known": torch.tensor([1, 1, 1, 0]).bool(),
    }
    batch, plain = Data(y=torch.zeros(4, 3), **flags), (torch.ones(1, 3), Data(y=torch.ones(1, 3)))
    assert scores(Flow(NOTHING), (prediction, batch), plain) == pytest.approx(
        {
            **{"epe": 5.25 / 4, "static_epe": 0.25 / 3, "moving_epe": 5},
            **{"outliers_10cm": 2 / 4, "static_outliers_10cm": 1 / 3, "moving_outliers_10cm": 1},
            **{f"{kind}_accuracy": 2 / 4 for kind in ("strict", "relaxed")},
            **{f"static_{kind}_accuracy": 2 / 3 for kind in ("strict", "relaxed")},
            **{f"moving_{kind}_accuracy": 0 for kind in ("strict", "relaxed")},
        }
    )
    assert "moving_epe" not in scores(Flow(NOTHING), plain)
    assert Flow(NOTHING, moving_weight=2).loss_of(prediction, batch) == pytest.approx(10.25 / 3)


def test_a_motion_that_is_not_finite_is_an_outlier():
    pairs = Data(y=torch.zeros(2, 3))
    prediction = torch.tensor([[0.0, 0, 0], [torch.nan, 0, 0]])
    assert scores(Flow(NOTHING), (prediction, pairs))["outliers_10cm"] == 0.5


@given(st.integers(0, 2**32 - 1))
def test_accuracy_of_motion_is_within_a_length_or_within_a_share(seed):
    generator = torch.Generator().manual_seed(seed)
    y, error = torch.randn(2, 50, 3, generator=generator, dtype=torch.float64)
    fast, error = torch.arange(50) < 10, error / 20
    found = scores(Flow(NOTHING), (y + error, Data(y=y, moving=fast, fast=fast)))
    for kind, limit in {"strict": 0.05, "relaxed": 0.1}.items():
        hits = [
            e.norm() < limit or e.norm() / v.norm() < limit for e, v in zip(error, y, strict=True)
        ]
        assert found[f"{kind}_accuracy"] == pytest.approx(sum(map(bool, hits)) / 50)
    assert found["fast_epe"] == pytest.approx(error[:10].norm(dim=1).mean())


def test_stored_rows_get_the_outliers_threshold():
    old = {"test_outliers": 0.1, "test_moving_outliers": 0.2}
    rows = with_baseline_rows(
        [{"label": "network", "metric": "epe", **old, "baselines": {"ICP": old}}]
    )
    assert [row["test_moving_outliers_10cm"] for row in rows] == [0.2, 0.2]
    assert with_baseline_rows(rows) == rows
    assert metric_spec("moving_outliers_10cm").higher_is_better is False


def test_the_geometric_median_has_the_least_mean_distance():
    vectors = torch.randn(50, 3).double().exp()
    best = minimize(lambda v: np.linalg.norm(vectors.numpy() - v, axis=1).mean(), np.zeros(3))
    assert geometric_median(vectors).numpy() == pytest.approx(best.x, abs=1e-3)


def test_icp_finds_each_pairs_motion_from_other_samples_of_a_room():
    rng, pairs = np.random.default_rng(0), []

    def room():
        pos = rng.uniform(-4, 4, (3000, 3))
        pos[np.arange(3000), rng.integers(3, size=3000)] = rng.choice([-4, 4], 3000)
        return pos

    for degrees, shift in (([1, -2, 3], [1, 0.2, 0]), ([0, 0, -3], [-1.5, 0, 0.3])):
        turn, pos = Rotation.from_rotvec(degrees, degrees=True), room()
        arrays = {"pos": pos + 5e6, "next_pos": turn.apply(room()) + shift + 5e6}
        arrays["y"] = turn.apply(pos) + shift - pos
        pairs.append(Data(**{name: torch.tensor(a) for name, a in arrays.items()}))
    batch = Batch.from_data_list(pairs)
    assert (ICP()(batch) - batch.y).norm(dim=1).max() < 0.01


@pytest.mark.filterwarnings("ignore")
def test_a_bare_trainer_learns_to_segment_from_pygs_own_loader():
    clouds = []
    for count in (60, 40, 50):
        x = torch.randn(count, 1).sign()
        clouds.append(Data(pos=20 * torch.rand(count, 3), x=x, y=(x[:, 0] > 0).long()))
    clouds[2].y[:] = -1
    model = PCCNSegmentation(1, 2, width=16, voxels=[0.1], k=1, descriptors=False)
    task = Segmentation(model, 2, optimizer=lambda weights: torch.optim.Adam(weights, 0.03))
    trainer(max_epochs=8).fit(task, DataLoader(clouds))
    (result,) = trainer().test(task, DataLoader(clouds, 2), verbose=False)
    assert result["test_miou"] > 0.95
    assert task(Data(pos=clouds[0].pos, x=clouds[0].x)).shape == (60, 2)


@pytest.mark.parametrize(("seed", "points"), [(0, 1), (1, 5), (2, 12)])
def test_the_lovasz_loss_is_the_integral_of_one_less_iou_over_thresholds(seed, points):
    draws = torch.Generator().manual_seed(seed)
    logits = torch.randn(points, 4, dtype=torch.float64, generator=draws)
    labels, losses = torch.randint(3, (points,), generator=draws), []
    for label in labels.unique():
        is_true = labels == label
        errors = (is_true.double() - logits.softmax(1)[:, label]).abs()
        edges = [0, *sorted(errors.tolist())]
        ious = [jaccard_score(is_true, is_true ^ (errors > edge)) for edge in edges[:-1]]
        losses.append(np.diff(edges) @ (1 - np.array(ious)))
    assert lovasz_softmax(logits, labels).item() == pytest.approx(np.mean(losses))


def test_the_lovasz_loss_has_one_gradient_in_each_precision_and_under_torch_func():
    logits, labels = torch.randn(50, 4, requires_grad=True), torch.randint(3, (50,))
    single, double = (
        torch.autograd.grad(lovasz_softmax(z, labels), logits)[0] for z in (logits, logits.double())
    )
    torch.testing.assert_close(single, double)
    torch.testing.assert_close(torch.func.grad(lovasz_softmax)(logits, labels), double)


def test_the_lovasz_loss_is_added_without_the_ignored_points():
    logits, batch = torch.randn(5, 3), labelled([0, -1, 2, 2, -1])
    plain, both = (Segmentation(NOTHING, 3, lovasz=w).loss_of(logits, batch) for w in (0, 2))
    assert both - plain == pytest.approx(2 * lovasz_softmax(logits[[0, 2, 3]], batch.y[[0, 2, 3]]))
