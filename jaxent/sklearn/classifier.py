"""The maximum-entropy classifier."""

import warnings
from numbers import Real
from typing import Any, Self

import jax
import numpy as np
from scipy.special import log_softmax, softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxent.constructors import classification_problem
from jaxent.fitting.solution import Solution
from jaxent.fitting.solve import solve
from jaxent.inputs.arrays import is_sparse
from jaxent.inputs.checks import sample_weights
from jaxent.solvers.loop import Status
from jaxent.solvers.newton import Newton


class MaxEntClassifier(ClassifierMixin, BaseEstimator):
    """The maximum-entropy classifier: `LogisticRegression`'s model, solved to convergence.

    Float32 input gives float32 coefficients and any other float64, whatever JAX's x64 setting.
    Separable data with `C=numpy.inf`, or a fit that stops short, gives a `ConvergenceWarning`.

    Args:
        C: The inverse of the penalty on the summed log-likelihood. `numpy.inf` means none.
        l1_ratio: The share of the penalty that is L1, which gives exact zeros; the rest is L2.
        fit_intercept: Whether to fit an unpenalised intercept.
        class_weight: `"balanced"`, or a dict from class to weight.
        solver: As in `solve`. By default `Newton()`.
        tol: As in `solve`.
        max_iter: As `max_steps` in `solve`.

    Attributes:
        classes_: The sorted labels.
        coef_: `[K, d]`, or `[1, d]` for two classes.
        intercept_: `[K]`, or `[1]` for two classes.
        n_iter_: The solver's steps, `[1]`.

    >>> from jaxent.sklearn import MaxEntClassifier
    >>> model = MaxEntClassifier(C=10).fit([[0], [1], [2], [3]], ["no", "no", "yes", "yes"])
    >>> print(model.predict([[0.5], [2.5]]))
    ['no' 'yes']
    """

    classes_: np.ndarray
    coef_: np.ndarray
    intercept_: np.ndarray
    n_iter_: np.ndarray

    def __init__(
        self,
        C: float = 1.0,
        *,
        l1_ratio: float = 0.0,
        fit_intercept: bool = True,
        class_weight: Any = None,
        solver: Any = None,
        tol: float | None = None,
        max_iter: int | None = None,
    ) -> None:
        self.C = C
        self.l1_ratio = l1_ratio
        self.fit_intercept = fit_intercept
        self.class_weight = class_weight
        self.solver = solver
        self.tol = tol
        self.max_iter = max_iter

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Fit to `X` `[N, d]`, dense or sparse, and labels `y`. Sample weights are frequencies."""
        if not (isinstance(self.C, Real) and self.C > 0):
            raise ValueError(f"C must be positive, but is {self.C!r}.")
        if not (isinstance(self.l1_ratio, Real) and 0 <= self.l1_ratio <= 1):
            raise ValueError(f"l1_ratio must lie between 0 and 1, but is {self.l1_ratio!r}.")
        if self.max_iter is not None and not (
            isinstance(self.max_iter, Real) and self.max_iter >= 0
        ):
            raise ValueError(f"max_iter must be None or at least zero, but is {self.max_iter!r}.")
        X, y = validate_data(
            self, X, y, accept_sparse="csr", dtype=[np.float64, np.float32], ensure_all_finite=False
        )
        check_classification_targets(y)
        self.classes_, labels = np.unique(y, return_inverse=True)
        weights = self._weights(y, labels, sample_weight)
        weightless = np.bincount(labels, weights) == 0
        penalty = 1 / (self.C * weights.sum())
        solver = Newton() if self.solver is None else self.solver
        X, labels, weights = _padded(X, labels, weights)
        with jax.enable_x64(X.dtype == np.float64):
            problem = classification_problem(
                X,
                labels,
                n_classes=len(self.classes_),
                sample_weight=weights,
                intercept=self.fit_intercept,
                reference_class=0 if len(self.classes_) == 2 else None,
                l2=penalty * (1 - self.l1_ratio),
                l1=penalty * self.l1_ratio if self.l1_ratio else None,
            )
            solution = solve(problem, solver, tol=self.tol, max_steps=self.max_iter, throw=False)
            if int(solution.status) != Status.CONVERGED:
                warnings.warn(self._advice(solution, weightless), ConvergenceWarning, stacklevel=2)
        fitted = np.array(solution.weights)
        self.coef_ = fitted[: X.shape[1]].T
        self.intercept_ = fitted[-1] if self.fit_intercept else np.zeros_like(fitted[-1])
        self.n_iter_ = np.array([int(solution.steps)])
        return self

    def _weights(self, y: np.ndarray, labels: np.ndarray, sample_weight: Any) -> np.ndarray:
        if sample_weight is None or np.isscalar(sample_weight):
            sample_weight = np.full(len(y), 1.0 if sample_weight is None else sample_weight)
        weights = np.asarray(sample_weights(sample_weight, len(y), np.dtype(float)))
        if self.class_weight is None:
            return weights
        with np.errstate(divide="ignore"):
            by_class = compute_class_weight(
                self.class_weight, classes=self.classes_, y=y, sample_weight=weights
            )
        if self.class_weight == "balanced":  # infinite for a class whose rows all weigh nothing
            return weights * np.nan_to_num(by_class)[labels]
        for label, weight in zip(self.classes_.tolist(), by_class, strict=True):
            if not 0 <= weight < np.inf:
                raise ValueError(
                    f"class_weight[{label!r}] is {weight}, but must be finite and not negative."
                )
        with np.errstate(over="ignore"):
            weights = weights * by_class[labels]
            if not 0 < weights.sum() < np.inf:
                raise ValueError(f"class_weight gives the rows a total weight of {weights.sum()}.")
        return weights

    def _advice(self, solution: Solution, weightless: np.ndarray) -> str:
        """Why the fit did not converge, and which of this estimator's parameters would help."""
        status = Status(int(solution.status))
        narrow = ["pass X as float64"] * (solution.weights.dtype == np.float32)
        lost = self.classes_[weightless & (np.max(np.asarray(solution.probs), 0) < 1e-4)]
        if status == Status.BOUNDARY and len(lost):
            return (
                f"The classes {lost.tolist()} have no weight, so their fitted probability is "
                "zero and some coefficients diverge. Drop their rows, or give them some "
                "sample_weight and class_weight."
            )
        if status == Status.BOUNDARY and np.isfinite(self.C):
            return (
                "Some fitted probabilities are too near zero to pin down the coefficients. You can "
                f"{', '.join([*narrow, 'lower C'])} or even out the weights of the classes."
            )
        if status == Status.BOUNDARY:
            return "The classes are separable, so some coefficients diverge. Use a finite C."
        remedies = ["raise max_iter"] * (status == Status.MAX_STEPS)
        remedies += ["set solver=None"] * (not isinstance(self.solver, Newton | None))
        remedies += narrow
        return (
            f"The fit did not converge: after {solution.steps} iterations the residual is "
            f"{float(solution.residual):.1e}. You can {', '.join([*remedies, 'lower C'])} or "
            "raise tol."
        )

    def decision_function(self, X: Any) -> np.ndarray:
        """The score of each class, `[N, K]`; for two classes the log-odds of the second, `[N]`."""
        check_is_fitted(self)
        X = validate_data(self, X, accept_sparse="csr", reset=False)
        scores = X @ self.coef_.T + self.intercept_
        return scores[:, 0] if len(self.classes_) == 2 else scores

    def _scores(self, X: Any) -> np.ndarray:
        scores = self.decision_function(X)
        return np.column_stack([np.zeros_like(scores), scores]) if scores.ndim == 1 else scores

    def predict(self, X: Any) -> np.ndarray:
        """The likeliest class of each row."""
        best = self._scores(X).argmax(1)
        return self.classes_[best]

    def predict_proba(self, X: Any) -> np.ndarray:
        """P(y|x), `[N, K]`."""
        return softmax(self._scores(X), axis=1)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """log P(y|x), `[N, K]`."""
        return log_softmax(self._scores(X), axis=1)


def _padded(X: Any, labels: np.ndarray, weights: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray]:
    """Repeat a row with weight zero up to a round size, so that folds share a compilation."""
    count = len(labels)
    step = 1 << max((count - 1).bit_length() - (5 if count > 4096 else 0), 6)
    shortest = np.diff(X.indptr).argmin() if is_sparse(X) else 0
    rows = np.r_[:count, np.full(-count % step, shortest)]
    return X[rows], labels[rows], np.pad(weights, (0, -count % step))
