import functools
from collections.abc import Callable
from typing import Annotated

import numpy as np

from framework import Count, Dataset, Evaluator, InputError, Positive, Probe, Range, Rows, progress, register

Product = Callable[[np.ndarray], np.ndarray]
# Fewer say too little about their own spread.
MIN_PROBES = 10
MAX_EXACT_WEIGHTS = 5000


@register("evaluator")
def sharpness(
    dataset: Dataset,
    rows: Rows,
    *,
    examples: Count = 512,
    iterations: Annotated[Count, Range(at_most=1000)] = 30,
    tolerance: Positive = 0.005,
    max_probes: Annotated[int, Range(at_least=MIN_PROBES)] = 300,
    every_epoch: bool = False,
) -> Evaluator:
    """The `top_eigenvalue` and the `hessian_trace` of the cross-entropy, with the trace's `hessian_trace_error`.

    The loss is that of a fixed sample of labelled training `examples`, un-augmented, in evaluation mode and without
    weight decay. Lanczos `iterations` give the largest eigenvalue, and the exact trace within the space that they
    span. Hutchinson's random probes give the rest, until the standard error is within `tolerance` of the trace. If
    `max_probes` fall short of that, a network of up to 5,000 weights gets its exact trace. Each iteration and probe is
    a Hessian-vector product over the sample, and each iteration keeps a copy of the weights.
    A training takes them only at its end, unless `every_epoch` is set.
    """
    sample = np.sort(np.random.RandomState(0).permutation(dataset.train.labelled(rows.train))[:examples])
    if not len(sample):
        raise InputError("the evaluator sharpness needs labelled training examples, and there are none. Turn it off.")

    def probe(probe: Probe) -> dict[str, float]:
        random, times = np.random.RandomState(0), functools.partial(probe.hessian_times, sample)
        basis, projected = _lanczos(times, random.standard_normal(len(probe.weights)), iterations)
        trace, error = _hutchinson(times, basis, np.trace(projected), random, tolerance, max_probes)
        if error > tolerance * abs(trace) and (size := len(probe.weights)) <= MAX_EXACT_WEIGHTS:
            trace, error = sum(float(times(np.eye(1, size, place)[0])[place]) for place in range(size)), 0.0
        top = np.linalg.eigvalsh(projected)[-1] if np.isfinite(projected).all() else np.nan
        return {"top_eigenvalue": top, "hessian_trace": trace, "hessian_trace_error": error}

    return Evaluator(probe=probe, skips_interim=not every_epoch)


def _lanczos(times: Product, start: np.ndarray, iterations: int) -> tuple[np.ndarray, np.ndarray]:
    """An orthonormal basis of the Krylov space, as rows, and the Hessian within it."""
    basis = np.zeros((min(iterations, len(start)), len(start)), np.float32)
    projected, vector = np.zeros((len(basis), len(basis))), start.astype(np.float32)
    with progress("finding the top eigenvalue", len(basis), "products") as advance:
        for row in range(len(basis)):
            basis[row] = vector / np.linalg.norm(vector)
            product, known = times(basis[row]), basis[: row + 1]
            projected[row, : row + 1] = projected[: row + 1, row] = known @ product
            vector = _outside(known, _outside(known, product))  # Once leaves too much rounding.
            advance(1)
            if not np.linalg.norm(vector) > 1e-6 * np.linalg.norm(product):
                return known, projected[: row + 1, : row + 1]
    return basis, projected


def _hutchinson(
    times: Product, basis: np.ndarray, within: float, random: np.random.RandomState, tolerance: float, max_probes: int
) -> tuple[float, float]:
    """The trace and its standard error, where that `within` the basis is known."""
    traces: list[float] = []
    with progress("probing the Hessian", max_probes, "products") as advance:
        while True:
            vector = _outside(basis, random.choice(np.array([-1, 1], np.float32), basis.shape[1]))
            traces.append(within + float(vector @ times(vector)))
            advance(1)
            if len(traces) >= MIN_PROBES:
                trace, error = float(np.mean(traces)), float(np.std(traces, ddof=1) / len(traces) ** 0.5)
                if len(traces) == max_probes or not error > tolerance * abs(trace):
                    return trace, error


def _outside(basis: np.ndarray, vector: np.ndarray) -> np.ndarray:
    return vector - (basis @ vector) @ basis
