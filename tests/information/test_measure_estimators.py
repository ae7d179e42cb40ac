"""Small-sample estimates, against the infomeasure package and by simulation."""

import jax
import numpy as np
import pytest
import scipy.stats
from numpy.testing import assert_allclose

from jaxent import Logits
from jaxent import information as info

METHODS = {"miller_madow": "miller_madow", "chao_shen": "chao_shen", "james_stein": "shrink"}


@pytest.mark.parametrize("method", METHODS)
def test_agreement_with_infomeasure(method):
    infomeasure = pytest.importorskip("infomeasure")

    def theirs(counts):
        samples = np.arange(counts.size).repeat(counts.ravel())
        return infomeasure.entropy(samples, approach=METHODS[method], base="e")

    for table in np.array(
        [[[9, 1, 1], [2, 1, 14]], [[1, 1, 1], [1, 1, 1]], [[3, 2, 3], [2, 3, 4]]]
    ):
        assert_allclose(info.estimate_entropy(table.ravel(), method=method), theirs(table), 1e-12)
        if method != "james_stein":
            want = theirs(table.sum(0)) + theirs(table.sum(1)) - theirs(table)
            assert_allclose(info.estimate_mutual_information(table, method=method), want, 1e-10)


@pytest.mark.parametrize("method", METHODS)
def test_simulated_bias_is_less_than_half_that_of_frequencies(method):
    joint = np.outer(1 / np.arange(3, 9), 1 / np.arange(3, 9)) * (1 + np.eye(6))
    joint /= joint.sum()
    tables = np.random.default_rng(0).multinomial(80, joint.ravel(), 1000).reshape(-1, 6, 6)

    def plug_in(tables, axes):
        return scipy.stats.entropy(tables.sum(axes).reshape(len(tables), -1), axis=1).mean()

    truth, naive = (
        np.array([plug_in(t, ()), plug_in(t, 1) + plug_in(t, 2) - plug_in(t, ())])
        for t in (joint[None], tables)
    )
    entropy = info.estimate_entropy(tables, method=method, axis=(1, 2))
    information = info.estimate_mutual_information(tables, method=method)
    bias = np.mean([entropy, information], axis=1) - truth
    assert np.all(np.abs(bias) < np.abs(naive - truth) / 2)


def test_shrunk_table_by_hand():
    # 1 − Σp² = 5/8 and (N − 1) Σ(p − ¼)² = 7/8, so the weight on the uniform table is 5/7.
    table = np.array([[4, 0], [2, 2]])
    want = info.mutual_information(5 / 7 / 4 + 2 / 7 * table / 8)
    assert_allclose(info.estimate_mutual_information(table, method="james_stein"), want, 1e-12)


@pytest.mark.parametrize("method", METHODS)
def test_a_single_outcome(method):
    assert info.estimate_entropy([0, 5, 0, 0, 0, 0], method=method) == 0


def test_refusals():
    with pytest.raises(ValueError, match="pass counts"):
        info.estimate_entropy([0.5, 0.5])
    assert np.isnan(jax.jit(info.estimate_entropy)(np.array([0.5, 0.5])))
    with pytest.raises(ValueError, match="Logits"):
        info.estimate_entropy(Logits([0, 1]))
    with pytest.raises(ValueError, match="chao_shen"):
        info.estimate_entropy([1, 2], method="nsb")
