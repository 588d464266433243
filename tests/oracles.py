"""The tiny ViT in timm. Importing this skips a test module where PyTorch is not installed."""

import numpy as np
import pytest

import robust_vit_jax as rv
from tests.support import SIZES

torch = pytest.importorskip("torch")
timm = pytest.importorskip("timm")
transformers = pytest.importorskip("transformers")


def shaken(module):
    """Moves every parameter well away from its initial value."""
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.add_(0.2 * torch.randn(parameter.shape, generator=generator))
    return module.eval()


def timm_vit(**changes):
    torch.manual_seed(0)
    sizes = {"img_size": 8, "patch_size": 2, "embed_dim": 16, "depth": 3, "num_heads": 2}
    return shaken(
        timm.models.VisionTransformer(**{**sizes, "num_classes": 5, **changes}, mlp_ratio=2)
    )


def save(module, folder):
    from safetensors.torch import save_file

    save_file(
        {k: v.contiguous() for k, v in module.state_dict().items()}, folder / "model.safetensors"
    )
    return folder


def imported(module, folder, **changes):
    """The timm model as ours. Neither normalises."""
    arguments = {**SIZES, "mean": [0], "std": [1], **changes}
    return rv.create_model("vit", pretrained=save(module, folder), **arguments)


def nchw(images):
    return torch.tensor(np.asarray(images)).permute(0, 3, 1, 2)


def with_skips(module, skip):
    """The model as a function, with the output of each skipped attention detached."""

    def call(x):
        hooks = [
            block.attn.register_forward_hook(lambda module, inputs, output: output.detach())
            for block, skipped in zip(module.blocks, skip, strict=True)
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
