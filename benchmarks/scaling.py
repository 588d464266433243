"""Prints `--mode=plan`'s figures for several configs, as a Markdown table.

    python benchmarks/scaling.py [CONFIG ...] [--target h100] [--devices 1] [--set KEY=VALUE ...]

Nothing is run, and no GPU is needed. Without arguments it takes every config of the paper.
"""

import argparse
from pathlib import Path

from ml_collections import ConfigDict

import robust_vit_jax as rv
from robust_vit_jax.config.resolve import resolve
from robust_vit_jax.experiment.plan import duration, figure, make_plan
from robust_vit_jax.planning.compiler import call_with_compiler
from robust_vit_jax.planning.gpus import GPUS, Gpu
from robust_vit_jax.runtime.memory import GIB

COLUMNS = (
    *("Config", "GiB, training", "GiB, evaluation", "TFLOP a step", "GB a step", "Kernels"),
    *("Run, from FLOPs", "Run, from bytes", "Report, from FLOPs"),
)


def cells(config: ConfigDict, gpu: Gpu, devices: int) -> list[str]:
    plan = make_plan(config, gpu, devices)
    step, run = plan.step, [plan.steps * seconds for seconds in plan.step.seconds(gpu)]
    sizes = step.memory / GIB, plan.evaluation.memory / GIB
    counts = step.flops / 1e12, step.traffic.bytes / 1e9, step.traffic.kernels
    return [*map(figure, sizes + counts), *map(duration, [*run, plan.evaluation_seconds[0]])]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("configs", nargs="*")
    parser.add_argument("--target", choices=GPUS, default="h100")
    parser.add_argument("--devices", type=int, default=1)
    parser.add_argument("--set", nargs="*", default=[], metavar="KEY=VALUE")
    options = parser.parse_args()
    overrides = dict(setting.split("=", 1) for setting in options.set)
    files = (Path(__file__).parents[1] / "configs").glob("[ci]*_*.py")
    of_the_paper = sorted(file for file in files if file.name != "cifar_dinov2.py")
    print(f"| {' | '.join(COLUMNS)} |\n|---|{'--:|' * (len(COLUMNS) - 1)}")
    for name in options.configs or of_the_paper:
        config = resolve(rv.load_config(str(name)), overrides)
        found = call_with_compiler(cells, config, GPUS[options.target], options.devices)
        print(f"| `{Path(name).name}` | {' | '.join(found)} |", flush=True)


if __name__ == "__main__":
    main()
