"""The ablation of Mo et al. (2022) on CIFAR-10: gradient clipping, ARD and PRM, over three seeds.

    python benchmarks/ablation.py --scale cpu [--data FOLDER] [--jobs 2] [--out runs/ablation]

Each model starts from pretrained weights: at the paper's scale from ImageNet, and below it from a
short natural training on the same images. The same command resumes.
"""

import argparse
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from robust_vit_jax import UserError
from robust_vit_jax.storage.files import as_workdir

Keys = dict[str, Any]
SEEDS = (0, 1, 2)
_PLAIN = {"warmup.ard": False, "warmup.prm": False}
_NO_CLIPPING = {**_PLAIN, "optimizer.clip_norm": 0}
# The name of each row, its model, and what it changes in the paper's recipe.
ROWS: dict[str, tuple[str, Keys]] = {
    "ViT, no clipping": ("vit", _NO_CLIPPING),
    "ViT, clipping": ("vit", _PLAIN),
    "ViT, clipping + ARD": ("vit", {"warmup.prm": False}),
    "ViT, clipping + PRM": ("vit", {"warmup.ard": False}),
    "ViT, clipping + ARD + PRM": ("vit", {}),
    "CNN, no clipping": ("cnn", _NO_CLIPPING),
    "CNN, clipping": ("cnn", _PLAIN),
}
CONFIGS = {"vit": "configs/cifar_deit.py", "cnn": "configs/cifar_resnet50.py"}


class Scale(NamedTuple):
    models: dict[str, Keys]
    training: Keys
    pretraining: Keys | None = None


_SMALL = {
    "vit": {"model.name": "vit", "model.patch_size": 8, "model.width": 64, "model.depth": 4},
    "cnn": {"model.name": "resnet18", "model.width": 16, "model.stages": "1,1,1,1"}
    | {"model.stem": "imagenet"},
}
_NATURAL = {
    "method": "natural",
    "model.pretrained": "",
    "optimizer.name": "adamw",
    "optimizer.lr": 0.002,
    "optimizer.weight_decay": 0.05,
    "optimizer.schedule": "cosine",
    "optimizer.warmup_epochs": 0.5,
    "eval.attacks": "",
}
# Models this small underfit, and the paper's crops, Mixup and CutMix only slow them down.
_FEW_IMAGES = {"data.train_limit": 9000, "data.crop_padding": 0, "mix.prob": 0}
SCALES = {
    "smoke": Scale(
        _SMALL,
        {"data.train_limit": 300, "epochs": 2, "warmup.epochs": 1, "attack.steps": 1}
        | {"log_every": 2, "eval.limit": 32, "eval.attacks": "pgd20"},
        {**_NATURAL, "data.train_limit": 300, "epochs": 1},
    ),
    "cpu": Scale(
        _SMALL,
        {**_FEW_IMAGES, "epochs": 8, "warmup.epochs": 2, "optimizer.lr_drops": "6,7"}
        | {"attack.steps": 3, "attack.step_size": "4/255", "log_every": 10}
        | {"eval.limit": 2000, "eval.step_size": "2/255", "eval.attacks": "pgd20,autoattack_fast"},
        {**_NATURAL, **_FEW_IMAGES, "epochs": 10},
    ),
    "paper": Scale(
        {"vit": {}, "cnn": {"model.name": "resnet18", "model.pretrained": "timm/resnet18.a1_in1k"}},
        {},
    ),
}
# The held-out images draw the curves. As in the paper, the last epoch is the one reported.
_HELD_OUT = {"data.holdout": 0.05, "eval.checkpoint": "last"}
_FAILED = threading.Event()


def say(line: str) -> None:
    print(f"{line}\n", end="", file=sys.stderr, flush=True)  # In one write, among threads.


def run(workdir: Path, *arguments: str) -> None:
    """Runs the program on `workdir`, with its output in a file beside that."""
    command = [sys.executable, "-m", "robust_vit_jax.main", f"--workdir={workdir}", *arguments]
    log = workdir.with_suffix(".log")
    if _FAILED.is_set():
        sys.exit(1)
    say(f"Running {workdir.name}; see {log}")
    with log.open("a") as file:
        status = subprocess.call(command, stdout=file, stderr=file)
    if status:
        reason = "".join(log.read_text(errors="replace").splitlines()[-1:])
        say(f"{workdir.name} stopped with status {status}. {reason}")
        if "Training diverged" not in reason:  # That is a result, which the table shows as a gap.
            _FAILED.set()
            sys.exit(1)


def train(model: str, workdir: Path, keys: Keys) -> None:
    flags = (f"--config.{key}={value}" for key, value in (_HELD_OUT | keys).items())
    run(workdir, f"--config={CONFIGS[model]}", *flags)


def pretrain(model: str, workdir: Path, keys: Keys) -> Path:
    train(model, workdir, keys)
    run(workdir, "--mode=export")
    return workdir / "export"


def side_by_side(jobs: int) -> ThreadPoolExecutor:
    """Gives each job its own share of the cores. Small models gain little from a second one."""
    if jobs == 1:
        return ThreadPoolExecutor(1)
    cores = sorted(os.sched_getaffinity(0))
    shares = [cores[job::jobs] for job in range(jobs)]
    os.environ["JAX_NUM_CPU_DEVICES"] = "1"
    return ThreadPoolExecutor(jobs, initializer=lambda: os.sched_setaffinity(0, shares.pop()))


def study(
    scale: Scale, data: Keys, seeds: list[int], out: Path, pool: ThreadPoolExecutor
) -> list[str]:
    """Trains every run, and returns them as `NAME=WORKDIR`."""
    starts = {model: keys | data for model, keys in scale.models.items()}
    exports = {
        model: pool.submit(pretrain, model, out / f"{model}_natural", keys | scale.pretraining)
        for model, keys in starts.items()
        if scale.pretraining
    }

    def fine_tune(model: str, workdir: Path, changes: Keys) -> None:
        weights = {"model.pretrained": exports[model].result()} if exports else {}
        train(model, workdir, starts[model] | weights | scale.training | changes)

    runs = {}
    for seed in dict.fromkeys(seeds):
        for name, (model, changes) in ROWS.items():
            workdir = out / re.sub(r"\W+", "_", f"{name.lower()} {seed}")
            keys = changes | {"seed": seed}
            runs[f"{name}={workdir}"] = pool.submit(fine_tune, model, workdir, keys)
    for started in runs.values():
        started.result()
    return list(runs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--scale", choices=SCALES, required=True)
    parser.add_argument(
        "--data", help="CIFAR-10 as train/CLASS/ and test/CLASS/; TFDS's by default"
    )
    parser.add_argument("--out", default="runs/ablation")
    parser.add_argument("--seeds", type=int, nargs="+", default=SEEDS)
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, on a CPU under Linux")
    options = parser.parse_args()
    most = len(os.sched_getaffinity(0)) if sys.platform == "linux" else 1
    if not 1 <= options.jobs <= most:
        parser.error(f"each job needs a core of its own. Give --jobs from 1 to {most}.")
    try:
        out = as_workdir(os.path.join(options.out, options.scale))
    except UserError as error:
        parser.error(str(error))
    out.mkdir(parents=True, exist_ok=True)
    data = {"data.name": "folder", "data.dir": options.data} if options.data else {}

    pool = side_by_side(options.jobs)
    try:
        runs = study(SCALES[options.scale], data, options.seeds, out, pool)
    except KeyboardInterrupt:
        say("Interrupted. The runs are saving, and the same command resumes them.")
        sys.exit(130)
    finally:
        pool.shutdown(cancel_futures=True)
    compare = [sys.executable, "-m", "robust_vit_jax.compare", *runs, f"--out={out / 'results'}"]
    sys.exit(subprocess.call(compare))


if __name__ == "__main__":
    main()
