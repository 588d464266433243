"""Recognises an evaluation's models and images, so that it resumes only from its own verdicts."""

import hashlib
from collections.abc import Sequence

import jax
import numpy as np

from robust_vit_jax import __version__
from robust_vit_jax.attacks.gradient_masking import is_randomized
from robust_vit_jax.attacks.inputs import Model
from robust_vit_jax.attacks.pool import Pool
from robust_vit_jax.evaluation.examples import Examples
from robust_vit_jax.evaluation.journal import Identity, Journal
from robust_vit_jax.models.classifier import Classifier


def begin_journal(
    journal: Journal,
    models: Sequence[Model],
    pool: Pool,
    examples: Examples,
    first: np.ndarray,
    digest: str,
    seed: int,
) -> list[bool]:
    """Gives the journal this evaluation's identity. Returns whether each model is randomised.

    `models` are the pool's victim and any source model. `first` are the first few images of the
    examples, and `digest` is that of them all.
    """
    indices = np.arange(len(examples.indices))
    victims = [pool.victim, pool.attacked.replace(repair=None)][: len(models)]
    weights, logits, randomized = hashlib.sha256(), [], []
    for model, victim in zip(models, victims, strict=True):
        for leaf in jax.tree.leaves(victim):
            is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(
                leaf.dtype, jax.dtypes.prng_key
            )
            weights.update(np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes())
        randomized.append(not isinstance(model, Classifier) and is_randomized(victim, first))
        if not randomized[-1]:
            # The probe lies between grey levels, to tell apart a model that rounds its input.
            probe = 0.01 + 0.977 * first[:1], np.zeros(1, int)
            alone = Pool(victim, pool.threat, pool.key, pool.mesh, pool.size)
            logits += alone.classify(*probe, None).first_logits.tolist()
    threat = {"norm": pool.threat.norm, "eps": pool.threat.eps}
    if examples.targets is not None:
        threat["targets"] = hashlib.sha256(examples.targets.astype("<i4").tobytes()).hexdigest()
    if pool.transfers:
        threat["transfer"] = True
    identity = Identity(weights.hexdigest(), logits, digest, threat, seed, __version__)
    certain = all(isinstance(model, Classifier) for model in models)
    journal.begin(identity, examples.read(indices, pool.size), certain=certain)
    return randomized
