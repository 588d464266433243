"""Every config key, with its default and meaning. The defaults are the paper's CIFAR-10 recipe."""

from collections.abc import Collection
from typing import Any, NamedTuple

from PIL import ImageColor

from robust_vit_jax.checkpoints import CHOICES
from robust_vit_jax.config_values import Parser, boolean, integer, number, or_auto, several, text
from robust_vit_jax.data.randaugment import MAX_MAGNITUDE
from robust_vit_jax.data.transforms import CROPS
from robust_vit_jax.errors import unknown
from robust_vit_jax.evaluation.attack_names import DEFAULT_ATTACKS, parse_attacks
from robust_vit_jax.models import resnet, vit
from robust_vit_jax.models.arithmetic import LAYOUTS, PRECISIONS
from robust_vit_jax.models.catalog import NETWORKS
from robust_vit_jax.models.custom import CUSTOM
from robust_vit_jax.threat import NORMS


class Key(NamedTuple):
    default: Any
    parse: Parser
    meaning: str


def _one_of(kind: str, options: Collection[str]) -> Parser:
    def parse(value: Any) -> str:
        if str(value).lower() not in options:
            raise unknown(kind, str(value), options)
        return str(value).lower()

    return parse


def _attacks(value: Any) -> str:
    """a list of attacks with commas"""
    return ",".join(parse_attacks(value))


def _colour(value: Any) -> str:
    """a colour, such as white or #808080"""
    return "#{:02x}{:02x}{:02x}".format(*ImageColor.getrgb(value)) if text(value) else ""


_SIDE = 8192  # pixels

# fmt: off
KEYS = {
    "seed": Key(0, integer(), "Seeds the weights, the order of the data and every draw."),
    "epochs": Key(40, integer(1), "An epoch is ⌊training images / batch_size⌋ steps."),
    "batch_size": Key(64, integer(1, 2**20), "Images in a step, over all devices."),
    "log_every": Key(50, integer(1), "Steps between lines of metrics.jsonl."),
    "checkpoint_minutes": Key(30.0, number(),
        "The longest time between checkpoints; 0 to save after epochs only."),
    "method": Key("at", _one_of("method", ("at", "trades", "mart", "natural")),
        "at, trades, mart or natural."),
    "beta": Key(6.0, number(), "β, the weight of the KL term in TRADES and MART."),
    "objective": Key("", text, "The name of a loss given in Python; rv.train sets it."),
    "label_smoothing": Key(0.0, number(0, 0.9),
        "The share of each label that the training loss spreads over all classes."),
    "ema_decay": Key(0.0, number(0, 1),
        "Of a moving average of the weights, which evaluation and export then use; 0 for none."),
    "precision": Key("auto", _one_of("precision", ("auto", *PRECISIONS)),
        "Of matmul operands in training: bfloat16, float32, or auto for the faster."),
    "layout": Key("auto", _one_of("layout", ("auto", *LAYOUTS)),
        "The form of the training step: cpu, accelerator, or auto for the device's."),
    "accumulation": Key(1, integer(1), "Takes each batch in this many parts, to save memory."),
    "remat": Key(False, boolean, "Recomputes each block in the backward pass, to save memory."),
    "shard_parameters": Key(False, boolean,
        "Divides weights and the optimiser's state among the devices, rather than copy them."),

    "model.name": Key("deit_tiny", _one_of("model name", (*NETWORKS, CUSTOM)),
        ", ".join(NETWORKS) + "."),
    "model.module": Key("", text, "Describes a Flax module given in Python; rv.train sets it."),
    "model.patch_size": Key(4, integer(0, _SIDE),
        "The side of a patch, in pixels; 0 for the weights' own. A ResNet has none."),
    "model.pretrained": Key("", text, "A Hugging Face Hub name, folder or file; empty for none."),
    "model.width": Key(0, integer(0, 2**16), "0 for the named model's."),
    "model.depth": Key(0, integer(0, 1000), "0 for the named model's."),
    "model.heads": Key(0, integer(), "0 for the named model's."),
    "model.mlp_ratio": Key(0.0, number(0, 1000), "0 for the named model's."),
    "model.stages": Key((), several(integer(1, 1000), 12),
        "Blocks in each stage of a Swin or a ResNet; empty for the named model's."),
    "model.window_size": Key(0, integer(0, 256),
        "A Swin's, in patches; 0 for the weights' own, or 7."),
    "model.stem": Key("auto", _one_of("stem", ("auto", *resnet.STEMS, *vit.STEMS)),
        "A ResNet's imagenet or cifar; a ViT's patch or conv; auto for the weights' or the first."),

    "data.name": Key("digits", text, "digits, folder, or the name of a TFDS dataset."),
    "data.dir": Key("", text, "The image folder, or TFDS's data directory."),
    "data.image_size": Key(32, integer(1, _SIDE), "The side of the square that the model sees."),
    "data.resize": Key("auto", _one_of("resize", ("auto", "square", "crop")),
        "square; crop, ImageNet's centre crop; or auto, as the weights say at their own size."),
    "data.interpolation": Key("auto", _one_of("interpolation", ("auto", "bilinear", "bicubic")),
        "bilinear, bicubic, or auto for that of data.resize."),
    "data.background": Key("", _colour,
        "The colour behind transparent pixels, such as white or #808080; empty to drop alpha."),
    "data.bit_depth": Key(16, integer(1, 16), "The bits that the data in 16-bit grey files uses."),
    "data.train_limit": Key(0, integer(), "Use a sample of this many training images; 0 for all."),
    "data.holdout": Key(0.1, number(0, 0.9),
        "The share of training images held out to choose the best checkpoint; 0 for none."),
    "data.split_seed": Key(0, integer(), "Seeds the splits and samples, which seed leaves alone."),
    "data.mean": Key((), several(number(0, 1)), "Per channel; empty for the weights' own, or 0.5."),
    "data.std": Key((), several(number(0.001, 1)), "The divisor after the mean, likewise."),
    "data.random_crop": Key("padded", _one_of("random crop", CROPS),
        "In training: padded, the paper's, or resized, ImageNet's."),
    "data.min_crop_area": Key(0.08, number(0.001, 1), "The least share that a resized crop keeps."),
    "data.crop_padding": Key(4, integer(0, _SIDE),
        "Pixels of zero padding before a padded crop."),
    "data.flip": Key(True, boolean, "Mirror half of the training images."),
    "data.randaugment_ops": Key(0, integer(0, 100),
        "RandAugment's operations per image; 0 for none."),
    "data.randaugment_magnitude": Key(9, integer(0, MAX_MAGNITUDE), "Their strength, up to 30."),
    "data.color_jitter": Key(0.0, number(0, 1),
        "How far brightness, contrast and saturation vary; 0 for not at all."),
    "data.erase_prob": Key(0.0, number(0, 1), "The chance that noise covers part of an image."),
    "data.extra_images": Key("", text,
        "More training images, as an .npz or class folders; empty for none."),
    "data.extra_share": Key(0.7, number(0, 1), "Their share of each batch."),
    "data.workers": Key("auto", or_auto(integer(0, 1024)),
        "Processes on each host that prepare batches; 0 for threads alone."),

    "mix.prob": Key(0.3, number(0, 1), "The chance that a batch is mixed, for at and natural."),
    "mix.mixup_alpha": Key(0.8, number(), "Mixup's α; 0 turns it off."),
    "mix.cutmix_alpha": Key(1.0, number(), "CutMix's α; 0 turns it off."),

    "threat.norm": Key("linf", _one_of("norm", NORMS), "linf or l2."),
    "threat.eps": Key(8 / 255, number(), "ε, for pixels in [0, 1]."),
    "attack.name": Key("pgd", _one_of("training attack", ("pgd", "apgd", "nfgsm")),
        "The training attack: pgd, apgd or nfgsm."),
    "attack.steps": Key(10, integer(1, 10_000), "N, its steps."),
    "attack.step_size": Key(2 / 255, number(),
        "α, the length of each. APGD and N-FGSM derive theirs from ε."),

    "warmup.epochs": Key(10.0, number(), "n_w, over which p falls from 1 to 0; 0 for no warm-up."),
    "warmup.ard": Key(True, boolean, "Attention Random Dropping."),
    "warmup.prm": Key(True, boolean, "Perturbation Random Masking."),
    "warmup.patch_size": Key(0, integer(),
        "The side of PRM's patches; 0 for a ViT's or ConViT's own, or else the paper's."),
    "warmup.draws": Key("paper", _one_of("draws", ("paper", "released")),
        "paper, or released to draw as the authors' code does."),
    "warmup.eps_epochs": Key(0.0, number(),
        "Over which ε and α grow from 0; 0 for no such warm-up."),

    "awp.gamma": Key(0.0, number(0, 1), "γ of adversarial weight perturbation; 0 for none."),
    "awp.after_epochs": Key(0.0, number(), "It starts once these epochs are complete."),

    "optimizer.name": Key("sgd", _one_of("optimizer", ("sgd", "adamw")), "sgd or adamw."),
    "optimizer.lr": Key(0.1, number(), "The learning rate, at its peak."),
    "optimizer.schedule": Key("drops", _one_of("schedule", ("drops", "cosine", "cyclic")),
        "How the rate falls: drops, cosine, or cyclic for a straight line."),
    "optimizer.warmup_epochs": Key(0.0, number(),
        "Over which the rate rises; 0 for none, or for half of a cyclic run."),
    "optimizer.final_lr": Key(0.0, number(), "Where a cosine or cyclic rate ends."),
    "optimizer.lr_drops": Key((35, 38), several(integer(1)),
        "With drops, the rate is divided by 10 once each of these numbers of epochs is complete."),
    "optimizer.momentum": Key(0.9, number(0, 1), "SGD's momentum, or AdamW's β₁."),
    "optimizer.beta2": Key(0.999, number(0, 0.999999), "AdamW's β₂."),
    "optimizer.weight_decay": Key(1e-4, number(),
        "SGD adds it to every clipped gradient. AdamW applies it to kernels, times the rate."),
    "optimizer.clip_norm": Key(1.0, number(), "The largest global gradient norm; 0 for no limit."),

    "eval.attacks": Key(",".join(DEFAULT_ATTACKS), _attacks,
        "Such as pgd20,cw20,pgd100,autoattack; empty for natural accuracy only."),
    "eval.limit": Key(0, integer(), "Evaluate a sample of this many test images; 0 for all."),
    "eval.subset": Key("", text, "A file that lists the test images to use, by name or by index."),
    "eval.curve": Key((), several(number()), "Radii at which to plot accuracy against ε."),
    "eval.save_adversarial": Key(False, boolean, "Write adversarial.npz."),
    "eval.step_size": Key(0.0, number(),
        "Of PGD and CW; 0 for attack.step_size if that is from ε/8 to ε/2, or else ε/4."),
    "eval.batch_size": Key(0, integer(),
        "The most at a time, over all devices; 0 for batch_size / accumulation."),
    "eval.checkpoint": Key("auto", _one_of("checkpoint", CHOICES),
        "best, last, or auto: best if images are held out."),
}
# fmt: on
