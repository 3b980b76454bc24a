"""A 5σ p-value to 10%: importance-sampled toys against unweighted toys."""

from collections.abc import Iterator

import bayesnuis as bn
from bayesnuis.hypotheses.significance.significance import Significance
from bayesnuis.models import Sideband, counting, gaussian_mean
from benchmarks.harness import Row, time_call

RELATIVE_ERROR = 0.1
# The toy count is doubled from this value until the error is below RELATIVE_ERROR.
INITIAL_TOY_COUNT = 250
TIMED_UNWEIGHTED_TOY_COUNT = 1_000_000


def _benchmark_model(name: str, model: bn.Model, exact_p: float) -> Row:
    """Time one model. Unweighted toys are extrapolated to (1 − p)/(p × RELATIVE_ERROR²) toys."""

    def compute_significance(toy_count: int, importance: bool = True) -> Significance:
        uncached_model = model.with_data(model.data)
        return bn.significance(
            uncached_model, test="toys", toys=toy_count, importance=importance, seed=1
        )

    toy_count = INITIAL_TOY_COUNT
    while (
        result := compute_significance(toy_count)
    ).bound or result.error > RELATIVE_ERROR * result.p:
        toy_count *= 2
    if abs(result.p - exact_p) > 3 * result.error:
        raise AssertionError(f"{name}: toys give {result.p:.3g}, the exact p is {exact_p:.3g}")
    required_toy_count = (1 - exact_p) / (exact_p * RELATIVE_ERROR**2)
    unweighted_seconds = time_call(
        lambda: compute_significance(TIMED_UNWEIGHTED_TOY_COUNT, importance=False),
        repeats=1,
        warm_up=False,
    )
    return Row(
        f"5σ p-value to 10%, {name}",
        time_call(lambda: compute_significance(toy_count)),
        "plain toys (scaled)",
        unweighted_seconds * required_toy_count / TIMED_UNWEIGHTED_TOY_COUNT,
        target=100,
        remark=(
            f"p = {result.p:.3g} ± {result.error:.1g}, exact {exact_p:.3g}; "
            f"{toy_count} toys against {required_toy_count:.2g}"
        ),
    )


def generate_rows() -> Iterator[Row]:
    """Run the benchmarks and yield one row for each."""
    # mu = 1 is not a usable hypothesis here, so the time excludes the expected significance.
    known = counting(16, signal=1e20, background=3)
    yield _benchmark_model("known background", known, bn.significance(known, test="poisson").p)
    # Without a number of toys, the same ensemble is summed over exactly.
    sideband = counting(24, signal=1e20, background=Sideband(6, 2))
    yield _benchmark_model("on/off", sideband, bn.significance(sideband, test="toys").p)
    normal = gaussian_mean(5e-3, 1e-3, bounds=(0, 0.5))
    yield _benchmark_model("Gaussian mean", normal, bn.significance(normal).p)
