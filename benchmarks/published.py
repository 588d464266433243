"""Runs AutoAttack on published robust networks, and checks it against their published accuracy.

    python benchmarks/published.py FOLDER [--networks wong_mnist runs/quickstart ...] [--images N]
        [--columns standard reference float16 tensorfloat32 adaptive] [--test-set NAME]
        [--out runs/published] [--seed N]

FOLDER holds the networks; see published_networks.py. A network may also be a finished work
directory, which is tested on its own images or on the --test-set in FOLDER. `standard` is compared
with the published figure or proved bound, and every other column with `standard`, or `adaptive`
alone with the reference. On a network with a proved bound, `adaptive` must also match the best
published attack. The reference, pyautoattack, runs on those networks, and on a work directory's
export with --test-set. The columns float16 and tensorfloat32 are `standard` under the two defaults
of an accelerator, which emulation.py imitates. Each may leave one more image on a network, and none
more in all. The exit status is 1 if a check fails. The same command resumes, so use a new
--out for new code, another seed or another test set.
"""

import argparse
import json
import logging
import sys
import time
from pathlib import Path
from typing import Any

import pyautoattack
import torch
from published_networks import NETWORKS, in_jax
from subjects import Subject, load_subject

import robust_vit_jax as rv

EMULATED = ("float16", "tensorfloat32")
COLUMNS = ("standard", "reference", *EMULATED, "adaptive")
_IMAGES_OF_A_RUN = 500


def measure(subject: Subject, column: str, workdir: Path, seed: int) -> dict[str, Any]:
    """Returns the accuracy, the passes and the seconds since this call began."""
    started, (_, model, module, images, labels, threat, _) = time.perf_counter(), subject
    if column == "reference":
        x, y = torch.tensor(images).permute(0, 3, 1, 2).contiguous(), torch.tensor(labels)
        _, predicted = pyautoattack.AutoAttack(
            module, eps=threat.eps, seed=seed
        ).run_standard_evaluation(x, y)
        found = {"accuracy": 100 * int((predicted == y).sum()) / len(y)}
    else:
        attack = "autoattack_adaptive" if column == "adaptive" else "autoattack"
        precision = column if column in EMULATED else "float32"
        if column in EMULATED and subject.published:
            model = in_jax(module, column)
        report = rv.evaluate(
            model,
            images,
            labels,
            **vars(threat),
            attacks=attack,
            precision=precision,
            workdir=workdir,
            seed=seed,
            allow_training_images=True,  # They fill up a small test set; only attacks are compared.
        )
        passes = sum(report["passes"][attack].values())
        found = {"accuracy": report["accuracy"][attack], "passes": passes}
    return {**found, "seconds": time.perf_counter() - started}


def failures(subject: Subject, results: dict[str, dict[str, Any]]) -> list[str]:
    """Returns what is wrong. Only a whole test set is compared with a published figure."""
    accuracy, published = (
        {name: row["accuracy"] for name, row in results.items()},
        subject.published,
    )
    one_image, found = 100 / len(subject.labels) + 1e-9, []
    whole = published and len(subject.labels) == published.count
    if whole and published.proved and min(accuracy.values()) < published.proved:
        found.append("an accuracy is below the proved bound")
    if whole and published.proved and accuracy.get("adaptive", 0) > published.attacked:
        found.append("adaptive is weaker than the best published attack")
    if (standard := accuracy.get("standard")) is None:
        if accuracy.get("adaptive", 0) - accuracy.get("reference", 100) > one_image:
            found.append("adaptive is weaker than the reference, by over one image")
        return found
    if whole and published.count == 10_000 and abs(standard - published.attacked) > 0.3:
        found.append("standard is over 0.3 points from the published accuracy")
    if abs(accuracy.get("reference", standard) - standard) > one_image:
        found.append("standard is over one image from the reference")
    for column in EMULATED:
        if accuracy.get(column, 0) - standard > one_image:
            found.append(f"{column} is weaker than standard, by over one image")
    if accuracy.get("adaptive", 0) - standard > max(0.2 + 1e-9, one_image):
        found.append("adaptive is weaker than standard, by over 0.2 points and one image")
    most = 3 if "mnist" in subject.name else 8
    if most * results.get("adaptive", {}).get("passes", 0) > results["standard"]["passes"]:
        found.append(f"adaptive takes over 1/{most} of standard's passes")
    return found


def table_row(subject: Subject, results: dict[str, dict[str, Any]]) -> str:
    published, bounds = subject.published, ""
    if published:
        bounds = f"{published.proved} to " * bool(published.proved) + f"{published.attacked}"
    cells = [f"{results[name]['accuracy']:.2f}" if name in results else "" for name in COLUMNS]
    savings = ["", ""]
    if {"standard", "adaptive"} <= set(results):
        ratios = (results["standard"][k] / results["adaptive"][k] for k in ("passes", "seconds"))
        savings = [f"1/{ratio:.1f}" for ratio in ratios]
    return f"| {' | '.join([subject.name, f'{len(subject.labels):,}', bounds, *cells, *savings])} |"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--networks", nargs="+", default=list(NETWORKS))
    parser.add_argument("--images", type=int, default=10_000, help="the most for each network")
    parser.add_argument("--columns", nargs="+", choices=COLUMNS, default=COLUMNS)
    parser.add_argument("--test-set", help="an .npz in FOLDER, without its extension")
    parser.add_argument("--out", type=Path, default=Path("runs/published"))
    parser.add_argument("--seed", type=int, default=0)
    flags = parser.parse_args()
    logging.getLogger("auto-attack").setLevel(logging.ERROR)

    header = ["Network", "Images", "Published", *COLUMNS, "Its passes", "Its time"]
    print(f"| {' | '.join(header)} |\n|---|" + "--:|" * (len(header) - 1), flush=True)
    failed, more_images = [], dict.fromkeys(EMULATED, 0)
    for name in flags.networks:
        if published := NETWORKS.get(name):
            count, has_reference = published.count, bool(published.proved)
        else:
            count = flags.images if flags.test_set else _IMAGES_OF_A_RUN
            has_reference = bool(flags.test_set)
        subject = load_subject(name, flags.folder, min(count, flags.images), flags.test_set)
        results = {}
        for column in flags.columns:
            if (column == "reference" and not has_reference) or (
                column == "tensorfloat32" and not published
            ):
                continue
            saved = flags.out / f"{subject.name}_{len(subject.labels)}_{column}.json"
            if not saved.exists():
                flags.out.mkdir(parents=True, exist_ok=True)
                measured = measure(subject, column, saved.with_suffix(""), flags.seed)
                saved.write_text(json.dumps(measured))
            results[column] = json.loads(saved.read_text())
        print(table_row(subject, results), flush=True)
        failed += [f"{subject.name}: {failure}." for failure in failures(subject, results)]
        for column in EMULATED:
            if {column, "standard"} <= set(results):
                points = results[column]["accuracy"] - results["standard"]["accuracy"]
                more_images[column] += round(points * len(subject.labels) / 100)
    failed += [f"{column} leaves {n} more in all." for column, n in more_images.items() if n > 0]
    print("", *failed or ["Every check passed."], sep="\n")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
