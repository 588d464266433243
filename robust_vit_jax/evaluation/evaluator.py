"""Runs attacks over a test set, stage by stage, on the images that are still robust.

In a cluster, each process attacks its share of the images on its local devices, and every process
receives every verdict.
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
from robust_vit_jax.evaluation.journal import Identity, Journal, digest_all, digest_each, stage_key
from robust_vit_jax.models.classifier import Classifier
from robust_vit_jax.models.custom import Custom
from robust_vit_jax.runtime.chunks import attack_batch_size
from robust_vit_jax.runtime.console import Progress, log
from robust_vit_jax.runtime.devices import replicated
from robust_vit_jax.runtime.hosts import gather, is_leader, on_leader, pool_results, process_share
from robust_vit_jax.runtime.memory import free_bytes
from robust_vit_jax.text import format_length
from robust_vit_jax.threat import Threat

Batches = Generator[tuple[np.ndarray, np.ndarray], None, None]
PICTURED = 6  # The figure of examples shows this many adversarial images.
_PIXELS_PER_EXCHANGE = 2**22


@dataclasses.dataclass(frozen=True)
class Examples:
    """A test set that is read on demand.

    Attributes:
        read: yields batches of float images and labels, given the examples' positions in this test
            set and a batch size.
        indices: each example's index in the dataset from which this test set was chosen.
        image_shape: the shape of one image.
        class_names: the name of each class, if they are known.
    """

    read: Callable[[np.ndarray, int], Batches]
    indices: np.ndarray
    image_shape: tuple[int, ...]
    class_names: Sequence[str] = ()

    def images(self, positions: np.ndarray) -> Generator[np.ndarray, None, None]:
        """Yields the images at those positions, one at a time."""
        with contextlib.closing(self.read(positions, 16)) as batches:
            for batch, _ in batches:
                yield from map(np.copy, batch)  # A view would keep its whole batch in memory.


@dataclasses.dataclass(frozen=True)
class Results:
    """The results of an evaluation for each image, from which the report is computed.

    Attributes:
        clean: the model's results on the clean images.
        randomized: whether the model gives different logits at each call.
        takes_key: whether the model takes a random key.
        outcomes: for each attack, the outcome of each of its stages.
        curve: for each further radius, whether each image is robust.
        batch_dependent: whether an image's logits depend on the other images in its batch.
        eps: the radius of the attacks in `outcomes`.
    """

    clean: Clean
    randomized: bool
    takes_key: bool
    outcomes: dict[str, list[Outcome]]
    curve: dict[float, np.ndarray]
    batch_dependent: bool = False
    eps: float = 0.0

    @property
    def robust(self) -> dict[str, np.ndarray]:
        """Whether each image is classified correctly, under `natural` and under each attack."""
        by_attack = {name: stages[-1].robust for name, stages in self.outcomes.items()}
        return {"natural": self.clean.correct, **by_attack}

    @property
    def stage_outcomes(self) -> list[Outcome]:
        """The outcomes of all stages of all attacks, in the order in which they ran."""
        return [outcome for stages in self.outcomes.values() for outcome in stages]


@dataclasses.dataclass(frozen=True)
class Evaluator:
    """The settings of an evaluation, which `run` applies to a model and a test set."""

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
        """Classifies and attacks the examples, and resumes from the verdicts in the journal."""
        if isinstance(model, Classifier):
            model = model.with_precision("float32")
        victim = jax.device_put(as_victim(model), replicated(self.mesh))
        size = self._pool_size(victim, examples)
        pool = Pool(victim, self.threat, jax.random.key(self.seed), self.mesh, size)
        is_classifier = isinstance(model, Classifier)
        built_in = isinstance(model, Classifier) and not isinstance(model.network, Custom)
        clean, digest = self._classify(pool, examples)
        randomized = on_leader(lambda: self._begin(pool, examples, digest, journal, is_classifier))
        (first,) = examples.images(np.arange(1))
        dependent = not (randomized or built_in) and depends_on_batch(pool.victim, first)
        stage_keys: list[str] = []

        def chain(name: str, stages: list[Stage], pool: Pool, alive: np.ndarray) -> list[Outcome]:
            def attack(stage: Stage, alive: np.ndarray) -> Generator[Verdict, None, None]:
                heading = name if len(stages) == 1 else f"{name}, {title(stage.name)}"
                return self._verdicts(heading, stage, pool, examples, clean, alive, journal)

            stage_keys.extend(stage_key(stage, float(pool.threat.eps)) for stage in stages)
            return run_stages(stages, alive, attack)

        outcomes = {}
        for name in self.attacks:
            stages = stages_of(name, self.step_size, randomized)
            outcomes[name] = chain(title(name), stages, pool, clean.correct)
        curve, alive = {}, clean.correct
        for eps in sorted(set(self.curve) - {0}):  # An image stays broken at any larger radius.
            wider = pool.with_threat(Threat(self.threat.norm, eps))
            heading = f"ε = {format_length(eps)}"
            alive = curve[eps] = chain(heading, ensemble("fast"), wider, alive)[-1].robust
        on_leader(lambda: journal.finish(stage_keys))
        takes_key, eps = pool.victim.takes_key, float(self.threat.eps)
        return Results(clean, randomized, takes_key, outcomes, curve, dependent, eps)

    def _pool_size(self, victim: Victim, examples: Examples) -> int:
        """Returns how many images to attack at a time.

        That is about `batch_size`, or as many as fit on the fullest device of any process.
        """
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
        """Returns the model's results on the clean images, and a digest of the test set."""
        count = len(examples.indices)
        starts = process_share(np.arange(0, count, pool.size)).tolist()
        indices = np.array([i for s in starts for i in range(s, min(s + pool.size, count))], int)
        results: list[tuple[int, Clean, bytes]] = []
        with (
            contextlib.closing(examples.read(indices, pool.size)) as batches,
            contextlib.closing(self._progress("Natural", count, 0)) as progress,
        ):
            work = (
                [(start, pool.classify([batch]), digest_each(*batch))]
                for start, batch in zip(starts, batches, strict=True)
            )
            for received in pool_results(work):
                results += received
                images = sum(len(clean.labels) for _, clean, _ in received)
                progress.advance(images, images)
        _, cleans, digests = zip(*sorted(results, key=lambda result: result[0]), strict=True)
        return Clean.joined(cleans), hashlib.sha256(b"".join(digests)).hexdigest()

    def _begin(
        self, pool: Pool, examples: Examples, digest: str, journal: Journal, is_classifier: bool
    ) -> bool:
        """Gives the journal this evaluation's identity. Returns whether the model is randomised."""
        indices = np.arange(len(examples.indices))
        first = np.stack(list(examples.images(indices[:8])))
        randomized = not is_classifier and is_randomized(pool.victim, first)
        saved = journal.saved_identity()
        if saved and len(saved.images) != len(digest):
            digest = digest_all(examples.read(indices, pool.size))
        weights = hashlib.sha256()
        for leaf in jax.tree.leaves(pool.victim):
            is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            weights.update(np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes())
        # The probe lies between grey levels, to tell apart a model that rounds its input.
        probe = pool.classify([(0.01 + 0.977 * first[0][None], np.zeros(1, int))]).first_logits
        identity = Identity(
            weights=weights.hexdigest(),
            logits=[] if randomized else probe.tolist(),
            images=digest,
            threat={"norm": self.threat.norm, "eps": self.threat.eps},
            seed=self.seed,
            release=__version__,
        )
        journal.begin(identity, certain=is_classifier)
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
        pictured: list[int] = []  # These are the labels of the adversarial images that are kept.
        for verdict, has_image in on_leader(lambda: list(journal.verdicts(key))):
            if alive[verdict.place]:
                yield verdict
                pictured += [clean.labels[verdict.place]] * has_image
                waiting[verdict.place] = save and _is_adversarial(verdict) and not has_image
        indices, total = np.flatnonzero(waiting), int(alive.sum())
        per_class = -(-PICTURED // len(np.unique(clean.labels)))

        def without_unwanted_images(verdicts: list[Verdict]) -> list[Verdict]:
            """Drops images that will be neither saved nor shown, before hosts exchange them."""
            kept = []
            for verdict in verdicts:
                label, count = clean.labels[verdict.place], len(pictured)
                rare = count < 2 * PICTURED and pictured.count(label) < per_class
                keep = _is_adversarial(verdict) and (save or count < PICTURED or rare)
                pictured.extend([label] * keep)
                kept.append(verdict if keep else verdict._replace(image=None))
            return kept

        if len(indices):
            local, done = process_share(indices), total - len(indices)
            with (
                contextlib.closing(examples.images(local)) as images,
                contextlib.closing(self._progress(heading, total, done)) as progress,
            ):
                queue = (
                    Example(index, image, clean.labels[index], clean.targets[index])
                    for index, image in zip(local.tolist(), images, strict=True)
                )
                work = map(without_unwanted_images, pool.attack(stage, queue, clean.classes))
                most = _PIXELS_PER_EXCHANGE / math.prod(examples.image_shape) if save else math.inf
                for verdicts in pool_results(work, most):
                    for verdict in verdicts:
                        yield verdict
                        if is_leader():
                            journal.add(key, verdict)
                    journal.commit()
                    progress.advance(len(verdicts), len(verdicts))

    def _progress(self, heading: str, total: int, done: int) -> Progress:
        return Progress(f"Evaluating {heading}", total, "images", done, shown=self.show_progress)


def _is_adversarial(verdict: Verdict) -> bool:
    """Checks whether a verdict is a real misclassification, and not just due to a NaN."""
    return bool(verdict.broken and not verdict.not_finite)
