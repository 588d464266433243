"""Signals, full disks, damage and numbers that are not finite lose no run."""

import json
import os
import random
import resource
import signal
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import robust_vit_jax as rv
from robust_vit_jax.errors import InUse
from robust_vit_jax.experiment import loop
from robust_vit_jax.experiment.build_step import build_step_settings
from robust_vit_jax.experiment.evaluate import evaluate_run
from robust_vit_jax.runtime.devices import make_mesh
from robust_vit_jax.training import step
from robust_vit_jax.training.step import initial_state, random_samples
from tests.programs import Program, logged_steps, saved_steps
from tests.support import (
    assert_same_run,
    contents,
    random_batch,
    read_metrics,
    short_config,
    tiny_model,
    without_timing,
)

# Orbax abandons the other reads when one fails.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:(?s).*Event loop is closed")]
KILLS = int(os.environ.get("ROBUST_VIT_KILLS", 3))


def test_sigkill_at_random_moments_changes_no_bit_and_no_line(tmp_path):
    epochs, chance = 3 * KILLS, random.Random(0)
    settings = {"epochs": epochs, "warmup__epochs": epochs / 2, "log_every": 1, "devices": 2}
    Program(tmp_path / "whole", **settings).finish()

    workdir, in_warmup, in_save = tmp_path / "killed", 0, 0
    settings["checkpoint_minutes"] = 0.002

    def saving():
        return {path.name for path in workdir.glob("checkpoints/*tmp*")}

    for kill in range(KILLS):
        target = max(13 * kill + chance.randint(2, 12), max(logged_steps(workdir), default=0) + 1)
        program = Program(workdir, **settings)
        program.wait_until(lambda target=target: max(logged_steps(workdir), default=0) >= target)
        if kill % 2 == 0:
            program.wait_until(saving)
        else:
            time.sleep(chance.uniform(0, 0.2))
        program.process.kill()
        program.finish(-signal.SIGKILL)
        in_save += bool(saving())
        in_warmup += read_metrics(workdir)[-2].get("warmup_p", 0) > 0
    print(f"Of {KILLS} kills, {in_warmup} were in the warm-up and {in_save} in a save.")
    assert in_warmup
    assert in_save
    Program(workdir, **settings).finish()
    assert_same_run(workdir, tmp_path / "whole")
    assert without_timing(workdir) == without_timing(tmp_path / "whole")
    assert logged_steps(workdir) == list(range(1, 5 * epochs + 1))


@pytest.mark.parametrize(
    ("number", "stops", "at"),
    [(signal.SIGINT, KeyboardInterrupt, 6), (signal.SIGTERM, SystemExit, 18)],
)
def test_a_signal_saves_the_next_step(finished, tmp_path, number, stops, at):
    before = signal.getsignal(number)

    def send(line):
        if line["step"] == at:
            signal.raise_signal(number)

    with pytest.raises(stops):
        rv.train(short_config(), tmp_path, on_metrics=send)
    assert (saved_steps(tmp_path)[-1], signal.getsignal(number)) == (at + 1, before)
    with pytest.raises(rv.UserError, match=rf"trained for {(at + 1) / 5} epochs"):
        rv.train(short_config(epochs=1), tmp_path)
    rv.train(short_config(), tmp_path)
    assert without_timing(tmp_path) == without_timing(finished)


def test_a_signal_cuts_the_held_out_evaluation_short_and_resuming_makes_it_up(
    finished, tmp_path, monkeypatch
):
    measure = loop.measure_holdout
    with monkeypatch.context() as patch:
        patch.setattr(
            loop,
            "measure_holdout",
            lambda *arguments: signal.raise_signal(signal.SIGINT) or measure(*arguments),
        )
        with pytest.raises(KeyboardInterrupt):
            rv.train(short_config(), tmp_path)
    assert saved_steps(tmp_path) == [5]
    assert "holdout" not in (tmp_path / "metrics.jsonl").read_text()
    with (tmp_path / "metrics.jsonl").open("a") as file:  # As if killed while making it up.
        file.write('{"step": 5, "holdout_natural": 0}\n')
    before = contents(tmp_path / "checkpoints")
    assert rv.train(short_config(epochs=1), tmp_path)["checkpoint"]["kind"] == "best"
    assert before.items() < contents(tmp_path / "checkpoints").items()
    assert without_timing(tmp_path) == without_timing(finished)[:2]


def test_a_directory_in_use_is_refused_and_a_full_disk_loses_nothing(tmp_path):
    settings = {"log_every": 1000, "data__holdout": 0, "epochs": 1000, "model__width": 32}
    program = Program(tmp_path, **settings)
    program.wait_until(lambda: saved_steps(tmp_path))
    for mode in (rv.train, evaluate_run):
        with pytest.raises(InUse, match="Another run is using"):
            mode(short_config(**settings), tmp_path)

    # To a program, a limit on the size of its files is a disk that is full.
    resource.prlimit(program.process.pid, resource.RLIMIT_FSIZE, (20_000, 20_000))
    output = program.finish(1)
    assert "Traceback" not in output
    assert "Cannot save a checkpoint" in output.splitlines()[-1]
    assert "File too large" in output.splitlines()[-1]
    epochs = saved_steps(tmp_path)[-1] // 6 + 1
    report = rv.train(short_config(**settings | {"epochs": epochs}), tmp_path)
    assert report["checkpoint"]["step"] == 6 * epochs
    assert not list(tmp_path.glob("damaged*")) + list(tmp_path.glob("checkpoints/*tmp*"))


def damage(checkpoint, how):
    if how == "metadata":
        (checkpoint / "_CHECKPOINT_METADATA").write_text("{")
    elif how == "checksum":
        metadata = json.loads((checkpoint / "_CHECKPOINT_METADATA").read_text())
        metadata["custom_metadata"]["checksums"]["params"] ^= 1
        (checkpoint / "_CHECKPOINT_METADATA").write_text(json.dumps(metadata))
    else:
        for file in (checkpoint / how).rglob("d/*"):
            file.write_bytes(file.read_bytes()[:-40])


@pytest.mark.parametrize("how", ["metadata", "checksum", "params", "momentum"])
def test_a_damaged_checkpoint_gives_way_to_the_one_before_and_is_kept(copy, capsys, how):
    damage(copy / "checkpoints/20", how)
    before = sorted(contents(copy / "checkpoints/20").values())
    if how == "momentum":  # Only training reads it.
        rv.train(short_config(), copy)
        assert sorted(contents(copy / "damaged_checkpoints/20.1").values()) == before
        assert (saved_steps(copy)[-1], logged_steps(copy)[-3:]) == (20, [15, 18, 20])
    else:
        rv.load(copy, checkpoint="last")
    told = capsys.readouterr().err
    assert f"Cannot read the checkpoint {copy}/checkpoints/20" in told
    assert "Using that of step 15." in told


def test_nothing_is_started_over_when_every_checkpoint_is_damaged(copy):
    for checkpoint in (copy / "checkpoints").iterdir():
        damage(checkpoint, "params")
    before = contents(copy)
    for use in (rv.load, lambda workdir: rv.train(short_config(), workdir)):
        with pytest.raises(rv.UserError, match=r"Cannot read the checkpoint .* no other"):
            use(copy)
    assert contents(copy) == before


@pytest.mark.parametrize(
    "error", [ConnectionResetError(), MemoryError(), ValueError("UNAVAILABLE: Error reading")]
)
def test_an_outage_is_not_taken_for_damage(copy, monkeypatch, error):
    def fail(*arguments):
        raise Exception("Could not read an array") from error

    monkeypatch.setattr("robust_vit_jax.runs.checkpoints.ocp.load_checkpointables", fail)
    before = contents(copy)
    kind, words = OSError, "checkpoints/20 just now"
    if isinstance(error, MemoryError):
        kind, words = rv.UserError, "not enough memory"
    with pytest.raises(kind, match=words):
        rv.train(short_config(epochs=5), copy)
    assert contents(copy) == before


def test_a_newer_format_is_not_taken_for_damage(copy):
    file = copy / "checkpoints/20/_CHECKPOINT_METADATA"
    file.write_text(file.read_text().replace('"format_version": 4', '"format_version": 99'))
    before = contents(copy)
    with pytest.raises(rv.UserError, match=r"format version 99.* Upgrade"):
        rv.train(short_config(epochs=5), copy)
    assert contents(copy) == before


def poison(monkeypatch, steps):
    """Makes the images of these steps, counted from 1, NaN."""
    update = step.update

    def poisoned(state, x, *rest):
        return update(
            state, jnp.where(jnp.isin(state.step + 1, jnp.array(steps)), jnp.nan, x), *rest
        )

    monkeypatch.setattr(step, "update", poisoned)


def test_a_step_that_is_not_finite_is_skipped_and_counted(tmp_path, monkeypatch):
    settings = {"method": "natural", "data__holdout": 0, "log_every": 1, "eval__attacks": ""}
    poison(monkeypatch, [3, 6, 12])
    rv.train(short_config(epochs=1, **settings), tmp_path)
    rv.train(short_config(epochs=3, **settings), tmp_path)
    lines = read_metrics(tmp_path)
    assert [line["step"] for line in lines if line["loss"] is None] == [3, 6, 12]
    assert [line["skipped_steps"] for line in lines] == [0] * 2 + [1] * 3 + [2] * 6 + [3] * 7
    assert all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(rv.load(tmp_path)))


def test_a_skipped_step_moves_the_schedule_and_nothing_else():
    settings = build_step_settings(short_config(method="natural"), 5, make_mesh())
    (x, y), update = random_batch(4, (32, 32, 3)), jax.jit(step.update)
    draws = random_samples(settings, 0, x.shape, 0)
    before, _ = update(initial_state(tiny_model("wide_cifar"), settings), x, y, settings, draws)
    after, _ = update(before, np.where(x == 0, np.inf, x), y, settings, draws)
    assert (after.step, after.skipped, after.skips_in_a_row) == (2, 1, 1)
    leaves = (jax.tree.leaves((state.model, state.opt_state)) for state in (before, after))
    for old, new in zip(*leaves, strict=True):
        np.testing.assert_array_equal(new, old + 1 if old.dtype == np.int32 else old)


def test_a_run_of_such_steps_stops_training_with_the_good_checkpoints_intact(tmp_path, monkeypatch):
    poison(monkeypatch, list(range(13, 100)))
    with pytest.raises(rv.UserError, match=r"diverged.* 12 steps up to step 24"):
        rv.train(short_config(method="natural", data__holdout=0, epochs=10), tmp_path)
    assert saved_steps(tmp_path) == [6, 12]
