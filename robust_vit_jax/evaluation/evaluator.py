"""Runs attacks over a test set, stage by stage, on the images that are still robust.

In a cluster, each process attacks a share on its own devices, and all learn every verdict.
"""

import contextlib
import dataclasses
import hashlib
import math
from collections.abc import Callable, Generator, Sequence

import jax
import numpy as np
from jax.sharding import Mesh

from robust_vit_jax import __version__
from robust_vit_jax.attacks.capacity import bytes_per_image, images_that_fit
from robust_vit_jax.attacks.gradient_masking import depends_on_batch, is_randomized
from robust_vit_jax.attacks.inputs import Model, as_victim
from robust_vit_jax.attacks.pool import Clean, Example, Outcome, Pool, Verdict, run_stages
from robust_vit_jax.attacks.protocol import Victim
from robust_vit_jax.attacks.stages import Stage, ensemble
from robust_vit_jax.evaluation.attack_names import stages_of, title
from robust_vit_jax.evaluation.journal import (
    Identity,
    Journal,
    digest_each,
    digest_in_sequence,
    stage_key,
)
from robust_vit_jax.models.classifier import Classifier
from robust_vit_jax.models.custom import Custom
from robust_vit_jax.runtime.chunks import attack_batch_size
from robust_vit_jax.runtime.console import Progress, log
from robust_vit_jax.runtime.devices import replicated
from robust_vit_jax.runtime.hosts import gather, is_leader, on_leader, pooled, process_share
from robust_vit_jax.runtime.memory import free_bytes
from robust_vit_jax.text import format_length
from robust_vit_jax.threat import Threat

Batches = Generator[tuple[np.ndarray, np.ndarray], None, None]
PICTURED = 6  # adversarial images in the figure
_PIXELS_PER_EXCHANGE = 2**22


@dataclasses.dataclass(frozen=True)
class Examples:
    """A test set, read on demand.

    `read(places, batch_size)` gives float images and labels. `indices` holds each one's index in
    the set from which these were chosen.
    """

    read: Callable[[np.ndarray, int], Batches]
    indices: np.ndarray
    image_shape: tuple[int, ...]
    class_names: Sequence[str] = ()

    def images(self, places: np.ndarray) -> Generator[np.ndarray, None, None]:
        with contextlib.closing(self.read(places, 16)) as batches:
            for batch, _ in batches:
                yield from map(np.copy, batch)  # A view would keep its whole batch in memory.


@dataclasses.dataclass(frozen=True)
class Results:
    clean: Clean
    randomized: bool
    takes_key: bool
    outcomes: dict[str, list[Outcome]]
    curve: dict[float, np.ndarray]
    batch_dependent: bool = False
    eps: float = 0.0

    @property
    def robust(self) -> dict[str, np.ndarray]:
        by_attack = {name: stages[-1].robust for name, stages in self.outcomes.items()}
        return {"natural": self.clean.correct, **by_attack}


@dataclasses.dataclass(frozen=True)
class Evaluator:
    threat: Threat
    attacks: Sequence[str]
    step_size: float
    seed: int
    mesh: Mesh
    batch_size: int
    curve: Sequence[float] = ()
    save_adversarial: bool = False
    show_progress: bool = True

    def run(self, model: Model, examples: Examples, journal: Journal) -> Results:
        if isinstance(model, Classifier):
            model = model.with_precision("float32")
        victim = jax.device_put(as_victim(model), replicated(self.mesh))
        size = self._pool_size(victim, examples)
        pool = Pool(victim, self.threat, jax.random.key(self.seed), self.mesh, size)
        ours = isinstance(model, Classifier)
        built_in = isinstance(model, Classifier) and not isinstance(model.network, Custom)
        clean, images = self._classify(pool, examples)
        randomized = on_leader(lambda: self._begin(pool, examples, clean, images, journal, ours))
        (first,) = examples.images(np.arange(1))
        dependent = not (randomized or built_in) and depends_on_batch(pool.victim, first)
        ran: list[str] = []

        def chain(name: str, stages: list[Stage], pool: Pool, alive: np.ndarray) -> list[Outcome]:
            def attack(stage: Stage, alive: np.ndarray) -> Generator[Verdict, None, None]:
                heading = name if len(stages) == 1 else f"{name}, {title(stage.name)}"
                return self._verdicts(heading, stage, pool, examples, clean, alive, journal)

            ran.extend(stage_key(stage, float(pool.threat.eps)) for stage in stages)
            return run_stages(stages, alive, attack)

        outcomes = {
            name: chain(
                title(name), stages_of(name, self.step_size, randomized), pool, clean.correct
            )
            for name in self.attacks
        }
        curve, alive = {}, clean.correct
        for eps in sorted(set(self.curve) - {0}):  # What a radius breaks, a larger one does too.
            wider = pool.with_threat(Threat(self.threat.norm, eps))
            heading = f"ε = {format_length(eps)}"
            alive = curve[eps] = chain(heading, ensemble("fast"), wider, alive)[-1].robust
        on_leader(lambda: journal.finish(ran))
        takes_key, eps = pool.victim.takes_key, float(self.threat.eps)
        return Results(clean, randomized, takes_key, outcomes, curve, dependent, eps)

    def _pool_size(self, victim: Victim, examples: Examples) -> int:
        """`batch_size`, or as many images as fit on the fullest device of any process."""
        shape = (len(examples.indices), *examples.image_shape)
        wanted = attack_batch_size(self.mesh, self.batch_size, shape, victim.model)
        if (free := free_bytes(self.mesh)) is None:
            return wanted
        each = bytes_per_image(victim, examples.image_shape, self.mesh)
        size = self.mesh.size * min(gather(images_that_fit(wanted // self.mesh.size, each, free)))
        if size < wanted and self.show_progress:
            log.info("Attacking %d images at a time, since %d do not fit.", size, wanted)
        return size

    def _classify(self, pool: Pool, examples: Examples) -> tuple[Clean, str]:
        """What the model makes of the clean images, and a digest of those."""
        count = len(examples.indices)
        starts = process_share(np.arange(0, count, pool.size)).tolist()
        places = np.array([i for s in starts for i in range(s, min(s + pool.size, count))], int)
        parts: list[tuple[int, Clean, bytes]] = []
        with (
            contextlib.closing(examples.read(places, pool.size)) as batches,
            contextlib.closing(self._progress("Natural", count, 0)) as progress,
        ):
            work = (
                [(start, pool.classify([batch]), digest_each(*batch))]
                for start, batch in zip(starts, batches, strict=True)
            )
            for found in pooled(work):
                parts += found
                images = sum(len(part.labels) for _, part, _ in found)
                progress.advance(images, images)
        _, cleans, digests = zip(*sorted(parts, key=lambda part: part[0]), strict=True)
        return Clean.joined(cleans), hashlib.sha256(b"".join(digests)).hexdigest()

    def _begin(
        self,
        pool: Pool,
        examples: Examples,
        clean: Clean,
        images: str,
        journal: Journal,
        ours: bool,
    ) -> bool:
        """Tells the journal what it is about. Returns whether the model is randomised."""
        first = np.stack(list(examples.images(np.arange(min(8, len(clean.labels))))))
        randomized = not ours and is_randomized(pool.victim, first)
        weights = hashlib.sha256()
        saved = journal.saved_identity()
        if saved and len(saved.images) != len(images):
            images = digest_in_sequence(examples.read(np.arange(len(clean.labels)), pool.size))
        for leaf in jax.tree.leaves(pool.victim):
            is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            weights.update(np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes())
        # Between grey levels, so that a model that rounds its input differs from one that does not.
        probe = pool.classify([(0.01 + 0.977 * first[0][None], clean.labels[:1])]).first_logits
        identity = Identity(
            weights=weights.hexdigest(),
            logits=[] if randomized else probe.tolist(),
            images=images,
            threat={"norm": self.threat.norm, "eps": self.threat.eps},
            seed=self.seed,
            release=__version__,
        )
        journal.begin(identity, certain=ours)
        return randomized

    def _verdicts(
        self,
        heading: str,
        stage: Stage,
        pool: Pool,
        examples: Examples,
        clean: Clean,
        alive: np.ndarray,
        journal: Journal,
    ) -> Generator[Verdict, None, None]:
        """Yields the verdicts that the journal holds, then attacks the other images."""
        key, waiting = stage_key(stage, float(pool.threat.eps)), alive.copy()
        save = self.save_adversarial and pool.threat is self.threat
        pictured: list[int] = []  # the labels of the images that are kept
        for verdict, has_image in on_leader(lambda: list(journal.verdicts(key))):
            if alive[verdict.place]:
                yield verdict
                pictured += [clean.labels[verdict.place]] * has_image
                waiting[verdict.place] = save and _adversarial(verdict) and not has_image
        places, total = np.flatnonzero(waiting), int(alive.sum())
        of_each_class = -(-PICTURED // len(np.unique(clean.labels)))

        def without_unwanted_images(verdicts: list[Verdict]) -> list[Verdict]:
            """Without the images that nobody will want, before they travel."""
            kept = []
            for verdict in verdicts:
                label, count = clean.labels[verdict.place], len(pictured)
                rare = count < 2 * PICTURED and pictured.count(label) < of_each_class
                keep = _adversarial(verdict) and (save or count < PICTURED or rare)
                pictured.extend([label] * keep)
                kept.append(verdict if keep else verdict._replace(image=None))
            return kept

        if len(places):
            own = process_share(places)
            with (
                contextlib.closing(examples.images(own)) as images,
                contextlib.closing(self._progress(heading, total, total - len(places))) as progress,
            ):
                queue = (
                    Example(place, image, clean.labels[place], clean.rivals[place])
                    for place, image in zip(own.tolist(), images, strict=True)
                )
                work = map(without_unwanted_images, pool.attack(stage, queue, clean.classes))
                most = _PIXELS_PER_EXCHANGE / math.prod(examples.image_shape) if save else math.inf
                for verdicts in pooled(work, most):
                    for verdict in verdicts:
                        yield verdict
                        if is_leader():
                            journal.add(key, verdict)
                    journal.commit()
                    progress.advance(len(verdicts), len(verdicts))

    def _progress(self, heading: str, total: int, done: int) -> Progress:
        return Progress(f"Evaluating {heading}", total, "images", done, shown=self.show_progress)


def _adversarial(verdict: Verdict) -> bool:
    """An image that counts as broken for a NaN has no adversarial image to show."""
    return bool(verdict.broken and not verdict.not_finite)
