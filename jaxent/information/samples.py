"""Tables and measures from samples of categories."""

import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxent._arrays import Array, float_dtype, is_traced
from jaxent.information import _traced_counts
from jaxent.information._columns import encode_columns
from jaxent.information._host_counts import Label, SparseColumns, dense_scores
from jaxent.information._inputs import as_base, in_base, narrow
from jaxent.inputs import frames
from jaxent.inputs.arrays import as_real, is_sparse
from jaxent.inputs.categories import as_categories, encode_column, shape_of
from jaxent.inputs.checks import sample_weights
from jaxent.inputs.limits import MAX_HOST_CELLS, check_size
from jaxent.inputs.matching import indexes, same_rows


def contingency(
    *columns: Any,
    sample_weight: Any = None,
    n_categories: int | Sequence[int] | None = None,
    return_levels: bool = False,
) -> Any:
    """Count how often each combination of categories occurs.

    Categories are any integers, whole-valued floats, booleans, strings, dates, periods, bins or
    categoricals. Series must share their index.

    Args:
        *columns: One or more columns of N samples each.
        sample_weight: N non-negative weights to add up in place of ones.
        n_categories: The length of each axis, or one length for all. The columns must then hold
            codes from 0 to that length less one. Columns under `jit` or `vmap` need it.
        return_levels: Also return, for each column, the category at each position of its axis.

    Returns:
        A table with an axis for each column, over the categories that occur, in sorted order or
        that of an ordered categorical. It holds integers, or floats if weights or `n_categories`
        are given.

    Raises:
        ValueError: For a missing or fractional value, a code out of range, a bad weight, or a table
            of more than 2²⁷ cells. Under a JAX transformation bad values give a table of NaN.

    Example:
        >>> table, levels = contingency(["b", "a", "b"], [7, 7, -1], return_levels=True)
        >>> print(table)
        [[0 1]
         [1 1]]
        >>> print(*levels)
        ['a' 'b'] [-1  7]
    """
    if not columns:
        raise ValueError("contingency needs at least one column.")
    named = {f"columns[{i}]": as_categories(column) for i, column in enumerate(columns)}
    same_rows(indexes(**named, sample_weight=sample_weight))
    sizes: Any = n_categories
    sizes = sizes if np.ndim(sizes) else [sizes] * len(columns)
    if len(sizes) != len(columns):
        raise ValueError(f"n_categories has length {len(sizes)}, for {len(columns)} columns.")
    n_samples = math.prod(shape_of(named["columns[0]"])[:1])
    weights, dtype = _as_weights(sample_weight, n_samples)
    codes, levels = zip(
        *(
            _codes(column, name, n_samples, size)
            for (name, column), size in zip(named.items(), sizes, strict=True)
        ),
        strict=True,
    )
    shape = tuple(map(len, levels))
    advice = (
        "information_gain(x, y, sample_weight=counts) gives the mutual information of two "
        "columns, of any number of categories, without a table."
    )
    check_size(shape, "The table", advice, MAX_HOST_CELLS)
    if is_traced(codes, weights):
        table = _traced_table(codes, shape, _for_tracing(weights, dtype))
    else:
        cells = np.ravel_multi_index(codes, shape)
        counts = np.bincount(cells, weights, math.prod(shape)).reshape(shape)
        if weights is not None or n_categories is not None:
            counts = narrow(counts, dtype, "table")
        table = jax.device_put(counts)
    return (table, tuple(map(np.asarray, levels))) if return_levels else table


def information_gain(
    X: Any,
    y: Any,
    *,
    sample_weight: Any = None,
    ratio: bool = False,
    base: float | None = None,
    n_categories: int | None = None,
    n_classes: int | None = None,
) -> jax.Array:
    """H(y) − H(y | column): the mutual information of each column of X with a label.

    It serves as the score function of scikit-learn's `SelectKBest`. Memory follows the number of
    samples (of non-zeros, if X is sparse), however many categories there are.

    Args:
        X: Categories as for `contingency`, of shape [N, d] or [N]; dense, sparse or a data frame.
        y: The N labels.
        sample_weight: N non-negative weights.
        ratio: Divide by the entropy of the column, which gives Quinlan's gain ratio and stops
            columns of many categories from winning by default. A constant column scores 0.
        base: The base of the logarithm: 2 for bits. The default gives nats.
        n_categories: States that X holds codes from 0 to this less one. Needed if X is traced.
        n_classes: The same for y.

    Returns:
        A score for each column: shape [d], or a scalar if X is one column of shape [N].

    Example:
        >>> X = [["sun", 0], ["sun", 1], ["rain", 0], ["rain", 1]]
        >>> print(information_gain(X, ["play", "play", "stay", "stay"], base=2))
        [1. 0.]
    """
    same_rows(indexes(X=X, y=y, sample_weight=sample_weight))
    X, base = _as_table(X), as_base(base)
    shape = shape_of(X)
    if len(shape) not in (1, 2):
        raise ValueError(f"X must have shape [N, d] or [N], but has shape {shape}.")
    weights, dtype = _as_weights(sample_weight, shape[0])
    weights = _rescaled(weights)
    labels, classes = _codes(as_categories(y), "y", shape[0], n_classes)
    if is_traced(X, labels, weights):
        codes, size = _code_matrix(X, n_categories)
        scores = _traced_scores(codes, labels, (size, len(classes)), _for_tracing(weights, dtype))
    else:
        scores = _host_scores(_host_columns(X, n_categories), Label.of(labels, weights))
    gain, entropy = scores.reshape(2, *shape[1:])
    if ratio:
        return _finish(gain / (entropy + (entropy == 0)), None, dtype)
    return _finish(gain, base, dtype)


def pairwise_mutual_information(
    X: Any, *, sample_weight: Any = None, base: float | None = None, n_categories: int | None = None
) -> jax.Array:
    """The mutual information of every pair of columns. Arguments are as for `information_gain`.

    Returns:
        A symmetric matrix of shape [d, d], with the entropy of each column on the diagonal.

    Example:
        >>> X = [[0, 0, 0], [0, 0, 1], [1, 1, 0], [1, 1, 1]]
        >>> print(pairwise_mutual_information(X, base=2))
        [[1. 1. 0.]
         [1. 1. 0.]
         [0. 0. 1.]]
    """
    same_rows(indexes(X=X, sample_weight=sample_weight))
    X, base = _as_table(X), as_base(base)
    if len(shape_of(X)) != 2:
        raise ValueError(f"X must have shape [N, d], but has shape {shape_of(X)}.")
    n_samples, n_columns = X.shape
    advice = "information_gain(X, column) gives one row of it."
    check_size((n_columns, n_columns), "The result", advice, MAX_HOST_CELLS)
    weights, dtype = _as_weights(sample_weight, n_samples)
    weights = _rescaled(weights)
    if is_traced(X, weights):
        codes, size = _code_matrix(X, n_categories)
        weights = _for_tracing(weights, dtype)
        pairs = jax.lax.map(lambda y: _traced_scores(codes, y, (size, size), weights)[0], codes)
        return _finish((pairs + pairs.T) / 2, base, dtype)
    columns = _host_columns(X, n_categories)
    upper = np.zeros((n_columns, n_columns))
    for j, (first, rest) in enumerate(_each_with_the_rest(columns, n_samples)):
        upper[j, j:] = _host_scores(rest, Label.of(first, weights))[0, j - n_columns :]
    return _finish(upper + np.triu(upper, 1).T, base, dtype)


def _host_scores(columns: Any, label: Label) -> np.ndarray:
    if isinstance(columns, SparseColumns):
        return columns.scores(label)
    return np.hstack(
        [np.empty((2, 0)), *(dense_scores(codes, size, label) for codes, size in columns)]
    )


def _each_with_the_rest(columns: Any, n_samples: int) -> Iterator[tuple[np.ndarray, Any]]:
    """The codes of each column, with columns that include it and all that follow it."""
    if isinstance(columns, SparseColumns):
        yield from ((columns.codes(j, n_samples), columns) for j in range(columns.n_columns))
        return
    groups = list(columns)
    for g, (codes, size) in enumerate(groups):
        for j, column in enumerate(codes):
            yield column.astype(np.intp), [(codes[j:], size), *groups[g + 1 :]]


_traced_table = jax.jit(_traced_counts.table, static_argnums=1)


@functools.partial(jax.jit, static_argnums=2)
def _traced_scores(codes: Array, y: Array, sizes: tuple[int, int], weights: Array | None) -> Array:
    return jax.vmap(lambda x: _traced_counts.scores(x, y, sizes, weights), out_axes=1)(codes)


def _finish(nats: Array, base: Any, dtype: np.dtype) -> jax.Array:
    if is_traced(nats, base):
        return in_base(jnp.asarray(nats, dtype), base)
    return jax.device_put(np.asarray(np.asarray(nats) / math.log(base or math.e), dtype))


def _as_table(X: Any) -> Any:
    return X if frames.is_frame(X) or (is_sparse(X) and X.ndim == 2) else as_categories(X)


def _as_weights(sample_weight: Any, n_samples: int) -> tuple[Array | None, np.dtype]:
    """The checked weights, and the dtype of a result that uses them."""
    if sample_weight is None:
        return None, float_dtype()
    weights = sample_weights(sample_weight, n_samples)
    return weights if is_traced(weights) else np.asarray(weights), float_dtype(weights)


def _rescaled(weights: Array | None) -> Array | None:
    """Weights of at most 1, whose sums cannot overflow."""
    if weights is None:
        return None
    if is_traced(weights):
        weights = weights.astype(float_dtype(weights))
        return weights / jax.lax.stop_gradient(abs(weights).max(initial=0))
    return weights.astype(float) / float(weights.max())


def _for_tracing(weights: Array | None, dtype: np.dtype) -> Array | None:
    if weights is None or is_traced(weights):
        return None if weights is None else weights.astype(dtype)
    return narrow(weights, dtype, "sample_weight")


def _declared_size(size: int | None, name: str) -> int:
    if size is None:
        raise ValueError(
            f"{name} is traced, so its categories cannot be looked up. Pass codes from 0, and "
            f"their number as {'n_classes' if name == 'y' else 'n_categories'}."
        )
    if operator.index(size) < 1:
        raise ValueError(f"{name} needs at least one category, but {size} were declared.")
    return operator.index(size)


def _check_codes(values: Any, name: str, size: int) -> None:
    size = _declared_size(size, name)
    for value in values.tolist():
        if not (isinstance(value, int | float) and 0 <= value < size and value % 1 == 0):
            raise ValueError(
                f"{name} holds the label {value!r}, outside the range 0 to {size - 1}."
            )


def _codes(column: Any, name: str, n_samples: int, size: int | None) -> tuple[Array, Any]:
    """The codes of one column, and the levels they index."""
    if shape_of(column) != (n_samples,):
        raise ValueError(
            f"{name} must be one column of length {n_samples}, but has shape {shape_of(column)}."
        )
    if is_traced(column):
        return column, range(_declared_size(size, name))
    codes, levels = encode_column(column, name)
    if size is None:
        return codes, levels
    _check_codes(levels, name, size)
    return levels.astype(np.intp)[codes], range(size)


def _host_columns(X: Any, size: int | None) -> Any:
    """`SparseColumns`, or groups of codes as from `encode_columns`."""
    n_samples, *columns = shape_of(X)
    if not (columns and n_samples):
        codes, levels = _codes(np.empty(0) if columns else X, "X", n_samples, size)
        return [(codes[None], len(levels))]
    if size is not None:
        values = np.ravel(np.append(X.tocsr().data, 0) if is_sparse(X) else as_real(X, "X"))
        _codes(values, "X.data" if is_sparse(X) else "X.flat", values.size, size)
    return SparseColumns.of(X) if is_sparse(X) else encode_columns(X)


def _code_matrix(X: Any, size: int | None) -> tuple[Array, int]:
    """Codes [d, N] to use under a transformation, and a bound on them."""
    if is_traced(X):
        return jnp.atleast_2d(X.T), _declared_size(size, "X")
    X = as_real(X, "X") if is_sparse(X) else X
    groups, sizes = zip(*_host_columns(X, size), strict=True)
    return np.vstack(groups, dtype=np.int32, casting="unsafe"), max(sizes)
