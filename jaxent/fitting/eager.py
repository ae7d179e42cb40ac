"""A solve of concrete data: padded so that its program is reused, and in bursts that can stop."""

import dataclasses
import functools
import time

import jax
import numpy as np

from jaxent._packed import Packed
from jaxent.fitting.fit import Options, Task, burst, conclude, long_burst
from jaxent.fitting.solution import Solution
from jaxent.solvers.loop import DRAFT, EXACT, History

_SECONDS = 1.0  # Python sees Ctrl-C only between compiled calls


@functools.lru_cache(maxsize=64)
def _kept_blank(options: Options, size: int) -> Packed:
    """Making a search and handing it to JAX takes as long as a tiny solve."""
    return jax.device_put(options.blank(size))


def fit_in_bursts(options: Options, task: Task) -> Solution:
    problem, unpad = task.problem.padded()
    task = task._replace(problem=problem)
    # The exact passes of a large problem are compiled only if the rough ones leave it unsettled.
    length, status = 1.0, DRAFT
    many = options.method.takes_many_steps
    with jax.enable_x64(True):
        small = problem.size <= 32 and not many
        state = (_kept_blank if small else Options.blank)(options, problem.size)
        task = jax.device_put(task) if many else task
        while status < 0:
            start = time.perf_counter()
            if many:
                reached, state = long_burst(options, status != EXACT, task, state, length)
            else:
                solution, state = burst(options, status != EXACT, task, state, length)
            status = int(np.asarray(reached if many else solution.status))
            # A burst that compiled took long, and the next few make up for it.
            length *= min(max((1 + 2 * many) * _SECONDS / (time.perf_counter() - start), 0.5), 4)
        solution = conclude(task, state) if many else solution
    if unpad is not None:
        solution = dataclasses.replace(solution, probs=unpad(solution.probs))
    if solution.history is not None:
        taken = slice(int(solution.steps) + 1)
        history = History(*(np.asarray(x)[taken] for x in jax.tree.leaves(solution.history)))
        solution = dataclasses.replace(solution, history=history)
    return solution
