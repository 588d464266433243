"""Models that run in timm, torchvision and transformers, against those libraries' own pipelines."""

import dataclasses
import importlib.util
import json

import numpy as np
import pytest
from jax.tree_util import Partial
from PIL import Image

import robust_vit_jax as rv
from robust_vit_jax.data.imagenet import imagenet_wnids
from robust_vit_jax.data.labels import find_classes
from robust_vit_jax.external.image_processor import measured
from robust_vit_jax.external.opening import from_module, open_external
from robust_vit_jax.models.family import Unsupported, Untold
from robust_vit_jax.models.preprocessing import IMAGENET, Preprocessing
from robust_vit_jax.weights.questions import Questions
from tests import oracles
from tests.oracles import timm, torch, transformers
from tests.support import input_gradient, relative_error

torchvision = pytest.importorskip("torchvision")
PHOTOS = [
    np.random.default_rng(1).integers(256, size=(*shape, 3), dtype=np.uint8)
    for shape in ((50, 71), (121, 90))
]
NAMES = ("cat", "dog", "eel")


def assert_same_pipeline(external, module, transform):
    """From a photo to the logits, and the gradient with respect to the pixels in [0, 1]."""
    inputs, labels = external.inputs, np.array([0, 2])
    pixels = np.stack([inputs.preprocessing.apply(p, inputs.image_size) for p in PHOTOS])
    images = pixels.astype(np.float32) / 255
    theirs = torch.stack([transform(Image.fromarray(photo)) for photo in PHOTOS])
    logits, gradient = oracles.logits_and_gradient(module, theirs.permute(0, 2, 3, 1), labels)
    model = external.build(inputs.normalization)
    assert relative_error(model(images), logits) < 1e-5
    # The chain rule takes their gradient back through the transform, one primary colour at a time.
    colours = [Image.new("RGB", (60, 60), colour) for colour in ("black", "red", "lime", "blue")]
    black, *primaries = (transform(colour)[:, 0, 0].numpy() for colour in colours)
    expected = gradient @ (np.stack(primaries) - black).T
    assert (
        relative_error(input_gradient(Partial(lambda x, _: model(x)), images, labels), expected)
        < 1e-4
    )


def timm_folder(folder, name="test_efficientnet", **arguments):
    overlay = {"input_size": (3, 32, 32), "crop_pct": 0.8, "std": (0.2, 0.3, 0.4)}
    overlay["num_classes"] = 3
    module = timm.create_model(name, pretrained_cfg_overlay=overlay, **arguments)
    timm.models._hub.save_for_hf(
        oracles.shaken(module, 0.05), folder, {"label_names": NAMES}, safe_serialization=True
    )
    return module


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


def mobilevit(folder, kind=None):
    config = transformers.MobileViTConfig(
        image_size=32,
        hidden_sizes=[8, 8, 8],
        neck_hidden_sizes=[4, 4, 4, 8, 8, 8, 16],
        id2label=dict(enumerate(NAMES)),
        patch_size=1,
    )
    module = oracles.shaken((kind or transformers.MobileViTForImageClassification)(config))
    processor = transformers.MobileViTImageProcessorPil(size={"shortest_edge": 40}, crop_size=32)
    module.save_pretrained(folder)
    processor.save_pretrained(folder)
    return module, processor


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("test_efficientnet", {"global_pool": "max"}),
        ("test_vit", {"img_size": 48, "depth": 1, "act_layer": "silu"}),
        ("test_vit", {"img_size": 48, "depth": 1, "act_layer": "relu", "dynamic_img_size": False}),
    ],
)
def test_a_timm_folder_is_timms_model_and_transform(tmp_path, name, arguments):
    module = timm_folder(tmp_path, name, **arguments)
    with pytest.raises(Unsupported):
        rv.create_model("auto", pretrained=str(tmp_path))
    transform = timm.data.create_transform(**timm.data.resolve_input_data_config(module))
    opened, given = open_external(str(tmp_path)), from_module(module)
    assert (opened.name, opened.inputs.class_names) == (f"{name} (timm)", NAMES)
    assert (opened.digest, opened.parameters) == (given.digest, given.parameters)
    assert_same_pipeline(opened, module, transform)
    assert_same_pipeline(given, module, transform)


def test_a_timm_module_with_a_new_head_does_not_state_how_it_was_trained():
    same, new = (
        from_module(timm.create_model("test_efficientnet", num_classes=count)).inputs
        for count in (1000, 3)
    )
    assert (same.image_size, same.normalization) == (160, IMAGENET)
    assert (new.image_size, new.normalization) == (None, None)


def test_a_transformers_folder_is_its_model_and_processor(tmp_path):
    module, processor = mobilevit(tmp_path)
    # No attention is fetched from the Hub, and no other file of weights is read.
    kernel = {"attn_implementation": "nobody/kernel", "transformers_weights": "other.safetensors"}
    edit_json(tmp_path / "config.json", **kernel)
    external = open_external(str(tmp_path))
    assert external.inputs.class_names == NAMES
    assert_same_pipeline(
        external,
        lambda x: module(x).logits,
        lambda image: processor(image, return_tensors="pt")["pixel_values"][0],
    )


def test_a_beit_is_left_to_transformers_though_its_names_begin_like_a_vits(tmp_path):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 16}
    config = transformers.BeitConfig(intermediate_size=8, num_labels=3, **sizes)
    transformers.BeitForImageClassification(config).save_pretrained(tmp_path)
    with pytest.raises(Unsupported):
        rv.create_model("auto", pretrained=str(tmp_path))
    inputs = open_external(str(tmp_path)).inputs
    assert (inputs.image_size, inputs.normalization) == (16, None)
    assert not inputs.provenance.names_classes


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("MobileNetV2", {}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
        ("EfficientNet", {"do_center_crop": True, "image_std": [0.4, 0.5, 0.6], "resample": 0}),
        ("PoolFormer", {}),
        ("Levit", {}),
        ("Beit", {"size": 40, "do_center_crop": True, "crop_size": 33}),
        ("ConvNext", {"size": 32}),
        ("Siglip", {"do_normalize": False, "do_rescale": False}),
    ],
)
def test_an_image_processor_is_reproduced(kind, settings):
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    inputs, bgr = measured(processor, 3)
    mean, std = inputs.normalization
    for photo in PHOTOS:
        ours = (inputs.preprocessing.apply(photo, inputs.image_size) / 255 - mean) / std
        theirs = processor(Image.fromarray(photo))["pixel_values"][0].transpose(1, 2, 0)
        assert relative_error(ours, theirs) < 1e-5
    assert not bgr


@pytest.mark.parametrize("kind", ["Perceiver", "TextNet", "MobileViT"])
def test_a_processor_that_crops_first_or_makes_oblongs_or_pads_is_an_obstacle(kind):
    inputs, _ = measured(getattr(transformers, f"{kind}ImageProcessorPil")(), 3)
    assert (inputs.preprocessing, bool(inputs.obstacle)) == (None, True)


def test_a_processor_that_leaves_the_scale_of_pixels_open_is_a_question():
    inputs, _ = measured(transformers.BeitImageProcessorPil(do_rescale=False), 3)
    assert isinstance(inputs.normalization, Untold)


def test_a_crossvits_branches_are_not_taken_for_rival_networks(tmp_path):
    names = (f"blocks.{stage}.blocks.0.0.attn.qkv.weight" for stage in range(2))
    torch.save({name: torch.ones(6, 2) for name in names}, file := str(tmp_path / "last.pth"))
    with pytest.raises(Unsupported):
        rv.create_model("auto", pretrained=file)


@pytest.mark.slow
def test_a_bare_state_dict_is_asked_for_its_architecture(tmp_path):
    module = oracles.shaken(torchvision.models.squeezenet1_1(num_classes=3), 0.02)
    tensors = {f"module.{name}": tensor for name, tensor in module.state_dict().items()}
    torch.save({"epoch": 3, "state_dict": tensors}, file := str(tmp_path / "last.pth"))
    with pytest.raises(Questions, match="to torchvision:squeezenet1_1, which its tensors fit"):
        open_external(file)
    external = open_external(file, "torchvision:squeezenet1_1")
    assert (external.inputs.image_size, external.inputs.normalization) == (None, None)
    preset = torchvision.transforms._presets.ImageClassification(crop_size=32, resize_size=32)
    answers = {"image_size": 32, "normalization": IMAGENET}
    answers["preprocessing"] = Preprocessing("shorter_side")
    external = dataclasses.replace(external, inputs=dataclasses.replace(external.inputs, **answers))
    assert_same_pipeline(external, module, preset)


def test_classes_and_channels_come_from_the_tensors_of_the_entry_that_timm_loads(tmp_path):
    plain, average = (
        timm.create_model("test_efficientnet", num_classes=4, in_chans=1).eval() for _ in range(2)
    )
    entries = {"state_dict": plain.state_dict(), "state_dict_ema": average.state_dict()}
    torch.save({"arch": "test_efficientnet", **entries}, file := tmp_path / "last.pth")
    with pytest.raises(Unsupported):
        rv.create_model("auto", pretrained=f"{file}:state_dict")
    images = PHOTOS[0][None, ..., :1] / np.float32(255)
    for source, module in ((str(file), average), (f"{file}:state_dict", plain)):
        external = open_external(source)
        expected = module(oracles.nchw(images)).detach().numpy()
        assert external.channels == 1
        assert relative_error(external.build(((0,), (1,)))(images), expected) < 1e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: [t.pop("classifier.weight"), t.pop("classifier.bias")], "2 tensors are missing"),
        (lambda t: t.update({"extra.weight": torch.ones(2)}), r"left over \(extra.weight"),
        (lambda t: t.update({"bn1.bias": torch.ones(1)}), r"another shape \(bn1.bias"),
    ],
)
def test_tensors_load_strictly(tmp_path, monkeypatch, change, message):
    monkeypatch.setattr("robust_vit_jax.external.state_dict.with_shapes", lambda _: ())
    change(tensors := timm.create_model("test_efficientnet").state_dict())
    torch.save(tensors, file := str(tmp_path / "last.pth"))
    with pytest.raises(rv.UserError, match=message):
        open_external(file, "timm:test_efficientnet")


def test_a_backbone_of_transformers_gets_no_random_head(tmp_path):
    mobilevit(tmp_path, transformers.MobileViTModel)
    with pytest.raises(rv.UserError, match=r"missing \(classifier.bias"):
        open_external(str(tmp_path))


@pytest.mark.parametrize("file", ["config.json", "preprocessor_config.json"])
def test_a_folders_own_code_is_never_run(tmp_path, file):
    mobilevit(tmp_path)
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'marker')!r}, 'w').close()")
    kinds = ("AutoConfig", "AutoModelForImageClassification", "AutoImageProcessor")
    edit_json(tmp_path / file, auto_map=dict.fromkeys(kinds, "own.Own"))
    with pytest.raises(rv.UserError, match="brings its own code"):
        open_external(str(tmp_path))
    assert not (tmp_path / "marker").exists()


def test_a_timm_config_leads_to_no_other_file(tmp_path, monkeypatch):
    monkeypatch.setattr("robust_vit_jax.external.state_dict.with_shapes", lambda _: ())
    timm_folder(own := tmp_path / "own")
    timm_folder(other := tmp_path / "other")
    edit_json(own / "config.json", model_args={"checkpoint_path": str(other / "model.safetensors")})
    with pytest.raises(rv.UserError, match="checkpoint_path is no argument of a network"):
        open_external(str(own))
    edit_json(own / "config.json", model_args={}, architecture=f"local-dir:{other}")
    with pytest.raises(Questions, match="timm and torchvision have no local-dir:"):
        open_external(str(own))
    with pytest.raises(rv.UserError, match="Unknown timm architecture"):
        open_external(str(own), f"timm:local-dir:{other}")


def test_a_missing_library_gets_its_pip_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if "onnx" in name else name)
    with pytest.raises(rv.UserError, match=r"pip install onnx onnxruntime onnx2pytorch\.$"):
        open_external("model.onnx")


def test_imagenets_folders_match_a_model_with_a_background_class():
    class Folders:
        class_names = (imagenet_wnids()[0], imagenet_wnids()[999])

    names = ["background", "tench, Tinca tinca", *map(str, range(998)), "toilet tissue"]
    assert find_classes(Folders, names, True) == [1, 1000]
