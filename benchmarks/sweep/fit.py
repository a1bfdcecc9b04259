"""Fits the rates of the CPU's cost model to the candidates' times in sweeps, and prints them."""

import argparse
import json
import statistics
from pathlib import Path

import numpy as np
from scipy import optimize

from benchmarks.sweep import cases, with_jax
from jkernels._backends.cpu import choice, cost

Timing = tuple[cost.Terms, float]  # a candidate's work, and its nanoseconds
Rates = dict[str, float]

SHARED_ERROR = 0.7  # the part that is forgiven of an error which all of a call's candidates share


def calls(path: Path) -> list[list[Timing]]:
    found = []
    for row in json.loads(path.read_text())["rows"]:
        problems = with_jax.problems(cases.parse(row["case"])[0], row["step"])
        for problem, call in zip(problems, row["calls"], strict=True):
            shares = {kernel: kernel.share(problem)[0] for kernel in choice.KERNELS}
            work = {k.name: k.terms(own) for k, own in shares.items() if not k.unsupported(own)}
            work |= cost.of_xla(problem)
            found.append(
                [(work[n], 1e9 * time) for n, time in call["seconds"].items() if n in work]
            )
    return [call for call in found if call]


def fit(calls: list[list[Timing]]) -> Rates:
    """Least squares of the logarithms, in which the candidates that nearly win weigh the most."""
    timings = [timing for call in calls for timing in call]
    keys = list(dict.fromkeys(key for terms, _ in timings for key in +terms))
    shares = np.array([[terms[key] / time for key in keys] for terms, time in timings])
    owner = np.repeat(np.arange(len(calls)), [len(call) for call in calls])
    times = np.array([time for _, time in timings])
    best = np.array([min(time for _, time in call) for call in calls])[owner]
    weights = np.maximum(best / times, 0.05) ** 0.7

    def weighted(errors: np.ndarray) -> np.ndarray:
        """Errors have a row for each timing."""
        sums = np.zeros((len(calls), errors.shape[1]))
        np.add.at(sums, owner, weights[:, None] * errors)
        shared = sums / np.bincount(owner, weights)[:, None]
        return weights[:, None] * (errors - SHARED_ERROR * shared[owner])

    scales = np.array([1 / np.quantile(own[own > 0], 0.9) for own in shares.T])
    shares *= scales
    rates = optimize.least_squares(
        lambda rates: weighted(np.log(shares @ rates)[:, None])[:, 0],
        np.full(len(keys), 0.2),
        lambda rates: weighted(shares / (shares @ rates)[:, None]),
        bounds=(0, np.inf),
        loss="soft_l1",
        f_scale=0.3,
        max_nfev=40,
    ).x
    return {key: float(f"{rate:.2g}") for key, rate in zip(keys, rates * scales, strict=True)}


def regret(call: list[Timing], rates: Rates) -> float:
    _, time = min(call, key=lambda own: sum(rates.get(k, 0) * n for k, n in own[0].items()))
    return time / min(time for _, time in call)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sweep.fit", description=__doc__)
    parser.add_argument("files", nargs="+", type=Path, help="each a sweep.json from this machine")
    found = [call for path in parser.parse_args().files for call in calls(path)]
    rates = fit(found)
    mean = statistics.geometric_mean(regret(call, rates) for call in found)
    print(f"# The cheapest takes {mean:.2f}x the time of the best.\nRATES = {rates}")


if __name__ == "__main__":
    main()
