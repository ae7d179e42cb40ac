"""A solve of concrete data: padded so that its program is reused, and in bursts that can stop."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxent._arrays import Array
from jaxent._packed import Packed
from jaxent.fitting.fit import Options, Task, burst, conclude, long_burst
from jaxent.fitting.solution import Solution
from jaxent.solvers.loop import DRAFT, EXACT, History

_SECONDS = 1.0  # Python sees Ctrl-C only between compiled calls


@functools.lru_cache(maxsize=64)
def _kept_blank(options: Options, size: int) -> Packed:
    """Making a search and handing it to JAX takes as long as a tiny solve."""
    return jax.device_put(options.blank(size))


def _paced(advance: Callable[[bool, float], Array], seconds: float) -> None:
    """Call `advance(rough, length)`, which gives the status, until there is a verdict.

    The exact passes of a large problem are compiled only if the rough ones leave it unsettled.
    """
    length, status = 1.0, DRAFT
    while status < 0:
        start = time.perf_counter()
        status = int(np.asarray(advance(status != EXACT, length)))
        # A burst that compiled took long, and the next few make up for it.
        length *= min(max(seconds / (time.perf_counter() - start), 0.5), 4)


def _in_few_steps(options: Options, task: Task) -> Solution:
    size = task.problem.size
    found: list[Any] = [None, (_kept_blank if size <= 32 else Options.blank)(options, size)]

    def advance(rough: bool, length: float) -> Array:
        found[:] = burst(options, rough, task, found[1], length)
        return found[0].status

    _paced(advance, _SECONDS)
    return found[0]


def _in_many_steps(options: Options, task: Task) -> Solution:
    task, state = jax.device_put(task), options.blank(task.problem.size)

    def advance(rough: bool, length: float) -> Array:
        nonlocal state
        # One exact step is as long as hundreds of the others.
        status, state = long_burst(options, rough, task, state, length if rough else 1e-9)
        return status

    _paced(advance, 3 * _SECONDS)  # each burst repeats a set-up that takes a step's time
    return conclude(task, state)


def fit_in_bursts(options: Options, task: Task) -> Solution:
    problem, unpad = task.problem.padded()
    in_place = options.method.takes_many_steps or problem.has_vast_probs
    run = _in_many_steps if in_place else _in_few_steps
    with jax.enable_x64(True):
        solution = run(options, task._replace(problem=problem))
    if unpad is not None:
        solution = dataclasses.replace(solution, probs=unpad(solution.probs))
    if solution.history is not None:
        taken = slice(int(solution.steps) + 1)
        history = History(*(np.asarray(x)[taken] for x in jax.tree.leaves(solution.history)))
        solution = dataclasses.replace(solution, history=history)
    return solution
