"""The information measures as a user would compute them without jaxent."""

from functools import partial

import jax
import numpy as np
from scipy import special, stats
from scipy.spatial.distance import jensenshannon

entropy = partial(stats.entropy, axis=-1)


def shares(x, axis=-1):
    return x / x.sum(axis, keepdims=True)


def js(p, q):
    return jensenshannon(p, q, axis=-1) ** 2


def renyi(p, q=1.0):
    """The divergence of order 1.5."""
    return np.log((p**1.5 * q**-0.5).sum(-1)) / 0.5


def chao_shen(counts):
    n = counts.sum(-1, keepdims=True)
    probs = (1 - (counts == 1).sum(-1, keepdims=True) / n) * counts / n
    return (special.entr(probs) / np.where(counts > 0, 1 - (1 - probs) ** n, 1)).sum(-1)


def pairwise_kl(a, b):
    return np.array([special.rel_entr(x, b).sum(1) for x in a])


def h(tables, *summed):
    """The entropy of each table, after summing over some axes."""
    return entropy((tables.sum(summed) if summed else tables).reshape(len(tables), -1))


def information(t):
    return h(t, 1) + h(t, 2) - h(t)


def pointwise(t):
    return np.log(shares(t, (1, 2)) / shares(t.sum(1))[:, None] / shares(t.sum(2))[..., None])


def miller_madow(t):
    rows, columns, cells = ((x > 0).reshape(len(t), -1).sum(1) for x in (t.sum(2), t.sum(1), t))
    return information(t) + (rows + columns - cells - 1) / (2 * t.sum((1, 2)))


def counted(X, y):
    """The contingency table of each column of codes with the label."""
    shape = X.max() + 1, y.max() + 1
    return np.array(
        [np.bincount(x * shape[1] + y, None, np.prod(shape)).reshape(shape) for x in X.T]
    )


def gain(X, y):
    return information(counted(X, y))


def all_pairs(X):
    upper, X = np.zeros((X.shape[1],) * 2), np.asfortranarray(X)
    for j, x in enumerate(X.T):
        upper[j, j:] = gain(X[:, j:], x)
    return upper + np.triu(upper, 1).T


def scikit_learn_gain(X, y):
    from sklearn.feature_selection import mutual_info_classif

    return mutual_info_classif(X, y, discrete_features=True)


def fast_select_gain(X, y):
    from fast_select.mutual_information import calculate_mi_single_pair

    return np.array([calculate_mi_single_pair(x, y, unit="nat") for x in X.T])


def fast_select_pairs(X):
    from fast_select.mutual_information import calculate_mi_matrices

    pairs = calculate_mi_matrices(X, X[:, 0], unit="nat")[1]  # with an empty diagonal
    return pairs + np.diag(entropy(counted(X, np.zeros(len(X), int))[..., 0]))


def jax_entropy(p):
    return jax.scipy.special.entr(shares(p)).sum(-1)


def jax_kl(p, q):
    return jax.scipy.special.rel_entr(shares(p), shares(q)).sum(-1)
