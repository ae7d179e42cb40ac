"""Float64 arithmetic for traced float32 input, whatever JAX's x64 setting."""

from collections.abc import Callable
from typing import Any

import jax
from jax.custom_batching import custom_vmap


def widened(wide: Callable, narrow: Callable) -> Callable:
    """`wide`, which takes and gives float32 and needs x64 within, with the derivatives of `narrow`.

    A backward pass is built after the x64 scope has closed, so it cannot run through `wide`.
    """
    function = jax.custom_jvp(_scoped(wide))
    function.defjvp(lambda x, changes: (function(*x), jax.jvp(narrow, x, changes)[1]))
    return function


def _scoped(function: Callable) -> Callable:
    """`vmap` of a compiled function replays it outside the scope, unless a rule reopens that."""

    @custom_vmap
    def scoped(*arguments: Any) -> Any:
        with jax.enable_x64(True):
            return function(*arguments)

    @scoped.def_vmap
    def rule(size: int, batched: list, *arguments: Any) -> tuple[Any, Any]:
        axes = jax.tree.map(lambda is_batched: 0 if is_batched else None, tuple(batched))
        result = _scoped(jax.vmap(function, axes, axis_size=size))(*arguments)
        return result, jax.tree.map(lambda _: True, result)

    return lambda *arguments: scoped(*arguments)
