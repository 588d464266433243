"""Parses the command lines of `audit` and `harden`, whose short flags stand for config keys."""

import argparse
import re
from collections.abc import Sequence

from robust_vit_jax.cli.flags import FlagParser
from robust_vit_jax.errors import UserError

# Each flag has its key, the name of its value, and its help.
_SHARED = {
    "eps": ("threat.eps", "EPS", "the radius of the attack (default: 4/255 under linf)"),
    "norm": ("threat.norm", "NORM", "what measures a change: linf (default), l2 or l1"),
    "limit": ("eval.limit", "N", "test a random sample of N images (default: all)"),
    "size": ("data.image_size", "PIXELS", "the side of the model's input"),
    "classes": (
        "data.classes",
        "ORDER",
        "the order of the model's classes: sorted (torchvision), natural (timm), or a file with a "
        "name on each line",
    ),
}
SHORT = {
    "audit": _SHARED
    | {
        "architecture": (
            "model.architecture",
            "NAME",
            "what a bare file of weights is for, such as timm:mobilenetv3_large_100",
        ),
    },
    "harden": {
        "max-drop": ("max_drop", "POINTS", "the most natural accuracy to give up (default: any)"),
        "minutes": ("minutes", "N", "the time to size the training for (default: 12)"),
    }
    | _SHARED,
}
NORMALIZATIONS = "imagenet, none, or the mean and then the standard deviation, such as 0.5,0.5"
_WEIGHTS = "a work directory, a Hugging Face Hub name, a file or folder of weights"


def _parser(command: str) -> FlagParser:
    if command == "audit":
        parser = FlagParser(
            "robust-vit audit",
            "%(prog)s MODEL IMAGES [FLAG ...] [--config.KEY=VALUE ...]",
            "Finds the smallest change that makes a model misread each of your images, and writes\n"
            "report.html. It asks for any flag that the model leaves open.",
        )
        meaning = f"{_WEIGHTS}, FILE.onnx, or FILE.py:FUNCTION, which returns a model"
        parser.add_argument("model", metavar="MODEL", help=meaning)
    else:
        parser = FlagParser(
            "robust-vit harden",
            "%(prog)s IMAGES [--from MODEL] [FLAG ...] [--config.KEY=VALUE ...]",
            "Trains a robust model on your images, reports it beside the undefended one, and\n"
            "exports it. The same command resumes an interrupted run.",
        )
        meaning = f"your own model or a backbone (default: DINOv2): {_WEIGHTS}"
        parser.add_argument("--from", dest="model", metavar="MODEL", help=meaning)
    flag = parser.add_argument
    flag("images", metavar="IMAGES", help="a folder of class folders, a table, or parquet files")
    for name, (_, value, meaning) in SHORT[command].items():
        flag(f"--{name}", dest=name, metavar=value, help=meaning)
    flag("--normalize", metavar="HOW", help=f"the model's normalisation: {NORMALIZATIONS}")
    flag("--workdir", metavar="DIR", help="the folder for the results (default: one in runs/)")
    flag(
        "--require",
        metavar="FIGURES",
        action="append",
        default=[],
        help='exit with status 3 unless these hold, such as "robust>=30,natural>=75,radius>=1/255"',
    )
    return parser


def parse_short_flags(command: str, arguments: Sequence[str]) -> argparse.Namespace:
    """Returns the flags. Their `overrides` holds each config key that they set, as text."""
    known, rest = _parser(command).parse_known_args(arguments)
    from robust_vit_jax.cli.config_flags import parse_overrides

    given = {key: vars(known)[flag] for flag, (key, _, _) in SHORT[command].items()}
    given |= {"model.pretrained": known.model, "data.dir": known.images}
    if known.normalize is not None:
        given["data.mean"], given["data.std"] = _normalization(known.normalize)
    given = {key: value for key, value in given.items() if value is not None}
    auditing = command == "audit"
    if extra := [word for word in rest[:1] if not word.startswith("-")]:
        before, model = (
            ("MODEL and IMAGES", "") if auditing else ("IMAGES", ", a model after --from")
        )
        raise UserError(
            f"{extra[0]!r} follows {before}. Give one folder that holds all the images{model}, "
            "and put quotes around a value that has spaces."
        )
    flags = [*SHORT[command], "normalize", "workdir", "require", *([] if auditing else ["from"])]
    overrides = parse_overrides(rest, flags)
    if twice := sorted(given.keys() & overrides.keys()):
        raise UserError(f"Another argument sets --config.{twice[0]} too. Leave out one of them.")
    if "" in (known.model, known.images):
        raise UserError("MODEL or IMAGES is empty. Give both. See --help.")
    return argparse.Namespace(**vars(known), command=command, overrides=given | overrides)


def _normalization(text: str) -> list[str]:
    """Returns the values of `data.mean` and `data.std`."""
    from robust_vit_jax.models.preprocessing import IMAGENET

    named = {"imagenet": str(IMAGENET), "none": "0,1"}
    numbers = re.findall(r"[^\s,;:()\[\]]+", named.get(text.strip().lower(), text))
    if len(numbers) not in (2, 6):
        raise UserError(
            f"--normalize is {text!r}. Give {NORMALIZATIONS}, or three of each for the channels."
        )
    half = len(numbers) // 2
    return [",".join(numbers[:half]), ",".join(numbers[half:])]
