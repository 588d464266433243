"""Runs an attack for a caller of `rv.attacks`, and warns of anything that may have blunted it."""

import itertools
from collections.abc import Callable, Generator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from robust_vit_jax.arrays import is_traced
from robust_vit_jax.attacks import gradient_masking
from robust_vit_jax.attacks.callbacks import module_errors
from robust_vit_jax.attacks.capacity import mesh_for, wanted_size
from robust_vit_jax.attacks.compiled import attack_one_batch, delta_or_nan, run_to_the_end
from robust_vit_jax.attacks.goal import NO_TARGET, Goal, Jobs
from robust_vit_jax.attacks.inputs import Problem, check_counts
from robust_vit_jax.attacks.pool import Pool
from robust_vit_jax.attacks.precision import chosen_precision, victims_by_stage
from robust_vit_jax.attacks.programs import one_call
from robust_vit_jax.attacks.protocol import Attack, Context, Victim, where
from robust_vit_jax.attacks.repair import repaired
from robust_vit_jax.attacks.stages import Stage
from robust_vit_jax.attacks.verdicts import Clean, Verdict, run_stages
from robust_vit_jax.errors import UserError
from robust_vit_jax.runtime.console import log

_NAN_MESSAGE = (
    "The model's output or input gradient is NaN, so it cannot be attacked. Find the operation "
    "that makes it with JAX_DEBUG_NANS=1."
)


@one_call()
@module_errors()
def run_once(attack: Attack, problem: Problem, early_stop: bool) -> jax.Array:
    """Runs an attack once on all the images as one batch, and returns the adversarial images."""
    _check_differentiable(problem.victim)
    context, count = _as_one_batch(problem, early_stop), len(problem.labels)
    victim_key = jax.random.fold_in(problem.key, count)
    delta = delta_or_nan(run_to_the_end(attack, context, jnp.ones(count, bool), victim_key))
    if not is_traced(delta) and not jnp.isfinite(delta).all():
        raise UserError(_NAN_MESSAGE)
    return context.jobs.images + delta


@one_call()
@module_errors()
def run_in_pool(
    stages_for: Callable[[bool], Sequence[Stage]],
    problem: Problem,
    batch_size: int,
    restore: bool = False,
    early_stop: bool = True,
    precision: str = "float32",
) -> jax.Array:
    """Runs the stages of an attack, and returns the adversarial images.

    `stages_for` returns the stages, given whether the model is randomised. With `restore`, an image
    that resists them all is returned unperturbed.
    """
    check_counts(batch_size=batch_size)
    model, victim, threat, images, labels, key, targets, _ = problem
    goal = Goal(targets is not None, early_stop)

    def stages_if(randomized: bool) -> list[Stage]:
        return [stage.aimed() if goal.aimed else stage for stage in stages_for(randomized)]

    # The last term detects an enclosing jit even if none of its arguments reaches this call.
    if is_traced(*jax.tree.leaves(problem), jnp.add(0, 0)):
        if stages_if(False)[0].needs_gradient:
            _check_differentiable(victim)
        context = _as_one_batch(problem, early_stop)
        proposals, broken = attack_one_batch(stages_if(victim.takes_key), context)
        return jnp.asarray(where(broken, proposals, context.jobs.images)) if restore else proposals

    randomized = gradient_masking.is_randomized(victim, images)
    attacked = repaired(victim, threat, images)
    if attacked.repair and not randomized:  # Saturated outputs hide any randomness.
        randomized = gradient_masking.is_randomized(attacked, images)
    if not randomized:
        gradient_masking.check_independent(victim, images[0])
    stages, mesh = stages_if(randomized), mesh_for(victim)
    if stages[0].needs_gradient:
        _check_differentiable(attacked)
    size = wanted_size(victim, mesh, batch_size, images.shape)
    pool = Pool(victim, threat, key, mesh, size, goal, attacked)
    pool.randomized, precision = randomized, chosen_precision(precision, model, mesh)
    victim_of = victims_by_stage(model, pool.attacked, precision, mesh, (size, *images.shape[1:]))
    parts = [slice(start, start + size) for start in range(0, len(labels), size)]
    batches = ((images[i], labels[i], targets[i] if goal.aimed else None) for i in parts)
    clean = Clean.joined(list(itertools.starmap(pool.classify, batches)))
    if not clean.finite.all():
        raise UserError(_NAN_MESSAGE)
    for warning in _doubts(attacked, stages, clean, randomized):
        log.warning(warning)
    result = images.astype(np.float32)

    def attack(stage: Stage, wanted: np.ndarray) -> Generator[Verdict, None, None]:
        indices = np.flatnonzero(wanted).tolist()
        examples = (clean.example(i, images[i]) for i in indices)
        bursts = pool.attack(
            stage, examples, clean.classes, lambda v: v.broken or not restore, victim_of(stage)
        )
        for verdict in itertools.chain.from_iterable(bursts):
            if verdict.not_finite:
                raise UserError(_NAN_MESSAGE)
            if verdict.image is not None:
                result[verdict.place] = verdict.image
            yield verdict

    wanted = clean.short_of(goal) | (not early_stop)
    for outcome in run_stages(stages, clean, wanted, attack, goal.aimed):
        name, count = outcome.stage.name, outcome.zero_gradients
        if stuck := gradient_masking.zero_gradients(name, count, outcome.attacked):
            log.warning(stuck)
    return jnp.asarray(result)


def _check_differentiable(victim: Victim) -> None:
    if not victim.differentiable:
        raise UserError(
            "The model has no gradient that JAX or PyTorch can compute, which this attack needs. "
            "Use rv.attacks.square, or attack a differentiable twin of the model."
        )


def _as_one_batch(problem: Problem, early_stop: bool) -> Context:
    images, labels = jnp.asarray(problem.images, jnp.float32), jnp.asarray(problem.labels)
    aimed, zeros = problem.targets is not None, jnp.zeros(len(labels), jnp.int32)
    targets = jnp.asarray(problem.targets) if aimed else zeros + NO_TARGET
    jobs = Jobs(images, labels, targets, jnp.arange(len(labels)), zeros)
    return Context(problem.victim, problem.threat, jobs, problem.key, Goal(aimed, early_stop))


def _doubts(victim: Victim, stages: Sequence[Stage], clean: Clean, randomized: bool) -> list[str]:
    """Returns a warning for each sign that the attack will not do what its caller expects."""
    warnings = []
    if randomized and not (victim.takes_key and stages[0].averages):
        warnings.append(gradient_masking.RANDOMIZED)
    if victim.repair:
        warnings.append(gradient_masking.repair_sentence(victim.repair.findings()))
    if stages[0].targets and clean.correct.mean() <= 1 / clean.classes:
        warnings.append(
            f"The model already gets {np.sum(~clean.correct)} of the {len(clean.labels)} labels "
            "wrong, so those images are not attacked. With targeted=True, `labels` are still the "
            "true classes. Give the classes to aim at as `targets`."
        )
    return warnings
