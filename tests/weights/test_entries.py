"""Files that hold more than the model: those of Lightning, DINOv2 and other training scripts."""

import re

import numpy as np
import pytest

import robust_vit_jax as rv
from robust_vit_jax.models.preprocessing import IMAGENET
from tests.oracles import assert_same_function, create, shaken, timm_vit, torch, transformers

RAW = {"mean": [0], "std": [1]}
MODEL, OTHER = timm_vit(), shaken(timm_vit())
DINO_HEAD = {"dino_head.mlp.0.weight": torch.ones(4, 16)}


def under(scope, module):
    state = module if isinstance(module, dict) else module.state_dict()
    return {f"{scope}.{name}": tensor for name, tensor in state.items()}


def write(tmp_path, saved):
    torch.save(saved, tmp_path / "last.ckpt")
    return tmp_path / "last.ckpt"


def assert_has_head_of(ours, module):
    np.testing.assert_array_equal(ours.params["head"]["bias"], module.head.bias.detach())


TRAINING = {
    **{name: torch.ones(5) for name in ("loss_fn.weight", "val_acc.tp", "class_weights")},
    **under("metrics", {"top1.correct": torch.zeros(1)}),
    **under("perceptual_loss.net", OTHER),
}
SAVED = {
    "losses and metrics": {"state_dict": under("net._orig_mod", MODEL) | TRAINING},
    "WeightAveraging": {
        "current_model_state": under("model", OTHER),
        "state_dict": under("model", MODEL),
        "averaging_state": {"n_averaged": torch.tensor(3)},
    },
    "StochasticWeightAveraging": {
        "callbacks": {"StochasticWeightAveraging": {"average_model_state": under("net", OTHER)}},
        "state_dict": under("net", MODEL),
    },
    "robustness": {"model": under("module.attacker.model", OTHER) | under("module.model", MODEL)},
    "AveragedModel": torch.optim.swa_utils.AveragedModel(MODEL).state_dict(),
    "a name of its own": {"best_acc": MODEL.state_dict(), "score": torch.ones(1)},
    "DINO": {
        "student": under("backbone", OTHER) | DINO_HEAD,
        "teacher": under("backbone", MODEL) | DINO_HEAD,
    },
    "DINO in one state dict": {
        "model": under("student.backbone", OTHER)
        | under("teacher", under("backbone", MODEL) | DINO_HEAD)
        | {"dino_loss.center": torch.ones(4)}
    },
}


@pytest.mark.parametrize("kind", SAVED)
def test_the_model_is_the_one_that_the_files_library_loads(tmp_path, kind):
    assert_has_head_of(create("vit", write(tmp_path, SAVED[kind])), MODEL)


@pytest.mark.parametrize(
    ("saved", "first", "second"),
    [
        ({"best": MODEL.state_dict(), "last": OTHER.state_dict()}, "best", "last"),
        ({"student": MODEL.state_dict(), "teacher": OTHER.state_dict()}, "student", "teacher"),
        ({"model": MODEL.state_dict(), "ema": {"module": OTHER.state_dict()}}, "model", "ema"),
        (MODEL.state_dict() | under("ema", OTHER), ".", "ema"),
        (
            {"state_dict": under("net", MODEL) | under("ema", under("model", OTHER) | TRAINING)},
            "state_dict.net",
            "state_dict.ema",
        ),
    ],
)
def test_of_several_networks_the_user_names_one(tmp_path, saved, first, second):
    file = write(tmp_path, saved)
    choices = re.escape(f"model.pretrained to {file}:{first} or {file}:{second}")
    with pytest.raises(rv.UserError, match=rf"{choices}.* Set data\.mean"):
        create("vit", file, mean=None)
    assert_has_head_of(create("vit", f"{file}:{first}"), MODEL)
    assert_has_head_of(create("vit", f"{file}:{second}"), OTHER)


def test_a_name_overrules_the_library_and_must_exist(tmp_path):
    file = write(tmp_path, SAVED["DINO in one state dict"])
    assert_has_head_of(create("vit", f"{file}:student"), OTHER)
    with pytest.raises(rv.UserError, match=r"no network under pupil\. Give .*model\.student"):
        create("vit", f"{file}:pupil")


def test_the_choice_is_offered_even_if_the_first_network_does_not_fit(tmp_path):
    file = write(tmp_path, {"large": timm_vit(depth=4).state_dict(), "small": MODEL.state_dict()})
    with pytest.raises(rv.UserError, match=r"ckpt:small"):
        create("vit", file)


def test_unknown_tensors_beside_the_network_are_dropped_only_on_request(tmp_path):
    normalizer = {"mean": torch.zeros(3), "std": torch.ones(3)}
    file = write(tmp_path, under("net.body", MODEL) | normalizer | {"temperature": torch.ones(1)})
    with pytest.raises(
        rv.UserError, match=r"such as temperature, .*ckpt:net\.body if they are not"
    ):
        create("vit", file)
    assert_same_function(create("vit", f"{file}:net", mean=None, std=None), MODEL)


def test_a_wrapped_classifier_of_transformers_keeps_its_head(tmp_path):
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "num_labels": 5}
    config = transformers.ViTConfig(intermediate_size=32, image_size=8, patch_size=2, **sizes)
    theirs = shaken(transformers.ViTForImageClassification(config))
    indices = {name: index for index, name in reversed(list(enumerate("edcba")))}
    saved = {"state_dict": under("vit", theirs) | TRAINING, "class_to_idx": indices}
    ours = create("vit", write(tmp_path, saved))
    assert_same_function(ours, lambda x: theirs(x).logits)
    assert ours.class_names == tuple("edcba")


def dinov2(registers, grid):
    """A backbone under its authors' names, and timm's network for what it computes on that grid."""
    options = {"init_values": 1.0, "num_classes": 0, "reg_tokens": registers}
    state = timm_vit(img_size=12, init_values=1.0, num_classes=0).state_dict()
    token, patches = state["pos_embed"].split([1, 36], 1)
    resize = {"size": grid, "antialias": True} if registers else {"scale_factor": (grid + 0.1) / 6}
    patches = torch.nn.functional.interpolate(
        patches.mT.reshape(1, 16, 6, 6), mode="bicubic", **resize
    )
    positions = [token, torch.zeros(1, registers, 16), patches.flatten(2).mT]
    theirs = timm_vit(img_size=2 * grid, **options)
    theirs.load_state_dict(state | {"pos_embed": torch.cat(positions, 1)}, strict=False)
    state["mask_token"] = torch.zeros(1, 16)
    return state | ({"register_tokens": theirs.reg_token.data} if registers else {}), theirs


@pytest.mark.parametrize(
    ("registers", "grid", "chunked"),
    [
        (0, 4, True),
        (2, 4, False),
        pytest.param(0, 9, False, marks=pytest.mark.slow),
        pytest.param(2, 9, True, marks=pytest.mark.slow),
    ],
)
def test_dinov2_and_its_linear_head_compute_as_in_its_authors_code(
    tmp_path, registers, grid, chunked
):
    state, backbone = dinov2(registers, grid)
    if chunked:
        state = {re.sub(r"^blocks\.(\d)", r"blocks.0.\1", name): x for name, x in state.items()}
    head = shaken(torch.nn.Linear(32, 5))
    file = write(tmp_path, under("backbone", state) | under("linear_head", head))

    def theirs(images):
        tokens = backbone.forward_features(images)
        return head(torch.cat([tokens[:, 0], tokens[:, 1 + registers :].mean(1)], 1))

    ours = rv.create_model("auto", pretrained=file, heads=2, image_size=2 * grid, **RAW)
    assert_same_function(ours, theirs)


def test_a_dinov2_head_on_four_blocks_is_replaced_and_never_kept(tmp_path):
    head = torch.nn.Linear(80, 5)
    file = write(tmp_path, under("backbone", dinov2(0, 4)[0]) | under("linear_head", head))
    with pytest.raises(rv.UserError, match="no classification head"):
        rv.create_model("auto", pretrained=file, heads=2, **RAW)
    ours = rv.create_model("auto", pretrained=file, heads=2, num_classes=5)
    assert (ours.mean, ours.std) == IMAGENET


def test_a_linear_layer_beside_a_headless_network_is_its_head(tmp_path):
    body = {name: x for name, x in MODEL.state_dict().items() if not name.startswith("head")}
    saved = under("backbone", body) | under("classifier", MODEL.head)
    assert_same_function(create("vit", write(tmp_path, {"state_dict": saved})), MODEL)
    with pytest.raises(rv.UserError, match="such as classifier"):
        create("vit", write(tmp_path, saved | under("backbone", MODEL)))
