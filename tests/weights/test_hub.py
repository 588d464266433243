"""Downloads: failures against a stand-in on loopback, and real models on real photos."""

import hashlib
import http.server
import socket
import threading

import numpy as np
import pytest
from huggingface_hub.errors import LocalEntryNotFoundError
from PIL import Image

import robust_vit_jax as rv
from robust_vit_jax.models.provenance import provenance_of
from tests import oracles
from tests.oracles import timm, torch, transformers
from tests.support import input_gradient, relative_error, tiny_model

pytestmark = pytest.mark.slow


@pytest.fixture
def hub(tmp_path, hub_at):
    """The folder that a stand-in Hub serves as some/model."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            known, file = self.path.startswith("/some/model/"), tmp_path / self.path.split("/")[-1]
            body = file.read_bytes() if known and file.exists() else b""
            self.send_response(200 if body else 404 if known else 401)
            if not body:
                self.send_header("X-Error-Code", "EntryNotFound" if known else "RepoNotFound")
            self.send_header("X-Repo-Commit", "a" * 40)
            self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            return body

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        hub_at(server.server_port)
        yield tmp_path
        server.shutdown()


def test_a_model_without_safetensors_loads_and_then_loads_offline(hub, monkeypatch):
    theirs = oracles.timm_vit()
    (hub / "config.json").write_text("{}")
    with pytest.raises(rv.UserError, match="lacks"):
        oracles.create("vit", "some/model")
    torch.save(theirs.state_dict(), hub / "pytorch_model.bin")
    oracles.assert_same_function(oracles.create("vit", "hf-hub:some/model"), theirs)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    oracles.assert_same_function(oracles.create("vit", "some/model"), theirs)


@pytest.mark.parametrize("pickled", [False, True])
def test_shards_and_a_nested_processor_are_downloaded(hub, monkeypatch, pickled):
    theirs = oracles.save_in_shards(hub, pickled)
    (hub / "processor_config.json").write_text('{"image_processor": {"do_normalize": false}}')
    for offline in (False, True):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
        oracles.assert_same_function(rv.create_model("auto", pretrained="some/model"), theirs)


@pytest.mark.parametrize("safe", [False, True])
def test_a_model_with_only_open_clips_files_is_downloaded(hub, monkeypatch, safe):
    theirs, config = oracles.open_clip_model(quick_gelu=True)
    oracles.save_open_clip(theirs, config, hub, safe)
    if safe:  # Some have the settings of transformers without its weights.
        (hub / "config.json").write_text('{"model_type": "clip", "hidden_act": "gelu"}')
    for offline in (False, True):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
        ours = rv.create_model("auto", pretrained="hf-hub:some/model", num_classes=5)
        assert (ours.network.heads, ours.network.activation) == (2, "quick_gelu")


def test_an_export_without_its_training_images_loads_in_silence(hub, monkeypatch, capsys):
    rv.export(model := tiny_model(num_classes=11), hub)  # Other tests give the usual one a past.
    for offline in (False, True):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
        assert rv.create_model("auto", pretrained="some/model").network == model.network
    assert "Warning" not in capsys.readouterr().err


def test_an_unknown_name_is_named(hub):
    with pytest.raises(rv.UserError, match="neither a folder nor an open model"):
        rv.create_model("vit", pretrained="nobody/nothing")


@pytest.mark.parametrize("offline", [False, True])
def test_no_network_is_named(hub_at, monkeypatch, offline):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", offline)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        hub_at(deaf.getsockname()[1])
        with pytest.raises(rv.UserError, match=r"not in the local cache, and .* cannot be reached"):
            rv.create_model("vit", pretrained="some/model")


@pytest.mark.parametrize("missing", ["config.json", "preprocessor_config.json"])
@pytest.mark.parametrize("error", [LocalEntryNotFoundError, RuntimeError])
def test_a_partial_download_is_not_taken_for_the_model(tmp_path, monkeypatch, missing, error):
    def download(name, file):
        if file == missing:
            raise error("The connection dropped.")
        return tmp_path / file

    (oracles.save(oracles.timm_vit(), tmp_path) / "config.json").write_text("{}")
    monkeypatch.setattr("huggingface_hub.hf_hub_download", download)
    with pytest.raises(rv.UserError, match="some/model"):
        oracles.create("vit", "some/model")


@pytest.mark.parametrize(
    ("name", "source"),
    [
        ("swin_tiny", "microsoft/swin-tiny-patch4-window7-224"),
        ("resnet50", "microsoft/resnet-50"),
        ("auto", "timm/resnet50.a1_in1k"),
    ],
)
def test_models_from_the_hub_match_their_library_from_the_photo_on(real_images, name, source):
    """benchmarks/pretrained.py does this on every photo."""
    files = sorted((real_images / "imagenet-photos").glob("*/*"))[::40]
    photos = [Image.open(file).convert("RGB") for file in files]
    if source.startswith("timm/"):
        theirs = timm.create_model(f"hf-hub:{source}", pretrained=True).eval()
        transform = timm.data.create_transform(**timm.data.resolve_model_data_config(theirs))
        expected = theirs(torch.stack([transform(photo) for photo in photos]))
    else:
        processor = transformers.AutoImageProcessor.from_pretrained(source, backend="pil")
        theirs = transformers.AutoModelForImageClassification.from_pretrained(source).eval()
        expected = theirs(**processor(photos, return_tensors="pt")).logits
    ours = rv.create_model(name, pretrained=source)
    logits = ours(np.stack([ours.preprocess(photo) for photo in photos]))
    assert relative_error(logits, expected.detach().numpy()) < 1e-4


def test_vit_base_from_the_hub_matches_transformers_on_photos(real_images):
    name = "google/vit-base-patch16-224"
    files = sorted((real_images / "imagenet-photos").glob("*/*"))[::60]
    photos = [Image.open(file).convert("RGB").resize((224, 224)) for file in files]
    images = np.stack(photos).astype(np.float32) / 255
    labels = np.arange(len(images))
    ours = rv.create_model("vit_base", pretrained=name)
    theirs = transformers.ViTForImageClassification.from_pretrained(name).eval()

    logits, gradient = oracles.logits_and_gradient(
        lambda x: theirs(2 * x - 1).logits, images, labels
    )
    logit_error = np.abs(ours(images) - logits).max()
    gradient_error = relative_error(input_gradient(ours, images, labels), gradient)
    print(f"{len(images)} photos: logits {logit_error:.1e}, gradients {gradient_error:.1e}")
    assert logit_error < 1e-3
    assert gradient_error < 1e-3


def test_dinov2_from_the_hub_gives_transformers_features_on_photos(real_images):
    name = "facebook/dinov2-small"
    files = sorted((real_images / "imagenet-photos").glob("*/*"))[::40]
    photos = [Image.open(file).convert("RGB") for file in files]
    processor = transformers.AutoImageProcessor.from_pretrained(name, backend="pil")
    with torch.no_grad():
        theirs = transformers.AutoModel.from_pretrained(name).eval()
        expected = theirs(**processor(photos, return_tensors="pt")).pooler_output.numpy()

    ours = rv.create_model("auto", pretrained=name, num_classes=384)
    assert (ours.name, ours.input_shape, provenance_of(ours).warnings) == (
        "dinov2_small",
        (224, 224, 3),
        [],
    )
    identity = {"kernel": np.eye(384, dtype=np.float32), "bias": np.zeros(384, np.float32)}
    ours = ours.replace(params=ours.params | {"head": identity})
    assert relative_error(ours(np.stack([ours.preprocess(p) for p in photos])), expected) < 1e-4
