"""This folder's model in PyTorch, as RobustBench expects one. It needs torch and timm only."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torchvision.transforms.functional import to_tensor


class ChannelNorm(nn.LayerNorm):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x.movedim(1, -1)).movedim(-1, 1)


class ConvStem(nn.Module):
    """The stem of Singh, Croce and Hein (2023). `layers` has each width and stride."""

    def __init__(self, channels: int, layers: list[tuple[int, int]]) -> None:
        super().__init__()
        self.stem = nn.Sequential()
        for width, stride in layers:
            self.stem.append(nn.Conv2d(channels, channels := width, 3, stride, 1))
            self.stem.extend([ChannelNorm(width, 1e-6), nn.GELU()])

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.stem(images)


class PreActBlock(nn.Module):
    def __init__(self, before: int, width: int, stride: int, network: dict[str, Any]) -> None:
        super().__init__()
        self.network, self.activation = network, _activation(network)
        self.bn1, self.bn2 = nn.BatchNorm2d(before), nn.BatchNorm2d(width)
        self.conv1 = nn.Conv2d(before, width, 3, stride, bias=False)
        self.conv2 = nn.Conv2d(width, width, 3, 1, bias=False)
        self.shortcut = nn.Sequential()
        if stride > 1 or before != width:
            size = network["shortcut_size"]
            self.shortcut.append(nn.Conv2d(before, width, size, stride, bias=False))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        activated = self.activation(self.bn1(x))
        y = self._padded(self.conv1, activated)
        y = self._padded(self.conv2, self.activation(self.bn2(y)))
        if not self.shortcut:
            return x + y
        source = activated if self.network["shortcut"] == "activated" else x
        return self._padded(self.shortcut[0], source) + y

    def _padded(self, conv: nn.Conv2d, x: torch.Tensor) -> torch.Tensor:
        total = conv.kernel_size[0] - 1
        unused = (x.shape[-1] - 1) % conv.stride[0] if self.network["same_padding"] else 0
        before = max(total - unused, 0) // 2
        return conv(functional.pad(x, (before, total - before) * 2))


class PreActResNet(nn.Sequential):
    """A WideResNet or a PreActResNet, which timm does not have."""

    def __init__(self, network: dict[str, Any]) -> None:
        super().__init__()
        before = network["stem_width"]
        self.conv1 = nn.Conv2d(network["channels"], before, 3, 1, 1, bias=False)
        for stage, depth in enumerate(network["stages"]):
            blocks, width = nn.Sequential(), network["width"] * 2**stage
            for index in range(depth):
                blocks.append(PreActBlock(before, width, 2 if stage and not index else 1, network))
                before = width
            self.add_module(f"layer{stage + 1}", blocks)
        if network["final_norm"]:
            self.bn, self.activation = nn.BatchNorm2d(before), _activation(network)
        self.pool = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Flatten())
        self.linear = nn.Linear(before, network["num_classes"])


def _activation(network: dict[str, Any]) -> nn.Module:
    return nn.SiLU() if network["activation"] == "swish" else nn.ReLU()


def _timm_network(config: dict[str, Any], family: str, network: dict[str, Any]) -> nn.Module:
    """Builds timm's network, and then changes what timm has no argument for."""
    model = timm.create_model(config["architecture"], **config["model_args"])
    stem, channels, width = network.get("stem"), network["channels"], network["width"]
    for layer in model.modules():
        if isinstance(layer, nn.LayerNorm):
            layer.eps = network.get("norm_eps", layer.eps)
    if stem in ("cifar", "cifar_no_pool"):
        model.conv1 = nn.Conv2d(channels, 64, 3, 1, 1, bias=False)
        model.maxpool = model.maxpool if stem == "cifar" else nn.Identity()
    if family == "convnext":
        model.head.norm.eps = network["final_norm_eps"]
    if family == "convnext" and stem == "conv":
        later = [(3 * width // 4, 2), (width, 1)] if network["deep_stem"] else [(width, 2)]
        model.stem = ConvStem(channels, [(width // 2, 2), *later])
    if family == "vit" and stem == "conv":
        layers = [(48 * 2**stage, 2) for stage in range(network["patch_size"].bit_length() - 1)]
        model.patch_embed.proj = ConvStem(channels, layers)
        model.patch_embed.proj.stem.append(nn.Conv2d(layers[-1][0], width, 1))
    if network.get("pooling") == "token_and_mean":
        model.head = nn.Linear(2 * width, network["num_classes"])
    return model


def _on_background(image: Image.Image, colour: str) -> Image.Image:
    """Lays an RGBA image on a colour. `auto` is white, or black under ink that is nearly white."""
    if colour == "auto":
        grey, alpha = (np.asarray(x, np.int64) for x in (image.convert("L"), image.getchannel("A")))
        colour = "black" if (grey * alpha).sum() >= 224 * alpha.sum() > 0 else "white"
    return Image.alpha_composite(Image.new("RGBA", image.size, colour), image)


class RobustModel(nn.Module):
    """Maps float[batch, channels, height, width] in [0, 1] to logits. Starts in evaluation mode.

    `class_names` names the logits, and `preprocess` makes an input from a Pillow image.
    """

    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        super().__init__()
        config = json.loads(Path(folder, "config.json").read_bytes())
        stored = config["robust_vit_jax"]
        family, self.network = stored["model"]["family"], stored["model"]["network"]
        self.preprocessing, self.class_names = stored["preprocessing"], config["label_names"]
        if family == "preact_resnet":
            self.model = PreActResNet(self.network)
        else:
            self.model = _timm_network(config, family, self.network)
        self.model.load_state_dict(load_file(Path(folder, "model.safetensors")))
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(config["pretrained_cfg"][name])[:, None, None])
        self.eval()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        x = (images - self.mean) / self.std
        if side := self.network.get("enlarged_size"):
            x = functional.interpolate(x, side, mode="bilinear")
        if self.network.get("pooling") != "token_and_mean":
            return self.model(x)
        tokens = self.model.forward_features(x)
        pooled = torch.stack([tokens[:, 0], tokens[:, self.model.num_prefix_tokens :].mean(1)], 1)
        return self.model.head(self.model.fc_norm(pooled).flatten(1))

    def preprocess(self, image: Image.Image) -> torch.Tensor:
        """Turns, converts, resizes and crops a Pillow image as the model's test images were."""
        size, settings = self.network["image_size"], self.preprocessing
        image = ImageOps.exif_transpose(image)
        if image.mode.startswith("I"):  # Pillow would clip 16-bit values rather than scale them.
            values, transparent = np.asarray(image), image.info.get("transparency")
            scaled = values * (255 / (2 ** (settings.get("bit_depth") or 16) - 1))
            image = Image.fromarray(scaled.round().clip(0, 255).astype(np.uint8))
            if transparent is not None:
                image.putalpha(Image.fromarray(values != transparent))
        if settings.get("background", "") not in ("", "none") and image.has_transparency_data:
            image = _on_background(image.convert("RGBA"), settings["background"])
        side = settings["resized_size"] or size
        width, height = (side * length // min(image.size) for length in image.size)
        width, height = (side, side) if settings["resize"] == "square" else (width, height)
        image = image.convert("L" if self.network["channels"] == 1 else "RGB")
        image = image.resize((width, height), Image.Resampling[settings["interpolation"].upper()])
        rounded = round if settings["crop_rounding"] == "even" else int
        left, top = (rounded((length - size) / 2) for length in (width, height))
        return to_tensor(image.crop((left, top, left + size, top + size)))
