"""The command line's flags."""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import NoReturn

from robust_vit_jax.config_keys import KEYS
from robust_vit_jax.errors import UserError, unknown
from robust_vit_jax.planning.gpus import GPUS

_MODES = ("train", "eval", "export", "check", "plan")


@dataclasses.dataclass(frozen=True)
class Flags:
    config: str | None
    workdir: str | None
    mode: str
    overrides: dict[str, str]
    cluster: str
    processes: int | None
    process: int | None
    target: str | None
    devices: int | None


class FlagParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")


def parse_flags(arguments: Sequence[str]) -> Flags:
    keys = "\n".join(f"  {name:<27} {key.meaning}" for name, key in KEYS.items())
    parser = FlagParser(
        prog="robust-vit",
        usage="%(prog)s --config=FILE [--workdir=DIR] [--mode=MODE] [--config.KEY=VALUE ...]",
        description="Adversarial training and robustness evaluation for Vision Transformers.",
        epilog=f"config keys:\n{keys}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="such as configs/quickstart.py; by default the work directory's",
    )
    parser.add_argument(
        "--workdir",
        metavar="DIR",
        help="a folder or gs://BUCKET/FOLDER; runs/ and the config's name by default",
    )
    parser.add_argument(
        "--mode",
        default="train",
        help="train (the default) trains or resumes, then evaluates; eval only evaluates; export "
        "writes the model for PyTorch to WORKDIR/export; check validates the config, data and "
        "weights; plan tells whether the run fits a GPU, and its least time there",
    )
    parser.add_argument(
        "--target", metavar="GPU", type=str.lower, help=f"with --mode=plan: {', '.join(GPUS)}"
    )
    parser.add_argument("--devices", type=int, metavar="N", help="how many of them; 1 by default")
    parser.add_argument(
        "--cluster",
        default="none",
        help="to run on several hosts: auto on Cloud TPU, GKE, Slurm or Open MPI; otherwise "
        "HOST:PORT of process 0",
    )
    parser.add_argument("--processes", type=int, metavar="N", help="with --cluster=HOST:PORT")
    parser.add_argument("--process", type=int, metavar="I", help="this one's number, from 0")
    known, rest = parser.parse_known_args(arguments)
    if known.mode not in _MODES:
        raise unknown("mode", known.mode, _MODES)
    _check_target(known.mode, known.target, known.devices)
    return Flags(**vars(known), overrides=_overrides(rest))


def _check_target(mode: str, target: str | None, devices: int | None) -> None:
    if mode != "plan":
        if target is not None or devices is not None:
            raise UserError(
                "--target and --devices are for --mode=plan. A run takes all that JAX finds."
            )
    elif target is None:
        raise UserError(f"--mode=plan needs a GPU. Give --target, one of: {', '.join(GPUS)}.")
    elif target not in GPUS:
        raise unknown("target", target, GPUS)
    elif devices is not None and devices < 1:
        raise UserError(f"--devices is {devices}. Give 1 or more.")


def _overrides(arguments: list[str]) -> dict[str, str]:
    overrides = {}
    while arguments:
        flag, equals, value = arguments.pop(0).partition("=")
        if not flag.startswith("--config."):
            known = [
                "--config",
                "--workdir",
                "--mode",
                "--cluster",
                "--target",
                "--devices",
                *(f"--config.{name}" for name in KEYS),
            ]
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
