"""`jax.jit` for a library: it works in strict modes, is quick to compile, and forgets programs."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax

# A solver's program holds about 600 memory mappings, and Linux aborts a process at 65,530. So all
# programs are dropped once their sizes, a solver's being four, add up to this.
_MOST_SIZE = 256
_functions: list[Any] = []
_size = 0

_TINY = 2**10  # operations, which take less time than their dispatch
_UNOPTIMISED = {"xla_backend_optimization_level": 0}


@contextlib.contextmanager
def numpy_rules() -> Iterator[None]:
    """Broadcast and promote as NumPy does, whatever the caller asks of their own code."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def compiled(function: Callable, size: int = 1, **options: Any) -> Callable:
    @functools.wraps(function)
    def counted(*args: Any, **kwargs: Any) -> Any:
        global _size
        _size += size
        with numpy_rules():
            return function(*args, **kwargs)

    @functools.cache
    def jitted(tiny: bool) -> Any:
        asked = _UNOPTIMISED if tiny else {}
        _functions.append(made := jax.jit(counted, compiler_options=asked, **options))
        return made

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        global _size
        if _size > _MOST_SIZE:
            _size = 0
            for each in _functions:
                each.clear_cache()
        return jitted(_is_tiny(args))(*args, **kwargs)

    return call


def _is_tiny(arguments: tuple) -> bool:
    """An argument may state its `work`. A traced call is part of the caller's program."""
    work = sum(getattr(argument, "work", 0) for argument in arguments)
    for leaf in jax.tree.leaves(arguments):
        if isinstance(leaf, jax.core.Tracer):
            return False
        work = max(work, getattr(leaf, "size", 1))
    return work <= _TINY and not is_compiling()


_nothing = jax.jit(lambda: False)


def is_compiling() -> bool:
    """Whether a call is being traced by `jit` or the like, though its arguments be concrete."""
    return isinstance(_nothing(), jax.core.Tracer)
