"""A linear-chain CRF with the interface of sklearn-crfsuite."""

import functools
import itertools
import warnings
from collections.abc import Iterable, Mapping, Sequence
from numbers import Real
from typing import Any, Self

import jax
import numpy as np
from scipy.sparse import csr_array
from sklearn.base import BaseEstimator
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.validation import check_is_fitted

from jaxent._arrays import pytree
from jaxent.constructors.chain import chain_problem, count_transitions, seen_with
from jaxent.features.dicts import Attributes, BadRow, Vocabulary, read_dicts
from jaxent.fitting.solve import solve
from jaxent.inputs.categories import encode_in_order
from jaxent.inputs.checks import reworded, sample_weights
from jaxent.inputs.keys import keys, refuse_incomparable
from jaxent.inputs.limits import check_size
from jaxent.inputs.matching import checksum, indexes, same_rows
from jaxent.inputs.sequences import read_fixed
from jaxent.sequence_problem import ChainProblem
from jaxent.solvers.loop import Status
from jaxent.solvers.newton import Newton
from jaxent.trellis import Trellis

_SEPARATOR = ":"  # CRFsuite's


@pytree
class _WithoutMarginals(ChainProblem):
    """Those of the training data would take one more pass to compile."""

    def fitted_probs(self, model: Any, weights: Any) -> Any:
        return None


class CRF(BaseEstimator):
    """A linear-chain CRF that stands in for `sklearn_crfsuite.CRF`, solved to convergence.

    `X` is a list of sequences. Each is a list of tokens, which are dicts or lists of strings, as
    in `features.from_dicts`. `y` has a list of labels for each sequence. The fit minimises the
    summed negative log-likelihood + c1·|w|₁ + c2·|w|², in float64 whatever JAX's x64 setting. One
    that stops short gives a `ConvergenceWarning`.

    Args:
        c1: The L1 penalty, which gives exact zeros.
        c2: The L2 penalty.
        all_possible_states: Whether every attribute has a weight for every label, and not only for
            those that it was seen with. One that is `False` or zero counts as seen.
        all_possible_transitions: Likewise for pairs of labels. Those with no weight score zero.
        min_freq: Leaves out the transitions seen less often, and the pairs whose values add up to
            less in magnitude.
        max_iterations: As `max_steps` in `solve`.
        tol: As in `solve`. By default a large fit stops with its objective right to 1e-6.
        verbose: Whether to show a progress bar. It needs tqdm.
        algorithm: Only `"lbfgs"`.

    Attributes:
        attributes_: The names of the attributes that have a weight other than zero.
        n_iter_: The solver's steps.
        objective_: The value that was minimised.

    >>> from jaxent.sklearn import CRF
    >>> X = [[{"word": word} for word in text.split()] for text in ("the dog runs", "the runs end")]
    >>> CRF(c2=0.01).fit(X, [["D", "N", "V"]] * 2).predict([X[1][:2], []])
    [['D', 'N'], []]
    """

    attributes_: list[str]
    n_iter_: int
    objective_: float

    def __init__(
        self,
        c1: float | None = 0.0,
        c2: float | None = 1.0,
        all_possible_states: bool | None = False,
        all_possible_transitions: bool | None = False,
        min_freq: float | None = 0,
        *,
        max_iterations: int | None = None,
        tol: float | None = None,
        verbose: bool = False,
        algorithm: str | None = "lbfgs",
    ) -> None:
        self.c1 = c1
        self.c2 = c2
        self.all_possible_states = all_possible_states
        self.all_possible_transitions = all_possible_transitions
        self.min_freq = min_freq
        self.max_iterations = max_iterations
        self.tol = tol
        self.verbose = verbose
        self.algorithm = algorithm

    def _number(self, name: str, default: float | None) -> Any:
        if (value := getattr(self, name)) is None:
            return default
        if not (isinstance(value, Real) and 0 <= float(value) < np.inf):
            raise ValueError(f"{name} must be a finite number from zero up, but is {value!r}.")
        return value

    def fit(self, X: Iterable, y: Iterable, *, sample_weight: Any = None) -> Self:
        """Fit to sequences and their labels. A sample weight says how often a sequence counts."""
        if self.algorithm not in (None, "lbfgs"):
            raise ValueError(f"algorithm must be 'lbfgs', the only one, not {self.algorithm!r}.")
        c1, c2 = self._number("c1", 0), self._number("c2", 1)
        least, most_steps = self._number("min_freq", 0), self._number("max_iterations", None)
        same_rows(indexes(X=X, y=y, sample_weight=sample_weight))
        attributes, lengths = _read(X, _SEPARATOR)
        labels, classes = _encoded(_flat_labels(y, lengths, "y"), lengths)
        weight = np.ones(len(lengths))
        if sample_weight is not None:
            weight = np.asarray(sample_weights(sample_weight, len(lengths), np.dtype(float)))

        names = attributes.names or ()
        matrix, copies, merged = _distinct_columns(attributes.to_csr())
        del attributes  # its entries would add to the peak memory
        states = self._states(matrix, labels, weight.repeat(lengths), len(classes), least)
        links = self._transitions(labels, lengths, weight, len(classes), least)
        counts = np.diff(states.indptr)
        weights = np.zeros(states.nnz + links.sum())
        self.n_iter_ = 0
        self.objective_ = float(weight @ lengths * np.log(len(classes)))
        if len(weights):
            # Copies of an attribute share its weight equally, which eases their `c2` alone.
            l2 = 2 * c2 / weight.sum() / np.append(copies.repeat(counts), np.ones(links.sum()))
            with jax.enable_x64(True):
                problem = chain_problem(
                    matrix,
                    labels,
                    lengths=lengths,
                    n_classes=len(classes),
                    pairs=(states, links),
                    sample_weight=weight,
                    l2=l2,
                    l1=c1 / weight.sum() if c1 else None,
                )
                options = {"tol": self.tol, "max_steps": most_steps, "progress": bool(self.verbose)}
                # Secants compile in half the time that a small problem's Hessian takes.
                solver = Newton("lbfgs" if c2 else "auto")
                problem = _WithoutMarginals(**vars(problem))
                solution = jax.device_get(solve(problem, solver, throw=False, **options))
            _warn_unless_converged(Status(solution.status), int(solution.steps))
            weights, self.n_iter_ = solution.weights, int(solution.steps)
            self.objective_ = float(-solution.dual * weight.sum())

        shared = weights[: states.nnz] / copies.repeat(counts)
        table = csr_array((shared, states.indices, states.indptr), states.shape)[merged]
        table = table[: len(names)]
        table.eliminate_zeros()
        kept = np.diff(table.indptr) > 0
        self.attributes_ = list(itertools.compress(names, kept))
        self._classes = list(classes)
        self._weights = table.data, table.indices, table.indptr[np.r_[True, kept]]
        self._links = np.zeros(links.shape)
        self._links[links] = weights[states.nnz :]
        self.__dict__.pop("_tagger", None)
        return self

    def _states(self, matrix: Any, labels: Any, weight: Any, n_classes: int, least: float) -> Any:
        """`[attributes, K]`, sparse: which pairs have a weight."""
        if least:
            mass = csr_array((weight, labels, np.arange(len(labels) + 1)), (len(labels), n_classes))
            chosen = abs(matrix.T @ mass) >= least
        elif self.all_possible_states:
            shape = matrix.shape[1], n_classes
            check_size(shape, "The weights", "Leave all_possible_states off, or set min_freq.")
            chosen = csr_array(np.ones(shape, bool))
        else:
            chosen = seen_with(matrix, labels, weight > 0, n_classes)
        return chosen.tocsr().sorted_indices()

    def _transitions(
        self, labels: Any, lengths: Any, weight: Any, n_classes: int, least: float
    ) -> np.ndarray:
        mass = weight.repeat(lengths)
        mass[(lengths.cumsum() - lengths)[lengths > 0]] = 0
        counts = count_transitions(labels, mass, n_classes)
        return (counts >= least) & ((counts > 0) | bool(self.all_possible_transitions))

    @property
    def classes_(self) -> list:
        """The labels, sorted."""
        return list(self._fitted()._classes)

    @property
    def num_attributes_(self) -> int:
        """How many `attributes_` there are."""
        return len(self._fitted().attributes_)

    @property
    def state_features_(self) -> dict[tuple[str, Any], float]:
        """The weight of each `(attribute, label)`, where it is not zero."""
        weights, labels, offsets = self._fitted()._weights
        rows = np.arange(len(self.attributes_)).repeat(np.diff(offsets))
        pairs = zip(rows.tolist(), labels.tolist(), weights.tolist(), strict=True)
        return {(self.attributes_[j], self._classes[k]): weight for j, k, weight in pairs}

    @property
    def transition_features_(self) -> dict[tuple[Any, Any], float]:
        """The weight of each `(label, next label)`, where it is not zero."""
        classes, links = self.classes_, self._links
        return {(classes[i], classes[k]): float(links[i, k]) for i, k in np.argwhere(links)}

    def _fitted(self) -> Self:
        check_is_fitted(self, "_links")
        return self

    @functools.cached_property
    def _tagger(self) -> tuple[Vocabulary, Any]:
        shape = len(self._fitted().attributes_), len(self._classes)
        return Vocabulary(tuple(self.attributes_), _SEPARATOR), csr_array(self._weights, shape)

    def __getstate__(self) -> dict[str, Any]:
        return {name: x for name, x in super().__getstate__().items() if name != "_tagger"}

    def _trellis(self, X: Iterable, fixed: Iterable | None) -> tuple[Trellis, np.ndarray]:
        same_rows(indexes(X=X, fixed=fixed))
        attributes, lengths = _read(X, self._tagger[0])
        scores = (attributes.to_csr() @ self._tagger[1]).toarray()
        fixed = None if fixed is None else _flat_labels(fixed, lengths, "fixed")
        mask = read_fixed(fixed, self._classes, len(scores), checksum(None))
        return Trellis.of_scores(scores, self._links, lengths).masked(mask), lengths

    def predict(self, X: Iterable, *, fixed: Iterable | None = None) -> list[list]:
        """The likeliest labels of each sequence. `fixed` is like `y`, with None where free."""
        trellis, lengths = self._trellis(X, fixed)
        return _nested([self._classes[k] for k in trellis.best(1)[0].tolist()], lengths)

    def predict_n_best(
        self, X: Iterable, n: int, *, fixed: Iterable | None = None
    ) -> list[list[tuple[list, float]]]:
        """For each sequence, up to n pairs of labels and their probability, the likeliest first."""
        if not (isinstance(n, int | np.integer) and n >= 1):
            raise ValueError(f"n must be a whole number from 1 up, not {n!r}.")
        trellis, lengths = self._trellis(X, fixed)
        found = trellis.best(int(n))
        logs = trellis.log_probs(found)
        paths = [_nested(path, lengths) for path in found.tolist()]
        return [
            [
                ([self._classes[k] for k in path[i]], float(np.exp(logs[rank, i])))
                for rank, path in enumerate(paths)
                if logs[rank, i] > -np.inf
            ]
            for i in range(len(lengths))
        ]

    def predict_marginals(
        self, X: Iterable, *, fixed: Iterable | None = None
    ) -> list[list[dict[Any, float]]]:
        """For each token of each sequence, the probability of each label."""
        trellis, lengths = self._trellis(X, fixed)
        rows = trellis.marginals().tolist()
        return _nested([dict(zip(self._classes, row, strict=True)) for row in rows], lengths)

    def predict_single(self, xseq: Iterable) -> list:
        """`predict` for one sequence."""
        return self.predict([xseq])[0]

    def predict_marginals_single(self, xseq: Iterable) -> list[dict[Any, float]]:
        """`predict_marginals` for one sequence."""
        return self.predict_marginals([xseq])[0]

    def score(self, X: Iterable, y: Iterable, *, sample_weight: Any = None) -> float:
        """The share of the tokens that `predict` labels rightly."""
        same_rows(indexes(X=X, y=y, sample_weight=sample_weight))
        trellis, lengths = self._trellis(X, None)
        labels, classes = _encoded(_flat_labels(y, lengths, "y"), lengths)
        refuse_incomparable(classes, self._classes, ("y", "the fitted labels"))
        same = np.array([[a == b for b in self._classes] for a in classes])
        if sample_weight is not None:
            sample_weight = sample_weights(sample_weight, len(lengths)).repeat(lengths)
        return float(np.average(same[labels, trellis.best(1)[0]], weights=sample_weight))


def _sequences(data: Iterable, name: str, of: str) -> list[Sequence]:
    found = list(data)
    for i, sequence in enumerate(found):
        if isinstance(sequence, Mapping | str | bytes) or not isinstance(sequence, Iterable):
            raise ValueError(
                f"{name}[{i}] is a {type(sequence).__name__}, but must be a sequence: a list of "
                f"{of}. Put a lone sequence in a list."
            )
    return [x if isinstance(x, list) else list(x) for x in found]


def _place(token: int, lengths: np.ndarray) -> str:
    i = int(np.searchsorted(lengths.cumsum(), token, "right"))
    return f"[{i}][{token - lengths[:i].sum()}]"


def _read(X: Iterable, known: Vocabulary | str) -> tuple[Attributes, np.ndarray]:
    sequences = _sequences(X, "X", "tokens")
    lengths = np.array(list(map(len, sequences)), int)
    try:
        return read_dicts(itertools.chain.from_iterable(sequences), known), lengths
    except BadRow as error:
        raise ValueError(f"X{_place(error.row, lengths)} {error.fault}") from None


def _flat_labels(data: Iterable, lengths: np.ndarray, name: str) -> np.ndarray:
    sequences = _sequences(data, name, "labels")
    if len(sequences) != len(lengths):
        raise ValueError(f"X has {len(lengths)} sequences, but {name} has {len(sequences)}.")
    for i, (labels, length) in enumerate(zip(sequences, lengths, strict=True)):
        if len(labels) != length:
            raise ValueError(
                f"Sequence {i} has {length} tokens in X, but {len(labels)} labels in {name}."
            )
    return np.fromiter(itertools.chain.from_iterable(sequences), object)


def _encoded(labels: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, Sequence]:
    if not len(labels):
        raise ValueError("X has no tokens: every sequence is empty, or there are none.")
    with reworded(r"^y\[(\d+)\]", lambda match: f"y{_place(int(match[1]), lengths)}"):
        codes, classes = encode_in_order(labels, "y")
    return codes, keys(classes)


class _Ragged(list):
    """A list that NumPy takes as one object for each sequence, as `cross_val_predict` needs."""

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.fromiter(self, object, len(self))


def _nested(flat: list, lengths: np.ndarray) -> list[list]:
    ends = itertools.pairwise([0, *lengths.cumsum().tolist()])
    return _Ragged(flat[start:end] for start, end in ends)


def _distinct_columns(matrix: Any) -> tuple[Any, np.ndarray, np.ndarray]:
    """The distinct columns, how many copies each has, and which one each column is.

    A third of a text's attributes repeat another: those that occur once, at the same token.
    They are found by a random hash of 64 bits, and are not compared again.
    """
    if not matrix.shape[1]:
        matrix = csr_array((matrix.shape[0], 1))
    rng, values = np.random.default_rng(0), np.unique(matrix.data)
    codes = np.searchsorted(values, matrix.data)
    by_row, by_value = (
        rng.integers(2**64, size=n, dtype="u8") for n in (matrix.shape[0], len(values))
    )
    entries = csr_array(((by_value | 1)[codes], matrix.indices, matrix.indptr), matrix.shape)
    _, firsts, merged, copies = np.unique_all(by_row @ entries)
    order = firsts.argsort()
    return matrix[:, firsts[order]], copies[order], order.argsort()[merged]


def _warn_unless_converged(status: Status, steps: int) -> None:
    advice = {
        Status.BOUNDARY: "The labels are separable, so some weights diverge. Use a positive c2.",
        Status.MAX_STEPS: f"The fit stopped short, after {steps} iterations. Raise max_iterations.",
    }
    if status != Status.CONVERGED:
        message = advice.get(status, f"The fit ended as {status.name}. Raise c2, or tol.")
        warnings.warn(message, ConvergenceWarning, stacklevel=3)
