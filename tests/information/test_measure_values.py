"""Values: closed forms, other libraries, and high-precision arithmetic at the edges."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import scipy.stats
import textbook
from cases import further
from numpy.testing import assert_allclose
from scipy.spatial.distance import jensenshannon
from scipy.special import rel_entr, softmax
from sklearn import metrics

from jaxent import Logits
from jaxent import information as info
from jaxent.information import _inputs

ORDERS = [0, 2**-10, 0.25, 0.5, 1 - 2**-20, 1, 1 + 2**-20, 2, 50, np.inf]
PAIR, ONE = ((8,), (8,)), ((8,),)
SHAPES = {
    "entropy": ONE,
    "perplexity": ONE,
    "cross_entropy": PAIR,
    "kl_divergence": PAIR,
    "js_divergence": PAIR,
    "renyi_entropy": ONE,
    "tsallis_entropy": ONE,
    "renyi_divergence": PAIR,
    "conditional_entropy": ((2, 4),),
    "mutual_information": ((2, 4),),
    "conditional_mutual_information": ((2, 2, 2),),
    "total_correlation": ((2, 2, 2),),
}


def assert_precise(got, want, dtype):
    """Relative accuracy for every value, however small; an exact zero may be off by ε²."""
    assert got.dtype == dtype
    assert np.all(got >= 0)
    zero = np.abs(want) < 1e-35
    assert np.all(got[zero] <= 10 * np.finfo(dtype).eps ** 2)
    assert_allclose(
        got[~zero], want[~zero], 1e-4 if dtype == np.float32 else 1e-10, equal_nan=False
    )


@pytest.mark.parametrize(
    "name, dtype, logits",
    [(name, np.float32, False) for name in list(SHAPES)[::3]]
    + [further(name, np.float32, False) for i, name in enumerate(SHAPES) if i % 3]
    + [further(name, np.float64, True) for name in ("renyi_divergence", "kl_divergence", "entropy")]
    + [further("conditional_mutual_information", np.float32, True)],
)
def test_large_batches_are_precise_at_the_edges(name, dtype, logits):
    pairs = textbook.straining_pairs(dtype, logits)
    operands = [x.reshape(-1, *shape) for x, shape in zip(pairs, SHAPES[name], strict=False)]
    batches = [np.concatenate([x] * 20) for x in operands]  # large enough for the shortcuts
    axis = {"axis": (1, 2, 3)} if name == "total_correlation" else {}
    ordered = name.startswith(("renyi", "tsallis"))
    for options in [{"order": order} for order in ORDERS] if ordered else [{}]:
        want = getattr(textbook, name)(*operands, logits=logits, **options)
        got = getattr(info, name)(*(map(Logits, batches) if logits else batches), **options, **axis)
        assert_precise(np.asarray(got), np.tile(want, 20), dtype)


@pytest.mark.parametrize("dtype, logits", [(np.float32, False), (np.float64, True)])
def test_pairwise_kl_is_precise_at_the_edges(dtype, logits):
    p, q = textbook.straining_pairs(dtype, logits)
    want = textbook.kl_divergence(np.repeat(p, len(q), 0), np.tile(q, (len(p), 1)), logits=logits)
    got = info.pairwise_kl(*(map(Logits, (p, q)) if logits else (p, q)))
    assert_precise(np.asarray(got), want.reshape(len(p), len(q)), dtype)


@pytest.mark.parametrize("name", ["kl_divergence", "js_divergence"])
@pytest.mark.parametrize("dtype, closest", [(np.float32, 1e-2), (np.float64, 1e-5)])
def test_nearly_equal_rows_keep_their_digits(name, dtype, closest):
    rng = np.random.default_rng(7)
    p = rng.random((20, 8))
    q = 3 * p * np.exp(np.geomspace(closest, 1, 20)[:, None] * rng.normal(size=p.shape))
    p, q = p.astype(dtype), q.astype(dtype)
    got = getattr(info, name)(np.tile(p, (20, 1)), np.tile(q, (20, 1)))
    assert_precise(np.asarray(got), np.tile(getattr(textbook, name)(p, q), 20), dtype)


def test_kl_at_the_edges_among_ordinary_rows():
    pairs = textbook.straining_pairs(np.float32, False)
    batches = np.concatenate([pairs, pairs[:, :1].repeat(300, 1)], axis=1)
    got = np.asarray(info.kl_divergence(*batches))[: pairs.shape[1]]
    assert_precise(got, textbook.kl_divergence(*pairs), np.float32)


def test_the_repair_is_compiled_only_when_a_member_needs_it(monkeypatch, compilations):
    monkeypatch.setattr(_inputs, "_needs_repair", set())
    p = np.random.default_rng(8).random((1100, 1000))
    want = scipy.stats.entropy(p, axis=1)
    assert_allclose(info.entropy(p), want, rtol=1e-13)
    before = len(compilations)
    p[7], p[7, :2], want[7] = 0, [1, 1e-20], 1e-20 * (1 - np.log(1e-20))
    for _ in range(2):
        assert_allclose(info.entropy(p), want, rtol=1e-13)
    assert len(compilations) == before + 1


def test_pointwise_mutual_information_of_a_large_batch():
    tables = np.random.default_rng(6).random((300, 2, 4))
    tables[1, 0], tables[2, 0, 0], tables[3, 0, 0], tables[4] = 0, 0, 1e-320, 1e300 * tables[4]
    with np.errstate(divide="ignore", invalid="ignore"):
        want = np.log(tables) - np.log(tables.sum(1))[:, None] - np.log(tables.sum(2))[..., None]
    want = np.where(tables > 0, want + np.log(tables.sum((1, 2)))[:, None, None], -np.inf)
    assert_allclose(info.pointwise_mutual_information(tables), want, atol=1e-12)


def test_sweeping_the_order():
    p, orders = np.array([2.0, 1, 1, 0]), np.array([0, 1, 2, 1.7e308, np.inf, -1])
    got = jax.vmap(lambda order: info.renyi_entropy(p, order, base=2))(orders)
    assert_allclose(got, [np.log2(3), 1.5, np.log2(8 / 3), 1, 1, np.nan], rtol=1e-14)


def test_closed_forms_in_bits():
    a, b, c = [1 / 2, 1 / 2], [1 / 4, 3 / 4], [1 / 8, 7 / 8]
    want = [np.log2(4 / 3) / 2, np.log2(16 / 7) / 2, 7 / 8 * np.log2(7) - 2]
    assert_allclose(info.kl_divergence([a, a, c], [b, c, a], base=2), want, rtol=1e-14)


def test_agreement_with_scipy_along_any_axis_and_in_mixed_forms():
    p, q = np.random.default_rng(1).random((2, 30, 20, 5))
    assert_allclose(
        info.entropy(p, axis=1, base=10), scipy.stats.entropy(p, axis=1, base=10), 1e-12
    )
    got = info.kl_divergence(p[:, :1], Logits(np.log(q)), axis=0)
    assert_allclose(got, scipy.stats.entropy(p[:, :1], q), 1e-12)
    assert_allclose(info.js_divergence(p[0], q[0]), jensenshannon(p[0], q[0], axis=1) ** 2, 1e-11)


@pytest.mark.parametrize("offset", [0, 3])
def test_large_numpy_input_at_any_alignment(offset):
    flat = np.random.default_rng(2).random(3 * 701 * 500 + offset)
    p = flat[offset:].reshape(3, 701, 500)
    q = p[1, 1].copy()
    p[0, 0] = p[-1, -1] = q
    want = rel_entr(p / p.sum(-1, keepdims=True), q / q.sum()).sum(-1)
    assert_allclose(info.kl_divergence(p, q), want, rtol=1e-11, atol=1e-15)
    assert_allclose(info.entropy(p, axis=None), scipy.stats.entropy(p.ravel()), 1e-12)
    p[2, 345, 6] = -1
    with pytest.raises(ValueError, match=r"p\[2, 345, 6\] is -1"):
        info.kl_divergence(p, q)


@pytest.mark.parametrize("average", ["arithmetic", "geometric", "min", "max"])
def test_normalized_mutual_information_matches_scikit_learn(average):
    x, y = np.random.default_rng(3).integers(0, 3, (2, 40))
    pairs = [(x, y), (x, x), (x, x // 2), (x, 0 * y), (0 * x, 0 * y)]
    tables = np.stack([info.contingency(*pair, n_categories=3) for pair in pairs])
    want = [metrics.normalized_mutual_info_score(*pair, average_method=average) for pair in pairs]
    copies = 50 if average == "arithmetic" else 1
    got = info.normalized_mutual_information(np.concatenate([tables] * copies), average=average)
    assert_allclose(got, want * copies, rtol=1e-11)


def test_normalized_pointwise_mutual_information():
    tables = [[[1, 0], [0, 3]], [[1, 2], [3, 6]], [[5, 0], [0, 0]], [[3, 1], [1, 3]]]
    high, low = np.log(3 / 2) / np.log(8 / 3), -1 / 3
    want = [[[1, -1], [-1, 1]], [[0, 0], [0, 0]], [[1, -1], [-1, -1]], [[high, low], [low, high]]]
    assert_allclose(info.pointwise_mutual_information(tables, normalized=True), want, atol=1e-14)


def test_pointwise_mutual_information_survives_underflow():
    got = info.pointwise_mutual_information(Logits([[0.0, -3000], [-2000, -2000]]))
    assert_allclose(got, [[0, -1000], [-np.log(2), 2000 - np.log(2)]], atol=1e-12)


@pytest.mark.parametrize(
    "hold",
    [
        np.ndarray.tolist,
        jnp.asarray,
        scipy.sparse.csr_array,
        lambda x: pd.DataFrame(x).astype("Int64"),
        lambda x: x.astype(np.uint8),
        lambda x: x.astype(">f8"),
        lambda x: x.astype(np.longdouble),
        lambda x: Logits(np.log(x).tolist()),
    ],
)
def test_input_as_users_hold_it(hold):
    counts = np.array([[200, 100, 3], [1, 250, 250]])
    assert_allclose(info.entropy(hold(counts)), scipy.stats.entropy(counts, axis=1), rtol=1e-13)


def test_64_bit_input_with_x64_off():
    logits = Logits([1e9, 1e9 + 1])
    want = scipy.stats.entropy([1, 1], softmax([0, 1]))
    with jax.enable_x64(False):
        assert info.kl_divergence([1.0, 1], [1, 1e-60]).dtype == np.float32
        assert_allclose(info.kl_divergence([1.0, 1], [1, 1e-60]), np.log(1e30 / 2), rtol=1e-6)
        assert_allclose(jax.jit(lambda: info.entropy([2**32] * 3000))(), np.log(3000), rtol=1e-6)
        assert_allclose(jax.jit(lambda p: info.kl_divergence(p, logits))(np.ones(2)), want, 1e-5)
        with pytest.raises(ValueError, match=r"q\[1\].*jax_enable_x64"):
            jax.jit(lambda p: info.kl_divergence(p, [1, 1e-60]))(np.ones(2))


@pytest.mark.parametrize("name", ["cross_entropy", "js_divergence", "kl_divergence"])
def test_a_bad_member_is_nan_when_traced_and_named_when_not(name):
    measure = getattr(info, name)
    p, q = np.random.default_rng(4).random((2, 11, 200))
    p[:, 0] = 0  # must not hide what q holds there
    for row, bad in enumerate([-1e-3, np.nan, np.inf]):
        p[row, 1] = q[row + 5, 0] = bad
    p[3], p[4], q[8], q[9] = 0, -p[4], 0, -q[9]
    assert np.isnan(jax.jit(jax.vmap(measure))(p, q)).tolist() == [True] * 10 + [False]
    causes = ["negative", "finite", "finite", "zero", "negative"]
    for row, cause in enumerate(causes * 2):
        with pytest.raises(ValueError, match=rf"^{'pq'[row // 5]}\[.*{cause}"):
            measure(p[row], q[row])


def test_empty_input():
    with pytest.raises(ValueError, match="empty"):
        info.entropy(np.zeros((2, 0)))
    assert np.isnan(jax.jit(info.entropy)(np.zeros((2, 0)))).tolist() == [True, True]
    assert info.entropy(np.zeros((0, 2))).shape == (0,)


@pytest.mark.parametrize(
    "call, message",
    [
        (lambda: info.entropy(1.0), "shape"),
        (lambda: info.entropy([1, 1], base=1), "base"),
        (lambda: info.entropy(Logits([np.inf, 0])), r"p\[0\] is inf"),
        (lambda: info.renyi_entropy([1, 1], -1), "order"),
        (lambda: info.renyi_entropy([1, 1], [1, 2]), "scalar"),
        (lambda: info.kl_divergence(np.ones((2, 3)), np.ones((4, 3))), "broadcast"),
        (lambda: info.pairwise_kl([1, 1], [[1, 1]]), "matrices"),
        (lambda: info.pairwise_kl(np.ones((2, 3)), np.ones((2, 1))), "outcomes"),
        (lambda: info.mutual_information([1, 1]), "shape"),
        (lambda: info.mutual_information(scipy.sparse.eye(10**5)), "information_gain"),
        (lambda: info.normalized_mutual_information([[1]], average="mean"), "arithmetic"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_explicitly_sharded_input():
    p = np.random.default_rng(5).random((64, 40))
    sharding = jax.NamedSharding(jax.make_mesh((1,), ("rows",)), jax.P("rows"))
    assert_allclose(
        info.entropy(jax.device_put(p, sharding)), scipy.stats.entropy(p, axis=1), 1e-12
    )
