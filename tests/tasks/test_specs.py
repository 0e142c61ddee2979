import pytest
import torch

from zoo import tasks
from zoo.metric_specs import metric_spec
from zoo.saving import catalog, format
from zoo.saving.spec import ModelSpec
from zoo.tasks.task import TASKS


@pytest.mark.parametrize(
    ("name", "rises"),
    [("miou", True), ("iou_car", True), ("moving_epe", False), ("neg_mse", None), ("hits", None)],
)
def test_a_name_tells_a_direction_only_where_it_is_customary(name, rises):
    assert metric_spec(name).higher_is_better is rises


def test_scores_are_written_in_their_own_way():
    texts = [metric_spec(name).format(0.1234, 0.011) for name in ("accuracy", "epe", "own")]
    assert texts == ["12.3% ± 1.1", "12.3 cm", "0.123 ± 0.011"]


@pytest.mark.parametrize(
    ("cls", "expected"),
    [(tasks.Classification, 1 / 2), (tasks.Regression, (25 / 4) ** 0.5), (tasks.Flow, 5 / 2)],
)
def test_the_distance_between_predictions_is_in_the_metrics_terms(cls, expected):
    ours, theirs = torch.tensor([[4.0, 0], [1, 0]]), torch.tensor([[0.0, 3], [1, 0]])
    triples = zip(ours.split(1), theirs.split(1), [None] * 2, strict=True)
    assert cls(torch.nn.Identity()).mean_distance(triples) == pytest.approx(expected)


def test_a_users_class_cannot_take_the_name_of_one_of_ours():
    class Own(tasks.Regression):
        saved_as = "regression"

    assert TASKS["regression"] is tasks.Regression


@pytest.mark.parametrize("name", ["burgers/stepper", "kitti/pccn-flow"])
def test_a_spec_keeps_all_of_a_files_description(name):
    saved, _ = format.read(catalog.file_of(name))
    again = ModelSpec.from_document(saved).to_document()
    assert again.keys() == saved.keys() - {"version"}
    assert again["architecture"] == saved["architecture"]
    assert again["task"].items() >= saved["task"].items()
    assert repr(again["data"]) == repr(saved["data"])
