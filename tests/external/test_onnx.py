"""ONNX files: ONNX Runtime gives every logit, and a converted twin the gradient."""

import json

import jax
import numpy as np
import pytest
from jax.tree_util import Partial

import robust_vit_jax as rv
from robust_vit_jax.attacks.inputs import examined
from robust_vit_jax.external.opening import open_external
from robust_vit_jax.models.preprocessing import Preprocessing
from tests.support import input_gradient, random_batch, relative_error, tiny_model

onnx, runtime, _ = map(pytest.importorskip, ("onnx", "onnxruntime", "onnx2pytorch"))
RAW, EPS = ((0,), (1,)), 0.02
RANDOM = np.random.default_rng(0)
IMAGES = (RANDOM.integers(40, 215, (10, 4, 4, 3)) / 255).astype(np.float32)
WEIGHTS = RANDOM.normal(size=(48, 2)).astype(np.float32)
LOGITS = (IMAGES - 0.5).reshape(10, -1) @ WEIGHTS
LABELS = LOGITS.argmax(axis=1)
EXACT = 100 * np.mean(np.abs(np.diff(LOGITS)) > EPS * np.abs(np.diff(WEIGHTS)).sum())
LINEAR = "c = Sub(x, half) f = Flatten(c) z = MatMul(f, w)"


def write(folder, body=LINEAR, takes="float[N, 4, 4, 3] x", weights=WEIGHTS, more="", **metadata):
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["": 17, "own": 1]> linear ({takes}) => (float[?, 2] z) '
        f"<float half = {{0.5}}, float white = {{255}}> {{ {body} }} {more}"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights, "w"))
    onnx.helper.set_model_props(model, metadata)
    onnx.save(model, file := folder / "model.onnx")
    return str(file)


@pytest.mark.parametrize(
    ("takes", "first"),
    [
        ("float[N, 4, 4, 3] i", "x = Identity(i)"),
        ("float[3, 3, 4, 4] i", "x = Transpose<perm = [0, 2, 3, 1]>(i)"),
        ("float16[1, 4, 4, 3] i", "x = Cast<to = 1>(i)"),
        ("uint8[1, 4, 4, 3] i", "b = Cast<to = 1>(i) x = Div(b, white)"),
    ],
)
def test_the_graph_gives_the_layout_the_size_and_the_type(tmp_path, takes, first):
    external = open_external(write(tmp_path, f"{first} {LINEAR}", takes))
    inputs = external.inputs
    assert (inputs.image_size, external.channels, external.parameters) == (4, 3, 96)
    assert (inputs.normalization is None) == ("float" in takes)
    model = external.build(inputs.normalization or RAW)
    assert relative_error(model(IMAGES), LOGITS) < (1e-3 if "16" in takes else 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("takes", "body", "scale", "flags"),
    [
        ("float[N, 4, 4, 3] x", LINEAR, 1, []),
        # The softmax is saturated, and the pixels are rounded.
        (
            "uint8[1, 4, 4, 3] i",
            "b = Cast<to = 1>(i) x = Div(b, white) c = Sub(x, half) f = Flatten(c) "
            "l = MatMul(f, w) z = Softmax(l)",
            1000,
            ["repaired"],
        ),
    ],
)
def test_a_gradient_attack_finds_the_exact_robust_accuracy(tmp_path, takes, body, scale, flags):
    external = open_external(write(tmp_path, body, takes, scale * WEIGHTS))
    model = external.build(external.inputs.normalization or RAW)
    report = rv.evaluate(model, IMAGES, LABELS, eps=EPS, attacks="pgd20")
    assert 0 < EXACT < 100
    assert report["accuracy"] == {"natural": 100, "pgd20": pytest.approx(EXACT)}
    assert report["flags"] == flags


def test_the_logits_under_a_gradient_are_onnx_runtimes_to_the_bit(tmp_path, monkeypatch):
    monkeypatch.setattr("robust_vit_jax.external.onnx_twin._SQUASHING", {"Neg": lambda z: 1e-4 - z})
    file = write(tmp_path, LINEAR.replace("z =", "l =") + " z = Neg(l)")
    examined(model := open_external(file).build(RAW), IMAGES)
    logits, backward = jax.vjp(model, IMAGES)
    np.testing.assert_array_equal(
        logits, runtime.InferenceSession(file).run(None, {"x": IMAGES})[0]
    )
    (gradient,) = backward(np.ones_like(logits))
    assert relative_error(gradient.reshape(10, -1), -WEIGHTS.sum(axis=1)) < 1e-5


def test_a_graph_with_unsorted_nodes_and_quantised_weights_has_a_gradient(tmp_path):
    body = "z = Conv(x, k) k = DequantizeLinear(w, half) x = Sub(i, half)"
    kernel = RANDOM.integers(-9, 9, (2, 3, 4, 4), np.int8)
    file = write(tmp_path, body, "float[N, 3, 4, 4] i", kernel)
    examined(model := open_external(file).build(RAW), IMAGES)
    gradient = jax.grad(lambda x: model(x)[0, 1])(IMAGES)
    assert relative_error(gradient[0], kernel[1].transpose(1, 2, 0) / 2) < 1e-5


@pytest.mark.slow
def test_a_twin_that_differs_on_the_test_images_leaves_square(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr("robust_vit_jax.external.onnx_twin._SQUASHING", {"Neg": lambda z: z})
    file = write(tmp_path, LINEAR.replace("z =", "l =") + " z = Neg(l)", weights=-WEIGHTS)
    report = rv.evaluate(open_external(file).build(RAW), IMAGES, LABELS, eps=EPS)
    assert report["accuracy"] == {"natural": 100, "square": pytest.approx(EXACT)}
    assert report["flags"] == ["no_gradient"]
    assert caplog.text.count("differ from ONNX Runtime's") == 1


def test_an_operators_name_calls_no_function_of_pytorch(tmp_path, monkeypatch):
    monkeypatch.setattr("torch.load", lambda *_, **__: (tmp_path / "marker").touch())
    function = '<domain: "own", opset_import: ["": 17]> Load (a) => (b) { b = Identity(a) }'
    file = write(tmp_path, f"x = own.Load(i) {LINEAR}", "float[N, 4, 4, 3] i", more=function)
    examined(open_external(file).build(RAW), IMAGES)
    assert not (tmp_path / "marker").exists()
    with pytest.raises(rv.UserError, match="no custom operators"):
        open_external(write(tmp_path, f"x = own.Load(i) {LINEAR}", "float[N, 4, 4, 3] i"))


@pytest.mark.parametrize("place", ["w.bin", "../w.bin", "{outside}", "link.bin"])
def test_external_data_is_read_only_from_the_files_own_folder(tmp_path, place):
    (folder := tmp_path / "model").mkdir()
    for each in (tmp_path, folder):
        (each / "w.bin").write_bytes(WEIGHTS.tobytes())
    (folder / "link.bin").symlink_to(tmp_path / "w.bin")
    model = onnx.load(file := write(folder))
    tensor = model.graph.initializer[-1]
    onnx.external_data_helper.set_external_data(tensor, place.format(outside=tmp_path / "w.bin"))
    tensor.ClearField("raw_data")
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    if place == "w.bin":
        assert relative_error(open_external(file).build(RAW)(IMAGES), LOGITS) < 1e-5
    else:
        with pytest.raises(rv.UserError, match="plain files in its folder"):
            open_external(file)


def test_an_earlier_export_leaves_only_its_resizing_open(tmp_path):
    notes = {"class_names": json.dumps(["a", "b"]), "preprocessing": "bilinear resize to 4×4"}
    inputs = open_external(write(tmp_path, **notes)).inputs
    assert (inputs.image_size, inputs.normalization, inputs.class_names) == (4, RAW, ("a", "b"))
    assert notes["preprocessing"] in inputs.obstacle


@pytest.mark.slow
def test_our_export_states_everything_and_has_the_models_gradient(tmp_path):
    own = Preprocessing("shorter_side", "bicubic", 10, background="#102030")
    model = tiny_model(depth=1).replace(preprocessing=own, class_names=tuple("edcba"))
    file = (rv.export(model, tmp_path / "export", format="onnx") / "model.onnx").rename(
        tmp_path / "alone.onnx"
    )
    inputs = (external := open_external(str(file))).inputs
    assert (inputs.image_size, inputs.preprocessing, inputs.obstacle) == (8, own, "")
    assert (inputs.class_names, inputs.provenance.names_classes) == (model.class_names, True)
    images, labels = random_batch()
    examined(opened := external.build(inputs.normalization), images)
    assert relative_error(opened(images), model(images)) < 1e-5
    gradient = input_gradient(Partial(lambda x, _: opened(x)), images, labels)
    assert relative_error(gradient, input_gradient(model, images, labels)) < 1e-4


@pytest.mark.slow
def test_an_export_too_large_for_one_file_keeps_its_weights_beside_it(tmp_path, monkeypatch):
    model, (images, _) = tiny_model(depth=1), random_batch()
    with monkeypatch.context() as patch:
        patch.setattr("torch.onnx._internal.exporter._onnx_program._LARGE_MODEL_THRESHOLD", 0)
        folder = rv.export(model, tmp_path / "export", format="onnx")
    rv.export(model, folder)  # The ONNX files still describe the model, so they stay.
    assert (folder / "model.onnx.data").stat().st_size
    external = open_external(str(folder / "model.onnx"))
    opened = external.build(external.inputs.normalization)
    assert relative_error(opened(images), model(images)) < 1e-5
    assert {each.version for each in onnx.load(folder / "model.onnx").opset_import} == {20}
    rv.export(tiny_model(depth=2), folder)
    assert not list(folder.glob("*.onnx*"))
