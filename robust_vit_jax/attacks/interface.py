"""The attacks as users call them."""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from robust_vit_jax.arrays import is_traced
from robust_vit_jax.attacks import masking
from robust_vit_jax.attacks.compiled import attack_one_batch, poisoned, run_to_the_end
from robust_vit_jax.attacks.inputs import Model, Problem, check_counts, check_step_size, pose
from robust_vit_jax.attacks.losses import LOSSES, loss_number
from robust_vit_jax.attacks.pool import Example, Pool
from robust_vit_jax.attacks.projected_gradient import Pgd
from robust_vit_jax.attacks.protocol import Jobs, Scene, where
from robust_vit_jax.attacks.stages import Stage, apgd_stage, ensemble, fab_stage, square_stage
from robust_vit_jax.chunks import attack_batch_size
from robust_vit_jax.console import log
from robust_vit_jax.devices import local_mesh
from robust_vit_jax.errors import UserError, unknown

_NAN = (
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
    """Adversarial images, from a random start. Each stops moving once it is misclassified.

    Args:
        model: images to logits. A pytree, such as a `Classifier` or a `jax.tree_util.Partial`,
            compiles once; a plain function compiles at every call. If it needs an argument
            named `key`, it gets a new random key at each call.
        images: float[batch, ...] in [0, 1], with channels last.
        labels: int[batch].
        key: draws the start.
        eps: the radius, on the [0, 1] scale.
        norm: `linf` or `l2`.
        steps: the number of gradient steps.
        step_size: eps / 4 by default.
        loss: `cross_entropy`, `dlr`, or `margin` for the CW attack.
    """
    victim, threat, x, y, key = pose(model, images, labels, key, eps, norm)
    check_counts(steps=steps)
    step_size = eps / 4 if step_size is None else step_size
    check_step_size(step_size)
    attack = Pgd(steps, step_size, loss_number(_known(loss)))
    x = images if isinstance(images, jax.Array) else x  # It stays on the caller's devices.
    x, none = jnp.asarray(x, jnp.float32), jnp.zeros(len(y), jnp.int32)
    scene = Scene(victim, threat, Jobs(x, jnp.asarray(y), none, jnp.arange(len(y)), none), key)
    found = run_to_the_end(attack, scene, none == 0, jax.random.fold_in(key, len(y)))
    if not is_traced(found.delta) and not jnp.isfinite(poisoned(found)).all():
        raise UserError(_NAN)
    return x + poisoned(found)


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
    """APGD, which chooses its own step size. The other arguments are those of `autoattack`.

    An image that resists comes back at the highest loss of its last run.

    Args:
        loss: `cross_entropy` (the default), `dlr` or `margin`.
        targeted: runs the targeted DLR loss towards each of the 9 likeliest wrong classes.
    """
    check_counts(steps=steps, restarts=restarts)
    if targeted and loss not in (None, "dlr"):
        raise UserError(f"Targeted APGD has a DLR loss of its own. Leave out loss={loss!r}.")
    stage = apgd_stage(_known(loss or "cross_entropy"), steps, restarts, targeted)
    return _attack(lambda _: [stage], pose(model, images, labels, key, eps, norm), batch_size)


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
    """FAB, which seeks the nearest boundary. The other arguments are those of `autoattack`.

    It stops at the first adversarial point within eps. An image that resists comes back unchanged.

    Args:
        targeted: runs towards each of the 9 likeliest wrong classes. Otherwise each step takes a
            backward pass for every class, which is slow beyond about ten.
    """
    check_counts(steps=steps, restarts=restarts)
    stage = fab_stage(steps, restarts, targeted)
    return _attack(lambda _: [stage], pose(model, images, labels, key, eps, norm), batch_size)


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
    """The Square Attack, which needs no gradient. The other arguments are those of `autoattack`.

    An image that resists comes back at the smallest margin of its last run.
    """
    check_counts(queries=queries, restarts=restarts)
    stage = square_stage(queries, restarts)
    return _attack(lambda _: [stage], pose(model, images, labels, key, eps, norm), batch_size)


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
    """Adversarial images from AutoAttack. One that resists or is misclassified stays as it is.

    `model`, `images`, `labels`, `key`, `eps` and `norm` are those of `pgd`.

    Args:
        version: `standard`; `plus`; `rand`, for a model that takes a `key`; or `fast`, which is
            not comparable with published numbers.
        batch_size: the most images that run at a time, over all devices. Under `jax.jit` they all
            run as one batch, and a NaN gradient shows as NaN pixels.
    """
    ensemble(version)
    problem = pose(model, images, labels, key, eps, norm)
    return _attack(lambda random: ensemble(version, random), problem, batch_size, restore=True)


def _known(loss: str) -> str:
    if loss not in LOSSES:
        raise unknown("loss", loss, LOSSES)
    return loss


def _attack(
    stages_for: Callable[[bool], Sequence[Stage]],
    problem: Problem,
    batch_size: int,
    restore: bool = False,
) -> jax.Array:
    """`stages_for` takes whether the model is randomised; `restore` puts survivors back."""
    check_counts(batch_size=batch_size)
    victim, threat, images, labels, key = problem
    # The last term tells of a jit whose arguments all stay out of this call.
    if is_traced(*jax.tree.leaves(problem), jnp.add(0, 0)):
        x, stages = jnp.asarray(images, jnp.float32), stages_for(victim.takes_key)
        proposals, broken = attack_one_batch(stages, victim, threat, x, jnp.asarray(labels), key)
        return jnp.asarray(where(broken, proposals, x)) if restore else proposals

    randomized = masking.is_randomized(victim, images)
    stages, mesh = stages_for(randomized), local_mesh()
    if randomized and not (victim.takes_key and getattr(stages[0].attack, "draws", 1) > 1):
        log.warning(masking.RANDOMIZED)
    if not randomized and masking.depends_on_batch(victim, images[0]):
        log.warning(masking.BATCH_DEPENDENT)
    size = attack_batch_size(mesh, batch_size, images.shape, victim.model)
    pool = Pool(victim, threat, key, mesh, size)
    starts = range(0, len(labels), pool.size)
    clean = pool.classify((images[i:][: pool.size], labels[i:][: pool.size]) for i in starts)
    if not clean.finite.all():
        raise UserError(_NAN)
    if clean.probabilities:
        log.warning(masking.PROBABILITIES)

    result, alive = images.astype(np.float32), clean.correct.copy()
    for stage in stages:
        places, zero = np.flatnonzero(alive), 0
        examples = (Example(i, images[i], labels[i], clean.rivals[i]) for i in places.tolist())
        for verdict in itertools.chain.from_iterable(pool.attack(stage, examples, clean.classes)):
            if verdict.not_finite:
                raise UserError(_NAN)
            alive[verdict.place], zero = not verdict.broken, zero + verdict.zero_gradient
            if verdict.broken or not restore:
                result[verdict.place] = verdict.image
        if sign := masking.zero_gradients(stage.name, zero, len(places)):
            log.warning(sign)
    return jnp.asarray(result)
