"""What a first call compiles, and how long it takes: `python -m benchmarks.first_calls`."""

import subprocess
import sys
import time

import jax
import numpy as np

import jaxent
from benchmarks import classifiers, sweeps, workloads
from benchmarks.report import factor, seconds
from benchmarks.timing import clock


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def kernels(name, function, *arguments):
    """For `jit` of the constructor and `solve`. XLA spends about 10 ms on each kernel."""
    jax.clear_caches()
    elapsed, program = clock(lambda: jax.jit(function).lower(*arguments).compile())
    row(name, f"{program.as_text().count(' fusion(')} kernels", seconds(elapsed))


def classify(X, y):
    return jaxent.solve(jaxent.classification_problem(X, y, n_classes=7, l2=1 / len(y)))


def lengths():
    rng, events = np.random.default_rng(0), []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, *_, **__: events.append(event)
    )
    start = time.perf_counter()
    for n in rng.choice(np.arange(50, 20_000), 300, replace=False):
        sweeps.solution(rng.normal(size=(n, 3)), [0.1, 0, 0])
    count = sum(event.endswith("backend_compile_duration") for event in events)
    name = "300 eager solves of 50 to 20,000 outcomes"
    row(name, f"{count} programs", seconds(time.perf_counter() - start))


def estimator():
    """scikit-learn gets its fastest solver, at the loosest tolerance that gives 1e-6."""
    from sklearn.linear_model import LogisticRegression

    from jaxent.sklearn import MaxEntClassifier

    X, y = classifiers.table(500_000, 54, 7)

    def fit(model):
        elapsed, _ = clock(lambda: model.fit(X, y) and None)
        return elapsed, classifiers.logistic_loss(X, y, classifiers.stacked(model), 1 / len(y))[0]

    jax.clear_caches()
    ours, best = fit(MaxEntClassifier())
    times = []
    for solver in classifiers.FIRST_ORDER:
        fits = (
            fit(LogisticRegression(solver=solver, tol=10.0**-n, max_iter=1000)) for n in range(3, 9)
        )
        times.append(next(elapsed for elapsed, loss in fits if loss <= best * (1 + 1e-6)))
    versus = f"{factor(min(times) / ours)} scikit-learn's {seconds(min(times))}"
    row("`MaxEntClassifier`, 500,000 × 54 × 7", versus, seconds(ours))


def main():
    jax.config.update("jax_enable_x64", True)
    print("| First call | | Time |\n|---|---|---|")
    features, w = sweeps.tilted(1000, 10, 4096)
    targets = sweeps.means(features, w)
    kernels(
        "A sweep over targets, 1,000 × 10", jax.vmap(sweeps.solution, (None, 0)), features, targets
    )
    kernels("One moment problem, 1,000 × 10", sweeps.solution, features, targets[0])
    kernels("A dense multinomial fit, 50,000 × 54 × 7", classify, *classifiers.table(50_000, 54, 7))
    kernels("Raking by `categorical`, 200,000 × 8", workloads.rake, *workloads.raking_data())
    lengths()
    estimator()
    tour = [sys.executable, "-m", "jaxent"]
    row("`python -m jaxent`", "", seconds(clock(lambda: subprocess.check_output(tour) and None)[0]))


if __name__ == "__main__":
    main()
