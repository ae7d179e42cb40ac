"""The measures as the textbook writes them, in 400-digit decimals, and inputs that strain them."""

import decimal
import functools
from decimal import Decimal

import numpy as np

INF = Decimal("inf")
ln = np.vectorize(lambda x: x.ln(decimal.Context(60)), otypes=[object])


def precise(formula):
    """Apply `formula` to normalised decimals, for each member of a batch."""

    @functools.wraps(formula)
    def apply(*batches, logits=False, **options):
        with decimal.localcontext(prec=400, Emin=-(10**9), Emax=10**9):
            members = zip(
                *([normalize(x, logits) for x in batch] for batch in batches), strict=True
            )
            return np.array([formula(*member, **options) for member in members], float)

    return apply


def normalize(x, logits):
    context = decimal.Context(60, Emin=-(10**9))
    convert = (lambda v: Decimal(v).exp(context)) if logits else Decimal
    weights = np.vectorize(convert, otypes=[object])(x.astype(float))
    return weights / weights.sum()


def _kl(p, q):
    p, q = p[p > 0], np.broadcast_to(q, p.shape)[p > 0]
    return INF if (q == 0).any() else (p * ln(p / q)).sum()


def _entropy(p):
    return -_kl(p, np.array(Decimal(1)))


def _power_sum(p, q, order):
    shared, order = (p > 0) & (q > 0), Decimal(order)
    exponents = order * ln(p[shared]) + (1 - order) * ln(q[shared]) if shared.any() else []
    return sum((x.exp(decimal.Context(60, Emin=-(10**9))) for x in exponents), Decimal(0))


def _renyi(p, q, order):
    if order == 1 or (order > 1 and ((p > 0) & (q == 0)).any()):
        return _kl(p, q)
    if order == np.inf:
        return ln(p[p > 0] / q[p > 0]).max()
    return ln(_power_sum(p, q, order)) / (Decimal(order) - 1)


entropy, kl_divergence, renyi_divergence = precise(_entropy), precise(_kl), precise(_renyi)
perplexity = precise(lambda p: _entropy(p).exp(decimal.Context(60)))
cross_entropy = precise(lambda p, q: _entropy(p) + _kl(p, q))
js_divergence = precise(lambda p, q: (_kl(p, (p + q) / 2) + _kl(q, (p + q) / 2)) / 2)
renyi_entropy = precise(lambda p, order: -_renyi(p, p * 0 + 1, order))
conditional_entropy = precise(lambda p: -_kl(p, p.sum(1, keepdims=True)))
mutual_information = precise(lambda p: _kl(p, np.outer(p.sum(1), p.sum(0))))


@precise
def tsallis_entropy(p, order):
    if order in (1, np.inf):
        return _entropy(p) if order == 1 else 0
    return (1 - _power_sum(p, p * 0 + 1, order)) / (Decimal(order) - 1)


@precise
def conditional_mutual_information(p):
    xz, yz, z = (p.sum(axes, keepdims=True) for axes in (1, 0, (0, 1)))
    return _kl(p, xz * yz / np.where(z > 0, z, 1))


@precise
def total_correlation(p):
    return _kl(p, p.sum((1, 2))[:, None, None] * p.sum((0, 2))[:, None] * p.sum((0, 1)))


def straining_pairs(dtype, logits):
    """Two batches [members, 8]: ordinary, sparse, peaked, nearly equal, huge and tiny."""
    rng, info = np.random.default_rng(0), np.finfo(dtype)
    p, q = rng.random((2, 8)) + 0.1
    first, second = np.eye(8)[:2]
    half = np.arange(8) < 4
    product = np.einsum("i,j,k->ijk", p[:2], p[2:4], p[4:6]).ravel()
    nudge = 1 + float(info.eps) ** 0.25 * (q - 0.6)
    pairs = [
        (p, q),
        (p * half, q),
        (p, q * half),
        (p * half, q * half),
        (p * half, q * ~half),
        (first, q),
        (first, first),
        (first + 1e-9 * p, first + 1e-8 * q),
        (first + np.eye(8)[7] + 1e-9 * p, second + 1e-20 * q),
        (p, p * nudge),
        (product * nudge, product),
        (np.ones(8), np.ones(8)),
    ]
    if logits:
        with np.errstate(divide="ignore"):
            pairs = list(np.log(pairs))
        pairs += [(p + 3e4, q - 3e4), (p, q - 2000 * half), (p - 2000 * half, q), (20 * p, -20 * q)]
        pairs += [(p - 2000 * half, np.where(half, -np.inf, q))]
    else:
        small, large = float(info.smallest_subnormal) * 1000, float(info.max) / 2
        pairs += [(p * large, q * small), (p * small, q * large), (p, q * np.where(half, small, 1))]
        pairs += [(p * np.where(half, small, 1), q * ~half), (p, q * np.where(half, 1e-30, 1e30))]
    return np.array(pairs).astype(dtype).transpose(1, 0, 2)
