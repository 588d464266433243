"""cuDNN's attention with a bias, whose gradient is computed only if it is wanted.

JAX asks cuDNN for it in every backward pass, which sums a whole matrix of scores for each image and
head. An attack needs only the gradient of the images.
"""

import functools
import inspect
from typing import Any

import jax
import jax.numpy as jnp


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def biased_attention(scale: float, *inputs: jax.Array) -> jax.Array:
    """Takes q, k, v and a bias of four axes, as `jax.nn.dot_product_attention` does."""
    return _public(scale, *inputs)


def _public(scale: float, *inputs: jax.Array) -> jax.Array:
    return jax.nn.dot_product_attention(*inputs, scale=scale, implementation="cudnn")


def _with_constant_bias(scale: float, *inputs: jax.Array) -> Any:
    # Only this private function has the switch. If it changes, the attention guard will notice.
    from jax._src.cudnn import fused_attention_stablehlo as cudnn

    given: dict[str, Any] = dict(zip(("query", "key", "value", "bias"), inputs, strict=True))
    given |= {"variadic_args": (True, False), "scale": scale, "seed": 0, "dropout_rate": 0.0}
    given |= {"mask_type": cudnn.MaskType.NO_MASK, "layout": cudnn.AttentionLayout.BTNH.value}
    given |= {"cudnn_version": cudnn.check_cudnn_version(), "return_residual": False}
    given |= {"sliding_window_length": None, "score_mod": None, "score_mod_args": ()}
    attend, unused = cudnn._dot_product_attention, jnp.zeros(0, inputs[0].dtype)
    return attend(*(given.get(name, unused) for name in inspect.signature(attend).parameters))


def _forward(scale: float, *inputs: Any) -> Any:
    attend = _public if inputs[3].perturbed else _with_constant_bias
    return jax.vjp(functools.partial(attend, scale), *(x.value for x in inputs))


biased_attention.defvjp(_forward, lambda _, pull_back, g: pull_back(g), symbolic_zeros=True)
