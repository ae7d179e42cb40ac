"""The information measures beside SciPy, scikit-learn and plain NumPy.

python -m benchmarks.measures [headline] [small] [distributions] [tables] [samples] [--scale 0.5]
"""

import argparse
import functools
import importlib.util

import jax
import jax.numpy as jnp
import numpy as np
import scipy.sparse
from scipy import special, stats
from scipy.spatial.distance import jensenshannon
from sklearn.feature_selection import mutual_info_classif
from sklearn.metrics import mutual_info_score

from benchmarks.harness import HEADER, clock, measure, report
from jaxent import Logits
from jaxent import information as info

row_entropy = functools.partial(stats.entropy, axis=-1)


def compare(workload, ours, peers, *inputs):
    """One row for NumPy input and one for JAX input. Peers always get NumPy arrays."""
    times = {}
    for name, peer in peers.items():
        times[name], want = clock(lambda peer=peer: peer(*inputs))
        if times[name] < 1:
            times[name] = measure(lambda peer=peer: peer(*inputs), budget=0.3).warm
    forms = {"NumPy": inputs}
    if all(isinstance(x, np.ndarray) and x.dtype.kind in "if" for x in inputs):
        forms["JAX"] = [jnp.asarray(x) for x in inputs]
    for form, arrays in forms.items():
        timing = measure(lambda arrays=arrays: ours(*arrays), budget=0.3)
        error = np.abs(timing.result - want).max()
        report(f"{workload}, {form}" if len(forms) > 1 else workload, timing, error, times)


def shares(x, axis=-1):
    return x / x.sum(axis, keepdims=True)


def batches(scale):
    p, q = (np.random.default_rng(seed).random((int(10_000 * scale), 1000)) for seed in (0, 1))
    return shares(p), shares(q), f"{len(p):,} × 1,000"


def categories(n_samples, n_columns):
    """Correlated columns of eight categories, and a label of five."""
    rng = np.random.default_rng(0)
    y = rng.integers(0, 5, n_samples)
    return y[:, None] // 2 + rng.integers(0, 6, (n_samples, n_columns)), y


def gain_peers():
    peers = {"scikit-learn": functools.partial(mutual_info_classif, discrete_features=True)}
    if importlib.util.find_spec("fast_select"):
        from fast_select.mutual_information import calculate_mi_single_pair

        def fast_select(X, y):
            return np.array([calculate_mi_single_pair(x, y, unit="nat") for x in X.T])

        fast_select(*categories(10, 2))  # compiles
        peers = {"fast-select": fast_select} | peers
    return peers


def headline(scale):
    p, q, shape = batches(scale)
    compare(f"Entropy, {shape}", info.entropy, {"SciPy": row_entropy}, p)
    compare(f"KL, {shape}", info.kl_divergence, {"SciPy": row_entropy}, p, q)
    a, b = np.random.default_rng(0).dirichlet(np.full(100, 0.3), (2, int(1000 * scale)))
    loop = {"rel_entr loop": lambda a, b: np.array([special.rel_entr(x, b).sum(1) for x in a])}
    compare(f"Pairwise KL, {len(a):,} × {len(b):,} × 100", info.pairwise_kl, loop, a, b)
    X, y = categories(int(100_000 * scale), 200)
    compare(f"Information gain, {len(X):,} × 200", info.information_gain, gain_peers(), X, y)


def small(scale):
    p, q = np.random.default_rng(0).dirichlet(np.ones(10), 2)
    compare("Entropy of 10", info.entropy, {"SciPy": stats.entropy}, p)
    compare("KL of 10", info.kl_divergence, {"SciPy": stats.entropy}, p, q)
    compare("JS of 10", info.js_divergence, {"SciPy": lambda p, q: jensenshannon(p, q) ** 2}, p, q)
    peer = {"scikit-learn": lambda table: mutual_info_score(None, None, contingency=table)}
    table = np.arange(1, 11).reshape(2, 5)
    compare("Mutual information, 2 × 5", info.mutual_information, peer, table)
    compare("Information gain, 14 × 4", info.information_gain, gain_peers(), *categories(14, 4))


def distributions(scale):
    p, q, shape = batches(scale)

    def renyi(p, q=1.0):
        return np.log((p**1.5 * q**-0.5).sum(-1)) / 0.5

    def chao_shen(counts):
        n = counts.sum(-1, keepdims=True)
        probs = (1 - (counts == 1).sum(-1, keepdims=True) / n) * counts / n
        return (special.entr(probs) / np.where(counts > 0, 1 - (1 - probs) ** n, 1)).sum(-1)

    at_order = functools.partial(functools.partial, order=1.5)
    rows = [
        ("Entropy along axis 0", lambda p: info.entropy(p, axis=0), stats.entropy, p),
        (
            "Entropy of logits",
            lambda z: info.entropy(Logits(z)),
            lambda z: row_entropy(special.softmax(z, -1)),
            np.log(p),
        ),
        ("Perplexity", info.perplexity, lambda p: np.exp(row_entropy(p)), p),
        ("Cross entropy", info.cross_entropy, lambda p, q: -special.xlogy(p, q).sum(-1), p, q),
        ("KL of nearly equal rows", info.kl_divergence, row_entropy, p, p + 1e-4 * q),
        ("JS", info.js_divergence, lambda p, q: jensenshannon(p, q, axis=-1) ** 2, p, q),
        ("Rényi entropy", at_order(info.renyi_entropy), lambda p: -renyi(p), p),
        (
            "Min-entropy",
            lambda p: info.renyi_entropy(p, np.inf),
            lambda p: -np.log(shares(p).max(-1)),
            p,
        ),
        (
            "Tsallis entropy",
            at_order(info.tsallis_entropy),
            lambda p: 2 - 2 * (p**1.5).sum(-1),
            p,
        ),
        ("Rényi divergence", at_order(info.renyi_divergence), renyi, p, q),
        ("Chao–Shen entropy", info.estimate_entropy, chao_shen, np.floor(3000 * p)),
    ]
    for name, ours, peer, *inputs in rows:
        compare(f"{name}, {shape}", ours, {"SciPy/NumPy": peer}, *inputs)


def tables(scale):
    table = batches(scale)[0].reshape(-1, 25, 40)
    cube = table.reshape(-1, 10, 10, 10)

    def h(table, *summed):
        return row_entropy(table.sum(summed).reshape(len(table), -1))

    def information(t):
        return h(t, 1) + h(t, 2) - h(t)

    def pointwise(t):
        return np.log(shares(t, (1, 2)) / shares(t.sum(1))[:, None] / shares(t.sum(2))[..., None])

    def miller_madow(t):
        rows, columns, cells = ((x > 0).reshape(len(t), -1).sum(1) for x in (t.sum(2), t.sum(1), t))
        return information(t) + (rows + columns - cells - 1) / (2 * t.sum((1, 2)))

    rows = [
        ("Joint entropy", info.joint_entropy, h, table),
        ("Conditional entropy", info.conditional_entropy, lambda t: h(t) - h(t, 2), table),
        ("Mutual information", info.mutual_information, information, table),
        (
            "Normalised MI",
            info.normalized_mutual_information,
            lambda t: 2 - 2 * h(t) / (h(t, 1) + h(t, 2)),
            table,
        ),
        ("Pointwise MI", info.pointwise_mutual_information, pointwise, table),
        (
            "Miller–Madow MI",
            info.estimate_mutual_information,
            miller_madow,
            np.floor(3000 * table),
        ),
        (
            "Conditional MI",
            info.conditional_mutual_information,
            lambda t: h(t, 1) + h(t, 2) - h(t) - h(t, 1, 2),
            cube,
        ),
        (
            "Total correlation",
            lambda t: info.total_correlation(t, axis=(1, 2, 3)),
            lambda t: h(t, 1, 2) + h(t, 1, 3) + h(t, 2, 3) - h(t),
            cube,
        ),
    ]
    for name, ours, peer, data in rows:
        shape = " × ".join(f"{n:,}" for n in data.shape)
        compare(f"{name}, {shape}", ours, {"SciPy/NumPy": peer}, data)


def samples(scale):
    X, y = categories(int(2_000_000 * scale), 1)
    crosstab = {"SciPy": lambda *columns: stats.contingency.crosstab(*columns).count}
    compare(f"Contingency, {len(y):,} × 2", info.contingency, crosstab, X[:, 0], y)
    X, y = categories(200, int(2000 * scale))
    compare(f"Information gain, 200 × {X.shape[1]:,}", info.information_gain, gain_peers(), X, y)
    X, y = categories(int(20_000 * scale), 40)
    peers = {"scikit-learn": lambda X: np.array([gain_peers()["scikit-learn"](X, x) for x in X.T])}
    if importlib.util.find_spec("fast_select"):
        from fast_select.mutual_information import calculate_mi_matrices

        calculate_mi_matrices(X[:10], y[:10])  # compiles
        peers = {"fast-select": lambda X: calculate_mi_matrices(X, y, unit="nat")[1]} | peers
    compare(f"All-pairs MI, {len(X):,} × 40", info.pairwise_mutual_information, peers, X)
    X = scipy.sparse.random(len(y), 1000, density=0.01, format="csr", random_state=0)
    X.data = np.ceil(3 * X.data)
    peer = {"scikit-learn": gain_peers()["scikit-learn"]}
    compare(f"Information gain, sparse {len(y):,} × 1,000", info.information_gain, peer, X, y)


GROUPS = {group.__name__: group for group in (headline, small, distributions, tables, samples)}


def main(groups=GROUPS, scale=1.0):
    with jax.enable_x64(True):
        for group in groups:
            GROUPS[group](scale)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*", help=", ".join(GROUPS))
    parser.add_argument("--scale", type=float, default=1.0, help="multiplies the sizes")
    arguments = parser.parse_args()
    print(HEADER)
    main(arguments.groups or GROUPS, arguments.scale)
