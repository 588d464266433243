"""The small models in timm. Importing this skips a test module where PyTorch is not installed."""

import collections
import importlib.util
import itertools
import sys
import types

import numpy as np
import pytest

import robust_vit_jax as rv
from tests.support import SMALL, input_gradient, random_batch, relative_error

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")


def robustbench(name):
    """A module of RobustBench. Its packages' own code, which needs more libraries, does not run."""
    if "robustbench" not in sys.modules:
        if not (found := importlib.util.find_spec("robustbench")):
            pytest.skip("robustbench is not installed")
        (folder,) = found.submodule_search_locations
        for package, path in (
            ("robustbench", folder),
            ("robustbench.model_zoo", f"{folder}/model_zoo"),
        ):
            sys.modules[package] = types.ModuleType(package)
            sys.modules[package].__path__ = [path]
    return importlib.import_module(f"robustbench.model_zoo.architectures.{name}")


def shaken(module, spread=0.2):
    """Moves every parameter and BatchNorm statistic well away from its initial value."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(spread * torch.randn(parameter.shape, generator=generator))
        for layer in module.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                layer.running_mean.normal_(0, 0.5, generator=generator)
                layer.running_var.uniform_(0.3, 3, generator=generator)
    return module.eval()


def timm_vit(**changes):
    torch.manual_seed(0)
    sizes = {"img_size": 8, "patch_size": 2, "embed_dim": 16, "depth": 3, "num_heads": 2}
    return shaken(
        timm.models.VisionTransformer(**{**sizes, "num_classes": 5, **changes}, mlp_ratio=2)
    )


def conv_stem(channels, width):
    """From Singh et al.'s description and timm's layers, with the names in their checkpoints."""
    nn, layers = torch.nn, []
    for before, after in itertools.pairwise(channels):
        norm = timm.layers.LayerNorm2d(after, eps=1e-6)
        layers += [nn.Conv2d(before, after, 3, stride=2, padding=1), norm, nn.GELU()]
    stem = nn.Sequential(*layers, nn.Conv2d(channels[-1], width, 1))
    return nn.Sequential(collections.OrderedDict(stem=stem))


def timm_model(kind, **changes):
    """The counterpart of SMALL[kind]."""
    if kind == "vit":
        return timm_vit(**changes)
    if kind == "conv_stem":
        module = timm_vit(patch_size=4, **changes)
        module.patch_embed.proj = shaken(conv_stem((3, 48, 96), 16))
        return module
    if kind == "legacy":
        module = timm_vit(qkv_bias=False, norm_layer=torch.nn.LayerNorm, **changes)
        for block in module.blocks:
            block.attn.scale, block.attn.fused_attn = 768**-0.5, False
        return module
    vit = {"img_size": 8, "patch_size": 2, "mlp_ratio": 2}
    small_vit = {**vit, "embed_dim": 16, "depth": 3, "num_heads": 2}
    swin = {"patch_size": 2, "window_size": 4, "embed_dim": 8, "num_heads": (2, 4, 8)}
    resnet = {"layers": (2, 1, 1, 1), "channels": (4, 8, 16, 32)}
    name, sizes = {
        "distilled": ("deit_tiny_distilled_patch16_224", small_vit),
        "dinov2": ("vit_small_patch14_reg4_dinov2", small_vit),
        "clip": ("vit_base_patch16_clip_quickgelu_224", small_vit),
        "deit3_mean": ("deit3_small_patch16_224", {**small_vit, "global_pool": "avg"}),
        "convnext": ("convnext_tiny", {"depths": (1, 2, 1, 1), "dims": (8, 16, 32, 64)}),
        "convit": ("convit_tiny", {**vit, "embed_dim": 4, "depth": 4, "local_up_to_layer": 2}),
        "swin": ("swin_tiny_patch4_window7_224", {**swin, "img_size": 32, "depths": (2, 2, 2)}),
        "swin_padded": (
            "swin_tiny_patch4_window7_224",
            {**swin, "img_size": 18, "depths": (2, 3, 1)},
        ),
        "resnet18": ("resnet18", resnet),
        "resnet50": ("resnet50", resnet),
        "wide_cifar": ("wide_resnet50_2", resnet),
    }[kind]
    torch.manual_seed(0)
    module = timm.create_model(name, **{**sizes, "num_classes": 5, **changes})
    if kind == "wide_cifar":
        module.conv1 = torch.nn.Conv2d(3, 64, 3, stride=1, padding=1, bias=False)
    return shaken(module)


def save(module, folder):
    from safetensors.torch import save_file

    save_file(
        {k: v.contiguous() for k, v in module.state_dict().items()}, folder / "model.safetensors"
    )
    return folder


def save_in_shards(folder, pickled):
    """Saves the small ViT of transformers in several files, and returns its function."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "num_labels": 5}
    config = transformers.ViTConfig(intermediate_size=32, image_size=8, patch_size=2, **sizes)
    torch.manual_seed(0)
    module = shaken(transformers.ViTForImageClassification(config))
    if pickled:  # transformers 5 still reads these, and the Hub's library writes them.
        from huggingface_hub import save_torch_state_dict

        config.save_pretrained(folder)
        save_torch_state_dict(
            module.state_dict(), folder, max_shard_size="10KB", safe_serialization=False
        )
    else:
        module.save_pretrained(folder, max_shard_size="10KB")
    return lambda x: module(x).logits


def open_clip_model(quick_gelu=False, **vision):
    """A small CLIP of open_clip, and the `model_cfg` that describes it."""
    open_clip = pytest.importorskip("open_clip")
    sizes = {"image_size": 8, "patch_size": 2, "width": 16, "layers": 3, "head_width": 8}
    config = {
        "embed_dim": 5,
        "vision_cfg": {**sizes, "mlp_ratio": 2, **vision},
        "text_cfg": {"context_length": 4, "vocab_size": 9, "width": 8, "heads": 2, "layers": 1},
        **({"quick_gelu": True} if quick_gelu else {}),
    }
    torch.manual_seed(0)
    kind = open_clip.CustomTextCLIP if "timm_model_name" in vision else open_clip.CLIP
    module = shaken(kind(**config))
    open_clip.set_model_preprocess_cfg(module, {"mean": [0, 0, 0], "std": [1, 1, 1]})
    return module, config


def save_open_clip(module, config, folder, safe=True):
    """Writes the files that open_clip uploads to the Hub."""
    from open_clip.push_to_hf_hub import save_for_hf

    save_for_hf(module, None, config, folder, safe_serialization=safe)
    return folder


def imported(module, folder, kind="vit", **changes):
    """The timm model as ours. Neither normalises."""
    return create(kind, save(module, folder), **changes)


def create(kind, pretrained, **changes):
    name, sizes = SMALL[kind]
    arguments = {**sizes, "mean": [0], "std": [1], **changes}
    return rv.create_model(name, pretrained=pretrained, **arguments)


def nchw(images):
    # Left channels-last, PyTorch gets the weight gradient of narrow strided convolutions wrong.
    return torch.tensor(np.asarray(images)).permute(0, 3, 1, 2).contiguous()


def with_skips(module, skip):
    """The model as a function, with the output of each skipped attention detached."""

    def call(x):
        blocks = [block for block in module.modules() if hasattr(block, "attn")]
        hooks = [
            block.attn.register_forward_hook(lambda module, inputs, output: output.detach())
            for block, skipped in zip(blocks, skip, strict=True)
            if skipped
        ]
        logits = module(x)
        for hook in hooks:
            hook.remove()
        return logits

    return call


def logits_and_gradient(function, images, labels):
    x = nchw(images).requires_grad_()
    logits = function(x)
    torch.nn.functional.cross_entropy(
        logits, torch.tensor(labels).long(), reduction="sum"
    ).backward()
    return logits.detach().numpy(), x.grad.permute(0, 2, 3, 1).numpy()


def distances_from_kinks(function, images):
    """For each image, the least distance from 0 of any input of a ReLU."""
    distances = [np.full(len(images), np.inf)]

    class Watch(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, called, types, arguments=(), keywords=None):
            if called is torch.nn.functional.relu:
                distances.append(arguments[0].abs().flatten(1).amin(1).numpy())
            return called(*arguments, **keywords or {})

    with torch.no_grad(), Watch():
        function(nchw(images))
    return np.min(distances, axis=0)


def assert_same_function(ours, theirs, candidates=4):
    """Of more than four `candidates`, it takes the images that are farthest from a ReLU's kink.

    At a kink rounding decides the gradient, and among a million units some are that near to one.
    """
    images, labels = random_batch(candidates, ours.input_shape)
    if candidates > 4:
        farthest = np.argsort(distances_from_kinks(theirs, images))[-2:]
        images, labels = images[farthest], labels[farthest]
    logits, gradient = logits_and_gradient(theirs, images, labels)
    assert relative_error(ours(images), logits) < 1e-5
    assert relative_error(input_gradient(ours, images, labels), gradient) < 1e-4
