"""The edge of the measures: checks, precision and axes, around a single compiled call."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from jaxent._arrays import Array, Logits, float_dtype, is_traced
from jaxent._compiled import compiled, is_compiling
from jaxent.information._engine import LARGE, SMALL, Measure, Mode, run
from jaxent.information._exact import Given, values_of
from jaxent.information._host_memory import HostRows, by_blocks, in_place
from jaxent.information._outcomes import on_common_outcomes
from jaxent.inputs import frames
from jaxent.inputs.arrays import as_real, numbers
from jaxent.inputs.checks import non_negative, require
from jaxent.inputs.labels import unwrapped
from jaxent.inputs.limits import MAX_CELLS, check_size
from jaxent.inputs.meshes import count_devices

Axis = int | tuple[int, ...] | None


# The repair is most of the compilation, so a measure goes without until it first needs it.
_needs_repair: set[Measure] = set()


class _Plan(NamedTuple):
    """What follows from the shapes and dtypes of a call."""

    measure: Measure
    axes: tuple[int, ...]
    dtype: np.dtype  # of the result
    wide: bool  # 64-bit data, with x64 off
    large: bool  # worth reading in place, and a draft
    batch: tuple[int, ...]


def evaluate(
    measure: Measure, operands: Mapping[str, Any], axis: Axis, base: Any, *parameters: Any
) -> jax.Array:
    """Measure the named `operands` along `axis`. The `parameters` are non-negative scalars."""
    givens = [_as_given(data, name) for name, data in operands.items()]
    givens = on_common_outcomes(operands, givens, axis, measure.pairwise)
    arrays = list(map(values_of, givens))
    types = tuple((array.shape, array.dtype) for array in arrays)
    plan = _plan(measure, tuple(operands), types, axis, float_dtype())
    if math.prod(plan.batch) > MAX_CELLS:
        limit, largest = MAX_CELLS * count_devices(arrays), max(array.size for array in arrays)
        check_size(plan.batch, "The result", "Pass the rows of p in blocks.", limit, largest)
    base = as_base(base)
    if is_traced(arrays, parameters, base) or (plan.wide and is_compiling()):
        if plan.wide:
            named = zip(givens, operands, strict=True)
            givens = [_narrow_given(given, name, plan.axes) for given, name in named]
        # Nothing waits for a traced result, so JAX could read the caller's array after the call.
        givens = jax.tree.map(lambda x: x.copy() if isinstance(x, np.ndarray) else x, givens)
        return _compiled(givens, parameters, base, plan, plan.dtype, Mode.TRACED)
    prepared = in_place(givens, plan.axes) if plan.large else givens

    def call(mode: Mode) -> jax.Array:
        if not plan.wide:
            return _compiled(prepared, parameters, base, plan, plan.dtype, mode)
        with jax.enable_x64(True):  # narrow the answer, not the data
            return _compiled(prepared, parameters, base, plan, float_dtype(*arrays), mode)

    if plan.large and measure.shortcut and measure not in _needs_repair:
        result = call(Mode.DRAFT)
        if not is_traced(result) and not _has_nan(result):
            return result
        _needs_repair.add(measure)
    result = call(Mode.CONCRETE)
    if not is_traced(result) and _has_nan(result):
        for name, data in operands.items():
            _explain(data, name, plan.axes, measure.of_counts)
    return result


@functools.lru_cache(maxsize=1024)
def _plan(
    measure: Measure, names: tuple[str, ...], types: tuple, axis: Axis, default: np.dtype
) -> _Plan:
    arrays = [jax.ShapeDtypeStruct(*of_array) for of_array in types]
    axes = _outcome_axes(names, [array.shape for array in arrays], axis, measure.pairwise)
    wide = default == np.float32 and any(array.dtype.itemsize > 4 for array in arrays)
    large = not measure.pairwise and any(array.size >= LARGE for array in arrays)
    batches = [
        tuple(n for axis, n in enumerate(array.shape, -array.ndim) if axis not in axes)
        for array in arrays
    ]
    batch = sum(batches, ()) if measure.pairwise else np.broadcast_shapes(*batches)
    return _Plan(measure, axes, float_dtype(*arrays), wide, large, batch)


def _has_nan(result: jax.Array) -> bool:
    """Read a small result on the host, which saves a dispatch. Reduce any other where it lies."""
    if not result.ndim:
        return math.isnan(np.asarray(result))
    if result.size <= SMALL and result.is_fully_replicated:
        return bool(np.isnan(np.asarray(result)).any())
    return bool(np.asarray(_any_nan(result)))


_any_nan = compiled(lambda x: jnp.isnan(x).any())


@functools.partial(compiled, static_argnums=(3, 4, 5))
def _compiled(
    givens: list[Any],
    parameters: Sequence[Array],
    base: Array | None,
    plan: _Plan,
    dtype: np.dtype,
    mode: Mode,
) -> jax.Array:
    measure, axes = plan.measure, plan.axes
    parameters = [jnp.where(x >= 0, x, jnp.nan).astype(dtype) for x in parameters]

    def measured(givens: list[Given]) -> Array:
        rank = max(values_of(given).ndim for given in givens)

        def arrange(x: Array) -> Array:
            x = x.astype(dtype).reshape((1,) * (rank - x.ndim) + x.shape)
            # No outcomes at all are as invalid as one outcome with no mass.
            shape = tuple(n or int(axis in axes) for axis, n in enumerate(x.shape, -rank))
            return x if shape == x.shape else jnp.full(shape, jnp.nan, dtype)

        givens = jax.tree.map(arrange, givens)
        if measure.pairwise:
            givens = [
                jax.tree.map(functools.partial(jnp.expand_dims, axis=axis), given)
                for given, axis in zip(givens, (1, 0), strict=True)
            ]
        return run(measure, givens, parameters, axes, mode)

    streamed = any(isinstance(values_of(given), HostRows) for given in givens)
    result = by_blocks(measured, givens) if streamed else measured(givens)
    return in_base(result, base).astype(plan.dtype)


def as_base(base: Any) -> Any:
    return None if base is None else as_scalar(base, "base", math.nextafter(1, 2), 1e38)


def in_base(nats: Array, base: Any) -> Array:
    if base is None:
        return nats
    valid = (base > 1) & (base < jnp.inf)
    return nats / jnp.log(jnp.where(valid, base, jnp.nan).astype(nats.dtype))


def as_scalar(value: Any, name: str, lowest: float, highest: float) -> Any:
    if isinstance(value, int | float) and lowest <= value <= highest:
        return float(value)
    array = as_real(value, name)
    if array.ndim:
        raise ValueError(
            f"{name} must be a scalar, but has shape {array.shape}. Sweep it with vmap."
        )
    if is_traced(array):
        return array
    if not lowest <= float(array) <= highest:
        wanted = "finite and greater than 1" if name == "base" else "non-negative"
        raise ValueError(f"{name} must be {wanted}, but is {value}.")
    return float(array)


def _as_given(data: Any, name: str) -> Given:
    if isinstance(data, Logits):
        return Logits(_as_given(data.values, name))
    array = numbers(data, name) if isinstance(data, Mapping) else as_real(data, name)
    return array if array.dtype.isnative and array.dtype.itemsize <= 8 else array.astype(float)


def _outcome_axes(
    names: tuple[str, ...], shapes: list[tuple[int, ...]], axis: Axis, outer: bool
) -> tuple[int, ...]:
    """The axes counted from the end, once the shapes are known to fit together."""
    described = " and ".join(f"{n} has shape {s}" for n, s in zip(names, shapes, strict=True))
    rank = max(map(len, shapes))
    if outer and {len(shape) for shape in shapes} != {2}:
        raise ValueError(f"Expected matrices with a distribution in each row, but {described}.")
    try:
        axes = tuple(
            a - rank for a in normalize_axis_tuple(range(rank) if axis is None else axis, rank)
        )
        lengths = {tuple(shape[a] for a in axes) for shape in shapes}
    except IndexError:
        axes = ()
    if not axes:
        raise ValueError(f"The outcomes should lie along axis {axis}, but {described}.")
    if len(lengths) > 1:
        raise ValueError(f"The numbers of outcomes along axis {axis} must agree, but {described}.")
    pairs = zip(shapes[0][::-1], shapes[-1][::-1], strict=False)
    if not outer and any(m != n and 1 not in (m, n) for m, n in pairs):
        raise ValueError(f"The batch axes must broadcast together, but {described}.")
    return axes


def narrow(array: np.ndarray, dtype: np.dtype, name: str) -> np.ndarray:
    """Non-negative host data in `dtype`, unless that would overflow or underflow."""
    with np.errstate(over="ignore"):
        narrowed = array.astype(dtype)
    info = np.finfo(dtype)
    lost = (narrowed > info.max) | (array > 0) & (narrowed < info.tiny) & (narrowed != array)
    complaint = (
        f"is {{}}, which {dtype} cannot hold. Rescale it, pass Logits, or turn on jax_enable_x64."
    )
    require(~lost, array, name, complaint)
    return narrowed


def _narrow_given(given: Given, name: str, axes: tuple[int, ...]) -> Given:
    """A 64-bit constant under a transformation, with x64 off."""
    if is_traced(given):
        return given
    values, info = np.asarray(values_of(given), float), np.finfo(np.float32)
    if not isinstance(given, Logits):
        return narrow(values, info.dtype, name)
    with np.errstate(invalid="ignore"):
        shifted = values - values.max(axes, keepdims=True, initial=-np.inf)
    return Logits(np.where(shifted > -np.inf, shifted.clip(info.min), shifted).astype(info.dtype))


def _explain(data: Any, name: str, axes: tuple[int, ...], of_counts: bool) -> None:
    """Raise if this operand is why a result is NaN."""
    values = np.asarray(values_of(_as_given(data, name)), float)
    columns = frames.headers(unwrapped(data))
    if isinstance(data, Logits):
        require(values < np.inf, values, name, "is {}, but logits must be finite or -inf.", columns)
        massless, cause = (values == -np.inf).all(axes, keepdims=True), "every logit is -inf"
    else:
        non_negative(values, name, columns, " Log-probabilities go in jaxent.Logits.")
        if of_counts:
            complaint = (
                "is {}, but must be a whole number: the correction depends on the sample size, so "
                "pass counts, not probabilities."
            )
            require(values % 1 == 0, values, name, complaint, columns)
        massless, cause = (values == 0).all(axes, keepdims=True), "every entry is zero"
    if massless.any():
        index = [str(i) for i in np.unravel_index(massless.argmax(), massless.shape)]
        for axis in axes:
            index[axis] = ":"
        cause = cause if values.size else "it is empty"
        raise ValueError(
            f"{name}[{', '.join(index)}] has no mass to normalise: {cause}. A distribution needs "
            "at least one possible outcome."
        )
