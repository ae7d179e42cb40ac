"""Sharded input gives the values of plain input, and stays where it is."""

import functools

import jax
import numpy as np
import pytest
from jax.sharding import AxisType
from numpy.testing import assert_allclose
from scipy.special import entr, rel_entr

from jaxent import Logits
from jaxent import information as info

P, Q = np.random.default_rng(0).dirichlet(np.ones(64), (2, 48))
P[5] = np.eye(64)[3]  # these two rows send the shortcuts to the exact forms
Q[40] = P[40]
TABLES = P.reshape(48, 8, 8)
INDEPENDENT = TABLES.sum(1, keepdims=True) * TABLES.sum(2, keepdims=True)
KL = rel_entr(P, Q).sum(1)
with np.errstate(divide="ignore", invalid="ignore"):
    LOGITS, POINTWISE = np.log(P), np.where(TABLES > 0, np.log(TABLES / INDEPENDENT), -np.inf)

# The first operand is sharded, and any other is replicated.
CASES = {
    "entropy": (lambda z: info.entropy(Logits(z)), [LOGITS], entr(P).sum(1)),
    "kl": (info.kl_divergence, [P, Q], KL),
    "information": (info.mutual_information, [TABLES], rel_entr(TABLES, INDEPENDENT).sum((1, 2))),
    "pointwise": (info.pointwise_mutual_information, [TABLES], POINTWISE),
    "pairwise": (info.pairwise_kl, [P, Q], rel_entr(P[:, None], Q).sum(2)),
}


@pytest.fixture(params=[AxisType.Auto, AxisType.Explicit], ids=["auto", "explicit"])
def shard(request):
    mesh = jax.make_mesh((4,), ("devices",), (request.param,))
    return lambda x, axis=0: jax.device_put(
        x, jax.NamedSharding(mesh, jax.P(*[None] * axis, "devices"))
    )


def run_without_gathering(function, *operands):
    compiled = jax.jit(function).lower(*operands).compile()
    assert "all-gather" not in compiled.as_text()
    return compiled(*operands)


assert_close = functools.partial(assert_allclose, rtol=1e-11, atol=1e-14)


@pytest.mark.parametrize(
    "name, axis",
    [("entropy", 0), ("kl", 0), ("kl", 1), ("information", 2), ("pointwise", 0), ("pairwise", 0)],
)
@pytest.mark.slow
def test_under_jit(shard, name, axis):
    measure, (first, *rest), want = CASES[name]
    got = run_without_gathering(measure, shard(first, axis), *rest)
    assert_close(got, want)
    assert got.is_fully_replicated == (axis > 0)


@pytest.mark.parametrize("axis", [0, 1])
def test_eager_calls_leave_the_input_on_its_devices(shard, axis, monkeypatch):
    p = shard(P if axis else np.tile(P, (400, 1)), axis)  # large input takes another way
    convert = type(p).__array__

    def guarded(array, *args, **options):  # a transfer guard does not see CPU devices
        assert array.is_fully_replicated
        return convert(array, *args, **options)

    with monkeypatch.context() as patch:
        patch.setattr(type(p), "__array__", guarded)
        got = info.entropy(p)
    assert_close(got, entr(np.asarray(p)).sum(1))
    with pytest.raises(ValueError, match=r"p\[5, 3\] is -1"):
        info.entropy(jax.device_put(np.where(np.asarray(p) == 1, -1, p), p.sharding))


def test_slopes_of_a_mapped_batch_too_large_for_one_block(shard):
    p = np.random.default_rng(1).dirichlet(np.ones(1024), 1024)
    step = jax.value_and_grad(lambda p: jax.vmap(info.entropy)(p).sum() + info.entropy(p).sum())
    value, slopes = run_without_gathering(step, shard(p))
    assert_close(value, 2 * entr(p).sum())
    assert_close(slopes, -2 * (np.log(p) + entr(p).sum(1, keepdims=True)), atol=1e-12)
