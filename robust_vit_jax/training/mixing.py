"""Mixup (Zhang et al., 2018, arXiv 1710.09412) and CutMix (Yun et al., 2019, arXiv 1905.04899)."""

import dataclasses

import jax
import jax.numpy as jnp


@dataclasses.dataclass(frozen=True)
class Mixing:
    """The settings of mixup and CutMix.

    A batch is mixed with probability `prob`. An α of 0 turns that method off, and if both are on,
    they are equally likely.
    """

    prob: float
    mixup_alpha: float
    cutmix_alpha: float

    @property
    def enabled(self) -> bool:
        return bool(self.prob and (self.mixup_alpha or self.cutmix_alpha))

    def sample(
        self, key: jax.Array, height: int, width: int, lam: jax.Array | None = None
    ) -> jax.Array:
        """Samples float[height, width, 1]: the weight of each pixel against its partner image's.

        `lam` is the result of `sample_lambda(key)`, if that was computed beforehand.
        """
        unmixed = jnp.ones((height, width, 1))
        if not self.enabled:
            return unmixed
        mix_key, kind_key, _, box_key = jax.random.split(key, 4)
        lam = self.sample_lambda(key) if lam is None else lam
        kept = jnp.where(self._uses_cutmix(kind_key), ~_box(box_key, height, width, 1 - lam), lam)
        return jnp.where(jax.random.bernoulli(mix_key, self.prob), kept, unmixed)

    def sample_lambda(self, key: jax.Array) -> jax.Array:
        """Samples λ from Beta(α, α). That takes rejection sampling, in loops of unknown length."""
        _, kind_key, lam_key, _ = jax.random.split(key, 4)
        alpha = jnp.where(self._uses_cutmix(kind_key), self.cutmix_alpha, self.mixup_alpha)
        return jax.random.beta(lam_key, alpha, alpha)

    def _uses_cutmix(self, key: jax.Array) -> jax.Array:
        probability = bool(self.cutmix_alpha) / (bool(self.cutmix_alpha) + bool(self.mixup_alpha))
        return jax.random.bernoulli(key, probability)


def mix(images: jax.Array, targets: jax.Array, kept: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Blends the batch with its reverse, and targets[batch, classes] in the same proportion."""
    lam = kept.mean()
    images = jnp.clip(kept * images + (1 - kept) * images[::-1], 0, 1)
    return images, lam * targets + (1 - lam) * targets[::-1]


def _box(key: jax.Array, height: int, width: int, area: jax.Array) -> jax.Array:
    """Samples bool[height, width, 1]: a box of that fraction of the area, cut off at the edges."""

    def span(key: jax.Array, size: int) -> jax.Array:
        side = (size * jnp.sqrt(area)).astype(int)
        offset = jnp.arange(size) - jax.random.randint(key, (), 0, size) + side // 2
        return (offset >= 0) & (offset < side)

    row_key, column_key = jax.random.split(key)
    return span(row_key, height)[:, None, None] & span(column_key, width)[None, :, None]
