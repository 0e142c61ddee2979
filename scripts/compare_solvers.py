"""Solves the depth-3 flatten CNTK of a part of CIFAR-10 by each solver.

Those of a Gram matrix read it from one store. The time of "features" includes the features' own.
"""

import argparse
import time

import torch

import zoo
from zoo.tasks.classification import centred_one_hot

SAMPLES, LANDMARKS, RANK = 10_240, 2048, 16_384


def main(store: str) -> None:
    task, data = zoo.from_recipe("cifar10/cntk-flatten-3", data={"max_train_samples": SAMPLES})
    (x, y), (x_test, y_test) = (
        map(torch.cat, zip(*data.loader(samples), strict=True))
        for samples in (data.splits.train, data.splits.tests["test"])
    )
    kernel, exact = zoo.infinite_width(task.model), None
    zoo.GramStore(store).compute(kernel, x)
    for solver in ("cholesky", "cg", "nystrom", "features"):
        gp = zoo.KernelRegressor(kernel, solver=solver, landmarks=LANDMARKS, n_components=RANK)
        # Features are worst without a ridge, at a rank near the number of samples.
        if solver != "features":
            gp.set_params(ridge=0, fit_intercept=False, store=store)
        start = time.process_time()
        gp.fit(x, centred_one_hot(y, 10))
        seconds, outputs = time.process_time() - start, gp.predict(x_test)
        exact = outputs if exact is None else exact
        print(
            f"{solver}: {seconds:.0f} CPU seconds, residual {gp.residual_}, accuracy "
            f"{(outputs.argmax(1) == y_test).float().mean():.2%}. Against Cholesky, outputs differ "
            f"by {(outputs - exact).abs().max():.1e} at most, and "
            f"{(outputs.argmax(1) != exact.argmax(1)).sum()} labels differ."
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store", help="a folder; that of the whole recipe has most of the tiles")
    main(parser.parse_args().store)
