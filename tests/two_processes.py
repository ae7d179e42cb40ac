"""One of two processes that fit a classifier together, from dense rows and from sparse ones."""

import sys

import jax
import numpy as np
import scipy.sparse

import jaxent


def own_rows(rank):
    """The second process has fuller rows, so the two must agree on a sparse layout."""
    rng = np.random.default_rng(rank)
    X = rng.normal(size=(200, 12)) * (rng.random((200, 12)) < 0.2 + 0.6 * rank)
    X[:, 0] = 100 + rank + rng.random(200)
    return X, rng.integers(3, size=200)


def main(rank, port, path):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
    rows = jax.NamedSharding(jax.make_mesh((4,), ("rows",)), jax.P("rows"))
    X, y = own_rows(rank)
    labels = jax.make_array_from_process_local_data(rows, y)
    dense = jax.make_array_from_process_local_data(rows, X)
    sparse = jaxent.features.sparse(scipy.sparse.csr_array(X), sharding=rows)
    problems = [
        jaxent.classification_problem(inputs, labels, n_classes=3, l2=1e-2)
        for inputs in (dense, sparse)
    ]
    np.save(path, [jaxent.solve(problem).weights for problem in problems])


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2], sys.argv[3])
