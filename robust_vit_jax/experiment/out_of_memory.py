"""Tells the user which keys to change when training or evaluation runs out of memory."""

from contextlib import AbstractContextManager

import jax
from ml_collections import ConfigDict

from robust_vit_jax.config.derived import evaluation_batch_size, loss_depends_on_micro_batches
from robust_vit_jax.models.custom import CUSTOM
from robust_vit_jax.runtime.memory import explain_out_of_memory


def explain_training_oom(config: ConfigDict) -> AbstractContextManager[None]:
    """Returns a context that adds the cures to an out-of-memory error in training."""
    accumulate, changes_the_loss = f"raise accumulation above {config.accumulation}", []
    cures = _remat_cure(config)
    if loss_depends_on_micro_batches(config):
        changes_the_loss.append(accumulate)
    else:
        cures.insert(0, accumulate)
    if jax.device_count() > 1 and not config.shard_parameters:
        cures.append("set shard_parameters=true")
    changes_the_loss.append("lower batch_size")
    cure = f"For another experiment, {' or '.join(changes_the_loss)}."
    if cures:
        cure = f"To go on with this run, {' or '.join(cures)}. {cure}"
    return explain_out_of_memory("train", f"{cure} --mode=plan tells what fits a GPU.")


def explain_evaluation_oom(config: ConfigDict) -> AbstractContextManager[None]:
    """Returns a context that adds the cures to an out-of-memory error in evaluation."""
    cures = [f"Set eval.batch_size below {evaluation_batch_size(config)}", *_remat_cure(config)]
    return explain_out_of_memory("evaluate", f"{' or '.join(cures)}. What was saved is intact.")


def _remat_cure(config: ConfigDict) -> list[str]:
    return [] if config.remat or config.model.name == CUSTOM else ["set remat=true"]
