"""`max_drop`: moves a trained model back towards its start, until its accuracy is within budget.

Weights that were fine-tuned from one start can be averaged (Wortsman et al., 2022, arXiv
2109.01903), and robustness then falls as natural accuracy returns.
"""

import optax
from ml_collections import ConfigDict

from robust_vit_jax.evaluation.report import Budget
from robust_vit_jax.experiment.build_data import RunData
from robust_vit_jax.experiment.build_evaluator import holdout_accuracy
from robust_vit_jax.models.classifier import Classifier
from robust_vit_jax.runtime.console import log
from robust_vit_jax.training.state import TrainState

_SHARES = [step / 20 for step in range(20, 0, -1)]


def within_budget(
    config: ConfigDict, data: RunData, state: TrainState
) -> tuple[TrainState, Budget]:
    """Returns the state whose result keeps as much of the training as `max_drop` allows.

    If it allows none, that is the share which loses least. The trained weights stay in the state.
    """
    assert state.initial is not None

    def mixed(share: float) -> Classifier:
        model: Classifier = optax.incremental_update(state.result, state.initial, share)
        return model

    before, accuracy = holdout_accuracy(config, data, state.initial), {}
    for share in _SHARES:
        accuracy[share] = holdout_accuracy(config, data, mixed(share))
        if met := before - accuracy[share] <= config.max_drop + 1e-9:
            break
    share = max(accuracy, key=accuracy.__getitem__)
    budget = Budget(
        points=config.max_drop,
        met=met,
        share=share,
        images=len(data.holdout),
        before=before,
        after=accuracy[share],
    )
    message = (
        "Keeping %.0f%% of the training, with %.1f%% of held-out images correct (%.1f%% before)."
    )
    log.info(message, 100 * share, accuracy[share], before)
    return state._replace(average=mixed(share)), budget
