"""Parses the command line of `robust-vit`."""

import argparse
import itertools
import textwrap
from collections.abc import Iterable, Sequence
from typing import NoReturn

from robust_vit_jax import __version__
from robust_vit_jax.config.keys import KEYS, format_value
from robust_vit_jax.errors import UserError, unknown
from robust_vit_jax.exporting import FORMATS
from robust_vit_jax.planning.gpus import GPUS

_MODES = ("train", "eval", "predict", "export", "check", "plan")


class FlagParser(argparse.ArgumentParser):
    """A parser that has --version, takes no abbreviations, and raises a UserError for a mistake."""

    def __init__(self, prog: str, usage: str, description: str, epilog: str | None = None) -> None:
        super().__init__(prog, usage, description, epilog, allow_abbrev=False)
        self.formatter_class = argparse.RawDescriptionHelpFormatter
        self.add_argument("--version", action="version", version=f"%(prog)s {__version__}")

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def _describe_keys() -> str:
    """Returns the part of --help that lists the config keys with their defaults."""
    lines = []
    for section, names in itertools.groupby(KEYS, lambda name: name.rpartition(".")[0]):
        lines.append(f"\n{section or 'general'} keys, with their defaults:")
        for name in names:
            lines.append(f"  --config.{name}={format_value(name, KEYS[name].default)}")
            lines.append(textwrap.indent(textwrap.fill(KEYS[name].meaning, 72), " " * 8))
    return "\n".join(lines).lstrip()


def parse_flags(arguments: Sequence[str]) -> argparse.Namespace:
    """Returns the checked flags. Their `overrides` holds the --config.KEY values, as text."""
    parser = FlagParser(
        "robust-vit",
        "%(prog)s --config=FILE [--workdir=DIR] [--mode=MODE] [--config.KEY=VALUE ...]",
        "Adversarial training and robustness evaluation for Vision Transformers.\n"
        "The config file overrides the defaults below, and --config.KEY overrides the file.",
        _describe_keys(),
    )
    run = parser.add_argument_group("what to run").add_argument
    run("--config", metavar="FILE", help="such as configs/quickstart.py (default: the saved one)")
    run("--workdir", metavar="DIR", help="a folder or gs://BUCKET/FOLDER (default: runs/CONFIG)")
    run(
        "--mode",
        default="train",
        help="train trains or resumes, then evaluates; eval only evaluates; predict classifies "
        "--images; export writes the model to WORKDIR/export; check validates the config, data and "
        "weights; plan tells whether the run fits a GPU, and its shortest possible time there "
        "(default: train)",
    )
    run("--images", metavar="PATH", help="with --mode=predict: an image, or a folder of images")
    run(
        "--format",
        type=str.lower,
        help="with --mode=export: pytorch, or onnx to add model.onnx (default: pytorch)",
    )
    plan = parser.add_argument_group("with --mode=plan").add_argument
    plan("--target", metavar="GPU", type=str.lower, help=f"the GPU: {', '.join(GPUS)}")
    plan("--devices", type=int, metavar="N", help="the number of those GPUs (default: 1)")
    hosts = parser.add_argument_group("on several hosts").add_argument
    hosts(
        "--cluster",
        default="none",
        help="auto on Cloud TPU, GKE, Slurm or Open MPI, or HOST:PORT of process 0 (default: none)",
    )
    hosts("--processes", type=int, metavar="N", help="the number of processes, with HOST:PORT")
    hosts("--process", type=int, metavar="I", help="this process's number, from 0 to N − 1")
    known, rest = parser.parse_known_args(arguments)
    if known.mode not in _MODES:
        raise unknown("mode", known.mode, _MODES)
    _check_target(known.mode, known.target, known.devices)
    _check_files(known)
    return argparse.Namespace(**vars(known), overrides=_overrides(rest, vars(known)))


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


def _overrides(arguments: list[str], flags: Iterable[str]) -> dict[str, str]:
    """Parses the arguments that argparse left over, which must all set config keys."""
    overrides = {}
    while arguments:
        flag, equals, value = arguments.pop(0).partition("=")
        if not flag.startswith("--config."):
            known = [*(f"--{name}" for name in flags), *(f"--config.{name}" for name in KEYS)]
            if f"--config.{flag.lstrip('-')}" in known:
                raise UserError(f"Unknown flag {flag!r}. Write --config.{flag.lstrip('-')}=VALUE.")
            raise UserError(f"{unknown('flag', flag, known)} See --help.")
        name = flag.removeprefix("--config.")
        if not equals:
            if arguments and not arguments[0].startswith("--"):
                value = arguments.pop(0)
            elif name in KEYS and not isinstance(KEYS[name].default, bool):
                raise UserError(f"{flag} has no value. Write {flag}=VALUE.")
            else:
                value = "true"
        overrides[name] = value
    return overrides
