"""The seam between models and solvers."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, cast_floats, diagonal, dot, pytree

Linear = Callable[[Array], jax.Array]
_PROBES = 64  # products that estimate a diagonal; it is exact for this many weights


@pytree
class Expansion:
    """A(w) and its derivatives at some weights.

    Attributes:
        mean: ∇A, the expected features.
        variance: The diagonal of ∇²A, their covariance.
        magnitude: The size of the terms that made `mean`, to which its rounding is relative.
        covariance: ∇²A, if it was asked for as a matrix.
        ridge: The rounding error of its diagonal, where that is more than the variance's own.
        blur: The rounding error of the scores, where it is more than that of the weights.
        log_z_noise: The rounding error of A, where that is more than its last digits.
        cache: Whatever the model's products need.
    """

    weights: Array
    log_z: Array
    mean: Array
    variance: Array
    magnitude: Array
    covariance: Array = None
    ridge: Array = 0.0
    blur: Array | None = None
    log_z_noise: Array | None = None
    cache: Any = None


class Effort(NamedTuple):
    """The corners that a pass may cut. Each flag may be traced, and a model may ignore any.

    Attributes:
        rough: The curvature may be in float32. A and its gradient are exact.
        draft: Those too may be approximate, as from a sample.
        reuse: `covariance` or `variance`, of weights nearby, may stand in for the true one.
        at_zero: The weights of every member of a sweep are zero.
    """

    rough: Array = False
    draft: Array = False
    reuse: Array = False
    covariance: Array = None
    variance: Array = None
    at_zero: Array = False


FULL_EFFORT = Effort()

# (an expansion, what is added to the diagonal, the free weights) -> an approximate inverse
Preconditioner = Callable[[Expansion, Array, Array], Linear]


class Model:
    """A convex function A(w) of flat weights, as a pytree. Only `log_partition` is required.

    The other methods follow from it by autodiff. An override is a fast path, or knows more.
    """

    eps = 2.0**-52  # of the arithmetic in `log_partition`
    is_convex = True  # if not known to be, the solver watches for evidence against it
    has_rough_pass = has_draft = False  # whether it makes use of these kinds of `Effort`
    drafts_by_sample = False  # so that a draft's A is another function, and not only rounded
    is_large = False  # whether a penalised fit should stop as soon as its probabilities are right
    stops_by_objective = False  # or, sooner, once its objective is

    def log_partition(self, weights: Array) -> jax.Array:
        raise NotImplementedError

    def support(self, direction: Array) -> Array | None:
        """The most that direction·f can average, or None if unknown. It proves infeasibility."""
        return None

    def expand(self, weights: Array, matrix: bool, effort: Effort = FULL_EFFORT) -> Expansion:
        (log_z, mean), linear = jax.linearize(jax.value_and_grad(self.log_partition), weights)
        size = len(weights)
        if matrix:
            covariance = as_matrix(lambda vector: linear(vector)[1], weights, self.work)
            variance = diagonal(covariance)
        else:
            signs = np.random.default_rng(0).choice([-1.0, 1.0], size)
            probes = (np.arange(size) % _PROBES == np.arange(min(size, _PROBES))[:, None]) * signs
            images = jax.lax.map(lambda z: z * linear(z)[1], probes.astype(weights.dtype))
            covariance, variance = None, images.sum(0)
            variance = variance if size <= _PROBES else jnp.abs(variance)
        magnitude = jnp.abs(mean) + jnp.sqrt(jnp.abs(variance))
        # Autodiff may take a variance as E f² − (E f)².
        ridge = 4 * self.eps * jnp.abs(variance) + 2 * Model.eps * mean**2
        # A may be a sum over many observations. The size of w in the metric of ∇²A says how many.
        count = jnp.maximum(dot(weights, linear(weights)[1]), 1)
        blur = self.eps * dot(jnp.abs(weights), magnitude) / count
        return Expansion(weights, log_z, mean, variance, magnitude, covariance, ridge, blur)

    def covariance_product(self, at: Expansion, vector: Array) -> jax.Array:
        return jax.jvp(jax.grad(self.log_partition), (at.weights,), (vector,))[1]

    def along(self, at: Expansion, direction: Array, slope: Array) -> tuple[jax.Array, Array]:
        """Var direction·f, with the digits that a matrix loses; and the longest sensible step."""
        return dot(direction, self.covariance_product(at, direction)), jnp.full_like(slope, jnp.inf)

    def typical_variance(self, start: Array) -> Array:
        """The size of each variance, before anything is fitted."""
        return self.expand(start, False).variance

    def preconditioner(self, penalty: Array) -> Preconditioner:
        return diagonal_preconditioner

    def prefers_matrix(self, size: int) -> bool:
        """Whether forming the covariance is cheaper than conjugate gradients."""
        return size <= 1024

    def prepared(self, matrix: bool, shared: bool) -> Self:
        """With whatever its rough pass needs. `shared` says that a whole sweep has this data."""
        return self

    def for_secants(self) -> Self:
        """With a rough pass, if it has one, in which L-BFGS can take the place of products."""
        return self.prepared(False, False)

    def narrowed(self) -> Model | None:
        """The model in float32, for rough products, if `prepared` made one."""
        return None

    def narrowed_expansion(self, at: Expansion) -> Expansion:
        return cast_floats(at, np.float32)

    def by_autodiff(self) -> Model:
        """Without any fast path."""
        return self

    def rescaled(self) -> tuple[Self, Array]:
        """With features multiplied by powers of two, to keep their squares in range; and those."""
        return self, 1.0

    def is_strongly_concave(self, penalty: Array) -> Array:
        """Whether this `l2` holds Ψ down in every direction, so that a small gradient is enough."""
        return (penalty > 0).all()

    def least_curvature(self, penalty: Array) -> Array:
        """A share of the variances that no combination of the features falls below, or zero."""
        return 0.0

    @property
    def work(self) -> int:
        """Roughly how many multiplications A takes."""
        return 1 + sum(leaf.size for leaf in jax.tree.leaves(self))

    @property
    def observations(self) -> int:
        """How many terms A averages. Its rounding grows with the root of that."""
        return 1

    @property
    def least_share(self) -> Array:
        """The weight in that average of the term that counts least."""
        return 1 / self.observations

    @property
    def footprint(self) -> int:
        """How many numbers one member of a sweep keeps in cache during a pass."""
        return self.work


@pytree
class ByAutodiff(Model):
    """A model with none of its fast paths."""

    model: Model

    def log_partition(self, weights: Array) -> jax.Array:
        return self.model.log_partition(weights)

    def support(self, direction: Array) -> Array | None:
        return self.model.support(direction)

    @property
    def work(self) -> int:
        return self.model.work

    @property
    def observations(self) -> int:
        return self.model.observations


def diagonal_preconditioner(at: Expansion, added: Array, free: Array) -> Linear:
    return functools.partial(jnp.multiply, jnp.where(free, 1 / (at.variance + added), 0))


def as_matrix(product: Linear, like: Array, footprint: int) -> jax.Array:
    """The matrix of a symmetric linear function, by as many columns at a time as fit in memory."""
    size = len(like)
    batch = max(1, min(size, 2**22 // footprint))
    columns = jax.lax.map(product, jnp.eye(size, dtype=like.dtype), batch_size=batch)
    return (columns + columns.T) / 2
