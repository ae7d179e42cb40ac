"""A user's function as a pytree, traced once as it stands and, if it can be, once in float64."""

import dataclasses
import functools
import hashlib
import math
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, Literal

from jaxent._arrays import Array, cast_floats, is_traced, pytree, static
from jaxent._float64 import joined, remainder, widen, with_x64

_JAX = os.path.dirname(jax.__file__) + os.sep
_FLOAT32 = np.dtype(np.float32)


@dataclasses.dataclass(frozen=True)
class _Program:
    """A traced function, compared by what it computes.

    So a new closure of the same code reuses a compiled solve, and a changed global does not.

    Attributes:
        callbacks: The Python functions that it calls, which its text does not tell apart.
        eps: Of the coarsest floats that depend on the weights.
    """

    name: str
    digest: bytes
    callbacks: tuple
    eps: float
    jaxpr: Any = dataclasses.field(compare=False, repr=False)

    @functools.cached_property
    def work(self) -> int:
        return sum(
            repeats * math.prod(getattr(result.aval, "shape", ()))
            for equation, repeats in _equations(self.jaxpr)
            for result in equation.outvars
        )


@pytree
class Closure:
    """A scalar function of flat weights, with every array that it reads as a leaf.

    So `jit`, `vmap` and `grad` reach what it closes over, as they reach its arguments.

    Attributes:
        wide: The float64 form of a float32 function, which `widen` puts in its place.
        remainders: In that form, what each array lost when it was narrowed.
    """

    arrays: tuple[Array, ...]
    program: _Program = static()
    wide: Closure | None = None
    remainders: tuple[Array | None, ...] = ()

    @classmethod
    def of(cls, function: Callable, args: tuple, like: jax.ShapeDtypeStruct, name: str) -> Closure:
        leaves, structure = jax.tree.flatten(args)
        # Python integers and strings stay as they are, since they may decide a shape.
        arrays = {i: x for i, x in enumerate(leaves) if hasattr(x, "dtype") or type(x) is float}

        def call(arrays: dict[int, Array], weights: Array) -> Any:
            given = jax.tree.unflatten(structure, [arrays.get(i, x) for i, x in enumerate(leaves)])
            return function(weights, *given)

        forms = {i: _as_precise_as(x, like) for i, x in arrays.items()}
        with jax.default_matmul_precision("highest"):
            traced, result = jax.make_jaxpr(call, return_shape=True)(forms, like)
        if getattr(result, "size", None) != 1:
            shape = getattr(result, "shape", type(result).__name__)
            raise ValueError(f"{name} must return one number, but returns {shape}. Sum its terms.")
        dtypes = {like.dtype}
        jaxpr = _within_domain(traced.jaxpr, {traced.jaxpr.invars[-1]}, dtypes)
        eps = max(float(jnp.finfo(x).eps) for x in dtypes if jnp.issubdtype(x, jnp.floating))
        # While a program holds a NumPy constant, JAX gives every trace that same narrowed copy.
        jaxpr = jaxpr.replace(constvars=[], invars=[*jaxpr.constvars, *jaxpr.invars])
        calls = tuple(x.params["callback"] for x, _ in _equations(jaxpr) if "callback" in x.params)
        title = getattr(function, "__name__", "a function")
        program = _Program(title, _digest(jaxpr), calls, eps, jaxpr)
        values = (*traced.consts, *arrays.values())
        return cls(tuple(x if isinstance(x, jax.Array) else np.array(x) for x in values), program)

    def with_float64(self, function: Callable, args: tuple, shape: tuple[int, ...]) -> Closure:
        """With a `wide` form, if the same function works in float64 and JAX can compile it so."""
        if any(x.primitive.name == "random_bits" for x, _ in _equations(self.program.jaxpr)):
            return self  # float64 draws would be other draws
        # It ran in float32, so a failure means that a loop, a branch or a check holds on to that.
        try:
            with jax.enable_x64(True), warnings.catch_warnings(action="error"):
                like = jax.ShapeDtypeStruct(shape, float)
                wide = Closure.of(function, args, like, "").with_rules(like)
        except Exception:
            return self
        if wide.program.eps >= self.program.eps or not _survives_the_scope(wide.program):
            return self
        lost = tuple(remainder(x, _FLOAT32) if _needs_64_bits(x) else None for x in wide.arrays)
        pairs = zip(wide.arrays, lost, strict=True)
        arrays = tuple(x if rest is None else x.astype(_FLOAT32) for x, rest in pairs)
        return dataclasses.replace(self, wide=Closure(arrays, wide.program, None, lost))

    def widened(self) -> Closure:
        if (wide := self.wide) is None:
            return Closure(widen(self.arrays), self.program)
        return Closure(tuple(map(joined, wide.arrays, wide.remainders, strict=True)), wide.program)

    @property
    def data_eps(self) -> float:
        """The relative rounding of what its widened form reads and computes."""
        if (wide := self.wide) is None:
            return self.program.eps
        tables = zip(wide.arrays, wide.remainders, strict=True)
        whole = [x for x, rest in tables if rest is None] + _held(wide.program.jaxpr)
        narrowed = (np.ndim(x) and x.dtype == _FLOAT32 for x in whole)
        return 2.0**-23 if any(narrowed) else 2.0**-47

    def with_rules(self, like: jax.ShapeDtypeStruct) -> Closure:
        """Compared by its derivatives too, if it has custom rules: its text only names those."""
        if not any(_has_own_rule(equation) for equation, _ in _equations(self.program.jaxpr)):
            return self

        def curvature(closure: Closure, weights: Array) -> Any:
            return jax.jvp(jax.grad(closure), (weights,), (weights,))

        with jax.default_matmul_precision("highest"):
            traced = jax.make_jaxpr(curvature)(self, like)
        if is_traced(traced.consts):
            raise ValueError(
                "A custom derivative rule in log_partition closes over a traced value. Make that "
                "value an argument of the function that has the rule."
            )
        digest = self.program.digest + _digest(traced.jaxpr, *traced.consts)
        return dataclasses.replace(self, program=dataclasses.replace(self.program, digest=digest))

    @property
    def work(self) -> int:
        return self.program.work + sum(math.prod(x.shape) for x in self.arrays)

    def __call__(self, weights: Array) -> jax.Array:
        """In the precision that the function was traced in, whatever that of the weights."""
        jaxpr = self.program.jaxpr
        inputs = jaxpr.invars
        values = (*self.arrays, weights.reshape(inputs[-1].aval.shape))
        values = tuple(
            x if x.dtype == v.aval.dtype else x.astype(v.aval.dtype)
            for x, v in zip(values, inputs, strict=True)
        )
        (result,) = jax.core.eval_jaxpr(jaxpr, [], *values)
        return jnp.asarray(result, weights.dtype).reshape(())


def _needs_64_bits(array: Array) -> bool:
    if isinstance(array, np.ndarray) and array.dtype.kind in "iu":
        return bool((array.astype(np.int32) != array).any())
    return array.dtype == float


def _as_precise_as(array: Any, weights: jax.ShapeDtypeStruct) -> Any:
    """What to trace an argument as: beside float64 weights, a float32 one is widened."""
    is_narrow = getattr(array, "dtype", None) == _FLOAT32 and weights.dtype != _FLOAT32
    return jax.ShapeDtypeStruct(array.shape, weights.dtype) if is_narrow else array


@functools.lru_cache(maxsize=256)
def _survives_the_scope(program: _Program) -> bool:
    """With x64 off, JAX cannot lower a few float64 operations, such as `argmax` and `i0e`."""

    def curvature(*given: Array) -> Any:
        *arrays, weights = widen(given)
        slope = jax.grad(Closure(tuple(arrays), program))
        return cast_floats(jax.jvp(slope, (weights,), (weights,)), np.float32)

    with jax.enable_x64(False), warnings.catch_warnings(action="error"):
        forms = [
            jax.ShapeDtypeStruct(x.aval.shape, jax.dtypes.canonicalize_dtype(x.aval.dtype, True))
            for x in program.jaxpr.invars
        ]
        try:
            jax.jit(with_x64(curvature)).lower(*forms)
        except TypeError, ValueError, UserWarning:
            return False
    return True


def _is_program(value: Any) -> bool:
    return isinstance(value, Jaxpr | ClosedJaxpr)


def _inner(equation: Any) -> list[Any]:
    """The programs within a `jit`, a loop or the like."""
    values = (x for p in equation.params.values() for x in (p if isinstance(p, tuple) else (p,)))
    return list(filter(_is_program, values))


def _equations(jaxpr: Any, repeats: int = 1) -> Iterator[tuple[Any, int]]:
    """Every equation at any depth, and how often it runs."""
    for equation in jaxpr.eqns:
        yield equation, repeats
        for inner in _inner(equation):
            yield from _equations(inner, repeats * equation.params.get("length", 1))


def _has_own_rule(equation: Any) -> bool:
    """JAX's rules never change, and tracing them would take longer than a small solve."""
    if not equation.primitive.name.startswith("custom_"):
        return False
    sources = [getattr(x, "jaxpr", x).debug_info for x in _inner(equation)]
    return not all(str(getattr(x, "func_filename", "")).startswith(_JAX) for x in sources)


def _held(jaxpr: Any) -> list[Any]:
    """The values within a program, such as the arrays that an inner `jit` closes over."""
    held = []
    for equation, _ in _equations(jaxpr):
        held += [x.val for x in equation.invars if isinstance(x, Literal)]
        held += [x for inner in _inner(equation) for x in getattr(inner, "consts", ())]
    return held


def _digest(jaxpr: Any, *constants: Array) -> bytes:
    """Of the text, and of the values that it leaves out."""
    digest = hashlib.sha256(str(jaxpr).encode())
    for x in (*constants, *_held(jaxpr)):
        if not isinstance(x, jax.core.Tracer):
            is_key = jnp.issubdtype(getattr(x, "dtype", float), jax.dtypes.prng_key)
            digest.update(np.asarray(jax.random.key_data(x) if is_key else x).tobytes())
    return digest.digest()


@jax.jit
def _log_gamma(x: Array) -> jax.Array:
    return jnp.where(x < 0, np.nan, jax.lax.lgamma(x))


def _within_domain(program: Any, moving: set, dtypes: set) -> Any:
    """The program with NaN for `gammaln` of a negative number that depends on the weights.

    log|Γ| is finite and convex between its poles, where it has every slope. A step that jumped a
    pole would find a false optimum there, which no local test could tell from the true one.

    Args:
        moving: The variables that depend on the weights. It grows.
        dtypes: Collects their types.
    """
    jaxpr, equations, changed = getattr(program, "jaxpr", program), [], False
    for equation in jaxpr.eqns:
        moves = [not isinstance(x, Literal) and x in moving for x in equation.invars]
        equations.append(_guarded(equation, moves, dtypes) if any(moves) else equation)
        changed |= equations[-1] is not equation
        if any(moves):
            moving.update(equation.outvars)
            dtypes.update(x.aval.dtype for x in equation.outvars if hasattr(x.aval, "dtype"))
    if not changed:
        return program
    replaced = jaxpr.replace(eqns=equations)
    return replaced if jaxpr is program else program.replace(jaxpr=replaced)


def _guarded(equation: Any, moves: list[bool], dtypes: set) -> Any:
    if equation.primitive is jax.lax.lgamma_p:
        x = equation.invars[0].aval
        like = jax.ShapeDtypeStruct(x.shape, x.dtype, weak_type=x.weak_type)
        (call,) = jax.make_jaxpr(lambda x: _log_gamma(x))(like).eqns
        return call.replace(invars=equation.invars, outvars=equation.outvars)
    changed = {}
    for inner in _inner(equation):
        inputs = getattr(inner, "jaxpr", inner).invars
        # A loop may pass the weights on to any of its inputs.
        if equation.primitive.name == "jit" and len(inputs) == len(moves):
            inputs = [x for x, moved in zip(inputs, moves, strict=True) if moved]
        if (guarded := _within_domain(inner, set(inputs), dtypes)) is not inner:
            changed[id(inner)] = guarded

    def renewed(value: Any) -> Any:
        return tuple(map(renewed, value)) if type(value) is tuple else changed.get(id(value), value)

    params = {name: renewed(value) for name, value in equation.params.items()}
    return equation.replace(params=params) if changed else equation
