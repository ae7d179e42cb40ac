"""The information measures, eager and on NumPy input unless a row says otherwise."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from scipy import special, stats

import jaxent
from benchmarks import formulas
from benchmarks.formulas import h, shares
from benchmarks.harness import dimensions, distance_from
from benchmarks.peers import direct

PEERS = {
    "scikit-learn": {"needs": "sklearn.feature_selection"},
    "fast-select": {"needs": "fast_select", "compiles": True},
    "JAX by hand": {"compiles": True},
}


def compare(name, make, ours, peers, bench, dtype=np.float64, jax_input=False):
    """`peers` is a SciPy or NumPy function, or a dict of functions whose last is the reference."""
    peers, exact = peers if isinstance(peers, dict) else {"SciPy": peers}, make(bench)
    inputs = [x.astype(dtype, copy=False) if x.dtype.kind == "f" else x for x in exact]
    label = f"{name}, {dimensions(inputs[0])}"
    if "JAX by hand" in peers:
        inputs = [jnp.asarray(x) for x in inputs]
    rows = {label: partial(ours, *inputs)}
    if jax_input:
        rows["The same, JAX input"] = partial(ours, *map(jnp.asarray, inputs))
    rivals = [
        direct(key, partial(run, *inputs), **PEERS.get(key, {})) for key, run in peers.items()
    ]
    bench.compare(rows, distance_from([*peers.values()][-1](*exact)), rivals, dtype)


def batches(count, *shape, change=lambda *arrays: arrays):
    """A maker of `count` arrays, each of 10,000 distributions over 1,000 outcomes."""

    def make(bench):
        p = shares(np.random.default_rng(0).random((count, bench.size(10_000), 1000)))
        return change(*p.reshape(*p.shape[:2], *shape or [-1]))

    return make


def categories(n, columns, bench):
    """Correlated columns of eight categories, and a label of five."""
    rng = np.random.default_rng(0)
    y = rng.integers(0, 5, bench.size(n, min(n, 200)))
    return y[:, None] // 2 + rng.integers(0, 6, (len(y), columns)), y


def ten_numbers(count, *shape):
    return lambda _: np.random.default_rng(0).dirichlet(np.ones(10), count).reshape(count, *shape)


def _two_sets(bench):
    return np.random.default_rng(0).dirichlet(np.full(100, 0.3), (2, bench.size(1000)))


def _two_columns(bench):
    return categories(2_000_000, 2, bench)[0].T.copy()


def _sparse_counts(bench):
    y = categories(20_000, 0, bench)[1]
    X = scipy.sparse.random(len(y), 1000, density=0.01, format="csr", random_state=0)
    X.data = np.ceil(3 * X.data)
    return X, y


def _as_counts(p):
    return [np.floor(3000 * p)]


def traced(name, make, transform, ours, theirs):
    peers = {"JAX by hand": jax.jit(transform(theirs))}
    return partial(compare, name, make, jax.jit(transform(ours)), peers)


def row(name, make, ours, peers, **options):
    return partial(compare, name, make, ours, peers, **options)


def numpy_row(name, make, ours, peer):
    return row(name, make, ours, {"NumPy": peer})


ONE, TWO, TABLES, CUBES = batches(1), batches(2), batches(1, 25, 40), batches(1, 10, 10, 10)
_entropy = partial(row, "Entropy", ours=jaxent.entropy, peers=formulas.entropy)
_kl = partial(row, "KL", ours=jaxent.kl_divergence, peers=formulas.entropy)
_js = partial(row, "Jensen–Shannon", ours=jaxent.js_divergence, peers=formulas.js)
_gain = partial(
    row,
    "Information gain",
    ours=jaxent.information_gain,
    peers={
        "scikit-learn": formulas.scikit_learn_gain,
        "fast-select": formulas.fast_select_gain,
        "NumPy": formulas.gain,
    },
)

WORKLOADS = {
    "entropy": _entropy(ONE, jax_input=True),
    "entropy-float32": _entropy(ONE, dtype=np.float32),
    "entropy-small": _entropy(ten_numbers(1, 10)),
    "entropy-axis": row("Entropy on axis 0", ONE, partial(jaxent.entropy, axis=0), stats.entropy),
    "entropy-logits": row(
        "Entropy of logits",
        batches(1, change=lambda p: [np.log(p)]),
        lambda z: jaxent.entropy(jaxent.Logits(z)),
        lambda z: formulas.entropy(special.softmax(z, -1)),
    ),
    "entropy-vmap": traced(
        "Entropy under `jit(vmap)`", ONE, jax.vmap, jaxent.entropy, formulas.jax_entropy
    ),
    "kl": _kl(TWO, jax_input=True),
    "kl-float32": _kl(TWO, dtype=np.float32),
    "kl-small": _kl(ten_numbers(2, 10)),
    "kl-near": row(
        "KL of nearly equal rows",
        batches(2, change=lambda p, q: (p, p + 1e-4 * q)),
        jaxent.kl_divergence,
        formulas.entropy,
    ),
    "kl-grad": traced(
        "KL under `jit(grad)`",
        TWO,
        lambda kl: jax.grad(lambda p, q: kl(p, q).sum(), 1),
        jaxent.kl_divergence,
        formulas.jax_kl,
    ),
    "kl-pairwise": row(
        "Pairwise KL of two sets",
        _two_sets,
        jaxent.pairwise_kl,
        {"`rel_entr` loop": formulas.pairwise_kl},
    ),
    "js": _js(TWO),
    "js-small": _js(ten_numbers(2, 10)),
    "cross-entropy": row(
        "Cross entropy", TWO, jaxent.cross_entropy, lambda p, q: -special.xlogy(p, q).sum(-1)
    ),
    "perplexity": row("Perplexity", ONE, jaxent.perplexity, lambda p: np.exp(formulas.entropy(p))),
    "renyi-entropy": numpy_row(
        "Rényi entropy", ONE, partial(jaxent.renyi_entropy, order=1.5), lambda p: -formulas.renyi(p)
    ),
    "renyi-divergence": numpy_row(
        "Rényi divergence", TWO, partial(jaxent.renyi_divergence, order=1.5), formulas.renyi
    ),
    "tsallis": numpy_row(
        "Tsallis entropy",
        ONE,
        partial(jaxent.tsallis_entropy, order=1.5),
        lambda p: 2 - 2 * (p**1.5).sum(-1),
    ),
    "chao-shen": numpy_row(
        "Chao–Shen entropy",
        batches(1, change=_as_counts),
        jaxent.estimate_entropy,
        formulas.chao_shen,
    ),
    "joint-entropy": row("Joint entropy", TABLES, jaxent.joint_entropy, h),
    "conditional-entropy": row(
        "Conditional entropy", TABLES, jaxent.conditional_entropy, lambda t: h(t) - h(t, 2)
    ),
    "mi": row("Mutual information", TABLES, jaxent.mutual_information, formulas.information),
    "mi-small": row(
        "Mutual information",
        ten_numbers(1, 2, 5),
        jaxent.mutual_information,
        lambda t: special.rel_entr(t, np.outer(t.sum(1), t.sum(0))).sum(),
    ),
    "mi-normalised": row(
        "Normalised MI",
        TABLES,
        jaxent.normalized_mutual_information,
        lambda t: 2 - 2 * h(t) / (h(t, 1) + h(t, 2)),
    ),
    "mi-pointwise": numpy_row(
        "Pointwise MI", TABLES, jaxent.pointwise_mutual_information, formulas.pointwise
    ),
    "mi-miller-madow": row(
        "Miller–Madow MI",
        batches(1, 25, 40, change=_as_counts),
        jaxent.estimate_mutual_information,
        formulas.miller_madow,
    ),
    "mi-conditional": row(
        "Conditional MI",
        CUBES,
        jaxent.conditional_mutual_information,
        lambda t: h(t, 1) + h(t, 2) - h(t) - h(t, 1, 2),
    ),
    "total-correlation": row(
        "Total correlation",
        CUBES,
        partial(jaxent.total_correlation, axis=(1, 2, 3)),
        lambda t: h(t, 1, 2) + h(t, 1, 3) + h(t, 2, 3) - h(t),
    ),
    "contingency": row(
        "Contingency of two columns",
        _two_columns,
        jaxent.contingency,
        {
            "SciPy": lambda x, y: stats.contingency.crosstab(x, y).count,
            "NumPy": lambda x, y: formulas.counted(x[:, None], y)[0],
        },
    ),
    "gain": _gain(partial(categories, 100_000, 200)),
    "gain-small": _gain(partial(categories, 14, 4)),
    "gain-sparse": row(
        "Information gain, sparse",
        _sparse_counts,
        jaxent.information_gain,
        {"scikit-learn": formulas.scikit_learn_gain},
    ),
    "mi-pairwise": row(
        "Pairwise MI",
        lambda bench: categories(20_000, 40, bench)[:1],
        jaxent.pairwise_mutual_information,
        {"fast-select": formulas.fast_select_pairs, "NumPy": formulas.all_pairs},
    ),
}
