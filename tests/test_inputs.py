"""Data as users hold it, bad data, and problems and solutions as JAX values."""

import pickle
import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from scipy.special import softmax

import jaxent
from jaxent import Status
from jaxent import classification_problem as classification
from jaxent import conditional_problem as conditional
from jaxent import moment_problem as moment

F = np.array([[1.0, 0], [2, 1], [3, 0], [4, 1], [5, 1], [100, 0]])
B = np.array([6.0, 0.625])
COUNTS = np.array([3.0, 1, 4, 1, 5, 9])
FRAME = pd.DataFrame(F, columns=["age", "smoker"])
CHOICES = np.random.default_rng(0).normal(size=(6, 3, 2))
CHOSEN = np.array([0, 1, 2, 0, 1, 2])
MASK = np.arange(18).reshape(6, 3) % 5 != 1


def with_entry(array, index, value):
    array = np.array(array, type(value) if np.asarray(array).dtype.kind == "i" else None)
    array[index] = value
    return array


def assert_is_the_answer(solution, features=F, targets=B, tolerance=1e-9):
    """Only one distribution is both exponential in the features and on target."""
    probs = np.asarray(solution.probs, float)
    assert solution.status == Status.CONVERGED
    np.testing.assert_allclose(probs @ features, targets, rtol=tolerance)
    np.testing.assert_allclose(probs, softmax(features @ solution.weights), rtol=tolerance)


@pytest.mark.parametrize(
    "convert",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        jnp.asarray,
        lambda array: array.astype(np.int8),
        lambda array: array.astype(np.uint64),
        lambda array: array.astype(">f8"),
        lambda array: array.astype(object),
        lambda array: np.repeat(array, 2, axis=1)[:, ::2],
        lambda _: FRAME,
        lambda _: FRAME.astype({"age": "Int64", "smoker": bool}),
        scipy.sparse.csr_matrix,
        lambda array: scipy.sparse.lil_array(array.astype(int)),
    ],
    ids=[
        "list",
        "fortran",
        "jax",
        "int8",
        "uint64",
        "big_endian",
        "object",
        "strided",
        "frame",
        "nullable",
        "csr",
        "lil",
    ],
)
def test_features_in_any_form(convert):
    solution = jaxent.solve(moment(convert(F), B))
    assert solution.probs.dtype == np.float64
    assert_is_the_answer(solution)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
def test_narrow_floats_compute_in_float32(dtype):
    solution = jaxent.solve(moment(F.astype(dtype), B))
    assert solution.probs.dtype == solution.weights.dtype == solution.dual.dtype == np.float32
    assert_is_the_answer(solution, tolerance=1e-4)


@pytest.mark.parametrize("convert", [dict, pd.Series])
def test_named_targets_are_matched_by_name(convert):
    assert_is_the_answer(jaxent.solve(moment(FRAME, convert({"smoker": 0.625, "age": 6}))))


def test_answers_depend_on_no_unit_or_offset():
    scale, offset = np.array([2.0**-40, 2.0**60]), np.array([1.0, -(2.0**90)])
    moved, plain = jaxent.solve(moment(F * scale + offset, B * scale + offset)), moment(F, B)
    np.testing.assert_allclose(moved.probs, jaxent.solve(plain).probs, rtol=1e-9)
    np.testing.assert_allclose(moved.weights * scale, jaxent.solve(plain).weights, rtol=1e-9)


def test_a_prior_s_scale_and_form_change_no_probability():
    prior = with_entry(COUNTS, 2, 0.0)
    with np.errstate(divide="ignore"):
        logits = jaxent.Logits(np.log(prior) - 5000)
    expected = jaxent.solve(moment(F, B, prior=prior))
    assert expected.probs[2] == 0
    for same, log_scale in [(prior * 1e200, np.log(1e200)), (logits, -5000)]:
        solution = jaxent.solve(moment(F, B, prior=same))
        np.testing.assert_allclose(solution.probs, expected.probs, rtol=1e-9)
        assert abs(solution.divergence + log_scale - expected.divergence) < 1e-9


def test_sample_weights_are_repeats_whatever_their_total():
    repeats = np.array([2, 0, 1, 3, 1, 1])
    expected = jaxent.solve(conditional(CHOICES, np.eye(3)[CHOSEN] * repeats[:, None])).probs
    for scale in (1, 1e-200, 1e200):
        solution = jaxent.solve(conditional(CHOICES, CHOSEN, sample_weight=scale * repeats))
        np.testing.assert_allclose(solution.probs, expected, rtol=1e-9)
    np.testing.assert_allclose(expected[1], softmax(CHOICES[1] @ solution.weights), rtol=1e-9)


@pytest.mark.parametrize(
    "labels",
    [
        list("cabbac"),
        pd.Series(list("cabbac")),
        pd.Categorical(list("cabbac")),
        [70, -1, 5, 5, -1, 70],
        np.array([[2.0], [0], [1], [1], [0], [2]]),
        np.eye(3, dtype=bool)[[2, 0, 1, 1, 0, 2]],
    ],
    ids=["strings", "series", "categorical", "integers", "column", "one_hot"],
)
def test_labels_in_any_form_give_sorted_classes(labels):
    found = jaxent.empirical_distribution(classification(F, labels))
    np.testing.assert_allclose(found, np.eye(3)[[2, 0, 1, 1, 0, 2]] / 6)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_timestamps_are_right_with_x64_off(dtype):
    offset, expected = np.array([1_700_000_000, 0]), jaxent.solve(moment(F, B)).probs
    with jax.enable_x64(False):
        solution = jaxent.solve(moment((F + offset).astype(dtype), B + offset))
    assert solution.probs.dtype == np.float32
    np.testing.assert_allclose(solution.probs, expected, rtol=1e-4)


def test_a_classifier_refuses_timestamps_with_x64_off():
    stamped = FRAME.assign(age=FRAME["age"] + 1_700_000_000)
    with jax.enable_x64(False), pytest.raises(ValueError, match="'age'.*jax_enable_x64"):
        classification(stamped, CHOSEN)


BAD_INPUT = {
    r"features\[3, 1\].*finite": lambda: moment(with_entry(F, (3, 1), np.nan), B),
    r"features\[2, 0\].*finite": lambda: moment(
        scipy.sparse.csr_array(with_entry(F, (2, 0), np.inf)), B
    ),
    r"'smoker'.*finite": lambda: moment(FRAME.assign(smoker=[0, 1, None, 1, 1, 0]), B),
    r"features.*rectangular": lambda: moment([[1, 2], [3]], B),
    r"features.*real": lambda: moment(F + 1j, B),
    r"features.*numbers": lambda: moment(FRAME.assign(smoker=list("nynyyn")), B),
    r"features.*empty": lambda: moment(np.zeros((0, 2)), B),
    r"empty.*\(0, 3, 2\)": lambda: conditional(np.zeros((0, 3, 2)), []),
    r"conditional_problem": lambda: moment(CHOICES, B),
    r"\[N, Y, k\]": lambda: conditional(F, CHOSEN),
    r"targets\[1\].*finite": lambda: moment(F, [6, np.nan]),
    r"targets.*\(3,\).*\(2,\)": lambda: moment(F, [1, 2, 3]),
    r"targets.*\(\).*\(2,\)": lambda: moment(F, 0.5),
    r"names.*smokes": lambda: moment(FRAME, {"age": 6, "smokes": 0.5}),
    r"lower bound\[1\].*above": lambda: moment(F, jaxent.between([0, 1], [9, 0])),
    r"variance\[0\].*negative": lambda: moment(F, jaxent.equal(B, -1)),
    r"l2\[1\].*negative": lambda: moment(F, B, l2=[0, -1]),
    r"l1.*\(3,\)": lambda: moment(F, B, l1=[1, 1, 1]),
    r"counts\[4\].*negative": lambda: moment(F, counts=with_entry(COUNTS, 4, -1)),
    r"counts.*\(5,\).*\(6,\)": lambda: moment(F, counts=COUNTS[:5]),
    r"counts.*all zero": lambda: moment(F, counts=0 * COUNTS),
    r"prior.*negative": lambda: moment(F, B, prior=-COUNTS),
    r"prior is all zero": lambda: moment(F, B, prior=0 * COUNTS),
    r"observed.*prior rules it out": lambda: moment(F, counts=COUNTS, prior=F[:, 1]),
    r"observed\[2\] = 3.*0 to 2": lambda: conditional(CHOICES, with_entry(CHOSEN, 2, 3)),
    r"observed\[2\] = -1.*0 to 2": lambda: conditional(CHOICES, with_entry(CHOSEN, 2, -1)),
    r"observed\[2\] = 0.5": lambda: conditional(CHOICES, with_entry(CHOSEN, 2, 0.5)),
    r"\[0\] = 1.*mask": lambda: conditional(CHOICES, with_entry(CHOSEN, 0, 1), mask=MASK),
    r"context\[4\].*no available": lambda: conditional(CHOICES, mask=with_entry(MASK, 4, False)),
    r"mask.*\(3, 6\)": lambda: conditional(CHOICES, CHOSEN, mask=MASK.T),
    r"sample_weight\[0\].*negative": lambda: conditional(CHOICES, CHOSEN, sample_weight=-COUNTS),
    r"y\[1\].*missing": lambda: classification(F, ["a", None, "b", "a", "b", "a"]),
    r"y\[0\].*fractional": lambda: classification(F, COUNTS / 2),
    r"^y .*\(5,\).*\(6,\)": lambda: classification(F, CHOSEN[:5]),
    r"^X\[3, 1\].*finite": lambda: classification(with_entry(F, (3, 1), np.nan), CHOSEN),
    r"two classes": lambda: classification(F, ["a"] * 6),
    r"n_classes": lambda: classification(F),
    r"reference_class 'z'": lambda: classification(F, list("abcabc"), reference_class="z"),
    r"neither targets nor observed": lambda: jaxent.solve(moment(F)),
    r"init\[0\].*finite": lambda: jaxent.solve(moment(F, B), init=[np.nan, 0]),
    r"tol.*zero": lambda: jaxent.solve(moment(F, B), tol=-1),
    r"weights.*\(3,\).*\(2,\)": lambda: jaxent.dual(np.zeros(3), moment(F, B)),
}


@pytest.mark.parametrize("message", BAD_INPUT)
def test_bad_input_is_named(message):
    with pytest.raises(ValueError, match=message):
        BAD_INPUT[message]()


def test_a_bad_shape_raises_under_jit_too():
    with pytest.raises(ValueError, match="targets has shape"):
        jax.jit(lambda b: moment(F, b))(np.zeros(3))


def test_running_out_of_steps_raises_with_advice_or_returns_the_last_iterate():
    with pytest.raises(jaxent.SolveError, match="MAX_STEPS.*raise max_steps"):
        jaxent.solve(moment(F, B), max_steps=1)
    last = jaxent.solve(moment(F, B), max_steps=1, throw=False)
    assert (last.status, last.steps) == (Status.MAX_STEPS, 1)
    np.testing.assert_allclose(last.probs, softmax(F @ last.weights), rtol=1e-12)


def stack(members):
    return jax.tree.map(lambda *leaves: np.stack(leaves), *members)


def choice_model(inputs):
    return jaxent.solve(conditional(**inputs))


def test_a_bad_member_of_a_sweep_is_invalid_and_spoils_no_other():
    good = {
        "features": CHOICES,
        "observed": CHOSEN,
        "mask": MASK,
        "sample_weight": COUNTS,
        "prior": np.ones(3),
        "l2": np.full(2, 0.1),
    }
    faults = [
        ("features", (2, 1, 0), np.nan),
        ("features", (2, 1, 0), np.inf),
        ("observed", 3, 3),
        ("observed", 3, -1),
        ("observed", 0, 1),
        ("mask", 4, False),
        ("sample_weight", 1, -1),
        ("sample_weight", slice(None), 0),
        ("prior", 0, -1),
        ("prior", 0, np.nan),
        ("l2", 1, -0.1),
    ]
    bad = [good | {name: with_entry(good[name], *change)} for name, *change in faults]
    sweep = jax.device_get(jax.jit(jax.vmap(choice_model))(stack([good, *bad])))
    assert sweep.status.tolist() == [Status.CONVERGED] + [Status.INVALID] * len(bad)
    np.testing.assert_allclose(sweep.probs[0], choice_model(good).probs, rtol=1e-9)
    for name in ("weights", "probs", "moments", "dual", "divergence"):
        assert np.isnan(getattr(sweep, name)[1:]).all()
    assert sweep.steps[1:].max() <= 1


SWEEPS = {
    "targets": (lambda t: moment(F, B * (1 + t / 4))),
    "priors": (lambda t: moment(F, B, prior=COUNTS**t)),
    "penalties": (lambda t: moment(F, B, l2=t)),
    "counts": (lambda t: moment(F, counts=COUNTS**t)),
    "features": (lambda t: moment(F + t * F[::-1] / 8, B)),
}


@pytest.mark.parametrize("build", SWEEPS.values(), ids=SWEEPS)
@pytest.mark.slow
def test_a_sweep_is_a_loop(build):
    values = np.linspace(0, 0.25, 7)
    sweep = jax.jit(jax.vmap(lambda t: jaxent.solve(build(t))))(values)
    loop = stack([jaxent.solve(build(t)) for t in values])
    assert np.ptp(loop.dual) > 1e-4
    for name in ("status", "weights", "probs", "moments", "dual", "divergence"):
        np.testing.assert_allclose(getattr(sweep, name), getattr(loop, name), rtol=1e-8)


def test_nested_sweeps_over_targets_and_priors():
    def member(scale, power):
        return jaxent.solve(moment(F, B * scale, prior=COUNTS**power), throw=False)

    scales, powers = np.array([0.8, 1.0, 2.0]), np.array([-1.0, 0.5])
    grid = jax.vmap(jax.vmap(member, (None, 0)), (0, None))(scales, powers)
    loop = stack([stack([member(scale, power) for power in powers]) for scale in scales])
    np.testing.assert_array_equal(grid.status, loop.status)
    np.testing.assert_allclose(grid.probs[:2], loop.probs[:2], rtol=1e-8)
    assert "[3, 2]: 4 CONVERGED, 2 INFEASIBLE" in repr(grid)


def test_stacked_problems_can_be_swept():
    targets = B * np.linspace(0.9, 1.1, 3)[:, None]
    sweep = jax.vmap(jaxent.solve)(stack([moment(FRAME, b) for b in targets]))
    for i, b in enumerate(targets):
        assert_is_the_answer(jax.tree.map(lambda leaf, i=i: leaf[i], sweep), targets=b)


PROBLEMS = {
    "named": lambda: moment(FRAME, jaxent.at_least(B), prior=COUNTS),
    "masked": lambda: conditional(CHOICES, CHOSEN, mask=MASK),
    "sparse": lambda: classification(scipy.sparse.csr_array(F), list("abcabc"), l2=0.1),
    "joined": lambda: moment(
        jaxent.features.concatenate(
            [jaxent.features.categorical(CHOSEN), jaxent.features.margins((2, 3), [0])]
        ),
        counts=COUNTS,
    ),
}


@pytest.mark.parametrize("build", PROBLEMS.values(), ids=PROBLEMS)
def test_problems_pickle_and_are_pytrees(build):
    problem = build()
    weights = np.full(problem.weight_shape, 0.01).cumsum().reshape(problem.weight_shape)
    for copy in (pickle.loads(pickle.dumps(problem)), jax.tree.map(jnp.asarray, problem)):
        assert jax.tree.structure(copy) == jax.tree.structure(problem)
        assert jaxent.dual(weights, copy) == jaxent.dual(weights, problem)
    assert "Problem" in repr(jax.tree.map(np.shape, problem))


def test_solutions_and_their_errors_pickle():
    solution = jaxent.solve(moment(F, B))
    jax.tree.map(np.testing.assert_array_equal, pickle.loads(pickle.dumps(solution)), solution)
    with pytest.raises(jaxent.SolveError) as raised:
        jaxent.solve(moment(F, B), max_steps=1)
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (str(copy), copy.solution.status) == (str(raised.value), Status.MAX_STEPS)


def test_a_solution_prints_readably_and_holds_no_features():
    solution = jaxent.solve(moment(F, B))
    assert re.match(rf"Solution: CONVERGED after {solution.steps} steps", repr(solution))
    assert "Array(" not in repr(solution)
    assert "weights=(2,)" in repr(jax.tree.map(np.shape, solution))
    assert max(leaf.size for leaf in jax.tree.leaves(solution)) < F.size


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_a_progress_bar_counts_the_steps(transform, capsys):
    solution = transform(lambda b: jaxent.solve(moment(F, b), progress=True))(B)
    jax.effects_barrier()
    assert_is_the_answer(solution)
    assert re.findall(r"(\d+) steps \[", capsys.readouterr().err)[-1] == str(solution.steps)


def test_no_progress_bar_means_no_callback():
    def program(progress):
        return str(jax.make_jaxpr(lambda b: jaxent.solve(moment(F, b), progress=progress))(B))

    assert "callback" in program(True)
    assert "callback" not in program(False)


def test_a_missing_label_in_a_list_of_strings_is_not_a_class():
    with pytest.raises(ValueError, match=r"y\[1\].*missing"):
        jaxent.classification_problem(np.eye(4), ["a", np.nan, "b", "a"])


def test_a_classifier_matches_penalties_to_columns_by_name():
    frame = pd.DataFrame({"u": [0.0, 1, 2], "v": [1.0, 0, 1]})
    problem = jaxent.classification_problem(frame, [0, 1, 0], l2=pd.Series({"v": 2.0, "u": 0.0}))
    np.testing.assert_array_equal(problem.targets.variance[:, 0], [0, 2, 0])


def test_a_column_of_strings_is_named():
    with pytest.raises(ValueError, match="X column 'city'"):
        jaxent.classification_problem(pd.DataFrame({"age": [1, 2], "city": ["a", "b"]}), [0, 1])


def test_traced_category_codes_compute_in_the_default_float():
    def fit(codes):
        features = jaxent.features.categorical(codes, levels=[2])
        return jaxent.solve(jaxent.moment_problem(features, [0.3, 0.7])).probs

    np.testing.assert_allclose(jax.jit(fit)(np.array([0, 1, 1])), [0.3, 0.35, 0.35], rtol=1e-10)
