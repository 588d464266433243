"""The public attack functions of `rv.attacks`."""

import functools

import jax
from jax.typing import ArrayLike

from robust_vit_jax.attacks._pgd import Pgd
from robust_vit_jax.attacks.inputs import Model, as_problem, as_step_size, check_counts
from robust_vit_jax.attacks.losses import LOSSES, loss_number
from robust_vit_jax.attacks.running import run_in_pool, run_once
from robust_vit_jax.attacks.stages import VERSIONS, apgd_stage, ensemble, fab_stage, square_stage
from robust_vit_jax.errors import UserError, unknown


def pgd(
    model: Model,
    images: ArrayLike,
    labels: ArrayLike,
    *,
    key: jax.Array,
    eps: float,
    norm: str = "linf",
    steps: int = 20,
    step_size: float | None = None,
    loss: str = "cross_entropy",
    targets: ArrayLike | None = None,
    early_stop: bool = True,
) -> jax.Array:
    """Attacks with projected gradient descent (PGD), from a uniform random start.

    Each step is δ ← project(δ + step_size · direction), where the direction is the sign of the
    gradient under L∞, the unit gradient under L2, and the signs of its steepest 1% under L1.

    Args:
        model: a function from images to logits. A pytree, such as a `Classifier` or a
            `jax.tree_util.Partial`, compiles once; a plain function compiles at every call. If it
            needs an argument named `key`, it gets a new random key at each call. Wrap a PyTorch
            module in `from_torch`.
        images: float[batch, ...] in [0, 1], with the channels last.
        labels: int[batch], the true classes.
        key: the random key of the attack.
        eps: the radius ε, for pixels in [0, 1].
        norm: the norm that ε bounds, `linf`, `l2` or `l1`.
        steps: the number of gradient steps.
        step_size: the length of each step; eps / 4 by default.
        loss: `cross_entropy`, `dlr`, or `margin` for the CW attack.
        targets: int[batch], the classes that the model should predict, or one class for all
            images. Only that prediction is then a success. By default, any wrong class is.
        early_stop: whether an image stops at its first success. Turn it off for images that should
            fool another model too, since one that has just crossed the boundary seldom does.

    Returns:
        The adversarial images, in float32 and with the shape of `images`.

    Example:
        >>> import jax, numpy as np, robust_vit_jax as rv
        >>> def model(x):  # Class 1 if the image is brighter than 0.5, and class 0 if not.
        ...     return (x.mean(axis=(1, 2, 3))[:, None] - 0.5) * np.array([-10, 10])
        >>> images, labels = np.full((2, 4, 4, 1), 0.55), np.array([1, 1])
        >>> key = jax.random.key(0)
        >>> adversarial = rv.attacks.pgd(model, images, labels, key=key, eps=0.1)
        >>> model(adversarial).argmax(axis=1).tolist()
        [0, 0]
    """
    problem = as_problem(model, images, labels, key, eps, norm, targets)
    check_counts(steps=steps)
    attack = Pgd(steps, as_step_size(step_size, eps), loss_number(_checked_loss(loss)))
    if isinstance(images, jax.Array):  # It stays on its devices.
        problem = problem._replace(images=images)
    return run_once(attack, problem, early_stop)


def apgd(
    model: Model,
    images: ArrayLike,
    labels: ArrayLike,
    *,
    key: jax.Array,
    eps: float,
    norm: str = "linf",
    steps: int = 100,
    loss: str | None = None,
    targeted: bool = False,
    restarts: int = 1,
    batch_size: int = 64,
    targets: ArrayLike | None = None,
    early_stop: bool = True,
) -> jax.Array:
    """Attacks with Auto-PGD (Croce and Hein, 2020), which adapts its own step size.

    Args:
        model: a function from images to logits; see `pgd`.
        images: float[batch, ...] in [0, 1], with the channels last.
        labels: int[batch], the true classes.
        key: the random key of the attack.
        eps: the radius ε, for pixels in [0, 1].
        norm: the norm that ε bounds, `linf`, `l2` or `l1`.
        steps: the number of gradient steps in each run.
        loss: `cross_entropy` (the default), `dlr` or `margin`.
        targeted: uses the targeted DLR loss, towards each of the 9 likeliest wrong classes. To
            choose the classes yourself, give `targets`.
        restarts: the number of runs on an image, each from another random start.
        batch_size: the number of images to attack at a time; see `evaluate`. Under `jax.jit` all
            run as one batch, and a NaN from the model shows as NaN pixels.
        targets: int[batch], the classes that the model should predict; see `pgd`.
        early_stop: whether a run stops at its first success; see `pgd`.

    Returns:
        The adversarial images. One that resists comes back at the highest loss of its last run.

    Example:
        >>> import jax, numpy as np, robust_vit_jax as rv
        >>> def model(x):  # Class 1 if the image is brighter than 0.5, and class 0 if not.
        ...     return (x.mean(axis=(1, 2, 3))[:, None] - 0.5) * np.array([-10, 10])
        >>> images, labels = np.full((2, 4, 4, 1), 0.55), np.array([1, 1])
        >>> key = jax.random.key(0)
        >>> adversarial = rv.attacks.apgd(model, images, labels, key=key, eps=0.1, steps=10)
        >>> model(adversarial).argmax(axis=1).tolist()
        [0, 0]
    """
    check_counts(steps=steps, restarts=restarts)
    if targeted and loss not in (None, "dlr"):
        raise UserError(f"Targeted APGD has a DLR loss of its own. Leave out loss={loss!r}.")
    stage = apgd_stage(_checked_loss(loss or "cross_entropy"), steps, restarts, targeted)
    problem = as_problem(model, images, labels, key, eps, norm, targets)
    return run_in_pool(lambda _: [stage], problem, batch_size, early_stop=early_stop)


def fab(
    model: Model,
    images: ArrayLike,
    labels: ArrayLike,
    *,
    key: jax.Array,
    eps: float,
    norm: str = "linf",
    steps: int = 100,
    targeted: bool = False,
    restarts: int = 1,
    batch_size: int = 64,
    targets: ArrayLike | None = None,
) -> jax.Array:
    """Attacks with FAB (Croce and Hein, 2020), which seeks the nearest decision boundary.

    It stops at the first adversarial point within ε.

    Args:
        model: a function from images to logits; see `pgd`.
        images: float[batch, ...] in [0, 1], with the channels last.
        labels: int[batch], the true classes.
        key: the random key of the attack.
        eps: the radius ε, for pixels in [0, 1].
        norm: the norm that ε bounds, `linf`, `l2` or `l1`.
        steps: the number of steps in each run.
        targeted: runs towards each of the 9 likeliest wrong classes. Otherwise each step takes a
            backward pass for every class, which is slow beyond about ten classes.
        restarts: the number of runs on an image. All but the first start at random.
        batch_size: the number of images to attack at a time; see `evaluate`. Under `jax.jit` all
            run as one batch, and a NaN from the model shows as NaN pixels.
        targets: int[batch], the classes that the model should predict; see `pgd`.

    Returns:
        The adversarial images. An image that resists comes back unchanged.

    Example:
        >>> import jax, numpy as np, robust_vit_jax as rv
        >>> def model(x):  # Class 1 if the image is brighter than 0.5, and class 0 if not.
        ...     return (x.mean(axis=(1, 2, 3))[:, None] - 0.5) * np.array([-10, 10])
        >>> images, labels = np.full((2, 4, 4, 1), 0.55), np.array([1, 1])
        >>> key = jax.random.key(0)
        >>> adversarial = rv.attacks.fab(model, images, labels, key=key, eps=0.1, steps=10)
        >>> model(adversarial).argmax(axis=1).tolist()
        [0, 0]
    """
    check_counts(steps=steps, restarts=restarts)
    stage = fab_stage(steps, restarts, targeted)
    problem = as_problem(model, images, labels, key, eps, norm, targets)
    return run_in_pool(lambda _: [stage], problem, batch_size)


def square(
    model: Model,
    images: ArrayLike,
    labels: ArrayLike,
    *,
    key: jax.Array,
    eps: float,
    norm: str = "linf",
    queries: int = 5000,
    restarts: int = 1,
    batch_size: int = 64,
    targets: ArrayLike | None = None,
) -> jax.Array:
    """Attacks with the Square Attack (Andriushchenko et al., 2020), which needs no gradient.

    Args:
        model: a function from images to logits; see `pgd`.
        images: float[batch, ...] in [0, 1], with the channels last.
        labels: int[batch], the true classes.
        key: the random key of the attack.
        eps: the radius ε, for pixels in [0, 1].
        norm: the norm that ε bounds, `linf`, `l2` or `l1`.
        queries: the number of random proposals in each run.
        restarts: the number of runs on an image, each from another random start.
        batch_size: the number of images to attack at a time; see `evaluate`. Under `jax.jit` all
            run as one batch, and a NaN from the model shows as NaN pixels.
        targets: int[batch], the classes that the model should predict; see `pgd`.

    Returns:
        The adversarial images. One that resists comes back at the smallest margin of its last run.

    Example:
        >>> import jax, numpy as np, robust_vit_jax as rv
        >>> def model(x):  # Class 1 if the image is brighter than 0.5, and class 0 if not.
        ...     return (x.mean(axis=(1, 2, 3))[:, None] - 0.5) * np.array([-10, 10])
        >>> images, labels = np.full((2, 4, 4, 1), 0.55), np.array([1, 1])
        >>> key = jax.random.key(0)
        >>> adversarial = rv.attacks.square(model, images, labels, key=key, eps=0.1, queries=200)
        >>> model(adversarial).argmax(axis=1).tolist()
        [0, 0]
    """
    check_counts(queries=queries, restarts=restarts)
    stage = square_stage(queries, restarts)
    problem = as_problem(model, images, labels, key, eps, norm, targets)
    return run_in_pool(lambda _: [stage], problem, batch_size)


def autoattack(
    model: Model,
    images: ArrayLike,
    labels: ArrayLike,
    *,
    key: jax.Array,
    eps: float,
    norm: str = "linf",
    version: str = "standard",
    batch_size: int = 64,
    targets: ArrayLike | None = None,
    precision: str = "auto",
) -> jax.Array:
    """Attacks with AutoAttack (Croce and Hein, 2020), an ensemble of APGD, FAB and Square.

    Args:
        model: a function from images to logits; see `pgd`.
        images: float[batch, ...] in [0, 1], with the channels last.
        labels: int[batch], the true classes.
        key: the random key of the attack.
        eps: the radius ε, for pixels in [0, 1].
        norm: the norm that ε bounds, `linf`, `l2` or `l1`.
        version: `standard`; `plus`; `rand`, for a randomised model that takes a `key`;
            `adaptive`, which is as strong as `standard` at a fraction of its cost; or `fast`,
            which is weaker. Published numbers are for `standard`.
        batch_size: the number of images to attack at a time; see `evaluate`. Under `jax.jit` all
            run as one batch, and a NaN from the model shows as NaN pixels.
        targets: int[batch], the classes that the model should predict; see `pgd`.
        precision: that of the attacks' passes; see `evaluate`. Under `jax.jit` it is float32.

    Returns:
        The adversarial images. An image that resists, or is misclassified already, is unchanged.

    Example:
        >>> import jax, numpy as np, robust_vit_jax as rv
        >>> def model(x):  # Class 1 if the image is brighter than 0.5, and class 0 if not.
        ...     return (x.mean(axis=(1, 2, 3))[:, None] - 0.5) * np.array([-10, 10])
        >>> images, labels = np.full((2, 4, 4, 1), 0.55), np.array([1, 1])
        >>> key = jax.random.key(0)
        >>> adversarial = rv.attacks.autoattack(model, images, labels, key=key, eps=0.1)
        >>> model(adversarial).argmax(axis=1).tolist()
        [0, 0]
    """
    if version not in VERSIONS:
        raise unknown("version", version, VERSIONS)
    problem = as_problem(model, images, labels, key, eps, norm, targets)
    stages_for = functools.partial(ensemble, version, norm)
    return run_in_pool(stages_for, problem, batch_size, restore=True, precision=precision)


def _checked_loss(loss: str) -> str:
    if loss not in LOSSES:
        raise unknown("loss", loss, LOSSES)
    return loss
