"""`jax.jit` for a library: it works in JAX's strict modes, and forgets old programs."""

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

    _functions.append(jitted := jax.jit(counted, **options))

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        global _size
        if _size > _MOST_SIZE:
            _size = 0
            for each in _functions:
                each.clear_cache()
        return jitted(*args, **kwargs)

    return call


_nothing = jax.jit(lambda: False)


def is_compiling() -> bool:
    """Whether a call is being traced by `jit` or the like, though its arguments be concrete."""
    return isinstance(_nothing(), jax.core.Tracer)
