"""One contract for every feature map and every solver."""

import dataclasses
import itertools

import jax
import numpy as np
import optax
import pytest
import scipy.sparse
from cases import each
from scipy.optimize import brentq
from scipy.special import softmax

import jaxent
from jaxent import GIS, IIS, Newton, Status, features

N, Y = 12, 3
rng = np.random.default_rng(0)
CANDIDATES = rng.normal(size=(N, Y, 4)) * (rng.random((N, Y, 4)) < 0.6)
INPUTS = rng.normal(size=(N, 2)) * (rng.random((N, 2)) < 0.8)
CODES = rng.integers(0, [2, 3], (N, Y, 2))
MASK = np.arange(N * Y).reshape(N, Y) % 7 != 0
COUNTS = rng.integers(1, 6, (N, Y))
SAMPLE_WEIGHT = np.r_[0, rng.uniform(0.5, 2, N - 1)]
PRIOR = rng.uniform(0.5, 2, (N, Y))
FUNCTIONS = [
    lambda x, y: x[0] > 0 and y == 1,
    lambda x, y: x[1] * y,
    lambda x, y: y == 2,
    lambda x, y: -abs(x[0] - y),
]


def indicators(codes, sizes):
    return np.concatenate([np.eye(n)[codes[..., c]] for c, n in enumerate(sizes)], -1)


def by_class(inputs, classes=(0, 1, 2), intercept=True):
    inputs = np.column_stack([inputs, np.ones(N)]) if intercept else inputs
    return np.einsum("xd,yc->xydc", inputs, np.eye(Y)[:, classes]).reshape(N, Y, -1)


def conditional(feature_map, **kw):
    return jaxent.conditional_problem(
        feature_map, COUNTS * MASK, mask=MASK, sample_weight=SAMPLE_WEIGHT, prior=PRIOR, **kw
    )


def classification(inputs, **kw):
    return jaxent.classification_problem(
        inputs, COUNTS * MASK, sample_weight=SAMPLE_WEIGHT, prior=PRIOR * MASK, **kw
    )


def as_sparse(array):
    return features.sparse(scipy.sparse.coo_array(array.reshape(N * Y, -1)), n_outcomes=Y)


class Case:
    """A problem, and the dense expansion `[N, Y, k]` that it must agree with."""

    def __init__(self, build, expansion, l2=0.0, one_context=False):
        self.build, self.l2 = build, l2
        joint = COUNTS * MASK * SAMPLE_WEIGHT[:, None]
        shape = (1, N * Y) if one_context else (N, Y)
        self.joint, self.prior = (joint / joint.sum()).reshape(shape), (PRIOR * MASK).reshape(shape)
        self.expansion = expansion.reshape(*shape, -1)

    @property
    def problem(self):
        return self.build(l2=self.l2)

    def probs(self, weights):
        mass = self.prior * softmax(self.expansion @ np.ravel(weights), axis=1)
        return mass / mass.sum(1, keepdims=True)

    def moments(self, probs):
        return np.einsum("x,xy,xyk->k", self.joint.sum(1), probs, self.expansion)

    def assert_solved_by(self, solution, atol):
        """The optimality condition, which only one distribution meets."""
        weights = np.ravel(solution.weights)
        probs, targets = self.probs(weights), np.einsum("xy,xyk->k", self.joint, self.expansion)
        assert solution.status == Status.CONVERGED
        np.testing.assert_allclose(np.reshape(solution.probs, probs.shape), probs, atol=1e-12)
        np.testing.assert_allclose(self.moments(probs) + self.l2 * weights, targets, atol=atol)


def table_of_margins(**kw):
    counts = COUNTS * MASK * SAMPLE_WEIGHT[:, None]
    margins = features.margins((4, 3, 3), [(2, 0), 1])
    return jaxent.moment_problem(margins, counts=counts, prior=PRIOR * MASK, **kw)


CELLS = np.array([(4 * c + a, b) for a, b, c in itertools.product(range(4), range(3), range(3))])
CASES = {
    "dense": Case(lambda **kw: conditional(CANDIDATES, **kw), CANDIDATES),
    "functions": Case(
        lambda **kw: conditional(features.from_functions(FUNCTIONS, INPUTS, range(Y)), **kw),
        np.array([[[f(x, y) for f in FUNCTIONS] for y in range(Y)] for x in INPUTS]),
        l2=0.05,
    ),
    "sparse": Case(lambda **kw: conditional(as_sparse(CANDIDATES), **kw), CANDIDATES, l2=0.05),
    "margins": Case(table_of_margins, indicators(CELLS, [12, 3]), one_context=True),
    "dense inputs": Case(lambda **kw: classification(INPUTS, **kw), by_class(INPUTS)),
    "sparse inputs": Case(
        lambda **kw: classification(
            scipy.sparse.csr_array(INPUTS), intercept=False, reference_class=1, **kw
        ),
        by_class(INPUTS, (0, 2), intercept=False),
        l2=0.05,
    ),
    "categorical": Case(
        lambda **kw: conditional(features.categorical(CODES), **kw), indicators(CODES, [2, 3])
    ),
    "concatenated": Case(
        lambda **kw: conditional(
            features.concatenate(
                [
                    CANDIDATES[..., :2],
                    as_sparse(CANDIDATES[..., 2:]),
                    features.crossed(features.categorical(CODES[:, 0, 0]), Y, reference=0),
                ]
            ),
            **kw,
        ),
        np.concatenate([CANDIDATES, by_class(np.eye(2)[CODES[:, 0, 0]], (1, 2))], -1),
        l2=0.05,
    ),
}
every_map = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
LBFGS = optax.lbfgs()
TOL, STEPS = 1e-8, 5000


def recorded(problem, solver, **options):
    return jaxent.solve(problem, solver, tol=TOL, max_steps=STEPS, history=True, **options)


@every_map
def test_a_map_agrees_with_its_dense_expansion(case):
    problem = case.problem
    weights = np.random.default_rng(1).normal(size=problem.weight_shape)
    probs = case.probs(weights)
    np.testing.assert_allclose(np.ravel(jaxent.probs(weights, problem)), probs.ravel(), rtol=1e-12)
    np.testing.assert_allclose(
        np.ravel(jaxent.moments(weights, problem)), case.moments(probs), atol=1e-13
    )


@every_map
@pytest.mark.slow
def test_traced_inference_with_x64_off_is_the_eager_one(case):
    def infer(weights, problem):
        errors = jaxent.standard_errors(weights, problem, kind="sandwich")
        return errors, jaxent.fit_statistics(weights, problem).aic

    with jax.enable_x64(False):
        problem = case.build(l2=0.05)
        weights = np.full(problem.weight_shape, 0.1, np.float32)
        found, expected = jax.jit(infer)(weights, problem), infer(weights, problem)
    jax.tree.map(lambda x, y: np.testing.assert_allclose(x, y, rtol=1e-6), found, expected)


@every_map
def test_the_default_solve_with_x64_off_is_the_float64_one(case):
    best = jaxent.solve(case.problem)
    with jax.enable_x64(False):
        solution = jaxent.solve(case.problem)
    assert solution.status == Status.CONVERGED and solution.probs.dtype == np.float32
    np.testing.assert_allclose(solution.probs, best.probs, atol=1e-6)


@each("case", CASES, ["concatenated"])
def test_verify_passes(case):
    report = jaxent.verify(case.problem)
    assert report.ok, report


SOLVERS = {"cg": Newton("cg"), "gis": GIS(), "iis": IIS(), "lbfgs": LBFGS}
PAIRS = {f"{a}-{b}": (CASES[a], SOLVERS[b]) for a in CASES for b in SOLVERS}
QUICK = ["dense-cg", "dense-gis", "dense-iis", "dense-lbfgs", "margins-iis", "sparse inputs-gis"]


@each("pair", PAIRS, [*QUICK, "dense inputs-cg", "concatenated-cg"])
def test_every_solver_reaches_newton_s_probabilities(pair):
    case, solver = pair
    problem = case.problem
    best, solution = jaxent.solve(problem, throw=False), recorded(problem, solver)
    case.assert_solved_by(best, atol=1e-9)
    case.assert_solved_by(solution, atol=10 * TOL)
    np.testing.assert_allclose(solution.probs, best.probs, atol=100 * TOL)
    dual, residual = solution.history.dual, solution.history.residual
    assert len(dual) == len(residual) == solution.steps + 1
    assert dual[-1] == pytest.approx(float(best.dual), abs=1e-13)
    assert residual[-1] == solution.residual <= TOL < residual[0]
    assert np.diff(dual).min() > -1e-14, "Ψ fell"


@pytest.mark.parametrize(
    "solver",
    [
        Newton("autodiff"),
        optax.adam(0.02),
        optax.sgd(0.5, momentum=0.5),
        optax.chain(optax.clip_by_global_norm(0.1), optax.scale(-0.5)),
    ],
    ids=["autodiff", "adam", "sgd", "chain"],
)
def test_other_solvers_with_their_default_limits(solver):
    case = CASES["dense"]
    case.assert_solved_by(jaxent.solve(case.problem, solver), atol=1e-9)


@pytest.mark.parametrize("solver", [Newton("cg"), GIS(), IIS(), LBFGS])
def test_a_warm_start_begins_where_it_is_told(solver):
    problem = CASES["dense"].problem
    start = np.array([1.0, -2.0, 0.5, 3.0])
    solution = recorded(problem, solver, init=start)
    np.testing.assert_allclose(solution.history.dual[0], jaxent.dual(start, problem), rtol=1e-13)
    CASES["dense"].assert_solved_by(solution, atol=10 * TOL)
    assert recorded(problem, solver, init=solution.weights).steps <= 1


def binary_case():
    """Indicators with unequal sums, as in the papers; each context has a candidate with none."""
    binary = (CANDIDATES > 0) * np.array([0.0, 1.0, 1.0])[:, None]
    case = Case(lambda **kw: conditional(binary, **kw), binary)
    mass = case.joint.sum(1, keepdims=True) * case.probs(np.zeros(4))
    assert len(np.unique(binary.sum(-1)[mass > 0])) > 3
    return case, mass, np.einsum("xy,xyk->k", case.joint, binary)


def first_step(case, solver):
    solution = jaxent.solve(case.problem, solver, max_steps=1, throw=False)
    assert (solution.status, solution.steps) == (Status.MAX_STEPS, 1)
    return solution.weights


def test_a_gis_step_is_darroch_and_ratcliff_s():
    case, mass, targets = binary_case()
    largest_sum = case.expansion.sum(-1)[mass > 0].max()
    expected = np.log(targets / np.einsum("xy,xyk->k", mass, case.expansion)) / largest_sum
    np.testing.assert_allclose(first_step(case, GIS()), expected, rtol=1e-10)


def test_an_iis_step_is_della_pietra_s():
    case, mass, targets = binary_case()
    sums = case.expansion.sum(-1)

    def miss(step, j):
        return np.sum(mass * case.expansion[..., j] * np.exp(step * sums)) - targets[j]

    expected = [brentq(miss, -5, 5, (j,), xtol=1e-14) for j in range(4)]
    np.testing.assert_allclose(first_step(case, IIS()), expected, rtol=1e-8)


@pytest.mark.parametrize("solver", [GIS(), IIS()], ids=["gis", "iis"])
def test_iterative_scaling_has_a_step_limit_that_suits_it(solver):
    correlated = np.abs(CANDIDATES[..., :1]) + 0.3 * np.abs(CANDIDATES)
    case = Case(lambda **kw: conditional(correlated, **kw), correlated)
    solution = jaxent.solve(case.problem, solver)
    case.assert_solved_by(solution, atol=1e-9)
    assert solution.steps > 1000


@pytest.mark.parametrize("solver", [GIS(), IIS(), LBFGS], ids=["gis", "iis", "lbfgs"])
@pytest.mark.parametrize(
    "options",
    [{"targets": jaxent.at_least(4)}, {"targets": jaxent.between(4, 5)}, {"targets": 4, "l1": 0.1}],
    ids=["at_least", "between", "l1"],
)
def test_a_solver_that_cannot_take_bounds_names_one_that_can(solver, options):
    with pytest.raises(ValueError, match="Newton"):
        jaxent.solve(jaxent.moment_problem([1, 2, 3, 4, 5, 6], **options), solver)


@each("case", CASES, ["dense", "margins", "sparse inputs"])
def test_newton_takes_l1_on_every_map(case):
    targets = np.einsum("xy,xyk->k", case.joint, case.expansion)
    width = 0.5 * np.abs(targets - case.moments(case.probs(0 * targets))).max()
    solution = jaxent.solve(case.build(l2=case.l2, l1=np.full(case.problem.weight_shape, width)))
    weights = np.ravel(solution.weights)
    gap = targets - case.moments(case.probs(weights)) - case.l2 * weights
    active = weights != 0
    assert active.any() and not active.all()
    np.testing.assert_allclose(gap[active], width * np.sign(weights[active]), atol=1e-9)
    assert np.abs(gap).max() <= width + 1e-9


def test_a_fit_predicts_new_contexts_and_ignores_unseen_levels():
    seen = np.array([["a", "x"], ["b", "y"], ["c", "x"]])
    levels, weights = features.levels_of(seen), np.arange(12.0).reshape(6, 2) ** 2 / 50
    new = features.categorical([["c", "y"], ["z", "x"]], levels=levels)
    scores = np.array([[0, 0, 1, 0, 1, 1], [0, 0, 0, 1, 0, 1]]) @ weights
    probs = jaxent.probs(weights, jaxent.classification_problem(new, n_classes=2))
    np.testing.assert_allclose(probs, softmax(scores, axis=1), rtol=1e-12)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class OwnMap(features.FeatureMap):
    """All that the manual asks of a user's map."""

    values: np.ndarray
    rows, names, size = (200, 3), None, 3

    def scores(self, weights):
        return self.values @ weights

    def entrywise(self, function):
        return OwnMap(function(self.values))


@each("hessian", {name: name for name in ("auto", "cg", "autodiff")}, ["autodiff"])
def test_a_user_s_map_with_a_trait_of_the_chooser(hessian, either_x64):
    rng = np.random.default_rng(0)
    for _ in range(10):
        table, chosen = rng.normal(size=(200, 3, 3)).astype(np.float32), rng.integers(3, size=200)
        table[..., 2] = rng.normal(size=(200, 1))
        own = OwnMap(jax.numpy.asarray(table.reshape(-1, 3), float))
        solution = jaxent.solve(jaxent.conditional_problem(own, chosen), Newton(hessian))
        assert solution.status == Status.CONVERGED
        expected = jaxent.solve(jaxent.conditional_problem(table, chosen)).probs
        np.testing.assert_allclose(solution.probs, expected, atol=1e-6)
