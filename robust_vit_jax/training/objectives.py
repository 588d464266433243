"""The training methods: standard adversarial training (AT), TRADES, MART, FARE and natural.

All share one step, and differ in their `Objective`. Below, q and q' are the predicted probabilities
for the clean and the adversarial image, and the target y is float[batch, classes].
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax

from robust_vit_jax.attacks.inputs import Model
from robust_vit_jax.models.classifier import Classifier, TrainingMode
from robust_vit_jax.models.features import backbone
from robust_vit_jax.threat import Threat
from robust_vit_jax.training.attacks import Start

# A loss maps (model, x, x + δ, y, β) to the loss of each example and the logits at x + δ.
Loss = Callable[[Model, jax.Array, jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]
# A user's loss is the same, but takes no β.
UserLoss = Callable[[Model, jax.Array, jax.Array, jax.Array], tuple[jax.Array, jax.Array]]


def cross_entropy(logits: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.asarray(optax.softmax_cross_entropy(logits, y))


def _squared_distance(features: jax.Array, y: jax.Array) -> jax.Array:
    return jnp.sum((features - y) ** 2, axis=-1)


@dataclasses.dataclass(frozen=True)
class Objective:
    """A training method.

    Attributes:
        loss: the training loss.
        start: samples the attack's initial δ, or is None if the method has no attack.
        attack_target: maps (model, x, y) to the distribution t. The attack maximises CE(q', t).
        mixes: whether mixup and CutMix apply.
        labelled: whether it uses labels. If not, the model's features take the place of its logits,
            and y holds the initial model's features of x.
        attack_loss: maps the outputs and t to what the attack maximises, in place of CE(q', t).
    """

    loss: Loss
    start: Start | None
    attack_target: Callable[[Model, jax.Array, jax.Array], jax.Array]
    mixes: bool
    labelled: bool = True
    attack_loss: Callable[[jax.Array, jax.Array], jax.Array] = cross_entropy

    def outputs_of(self, model: Classifier) -> Classifier:
        """Returns the model whose outputs the attack and the loss read."""
        return model if self.labelled else backbone(model)


def with_user_loss(objective: Objective, loss: UserLoss) -> Objective:
    """Returns the objective with a user's loss in place of its training loss."""
    return dataclasses.replace(objective, loss=lambda *arguments: loss(*arguments[:-1]))


def with_prior(objective: Objective, prior: np.ndarray) -> Objective:
    """Returns the objective that adds the log of each class's frequency to the logits.

    The model then need not learn those frequencies, and predicts as if all classes were equally
    common. This is balanced softmax (Ren et al., 2020, arXiv 2007.10740).
    """
    offsets = np.log(prior / prior.max()).astype(np.float32)

    def adjusting(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda model, *rest: function(lambda x: model(x) + offsets, *rest)

    return dataclasses.replace(
        objective,
        loss=adjusting(objective.loss),
        attack_target=adjusting(objective.attack_target),
        attack_loss=lambda logits, target: objective.attack_loss(logits + offsets, target),
    )


def attack_gradient(
    objective: Objective, model: Classifier, skip: jax.Array | None, x: jax.Array, target: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the loss that the attack maximises, for each example, and its gradient in x."""
    losses, pull_back = jax.vjp(lambda x: objective.attack_loss(model(x, skip), target), x)
    return losses, pull_back(jnp.ones_like(losses))[0]


class Measured(NamedTuple):
    """A batch's mean loss, its accuracy in percent, and the loss's gradient in the parameters."""

    loss: jax.Array
    accuracy: jax.Array
    gradient: Any


def training_gradient(
    objective: Objective,
    beta: float,
    model: Classifier,
    key: jax.Array,
    stats: Any,
    *batch: jax.Array,
) -> tuple[Any, Measured]:
    """Returns the updated batch statistics, and the loss, accuracy and gradient in training mode.

    `batch` is x, x + δ, y, and each example's row in the whole batch.
    """
    x, x_adv, y, rows = batch

    def mean_loss(params: Any) -> tuple[jax.Array, tuple[jax.Array, Any]]:
        current = objective.outputs_of(model.replace(params=params, batch_stats=stats))
        train = TrainingMode(current, key, rows)
        losses, logits = objective.loss(train, x, x_adv, y, jnp.asarray(beta))
        correct = logits.argmax(axis=-1) == y.argmax(axis=-1)
        return losses.mean(), (100 * correct.mean(), train.model.batch_stats)

    (loss, (accuracy, after)), gradient = jax.value_and_grad(mean_loss, has_aux=True)(model.params)
    return after, Measured(loss, accuracy, gradient)


def _kl(clean_logits: jax.Array, logits: jax.Array) -> jax.Array:
    """Returns the Kullback–Leibler divergence KL(q ‖ q') for each example."""
    log_q, log_q_adv = jax.nn.log_softmax(clean_logits), jax.nn.log_softmax(logits)
    return jnp.asarray(optax.losses.kl_divergence_with_log_targets(log_q_adv, log_q))


def _plain_loss(
    model: Model, x: jax.Array, x_adv: jax.Array, y: jax.Array, beta: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Computes CE(q', y) (Madry et al., 2018, arXiv 1706.06083)."""
    logits = model(x_adv)
    return cross_entropy(logits, y), logits


def _trades_loss(
    model: Model, x: jax.Array, x_adv: jax.Array, y: jax.Array, beta: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Computes CE(q, y) + β·KL(q ‖ q') (Zhang et al., 2019, arXiv 1901.08573)."""
    clean, logits = model(x), model(x_adv)
    return cross_entropy(clean, y) + beta * _kl(clean, logits), logits


def _mart_loss(
    model: Model, x: jax.Array, x_adv: jax.Array, y: jax.Array, beta: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Computes MART's loss (Wang et al., ICLR 2020).

    It is CE(q', y) − log(1.0001 − max_{k≠y} q'_k) + β·KL(q ‖ q')·(1 − q_y).
    """
    clean, logits = model(x), model(x_adv)
    label = jax.nn.one_hot(y.argmax(axis=-1), y.shape[-1])  # y may be smoothed.
    best_wrong = jnp.max(jax.nn.softmax(logits) * (1 - label), axis=-1)
    doubt = 1 - jnp.sum(jax.nn.softmax(clean) * label, axis=-1)
    boosted = cross_entropy(logits, y) - jnp.log(1.0001 - best_wrong)
    return boosted + beta * _kl(clean, logits) * doubt, logits


def _fare_loss(
    model: Model, x: jax.Array, x_adv: jax.Array, y: jax.Array, beta: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Computes ‖features(x + δ) − y‖² (Schlarmann et al., 2024, arXiv 2402.12336)."""
    features = model(x_adv)
    return _squared_distance(features, y), features


def _near_zero(threat: Threat, key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    return 0.001 * jax.random.normal(key, shape)


def _label(model: Model, x: jax.Array, y: jax.Array) -> jax.Array:
    return y


def _clean_prediction(model: Model, x: jax.Array, y: jax.Array) -> jax.Array:
    # CE(q', q) is KL(q ‖ q') plus the entropy of q, which δ does not change.
    return jax.nn.softmax(model(x))


OBJECTIVES = {
    "at": Objective(_plain_loss, Threat.sample, _label, mixes=True),
    "trades": Objective(_trades_loss, _near_zero, _clean_prediction, mixes=False),
    "mart": Objective(_mart_loss, _near_zero, _label, mixes=False),
    "fare": Objective(
        _fare_loss,
        Threat.sample,
        _label,
        mixes=False,
        labelled=False,
        attack_loss=_squared_distance,
    ),
    "natural": Objective(_plain_loss, None, _label, mixes=True),
}
