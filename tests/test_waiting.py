"""A solve compiles little, can be stopped, and runs in JAX's strict modes."""

import dataclasses
import signal
import time

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.special import softmax

import jaxent
from jaxent import Status, _compiled
from jaxent.fitting import eager, fit

RNG = np.random.default_rng(0)


@pytest.mark.slow
def test_three_hundred_lengths_share_a_few_programs(compilations):
    features = RNG.normal(size=(30_000, 2))
    for n in np.geomspace(20, 30_000, 300).astype(int) + np.arange(300) % 2:
        solution = jaxent.solve(jaxent.moment_problem(features[:n], features[:n:2].mean(0)))
        assert solution.probs.shape == (len(features[:n]),)
    assert len(compilations) <= 20


@pytest.mark.parametrize("kind", ["counts", "classes", "long", "categorical"])
def test_padding_changes_no_result(kind, either_x64):
    X, y, weight = RNG.normal(size=(21, 2)) + [0, 40], np.arange(21) % 3, RNG.random(21)
    if kind == "counts":
        problem = jaxent.moment_problem(X, counts=y, prior=weight)
    elif kind == "classes":
        problem = jaxent.classification_problem(
            X, y, prior=RNG.random((21, 3)), sample_weight=weight
        )
    elif kind == "long":
        problem = jaxent.conditional_problem(X, np.arange(21) < 10, groups=np.arange(21) % 10)
    else:
        problem = jaxent.moment_problem(jaxent.features.categorical(y), [0.2, 0.3, 0.5])
    padded, unpad = problem.padded()
    assert padded.features.rows[0] in (16, 32)
    weights = RNG.normal(0, 0.1, problem.weight_shape)
    for piece in (jaxent.dual, jaxent.moments):
        np.testing.assert_allclose(piece(weights, padded), piece(weights, problem), 1e-5, 1e-6)
    np.testing.assert_allclose(
        unpad(jaxent.probs(weights, padded)), jaxent.probs(weights, problem), 1e-5
    )


def test_programs_are_dropped_before_they_exhaust_the_memory_mappings(monkeypatch):
    def mappings():
        with open("/proc/self/maps") as lines:
            return sum(1 for _ in lines)

    def use(lengths):
        for n in lengths:
            jaxent.probs([0.1], jaxent.moment_problem(np.arange(float(n))))
        return mappings()

    start = use([200])
    growth = use(range(201, 207)) - start
    monkeypatch.setattr(_compiled, "_MOST_SIZE", 2)
    start = use([207])
    assert use(range(208, 220)) - start < growth * 0.75


def test_new_targets_and_limits_are_traced_once():
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def die(mean, tol):
        return jaxent.solve(jaxent.moment_problem(np.arange(1.0, 7), mean), tol=tol)

    statuses = [int(die(mean, tol).status) for mean, tol in ((4.5, 1e-3), (6.0, 1e-9), (7.0, 1e-9))]
    assert statuses == [Status.CONVERGED, Status.BOUNDARY, Status.INFEASIBLE]


@pytest.fixture(scope="module")
def large():
    """With drafts, rough passes and a reused covariance."""
    features = RNG.normal(size=(80_000, 40))
    return features, softmax(features[:, 0]) @ features


def test_bursts_and_history_do_not_change_the_steps(large, monkeypatch):
    problem = jaxent.moment_problem(*large)
    whole, recorded = jaxent.solve(problem), jaxent.solve(problem, history=True)
    calls = []

    def one_step(*arguments):
        calls.append(None)
        return fit.burst(*arguments[:-1], 1e-9)

    monkeypatch.setattr(eager, "burst", one_step)
    in_steps = jaxent.solve(problem)
    assert len(calls) > whole.steps > 0
    assert recorded.history.dual[-1] == whole.dual and np.diff(recorded.history.dual).min() > -1e-14
    chex.assert_trees_all_equal(whole, in_steps)
    chex.assert_trees_all_close(whole, dataclasses.replace(recorded, history=None), atol=1e-14)


def test_an_interrupt_stops_a_long_solve(large):
    problem, crawl = jaxent.moment_problem(*large), optax.sgd(1e-9)

    def interrupt(*_):
        raise KeyboardInterrupt

    before = signal.signal(signal.SIGALRM, interrupt)
    try:
        signal.setitimer(signal.ITIMER_REAL, 3)
        with pytest.raises(KeyboardInterrupt):
            jaxent.solve(problem, crawl, max_steps=10**9)  # which would take days
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    start = time.monotonic()
    assert jnp.ones(3).sum() == 3
    assert time.monotonic() - start < 60, "the device is still solving"


def test_a_progress_bar_is_one_call_for_any_number_of_members():
    def die(mean):
        return jaxent.solve(jaxent.moment_problem(np.arange(1.0, 7), mean), progress=True).weights

    few, many = (jax.jit(jax.vmap(die)).lower(np.full(n, 4.5)) for n in (5, 500))
    assert 0 < few.as_text().count("callback") == many.as_text().count("callback")
    np.testing.assert_allclose(many.compile()(np.full(500, 4.5)), 0.371049, 1e-5)
    jax.effects_barrier()


@pytest.mark.slow
def test_strict_modes_under_every_transformation(either_x64):
    X, y = RNG.normal(size=(12, 2)), np.arange(12) % 3

    def dual(X, l1):
        problem = jaxent.classification_problem(X, y, l1=l1, l2=0.1, prior=[1, 2, 3])
        return jaxent.solve(problem).dual

    with (
        jax.numpy_rank_promotion("raise"),
        jax.numpy_dtype_promotion("strict"),
        jax.debug_nans(True),
    ):
        eagerly = dual(jnp.asarray(X), 0.01)
        sweep = jax.jit(jax.vmap(jax.value_and_grad(dual), (None, 0)))
        values, slopes = sweep(X, np.array([0.01, 0.02]))
    np.testing.assert_allclose(values[0], eagerly, 1e-6)
    assert np.isfinite(slopes).all()
