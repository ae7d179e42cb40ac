"""A solve of concrete data: padded so that its program is reused, and in bursts that can stop."""

import dataclasses
import time

import jax
import numpy as np

from jaxent.fitting.fit import Options, Task, burst
from jaxent.fitting.solution import Solution
from jaxent.solvers.loop import EXACT, NEW, History

_SECONDS = 1.0  # Python sees Ctrl-C only between compiled calls


def fit_in_bursts(options: Options, task: Task) -> Solution:
    problem, unpad = task.problem.padded()
    task = task._replace(problem=problem)
    state = options.blank(problem.size)
    # The exact passes of a large problem are compiled only if the rough ones leave it unsettled.
    rough, length, status = True, 1.0, NEW
    with jax.enable_x64(True):
        while status < 0:
            start = time.perf_counter()
            solution, state = burst(options, rough, task, state, length)
            status = int(np.asarray(solution.status))
            rough &= not (status == EXACT and state.is_handed_on)
            # A burst that compiled took long, and the next few make up for it.
            length *= min(max(_SECONDS / (time.perf_counter() - start), 0.5), 4)
    if unpad is not None:
        solution = dataclasses.replace(solution, probs=unpad(solution.probs))
    if solution.history is not None:
        taken = slice(int(solution.steps) + 1)
        history = History(*(np.asarray(x)[taken] for x in jax.tree.leaves(solution.history)))
        solution = dataclasses.replace(solution, history=history)
    return solution
