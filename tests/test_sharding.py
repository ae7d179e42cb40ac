"""Sharded input gives the answer of one device, and stays where it is."""

import contextlib
import math
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.sparse
import two_processes
from cases import further
from jax.sharding import AxisType, NamedSharding
from scipy.special import softmax

import jaxent
from jaxent import Status

AUTO, EXPLICIT = AxisType.Auto, AxisType.Explicit


def by_rows(axis_type=AUTO):
    mesh = jax.make_mesh((4,), ("rows",), (axis_type,), devices=jax.devices("cpu"))
    return NamedSharding(mesh, jax.P("rows"))


def run_in_place(function, *arguments, largest):
    """The result, once the program is seen to exchange only sums of at most `largest` numbers."""
    compiled = jax.jit(function).lower(*arguments).compile()
    program = compiled.as_text()
    assert not re.findall("all-gather|all-to-all|collective-permute", program)
    sums = " ".join(re.findall(r"= (.*?) all-reduce(?:-start)?\(", program))
    sizes = [math.prod(map(int, re.findall(r"\d+", s))) for s in re.findall(r"\[.*?\]", sums)]
    assert 0 < max(sizes) <= largest
    return compiled(*arguments)


def assert_same(sharded, single):
    np.testing.assert_array_equal(sharded.status, single.status)
    np.testing.assert_allclose(sharded.probs, single.probs, rtol=1e-6, atol=1e-12)
    assert len(sharded.probs.addressable_shards[0].data) == len(single.probs) // 4


def outcomes(rng):
    features = rng.lognormal(size=(140_004, 8)) + 1e3
    targets = softmax(-features[:, 0]) @ features
    return (features, rng.random(len(features))), lambda features, prior: jaxent.moment_problem(
        features, targets, prior=prior
    )


def candidates(rng):
    mask = np.c_[np.ones((52_004, 2), bool), rng.random(52_004) < 0.7]
    features = rng.normal(size=(52_004, 3, 7)) + rng.normal(0, 99, (52_004, 1, 7))
    data = features, features[:, :2, 0].argmax(1), mask
    return data, lambda features, y, mask: jaxent.conditional_problem(features, y, mask=mask)


def classes(rng, count=3, **options):
    data = rng.normal(size=(12_004, 8)), rng.integers(count, size=12_004)
    return data, lambda X, y: jaxent.classification_problem(X, y, n_classes=count, **options)


def two_classes(rng):
    return classes(rng, 2, reference_class=0, l1=1e-3)


@pytest.mark.parametrize(
    ("case", "axis_type"),
    [
        (outcomes, AUTO),
        (classes, AUTO),
        further(candidates, EXPLICIT),
        further(two_classes, EXPLICIT),
    ],
)
def test_dense_rows_stay_on_their_devices(case, axis_type):
    data, build = case(np.random.default_rng(0))
    single = jaxent.solve(build(*data))
    sharded = run_in_place(
        lambda *data: jaxent.solve(build(*data)),
        *jax.device_put(data, by_rows(axis_type)),
        largest=single.weights.size**2,
    )
    assert single.status == Status.CONVERGED
    assert_same(sharded, single)


@pytest.mark.slow
def test_sparse_rows_stay_on_their_devices():
    rng = np.random.default_rng(0)
    X = scipy.sparse.random_array((4000, 300), density=0.02, rng=rng).tolil()
    X[0], X[:, 0] = 1, 1e6 + rng.random((4000, 1))  # a long row, and a column far from zero
    y, sharding = rng.integers(3, size=4000), by_rows(EXPLICIT)
    inputs = jaxent.features.sparse(X, sharding=sharding)
    problem = jaxent.classification_problem(inputs, jax.device_put(y, sharding), l2=1e-3)
    single = jaxent.solve(jaxent.classification_problem(X, y, l2=1e-3))
    assert_same(run_in_place(jaxent.solve, problem, largest=single.weights.size), single)


def test_sparse_rows_that_do_not_divide_are_refused():
    with pytest.raises(ValueError, match="equally many rows on each of 4 devices.*Pad"):
        jaxent.features.sparse(scipy.sparse.eye_array(6), sharding=by_rows())


@pytest.mark.parametrize(("size", "axis_type"), [(3, EXPLICIT), further(40, AUTO)])
def test_members_of_a_sweep_of_many_chunks_stay_on_their_devices(size, axis_type):
    rng = np.random.default_rng(0)
    features = rng.normal(size=(4000, size))
    targets = softmax(rng.normal(0, 1 / size, (1204, size)) @ features.T, axis=1) @ features
    targets[:300:7] = 9  # only the first device has members that need the safeguards
    sweep = jax.vmap(lambda b: jaxent.solve(jaxent.moment_problem(features, b)))
    solutions = run_in_place(sweep, jax.device_put(targets, by_rows(axis_type)), largest=1)
    feasible = targets[:, 0] != 9
    np.testing.assert_array_equal(
        solutions.status, np.where(feasible, Status.CONVERGED, Status.INFEASIBLE)
    )
    moments = np.asarray(solutions.probs) @ features
    np.testing.assert_allclose(moments[feasible], targets[feasible], atol=1e-9)


@pytest.mark.slow
def test_a_sweep_over_penalties_leaves_sharded_rows_in_place():
    """Its Hessians are large enough that factoring them as a batch would deadlock jaxlib 0.10."""
    rng = np.random.default_rng(0)
    data, penalties = (
        (rng.normal(size=(400, 2, 130)), rng.integers(2, size=400)),
        0.5 ** np.arange(6),
    )

    def sweep(*data):
        return jax.vmap(lambda l2: jaxent.solve(jaxent.conditional_problem(*data, l2=l2)))(
            penalties
        )

    solutions = run_in_place(sweep, *jax.device_put(data, by_rows()), largest=6 * 130**2)
    single = jaxent.solve(jaxent.conditional_problem(*data, l2=penalties[-1]))
    np.testing.assert_allclose(solutions.weights[-1], single.weights, atol=1e-8)


@pytest.mark.parametrize("in_context", [further(False), True])
def test_eager_calls_on_explicit_axes_give_arrays_that_mix_with_the_input(in_context):
    rng, sharding = np.random.default_rng(0), by_rows(EXPLICIT)
    data = rng.normal(size=(40, 3, 2)), rng.integers(3, size=40)
    single = jaxent.conditional_problem(*data)
    expected = jaxent.solve(single)
    with jax.set_mesh(sharding.mesh) if in_context else contextlib.nullcontext():
        features, labels = jax.device_put(data, sharding)
        problem = jaxent.conditional_problem(features, labels)
        solution = jaxent.solve(problem)
        probs = jax.nn.softmax(features @ solution.weights)
        assert jnp.abs(probs - jaxent.probs(solution.weights, problem)).max() < 1e-12
        errors = jaxent.standard_errors(solution.weights, problem)
        assert jaxent.fit_statistics(solution.weights, problem).n_parameters == 2
        np.testing.assert_allclose(jaxent.context_shares(problem), 1 / 40)
        assert in_context or jaxent.verify(problem).ok
    assert_same(solution, expected)
    np.testing.assert_allclose(errors, jaxent.standard_errors(expected.weights, single), rtol=1e-8)


@pytest.mark.slow
def test_standard_errors_of_a_sweep_on_sharded_rows_do_not_deadlock():
    rng = np.random.default_rng(0)
    data, weights = (
        (rng.normal(size=(400, 2, 130)), np.arange(400) % 2),
        rng.normal(0, 0.01, (4, 130)),
    )

    def errors(weights, *data):
        return jaxent.standard_errors(weights, jaxent.conditional_problem(*data))

    sweep = jax.jit(jax.vmap(errors, (0, None, None)))(weights, *jax.device_put(data, by_rows()))
    np.testing.assert_allclose(sweep[-1], errors(weights[-1], *data), rtol=1e-8)


def test_padded_probs_return_to_the_data_s_device():
    device = jax.devices("cpu")[2]
    problem = jaxent.moment_problem(np.arange(11.0), 4.5)
    assert jaxent.solve(jax.device_put(problem, device)).probs.devices() == {device}


@pytest.mark.slow
def test_the_gradient_of_a_solve_stays_sharded():
    rng = np.random.default_rng(0)
    features, prior = rng.normal(size=(400, 3)), rng.random(400)

    @jax.grad
    def gradient(prior, features):
        return jaxent.solve(jaxent.moment_problem(features, np.zeros(3), prior=prior)).weights[0]

    placed = jax.device_put((prior, features), by_rows(EXPLICIT))
    np.testing.assert_allclose(
        run_in_place(gradient, *placed, largest=9), gradient(prior, features), atol=1e-10
    )


@pytest.mark.slow
def test_two_processes_with_their_own_rows_reach_the_answer_of_one(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    script = Path(two_processes.__file__)
    processes = [
        subprocess.Popen([sys.executable, script, str(rank), str(port), tmp_path / f"{rank}.npy"])
        for rank in (0, 1)
    ]
    try:
        assert [process.wait(timeout=300) for process in processes] == [0, 0]
    finally:
        for process in processes:
            process.kill()
    X, y = map(np.concatenate, zip(*map(two_processes.own_rows, (0, 1)), strict=True))
    expected = jaxent.solve(jaxent.classification_problem(X, y, l2=1e-2)).weights
    for rank in (0, 1):
        for weights in np.load(tmp_path / f"{rank}.npy"):
            np.testing.assert_allclose(weights, expected, rtol=1e-7, atol=1e-8)
