"""Parses the command line of `robust-vit`. It answers --help and --version without JAX."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

from robust_vit_jax import __version__
from robust_vit_jax.errors import UserError, unknown
from robust_vit_jax.exporting import FORMATS
from robust_vit_jax.planning.gpus import GPUS
from robust_vit_jax.runtime.console import show

_MODES = {
    "train": "trains or resumes, and then evaluates",
    "eval": "evaluates the run's model, or model.pretrained",
    "predict": "classifies --images",
    "export": "writes the model to WORKDIR/export",
    "check": "checks the config, the data and the weights",
    "plan": "tells whether the run fits the --target GPU, and its least time there",
}


class FlagParser(argparse.ArgumentParser):
    """A parser that has --version, takes no abbreviations, and raises a UserError for a mistake."""

    def __init__(self, prog: str, usage: str, description: str, epilog: str | None = None) -> None:
        super().__init__(prog, usage, description, epilog, allow_abbrev=False)
        self.formatter_class = argparse.RawDescriptionHelpFormatter
        self.add_argument("--version", action="version", version=f"%(prog)s {__version__}")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def _parser() -> FlagParser:
    parser = FlagParser(
        "robust-vit",
        "%(prog)s --config=FILE [--mode=MODE] [--config.KEY=VALUE ...]\n"
        "       %(prog)s audit MODEL IMAGES\n"
        "       %(prog)s harden IMAGES [--from MODEL]",
        "Adversarial training and robustness evaluation for Vision Transformers.\n"
        "For a model of your own, see %(prog)s audit --help and harden --help.",
        "\n".join(["modes:", *(f"  {mode:<8} {meaning}" for mode, meaning in _MODES.items())]),
    )
    flag = parser.add_argument
    flag("--keys", action="store_true", help="list each --config.KEY with its default, and exit")
    flag("--config", metavar="FILE", help="such as configs/quickstart.py (default: the saved one)")
    flag("--workdir", metavar="DIR", help="a folder or gs://BUCKET/FOLDER (default: runs/CONFIG)")
    flag("--mode", default="train", help="one of the modes below (default: train)")
    flag("--images", metavar="PATH", help="to predict: an image, or a folder of images")
    flag("--format", type=str.lower, help="to export: pytorch (default), or onnx to add model.onnx")
    flag("--target", metavar="GPU", type=str.lower, help=f"to plan: {', '.join(GPUS)}")
    flag("--devices", type=int, metavar="N", help="to plan: the number of those GPUs (default: 1)")
    flag(
        "--cluster",
        default="none",
        help="for several hosts: auto on Cloud TPU, GKE, Slurm or Open MPI, or else HOST:PORT of "
        "process 0 (default: none)",
    )
    flag("--processes", type=int, metavar="N", help="with HOST:PORT: the number of processes")
    flag("--process", type=int, metavar="I", help="with HOST:PORT: this process, from 0 to N − 1")
    return parser


def parse_flags(arguments: Sequence[str]) -> argparse.Namespace:
    """Returns the checked flags. Their `overrides` holds the --config.KEY values, as text."""
    known, rest = _parser().parse_known_args(arguments)
    if known.mode not in _MODES:
        raise unknown("mode", known.mode, _MODES)
    _check_target(known.mode, known.target, known.devices)
    _check_files(known)
    from robust_vit_jax.cli.config_flags import describe_keys, parse_overrides

    if known.keys:
        show(describe_keys(), sys.stdout)
        sys.exit(0)
    return argparse.Namespace(**vars(known), overrides=parse_overrides(rest, vars(known)))


def _check_files(flags: argparse.Namespace) -> None:
    if flags.mode == "predict" and not flags.images:
        raise UserError("--mode=predict needs images. Give --images, a file or a folder.")
    if flags.mode == "predict" and flags.cluster != "none":
        raise UserError("--mode=predict runs in one process. Leave out --cluster.")
    for flag, mode in (("images", "predict"), ("format", "export")):
        if getattr(flags, flag) is not None and flags.mode != mode:
            raise UserError(
                f"--{flag} is for --mode={mode}. Give that mode, or leave the flag out."
            )
    if flags.format not in (None, *FORMATS):
        raise unknown("format", flags.format, FORMATS)


def _check_target(mode: str, target: str | None, devices: int | None) -> None:
    if mode != "plan":
        if target is not None or devices is not None:
            raise UserError("--target and --devices are for --mode=plan. Runs use every device.")
    elif target is None:
        raise UserError(f"--mode=plan needs a GPU. Give --target, one of: {', '.join(GPUS)}.")
    elif target not in GPUS:
        raise unknown("target", target, GPUS)
    elif devices is not None and devices < 1:
        raise UserError(f"--devices is {devices}. Give 1 or more.")
