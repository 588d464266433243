import jax
import numpy as np

from robust_vit_jax.attacks import pool
from robust_vit_jax.attacks.inputs import as_victim
from robust_vit_jax.attacks.stages import square_stage
from robust_vit_jax.runtime.devices import make_mesh
from robust_vit_jax.threat import Threat
from tests.toys import KEY, distances, linear_problem


def test_slots_are_refilled_then_shrunk_and_images_are_read_only_as_needed(monkeypatch):
    model, images, labels = linear_problem(count=400)
    reach = distances(model, images, labels, "linf")
    # 3 images that cannot be broken, among many that soon are.
    places = [*np.flatnonzero(reach > 0.03)[:3], *np.flatnonzero((reach > 0) & (reach < 0.006))]
    read, calls, advance = [], [], pool._jit_advance(make_mesh())

    def examples():
        for place in places:
            read.append(place)
            yield pool.Example(place, images[place], labels[place], None)

    def spy(attack, context, slots, restart, iterations, key):
        calls.append((len(restart), iterations))
        assert len(slots.iteration.sharding.device_set) == jax.device_count() == 2
        assert not context.jobs.images.sharding.is_fully_replicated
        return advance(attack, context, slots, restart, iterations, key)

    monkeypatch.setattr(pool, "_jit_advance", lambda mesh: spy)
    monkeypatch.setattr(pool, "_WORTH_COMPILING", 1e8)
    runner, verdicts = pool.Pool(as_victim(model), Threat("linf", 0.03), KEY, make_mesh(), 16), []
    for group in runner.attack(square_stage(2000), examples(), 10):
        assert len(read) - len(verdicts) <= 16
        verdicts += group

    assert len(places) > 80
    assert sorted(v.place for v in verdicts) == sorted(places)
    assert sorted(v.place for v in verdicts if not v.broken) == places[:3]
    assert {size for size, _ in calls} == {16, 4}
    assert (
        sum(iterations for _, iterations in calls) == 2016
    )  # All the others ran beside the three.
    assert sum(size * iterations for size, iterations in calls) < 0.1 * len(places) * 2000
