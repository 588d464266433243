import jax
import numpy as np
import pytest

import robust_vit_jax as rv
from robust_vit_jax.attacks import pool
from robust_vit_jax.attacks.inputs import as_victim
from robust_vit_jax.attacks.stages import square_stage
from robust_vit_jax.runtime.devices import batch_sharding, make_mesh
from robust_vit_jax.threat import Threat
from tests.toys import KEY, distances, linear_problem

MODEL, IMAGES, LABELS = linear_problem(count=400)
REACH = distances(MODEL, IMAGES, LABELS, "linf")
# 3 images that cannot be broken, among many that soon are.
PLACES = [*np.flatnonzero(REACH > 0.03)[:3], *np.flatnonzero((REACH > 0) & (REACH < 0.006))]


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each call to the pool's compiled programs, by the program's name."""
    programs, calls = pool._programs(make_mesh()), {name: [] for name in pool._Programs._fields}

    def spy(name):
        return lambda *arguments: (
            calls[name].append(arguments) or getattr(programs, name)(*arguments)
        )

    monkeypatch.setattr(pool, "_programs", lambda mesh: pool._Programs(*map(spy, calls)))
    return calls


def attack(read, wants_image=lambda verdict: False):
    def examples():
        for place in PLACES:
            read.append(place)
            yield pool.Example(place, IMAGES[place], LABELS[place], None, None)

    runner = pool.Pool(as_victim(MODEL), Threat("linf", 0.03), KEY, make_mesh(), 16)
    return runner.attack(square_stage(2000), examples(), 10, wants_image)


def bursts(calls):
    return [(len(restart), length) for _, _, _, restart, _, length, _ in calls["advance"]]


def test_slots_are_refilled_then_shrunk_and_images_are_read_only_as_needed(monkeypatch, calls):
    monkeypatch.setattr(pool, "_CPU_FLOPS", 5e6)
    read, verdicts = [], []
    for group in attack(read):
        assert len(read) - len(verdicts) <= 16
        verdicts += group

    assert len(PLACES) > 80
    assert sorted(v.place for v in verdicts) == sorted(PLACES)
    assert sorted(v.place for v in verdicts if not v.broken) == PLACES[:3]
    assert {size for size, _ in bursts(calls)} == {16, 4}
    assert sum(length for _, length in bursts(calls)) == 2016  # All others ran beside the three.
    assert sum(size * length for size, length in bursts(calls)) < 0.1 * len(PLACES) * 2000
    for _, context, *_ in calls["advance"]:
        assert context.jobs.labels.sharding == batch_sharding(make_mesh())


def test_an_accelerator_does_not_compile_again_for_so_small_a_saving(monkeypatch, calls):
    monkeypatch.setattr(pool, "_CPU_FLOPS", 5e6)
    monkeypatch.setattr(pool, "platform_of", lambda mesh: "gpu")
    list(attack([]))
    assert {size for size, _ in bursts(calls)} == {16}


def test_each_image_goes_to_the_devices_once_and_comes_back_only_if_wanted(monkeypatch, calls):
    pixels = {"up": 0, "down": 0}

    def counted(direction, function, kind):
        def call(tree, *arguments):
            for leaf in jax.tree.leaves(tree):
                if isinstance(leaf, kind) and leaf.shape[1:] == IMAGES.shape[1:]:
                    pixels[direction] += leaf.size
            return function(tree, *arguments)

        return call

    monkeypatch.setattr(jax, "device_put", counted("up", jax.device_put, np.ndarray))
    monkeypatch.setattr(jax, "device_get", counted("down", jax.device_get, jax.Array))
    verdicts = [v for group in attack([], lambda v: v.place == PLACES[5]) for v in group]
    assert pixels == {"up": 0, "down": 0}
    assert [image.shape for *_, image in calls["set_row"]] == [IMAGES[:1].shape] * len(PLACES)
    (kept,) = [verdict for verdict in verdicts if verdict.image is not None]
    assert MODEL(kept.image[None]).argmax() == kept.prediction != LABELS[PLACES[5]]


def test_moving_one_image_does_not_gather_the_batch_from_the_devices():
    batch, rows = jax.device_put(IMAGES, batch_sharding(make_mesh())), np.array([3])
    setting = pool._programs(make_mesh()).set_row.lower(batch, rows, IMAGES[:1])
    for program in (setting, pool._take_image.lower(batch, rows)):
        assert "all-gather" not in program.compile().as_text()


def test_the_passes_of_an_image_that_resists_follow_from_the_budgets():
    rows = REACH > 0.03
    report = rv.evaluate(MODEL, IMAGES[rows][:1], LABELS[rows][:1], eps=0.01, attacks="pgd20,aa")
    verdicts, apgd = 1 + 9 + 9 + 1, 10 * 101
    assert report["passes"] == {
        "pgd20": {"forward": 20 + 1, "backward": 20},
        "autoattack": {"forward": apgd + 9 * 200 + 5001 + verdicts, "backward": apgd + 9 * 100},
    }
