"""The edge of the measures: checks, precision and axes, around a single compiled call."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from jaxent._arrays import Array, Logits, as_real, float_dtype, is_sparse, is_traced
from jaxent.information._engine import LARGE, SMALL, Measure, Mode, run
from jaxent.information._exact import Given, values_of
from jaxent.information._host_memory import HostRows, by_blocks, in_place

Axis = int | tuple[int, ...] | None

MAX_CELLS = 2**27  # the largest dense table that is built from a smaller input: 1 GiB in float64


# The repair is most of the compilation, so a measure goes without until it first needs it.
_needs_repair: set[Measure] = set()


class _Plan(NamedTuple):
    """What follows from the shapes and dtypes of a call."""

    measure: Measure
    axes: tuple[int, ...]
    dtype: np.dtype  # of the result
    wide: bool  # 64-bit data, with x64 off
    large: bool  # worth reading in place, and a draft


def evaluate(
    measure: Measure, operands: Mapping[str, Any], axis: Axis, base: Any, *parameters: Any
) -> jax.Array:
    """Measure the named `operands` along `axis`. The `parameters` are non-negative scalars."""
    givens = [_as_given(data, name) for name, data in operands.items()]
    arrays = list(map(values_of, givens))
    types = tuple((array.shape, array.dtype) for array in arrays)
    plan = _plan(measure, tuple(operands), types, axis, float_dtype())
    base = as_base(base)
    named = zip(givens, operands, strict=True)
    if is_traced(arrays, parameters, base, _probe() if plan.wide else None):
        if plan.wide:
            givens = [_narrow_given(given, name, plan.axes) for given, name in named]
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
        for given, name in named:
            _explain(given, name, plan.axes, measure.of_counts)
    return result


@functools.lru_cache(maxsize=1024)
def _plan(
    measure: Measure, names: tuple[str, ...], types: tuple, axis: Axis, default: np.dtype
) -> _Plan:
    arrays = [jax.ShapeDtypeStruct(*of_array) for of_array in types]
    axes = _outcome_axes(names, [array.shape for array in arrays], axis, measure.pairwise)
    wide = default == np.float32 and any(array.dtype.itemsize > 4 for array in arrays)
    large = not measure.pairwise and any(array.size >= LARGE for array in arrays)
    return _Plan(measure, axes, float_dtype(*arrays), wide, large)


def _has_nan(result: jax.Array) -> bool:
    """Read a small result on the host, which saves a dispatch. Reduce any other where it lies."""
    if not result.ndim:
        return math.isnan(np.asarray(result))
    if result.size <= SMALL and result.is_fully_replicated:
        return bool(np.isnan(np.asarray(result)).any())
    return bool(np.asarray(_any_nan(result)))


_any_nan = jax.jit(lambda x: jnp.isnan(x).any())


@jax.jit
def _probe() -> int:
    """A tracer inside `jit`, where even constants would be compiled outside any x64 scope."""
    return 0


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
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


def check_table_size(shape: tuple[int, ...]) -> None:
    if math.prod(shape) > MAX_CELLS:
        raise ValueError(
            f"A dense table of shape {shape} is past the size limit of {MAX_CELLS:,} cells. "
            "information_gain(x, y, sample_weight=counts) gives the mutual information of two "
            "columns, of any number of categories, without a table."
        )


def _as_given(data: Any, name: str) -> Given:
    if isinstance(data, Logits):
        return Logits(_as_given(data.values, name))
    if is_sparse(data):
        check_table_size(data.shape)
    array = as_real(data, name)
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
    if lost.any():
        raise ValueError(
            f"{_first(name, array, lost)}, which {dtype} cannot hold. Rescale it, pass Logits, or "
            "turn on jax_enable_x64."
        )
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


def _first(name: str, values: np.ndarray, wrong: np.ndarray) -> str:
    index = np.unravel_index(wrong.argmax(), wrong.shape)
    return f"{name}[{', '.join(map(str, index))}] is {values[index]}"


def check_weights(values: np.ndarray, name: str, advice: str = "") -> None:
    for wrong, message in (
        (~np.isfinite(values), "but must be finite. Drop or fill in NaN and missing values."),
        (values < 0, "but must not be negative."),
    ):
        if wrong.any():
            raise ValueError(f"{_first(name, values, wrong)}, {message}{advice}")


def _explain(given: Given, name: str, axes: tuple[int, ...], of_counts: bool) -> None:
    """Raise if this operand is why a result is NaN."""
    values = np.asarray(values_of(given), float)
    if isinstance(given, Logits):
        if (wrong := ~(values < np.inf)).any():
            raise ValueError(f"{_first(name, values, wrong)}, but logits must be finite or -inf.")
        massless, cause = (values == -np.inf).all(axes, keepdims=True), "every logit is -inf"
    else:
        check_weights(values, name, " Log-probabilities go in jaxent.Logits.")
        if of_counts and (wrong := values % 1 != 0).any():
            raise ValueError(
                f"{_first(name, values, wrong)}, but must be a whole number: the correction "
                "depends on the sample size, so pass counts, not probabilities."
            )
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
