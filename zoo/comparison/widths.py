"""How far a network is from its twin."""

from zoo.comparison.predictions import tested
from zoo.report.results import Columns, Outcome, method_of


def twins_scores(twins: list[Outcome]) -> Columns:
    """As columns of a width's row."""
    scores: Columns = {
        twin.row.predictor + key: twin.row.scores[f"test{key}"]
        for twin in twins
        for key in ("", "_stderr")
        if f"test{key}" in twin.row.scores
    }
    if not twins:
        return {}
    details = twins[0].row.details
    return scores | {"approximate": details["approximate"], "method": method_of(details)}


def prediction_distance(network: Outcome, twin: Outcome) -> float:
    """Return how far their predictions for the test set are apart, as the task measures that."""
    triples = zip(network.predictions, twin.predictions, tested(network.data), strict=False)
    return network.task.cpu().mean_distance(triples)
