"""Mixup (Zhang et al., 2018, arXiv 1710.09412) and CutMix (Yun et al., 2019, arXiv 1905.04899)."""

import dataclasses

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class Mixing:
    """A batch is mixed with chance `prob`, by either kind whose α is not 0 with equal chance."""

    prob: float
    mixup_alpha: float
    cutmix_alpha: float

    @property
    def happens(self) -> bool:
        return bool(self.prob and (self.mixup_alpha or self.cutmix_alpha))

    def draw(
        self, key: jax.Array, height: int, width: int, share: jax.Array | None = None
    ) -> jax.Array:
        """float[height, width, 1]: the weight that each pixel keeps against its partner's.

        `share` is `draw_share(key)`, where that was drawn beforehand.
        """
        whole = jnp.ones((height, width, 1))
        if not self.happens:
            return whole
        mix_key, kind_key, _, box_key = jax.random.split(key, 4)
        share = self.draw_share(key) if share is None else share
        kept = jnp.where(self._cuts(kind_key), ~_box(box_key, height, width, 1 - share), share)
        return jnp.where(jax.random.bernoulli(mix_key, self.prob), kept, whole)

    def draw_share(self, key: jax.Array) -> jax.Array:
        """λ, from Beta(α, α). That is drawn by rejection, in loops of unknown length."""
        _, kind_key, share_key, _ = jax.random.split(key, 4)
        alpha = jnp.where(self._cuts(kind_key), self.cutmix_alpha, self.mixup_alpha)
        return jax.random.beta(share_key, alpha, alpha)

    def _cuts(self, key: jax.Array) -> jax.Array:
        chance = bool(self.cutmix_alpha) / (bool(self.cutmix_alpha) + bool(self.mixup_alpha))
        return jax.random.bernoulli(key, chance)


def mix(images: jax.Array, targets: jax.Array, kept: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Blends the batch with its reverse, and targets[batch, classes] in the same proportion."""
    share = kept.mean()
    images = jnp.clip(kept * images + (1 - kept) * images[::-1], 0, 1)
    return images, share * targets + (1 - share) * targets[::-1]


def _box(key: jax.Array, height: int, width: int, area: jax.Array) -> jax.Array:
    """bool[height, width, 1]: a box of that share of the area, less what falls off the edge."""

    def span(key: jax.Array, size: int) -> jax.Array:
        side = (size * jnp.sqrt(area)).astype(int)
        offset = jnp.arange(size) - jax.random.randint(key, (), 0, size) + side // 2
        return (offset >= 0) & (offset < side)

    row_key, column_key = jax.random.split(key)
    return span(row_key, height)[:, None, None] & span(column_key, width)[None, :, None]
