"""The Swin Transformer (Liu et al., 2021, arXiv 2103.14030).

Any image size works. As in timm, a window shrinks to fit a smaller grid, and a grid is padded with
zeros if windows or patch merging do not divide it.
"""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from robust_vit_jax.errors import UserError
from robust_vit_jax.models.ard import call_with_ard
from robust_vit_jax.models.arithmetic import Arithmetic
from robust_vit_jax.models.attention import Attention
from robust_vit_jax.models.family import (
    TRANSFORMER_SETTINGS,
    Family,
    Pretrained,
    Sizes,
    unsupported,
)
from robust_vit_jax.models.layers import Dense, LayerNorm, Mlp, head, small_normal
from robust_vit_jax.models.network import Transformer, optional, staged_body
from robust_vit_jax.runtime.console import log

_TABLE = "layers.0.blocks.0.attn.relative_position_bias_table"


def _pad_to_multiple(x: jax.Array, multiple: int) -> jax.Array:
    extra = -x.shape[1] % multiple
    return jnp.pad(x, ((0, 0), (0, extra), (0, extra), (0, 0)))


def _to_windows(x: jax.Array, window: int) -> jax.Array:
    """Rearranges [batch, side, side, width] into [batch, window², windows, width]."""
    count, width = x.shape[1] // window, x.shape[-1]
    x = x.reshape(-1, count, window, count, window, width).transpose(0, 2, 4, 1, 3, 5)
    return x.reshape(-1, window**2, count**2, width)


def _from_windows(x: jax.Array, window: int, side: int) -> jax.Array:
    count, width = side // window, x.shape[-1]
    x = x.reshape(-1, window, window, count, count, width).transpose(0, 3, 1, 4, 2, 5)
    return x.reshape(-1, side, side, width)


def _seam_mask(side: int, window: int, shift: jax.Array) -> jax.Array:
    """Returns a float[windows, window², window²] mask between tokens that only the roll joined."""
    wrapped = jnp.arange(side) >= side - shift
    regions = _to_windows((2 * wrapped[:, None] + wrapped)[None, ..., None], window)[0, ..., 0].T
    return jnp.where(regions[:, :, None] == regions[:, None], 0.0, -100.0)


class WindowAttention(Attention):
    """Attention that adds to each score a learned bias for the offset between the two tokens."""

    def score_bias(self, tokens: int, mask: jax.Array | None) -> jax.Array:
        window = math.isqrt(tokens)
        span = 2 * window - 1
        table = self.param("position_table", small_normal, (span**2, self.heads))
        dy, dx = (axis[:, None] - axis + window - 1 for axis in divmod(np.arange(tokens), window))
        bias = table.T[:, dy * span + dx]
        return bias if mask is None else (mask[:, None] + bias).reshape(-1, tokens, tokens)


class Block(nn.Module):
    heads: int
    hidden: int
    window: int
    norm_eps: float
    arithmetic: Arithmetic

    @nn.compact
    def __call__(
        self, x: jax.Array, shift: jax.Array | None, kept: jax.Array | None, skip: jax.Array | None
    ) -> tuple[jax.Array, None]:
        """Transforms x[batch, side, side, width]. `kept` is one row of `_sample_drop_path`."""
        attended = self._attend(LayerNorm(self.norm_eps, name="norm1")(x), shift, skip)
        x += attended if kept is None else (attended * kept[0]).astype(x.dtype)
        mlp = Mlp(self.hidden, self.arithmetic, name="mlp")
        hidden = mlp(LayerNorm(self.norm_eps, name="norm2")(x))
        return x + (hidden if kept is None else (hidden * kept[1]).astype(x.dtype)), None

    def _attend(self, x: jax.Array, shift: jax.Array | None, skip: jax.Array | None) -> jax.Array:
        side, window = x.shape[1], self.window
        x = _pad_to_multiple(x if shift is None else jnp.roll(x, -shift, (1, 2)), window)
        mask = None if shift is None else _seam_mask(x.shape[1], window, shift)
        tokens = _to_windows(x, window)
        attention = WindowAttention(self.heads, self.arithmetic, name="attention")
        tokens = call_with_ard(attention, skip, tokens, tokens, mask)
        x = _from_windows(tokens, window, x.shape[1])[:, :side, :side]
        return x if shift is None else jnp.roll(x, shift, (1, 2))


class PatchMerging(nn.Module):
    norm_eps: float
    arithmetic: Arithmetic

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        x = _pad_to_multiple(x, 2)
        batch, half, width = len(x), x.shape[1] // 2, x.shape[-1]
        # Pretrained weights list the four neighbours column by column.
        x = x.reshape(batch, half, 2, half, 2, width).transpose(0, 1, 3, 4, 2, 5)
        x = LayerNorm(self.norm_eps, name="norm")(x.reshape(batch, half, half, 4 * width))
        return Dense(2 * width, self.arithmetic, use_bias=False, name="reduction")(x)


class Swin(Transformer):
    """A Swin Transformer, with the blocks of each stage stacked.

    `width` and `heads` are those of the first stage, and double at each later one. `drop_path` is
    the probability of stochastic depth in the last block, to which it rises from 0 in the first.
    """

    family = "swin"
    timm_norm_eps = 1e-5
    patch_size: int = 4
    stages: tuple[int, ...] = (2, 2, 6, 2)
    window_size: int = 7
    drop_path: float = 0.1
    norm_eps: float = optional(timm_norm_eps)

    @property
    def num_blocks(self) -> int:
        return sum(self.stages)

    @property
    def tokens(self) -> int:
        return math.ceil(self.grid**2 / 8)  # This lies between the second and third stages.

    @property
    def body(self) -> dict[str, int]:
        return staged_body("merge", self.stages)

    @property
    def pads_shifted_windows(self) -> bool:
        """Whether any stage has shifted windows that do not tile its grid."""
        sides = (-(-self.grid // 2**stage) for stage in range(len(self.stages)))
        return any(
            depth > 1 and side > self.window_size and side % self.window_size
            for side, depth in zip(sides, self.stages, strict=True)
        )

    @nn.compact
    def __call__(
        self, images: jax.Array, skip: jax.Array | None = None, train: bool = False
    ) -> jax.Array:
        x = Dense(self.width, self.arithmetic, name="embed")(self.patches(images))
        x = LayerNorm(self.norm_eps, name="embed_norm")(x).reshape(len(x), self.grid, self.grid, -1)
        kept = self._sample_drop_path() if train else None

        for stage, depth in enumerate(self.stages):
            if stage:
                x = PatchMerging(self.norm_eps, self.arithmetic, name=f"merge{stage}")(x)
            side, first = x.shape[1], sum(self.stages[:stage])
            window = min(self.window_size, side)
            # Every second block shifts its windows, unless one window covers the image.
            shifts = np.arange(depth) % 2 * (window // 2) if window < side else None
            per_block = [None if rows is None else rows[first:][:depth] for rows in (kept, skip)]
            sizes = (self.heads * 2**stage, int(x.shape[-1] * self.mlp_ratio), window)
            fields = (*sizes, self.norm_eps, self.arithmetic)
            x = self.through_blocks(f"stage{stage}", Block, fields, depth, x, shifts, *per_block)

        x = LayerNorm(self.norm_eps, name="norm")(x)
        return head(self.num_classes)(x.mean(axis=(1, 2), dtype=jnp.float32))

    def _sample_drop_path(self) -> jax.Array:
        """Returns stochastic depth's factor on each branch: float[blocks, 2, batch, 1, 1, 1]."""
        key, keep = self.make_rng("drop_path"), 1 - jnp.linspace(0, self.drop_path, self.num_blocks)

        def sample(row: jax.Array) -> jax.Array:
            kept = jax.random.bernoulli(jax.random.fold_in(key, row), keep, (2, len(keep)))
            return (kept / keep).T

        factors = jax.vmap(sample, out_axes=2)(self.get_variable("batch", "rows"))
        return factors[..., None, None, None]


def _read_sizes(weights: Pretrained, settings: dict[str, Any]) -> Sizes:
    tensors = weights.tensors
    if len(set(np.ravel(settings.get("window_size", 0)))) > 1:
        raise unsupported(f"{weights.title} has oblong windows")
    stages = range(weights.count_numbered(r"layers\."))
    return {
        "stages": tuple(weights.count_numbered(rf"layers\.{i}\.blocks\.") for i in stages),
        **weights.patch_embedding_sizes(),
        "mlp_ratio": weights.mlp_ratio("layers.0.blocks.0"),
        "heads": tensors[_TABLE].shape[1],
        "window_size": (math.isqrt(len(tensors[_TABLE])) + 1) // 2,
    }


def _check_import(
    weights: Pretrained, swin: Swin, found: Sizes, given: Sizes, keeps_head: bool
) -> None:
    """Checks that the weights do not depend on how the windows are padded.

    transformers and torchvision pad the tokens before they shift them, whereas timm and this
    network pad afterwards. torchvision also pads a small grid, for which we shrink the window.
    """
    if weights.layout == "timm" and not (weights.config or "norm_eps" in given):
        log.info("LayerNorm's ε: %g, as is usual in a Swin. norm_eps sets another.", swin.norm_eps)
    last_side = -(-swin.grid // 2 ** (len(swin.stages) - 1))
    shrinks = weights.layout == "torchvision" and last_side < swin.window_size
    if weights.layout == "timm" or not (swin.pads_shifted_windows or shrinks):
        return
    # At sizes other than their own, the weights are adapted in any case.
    own_side = found["image_size"] or (swin.side if keeps_head else None)
    trained = own_side, found["patch_size"], found["window_size"]
    if trained == (swin.side, swin.patch_size, swin.window_size):
        tile = swin.patch_size * swin.window_size * 2 ** (len(swin.stages) - 1)
        raise UserError(
            f"At {swin.side} pixels a side, windows of {swin.window_size} need padding, which "
            f"{weights.layout} places differently from our Swin, so {weights.source} would compute "
            f"another function. Choose an image size that whole windows tile, such as {tile}, or "
            "evaluate the model through rv.from_torch."
        )


def _timm_model(name: str, swin: Swin) -> tuple[str, Sizes]:
    name = name if name in FAMILY.networks else "swin_base"
    return f"{name}_patch4_window7_224", swin.timm_arguments | {
        "num_heads": [swin.heads * 2**stage for stage in range(len(swin.stages))],
        "depths": list(swin.stages),
        "window_size": swin.window_size,
    }


FAMILY = Family(
    title="Swin",
    networks={
        "swin_tiny": Swin(width=96, heads=3, stages=(2, 2, 6, 2)),
        "swin_small": Swin(width=96, heads=3, stages=(2, 2, 18, 2)),
        "swin_base": Swin(width=128, heads=4, stages=(2, 2, 18, 2)),
        "swin_large": Swin(width=192, heads=6, stages=(2, 2, 18, 2)),
    },
    markers=(_TABLE,),
    read_sizes=_read_sizes,
    timm_names=r"swin(_[a-z]+(_patch\d+_window\d+_\d+)?(_in22k)?|transformer)?",
    supported_settings={
        **TRANSFORMER_SETTINGS,
        "model_type": "swin",
        "global_pool": "avg",
        "norm_layer": "",
        "layer_norm_eps": "1e-05",
        "always_partition": "False",
    },
    name_rules=lambda network: (
        (r"^embed_norm", "patch_embed/norm"),
        (r"^stage(\d+)", r"layers/\1/blocks"),
        (r"^merge(\d+)", r"layers/\1/downsample"),
        (r"position_table", "relative_position_bias_table"),
        (r"^head", "head/fc"),
    ),
    head="head.fc",
    first_conv="patch_embed.proj",
    timm_model=_timm_model,
    adopted_fields=("norm_eps",),
    check_import=_check_import,
)
