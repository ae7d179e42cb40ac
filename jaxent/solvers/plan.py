"""Which methods a problem gets: shortcuts first, and last the one with every safeguard."""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp

from jaxent.features.base import FeatureMap
from jaxent.solvers.first_order import Optax
from jaxent.solvers.loop import Confirm, Method
from jaxent.solvers.newton import MAX_HESSIAN, Guarded, Newton, prefers_matrix
from jaxent.solvers.plain import LARGE, Plain, Truncated
from jaxent.solvers.scaling import GIS, IIS, Scaling
from jaxent.solvers.surveys import can_survey


def is_huge(features: FeatureMap) -> bool:
    """Whether a penalised fit defaults to a tolerance that float32 steps can reach."""
    return math.prod(features.rows) + features.size > 30_000 or features.work > 10**7


@dataclasses.dataclass(frozen=True)
class Plan:
    """What decides the methods, and so the compiled program.

    Attributes:
        shortcuts: Whether cheap methods may go first.
        guarded: Whether the guarded method follows them. An eager solve leaves it out until it is
            needed, since it takes most of the time to compile.
    """

    solver: Any = Newton()
    shortcuts: bool = True
    guarded: bool = True

    def methods(
        self, features: FeatureMap, dtype: Any, swept: bool = False, shared: bool = False
    ) -> list[Method]:
        if isinstance(self.solver, GIS | IIS):
            return [Scaling(improved=isinstance(self.solver, IIS))]
        if not isinstance(self.solver, Newton):
            return [Optax(self.solver)]
        hessian = self.solver.hessian
        if hessian in ("exact", "autodiff") and features.size > MAX_HESSIAN:
            raise ValueError(
                f"A Hessian for {features.size} weights is too large (the limit is "
                f"{MAX_HESSIAN}). Use Newton(), which then works without one."
            )
        cheap = self.cheap_methods(features, dtype, swept, shared)
        if cheap and not self.guarded:
            return cheap
        if hessian == "auto":
            hessian = "exact" if prefers_matrix(features) else "cg"
        return [*cheap, Guarded(hessian)]

    def cheap_methods(
        self, features: FeatureMap, dtype: Any, swept: bool = False, shared: bool = False
    ) -> list[Method]:
        hessian, large = self.solver.hessian, features.work > LARGE
        if not self.shortcuts or hessian == "autodiff":
            return []
        affordable = hessian == "auto" and (features.size <= 256 or prefers_matrix(features))
        if can_survey(features) and (affordable or hessian == "exact"):
            # One small traced solve would only take longer to compile.
            pays = large or swept or not self.guarded
            return [Plain(swept=swept, shared_features=shared)] if pays else []
        if hessian == "exact" or not large:
            return []
        halves = dtype == jnp.float64 and is_huge(features)
        return [Truncated(narrow=True), Confirm()] if halves else [Truncated()]
