"""A fit as a table, feature by feature."""

import dataclasses

import numpy as np

from jaxent._tables import Tabular
from jaxent.fitting.solution import Solution
from jaxent.inference import MAX_WEIGHTS, Kind, standard_errors
from jaxent.placement import on_automatic_axes
from jaxent.problem import Problem
from jaxent.solvers.loop import Status


@dataclasses.dataclass(frozen=True, repr=False)
class Summary(Tabular):
    """`columns` maps each heading to an array over the features; `pandas.DataFrame` takes it.

    Attributes:
        columns: `feature`, `lower`, `upper`, `moment`, `weight`, `standard_error` (if the problem
            has data and at most 4,096 weights) and `binds`.
    """

    title: str
    columns: dict[str, np.ndarray]

    def table(self) -> tuple[str, list[str], list[list[str]]]:
        def target(low: float, high: float) -> str:
            if low == high:
                return f"{low:.6g}"
            if np.isinf(low) != np.isinf(high):
                return f"≥ {low:.6g}" if np.isinf(high) else f"≤ {high:.6g}"
            return f"[{low:.6g}, {high:.6g}]"

        numeric = [name for name in ("moment", "weight", "standard_error") if name in self.columns]
        rows = [
            [
                str(name),
                target(low, high),
                *(f"{value:.6g}" for value in values),
                "yes" if binds else "no",
            ]
            for name, low, high, binds, *values in zip(
                *(self.columns[name] for name in ("feature", "lower", "upper", "binds", *numeric)),
                strict=True,
            )
        ]
        return (
            self.title,
            ["feature", "target", *(name.replace("_", " ") for name in numeric), "binds"],
            rows,
        )


@on_automatic_axes
def summary(solution: Solution, problem: Problem, *, kind: Kind = None) -> Summary:
    """Each feature's target, achieved moment, weight and standard error, and whether it binds.

    An equality always binds; a bound binds if its weight is not zero.

    >>> import jaxent
    >>> coin = jaxent.moment_problem(jaxent.features.dense([0, 1], names=["heads"]), counts=[2, 8])
    >>> jaxent.summary(jaxent.solve(coin), coin)
    CONVERGED: dual -0.500402, divergence -0.500402
      feature  target  moment   weight  standard error  binds
      heads       0.8     0.8  1.38629        0.790569    yes
    """
    if np.ndim(solution.status):
        raise ValueError("summary takes one solution: pick a member with jax.tree.map.")
    targets, weights = problem.targets, np.ravel(solution.weights)
    lower, upper = map(np.ravel, targets.ends)
    columns = {
        "feature": np.array(problem.names),
        "lower": lower,
        "upper": upper,
        "moment": np.ravel(solution.moments),
        "weight": weights,
    }
    if problem.has_data and len(weights) <= MAX_WEIGHTS:
        columns["standard_error"] = np.ravel(standard_errors(solution.weights, problem, kind=kind))
    columns["binds"] = (lower == upper) | (weights != 0)
    status = Status(int(solution.status))
    title = f"{status.name}: dual {solution.dual:.6g}, divergence {solution.divergence:.6g}"
    return Summary(title, columns)
