"""Makes an `External` of a PyTorch module that takes normalised images. It imports PyTorch."""

import dataclasses
from typing import Any

import jax
import torch

from robust_vit_jax.attacks.pytorch import TorchModel
from robust_vit_jax.errors import UserError
from robust_vit_jax.external.model import External
from robust_vit_jax.external.refusals import cannot_open
from robust_vit_jax.models.classifier import per_channel
from robust_vit_jax.models.family import Pretrained
from robust_vit_jax.models.naming import digest
from robust_vit_jax.models.preprocessing import Normalization
from robust_vit_jax.weights.inputs import Inputs, trained_inputs


class Normalized(torch.nn.Module):
    """A module of NCHW pixels in [0, 1]. With `bgr`, the inner one gets the channels reversed."""

    def __init__(
        self, inner: torch.nn.Module, normalization: Normalization, name: str, bgr: bool = False
    ) -> None:
        super().__init__()
        if min(normalization[1]) <= 0:
            raise UserError(f"std={normalization[1]} must be positive in every channel.")
        self.inner, self.normalization, self.bgr = inner, normalization, bgr
        self.__name__, self.training = name, False

    def forward(self, images: torch.Tensor) -> Any:
        return self.inner(self.normalize(images))

    def normalize(self, images: torch.Tensor) -> torch.Tensor:
        mean, std = (
            images.new_tensor(per_channel(name, values, images.shape[1]))[:, None, None]
            for name, values in zip(("mean", "std"), self.normalization, strict=True)
        )
        images = (images - mean) / std
        return images.flip(1) if self.bgr else images


def described(
    module: torch.nn.Module, name: str, inputs: Inputs, channels: int | None, bgr: bool = False
) -> External:
    """Returns the record of a module, which is neither copied nor changed."""
    # A quantised or sparse tensor has no plain bytes, and NumPy has no bfloat16.
    tensors = (
        tensor.cpu().contiguous().flatten().view(torch.uint8).numpy()
        for tensor in module.state_dict().values()
        if torch.is_tensor(tensor) and tensor.layout == torch.strided and not tensor.is_quantized
    )
    return External(
        name,
        sum(weight.numel() for weight in module.parameters()),
        digest([name.encode(), list(tensors)]),
        inputs,
        channels,
        lambda normalization: TorchModel(Normalized(module, normalization, name, bgr)),
    )


def for_attacks(module: torch.nn.Module) -> torch.nn.Module:
    """Freezes a module that we built, and puts it on the GPU if both libraries can use one."""
    on_gpu = jax.default_backend() == "gpu" and torch.cuda.is_available()
    return module.eval().requires_grad_(False).to("cuda" if on_gpu else "cpu")


def users_module(module: torch.nn.Module) -> External:
    """Returns the record of a module that a user built."""
    name, channels, config = type(module).__name__, None, dict[str, Any]()
    if isinstance(stated := getattr(module, "pretrained_cfg", None), dict):
        from timm.data import resolve_input_data_config

        data = resolve_input_data_config(module)
        name, channels = f"{stated.get('architecture', name)} (timm)", data["input_size"][0]
        # With a new head, these are only the settings of the weights that training began with.
        if getattr(module, "num_classes", None) == stated.get("num_classes"):
            config = {"pretrained_cfg": data, "label_names": stated.get("label_names")}
    elif labels := getattr(getattr(module, "config", None), "id2label", None):
        config = {"id2label": labels}
    return described(module, name, stated_inputs(Pretrained(name, {}, config, {})), channels)


def stated_inputs(weights: Pretrained, shown_size: int | None = None) -> Inputs:
    """Returns `trained_inputs`, or a message if the settings make no sense."""
    try:
        return trained_inputs(dataclasses.replace(weights, layout=""), shown_size)
    except UserError:
        raise
    except (LookupError, ValueError, TypeError, AttributeError, ArithmeticError) as error:
        raise cannot_open(weights.source, "its settings", error) from error
