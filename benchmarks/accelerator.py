"""Checks and times the product on this machine's accelerator, offline, and writes Markdown.

    python benchmarks/accelerator.py [--out runs/accelerator.md] [--minutes 7.5] [--tiny]
        [--parts training vit_base resnet50]

In the part `training`, compiling is most of the work, so everything compiles at once, each in its
own process. The steps are timed afterwards, one at a time. Each other part times the attacks on
that model. The exit status is 1 if anything failed or ran out of time.
"""

import argparse
import contextlib
import importlib.util
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from train_step import Case, Contender

_SECONDS_FOR_TIMING = 60


class Work(NamedTuple):
    checks: dict[str, dict[str, Any]]  # a model's name, and its sizes
    quickstart: dict[str, Any]
    least_accuracy: tuple[float, float]  # natural, and under AutoAttack
    cases: list[Case]
    compiled: tuple[bool, ...]  # PyTorch's settings
    rounds: int
    attacked: dict[str, dict[str, Any]]  # a model's name, and its sizes
    attacked_images: int


FULL = Work(
    checks={
        "vit_base": {"depth": 3},
        "swin_tiny": {"stages": (2, 2)},
        "convit_tiny": {"depth": 4},
        "resnet18": {"image_size": 64},
        "dinov2_small_reg": {"depth": 3, "image_size": 32, "enlarged_size": 112},
        "convnext_tiny": {"stages": (1, 1, 1, 1), "image_size": 64},
        "dm_wrn_28_10": {"stages": (1, 1, 1)},
    },
    quickstart={},
    least_accuracy=(96, 86),  # Some two points below the worst seed on a CPU.
    cases=[
        Case("vit_base", 32, 4, 4, 64),
        Case("vit_base", 224, 16, 2, 128),
        Case("swin_tiny", 224, 4, 4, 64),
    ],
    compiled=(False, True),
    rounds=5,
    attacked={
        "vit_base": {"image_size": 224, "patch_size": 16, "num_classes": 1000},
        "resnet50": {"image_size": 224, "num_classes": 1000},
    },
    attacked_images=32,
)
TINY = Work(
    checks={"vit": {"image_size": 8, "patch_size": 2, "width": 16, "depth": 2}},
    quickstart={"epochs": 1, "warmup.epochs": 0, "model.depth": 1, "eval.limit": 4},
    least_accuracy=(0, 0),
    cases=[Case("deit_tiny", 32, 8, 2, 2)],
    compiled=(False,),
    rounds=2,
    attacked={
        "vit": {"image_size": 8, "patch_size": 4, "width": 16, "depth": 1, "num_classes": 10}
    },
    attacked_images=2,
)


class Page:
    """Each line goes to the console and to the file at once, so that a crash loses none."""

    def __init__(self, file: Path) -> None:
        file.parent.mkdir(parents=True, exist_ok=True)
        self._file, self.failed = file.open("a", encoding="utf-8"), False

    def write(self, text: str) -> None:
        for stream in (sys.stdout, self._file):
            print(text, file=stream, flush=True)

    def table(self, title: str, legend: str, *columns: str) -> None:
        self.write(f"\n## {title}\n\n{legend}\n")
        self.write(f"| {' | '.join(columns)} | Result |\n{'|---' * (len(columns) + 1)}|")
        self._width = len(columns)

    def row(self, cells: list[str], fault: str | None) -> None:
        self.failed |= fault is not None
        cells = cells + [""] * (self._width - len(cells))
        self.write(f"| {' | '.join(cells)} | {f'**{fault}**' if fault else 'fine'} |")


class Job:
    """Calls that a new process makes in the background."""

    def __init__(self, module: str, *calls: tuple[Any, ...]) -> None:
        self.process = Contender(module)
        self._last: Future[Any] = ThreadPoolExecutor(1).submit(
            lambda: [self.process(*call) for call in calls][-1]
        )

    def outcome(self, deadline: float) -> tuple[Any, str | None]:
        """What the last call gave, or else why it gave nothing."""
        try:
            return self._last.result(max(0, deadline - time.monotonic())), None
        except TimeoutError:
            self.process.kill()
            return None, "out of time: raise --minutes"
        except (EOFError, OSError):
            return None, "crashed: see the console"


def start_steps(case: Case, work: Work, platform: str, precision: str) -> dict[str, Job]:
    first_step = ("step", "at", 0.0)
    jobs = {"ours": Job("step_jax", ("set_up", *case[:4]), first_step)}
    if platform != "tpu" and importlib.util.find_spec("timm"):
        for compiled in work.compiled:
            name = f"PyTorch, {'compiled' if compiled else 'eager'}"
            jobs[name] = Job("step_torch", ("set_up", *case[:4], precision, compiled), first_step)
    return jobs


def write_checks(page: Page, jobs: dict[str, Job], deadline: float) -> None:
    page.table(
        "The fast path against the plain one",
        "Each pair is the error against float32, and what rounding the weights alone causes.",
        *("Model", "Precision", "Fused attention", "Attack's gradient, float16"),
        *("Input gradient", "Logits", "Weight gradient"),
    )
    for name, job in jobs.items():
        found, fault = job.outcome(deadline)
        cells, right = found or ([], False)
        page.row([f"`{name}`", *cells], fault or (None if right else "wrong"))
        job.process.kill()


def write_quickstart(page: Page, job: Job, least: tuple[float, float], deadline: float) -> None:
    legend = "Accuracy on the digits in percent, at ε = 0.1, in the accelerator's layout."
    page.table("The quickstart", legend, "Natural", "PGD-20", "AutoAttack")
    report, fault = job.outcome(deadline)
    found = (
        [report["accuracy"][name] for name in ("natural", "pgd20", "autoattack")] if report else []
    )
    if found and (found[0] < least[0] or found[2] < least[1]):
        fault = "less accurate than on a CPU"
    page.row([f"{accuracy:.2f}" for accuracy in found], fault)
    for warning in report["warnings"] if report else []:
        page.write(f"\nWarning: {warning}")
    job.process.kill()


def write_timings(
    page: Page, steps: dict[Case, dict[str, Job]], rounds: int, deadline: float
) -> None:
    page.table(
        "A PGD-10 training step after the warm-up",
        f"Medians of {rounds} alternating rounds. Speed is against PyTorch's best setting.",
        *("Model, size, batch", "Setting", "Images/s", "Range", "Speed", "Peak GiB"),
    )
    # Nothing is timed while anything else is running.
    faults = {job: job.outcome(deadline)[1] for jobs in steps.values() for job in jobs.values()}
    for case, jobs in steps.items():
        times: dict[str, list[float]] = {name: [] for name in jobs if not faults[jobs[name]]}
        for name in list(times) * rounds:
            times[name].append(jobs[name].process.seconds("at", 0.0))
        medians = {name: statistics.median(times[name]) for name in times}
        rivals = [medians.get(name) for name in jobs if name != "ours"]
        for name, job in jobs.items():
            cells = [f"`{case.model}`, {case.image_size}, {case.batch_size}", name]
            if seconds := medians.get(name):
                cells += [
                    f"{case.batch_size / seconds:,.1f}",
                    f"{(max(times[name]) - min(times[name])) / seconds:.0%}",
                    # The setting that is missing might have been the best.
                    f"{min(rivals) / seconds:.2f}×" if rivals and all(rivals) else "",
                    f"{job.process('peak_bytes') / 2**30:.1f}",
                ]
            page.row(cells, faults[job])
            job.process.kill()


def write_attacks(page: Page, name: str, work: Work, platform: str, deadline: float) -> None:
    page.table(
        f"AutoAttack on `{name}`",
        f"Seconds for one batch of {work.attacked_images} images that resist, with the default "
        "precision. Only a first call compiles. Speed is the second's, against pyautoattack.",
        *("Setting", "Ensemble", "First call", "Second call", "Speed"),
    )
    ensembles = {"standard": "autoattack", "adaptive": "autoattack_adaptive"}
    runs = [("native", version, ("ours", attack)) for version, attack in ensembles.items()]
    if platform != "tpu" and importlib.util.find_spec("pyautoattack"):
        runs += [("rv.from_torch", *run[1:]) for run in runs]
        runs.insert(0, ("pyautoattack", "standard", ("reference",)))
    reference = None
    for contender, version, call in runs:
        set_up = ("set_up", name, work.attacked[name], work.attacked_images, contender)
        job, cells = Job("attack_timing", set_up, call), [f"`{contender}`", f"`{version}`"]
        found, fault = job.outcome(deadline)
        job.process.kill()
        if found:
            accuracy, first, second = found
            reference = second if contender == "pyautoattack" else reference
            cells += [
                f"{first:.1f}",
                f"{second:.1f}",
                f"{reference / second:.2f}×" if reference else "",
            ]
            fault = None if accuracy == 100 else "an image did not resist"
        page.row(cells, fault)


def batch_size(case: Case, platform: str, memory: int) -> int:
    """The steps of all cases share the device, and at their full batches need an 80 GB card."""
    if platform == "cpu":
        return case.batch_size
    divisor = 1 if memory > 50e9 else 2 if memory > 28e9 else 8
    return max(2, case.accelerator_batch_size // divisor)


def write_training(
    page: Page, work: Work, platform: str, precision: str, memory: int, deadline: float
) -> None:
    def start(module: str, *call: Any) -> Job:
        job = Job(module, call)
        if platform == "tpu":  # It serves one process at a time.
            job.outcome(deadline)
            job.process.kill()
        return job

    with tempfile.TemporaryDirectory() as workdir:
        checks = {name: start("layouts", "check", name, work.checks[name]) for name in work.checks}
        quickstart = start("step_jax", "quickstart", work.quickstart, workdir)
        cases = [
            case._replace(batch_size=batch_size(case, platform, memory)) for case in work.cases
        ]
        steps = {}
        if platform != "tpu":
            steps = {case: start_steps(case, work, platform, precision) for case in cases}
        write_checks(page, checks, deadline)
        write_quickstart(page, quickstart, work.least_accuracy, deadline)
    if steps:
        write_timings(page, steps, work.rounds, deadline)
    else:
        page.write("\nOn a TPU, `benchmarks/train_step.py` times the step.")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, default="runs/accelerator.md", help="is appended to")
    parser.add_argument("--minutes", type=float, default=7.5, help="the time for each part")
    parser.add_argument("--parts", nargs="+", help="all by default")
    parser.add_argument("--tiny", action="store_true", help="only shows that this script works")
    options, started = parser.parse_args(), time.monotonic()
    work, page = TINY if options.tiny else FULL, Page(options.out)
    if set(options.parts or ()) - set(parts := ["training", *work.attacked]):
        parser.error(f"the parts are {', '.join(parts)}")
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

    with contextlib.closing(Contender("step_jax")) as ours:
        (platform, description), (precision, memory) = ours("describe"), ours("abilities")
    page.write(f"\n# {description}")
    if platform == "cpu" and not options.tiny:
        page.write("\nJAX finds no accelerator. Install its plugin, such as `jax[cuda13]`.")
        return 1

    for part in options.parts or parts:
        deadline = time.monotonic() + 60 * options.minutes
        if part == "training":
            write_training(page, work, platform, precision, memory, deadline - _SECONDS_FOR_TIMING)
        else:
            write_attacks(page, part, work, platform, deadline)
    page.write(f"\nThis took {(time.monotonic() - started) / 60:.1f} minutes.")
    return page.failed


if __name__ == "__main__":
    try:
        sys.exit(main())
    finally:
        for process in multiprocessing.active_children():
            process.kill()
