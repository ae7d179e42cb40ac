"""The inequalities and identities of information theory, on tables with many zeros."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from pytest import approx

from jaxent import information as info

SLACK = 1e-13


def weights(*shape):
    entries = st.just(0.0) | st.floats(1e-9, 1e3)
    return arrays(float, shape, elements=entries, fill=st.nothing()).filter(np.any)


def close(value):
    return approx(float(value), abs=SLACK, rel=1e-12)


@given(weights(4))
def test_entropy_is_bounded_by_the_uniform(p):
    assert 0 <= info.entropy(p) <= np.log(4)
    assert info.entropy(np.full(4, p.max())) == close(np.log(4))


@given(weights(4, 4))
def test_chain_rule_and_the_faces_of_mutual_information(table):
    x, y, both = info.entropy(table.sum(1)), info.entropy(table.sum(0)), info.joint_entropy(table)
    assert info.conditional_entropy(table) == close(both - x)
    assert x - SLACK <= both <= x + y + SLACK
    pointwise = np.asarray(info.pointwise_mutual_information(table))
    information = info.mutual_information(table)
    assert information >= 0
    assert information == close(x - info.conditional_entropy(table.T))
    assert information == close(x + y - both)
    assert information == close(np.average(pointwise[table > 0], weights=table[table > 0]))
    assert info.mutual_information(np.diag(table.sum(1))) == close(x)


@given(weights(4), weights(4))
def test_cross_entropy_is_entropy_plus_divergence(p, q):
    divergence = info.kl_divergence(p, q)
    assert divergence >= 0
    assert np.isinf(divergence) == np.any((p > 0) & (q == 0))
    assert info.cross_entropy(p, q) == close(info.entropy(p) + divergence)


@given(weights(4), weights(4), weights(4, 4))
def test_processing_loses_information(p, q, channel):
    channel = channel + np.eye(4)
    channel /= channel.sum(1, keepdims=True)
    for divergence in (info.kl_divergence, info.js_divergence):
        assert divergence(p @ channel, q @ channel) <= divergence(p, q) + SLACK
    table = p[:, None] * channel
    assert info.mutual_information(table @ channel) <= info.mutual_information(table) + SLACK


@given(weights(4, 4, 2))
def test_chain_rule_for_three_variables(table):
    x_yz = info.mutual_information(table.reshape(4, 8))
    x_z, y_z = (info.mutual_information(table.sum(axis)) for axis in (1, 0))
    assert info.conditional_mutual_information(table) == close(x_yz - x_z)
    assert info.total_correlation(table) == close(x_yz + y_z)
