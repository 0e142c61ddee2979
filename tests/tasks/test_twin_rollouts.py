"""A stepper's twin gets the ridge that is best for its rollouts, and not for one step."""

import math

import pytest
import torch
from pytorch_lightning import Trainer

import zoo
from datamodules import FunctionPairs
from zoo.inference.ridge import by_rollouts


@pytest.mark.parametrize(
    ("edge", "best", "chosen"),
    [
        (0, 1e-12, 1e-9),
        (0, 1e-4, 1e-4),
        (5e-7, 1e-3, 1e-3),
        (5e-7, 1e-9, 10**-5.5),
        (3, 300, 10**2.5),
    ],
)
def test_the_ridge_rises_to_the_best_but_keeps_off_the_edge_of_divergence(edge, best, chosen):
    def error(ridge):
        return math.inf if ridge < edge else abs(math.log10(ridge / best)) / 20

    assert by_rollouts(1e-9, error) == pytest.approx(chosen)


def test_a_flat_error_does_not_end_the_search():
    def error(ridge):
        return 0.3 if 50 < ridge < 5000 else 0.9 + min(ridge, 0.01)

    assert error(by_rollouts(1e-9, error)) == 0.3


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("solver", "ending"), [("cholesky", "dense"), ("features", "dense"), ("features", "axial")]
)
def test_a_twin_that_is_best_for_one_step_does_not_diverge(solver, ending, tmp_path):
    # The level decays. A faint wave triples in the one step that is fitted, and never again.
    level, wave = torch.randn(2, 40, 1, 1, generator=torch.Generator().manual_seed(0))
    t, x = torch.arange(12)[:, None], (torch.arange(4) + 0.5) * torch.pi / 4
    u = level * 0.9**t + 1e-3 * wave * 3 ** t.clamp(max=1) * x.cos()
    torch.save({"u": u}, tmp_path / "u.pt")
    data = FunctionPairs(
        tmp_path / "u.pt", trajectories="u:ntx", spacing="centred", window_stride=12
    )
    options = {"depth": 0, "decoder": False, "modes": 2, "coordinates": "none", "width": 2}
    model = zoo.models.OperatorNetwork(1, 1, out_mixing=ending, degree=0, **options)
    task = zoo.tasks.OperatorRegression(model, **data.description.task_arguments)

    def error(**options):
        twin = zoo.tasks.KernelBaseline(task, "nngp", kinds=["nngp"], solver=solver, **options)
        Trainer(barebones=True).fit(twin, data)
        batch = next(iter(data.loader(data.splits.tests["test"])))
        return task.errors(twin.predict(batch), batch)[0].mean()

    assert error() < 0.02 < 1 < error(ridge=1e-9)
