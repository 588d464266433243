"""The public attack functions of `rv.attacks`."""

import itertools
from collections.abc import Callable, Generator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from robust_vit_jax.arrays import is_traced
from robust_vit_jax.attacks import gradient_masking
from robust_vit_jax.attacks._pgd import Pgd
from robust_vit_jax.attacks.compiled import attack_one_batch, delta_or_nan, run_to_the_end
from robust_vit_jax.attacks.inputs import Model, Problem, as_problem, as_step_size, check_counts
from robust_vit_jax.attacks.losses import LOSSES, loss_number
from robust_vit_jax.attacks.pool import Example, Pool, Verdict, run_stages
from robust_vit_jax.attacks.protocol import Context, Jobs, where
from robust_vit_jax.attacks.stages import Stage, apgd_stage, ensemble, fab_stage, square_stage
from robust_vit_jax.errors import UserError, unknown
from robust_vit_jax.runtime.chunks import attack_batch_size
from robust_vit_jax.runtime.console import log
from robust_vit_jax.runtime.devices import local_mesh

_NAN_MESSAGE = (
    "The model's output or input gradient is NaN, so it cannot be attacked. Find the operation "
    "that makes it with JAX_DEBUG_NANS=1."
)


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
) -> jax.Array:
    """Attacks with projected gradient descent (PGD), from a uniform random start.

    Each step is δ ← project(δ + step_size · direction), where the direction is the sign of the
    gradient under L∞, and the unit gradient under L2. An image stops once it is misclassified.

    Args:
        model: a function from images to logits. A pytree, such as a `Classifier` or a
            `jax.tree_util.Partial`, compiles once; a plain function compiles at every call. If it
            needs an argument named `key`, it gets a new random key at each call.
        images: float[batch, ...] in [0, 1], with the channels last.
        labels: int[batch], the true classes.
        key: the random key of the attack.
        eps: the radius ε, for pixels in [0, 1].
        norm: the norm that ε bounds, `linf` or `l2`.
        steps: the number of gradient steps.
        step_size: the length of each step; eps / 4 by default.
        loss: `cross_entropy`, `dlr`, or `margin` for the CW attack.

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
    victim, threat, x, y, key = as_problem(model, images, labels, key, eps, norm)
    check_counts(steps=steps)
    attack = Pgd(steps, as_step_size(step_size, eps), loss_number(_checked_loss(loss)))
    x = images if isinstance(images, jax.Array) else x  # A JAX array stays on its devices.
    x, zeros = jnp.asarray(x, jnp.float32), jnp.zeros(len(y), jnp.int32)
    jobs = Jobs(x, jnp.asarray(y), zeros, jnp.arange(len(y)), zeros)
    context, victim_key = Context(victim, threat, jobs, key), jax.random.fold_in(key, len(y))
    delta = delta_or_nan(run_to_the_end(attack, context, zeros == 0, victim_key))
    if not is_traced(delta) and not jnp.isfinite(delta).all():
        raise UserError(_NAN_MESSAGE)
    return x + delta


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
) -> jax.Array:
    """Attacks with Auto-PGD (Croce and Hein, 2020), which adapts its own step size.

    Args:
        model: a function from images to logits; see `pgd`.
        images: float[batch, ...] in [0, 1], with the channels last.
        labels: int[batch], the true classes.
        key: the random key of the attack.
        eps: the radius ε, for pixels in [0, 1].
        norm: the norm that ε bounds, `linf` or `l2`.
        steps: the number of gradient steps in each run.
        loss: `cross_entropy` (the default), `dlr` or `margin`.
        targeted: uses the targeted DLR loss, towards each of the 9 likeliest wrong classes.
        restarts: the number of runs on an image, each from another random start.
        batch_size: the number of images to attack at a time; see `evaluate`. Under `jax.jit` all
            run as one batch, and a NaN from the model shows as NaN pixels.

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
    problem = as_problem(model, images, labels, key, eps, norm)
    return _attack(lambda _: [stage], problem, batch_size)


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
) -> jax.Array:
    """Attacks with FAB (Croce and Hein, 2020), which seeks the nearest decision boundary.

    It stops at the first adversarial point within ε.

    Args:
        model: a function from images to logits; see `pgd`.
        images: float[batch, ...] in [0, 1], with the channels last.
        labels: int[batch], the true classes.
        key: the random key of the attack.
        eps: the radius ε, for pixels in [0, 1].
        norm: the norm that ε bounds, `linf` or `l2`.
        steps: the number of steps in each run.
        targeted: runs towards each of the 9 likeliest wrong classes. Otherwise each step takes a
            backward pass for every class, which is slow beyond about ten classes.
        restarts: the number of runs on an image. All but the first start at random.
        batch_size: the number of images to attack at a time; see `evaluate`. Under `jax.jit` all
            run as one batch, and a NaN from the model shows as NaN pixels.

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
    problem = as_problem(model, images, labels, key, eps, norm)
    return _attack(lambda _: [stage], problem, batch_size)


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
) -> jax.Array:
    """Attacks with the Square Attack (Andriushchenko et al., 2020), which needs no gradient.

    Args:
        model: a function from images to logits; see `pgd`.
        images: float[batch, ...] in [0, 1], with the channels last.
        labels: int[batch], the true classes.
        key: the random key of the attack.
        eps: the radius ε, for pixels in [0, 1].
        norm: the norm that ε bounds, `linf` or `l2`.
        queries: the number of random proposals in each run.
        restarts: the number of runs on an image, each from another random start.
        batch_size: the number of images to attack at a time; see `evaluate`. Under `jax.jit` all
            run as one batch, and a NaN from the model shows as NaN pixels.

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
    problem = as_problem(model, images, labels, key, eps, norm)
    return _attack(lambda _: [stage], problem, batch_size)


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
) -> jax.Array:
    """Attacks with AutoAttack (Croce and Hein, 2020), an ensemble of APGD, FAB and Square.

    Args:
        model: a function from images to logits; see `pgd`.
        images: float[batch, ...] in [0, 1], with the channels last.
        labels: int[batch], the true classes.
        key: the random key of the attack.
        eps: the radius ε, for pixels in [0, 1].
        norm: the norm that ε bounds, `linf` or `l2`.
        version: `standard`; `plus`; `rand`, for a randomised model that takes a `key`; or `fast`,
            whose results are not comparable with published numbers.
        batch_size: the number of images to attack at a time; see `evaluate`. Under `jax.jit` all
            run as one batch, and a NaN from the model shows as NaN pixels.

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
    ensemble(version)  # This refuses an unknown version before the model runs.
    problem = as_problem(model, images, labels, key, eps, norm)
    return _attack(lambda random: ensemble(version, random), problem, batch_size, restore=True)


def _checked_loss(loss: str) -> str:
    if loss not in LOSSES:
        raise unknown("loss", loss, LOSSES)
    return loss


def _attack(
    stages_for: Callable[[bool], Sequence[Stage]],
    problem: Problem,
    batch_size: int,
    restore: bool = False,
) -> jax.Array:
    """Runs the stages of an attack, and returns the adversarial images.

    `stages_for` returns the stages, given whether the model is randomised. With `restore`, an image
    that resists them all is returned unperturbed.
    """
    check_counts(batch_size=batch_size)
    victim, threat, images, labels, key = problem
    # The last term detects an enclosing jit even if none of its arguments reaches this call.
    if is_traced(*jax.tree.leaves(problem), jnp.add(0, 0)):
        x, stages = jnp.asarray(images, jnp.float32), stages_for(victim.takes_key)
        proposals, broken = attack_one_batch(stages, victim, threat, x, jnp.asarray(labels), key)
        return jnp.asarray(where(broken, proposals, x)) if restore else proposals

    randomized = gradient_masking.is_randomized(victim, images)
    stages, mesh = stages_for(randomized), local_mesh()
    if randomized and not (victim.takes_key and getattr(stages[0].attack, "draws", 1) > 1):
        log.warning(gradient_masking.RANDOMIZED)
    if not randomized and gradient_masking.depends_on_batch(victim, images[0]):
        log.warning(gradient_masking.BATCH_DEPENDENT)
    size = attack_batch_size(mesh, batch_size, images.shape, victim.model)
    pool = Pool(victim, threat, key, mesh, size)
    starts = range(0, len(labels), pool.size)
    clean = pool.classify((images[i:][: pool.size], labels[i:][: pool.size]) for i in starts)
    if not clean.finite.all():
        raise UserError(_NAN_MESSAGE)
    if clean.probabilities:
        log.warning(gradient_masking.PROBABILITIES)

    result = images.astype(np.float32)

    def attack(stage: Stage, robust: np.ndarray) -> Generator[Verdict, None, None]:
        indices = np.flatnonzero(robust).tolist()
        examples = (Example(i, images[i], labels[i], clean.targets[i]) for i in indices)
        for verdict in itertools.chain.from_iterable(pool.attack(stage, examples, clean.classes)):
            if verdict.not_finite:
                raise UserError(_NAN_MESSAGE)
            if verdict.broken or not restore:
                result[verdict.place] = verdict.image
            yield verdict

    for outcome in run_stages(stages, clean.correct, attack):
        name, count = outcome.stage.name, outcome.zero_gradients
        if warning := gradient_masking.zero_gradients(name, count, outcome.attacked):
            log.warning(warning)
    return jnp.asarray(result)
