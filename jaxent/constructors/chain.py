"""Linear-chain conditional random fields."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jaxent._arrays import Array, dot, is_traced, namespace
from jaxent._lanes import Lanes
from jaxent.constructors.assembly import precision
from jaxent.constructors.classification import read_classes
from jaxent.constructors.targets import Goals, build_constraints
from jaxent.features.base import FeatureMap
from jaxent.features.dense import Dense
from jaxent.features.matrices import Outline, as_view, matrix_of, require_finite
from jaxent.features.pairs import Chosen, Pairs, pairs_of_map, pairs_of_matrix
from jaxent.features.selection import take_rows
from jaxent.inputs import meshes
from jaxent.inputs.arrays import is_sparse
from jaxent.inputs.checks import check_shape, is_code, require, reworded, sample_weights
from jaxent.inputs.labels import Labels
from jaxent.inputs.limits import MAX_CELLS, check_size
from jaxent.inputs.matching import checksum, indexes, same_rows
from jaxent.inputs.sequences import count_tokens, read_flags, read_lengths
from jaxent.placement import on_automatic_axes
from jaxent.sequence_problem import ChainProblem, Weights


@on_automatic_axes
def chain_problem(
    X: Any,
    y: Any = None,
    *,
    lengths: Any,
    n_classes: int | None = None,
    pairs: Any = "seen",
    allowed: Any = None,
    sample_weight: Any = None,
    l2: Any = None,
    l1: Any = None,
    sharding: NamedSharding | None = None,
) -> ChainProblem:
    """A linear-chain CRF: P(y|x) ∝ exp Σₜ (xₜ·W[:, yₜ] + T[yₜ₋₁, yₜ]).

    `probs` holds each token's marginals, and means are over sequences. There is no intercept, and
    no weight for a start or an end: add attributes for those. The weights are flat, and
    `problem.state_weights` and `problem.transition_weights` give W and T.

    Args:
        X: `[tokens, d]`, the sequences end to end: an array, a DataFrame, a sparse matrix, a list
            of dicts or a feature map.
        y: A label for each token, of any type. Without it the problem has no dual, and all pairs
            have weights.
        lengths: The number of tokens in each sequence. It cannot be traced.
        n_classes: The number of labels. Numeric ones are then the indices 0 to K − 1. Needed when
            `y` is traced or absent.
        pairs: `"seen"` gives a weight to each pair of an attribute and a label, and to each
            transition, that occurs in a sequence of positive weight. The others score zero. `"all"`
            gives one to all. A tuple chooses for the states and the transitions apart, and may hold
            masks, `[d, K]` (dense or sparse) and `[K, K]`.
        allowed: `[K, K]`: whether a row's label can be followed by a column's.
        sample_weight: How many times each sequence counts.
        l2: Subtracts ½·l2·w² from the mean log-likelihood: a scalar, or one for each weight.
            CRFsuite's c2 is l2·N / 2, for N sequences.
        l1: Subtracts l1·|w| likewise. CRFsuite's c1 is l1·N.
        sharding: Spreads the sequences over devices. By default they go where `X` is.

    >>> import jaxent
    >>> words = [{"word": word} for word in "the dog runs the runs end".split()]
    >>> problem = jaxent.chain_problem(words, list("DNVDNV"), lengths=[3, 3], l2=0.01)
    >>> print(jaxent.decode(jaxent.solve(problem), problem, words[3:5]))
    ['D' 'N']
    """
    _require_flat(X, "X", 1)
    _require_flat(y, "y", 0)
    with reworded("^(features|dicts)", "X"):
        inputs = as_view(X)
    index = same_rows({"X": inputs.row_labels, **indexes(y=y)})
    same_rows(indexes(lengths=lengths, sample_weight=sample_weight))
    lengths, dtype = read_lengths(lengths, count_tokens(inputs, "X"), "X"), precision(inputs)
    labels, classes = read_classes(y, n_classes, "chain_problem")
    sharding = meshes.of_rows(inputs, sharding)
    if sharding is not None and jax.process_count() > 1:
        raise ValueError("A chain can be sharded over the devices of one process only.")
    groups, size = meshes.count_parts(sharding), len(classes)
    for shape in ((inputs.rows[0], size), (size, size)):
        advice = f"Are there really {size:,} labels? If so, use fewer tokens, or more devices."
        check_size(shape, "A table of scores", advice, MAX_CELLS * groups)
    lanes, names = Lanes.of(lengths, groups), Labels(tuple(classes))
    allowed = read_flags(allowed, "allowed", (size, size), names, names)
    weight = None if sample_weight is None else sample_weights(sample_weight, len(lengths), dtype)
    follows = ~lanes.starts.ravel()[lanes.places]
    if labels is not None:
        labels, weight = _checked(labels, weight, lengths, follows, allowed, names, dtype)
    counts = np.ones(len(follows), bool) if weight is None else (weight > 0).repeat(lengths)

    matrix = matrix_of(inputs)
    require_finite(matrix, "X", inputs.names)
    wanted = _kinds(pairs, labels is not None)
    chosen, live_states = _states(wanted[0], inputs, matrix, labels, counts, names)
    linked, live_links = _transitions(wanted[1], labels, counts & follows, names)
    states = _packed(inputs, matrix, lanes, size, chosen, dtype, sharding)
    total, live = states.size + int(linked.sum()), None
    if not total:
        raise ValueError("No pair has a weight: X is all zeros, and there are no transitions.")
    links = np.where(linked, states.size + linked.cumsum().reshape(size, size) - 1, total)
    if live_states is not None or live_links is not None:
        live = jnp.append(
            jnp.ones(states.size, bool) if live_states is None else live_states,
            (linked if live_links is None else live_links)[linked],
        )
    observed = None if labels is None else lanes.packed(labels)
    if sharding is not None:
        by_slot = meshes.placed((lanes.starts, lanes.owners, observed), sharding)
        lanes, observed = Lanes(by_slot[0], lanes.places, by_slot[1], lanes.count), by_slot[2]
    problem = ChainProblem(
        states=states,
        links=links.astype(np.int32),
        allowed=allowed,
        live=live,
        lanes=lanes,
        observed=observed,
        sample_weight=weight,
        constraints=None,
        index=checksum(index),
        inputs=Outline.of(inputs),
        classes=tuple(classes),
        weight_shape=(total,),
        dtype=dtype,
    )
    goals = Goals(None, problem.arranged(l1, "l1"), problem.arranged(l2, "l2"))
    constraints = build_constraints(goals, Weights(problem), 0, dtype)
    return dataclasses.replace(problem, constraints=constraints)


def _checked(
    labels: Array,
    weight: Array | None,
    lengths: np.ndarray,
    follows: np.ndarray,
    allowed: Array,
    classes: Labels,
    dtype: np.dtype,
) -> tuple[Array, Array | None]:
    """An integer cannot be NaN, so a bad label that is traced poisons the weights."""
    check_shape(labels, "y", follows.shape)
    ok = is_code(labels, len(classes))
    require(ok, labels, "y", f"= {{}} is not a label in the range 0 to {len(classes) - 1}.")
    labels, xp = labels.astype(np.int32), namespace(labels, allowed, weight)
    ignored = ~follows if weight is None else ~follows | (weight == 0).repeat(lengths)
    possible = xp.asarray(allowed)[xp.roll(labels, 1), labels] | ignored
    if is_traced(ok := ok & possible):
        ones = np.ones(len(lengths), dtype)
        return labels, require(ok.all(), ones if weight is None else weight, "", "")
    if not ok.all():
        t = int(ok.argmin())
        first, second = (classes.keys[labels[i]] for i in (t - 1, t))
        raise ValueError(
            f"y[{t}], in sequence {np.searchsorted(lengths.cumsum(), t, 'right')}, is {second!r} "
            f"after {first!r}, which allowed rules out. Correct one of them."
        )
    return labels, weight


def _require_flat(data: Any, name: str, rank: int) -> None:
    """The likeliest slip is to pass a list of sequences. An entry of `data` has this rank."""
    first: Any = data[0] if isinstance(data, list | tuple) and data else None
    has_parts = isinstance(first, list | tuple | np.ndarray) and np.iterable(first) and len(first)
    if has_parts and (isinstance(first[0], Mapping) or np.ndim(first[0]) >= rank):
        raise ValueError(f"{name} is a list of sequences. Join them end to end.")


def _kinds(pairs: Any, has_labels: bool) -> list[Any]:
    """What decides the states' weights, and what the transitions'."""

    def is_kind(kind: Any) -> bool:
        return kind in ("seen", "all") if isinstance(kind, str) else np.ndim(kind) == 2

    both = (pairs, pairs) if isinstance(pairs, str) else pairs
    if (
        not isinstance(both, tuple)
        or len(both) != 2
        or is_traced(both)
        or not all(map(is_kind, both))
    ):
        raise ValueError(
            "pairs must be 'seen', 'all', or a tuple of such a word or a concrete mask for the "
            f"states and another for the transitions, not {pairs!r}."
        )
    return ["all" if isinstance(kind, str) and not has_labels else kind for kind in both]


def _states(
    kind: Any, inputs: FeatureMap, matrix: Any, labels: Array, counts: Array, classes: Labels
) -> tuple[Chosen | None, Array | None]:
    """The pairs that have weights; and which count, if traced data decides what was seen."""
    shape, seen, live = (inputs.size, len(classes)), None, None
    if not isinstance(kind, str):
        rows = next(iter(inputs.feature_labels), None)
        seen = kind if is_sparse(kind) else read_flags(kind, "pairs[0]", shape, rows, classes)
        check_shape(seen, "pairs[0]", shape)
    elif kind == "seen" and matrix is not None and not is_traced(labels):
        seen = seen_with(matrix, labels, True if is_traced(counts) else counts, len(classes))
    if seen is None:
        check_size(shape, "The weights", "Use pairs='seen', or fewer attributes.")
    chosen = None if seen is None else _sorted_pairs(seen)
    if isinstance(kind, str) and kind == "seen" and (matrix is None or is_traced(labels, counts)):
        mass = jax.nn.one_hot(labels, len(classes)) * counts[:, None]
        if is_sparse(matrix):
            entries = matrix.tocoo()
            found = jnp.zeros(shape).at[entries.col, labels[entries.row]].add(counts[entries.row])
        elif isinstance(inputs, Dense):
            found = dot((inputs.values != 0).T.astype(mass.dtype), mass)
        else:
            found = inputs.entrywise(lambda x: (x != 0).astype(mass.dtype)).moments(mass)
        live = (found.ravel() if chosen is None else found[chosen]) > 0
    return (None if chosen and len(chosen.inputs) == np.prod(shape) else chosen), live


def seen_with(matrix: Any, labels: Array, counts: Array, n_classes: int) -> Any:
    """`[d, K]`, sparse: whether each attribute is present at a counted token with each label."""
    from scipy.sparse import csr_array

    present = csr_array(matrix != 0) if isinstance(matrix, np.ndarray) else matrix
    present = csr_array((np.ones(present.nnz, bool), present.indices, present.indptr), matrix.shape)
    ones = np.ones(len(labels), bool) & np.asarray(counts)
    one_hot = csr_array((ones, labels, np.arange(len(labels) + 1)), (len(labels), n_classes))
    return (one_hot.T.tocsr() @ present).T


def _sorted_pairs(mask: Any) -> Chosen:
    if is_sparse(mask):
        mask = mask.tocsr(copy=True)
        mask.sum_duplicates()
    return Chosen(*(x.astype(np.int32) for x in mask.nonzero()))


def _transitions(
    kind: Any, labels: Array, counts: Array, classes: Labels
) -> tuple[np.ndarray, Array | None]:
    """As `_states`, with a mask."""
    shape = len(classes), len(classes)
    if not isinstance(kind, str):
        return np.asarray(read_flags(kind, "pairs[1]", shape, classes, classes)), None
    if kind == "all":
        return np.ones(shape, bool), None
    seen = count_transitions(labels, counts, len(classes)) > 0
    return (np.ones(shape, bool), seen) if is_traced(seen) else (np.asarray(seen), None)


def count_transitions(labels: Array, mass: Array, n_classes: int) -> Array:
    """`[K, K]`: the mass of the tokens that each transition leads to. A first token has none."""
    if not is_traced(labels, mass):
        labels, mass = np.asarray(labels), np.asarray(mass)
    xp, size = namespace(labels, mass), n_classes**2
    cells = xp.roll(labels, 1) * n_classes + labels
    total = (
        np.bincount(cells, mass, size) if xp is np else jnp.bincount(cells, 1.0 * mass, length=size)
    )
    return total.reshape(n_classes, n_classes)


def _packed(
    inputs: FeatureMap,
    matrix: Any,
    lanes: Lanes,
    n_classes: int,
    chosen: Chosen | None,
    dtype: np.dtype,
    sharding: NamedSharding | None,
) -> Pairs:
    """The states' features, with a row for each slot."""
    filler = np.diff(matrix.indptr).argmin() if is_sparse(matrix) else 0
    tokens = lanes.packed(np.arange(inputs.rows[0], dtype=np.int32), filler)
    if is_sparse(matrix):
        return pairs_of_matrix(matrix[tokens], n_classes, chosen, dtype, sharding)
    if matrix is not None:
        inputs = Dense(matrix, inputs.rows)
    with reworded("^features", "X"):
        packed = take_rows(inputs, tokens).prepared(dtype, None, False)[0]
    if isinstance(packed, Dense) and sharding is not None:
        packed = meshes.placed(packed, sharding)
    return pairs_of_map(packed, n_classes, chosen)
