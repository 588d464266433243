import json
import shutil

import jax
import numpy as np
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import robust_vit_jax as rv
from robust_vit_jax.evaluation.journal import Journal
from robust_vit_jax.experiment.build_data import build_data
from robust_vit_jax.experiment.evaluate import evaluate_run
from robust_vit_jax.training import step
from tests.programs import saved_steps
from tests.support import (
    assert_same_run,
    contents,
    read_metrics,
    short_config,
    without_timing,
    write_classes,
)

pytestmark = pytest.mark.slow


def tensorboard_losses(workdir):
    return {
        event.step: event.value for event in EventAccumulator(str(workdir)).Reload().Scalars("loss")
    }


def test_metrics_come_every_log_every_steps_and_at_the_last(finished):
    lines = [line for line in read_metrics(finished) if "loss" in line]
    assert [line["step"] for line in lines] == [3, 6, 9, 12, 15, 18, 20]
    assert [line["warmup_p"] for line in lines] == pytest.approx([0.8, 0.6, 0.4, 0.2, 0, 0, 0])
    assert all(line["grad_norm"] > 0 and line["images_per_second"] > 0 for line in lines)
    assert tensorboard_losses(finished) == {line["step"]: line["loss"] for line in lines}


def test_the_report_is_what_evaluating_the_loaded_model_gives(finished):
    report = json.loads((finished / "report.json").read_text())
    test = build_data(short_config()).test
    images = np.stack([image for image, _ in test]) / np.float32(255)
    labels = [label for _, label in test]
    again = rv.evaluate(rv.load(finished), images, labels, eps=0.1, step_size=0.04, attacks="pgd10")
    assert (report["examples"], report["accuracy"]) == (37, again["accuracy"])
    assert f"{report['accuracy']['pgd10']:.2f}" in (finished / "report.md").read_text()


def test_the_best_is_chosen_on_training_images_that_are_not_trained_on(tmp_path, monkeypatch):
    config, scores, seen = short_config(), iter([40.0, 40.0, 10.0, 20.0]), []

    def measure(folder, evaluator, model, examples, illustrated):
        seen.append([x for images, _ in examples.read(np.arange(16), 16) for x in images])
        assert len(examples.indices) == 16
        return {"accuracy": {"natural": 0.0, "pgd10": next(scores)}, "warnings": []}

    data = build_data(config)
    monkeypatch.setattr("robust_vit_jax.experiment.build_evaluator.evaluate_into", measure)
    rv.train(short_config(epochs=3), tmp_path)  # The best checkpoint has to outlive a restart.
    report = rv.train(config, tmp_path)
    held_out = [image / np.float32(255) for image, _ in data.holdout]
    np.testing.assert_array_equal(seen[0], held_out)
    unused = set(data.dataset.train.indices) - set(data.train.indices)
    assert set(data.holdout.indices) <= unused
    assert saved_steps(tmp_path) == [10, 15, 20]

    assert report["checkpoint"] == {"kind": "best", "step": 10, "epoch": 2}
    assert "best, after epoch 2" in (tmp_path / "report.md").read_text()
    last = evaluate_run(short_config(eval__checkpoint="last"), tmp_path)
    assert last["checkpoint"] == {"kind": "last", "step": 20, "epoch": 4}


def test_a_run_interrupted_in_the_warmup_resumes_to_the_same_bits(finished, tmp_path):
    def interrupt(line):
        if line["step"] == 9:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        rv.train(short_config(), tmp_path, on_metrics=interrupt)
    assert saved_steps(tmp_path) == [5]
    assert read_metrics(tmp_path)[-1]["step"] == 9
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 1')

    rv.train(short_config(), tmp_path)
    assert_same_run(tmp_path, finished)
    assert without_timing(tmp_path) == without_timing(finished)
    assert tensorboard_losses(tmp_path) == tensorboard_losses(finished)


def test_a_lengthened_epoch_trains_as_that_many_passes_do(finished, tmp_path, capsys):
    config = short_config(min_epoch_steps=15, epochs=1, warmup__epochs=1, optimizer__lr_drops="1")
    rv.train(config, tmp_path)
    assert saved_steps(tmp_path) == [15]
    assert tensorboard_losses(tmp_path) == {
        step: loss for step, loss in tensorboard_losses(finished).items() if step <= 15
    }
    assert "15 steps × 16 images, or 2.9 passes over the training set" in capsys.readouterr().err


@pytest.mark.parametrize(("fewest", "batch_size", "steps"), [(3, 16, 5), (7, 16, 7), (7, 96, 0)])
def test_min_epoch_steps_never_shortens_an_epoch_or_fills_a_batch(fewest, batch_size, steps):
    config = short_config(min_epoch_steps=fewest, batch_size=batch_size)
    assert build_data(config).steps_per_epoch == steps


def test_training_compiles_once_and_fetches_only_the_logged_steps(tmp_path, monkeypatch, caplog):
    traces, update, fetched, device_get, compiled = [], step.update, [], jax.device_get, {}

    def spy(tree):
        fetched.extend([tree] if isinstance(tree, dict) and "warmup_p" in tree else [])
        return device_get(tree)

    def count(line):
        compilations = sum("Compiling" in record.getMessage() for record in caplog.records)
        compiled.setdefault(line["step"], compilations)

    monkeypatch.setattr(step, "update", lambda *args: traces.append(1) or update(*args))
    monkeypatch.setattr(jax, "device_get", spy)
    with jax.log_compiles():
        rv.train(short_config(log_every=2, eval__attacks=""), tmp_path, on_metrics=count)
    assert (len(traces), len(fetched)) == (1, 10)
    assert compiled[2] == compiled[4] > 0
    # The first epoch's end compiles the held-out evaluation. The warm-up ends later, at step 15.
    assert compiled[6] == compiled[20]


def test_running_a_finished_run_again_changes_nothing(copy):
    before = contents(copy)
    rv.train(short_config(), copy)
    assert contents(copy) == before


def test_another_evaluation_keeps_the_earlier_report_and_the_config(copy):
    before = contents(copy)
    report = evaluate_run(short_config(threat__eps=0.05, eval__attacks=""), copy)
    assert (list(report["accuracy"]), report["threat"]["eps"]) == (["natural"], 0.05)
    for name in ("json", "md"):
        expected = before[copy / f"report.{name}"].replace(b"](figures/", b"](1.figures/")
        assert (copy / f"earlier_reports/1.{name}").read_bytes() == expected
    assert (copy / "config.json").read_bytes() == before[copy / "config.json"]


@pytest.mark.parametrize("change", [{"seed": 1}, {"epochs": 3}, {"threat__eps": 0.05}])
def test_a_different_experiment_is_refused_and_nothing_changes(copy, change):
    before = contents(copy)
    with pytest.raises(rv.UserError, match="different experiment"):
        rv.train(short_config(**change), copy)
    assert contents(copy) == before


@pytest.mark.parametrize("taken", ["checkpoints", "checkpoints/*"])
def test_a_run_without_its_checkpoints_is_not_started_over(copy, taken):
    for folder in list(copy.glob(taken)):
        shutil.rmtree(folder)
    before = contents(copy)
    with pytest.raises(rv.UserError, match="but not its checkpoints"):
        rv.train(short_config(), copy)
    assert contents(copy) == before


def test_a_subset_is_saved_and_unfinished_work_on_it_is_not_trained_over(copy, monkeypatch):
    def interrupt(journal, stages):
        raise KeyboardInterrupt

    (copy / "list.txt").write_text("\n".join(map(str, range(300, 0, -10))))
    config = short_config(eval__subset=copy / "list.txt", eval__save_adversarial=True)
    with monkeypatch.context() as patch:
        patch.setattr(Journal, "finish", interrupt)
        with pytest.raises(KeyboardInterrupt):
            evaluate_run(config, copy)
    with pytest.raises(rv.UserError, match="unfinished evaluation, which training"):
        rv.train(short_config(epochs=5), copy)

    assert evaluate_run(config, copy)["examples"] == 30
    test = build_data(config).dataset.test
    with np.load(copy / "adversarial.npz") as saved:
        assert saved["indices"].tolist() == list(range(10, 301, 10))
        assert saved["labels"].tolist() == [test[index][1] for index in range(10, 301, 10)]
    assert "30 of 359, listed in" in (copy / "report.md").read_text()


def test_a_run_that_stopped_short_says_so_and_can_be_declared_complete(copy):
    (copy / "config.json").write_text(short_config(epochs=400).to_json())
    (warning,) = evaluate_run(short_config(), copy)["warnings"]
    assert "4 of 400 epochs" in warning
    assert rv.train(short_config(), copy)["warnings"] == []


def test_divergence_stops_the_run_before_it_is_saved(tmp_path):
    with pytest.raises(rv.UserError, match="diverged"):
        rv.train(
            short_config(method="natural", optimizer__lr=1e30, optimizer__clip_norm=0), tmp_path
        )
    assert saved_steps(tmp_path) == []


def test_a_folder_run_follows_its_images_when_they_move_and_notices_when_they_change(tmp_path):
    def config(folder):
        changes = {"data__name": "folder", "data__dir": folder, "data__holdout": 0}
        return short_config(
            **changes,
            method="natural",
            epochs=12,
            optimizer__lr_drops="",
            mix__prob=0,
            data__crop_padding=0,
        )

    images, workdir = (
        write_classes(tmp_path / "a`|b", {"0 dark": 20, "ñ light": 20}),
        tmp_path / "run",
    )
    report = rv.train(config(images), workdir)
    assert (report["accuracy"]["natural"], report["checkpoint"]["kind"]) == (100, "last")
    assert rv.load(workdir).class_names == ("0 dark", "ñ light")
    assert "`` …/a`|b ``" in (workdir / "report.md").read_text()
    assert str(tmp_path) not in (workdir / "report.html").read_text()
    with pytest.raises(rv.UserError, match="no best checkpoint"):
        rv.load(workdir, checkpoint="best")

    moved = images.rename(tmp_path / "moved")
    assert rv.train(config(moved), workdir)["accuracy"] == report["accuracy"]
    (moved / "0 dark/0.png").unlink()
    write_classes(tmp_path / "more", {"0 dark": 3}).joinpath("0 dark").rename(moved / "0 dark/new")
    assert evaluate_run(config(moved), workdir)["examples"] >= report["examples"] + 2
    (moved / "0 dark").rename(moved / "zebra")
    with pytest.raises(rv.UserError, match="other images"):
        rv.train(config(moved), workdir)
    with pytest.raises(rv.UserError, match="other classes"):
        evaluate_run(config(moved), workdir)
