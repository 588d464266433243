"""The Vision Transformer (Dosovitskiy et al., 2021, arXiv 2010.11929), which DeiT also is."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from robust_vit_jax.models.layers import Attention, Dense, LayerNorm, Mlp, drop_gradient

small_normal = nn.initializers.normal(0.02)


class Block(nn.Module):
    heads: int
    hidden: int
    norm_eps: float
    precision: str
    class_token_only: bool = False

    @nn.compact
    def __call__(self, x: jax.Array, skip: jax.Array | None) -> tuple[jax.Array, None]:
        queries = tokens = LayerNorm(self.norm_eps, name="norm1")(x)
        if self.class_token_only:
            x, queries = x[:, :1], tokens[:, :1]
        attended = Attention(self.heads, self.precision, name="attention")(queries, tokens)
        x += attended if skip is None else drop_gradient(attended, skip)
        x += Mlp(self.hidden, self.precision, name="mlp")(LayerNorm(self.norm_eps, name="norm2")(x))
        return x, None


class ViT(nn.Module):
    """Maps float[batch, size, size, channels] and a skip vector bool[depth] to logits.

    The parameters of all blocks but the last are stacked under `blocks`: a scan over them compiles
    one block in place of `depth`. The last stands alone, since only its class token is read.
    """

    width: int
    depth: int
    heads: int
    mlp_ratio: float = 4.0
    patch_size: int = 16
    image_size: int = 224
    channels: int = 3
    num_classes: int = 1000
    norm_eps: float = 1e-6
    precision: str = "float32"

    @property
    def grid(self) -> int:
        """Patches along one side of the image."""
        return self.image_size // self.patch_size

    @nn.compact
    def __call__(self, images: jax.Array, skip: jax.Array | None = None) -> jax.Array:
        batch, grid, patch = len(images), self.grid, self.patch_size
        patches = images.reshape(batch, grid, patch, grid, patch, self.channels).swapaxes(2, 3)
        x = Dense(self.width, self.precision, name="embed")(patches.reshape(batch, grid**2, -1))
        class_token = self.param("class_token", small_normal, (self.width,))
        x = jnp.concatenate([jnp.broadcast_to(class_token, (batch, 1, self.width)), x], axis=1)
        x += self.param("positions", small_normal, (1 + grid**2, self.width))

        sizes = (self.heads, int(self.width * self.mlp_ratio), self.norm_eps, self.precision)
        early_skip, last_skip = (None, None) if skip is None else (skip[:-1], skip[-1])
        if self.depth > 1:
            x, _ = _stacked(Block, length=self.depth - 1)(*sizes, name="blocks")(x, early_skip)
        x, _ = Block(*sizes, class_token_only=True, name="last_block")(x, last_skip)

        x = LayerNorm(self.norm_eps, name="norm")(x[:, 0])
        # The head costs nothing, and TRADES compares logits that differ very little.
        return Dense(self.num_classes, "float32", small_normal, name="head")(x)


_stacked = functools.partial(nn.scan, variable_axes={"params": 0}, split_rngs={"params": True})
