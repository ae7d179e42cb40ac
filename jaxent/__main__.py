"""A tour of the library: `python -m jaxent`."""

import time
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import jax
import numpy as np

import jaxent
from jaxent import datasets


def five_values() -> str:
    probs = jaxent.solve(jaxent.moment_problem([1, 1, 0, 0, 0], 3 / 10)).probs
    fractions = ", ".join(str(Fraction(p).limit_denominator(1000)) for p in probs.tolist())
    return (
        "Five values, knowing only that P(A) + P(B) = 3/10\n"
        f"  The distribution of greatest entropy is {fractions}."
    )


def coin() -> str:
    problem = jaxent.moment_problem([0, 1], counts=[2, 8])
    solution = jaxent.solve(problem)
    lines = ["A coin with 8 heads in 10: the dual is the mean log-likelihood at every weight"]
    for weight in (-1.0, 0.0, solution.weights.item()):
        heads = np.asarray(jaxent.probs(weight, problem))[1]
        lines.append(
            f"  w = {weight:6.3f}   P(heads) = {heads:.3f}   "
            f"Ψ = {jaxent.dual(weight, problem):.6f}   "
            f"log-likelihood = {jaxent.log_likelihood(weight, problem):.6f}"
        )
    return "\n".join(lines) + "   (the maximum)"


def wolf_dice() -> str:
    features, counts = datasets.wolf_dice()
    fitted = counts.sum() * np.asarray(
        jaxent.solve(jaxent.moment_problem(features, counts=counts)).probs
    )

    def row(name: str, expected: np.ndarray) -> str:
        g_squared = 2 * counts @ np.log(counts / expected)
        return f"  {name:<12}{''.join(f'{n:7.0f}' for n in expected)}   G² = {g_squared:.1f}"

    rows = (
        row("observed", counts),
        row("fair die", np.full(6, counts.mean())),
        row("two moments", fitted),
    )
    return "\n".join([f"Wolf's {counts.sum():,} throws of a die", *rows])


def berkeley() -> str:
    counts = datasets.berkeley_admissions().reshape(12, 2)
    features = np.zeros((12, 2, 7))
    features[:, 0] = np.column_stack([np.repeat(np.eye(6), 2, axis=0), [1, 0] * 6])
    problem = jaxent.conditional_problem(features, counts)
    odds = np.exp(np.asarray(jaxent.solve(problem).weights)[-1])
    return (
        "Berkeley admissions: P(admitted | department, sex)\n"
        f"  Within a department, men's odds of admission are {odds:.3f} times women's.\n"
        f"{jaxent.verify(problem)}"
    )


FACES, MEANS = np.arange(1.0, 7.0), np.linspace(1.05, 5.95, 10_000)


@jax.jit
@jax.vmap
def loaded_dice(mean: jax.Array) -> jaxent.Solution:
    return jaxent.solve(jaxent.moment_problem(FACES, mean))


def sweep() -> str:
    start = time.perf_counter()
    solutions = jax.device_get(loaded_dice(MEANS))
    seconds = time.perf_counter() - start
    return (
        f"A sweep with jit(vmap(solve)): {len(MEANS):,} dice, each with its own mean\n"
        f"  {solutions.ok.sum():,} solved in {seconds * 1e3:.1f} ms, once compiled.\n"
        f"  The largest miss of a mean is {np.abs(solutions.probs @ FACES - MEANS).max():.0e}."
    )


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    # Nearly all of the time goes to compiling, which runs in parallel.
    with ThreadPoolExecutor() as pool:
        pool.submit(lambda: jax.block_until_ready(loaded_dice(MEANS)))
        for text in pool.map(lambda part: part(), (five_values, coin, wolf_dice, berkeley)):
            print(text, end="\n\n", flush=True)
    print(sweep())


if __name__ == "__main__":
    main()
