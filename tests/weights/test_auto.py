"""`auto` on the checkpoints that the field publishes, against the classes of their owners."""

import json
import runpy

import numpy as np
import pytest

import robust_vit_jax as rv
from robust_vit_jax.config.resolve import resolve
from robust_vit_jax.experiment.select_model import select_model
from robust_vit_jax.models.catalog import NETWORKS
from robust_vit_jax.models.classifier import describe_model
from robust_vit_jax.models.family import Pretrained
from robust_vit_jax.models.preprocessing import CIFAR10, IMAGENET
from robust_vit_jax.models.provenance import provenance_of
from robust_vit_jax.runs.run import open_run
from robust_vit_jax.weights.foreign import in_timm_layout
from robust_vit_jax.weights.matching import matching_network
from robust_vit_jax.weights.names import links, rename, timm_shape
from tests import oracles
from tests.oracles import assert_same_function, robustbench, shaken, timm, torch, transformers
from tests.support import slow_except, tiny_model

RAW = {"mean": [0], "std": [1]}
NORMALISED = dict(zip(RAW, CIFAR10, strict=True))
VIT = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 2}


def auto(module, tmp_path, **keys):
    """The module as RobustBench's files hold one, and as we load that."""
    state = {f"module.{name}": tensor for name, tensor in module.state_dict().items()}
    torch.save({"state_dict": state}, tmp_path / "model.pt")
    return rv.create_model("auto", pretrained=tmp_path / "model.pt", **keys)


def cifar_network(kind):
    wide, deepmind, resnet = map(robustbench, ("wide_resnet", "dm_wide_resnet", "resnet"))
    torch.manual_seed(0)
    blocks = [1, 1, 1, 1]
    module = {
        "wide": lambda: wide.WideResNet(16, widen_factor=2, sub_block1=True),
        "narrow": lambda: wide.WideResNet(10, widen_factor=1),
        "swish": lambda: deepmind.DMWideResNet(10, 10, 2, deepmind.Swish),
        "relu": lambda: deepmind.DMWideResNet(10, 10, 2),
        "deepmind": lambda: deepmind.DMPreActResNet(activation_fn=torch.nn.SiLU),
        "raw": lambda: resnet.PreActResNet(resnet.PreActBlock, blocks),
        "activated": lambda: resnet.PreActResNet(resnet.PreActBlockV2, blocks, bn_before_fc=True),
        "basic": lambda: resnet.ResNet(resnet.BasicBlock, blocks),
        "bottleneck": lambda: resnet.ResNet(resnet.Bottleneck, blocks),
    }[kind]()
    return shaken(module, 0.02)


@pytest.mark.filterwarnings("ignore:.*saved_variables")
@pytest.mark.parametrize(
    ("kind", "keys", "name"),
    slow_except(
        ["wide", "raw"],
        [
            ("wide", RAW, "wrn_16_2"),
            ("narrow", RAW, "wrn_10_1"),
            ("swish", {**NORMALISED, "activation": "swish"}, "dm_wrn_10_2"),
            ("relu", {**NORMALISED, "activation": "relu"}, "dm_wrn_10_2"),
            ("deepmind", {**NORMALISED, "activation": "swish"}, "dm_preact_resnet18"),
            ("raw", {**RAW, "shortcut": "raw"}, "preact_resnet10"),
            ("activated", {**RAW, "shortcut": "activated"}, "preact_resnet10"),
            ("basic", RAW, "resnet10"),
            ("bottleneck", RAW, "resnet14"),
        ],
    ),
)
def test_a_cifar_checkpoint_is_its_class_once_told_what_it_asks(tmp_path, kind, keys, name):
    theirs = cifar_network(kind)
    with pytest.raises(rv.UserError) as asked:
        auto(theirs, tmp_path)
    offered = ("activation", "shortcut", "mean", "std", "stem", "heads")
    assert {key for key in offered if f".{key} " in str(asked.value)} == set(keys)
    ours = auto(theirs, tmp_path, **keys)
    assert_same_function(ours, theirs, candidates=32)
    assert (ours.name, provenance_of(ours).warnings) == (name, [])


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in NETWORKS if "wrn" in name or "preact" in name])
def test_named_sizes_are_robustbenchs(name):
    wide, deepmind, resnet = map(robustbench, ("wide_resnet", "dm_wide_resnet", "resnet"))
    with torch.device("meta"):
        theirs = {
            "wrn_28_10": lambda: wide.WideResNet(28),
            "wrn_34_10": lambda: wide.WideResNet(34),
            "dm_wrn_28_10": deepmind.DMWideResNet,
            "dm_wrn_70_16": lambda: deepmind.DMWideResNet(10, 70, 16),
            "preact_resnet18": lambda: resnet.PreActResNet(resnet.PreActBlock, [2] * 4, 10, True),
            "dm_preact_resnet18": deepmind.DMPreActResNet,
        }[name]()
    tensors, _ = in_timm_layout(
        {k: v for k, v in theirs.state_dict().items() if "tracked" not in k}
    )
    ours = {name: timm_shape(parts) for name, parts in links(NETWORKS[name]).items()}
    assert ours == {name: tensor.shape for name, tensor in tensors.items()}


def imagenet_network(kind):
    stems, mimir = map(robustbench, ("convstem_models", "MIMIR_swin_transformer"))
    torch.manual_seed(0)
    if kind == "mimir":  # As in their Swin-L, the last window shrinks.
        sizes = {"embed_dim": 8, "depths": [2, 2, 2], "num_heads": [2, 4, 8], "window_size": 14}
        norm = lambda width: torch.nn.LayerNorm(width, 1e-6)  # noqa: E731
        module = shaken(mimir.SwinTransformer(112, num_classes=5, norm_layer=norm, **sizes))
        for parameter in module.patch_embed.proj.parameters():  # So that ε matters.
            parameter.data /= 1000
        return module
    if kind == "vit_stem":
        module = oracles.timm_vit(img_size=32, patch_size=16, embed_dim=48)
        module.patch_embed.proj = shaken(stems.ConvBlock(48, end_siz=1), 0.02)
        return module
    module = oracles.timm_model("convnext" if "convnext" in kind else kind)
    if kind.endswith("stem"):
        module.stem = shaken((stems.ConvBlock3 if "deep" in kind else stems.ConvBlock1)(4))
    return module


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "keys"),
    [
        ("resnet50", {"image_size": 45}),
        ("vit", {"heads": 2}),
        ("vit_stem", {"heads": 2}),
        ("swin", {"image_size": 32, "norm_eps": 1e-5}),
        ("mimir", {"image_size": 112, "norm_eps": 1e-6, **RAW}),
        ("convnext", {"image_size": 38}),
        ("convnext_stem", {"image_size": 38, **RAW}),
        ("convnext_deep_stem", {"image_size": 38, **RAW}),
    ],
)
def test_an_imagenet_checkpoint_is_its_class_with_its_normalising_layer(tmp_path, kind, keys):
    theirs = imagenet_network(kind)
    if "mean" not in keys:
        theirs = robustbench("utils_architectures").normalize_model(theirs, *IMAGENET).eval()
    ours = auto(theirs, tmp_path, **keys)
    candidates = 32 if kind == "resnet50" else 4
    assert_same_function(ours, theirs, candidates)
    assert provenance_of(ours).warnings == []
    assert "mean" in keys or (ours.mean, ours.std) == IMAGENET
    wrapper = runpy.run_path(str(rv.export(ours, tmp_path / "export") / "robust_model.py"))
    assert_same_function(ours, wrapper["RobustModel"](), candidates)


@pytest.mark.parametrize("scale", [1, 255])
def test_buffers_named_mu_and_sigma_become_the_normalisation(tmp_path, scale):
    theirs = cifar_network("narrow")
    for name, values in zip(("mu", "sigma"), CIFAR10, strict=True):
        theirs.register_buffer(name, scale * torch.tensor(values).view(1, 3, 1, 1))
    ours = auto(theirs, tmp_path)
    assert_same_function(ours, lambda x: theirs((scale * x - theirs.mu) / theirs.sigma), 32)
    assert provenance_of(ours).warnings == []


@pytest.mark.parametrize(
    ("kind", "keys", "words"),
    [
        ("vit", RAW, "Set model.heads"),
        ("clip", {**RAW, "heads": 2}, "Set model.activation to quick_gelu"),
        ("wide_cifar", RAW, "Set model.stem to cifar"),
        ("convnext", {}, "Set data.mean and data.std"),
        ("vit", {**RAW, "heads": 2, "depth": 4}, "has depth 3.* Leave out depth"),
    ],
)
def test_what_the_keys_cannot_tell_is_asked(tmp_path, kind, keys, words):
    with pytest.raises(rv.UserError, match=words):
        auto(oracles.timm_model(kind), tmp_path, **keys)


def test_heads_are_asked_for_unless_all_vits_of_that_size_agree(tmp_path):
    with pytest.raises(rv.UserError, match=r"model\.heads .* 3 in a published deit_tiny"):
        auto(timm.create_model("deit_tiny_patch16_224", img_size=32), tmp_path, **RAW)
    weights = Pretrained("bare", {"cls_token": np.zeros(1)}, {}, {})
    for name in ("vit_base", "vit_large"):
        found = {size: getattr(NETWORKS[name], size) for size in ("width", "depth")}
        assert matching_network("auto", {}, weights, found) == (name, NETWORKS[name], {})


def test_a_swin_gets_the_usual_epsilon_and_says_so(tmp_path, capsys):
    ours = auto(oracles.timm_model("swin"), tmp_path, **RAW)
    assert (ours.network.norm_eps, provenance_of(ours).warnings) == (1e-5, [])
    assert "LayerNorm's ε: 1e-05" in capsys.readouterr().err


def test_a_departure_from_the_class_of_a_checkpoint_is_noted(tmp_path):
    (warning,) = provenance_of(
        auto(cifar_network("narrow"), tmp_path, activation="swish", **RAW)
    ).warnings
    assert "activation=relu, but were given swish" in warning
    model = {"name": "auto", "pretrained": tmp_path / "model.pt"}
    config = resolve({"model": model, "data": {**RAW, "image_size": 64}})
    with open_run(config, tmp_path / "run", "export") as run:
        assert "64 pixels a side, not 32" in select_model(run).warnings[0]
    (warning,) = provenance_of(auto(cifar_network("basic"), tmp_path, stem="cifar", **RAW)).warnings
    assert "stem=cifar_no_pool, but were given cifar" in warning


def test_an_export_is_refused_without_the_file_that_says_what_it_computes(tmp_path):
    folder = rv.export(tiny_model(pooling="mean"), tmp_path / "export")
    (folder / "config.json").unlink()
    with pytest.raises(rv.UserError, match=r"without its config\.json"):
        rv.create_model("auto", pretrained=folder, heads=2, **RAW)


@pytest.mark.parametrize("pooling", ["mean", "token_and_mean"])
def test_another_pooling_gets_a_new_head(tmp_path, pooling):
    model = auto(oracles.timm_vit(), tmp_path, heads=2, pooling=pooling, **RAW)
    assert not model.params["head"]["bias"].any()


def saved_by_timm(name, tmp_path, **arguments):
    module = shaken(timm.create_model(name, num_classes=5, **arguments))
    timm.models._hub.save_for_hf(module, tmp_path, model_args=arguments)
    return module


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("vit_small_patch14_dinov2", {}),
        ("vit_base_patch16_clip_224", {}),
        ("vit_base_patch16_clip_quickgelu_224", {}),
        ("deit3_small_patch16_224", {}),
        ("vit_base_patch16_224", {"global_pool": "avg", "fc_norm": False, "reg_tokens": 3}),
    ],
)
def test_timms_settings_tell_a_vits_options(tmp_path, name, options):
    sizes = {"img_size": 8, "patch_size": 2, "embed_dim": 16, "depth": 2, "num_heads": 2}
    theirs = saved_by_timm(name, tmp_path, **sizes, **options)
    assert_same_function(rv.create_model("auto", pretrained=tmp_path, **RAW), theirs)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("xcit_nano_12_p16_224", {"depth": 1}),
        ("mobilenetv3_small_050", {}),
        ("convnextv2_atto", {"depths": (1, 1, 1, 1)}),
        ("vit_giant_patch14_dinov2", {"depth": 1, "embed_dim": 24, "img_size": 28}),
    ],
)
def test_an_architecture_that_we_lack_is_named_as_the_cause(tmp_path, name, options):
    saved_by_timm(name, tmp_path, **options)
    with pytest.raises(rv.UserError, match=rf"{name}.* rv\.from_torch"):
        rv.create_model("auto", pretrained=tmp_path)


def transformers_network(kind):
    if kind.startswith("Dinov2"):
        sizes = {**VIT, "image_size": 12}
    elif kind.startswith("CLIP"):
        vision = {**VIT, "image_size": 12, "intermediate_size": 32}
        text = {**VIT, "intermediate_size": 8, "vocab_size": 4}
        sizes = vision if "Vision" in kind else {"vision_config": vision, "text_config": text}
    else:
        sizes = {"depths": [1, 2, 1, 1], "hidden_sizes": [8, 16, 32, 64], "layer_norm_eps": 0.1}
    model_class = getattr(transformers, kind)
    torch.manual_seed(0)
    return shaken(model_class(model_class.config_class(**sizes, num_labels=5)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "size"),
    [("Dinov2", 8), ("Dinov2", 18), ("Dinov2WithRegisters", 8), ("CLIP", 12), ("ConvNext", 32)],
)
def test_transformers_classifiers_load_and_export(tmp_path, kind, size):
    theirs = transformers_network(f"{kind}ForImageClassification")
    theirs.save_pretrained(tmp_path)
    ours = rv.create_model("auto", pretrained=tmp_path, image_size=size, **RAW)
    assert_same_function(ours, lambda x: theirs(x).logits)
    wrapper = runpy.run_path(str(rv.export(ours, tmp_path / "export") / "robust_model.py"))
    assert_same_function(ours, wrapper["RobustModel"]())


@pytest.mark.parametrize("kind", ["CLIPModel", "CLIPVisionModel", "CLIPVisionModelWithProjection"])
def test_clips_image_tower_gets_a_new_head_on_its_features(tmp_path, kind):
    theirs = transformers_network(kind)
    theirs.save_pretrained(tmp_path)
    (tmp_path / "preprocessor_config.json").write_text(
        json.dumps({"feature_extractor_type": "CLIPFeatureExtractor", "size": 8, "crop_size": 8})
    )
    ours = rv.create_model("auto", pretrained=tmp_path, num_classes=5, image_size=8, **RAW)
    assert "shorter side to 8" in ours.preprocessing.describe(8)
    tower, head = getattr(theirs, "vision_model", theirs), np.array(ours.params["head"]["kernel"])
    features = lambda x: tower(x, interpolate_pos_encoding=True).pooler_output  # noqa: E731
    assert_same_function(ours, lambda x: features(x) @ torch.tensor(head))


@pytest.mark.slow
def test_the_authors_own_layouts_of_convnext_and_deit3_load(tmp_path):
    convnext = [
        (r"^stem", "downsample_layers.0"),
        (r"^stages\.(\d)\.downsample", r"downsample_layers.\1"),
        *((r"blocks\.", ""), ("conv_dw", "dwconv"), (r"mlp\.fc", "pwconv")),
        *((r"^head\.norm", "norm"), (r"^head\.fc", "head")),
    ]
    deit3 = [(r"ls(\d)\.gamma", r"gamma_\1")]
    for_vit = timm.models.vision_transformer.checkpoint_filter_fn
    for kind, rules, in_timm in (
        ("convnext", convnext, timm.models.convnext.checkpoint_filter_fn),
        ("deit3_mean", deit3, lambda *both: for_vit(*both, adapt_layer_scale=True)),
    ):
        theirs = oracles.timm_model(kind)
        state = {rename(name, rules): tensor for name, tensor in theirs.state_dict().items()}
        # timm reads the authors' files, so it confirms that this is their layout.
        theirs.load_state_dict(in_timm(state, theirs))
        torch.save({"model": state}, tmp_path / "model.pth")
        assert_same_function(oracles.create(kind, tmp_path / "model.pth"), theirs)


def test_a_model_without_the_later_options_is_described_as_earlier_releases_did():
    sizes = {"image_size", "channels", "num_classes", "width", "heads", "mlp_ratio", "patch_size"}
    vit = {"depth", "norm_eps", "qkv_bias", "attention_scale", "distilled", "stem"}
    for kind, fields in (("vit", vit), ("swin", {"stages", "window_size", "drop_path"})):
        assert set(describe_model(tiny_model(kind))["model"]["network"]) == sizes | fields
