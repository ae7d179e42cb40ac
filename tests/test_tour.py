"""`python -m jaxent`, run as a newcomer runs it."""

import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from cases import REFERENCE


def run_python(*arguments):
    root = Path(__file__).parents[1]
    done = subprocess.run(
        [sys.executable, "-X", "utf8", *arguments], cwd=root, capture_output=True, encoding="utf-8"
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def tour():
    return run_python("-m", "jaxent")


def test_five_values(tour):
    assert "3/20, 3/20, 7/30, 7/30, 7/30" in tour


def test_the_coin_s_dual_is_its_likelihood(tour):
    rows = re.findall(r"w = +(\S+) +P\(heads\) = (\S+) +Ψ = (\S+) +log-likelihood = (\S+)", tour)
    weights, heads, dual, likelihood = np.array(rows, float).T
    assert heads[-1] == 0.8
    np.testing.assert_array_equal(dual, likelihood)
    np.testing.assert_allclose(dual, 0.8 * weights - np.logaddexp(0, weights), atol=1e-6)


def test_wolf_s_dice(tour):
    expected = REFERENCE["wolf_dice"]["expected"]
    counts = " +".join(f"{20_000 * p:.0f}" for p in expected["probabilities"])
    assert re.search(f"{counts} +G² = {expected['g_squared']:.1f}", tour)


def test_berkeley_admissions(tour):
    assert f"{np.exp(REFERENCE['ucb_admissions']['expected']['log_odds_ratio']):.3f} times" in tour
    assert "every link holds" in tour


def test_the_sweep_solves_every_member(tour):
    assert "10,000 solved" in tour
    assert float(re.search(r"largest miss of a mean is (\S+)\.", tour)[1]) < 1e-9


def test_importing_needs_no_extra_and_changes_no_setting():
    script = """
import sys, jax
before = dict(jax.config.values)
import jaxent
print(sorted({"sklearn", "matplotlib", "tqdm", "pandas"} & set(sys.modules)))
print([name for name, value in before.items() if jax.config.values[name] != value])
"""
    assert run_python("-c", script).split() == ["[]", "[]"]
