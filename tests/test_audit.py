"""`robust-vit audit`, as a user calls it."""

import csv
import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import robust_vit_jax as rv
from robust_vit_jax.evaluation.evaluator import Evaluator
from robust_vit_jax.main import main
from tests.support import tiny_model
from tests.toys import distances, linear_problem

MODEL, IMAGES, LABELS = linear_problem()
BYTES = np.uint8(np.round(255 * IMAGES))
MINE = """
from tests.toys import linear_problem

def linear():
    import beside  # A function may import the modules beside its file.
    return linear_problem()[0]

def module():
    import torch
    layer = torch.nn.Linear(48, 10, bias=False)
    weights = linear_problem()[0].args[0].reshape(4, 4, 3, 10).transpose(3, 2, 0, 1)
    layer.weight.data = torch.tensor(weights.reshape(10, 48))
    return torch.nn.Sequential(torch.nn.Flatten(), layer)

def cnn():
    from torch import nn
    return nn.Sequential(nn.Conv2d(3, 10, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten())

def ours():
    from robust_vit_jax.models.preprocessing import Preprocessing
    from tests.support import tiny_model
    on_black = Preprocessing(background="#000000", bit_depth=0)
    return tiny_model().replace(class_names=tuple("edcba"), preprocessing=on_black)

def thousand():
    import numpy as np
    return lambda x: x.mean((1, 2, 3))[:, None] * (np.arange(1000) == 949)

def forgets():
    linear_problem()

def weights():
    return {"weight": 0}

def logits(images):
    return images

def fails():
    return 1 / 0

def black_box():
    import numpy as np
    return lambda images: np.asarray(linear_problem()[0](np.asarray(images)))

def watched():
    def note(_, inputs):
        with open("widths", "a") as file:
            print(inputs[0].shape[-1], file=file)

    (module := cnn()).register_forward_pre_hook(note)
    return module
"""
NATURAL = "--config.eval.attacks="


def write_folder(folder, names, images=BYTES, labels=LABELS):
    for index, (image, label) in enumerate(zip(images, labels, strict=True)):
        Path(folder, names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(Path(folder, names[label], f"{index:03}.png"))


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("code").mkdir()
    Path("code/mine.py").write_text(MINE)
    Path("code/beside.py").touch()
    write_folder("images", "abcdefghij")


def audit(command):
    return main(["audit", *shlex.split(command)])


def report(workdir):
    return json.loads(Path(workdir, "report.json").read_text())


def natural_accuracy():
    return 100 * np.mean(np.asarray(MODEL(BYTES / np.float32(255))).argmax(axis=1) == LABELS)


@pytest.fixture
def refusal(capsys, monkeypatch):
    """Returns the message of an audit that must stop before it classifies or writes anything."""

    def refused(command):
        with monkeypatch.context() as patch:
            patch.setattr(Evaluator, "run", lambda *_: pytest.fail("The evaluation started."))
            assert audit(command) == 2
        output = capsys.readouterr()
        assert (output.out, f"\n{output.err}".count("\nError: "), Path("runs").exists()) == (
            "",
            1,
            False,
        )
        return output.err.partition("Error: ")[2]

    return refused


def test_an_audit_finds_each_images_radius_and_fails_a_job_on_a_figure(capsys):
    exact = np.maximum(distances(MODEL, BYTES / np.float32(255), LABELS, "linf"), 0)
    robust, median = 100 * np.mean(exact > 4 / 255), np.median(exact[exact > 0])
    met = f"robust >= {robust - 0.1:.1f}%, natural>=80,radius>={0.99 * median:.5f}"
    assert audit(f"code/mine.py:linear images --require '{met}'") == 0
    (workdir,) = Path("runs").iterdir()
    assert str(workdir / "report.html") in capsys.readouterr().out
    with open(workdir / "images.csv", encoding="utf-8-sig") as file:
        found = {int(row["file"][-7:-4]): float(row["radius"]) for row in csv.DictReader(file)}
    radii = np.array([found[index] for index in range(len(exact))])
    assert np.all(radii >= exact - 1e-6)
    assert report(workdir)["radii"]["median"] == pytest.approx(median, rel=0.02)

    unmet = f"--require 'natural>=80,robust>={robust + 0.1:.1f}' --require 'radius>={1.1 * median}'"
    assert audit(f"code/mine.py:linear images {unmet}") == 3
    output = capsys.readouterr()
    assert [line.split(">=")[0] for line in output.err.splitlines() if "is not met" in line] == [
        "robust",
        "radius",
    ]
    assert f"median radius is {report(workdir)['radii']['median']:.4g}." in output.err
    assert (str(workdir) in output.out, list(Path("runs").iterdir())) == (True, [workdir])


def test_a_job_does_not_pass_on_an_attack_without_a_gradient(capsys):
    flags = "--limit 4 --eps 0.2 --require 'robust>=0,natural>=0'"
    assert audit(f"code/mine.py:black_box images {flags}") == 3
    (unmet,) = (line for line in capsys.readouterr().err.splitlines() if "is not met" in line)
    assert unmet.startswith("robust>=0 is not met")


def test_a_stored_audit_runs_its_code_only_if_the_command_names_it(capsys):
    assert audit(f"code/mine.py:linear images --workdir=out {NATURAL}") == 0
    Path("code/mine.py").write_text(f"open('ran', 'w').close()\n{MINE}")
    for mode in ("eval", "train", "export"):
        assert main(["--workdir=out", f"--mode={mode}"]) == 2
    assert not Path("ran").exists()
    flag = "--config.model.pretrained=code/mine.py:linear"
    assert flag in capsys.readouterr().err
    assert main(["--workdir=out", "--mode=eval", flag]) == 0
    assert report("out")["accuracy"] == {"natural": pytest.approx(natural_accuracy())}
    assert report("out")["model"]["name"] == "mine.py:linear"


def test_the_way_to_go_on_with_another_audit_does_not_train(capsys):
    assert audit(f"code/mine.py:linear images --workdir=out {NATURAL}") == 0
    assert audit(f"code/mine.py:thousand images --workdir=out {NATURAL}") == 2
    assert capsys.readouterr().err.endswith("robust-vit --workdir=out --mode=eval\n")


def test_earlier_audits_in_the_folder_are_not_taken_for_images(monkeypatch):
    monkeypatch.chdir("images")
    for flags in ("--config.eval.attacks=pgd20", NATURAL):
        assert audit(f"../code/mine.py:linear . {flags}") == 0
    assert [report(workdir)["examples"] for workdir in Path("runs").iterdir()] == [120, 120]


def test_a_module_is_asked_for_its_normalisation_and_gets_it(refusal):
    pytest.importorskip("torch")
    asked = refusal("code/mine.py:module images")
    assert [line.split(",")[0] for line in asked.splitlines()[1:]] == ["  --normalize"]
    # A CNN runs at any size, so the images' own says nothing.
    assert "--size" in refusal("code/mine.py:cnn images --normalize none")
    assert audit(f"code/mine.py:module images --normalize 0.5,1 --workdir=out {NATURAL}") == 0
    assert report("out")["accuracy"]["natural"] == pytest.approx(natural_accuracy())
    assert "- Normalisation: mean 0.5; std 1\n" in Path("out/report.md").read_text()


def test_a_module_is_not_tried_at_the_size_of_photos(refusal):
    pytest.importorskip("torch")
    write_folder("photos", "abcdefghij", np.zeros((10, 4, 4000, 3), np.uint8), range(10))
    assert "--size" in refusal("code/mine.py:watched photos --normalize none")
    assert set(Path("widths").read_text().split()) == {"224"}


def write_onnx(sides):
    """Writes a model with a class for each colour. It takes bytes, which need no normalising."""
    onnx, *_ = map(pytest.importorskip, ("onnx", "onnxruntime", "onnx2pytorch"))
    body = "x = Cast<to = 1>(i) p = GlobalAveragePool(x) z = Flatten(p)"
    graph = f"mean (uint8[N, 3, {sides}] i) => (float[N, 3] z) {{ {body} }}"
    onnx.save(onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {graph}'), "m.onnx")
    colours = np.broadcast_to(255 * np.eye(3, dtype=np.uint8)[:, None, None], (3, 4, 6, 3))
    write_folder("colours", "abc", colours, range(3))


def test_a_graph_that_takes_any_size_is_asked_for_its_own(refusal):
    write_onnx("H, W")
    assert "--size" in refusal("m.onnx colours")


def test_an_oblong_graph_takes_only_images_of_its_size(refusal):
    write_onnx("4, 6")
    for rest in ("images", "colours --size 4"):
        assert "takes images of 6×4" in refusal(f"m.onnx {rest}")
    assert audit(f"m.onnx colours --workdir=out {NATURAL}") == 0
    assert report("out")["accuracy"] == {"natural": 100}


def test_all_that_bare_weights_leave_open_is_asked_at_once_in_flags(refusal):
    torch = pytest.importorskip("torch")
    timm = pytest.importorskip("timm")
    write_folder("grades", [f"grade{5 * index}" for index in range(10)])
    torch.save(timm.create_model("test_efficientnet", num_classes=10).state_dict(), "other.pth")
    torch.save(
        timm.models.ResNet(timm.models.resnet.BasicBlock, (1,) * 4, 10).state_dict(), "a.pth"
    )
    for weights, more in (("a.pth", set()), ("other.pth", {"--architecture"})):
        asked = refusal(f"{weights} grades --norm l2")
        flags = {line.split(",")[0].strip() for line in asked.splitlines()[1:]}
        assert flags == {"--size", "--normalize", "--classes", "--eps", *more}
        assert "data." not in asked
    answers = "--size 32 --normalize imagenet --classes natural --norm l2 --eps 0.5"
    named = f"--architecture timm:test_efficientnet {answers} --limit 4 {NATURAL}"
    assert audit(f"other.pth grades {named} --workdir=out") == 0
    assert report("out")["threat"] == {"norm": "l2", "eps": 0.5}


def test_a_classifier_from_a_function_states_its_size_its_classes_and_its_background():
    model = tiny_model()
    on_black, on_white = (int(model(np.full((1, 8, 8, 3), grey)).argmax()) for grey in (0.0, 1.0))
    assert on_black != on_white
    Path("clear", "edcba"[on_black]).mkdir(parents=True)
    Image.new("RGBA", (20, 12)).save(Path("clear", "edcba"[on_black], "1.png"))
    assert audit(f"code/mine.py:ours clear --workdir=out {NATURAL}") == 0
    assert report("out")["accuracy"] == {"natural": 100}


def test_imagenets_classes_are_matched_by_wnid_and_shown_in_words():
    write_folder("synsets", ["n01440764", "n07753592"], BYTES[:2], range(2))
    assert audit(f"code/mine.py:thousand synsets --workdir=out {NATURAL}") == 0
    assert [row["prediction"] for row in report("out")["failures"]] == ["n07745940"] * 2
    page = Path("out/report.md").read_text()
    assert all(words in page for words in ("tench (`n01440764`)", "strawberry (`n07745940`)"))


def test_a_damaged_image_gets_one_message(refusal):
    Path("images/a/empty.png").touch()
    assert "Cannot read the image images/a/empty.png" in refusal("code/mine.py:linear images")


def test_other_classes_than_the_models_are_refused(refusal):
    rv.export(tiny_model().replace(class_names=tuple("abcde")), "export")
    asked = refusal("export images")
    assert "--classes" in asked
    assert "'f' (it has 5 classes, such as 'a', and the images have 10)" in asked
    write_folder("three", "xyz", BYTES[:3], range(3))
    assert "it has 10 classes, and the images have 3" in refusal("code/mine.py:linear three")


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("code/mine.py:forgets images", "returns None, which is no model"),
        ("code/mine.py:weights images", "returns a value of type dict, which is no model"),
        ("code/mine.py:logits images", "takes arguments"),
        ("code/mine.py:fails images", "line 39: ZeroDivisionError"),
        ("code/mine.py:liner images", "Did you mean 'linear'"),
        ("code/mine.py images", "Write code/mine.py:NAME"),
        ("code/gone.onnx images", "code/gone.onnx"),
        ("code/mine.py:linear gone", "Set IMAGES to"),
        ("code/mine.py:linear", "required: IMAGES"),
        ("code/mine.py:linear images/a images/b", "Give one folder"),
        ("code/mine.py:linear images --workdir ./images/", "the folder of the images"),
        ("code/mine.py:linear images --size 5", "For another size, set --size"),
        ("code/mine.py:linear images --architecture timm:resnet18", "Leave out --architecture"),
        ("code/mine.py:linear images --eps 4", "write --eps=4/255"),
        ("code/mine.py:linear images --esp 0.1", "Did you mean '--eps'"),
        ("code/mine.py:linear images --eps 0.1 --config.threat.eps=0.2", "Leave out one"),
        ("code/mine.py:linear images --normalize 0.5", "Give imagenet, none"),
        ("code/mine.py:linear images --normalize 128,64", "the mean of --normalize"),
        ("code/mine.py:linear images --require robust", "with the quotes"),
        ("code/mine.py:linear images --require ''", "no requirement"),
        ("code/mine.py:linear images --require 'robust<=30'", "no requirement"),
        ("code/mine.py:linear images --require 'robust>=3..'", "no requirement"),
        ("code/mine.py:linear images --require 'robst>=30'", "Did you mean 'robust'"),
        ("code/mine.py:linear images --require 'robust>=0.3'", "write robust>=30 or"),
        ("code/mine.py:linear images --require 'natural>=101'", "in percent"),
        ("code/mine.py:linear images --require 'radius>=2'", "radius>=2/255"),
        (f"code/mine.py:linear images --require 'robust>=30' {NATURAL}", "No attack would"),
    ],
)
def test_a_mistake_gets_one_message_before_any_work(refusal, command, message):
    assert message in refusal(command)
