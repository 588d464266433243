"""This folder's model in PyTorch, as RobustBench expects one. It needs torch and timm only."""

import json
from pathlib import Path

import timm
import torch
from safetensors.torch import load_file


class RobustModel(torch.nn.Module):
    """Maps float[batch, channels, height, width] in [0, 1] to logits. Starts in evaluation mode."""

    def __init__(self, folder: str | Path = Path(__file__).parent) -> None:
        super().__init__()
        config = json.loads(Path(folder, "config.json").read_bytes())
        self.model = timm.create_model(config["architecture"], **config["model_args"])

        # Two things that timm's arguments cannot say.
        network = config["robust_vit_jax"]["model"]["network"]
        if network.get("stem") == "cifar":
            self.model.conv1 = torch.nn.Conv2d(network["channels"], 64, 3, 1, 1, bias=False)
        for layer in self.model.modules():
            if isinstance(layer, torch.nn.LayerNorm):
                layer.eps = network.get("norm_eps", layer.eps)

        self.model.load_state_dict(load_file(Path(folder, "model.safetensors")))
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(config["pretrained_cfg"][name])[:, None, None])
        self.eval()

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return self.model((images - self.mean) / self.std)
