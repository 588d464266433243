"""The public function `rv.evaluate`, which evaluates a model on arrays in memory."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from robust_vit_jax.attacks.inputs import Model, as_problem, as_step_size, check_counts
from robust_vit_jax.errors import UserError
from robust_vit_jax.evaluation.attack_names import DEFAULT_ATTACKS, parse_attacks
from robust_vit_jax.evaluation.evaluator import Batches, Evaluator, Examples
from robust_vit_jax.evaluation.outputs import evaluate_into
from robust_vit_jax.evaluation.report import Origins
from robust_vit_jax.models.classifier import Classifier
from robust_vit_jax.models.provenance import image_digest, overlap_warning
from robust_vit_jax.runtime.console import warn
from robust_vit_jax.runtime.devices import local_mesh
from robust_vit_jax.runtime.memory import explain_out_of_memory
from robust_vit_jax.storage.files import Folder, as_workdir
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
    """Measures a model's natural accuracy, and its robust accuracy under each attack.

    Args:
        model: any JAX function from images to logits; see `attacks.pgd`.
        images: float[examples, ...] in [0, 1], with the channels last.
        labels: int[examples], the true classes.
        eps: the radius ε, for pixels in [0, 1].
        norm: the norm that ε bounds, `linf` or `l2`.
        attacks: names such as `pgd20,cw20,pgd100,autoattack`. Empty measures natural accuracy only.
        step_size: the step size of PGD and CW; eps / 4 by default.
        batch_size: the number of images to attack at a time on this host. It is rounded up to a
            multiple of the devices, and lowered on a CPU or if it does not fit.
        seed: the seed of the attacks.
        curve: further radii, at which the `fast` ensemble measures accuracy against ε.
        workdir: a folder for the report and its figures, in which an interrupted call resumes.
        save_adversarial: whether to write the adversarial images to `adversarial.npz` there.

    Returns:
        The report, as a dictionary laid out like `report.json`. Accuracies are percentages.

    Example:
        >>> import jax, numpy as np, robust_vit_jax as rv
        >>> def model(x):  # Class 1 if the image is brighter than 0.5, and class 0 if not.
        ...     return (x.mean(axis=(1, 2, 3))[:, None] - 0.5) * np.array([-10, 10])
        >>> images, labels = np.full((2, 4, 4, 1), 0.55), np.array([1, 1])
        >>> images[1] = 0.9
        >>> rv.evaluate(model, images, labels, eps=0.1, attacks="pgd20")["accuracy"]
        {'natural': 100.0, 'pgd20': 50.0}
    """
    _, threat, x, y, _ = as_problem(model, images, labels, jax.random.key(seed), eps, norm)
    step_size = float(as_step_size(step_size, eps))
    check_counts(batch_size=batch_size)
    radii = np.atleast_1d(curve).tolist()
    for radius in radii:
        checked_threat(norm, radius, x[0].size, "curve")
    if save_adversarial and workdir is None:
        raise UserError("save_adversarial has no folder to write to. Give workdir.")
    names, mesh = parse_attacks(attacks), local_mesh()
    evaluator = Evaluator(
        threat, names, step_size, int(seed), mesh, batch_size, radii, save_adversarial
    )

    def read(positions: np.ndarray, size: int) -> Batches:
        for start in range(0, len(positions), size):
            rows = positions[start : start + size]
            yield x[rows].astype(np.float32), y[rows]

    class_names = model.class_names if isinstance(model, Classifier) else ()
    folder = None
    if workdir is not None:
        folder = Folder(os.fspath(workdir), as_workdir(workdir))
        folder.local.mkdir(parents=True, exist_ok=True)
    examples = Examples(read, np.arange(len(y)), x.shape[1:], class_names)
    with explain_out_of_memory("evaluate", f"Lower batch_size, which is {batch_size}."):
        report = evaluate_into(folder, evaluator, model, examples, *_overlap(model, x))
    warn(report["warnings"])
    return dict(report)


def _overlap(model: Model, images: np.ndarray) -> tuple[Origins, list[str]]:
    """Counts the test images that the model was trained on, if it records its training images.

    Returns the count as a field of the report, and a warning unless it is 0.
    """
    if not isinstance(model, Classifier) or model.provenance.training_images is None:
        return {}, []
    digests = (image_digest(np.round(255 * x.astype(np.float32)).astype(np.uint8)) for x in images)
    known = np.flatnonzero(model.provenance.trained_on(digests))
    warnings = [overlap_warning(len(known), len(images), f"image {index}") for index in known[:1]]
    return {"tested_training_images": len(known)}, warnings
