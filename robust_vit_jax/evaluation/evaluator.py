"""Runs attacks over a test set, stage by stage, on the images that are still robust.

In a cluster, each process attacks its share of the images on its local devices, and every process
receives every verdict.
"""

import contextlib
import dataclasses
import hashlib
import itertools
import math
from collections.abc import Generator, Mapping, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh

from robust_vit_jax.attacks.capacity import bytes_per_image, images_that_fit, wanted_size
from robust_vit_jax.attacks.goal import Goal
from robust_vit_jax.attacks.gradient_masking import depends_on_batch, is_randomized
from robust_vit_jax.attacks.inputs import Model
from robust_vit_jax.attacks.own import Own, own_verdicts
from robust_vit_jax.attacks.own_signature import OwnAttack
from robust_vit_jax.attacks.pool import Pool
from robust_vit_jax.attacks.precision import victims_by_stage
from robust_vit_jax.attacks.protocol import AsFunction, Victim
from robust_vit_jax.attacks.repair import PROBES, Repair, repaired
from robust_vit_jax.attacks.stages import Stage
from robust_vit_jax.attacks.verdicts import Clean, Outcome, Verdict, run_stages
from robust_vit_jax.evaluation.attack_names import (
    DEFAULT_CURVE_ATTACKS,
    RADIUS_SEARCH,
    stages_of,
    title,
)
from robust_vit_jax.evaluation.examples import Examples
from robust_vit_jax.evaluation.identity import begin_journal
from robust_vit_jax.evaluation.journal import Journal, bluntness, digest_each, stage_key
from robust_vit_jax.evaluation.results import Results, Runs
from robust_vit_jax.evaluation.victims import exact_victim, is_built_in
from robust_vit_jax.models.classifier import Classifier
from robust_vit_jax.runtime.console import Progress, log
from robust_vit_jax.runtime.devices import replicated
from robust_vit_jax.runtime.hosts import gather, is_leader, on_leader, pool_results, process_share
from robust_vit_jax.runtime.memory import free_bytes
from robust_vit_jax.text import format_length
from robust_vit_jax.threat import Threat

PICTURED = 6  # The figure of examples shows this many adversarial images.
_PIXELS_PER_EXCHANGE = 2**22


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """The settings of an evaluation, which `run` applies to a model and a test set.

    `precision` is that of the attacks' passes, and not `auto`. `curve` holds further radii, at
    which the `curve_attacks` run. With a `source`, the attacks are made on it and transferred.
    The `attacks` also run under each of the further `threats`. `own` holds the function of each
    name among them that is the user's own.
    """

    threat: Threat
    attacks: Sequence[str]
    step_size: float
    seed: int
    mesh: Mesh
    batch_size: int
    curve: Sequence[float] = ()
    save_adversarial: bool = False
    show_progress: bool = True
    precision: str = "float32"
    curve_attacks: Sequence[str] = DEFAULT_CURVE_ATTACKS
    source: Model | None = None
    threats: Sequence[Threat] = ()
    own: Mapping[str, OwnAttack] = dataclasses.field(default_factory=dict)

    def run(self, model: Model, examples: Examples, journal: Journal) -> Results:
        """Classifies and attacks the examples, and resumes from the verdicts in the journal."""
        models = [model] if self.source is None else [model, self.source]
        first = np.stack(list(examples.images(np.arange(min(PROBES, len(examples.indices))))))
        pool = self._pool(models, examples, first)
        clean, digest = self._classify(pool, examples)
        if self.show_progress:
            count = len(clean.labels)
            log.info(
                "Natural accuracy: %.1f%% of %s images.", 100 * clean.correct.mean(), f"{count:,}"
            )
        randomized = on_leader(
            lambda: begin_journal(journal, models, pool, examples, first, digest, self.seed)
        )
        if pool.attacked.repair and not randomized[-1]:  # Saturated outputs hide any randomness.
            randomized[-1] = on_leader(lambda: is_randomized(pool.attacked, first))
        pool.randomized = any(randomized)
        # `rv.evaluate` refuses such a function, but a module that has been trained gets its report.
        trained = isinstance(model, Classifier) and not is_built_in(model)
        dependent = trained and depends_on_batch(pool.victim, first[0])
        stage_keys: list[str] = []
        shape = (pool.size, *examples.image_shape)
        victim_of = victims_by_stage(models[-1], pool.attacked, self.precision, self.mesh, shape)

        def chain(name: str, threat: Threat, alive: np.ndarray) -> list[Outcome]:
            """Runs all stages of an attack under that threat, on the images that are `alive`."""
            stages = self._stages(name, threat, randomized[-1])
            stages = [stage.aimed() if pool.goal.aimed else stage for stage in stages]
            stage_keys.extend(self._key(stage, threat) for stage in stages)
            # The search's examples are the nearest, so no others are kept for the figure.
            pictures = name == RADIUS_SEARCH or RADIUS_SEARCH not in names
            setting = _Setting(
                pool.with_threat(threat), models[-1], examples, clean, journal, pictures
            )

            def attack(stage: Stage, alive: np.ndarray) -> Generator[Verdict, None, None]:
                heading = f"{title(name)}, {title(stage.name)}" if len(stages) > 1 else title(name)
                if threat != self.threat:
                    heading += f", {threat.norm} ε = {format_length(float(threat.eps))}"
                # Within a radius of 0 there is nothing to find.
                has_room = threat.eps > 0 or stage.searches
                return self._verdicts(heading, stage, victim_of(stage), setting, alive & has_room)

            return run_stages(stages, clean, alive, attack, pool.goal.aimed)

        names, threats = self._feasible(self.attacks, pool), [self.threat, *self.threats]
        pairs = dict.fromkeys((name, threat) for threat in threats for name in names)
        # The user's own go first, under every threat, so that a mistake in one shows early.
        order = sorted(pairs, key=lambda pair: pair[0] not in self.own)
        runs = {pair: chain(*pair, clean.short_of(pool.goal)) for pair in order}
        further = {threat: {name: runs[name, threat] for name in names} for threat in threats}
        outcomes = further.pop(self.threat)
        curve: dict[float, Runs] = {}
        for name in self._feasible(self.curve_attacks, pool):
            alive = clean.correct
            for radius in sorted(set(map(float, self.curve)) - {0}):
                # An image stays broken at any larger radius.
                if name in outcomes and radius >= self.threat.eps:
                    alive = alive & outcomes[name][-1].robust
                threat = Threat(self.threat.norm, radius)
                curve.setdefault(radius, {})[name] = chain(name, threat, alive)
                alive = curve[radius][name][-1].robust
        on_leader(lambda: journal.finish(stage_keys))
        return Results(
            clean,
            self.threat,
            outcomes,
            curve,
            further,
            randomized=pool.randomized,
            takes_key=pool.attacked.takes_key,
            batch_dependent=dependent,
            aimed=pool.goal.aimed,
            repair=pool.attacked.repair or Repair(),
            differentiable=pool.victim.differentiable and pool.attacked.differentiable,
            digest=digest,
        )

    def _feasible(self, names: Sequence[str], pool: Pool) -> list[str]:
        """Returns the attacks, with Square in place of ours if the model has no gradient."""
        if pool.attacked.differentiable:
            return list(names)
        return list(dict.fromkeys(name if name in self.own else "square" for name in names))

    def _stages(self, name: str, threat: Threat, randomized: bool) -> list[Stage]:
        if name in self.own:
            return [Stage(name, Own())]
        eps, radius, step_size = float(self.threat.eps), float(threat.eps), self.step_size
        if threat.norm != self.threat.norm:
            step_size = radius / 4
        else:
            step_size = step_size * (radius / eps) if eps else step_size or radius / 4
        return stages_of(name, threat.norm, step_size, randomized)

    def _key(self, stage: Stage, threat: Threat) -> str:
        other_norm = None if threat.norm == self.threat.norm else threat.norm
        return stage_key(stage, float(threat.eps), other_norm)

    def _pool(self, models: Sequence[Model], examples: Examples, first: np.ndarray) -> Pool:
        """Returns the pool that attacks the last of the models, and judges by the first."""
        victims = [exact_victim(model, first) for model in models]
        victims = jax.device_put(victims, replicated(self.mesh))
        attacked = self._repaired(models[-1], victims[-1], first)
        size = min(self._pool_size(victim, examples) for victim in [*victims[:-1], attacked])
        key, transfers = jax.random.key(self.seed), self.source is not None
        goal = Goal(aimed=examples.targets is not None, early_stop=not transfers)
        return Pool(victims[0], self.threat, key, self.mesh, size, goal, attacked, transfers)

    def _repaired(self, model: Model, victim: Victim, first: np.ndarray) -> Victim:
        """Diagnoses a user's model, under the first threat model that there is an attack for."""
        threats = [self.threat, *self.threats] if self.attacks else []
        threats += [Threat(self.threat.norm, radius) for radius in self.curve]
        if RADIUS_SEARCH in self.attacks:  # It runs even if ε is 0.
            diameter = self.threat.geometry.diameter(first[0].size)
            threats.append(Threat(self.threat.norm, 4 / 255 * diameter))
        threat = next((threat for threat in threats if threat.eps), None)
        if threat is None or is_built_in(model):
            return victim
        victim = repaired(victim, threat, first)
        if not victim.differentiable and self.show_progress:
            log.info("The model has no gradient, so Square takes the place of the other attacks.")
        return victim

    def _pool_size(self, victim: Victim, examples: Examples) -> int:
        """Returns how many images to attack at a time.

        That is about `batch_size`, or as many as fit on the fullest device of any process.
        """
        shape = (len(examples.indices), *examples.image_shape)
        wanted = wanted_size(victim, self.mesh, self.batch_size, shape)
        if (free := free_bytes(self.mesh)) is None:
            return wanted
        each = bytes_per_image(victim, examples.image_shape, self.mesh)
        size = self.mesh.size * min(gather(images_that_fit(wanted // self.mesh.size, each, free)))
        if size < wanted and self.show_progress:
            log.info("Attacking %d images at a time, since %d do not fit.", size, wanted)
        return size

    def _classify(self, pool: Pool, examples: Examples) -> tuple[Clean, str]:
        """Returns the model's results on the clean images, and a digest of the test set."""
        count = len(examples.indices)
        starts = process_share(np.arange(0, count, pool.size)).tolist()
        indices = np.array([i for s in starts for i in range(s, min(s + pool.size, count))], int)
        results: list[tuple[int, Clean, bytes]] = []

        def aims(start: int) -> np.ndarray | None:
            return None if examples.targets is None else examples.targets[start:][: pool.size]

        with (
            contextlib.closing(examples.read(indices, pool.size)) as batches,
            contextlib.closing(self._progress("Natural", count, 0)) as progress,
        ):
            work = (
                [(start, pool.classify(*batch, aims(start)), digest_each(*batch))]
                for start, batch in zip(starts, batches, strict=True)
            )
            for received in pool_results(work):
                results += received
                images = sum(len(clean.labels) for _, clean, _ in received)
                progress.advance(images, images)
        _, cleans, digests = zip(*sorted(results, key=lambda result: result[0]), strict=True)
        return Clean.joined(cleans), hashlib.sha256(b"".join(digests)).hexdigest()

    def _verdicts(
        self, heading: str, stage: Stage, victim: Victim, setting: "_Setting", alive: np.ndarray
    ) -> Generator[Verdict, None, None]:
        """Yields the verdicts that the journal holds, then attacks the other images."""
        pool, _, examples, clean, journal, pictures = setting
        key, waiting = self._key(stage, pool.threat), alive.copy()
        same_norm = pool.threat.norm == self.threat.norm
        save, blunt = self.save_adversarial and same_norm, bluntness(victim)

        def counts(verdict: Verdict) -> bool:
            """Checks for a real success, not just a NaN, within the evaluation's own threat."""
            real = verdict.broken and not verdict.not_finite
            return bool(real and same_norm and verdict.radius <= self.threat.eps)

        if stage.name in self.own:  # Its code may have changed since.
            on_leader(lambda: journal.forget(key))
        pictured: list[int] = []  # These are the labels of the adversarial images that are kept.
        for verdict, has_image in on_leader(lambda: list(journal.verdicts(key, blunt))):
            if alive[verdict.place]:
                yield verdict
                if has_image:
                    pictured.append(clean.labels[verdict.place])
                waiting[verdict.place] = save and counts(verdict) and not has_image
        indices, total = np.flatnonzero(waiting), int(alive.sum())
        per_class = -(-PICTURED // len(np.unique(clean.labels)))

        def wants_image(verdict: Verdict) -> bool:
            """Checks whether an image will be saved or shown. No other leaves its device."""
            label, count = clean.labels[verdict.place], len(pictured)
            rare = count < 2 * PICTURED and pictured.count(label) < per_class
            keep = counts(verdict) and (save or (pictures and (count < PICTURED or rare)))
            if keep:
                pictured.append(label)
            return bool(keep)

        if len(indices):
            local, done = process_share(indices), total - len(indices)
            slots, dearest = pool.size * jax.process_count(), 0
            if not (own := self.own.get(stage.name)):
                forward, _ = stage.attack.passes(clean.classes)
                dearest = stage.runs(clean.classes) * stage.attack.iterations * forward
            with (
                contextlib.closing(examples.images(local)) as images,
                contextlib.closing(
                    self._progress(heading, total, done, slots, dearest)
                ) as progress,
            ):
                queue = itertools.starmap(clean.example, zip(local.tolist(), images, strict=True))
                if own:
                    work = own_verdicts(stage.name, own, setting.shown, pool, queue, wants_image)
                else:
                    work = pool.attack(stage, queue, clean.classes, wants_image, victim)
                most = _PIXELS_PER_EXCHANGE / math.prod(examples.image_shape) if save else math.inf
                for verdicts in pool_results(work, most):
                    for verdict in verdicts:
                        yield verdict
                        if is_leader():
                            journal.add(key, verdict, blunt)
                    journal.commit()
                    turns = np.searchsorted(indices, [verdict.place for verdict in verdicts])
                    progress.finish_images([each.forward or 1 for each in verdicts], turns.tolist())

    def _progress(
        self, heading: str, total: int, done: int, slots: int = 1, most: int = 0
    ) -> Progress:
        title = f"Evaluating {heading}"
        return Progress(title, total, "images", done, self.show_progress, slots, most)


class _Setting(NamedTuple):
    """What a stage runs with. `attacked` is the model that the pool attacks, as it was given.

    `pictures` says whether to keep some examples for the figure.
    """

    pool: Pool
    attacked: Model
    examples: Examples
    clean: Clean
    journal: Journal
    pictures: bool

    @property
    def shown(self) -> Model:
        """The model that a user's own attack gets."""
        victim = self.pool.attacked
        plain = isinstance(self.attacked, Classifier) and not victim.repair
        return victim.model if plain else AsFunction(victim)
