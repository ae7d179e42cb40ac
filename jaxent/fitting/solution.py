"""What `solve` returns."""

from typing import Any

import jax
import numpy as np

from jaxent._arrays import Array, pytree
from jaxent.solvers.loop import History, Status


@pytree
class Solution:
    """An answer and the evidence for it. A pytree: under `vmap` every field gains an axis.

    Attributes:
        weights: The maximiser w of the dual.
        probs: P_w, `[n]` or `[N, Y]`; for a long table, `[n]` in the order of its rows.
        moments: E_P f, shaped like the weights.
        dual: Ψ(w).
        divergence: D(P), which is minus the entropy when there is no prior.
        status: An integer that compares equal to a `Status`.
        residual: The largest miss of the optimality condition, in fitted standard deviations.
        steps: How many steps the solver took.
        certificate: For `INFEASIBLE`, a combination of the features whose target is out of reach.
            For `BOUNDARY`, the direction in which the weights diverge. Otherwise zeros.
        history: Ψ and the residual at each step, if `solve` was asked for them.
        remainder: What float32 weights lost to rounding, which `predict` puts back.
        details: For a density, its `Density`; for a sampled model, its `Estimates`.
    """

    weights: Array
    probs: Array
    moments: Array
    dual: Array
    divergence: Array
    status: Array
    residual: Array
    steps: Array
    certificate: Array
    history: History | None
    remainder: Array | None = None
    details: Any = None

    @property
    def ok(self) -> jax.Array:
        """Whether the constraints hold: the status is `CONVERGED` or `BOUNDARY`."""
        return self.status <= Status.BOUNDARY

    def __repr__(self) -> str:
        shown = {
            name: getattr(self, name)
            for name in ("weights", "probs", "moments", "dual", "divergence")
        }
        values = [self.status, self.steps, self.residual, *shown.values()]
        concrete = all(
            isinstance(v, jax.Array | np.ndarray | np.generic)
            and not isinstance(v, jax.core.Tracer)
            for v in values
        )
        if not concrete or self.status.dtype.kind != "i":
            return (
                f"Solution({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"
            )
        if self.status.ndim:
            codes, counts = np.unique(self.status, return_counts=True)
            tally = ", ".join(
                f"{n} {Status(code).name}" for code, n in zip(codes, counts, strict=True)
            )
            lines = [f"Solutions {list(self.status.shape)}: {tally}"]
            return "\n".join(
                lines + [f"  {name:<11}shape {value.shape}" for name, value in shown.items()]
            )
        steps = f"{self.steps} step{'s' * int(self.steps != 1)}"
        lines = [
            f"Solution: {Status(int(self.status)).name} after {steps}, "
            f"residual {float(self.residual):.1e}"
        ]
        for name, value in shown.items():
            text = np.array2string(
                np.asarray(value), 88, 6, threshold=24, edgeitems=3, prefix=" " * 13
            )
            lines.append(f"  {name:<11}{text}")
        return "\n".join(lines)
