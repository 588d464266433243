"""`robust-vit harden`, as a user calls it."""

import json
import shlex
import shutil
from pathlib import Path

import jax
import numpy as np
import pytest
from PIL import Image

import robust_vit_jax as rv
from robust_vit_jax.experiment import budget, loop, sizing
from robust_vit_jax.main import main
from robust_vit_jax.models.features import backbone, with_head
from robust_vit_jax.runs.checkpoints import restore
from robust_vit_jax.runs.workdir import open_workdir
from tests.support import read_metrics, tiny_model

COLOURS = {"blue": (90, 90, 170), "green": (90, 170, 90), "red": (170, 90, 90)}
SHORT = (
    "--minutes 0 --config.epochs=2 --config.min_epoch_steps=6 --config.batch_size=8 "
    "--config.precision=float32 --config.log_every=3 --config.data.randaugment_ops=0"
)
QUICK = f"{SHORT} --config.eval.attacks=pgd3 --workdir run"


def write_images(folder, counts, seed):
    random = np.random.default_rng(seed)
    for (name, colour), count in zip(COLOURS.items(), counts, strict=True):
        Path(folder, name).mkdir(parents=True)
        for index in range(count):
            pixels = np.uint8(colour + random.integers(-20, 20, (8, 8, 3)))
            Image.fromarray(pixels).save(Path(folder, name, f"{index}.png"))


def read_images(folder, names):
    files = sorted(Path(folder).glob("*/*.png"))
    images = np.stack([Image.open(file) for file in files]) / np.float32(255)
    return images, np.array(
        [[name.lower() for name in names].index(file.parent.name) for file in files]
    )


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("robust_vit_jax.cli.harden.tune_for_cpu", lambda *_: None)
    write_images("images/train", (20, 14, 6), 0)
    write_images("images/test", (8, 8, 8), 1)
    rv.export(tiny_model(num_classes=1), "backbone")


@pytest.fixture
def mine():
    """A user's classifier, whose classes are not in the order of the folders."""
    names, model = ("Red", "Blue", "Green"), tiny_model()
    images, labels = read_images("images/train", names)
    features = np.c_[backbone(model)(images), np.ones(len(images))]
    head = np.linalg.lstsq(features, 4 * np.eye(3)[labels], rcond=1e-2)[0].astype(np.float32)
    model = with_head(model, head[:-1], head[-1]).replace(class_names=names)
    rv.export(model, "mine")
    return model


def harden(command):
    return main(["harden", *shlex.split(command)])


def interrupt(*_):
    raise KeyboardInterrupt


def report():
    return json.loads(Path("run/report.json").read_text())


def accuracy(model, folder="images/test"):
    images, labels = read_images(folder, model.class_names)
    return 100 * np.mean(model(images).argmax(axis=1) == labels)


def stored():
    """The model that run/ started from, and the items of its last checkpoint."""
    with open_workdir("run") as workdir:
        restored = restore(workdir, "last", whole=True)
        return restored.checkpoint.read_initial_model(restored.model), restored.rest


@pytest.mark.slow
def test_a_backbone_is_probed_hardened_compared_and_exported(capsys):
    Path("images/train/<b>lone").mkdir()
    Image.new("RGB", (8, 8)).save("images/train/<b>lone/0.png")
    command = f"images --from backbone {SHORT} --minutes 1 --workdir run --require natural>=100.0"
    assert harden(f"{command} --config.optimizer.lr=0.03 --eps 0.4") == 3
    output, found = capsys.readouterr(), report()
    assert "about 1 minute of training, and roughly 1 to evaluate" in output.err
    assert "the class '<b>lone' has only one image" in output.err

    before, after, (probe, _) = found["before"], rv.load("run/export"), stored()
    assert before["accuracy"]["natural"] == pytest.approx(accuracy(probe)) == 100
    assert found["accuracy"]["natural"] == pytest.approx(accuracy(after))
    assert before["changes"]["natural"]["value"] == pytest.approx(accuracy(after) - 100)
    start = rv.load("backbone").params["blocks"]
    jax.tree.map(np.testing.assert_array_equal, probe.params["blocks"], start)
    assert before["radii"]["median"] != found["radii"]["median"]
    page, worst = Path("run/report.md").read_text(), found["per_class"]
    assert "with a linear probe" in page
    weakest = min(worst, key=lambda row: row["accuracy"]["natural"])["class"]
    assert page.split("These lost most")[1].split("`")[1] == weakest

    printed = [
        line.split(": robust-vit ")[1] for line in output.out.splitlines() if ": rob" in line
    ]
    assert "--format=onnx" in printed[1]
    assert main(shlex.split(printed[0].replace("FOLDER", "images/test/red"))) == 0


@pytest.mark.slow
def test_a_users_model_keeps_its_classes_and_the_budget(mine, monkeypatch):
    command = f"images --from mine --max-drop 10 {QUICK} --config.optimizer.lr=1e-5"
    with monkeypatch.context() as patch:  # It stops while it chooses, and has lost one step.
        patch.setattr(loop, "within_budget", interrupt)
        assert harden(command) == 130
    assert Path("run/checkpoints/11").is_dir()
    shutil.rmtree("mine")

    def after_ruinous_training(config, data, state):
        head = state.model.params["head"]  # With 1 / 3 of this change, the logits are all 0.
        ruined = with_head(state.model, -2 * head["kernel"], -2 * head["bias"])
        return budget.within_budget(config, data, state._replace(model=ruined))

    monkeypatch.setattr(loop, "within_budget", after_ruinous_training)
    assert harden(command) == 0

    found, result, (initial, items) = report(), rv.load("run"), stored()
    chosen = found["training"]["budget"]
    assert (result.class_names, result.input_shape) == (mine.class_names, mine.input_shape)
    jax.tree.map(np.testing.assert_array_equal, initial.params, mine.params)
    assert found["before"]["accuracy"]["natural"] == pytest.approx(accuracy(mine)) == 100
    assert (chosen["met"], chosen["images"], chosen["before"]) == (True, 8, 100)
    assert (chosen["share"], chosen["after"], accuracy(result)) == (0.3, 100, 100)

    def mixed(old, new):
        return old + chosen["share"] * (new - old)

    expected = jax.tree.map(mixed, mine.params, items["live_params"])
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-6), result.params, expected)
    lines = read_metrics(Path("run"))
    assert harden(command) == 0
    assert (report(), read_metrics(Path("run"))) == (found, lines)


@pytest.mark.slow
def test_labels_follow_the_models_order_and_an_unmet_budget_is_named(mine, monkeypatch, capsys):
    scores = iter([100, *[50] * 4, 70, *[60] * 15])
    monkeypatch.setattr(budget, "holdout_accuracy", lambda *_: next(scores))
    assert harden(f"images --from mine --max-drop 0 {QUICK} --config.optimizer.lr=1e-6") == 0
    assert read_metrics(Path("run"))[0]["accuracy"] > 70
    assert "No hardened model was within 0 points" in capsys.readouterr().out
    chosen = report()["training"]["budget"]
    assert (chosen["met"], chosen["share"], chosen["after"]) == (False, 0.8, 70)
    assert Path("run/export/model.safetensors").exists()


@pytest.mark.slow
def test_fare_hardens_a_backbone_on_loose_images_for_a_second_run(mine, capsys):
    Path("loose").mkdir()
    for file in Path("images/train").glob("*/*.png"):
        shutil.copy(file, f"loose/{file.parent.name}{file.name}")
    assert harden(f"loose --from mine {SHORT} --workdir first --config.method=fare") == 0
    assert "--from first" in capsys.readouterr().out
    assert not Path("first/report.json").exists()
    hardened, (images, _) = rv.load("first"), read_images("images/test", mine.class_names)
    assert hardened.class_names == mine.class_names
    jax.tree.map(np.testing.assert_array_equal, hardened.params["head"], mine.params["head"])
    assert not np.allclose(hardened(images), mine(images), atol=1e-3)

    assert harden(f"images --from first {QUICK}") == 0
    assert report()["before"]["accuracy"]["natural"] == pytest.approx(accuracy(hardened))


@pytest.mark.slow
def test_a_grey_timm_resnet_comes_back_into_timm(capsys):
    timm, torch = pytest.importorskip("timm"), pytest.importorskip("torch")
    theirs = timm.create_model("resnet18", num_classes=3, in_chans=1)
    theirs.pretrained_cfg |= {"input_size": (1, 8, 8), "crop_pct": 1, "mean": (0.4,), "std": (0.2,)}
    labels = {"label_names": ["red", "blue", "green"]}
    timm.models._hub.save_for_hf(theirs, "theirs", model_config=labels, safe_serialization=True)
    assert harden(f"images/train --from theirs --max-drop 20 {QUICK}") == 0
    assert capsys.readouterr().err.count("If the original model was trained on that folder") == 2
    first = report()
    assert main(["--workdir=run", "--mode=eval"]) == 0
    assert report()["accuracy"] == first["accuracy"]

    back = timm.create_model("local-dir:run/export", pretrained=True).eval()
    stated = back.pretrained_cfg
    assert (stated["label_names"], list(stated["input_size"])) == (labels["label_names"], [1, 8, 8])
    images = np.random.default_rng(0).random((4, 8, 8, 1), np.float32)
    logits = back((torch.tensor(images).permute(0, 3, 1, 2) - 0.4) / 0.2).detach()
    np.testing.assert_allclose(logits, rv.load("run")(images), rtol=1e-3, atol=1e-4)
    assert not torch.equal(back.bn1.running_mean, theirs.bn1.running_mean)


def test_only_a_backbone_is_given_smaller_images(monkeypatch, capsys):
    monkeypatch.setattr(sizing, "_attack_seconds", lambda *_: 100.0)
    monkeypatch.setattr("robust_vit_jax.experiment.train.record_training_images", interrupt)
    for classes, size in (1, 56), (3, 112):
        model = tiny_model(image_size=112, patch_size=14, num_classes=classes)
        rv.export(model.replace(class_names=tuple(COLOURS)[:classes]), f"model{classes}")
        assert harden(f"images --from model{classes}") == 130
        assert f"resize to {size}×{size}" in capsys.readouterr().err


@pytest.mark.slow
def test_a_backbone_that_fare_hardened_classifies_nothing(capsys):
    assert harden(f"images --from backbone {QUICK} --config.method=fare") == 0
    assert "A backbone with" in Path("run/export/README.md").read_text()
    for flags in ["--mode=eval"], ["--mode=predict", "--images=images"]:
        assert main(["--workdir=run", *flags]) == 2
        assert "hardened a backbone, which has no classes" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--from model.onnx",
            "can only be evaluated. To train, predict or export, give the weights",
        ),
        ("--from mine.py:load", "ConvNeXt, ResNet or WideResNet"),
        ("--from unknown.safetensors", "ConvNeXt, ResNet or WideResNet"),
        ("--from five", "has 5 classes and the images have 3, so the result could not replace it"),
        ("--from other", "--classes, for which of its logits is for 'blue'"),
        ("--from backbone --max-drop 5%", "--max-drop is '5%', but must be a number"),
        ("--from backbone --max-drop 5 --config.model.probe=false", "head would be random"),
        ("--from backbone --norm l2", "Set --eps"),
        ("backbone", "'backbone' follows IMAGES"),
    ],
)
def test_a_mistake_gets_one_message_and_writes_nothing(flags, message, capsys):
    from safetensors.numpy import save_file

    save_file({"layer.weight": np.zeros((3, 3), np.float32)}, "unknown.safetensors")
    Path("model.onnx").touch()
    rv.export(tiny_model(), "five")
    rv.export(tiny_model(num_classes=3).replace(class_names=("x", "y", "z")), "other")
    assert harden(f"images {flags} --minutes 0") == 2
    assert message in capsys.readouterr().err
    assert not Path("runs").exists()
