"""A stand-in for cuDNN's attention, which JAX 0.12 compiles only beside a real GPU.

It is an opaque kernel that reads and writes the same arrays, so the counts of the program hold.
"""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from robust_vit_jax.models.fused_attention import FusedAttention
from robust_vit_jax.models.network import Network
from robust_vit_jax.runtime.devices import replicated

# XLA then accepts a kernel that it does not know.
STAND_IN_OPTIONS = {"xla_gpu_mock_custom_calls": True}


@functools.cache
def compiles_cudnn_attention(mesh: Mesh) -> bool:
    x = jax.ShapeDtypeStruct((mesh.size, 2, 1, 8), jnp.bfloat16, sharding=replicated(mesh))
    attend = FusedAttention("cudnn", mesh.abstract_mesh)
    try:
        jax.jit(lambda x: attend(x, x, x, None, scale=1.0, length=2)).lower(x).compile()
    except jax.errors.JaxRuntimeError:
        return False
    return True


def with_stand_in(network: Network, mesh: Mesh) -> Network:
    """Returns the network with the stand-in in place of its fused attention. It cannot be run."""
    stand_in = _StandIn("cudnn", mesh.abstract_mesh)
    return network.clone(
        arithmetic=dataclasses.replace(network.arithmetic, fused_attention=stand_in)
    )


class _StandIn(FusedAttention):
    def kernel(self, *arrays: jax.Array | None, scale: float) -> jax.Array:
        return _attend(arrays)


@jax.custom_vjp
def _attend(arrays: Any) -> jax.Array:
    return _forward(arrays)[0]


def _forward(arrays: Any) -> tuple[jax.Array, Any]:
    q = arrays[0]
    log_sums = jax.ShapeDtypeStruct(q.shape[:-1], jnp.float32)
    output, log_sums = _opaque("attention", (q, log_sums), arrays)
    return output, (arrays, output, log_sums)


def _backward(saved: Any, cotangent: jax.Array) -> Any:
    *differentiable, _ = saved[0]  # The last is the number of real keys.
    return ((*_opaque("attention_backward", differentiable, (saved, cotangent)), None),)


_attend.defvjp(_forward, _backward)


def _opaque(name: str, results: Any, operands: Any) -> Any:
    """Returns arrays like `results`, from a kernel that reads all of `operands`."""
    leaves, structure = jax.tree.flatten(results)
    call = jax.ffi.ffi_call(f"stand_in_{name}", leaves)
    return jax.tree.unflatten(structure, call(*jax.tree.leaves(operands)))
