"""Information measures and maximum-entropy models in JAX."""

from jaxent._arrays import Logits

__all__ = ["Logits"]
