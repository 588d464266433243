"""Evaluation of arrays in memory."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from robust_vit_jax.attacks.inputs import Model, check_counts, check_step_size, pose
from robust_vit_jax.classifier import Classifier
from robust_vit_jax.console import log
from robust_vit_jax.devices import local_mesh
from robust_vit_jax.errors import UserError
from robust_vit_jax.evaluation.attack_names import DEFAULT_ATTACKS, parse_attacks
from robust_vit_jax.evaluation.evaluator import Batches, Evaluator, Examples
from robust_vit_jax.evaluation.outputs import evaluate_into
from robust_vit_jax.files import as_workdir
from robust_vit_jax.memory import explained_shortage
from robust_vit_jax.provenance import image_digest, overlap_warning
from robust_vit_jax.storage import Workdir
from robust_vit_jax.threat import checked_threat


def evaluate(
    model: Model,
    images: jax.typing.ArrayLike,
    labels: jax.typing.ArrayLike,
    *,
    eps: float,
    norm: str = "linf",
    attacks: str | Sequence[str] = DEFAULT_ATTACKS,
    step_size: float | None = None,
    batch_size: int = 64,
    seed: int = 0,
    curve: Sequence[float] = (),
    workdir: str | os.PathLike[str] | None = None,
    save_adversarial: bool = False,
) -> dict[str, Any]:
    """Natural and robust accuracy, as a dictionary laid out like `report.json`.

    Args:
        model: any JAX function from images to logits.
        images: float[examples, ...] in [0, 1], with channels last.
        labels: int[examples].
        eps: the radius, on the [0, 1] scale.
        norm: `linf` or `l2`.
        attacks: such as `pgd20,cw20,pgd100,autoattack`; empty for natural accuracy only.
        step_size: of PGD and CW; eps / 4 by default.
        batch_size: the most images that run at a time.
        seed: seeds the attacks.
        curve: further radii, at which the `fast` ensemble measures accuracy against ε.
        workdir: a folder for the report and its figures, in which an interrupted call resumes.
        save_adversarial: also writes `adversarial.npz` there.
    """
    _, threat, x, y, _ = pose(model, images, labels, jax.random.key(seed), eps, norm)
    step_size = eps / 4 if step_size is None else step_size
    check_step_size(step_size)
    check_counts(batch_size=batch_size)
    radii = np.atleast_1d(curve).tolist()
    for radius in radii:
        checked_threat(norm, radius, x[0].size, "curve")
    if save_adversarial and workdir is None:
        raise UserError("save_adversarial has no folder to write to. Give workdir.")
    evaluator = Evaluator(
        threat,
        parse_attacks(attacks),
        float(step_size),
        int(seed),
        local_mesh(),
        batch_size,
        radii,
        save_adversarial,
    )

    def read(places: np.ndarray, size: int) -> Batches:
        for start in range(0, len(places), size):
            rows = places[start : start + size]
            yield x[rows].astype(np.float32), y[rows]

    class_names = model.class_names if isinstance(model, Classifier) else ()
    folder = None
    if workdir is not None:
        folder = Workdir(os.fspath(workdir), as_workdir(workdir))
        folder.local.mkdir(parents=True, exist_ok=True)
    examples = Examples(read, np.arange(len(y)), x.shape[1:], class_names)
    with explained_shortage("evaluate", f"Lower batch_size, which is {batch_size}."):
        report = evaluate_into(folder, evaluator, model, examples, _overlap(model, x))
    for warning in report["warnings"]:
        log.warning("%s", warning)
    return report


def _overlap(model: Model, images: np.ndarray) -> dict[str, Any]:
    """The report's facts on training images among these, if the model has a record of its own."""
    if not isinstance(model, Classifier) or model.provenance.training_images is None:
        return {}
    digests = (image_digest(np.round(255 * x.astype(np.float32)).astype(np.uint8)) for x in images)
    known = np.flatnonzero(model.provenance.trained_on(digests))
    warnings = [overlap_warning(len(known), len(images), f"image {place}") for place in known[:1]]
    return {"tested_training_images": len(known), "warnings": warnings}
