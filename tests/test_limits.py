"""A table that cannot fit is refused before it is allocated."""

import subprocess
import sys

import pytest

SCRIPT = """
import resource
import numpy as np, pandas, scipy.sparse, jaxent
from jaxent import classification_problem, features, moment_problem, solve
from jaxent.sklearn import MaxEntClassifier

solve(moment_problem([0, 1], 0.3))  # starts JAX's threads, which reserve address space
in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (in_use + 2**30,) * 2)
ids = np.arange(200_000)
column = np.ones((200_000, 1))
for call in {calls!r}:
    try:
        eval(call)
        print(call, "was accepted")
    except ValueError as error:
        print(error)
"""
CALLS = [
    "solve(classification_problem(column, ids, l2=1e-3))",
    "solve(classification_problem([[1.0]], [0], n_classes=10**9))",
    "MaxEntClassifier().fit(column, ids)",
    "jaxent.predict(np.zeros((2, 5000)), classification_problem([[1]], n_classes=5000), column)",
    "jaxent.contingency(ids, ids)",
    "jaxent.pairwise_kl(np.ones((100_000, 2)))",
    "jaxent.pairwise_mutual_information(np.zeros((2, 200_000), int))",
    "jaxent.entropy(scipy.sparse.eye(200_000))",
    "solve(moment_problem(features.margins((1000, 1000, 1000), [0]), np.full(1000, 1e-3)))",
    "features.categorical([0, 1], levels=[10**10])",
    "moment_problem(pandas.DataFrame.sparse.from_spmatrix(scipy.sparse.eye(200_000, 2000)))",
    "features.from_functions([max], ids, ids)",
    "jaxent.conditional_problem(column, groups=np.minimum(ids, 100_000))",
]


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc to set the cap.")
@pytest.mark.slow
def test_refusals_state_the_limit_under_a_memory_cap():
    command = [sys.executable, "-c", SCRIPT.format(calls=CALLS)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    for call, message in zip(CALLS, result.stdout.splitlines(), strict=True):
        assert "past the size limit of" in message, (call, message)
