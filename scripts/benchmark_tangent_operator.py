"""`zoo.TangentOperator.eigh` against the dense matrix, and its growth with the samples."""

import resource
import time

import torch

import zoo


def main() -> None:
    torch.manual_seed(0)
    model = zoo.models.ConvNet((1, 8, 8), 10, 16)
    for count in 400, 4000:
        x, start = torch.randn(count, 1, 8, 8), time.process_time()
        values = zoo.TangentOperator(model, x).eigh(5)[0]
        seconds = time.process_time() - start
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
        print(f"{count} samples of 10 outputs: {seconds:.1f} s, with a peak of {peak:.0f} MB")
        if count == 400:
            small, ours, our_seconds = x, values, seconds
    start = time.process_time()
    matrix = zoo.TangentOperator(model, small).dense()
    truth = torch.linalg.eigvalsh(matrix).flip(0)[:5]
    print(
        f"The dense matrix of 400 takes {(time.process_time() - start) / our_seconds:.1f} times as "
        f"long. Its top five eigenvalues differ by {(ours / truth - 1).abs().max():.0e}."
    )


if __name__ == "__main__":
    main()
