"""What an attack tries to achieve: any wrong class, or a class that the user chose."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import struct

from robust_vit_jax.attacks.losses import aimed_loss, chosen_loss, margin

NO_TARGET = -1


class Jobs(NamedTuple):
    """A batch of images, each with the run of an attack that it is in.

    Attributes:
        images: the clean images.
        labels: their true classes.
        targets: each image's target class, or `NO_TARGET`.
        indices: each image's index in the whole test set.
        runs: how many runs, over all restarts and targets, each image has had before this one.
        clearance: how much further past the boundary the minimum-norm search must go, since its
            last example proved to be none.
    """

    images: jax.Array
    labels: jax.Array
    targets: jax.Array
    indices: jax.Array
    runs: jax.Array
    clearance: jax.Array | float = 0.0

    def perturbed(self, delta: jax.Array) -> jax.Array:
        # The clip changes no pixel. Without it, XLA's sum over three channels takes a CPU ten
        # times as long.
        return jnp.clip(self.images + delta, 0, 1)


class Goal(struct.PyTreeNode):
    """The condition under which an attack has succeeded.

    Attributes:
        aimed: whether the model must predict the job's target. Otherwise any wrong class will do,
            and a target only guides the search.
        early_stop: whether a run ends at its first success. Otherwise it goes on raising its loss,
            which makes the result transfer better to other models.
    """

    aimed: bool = struct.field(pytree_node=False, default=False)
    early_stop: bool = struct.field(pytree_node=False, default=True)

    def reached(self, logits: jax.Array, jobs: Jobs) -> jax.Array:
        """Returns bool[batch]: whether the logits meet the goal."""
        predictions = logits.argmax(axis=-1)
        return predictions == jobs.targets if self.aimed else predictions != jobs.labels

    def stops(self, logits: jax.Array, jobs: Jobs) -> jax.Array:
        """Returns bool[batch]: whether a run that has come to these logits ends in success."""
        return self.reached(logits, jobs) & self.early_stop

    def margin(self, logits: jax.Array, jobs: Jobs) -> jax.Array:
        """Returns how far the logits are past the goal. It is negative until they reach it."""
        return -margin(logits, jobs.targets) if self.aimed else margin(logits, jobs.labels)

    def loss(self, number: int, logits: jax.Array, jobs: Jobs) -> jax.Array:
        """Returns the loss with that `loss_number`, in the form that leads to this goal."""
        if self.aimed:
            return aimed_loss(number, logits, jobs.targets)
        return chosen_loss(number, logits, jobs.labels, jobs.targets)
