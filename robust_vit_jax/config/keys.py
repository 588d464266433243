"""Every config key: its default, its parser, when it may change, and its meaning.

`--keys` and docs/keys.md are generated from this table. The defaults are the paper's recipe for
CIFAR-10.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from robust_vit_jax.attacks.precision import CHOICES as ATTACK_PRECISIONS
from robust_vit_jax.config import rules
from robust_vit_jax.config.code_files import as_reference
from robust_vit_jax.config.derived import NO_BUDGET, loss_depends_on_micro_batches
from robust_vit_jax.config.own_code import attack_entries, is_own_attack
from robust_vit_jax.config.parsers import (
    Parser,
    boolean,
    colour,
    integer,
    number,
    one_of,
    or_auto,
    several,
    text,
)
from robust_vit_jax.config.rules import Derived, unless_known
from robust_vit_jax.data.randaugment import MAX_MAGNITUDE
from robust_vit_jax.data.table import DATA_LAYOUTS
from robust_vit_jax.data.transforms import CROPS
from robust_vit_jax.errors import UserError, unknown
from robust_vit_jax.evaluation.attack_names import DEFAULT_ATTACKS, DEFAULT_CURVE_ATTACKS
from robust_vit_jax.models.arithmetic import LAYOUTS, PRECISIONS
from robust_vit_jax.models.catalog import AUTO, NETWORKS, all_choices
from robust_vit_jax.models.custom import CUSTOM
from robust_vit_jax.text import exact_length
from robust_vit_jax.threat import NORMS, format_threat, parse_threats
from robust_vit_jax.training.attacks import TRAINING_ATTACKS
from robust_vit_jax.training.objectives import OBJECTIVES


class Change(NamedTuple):
    """The rule for when a key may differ from the value that a work directory was started with."""

    description: str
    on_resume: Callable[[ConfigDict], bool]
    in_evaluation: Callable[[ConfigDict], bool] = lambda config: True


class Key(NamedTuple):
    """A config key's default, its parser, the rule for changing it, and its description."""

    default: Any
    parse: Parser
    change: Change
    meaning: str


FIXED = Change("No", lambda config: False, lambda config: False)
FREE = Change("Yes", lambda config: True)
TO_EVALUATE = Change("Only to evaluate", lambda config: False)
# Under the drops schedule, a longer run passes through the states of a shorter one.
_WITH_DROPS = Change(
    "With the drops schedule, or to evaluate", lambda config: config.optimizer.schedule == "drops"
)
# At another depth, a run would no longer recognise its training images.
_IF_UNSET = Change("From 0, to evaluate", FIXED.on_resume, lambda config: not config.data.bit_depth)
_IF_SAME_LOSS = Change(
    "Without BatchNorm, model.name=auto or your own code, or to evaluate",
    lambda config: not loss_depends_on_micro_batches(config),
)
CHECKPOINT_CHOICES = ("auto", "best", "last")
# What a run was allowed on its own images does not carry over to others.
PERMISSIONS = ("data.skip_files", "eval.allow_training_images")
_SPLITS = ("content", "position")
_SIDE = 8192  # The longest side of an image, in pixels.


def _word(field: str) -> Parser:
    return one_of(field, ("auto", *all_choices(field)))


def _name(value: Any) -> str:
    """a name"""
    return text(value).strip()


def _attacks(value: Any) -> str:
    """a list of attacks with commas"""
    return ",".join(map(str, attack_entries(value)))


def _objective(value: Any) -> str:
    """FILE.py:NAME. Give a function itself to rv.train, as objective="""
    return str(as_reference(text(value)) or text(value))


def _training_attack(value: Any) -> str:
    """a name or FILE.py:NAME. Give a function itself to rv.train, as attack="""
    name = _name(value)
    return name if is_own_attack(name) else one_of("training attack", TRAINING_ATTACKS)(name)


def _threats(value: Any) -> str:
    # The size of the images is another key, so `check_config` looks at the radii again.
    threats = parse_threats(value, 3 * _SIDE**2, "eval.threats")
    return ",".join(format_threat(threat.norm, float(threat.eps)) for threat in threats)


def format_value(key: str, value: Any) -> str:
    """Formats a key's value as it is written on the command line."""
    if key in ("threat.eps", "attack.step_size"):
        return exact_length(value)
    if isinstance(value, tuple):
        return ",".join(format_value(key, item) for item in value)
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return str(value).lower() if isinstance(value, bool) else str(value)


def parse_value(name: str, value: Any) -> Any:
    """Returns a value in its key's type, or raises a UserError that says what the key takes."""
    if name not in KEYS:
        # A key in the wrong section is a likelier mistake than a large misspelling.
        leaf = name.rpartition(".")[2]
        same_leaf = [key for key in KEYS if key.rpartition(".")[2] == leaf]
        if len(same_leaf) == 1:
            raise UserError(f"Unknown config key {name!r}. Did you mean {same_leaf[0]!r}?")
        raise UserError(f"{unknown('config key', name, KEYS)} --keys lists them.")
    parser = KEYS[name].parse
    try:
        return parser(value)
    except UserError as error:
        if parser is _threats:  # Its messages name the key.
            raise
        raise UserError(f"{name}: {error}") from error
    except (ValueError, TypeError) as error:
        raise UserError(f"{name} is {value!r}, but must be {parser.__doc__}.") from error


def changeable_keys(config: ConfigDict, *, training: bool) -> set[str]:
    """Returns the keys that may change in a work directory that was started with that config."""
    return {
        name
        for name, key in KEYS.items()
        if (key.change.on_resume if training else key.change.in_evaluation)(config)
    }


# fmt: off
KEYS = {
    "seed": Key(0, integer(), FIXED,
        "Seed of the initial weights, the order of the data and all other random samples."),
    "epochs": Key(40, integer(1), _WITH_DROPS,
        "Number of epochs, each of ⌊training images / batch_size⌋ steps, or min_epoch_steps."),
    "min_epoch_steps": Key(0, integer(0, 2**24), FIXED, "Fewest steps in an epoch. A training set "
        "that is too small for them is passed over several times in each epoch."),
    "minutes": Key(0.0, number(), FREE, "Time that a new run should train for on this hardware. It "
        "lowers data.image_size and min_epoch_steps, where a config file derives them. 0 is off."),
    "batch_size": Key(64, integer(1, 2**20), FIXED, "Images in a training step, over all devices."),
    "log_every": Key(50, integer(1), FREE, "Number of steps between two lines of metrics.jsonl."),
    "checkpoint_minutes": Key(30.0, number(), FREE,
        "Longest time between two checkpoints, in minutes. 0 saves only after each epoch."),
    "method": Key("at", one_of("method", OBJECTIVES), FIXED,
        f"Training method: {', '.join(OBJECTIVES)}. at is standard adversarial training."),
    "beta": Key(6.0, number(), FIXED, "Weight β of the KL divergence in TRADES and MART."),
    "max_drop": Key(NO_BUDGET, number(0, NO_BUDGET), FIXED, "Points of natural accuracy on held-out"
        " images that training may lose, against the model that it starts from. 100 is no limit."),
    "objective": Key("", _objective, FIXED,
        "A training loss of your own, as FILE.py:NAME. rv.train(objective=) also sets it."),
    "derived": Key((), several(_name), FREE,
        "The keys whose values the program chose, which a resumed run keeps. The program sets it."),
    "label_smoothing": Key(0.0, number(0, 0.9), FIXED,
        "Fraction of each label that the training loss spreads over all classes."),
    "ema_decay": Key(0.0, number(0, 1), FIXED, "Decay of the weights' exponential moving average "
        "(EMA), which evaluation and export then use. 0 turns it off."),
    "precision": Key("auto", one_of("precision", ("auto", *PRECISIONS)), FIXED,
        "Precision of matrix products in training: bfloat16, float32, or auto for the faster."),
    "layout": Key("auto", one_of("layout", ("auto", *LAYOUTS)), FREE,
        "The hardware that the training step is arranged for: cpu, accelerator or auto."),
    "accumulation": Key(1, integer(1), _IF_SAME_LOSS,
        "Number of micro-batches over which a batch's gradient is accumulated, to save memory."),
    "remat": Key(False, boolean, FREE,
        "Recomputes each block in the backward pass (gradient checkpointing), to save memory."),
    "shard_parameters": Key(False, boolean, FREE,
        "Shards the weights and the optimiser's state over the devices, instead of copying them."),

    "model.name": Key("deit_tiny", one_of("model name", (*NETWORKS, AUTO, CUSTOM)), FIXED,
        f"Architecture: auto for that of model.pretrained, or {', '.join(NETWORKS)}."),
    "model.module": Key("", text, FIXED, "Describes a Flax module from Python. rv.train sets it."),
    "model.patch_size": Key(Derived(rules.patch_size), integer(0, _SIDE), FIXED,
        "Side of a transformer's patches, in pixels. 0 uses that of the pretrained weights, or of "
        "model.name. The default is 4 only without such weights, for images of up to 64 pixels."),
    "model.pretrained": Key("", text, FIXED,
        "Pretrained weights: a Hugging Face Hub name, a folder, a work directory, or a file. "
        "FILE:ENTRY chooses among several networks in it. An evaluation also takes any timm or "
        "transformers classifier, FILE.onnx, and FILE.py:FUNCTION, which returns a model."),
    "model.architecture": Key("", _name, FIXED, "To evaluate a bare file of weights that none of "
        "our networks takes: timm:NAME or torchvision:NAME."),
    "model.new_head": Key(False, boolean, FIXED,
        "Replaces the pretrained weights' head even for the classes that it has."),
    "model.own_classes": Key(False, boolean, FIXED, "Keeps the order of the pretrained weights' "
        "classes in place of the dataset's, so that the trained model can replace them."),
    "model.probe": Key(False, boolean, FIXED,
        "Starts the head from a linear probe: a logistic regression on the frozen features."),
    "model.enlarged_size": Key(0, integer(0, _SIDE), FIXED, "Side to which the model enlarges its "
        "input, so that ε stays on data.image_size's pixels. 0 uses the weights' own, or none."),
    "model.width": Key(0, integer(0, 2**16), FIXED,
        "Embedding width. 0 uses the default of model.name."),
    "model.depth": Key(0, integer(0, 1000), FIXED,
        "Number of transformer blocks. 0 uses the default of model.name."),
    "model.heads": Key(0, integer(), FIXED,
        "Number of attention heads. 0 uses the default of model.name."),
    "model.mlp_ratio": Key(0.0, number(0, 1000), FIXED,
        "The MLP's hidden width over the embedding width. 0 uses the default of model.name."),
    "model.stages": Key((), several(integer(1, 1000), 12), FIXED,
        "Number of blocks in each stage of a Swin or a CNN. Empty uses those of model.name."),
    "model.window_size": Key(0, integer(0, 256), FIXED,
        "Side of a Swin's attention window, in patches. 0 uses the pretrained weights', or 7."),
    "model.stem": Key("auto", _word("stem"), FIXED, "First layers: imagenet, cifar or "
        "cifar_no_pool in a ResNet, patch or conv in a ViT or ConvNeXt. auto uses the weights'."),
    "model.activation": Key("auto", _word("activation"), FIXED, "Activation function: gelu or "
        "quick_gelu in a ViT, relu or swish in a WideResNet or PreActResNet."),
    "model.shortcut": Key("auto", _word("shortcut"), FIXED,
        "What a PreActResNet's shortcut convolves: the block's raw or activated input."),
    "model.pooling": Key("auto", _word("pooling"), FIXED,
        "What a ViT's head reads: the class token, the mean of the patches, or token_and_mean."),
    "model.norm_eps": Key(0.0, number(0, 1), FIXED,
        "LayerNorm's ε in a ViT or a Swin. 0 uses the weights', or that of model.name."),

    "data.name": Key("digits", text, FIXED, "Dataset: digits, folder, or a TFDS dataset's name."),
    # A fingerprint of the images stands in for this path, and for data.extra_images.
    "data.dir": Key("", text, FREE,
        "The folder of images, their table or parquet files, or the data directory of TFDS."),
    "data.layout": Key("auto", one_of("layout", DATA_LAYOUTS), FREE, "What gives the labels: "
        "auto, folders, table, parquet, or classes for folders of which none is a split."),
    "data.label_column": Key("", text, FREE,
        "Column of a table or parquet file that holds the labels. Empty finds it by a usual name."),
    "data.split_column": Key("", text, FREE,
        "Column that holds the splits, or none. Empty finds it by its name or its values."),
    "data.literal_labels": Key(False, boolean, FREE, "Takes every label in a column as a class: "
        "also NA, one that differs only in case, and one that has no training image."),
    "data.classes": Key("", text, FREE, "Order of the pretrained weights' classes: sorted "
        "(torchvision), natural (timm, and numbers), dataset, or a file with a name on each line."),
    "data.skip_files": Key(unless_known(False), boolean, FREE,
        "Goes on without files that have no label, and training images that cannot be read."),
    "data.image_size": Key(unless_known(32), integer(0, _SIDE), FIXED,
        "Side of the model's input, in pixels. 0 uses that of the pretrained weights, which is "
        "the default when they are used without training."),
    "data.resize": Key("auto", one_of("resize", ("auto", "square", "crop")), FIXED,
        "square resizes the whole image, and crop takes ImageNet's centre crop. auto follows "
        "pretrained weights that are used at their own size, and is square otherwise."),
    "data.resized_size": Key(0, integer(0, 2 * _SIDE), FIXED, "Side to which an image is resized "
        "before its centre crop. 0 follows data.resize, whose crop takes 224 of 256 pixels."),
    "data.interpolation": Key("auto", one_of("interpolation", ("auto", "bilinear", "bicubic")),
        FIXED, "Filter for resizing: bilinear, bicubic, or auto for that of data.resize."),
    "data.background": Key(unless_known("auto"), colour, FIXED,
        "Colour behind transparent pixels, such as #808080. auto is white, or black behind white "
        "ink. none drops the transparency. A run that starts from another's weights inherits it."),
    "data.bit_depth": Key(0, integer(0, 16), _IF_UNSET, "Number of bits that the pixels of "
        "16-bit files really use. 0 inherits it, or takes 16 and asks if an image is too dark."),
    "data.train_limit": Key(0, integer(), FIXED,
        "Uses a random sample of this many training images. 0 uses all."),
    "data.holdout": Key(0.1, number(0, 0.9), FIXED,
        "Fraction of the training images held out to choose the best checkpoint. A validation "
        "split beside a test split takes their place. 0 holds none, and trains on that split too."),
    "data.balanced": Key(False, boolean, FIXED,
        "Trains with balanced softmax, so that rare classes count as much as common ones."),
    "data.split_seed": Key(0, integer(), FIXED,
        "Seed of the data splits and subsets, so that they stay the same when seed changes."),
    "data.split_by": Key(Derived(rules.split_by), one_of("split", _SPLITS), FIXED,
        "What decides the side of an image in a split: its content, or for digits its position."),
    "data.mean": Key((), several(number(0, 1)), FIXED,
        "Mean of each channel, for normalisation. Empty uses the pretrained weights', or 0.5."),
    "data.std": Key((), several(number(0.001, 1)), FIXED,
        "Standard deviation of each channel. Empty uses the pretrained weights', or 0.5."),
    "data.random_crop": Key("padded", one_of("random crop", CROPS), FIXED,
        "Random crop in training: padded, as in the paper, or resized, as is usual for ImageNet."),
    "data.min_crop_area": Key(0.08, number(0.001, 1), FIXED,
        "Smallest fraction of an image's area that a resized crop keeps."),
    "data.crop_padding": Key(4, integer(0, _SIDE), FIXED,
        "Pixels of zero padding on each side, before a padded crop."),
    "data.flip": Key(True, boolean, FIXED, "Flips half of the training images horizontally."),
    "data.randaugment_ops": Key(0, integer(0, 100), FIXED,
        "Number of RandAugment operations on each image. 0 turns RandAugment off."),
    "data.randaugment_magnitude": Key(9, integer(0, MAX_MAGNITUDE), FIXED,
        f"Magnitude of RandAugment's operations, from 0 to {MAX_MAGNITUDE}."),
    "data.color_jitter": Key(0.0, number(0, 1), FIXED,
        "Largest relative change of brightness, contrast and saturation. 0 turns it off."),
    "data.erase_prob": Key(0.0, number(0, 1), FIXED,
        "Probability of random erasing, which covers part of an image with noise."),
    "data.extra_images": Key("", text, FREE,
        "Extra training images, such as generated ones, as an .npz file or class folders."),
    "data.extra_share": Key(0.7, number(0, 1), FIXED,
        "Fraction of each batch that is taken from data.extra_images."),
    "data.workers": Key("auto", or_auto(integer(0, 1024)), FREE,
        "Number of processes on each host that prepare batches. 0 uses threads alone."),

    "mix.prob": Key(0.3, number(0, 1), FIXED,
        "Probability that mixup or CutMix is applied to a batch. TRADES and MART never mix."),
    "mix.mixup_alpha": Key(0.8, number(), FIXED, "α of mixup's Beta(α, α). 0 turns mixup off."),
    "mix.cutmix_alpha": Key(1.0, number(), FIXED, "α of CutMix's Beta(α, α). 0 turns CutMix off."),

    "threat.norm": Key("linf", one_of("norm", NORMS), TO_EVALUATE,
        f"Norm that bounds the perturbation: {', '.join(NORMS)}."),
    "threat.eps": Key(Derived(rules.radius), number(), TO_EVALUATE,
        "Largest norm ε of a perturbation, for pixels in [0, 1]. Only linf has a default."),
    "attack.name": Key("pgd", _training_attack, FIXED, "Attack that makes the training examples: "
        f"{', '.join(TRAINING_ATTACKS)}, or your own as FILE.py:NAME."),
    "attack.steps": Key(Derived(rules.attack_steps), integer(1, 10_000), FIXED,
        "Number of steps of the training attack. The default is 1 for an attack of one step."),
    "attack.step_size": Key(Derived(rules.step_size), number(), FIXED, "Step size α of PGD "
        "in training. By default it is 2.5ε/steps, but from ε/4 to 1.25ε. "
        "Under L1, the steps add up to 4ε."),

    "warmup.epochs": Key(Derived(lambda config: config.epochs / 4), number(), FIXED,
        "Epochs over which the rate p of ARD and PRM falls from 1 to 0, by default a quarter of "
        "all. 0 turns the warm-up off."),
    "warmup.ard": Key(Derived(rules.has_attention), boolean, FIXED, "Attention Random "
        "Dropping: the attack's gradient skips the attention of random blocks. Off for a CNN."),
    "warmup.prm": Key(True, boolean, FIXED,
        "Perturbation Random Masking: each attack step first clears random patches of δ."),
    "warmup.patch_size": Key(0, integer(), FIXED, "Side of PRM's patches, in pixels. 0 uses a "
        "ViT's or ConViT's own patches; in other models 4, or 16 for images larger than 64."),
    "warmup.draws": Key("paper", one_of("draws", ("paper", "released")), FIXED,
        "Samples ARD and PRM as the paper says (paper), or as its authors' code does (released)."),
    "warmup.eps_epochs": Key(0.0, number(), FIXED,
        "Epochs over which ε and the step size rise from 0. 0 starts at their full values."),
    "warmup.eps_delay": Key(0.0, number(), FIXED,
        "Epochs for which ε stays at 0, before warmup.eps_epochs begin."),

    "awp.gamma": Key(0.0, number(0, 1), FIXED,
        "Relative size γ of the adversarial weight perturbation (AWP). 0 turns AWP off."),
    "awp.after_epochs": Key(0.0, number(), FIXED, "Number of epochs before AWP starts."),

    "optimizer.name": Key("sgd", one_of("optimizer", ("sgd", "adamw")), FIXED,
        "Optimiser: sgd, with momentum, or adamw."),
    "optimizer.lr": Key(Derived(rules.learning_rate), number(), FIXED,
        "Peak learning rate. For AdamW, the default is 0.001, or 0.0001 from pretrained weights."),
    "optimizer.relative_lr": Key(0.0, number(0, 1), FIXED, "Unless optimizer.lr is set, makes it "
        "this multiple of the initial kernels' median root mean square. 0 turns that off."),
    "optimizer.schedule": Key("drops", one_of("schedule", ("drops", "cosine", "cyclic")), FIXED,
        "Learning-rate schedule: drops (step decay), cosine, or cyclic (one triangular cycle)."),
    "optimizer.warmup_epochs": Key(0.0, number(), FIXED,
        "Epochs over which the learning rate rises. 0 means none, or half of a cyclic run."),
    "optimizer.final_lr": Key(0.0, number(), FIXED,
        "Learning rate at the end of a cosine or cyclic schedule."),
    "optimizer.lr_drops": Key(Derived(rules.lr_drops), several(number()), FIXED,
        "Epochs after each of which the drops schedule divides the learning rate by 10. By "
        "default they keep their share of the run."),
    "optimizer.momentum": Key(0.9, number(0, 1), FIXED, "Momentum of SGD, or β₁ of AdamW."),
    "optimizer.nesterov": Key(False, boolean, FIXED, "Gives SGD Nesterov momentum."),
    "optimizer.layer_decay": Key(1.0, number(0.01, 1), FIXED,
        "Layer-wise decay: each block's learning rate is this times that of the block after it."),
    "optimizer.freeze": Key((), several(_name), FIXED,
        "Parts that are not trained, such as stem,block1-8. backbone leaves a linear probe."),
    "optimizer.beta2": Key(0.999, number(0, 0.999999), FIXED, "β₂ of AdamW."),
    "optimizer.weight_decay": Key(1e-4, number(), FIXED,
        "Weight decay. SGD decays all parameters, after clipping. AdamW decays only the kernels."),
    "optimizer.clip_norm": Key(1.0, number(), FIXED,
        "Gradients are clipped to this global L2 norm. 0 turns clipping off."),

    "eval.attacks": Key(",".join(DEFAULT_ATTACKS), _attacks, FREE,
        "Attacks on the test set, such as pgd20,autoattack, or your own as FILE.py:NAME. Empty "
        "measures natural accuracy only."),
    "eval.threats": Key("", _threats, FREE,
        "Further threat models under which eval.attacks run, such as l2:0.5,l1:12."),
    "eval.limit": Key(0, integer(), FREE,
        "Evaluates a random sample of this many test images. 0 evaluates all."),
    "eval.allow_training_images": Key(unless_known(False), boolean, FREE,
        "Accepts a test set that holds images that the model was trained on, or may hold them."),
    "eval.subset": Key("", text, FREE, "A file that lists the test images, by name or by index."),
    "eval.curve": Key((), several(number()), FREE, "Values of ε at which accuracy is plotted."),
    "eval.curve_attacks": Key(",".join(DEFAULT_CURVE_ATTACKS), _attacks, FREE,
        "Attacks that run at each ε of eval.curve."),
    "eval.precision": Key("auto", one_of("precision", ATTACK_PRECISIONS), FREE,
        "Precision of the attacks' passes: float32, tensorfloat32, float16 or bfloat16. auto uses "
        "an accelerator's tensor cores. Verdicts are always float32."),
    "eval.save_adversarial": Key(False, boolean, FREE,
        "Writes the adversarial images to adversarial.npz."),
    "eval.step_size": Key(0.0, number(), FREE,
        "Step size of PGD and CW. 0 uses attack.step_size if that is ε/8 to ε/2, or else ε/4."),
    "eval.batch_size": Key(0, integer(), FREE, "Images to attack at a time, over all devices. A "
        "CPU, or a device short of memory, takes fewer. 0 uses batch_size / accumulation."),
    "eval.before": Key(False, boolean, TO_EVALUATE,
        "Keeps the model that training starts from, and reports it beside the trained one."),
    "eval.checkpoint": Key("auto", one_of("checkpoint", CHECKPOINT_CHOICES), FREE,
        "Checkpoint to evaluate and export: best, last, or auto for best if images are held out."),
}
# fmt: on
