"""The training attack of Mo et al., for a training loop of the user's own."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from robust_vit_jax.attacks.inputs import Model, as_problem, as_step_size, check_counts
from robust_vit_jax.attacks.prm import prm_mask
from robust_vit_jax.errors import UserError


def training_pgd(
    model: Model,
    images: ArrayLike,
    labels: ArrayLike,
    *,
    key: jax.Array,
    eps: float,
    norm: str = "linf",
    steps: int = 10,
    step_size: float | None = None,
    p: float = 0.0,
    blocks: int | None = None,
    patch_size: int | None = None,
) -> jax.Array:
    """Makes adversarial examples to train on, by PGD with ARD and PRM. It works under `jax.jit`.

    Unlike `pgd`, it never stops early. No gradient flows through its result.

    Args:
        model: a function from images to logits in evaluation mode, such as a `Classifier`. For ARD,
            it must also take the argument `skip`.
        images: float[batch, size, size, channels] in [0, 1].
        labels: int[batch], or float[batch, classes] after mixup.
        key: the random key of the start, of ARD and of PRM.
        eps: the radius ε, for pixels in [0, 1].
        norm: the norm that ε bounds, `linf`, `l2` or `l1`.
        steps: the number of gradient steps.
        step_size: the length of each step; eps / 4 by default.
        p: the probability of ARD, and the fraction that PRM masks. It may be traced. The paper
            lowers it from 1 to 0 over the warm-up.
        blocks: the length of ARD's `skip`; by default the model's `num_blocks`. 0 turns ARD off.
        patch_size: the side of PRM's patches, in pixels. By default there is no PRM.

    Returns:
        The adversarial images, in float32 and with the shape of `images`.

    Example:
        >>> import jax, numpy as np, robust_vit_jax as rv
        >>> model = rv.create_model("vit", image_size=8, patch_size=4, num_classes=3)
        >>> images, labels = np.full((2, 8, 8, 3), 0.5), np.array([0, 1])
        >>> adversarial = rv.attacks.training_pgd(
        ...     model, images, labels, key=jax.random.key(0), eps=0.125, p=0.5, patch_size=4
        ... )
        >>> float(abs(adversarial - images).max())
        0.125
    """
    labels = jnp.asarray(labels)
    soft = labels.ndim == 2
    problem = as_problem(model, images, labels.argmax(axis=1) if soft else labels, key, eps, norm)
    check_counts(steps=steps)
    targets = labels if soft else jax.nn.one_hot(labels, problem.classes)
    if targets.shape[1] != problem.classes:
        raise UserError(
            f"The labels are for {targets.shape[1]} classes, and the model has {problem.classes}. "
            "Give one probability for each class, or class indices."
        )
    x, threat, size = (
        jnp.asarray(problem.images, jnp.float32),
        problem.threat,
        as_step_size(step_size, eps),
    )
    start_key, ard_key, prm_key = jax.random.split(problem.key, 3)
    blocks = getattr(model, "num_blocks", 0) if blocks is None else blocks
    ard: dict[str, Any] = {"skip": jax.random.bernoulli(ard_key, p, (blocks,))} if blocks else {}

    def loss(delta: jax.Array) -> jax.Array:
        return jnp.sum(optax.softmax_cross_entropy(model(x + delta, **ard), targets))

    def iterate(delta: jax.Array, key: jax.Array) -> tuple[jax.Array, None]:
        if patch_size is not None:
            delta = jnp.where(prm_mask(x, key=key, p=p, patch_size=patch_size), delta, 0)
        return threat.step(delta, jax.grad(loss)(delta), size, x), None

    start = threat.project(threat.sample(start_key, x.shape), x)
    delta, _ = jax.lax.scan(iterate, start, jax.random.split(prm_key, steps))
    return jax.lax.stop_gradient(x + delta)
