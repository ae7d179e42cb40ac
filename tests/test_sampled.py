"""Draws from Ising and Potts models, and fits by draws."""

import jax
import numpy as np
import pytest
from networks import CODINGS, correlated_spins, gibbs, indicators, products, recorded, states_of
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax

import jaxent
from jaxent import Status, ising_problem, potts_problem, solve
from jaxent import networks as library


def sampled(spins=None, seed=0, **options):
    return ising_problem(spins, method="sampled", key=jax.random.key(seed), **options)


def assert_drawn_from(features, table, probs):
    mean = probs @ table
    errors = np.sqrt(probs @ (table - mean) ** 2 / len(features))
    assert np.abs((features.mean(0) - mean) / errors).max() < 5


@pytest.fixture(params=["listed", "gibbs"])
def either_sampler(request, monkeypatch):
    if request.param == "gibbs":
        monkeypatch.setattr(library, "_MOST_LISTED", 0)


@pytest.mark.parametrize("coding", CODINGS)
def test_draws_of_spins_follow_the_model(coding, either_sampler, either_x64):
    problem = ising_problem(correlated_spins(0, 9, 6, coding), method="pseudo")
    w, table = np.random.default_rng(0).normal(size=21) / 2, products(states_of(6, coding))
    draws = jaxent.sample(jax.random.key(0), w, problem, 30_000)
    assert_drawn_from(products(np.asarray(draws)), table, softmax(table @ w))
    assert_array_equal(
        jax.jit(lambda w: jaxent.sample(jax.random.key(0), w, problem, 30_000))(w), draws
    )


def test_draws_of_letters_follow_the_model(either_sampler):
    problem = potts_problem(["ABCA", "CCAB"])
    w, table = np.random.default_rng(0).normal(size=66) / 2, indicators(states_of(4, range(3)), 3)
    codes = np.searchsorted(list("ABC"), jaxent.sample(jax.random.key(0), w, problem, 30_000))
    assert_drawn_from(indicators(codes, 3), table, softmax(table @ w))


def test_chains_that_are_stuck_warn_and_still_weigh_their_modes():
    problem, w = ising_problem(correlated_spins(0, 9, 30), method="pseudo"), np.full(465, 0.15)
    w[:30] = 0.02
    with pytest.warns(jaxent.MixingWarning):
        draws = jaxent.sample(jax.random.key(0), w, problem, 2000, sweeps=512)
    assert_allclose((draws.sum(1) > 0).mean(), 1 / (1 + np.exp(-1.2)), atol=0.05)


def assert_within_stated_errors(found, problem, exact):
    details, truth = found.details, solve(exact)
    w = np.asarray(found.weights)
    misses = (jaxent.moments(w, exact) - truth.moments) / details.moment_errors
    assert np.abs(misses).max() < 4 and 0.3 < np.sqrt(np.mean(misses**2)) < 1.2
    log_z = jaxent.log_partition(w, exact)
    assert abs(details.log_partition - log_z) < 4 * details.log_partition_error < 0.1
    assert abs(details.entropy + truth.divergence) < 4 * details.entropy_error < 0.15
    errors = jaxent.standard_errors(w, problem, n_observations=details.effective_draws)
    assert np.abs((w - truth.weights) / errors).max() < 5


def test_a_sampled_fit_is_the_exact_one_within_its_errors(either_x64):
    spins = correlated_spins(0, 2000, 8, (0, 1))
    found = solve(problem := sampled(spins))
    assert_within_stated_errors(found, problem, ising_problem(spins))
    errors = (jaxent.standard_errors(found.weights, x) for x in (problem, ising_problem(spins)))
    assert_allclose(*errors, rtol=0.03)
    assert_array_equal(solve(sampled(spins)).weights, found.weights)
    assert not np.array_equal(solve(sampled(spins, 1)).weights, found.weights)
    with pytest.raises(ValueError, match="lists its outcomes"):
        jaxent.probs(found.weights, problem)


@pytest.mark.slow
def test_twenty_recorded_spins():
    spins = recorded("spikes50")[:, :20]
    assert_within_stated_errors(solve(problem := sampled(spins)), problem, ising_problem(spins))


@pytest.mark.slow
def test_fresh_draws_match_fifty_recorded_spins():
    spins = recorded("spikes50")
    found = solve(problem := sampled(spins))
    fields, couplings = map(np.asarray, jaxent.couplings(found, problem))
    ours = np.asarray(jaxent.sample(jax.random.key(1), found, problem, 100_000))
    for draws in (ours, gibbs(fields, couplings, 20_000, 400)):
        model, data = (products((x + 1) // 2).mean(0) for x in (draws, spins))
        errors = np.sqrt(data * (1 - data) * (1 / len(draws) + 1 / len(spins)))
        assert np.abs((model - data) / errors).max() < 5
        assert_allclose((draws > 0).sum(1).mean(), 4.4, atol=0.1)


@pytest.mark.slow
def test_penalties_and_bounds_hold_as_in_the_exact_fit():
    spins = correlated_spins(1, 2000, 8)
    options = {"l1": 0.1, "l2": 0.05}
    found, exact = solve(sampled(spins, **options)), solve(ising_problem(spins, **options))
    assert_allclose(found.weights, exact.weights, atol=0.02)
    assert (exact.weights == 0).any() == (found.weights == 0).any()


@pytest.mark.slow
def test_a_fit_whose_chains_do_not_mix_says_so():
    with pytest.raises(jaxent.SolveError, match="do not mix"):
        solve(sampled(correlated_spins(0, 3000, 16, common=12, level=0)))


def test_a_fit_that_misses_is_no_success():
    spins = correlated_spins(0, 2000, 8, (0, 1))
    with pytest.raises(jaxent.SolveError, match="MAX_STEPS: the model's own draws still miss"):
        solve(sampled(spins), max_steps=1)
    targets = products(spins).mean(0)
    targets[8] = 0.9
    assert solve(sampled(targets=targets, coding="0/1"), throw=False).status == Status.INFEASIBLE
    with pytest.warns(jaxent.BoundaryWarning, match="s0 = 1 with s1 = 1 never occurs"):
        solve(sampled(spins[spins[:, 0] * spins[:, 1] == 0]))


def test_a_sampled_fit_needs_a_key_and_no_trace():
    spins = correlated_spins(0, 20, 4)
    with pytest.raises(TypeError, match="needs a key"):
        ising_problem(spins, method="sampled")
    for call in (lambda: jax.jit(solve)(sampled(spins)), jax.jit(lambda: solve(sampled(spins)))):
        with pytest.raises(ValueError, match="cannot be traced"):
            call()


def test_counts_ask_for_as_many_draws_as_their_samples():
    states, counts = states_of(3, (-1, 1)), [10**5, 100, 100, 5, 100, 5, 5, 1]
    assert sampled(states, sample_weight=counts).draws == sampled(states.repeat(counts, 0)).draws
