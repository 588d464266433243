"""The part of a model card that says how RobustBench evaluates the model."""

from ml_collections import ConfigDict

from robust_vit_jax.models.classifier import Classifier
from robust_vit_jax.models.preprocessing import Preprocessing
from robust_vit_jax.text import exact_length

# By the number of classes, these are a dataset's name there, its title, test images and L∞ radius.
_DATASETS = {
    10: ("cifar10", "CIFAR-10", 10_000, 8 / 255),
    100: ("cifar100", "CIFAR-100", 10_000, 8 / 255),
    1000: ("imagenet", "ImageNet", 5000, 4 / 255),
}
_THREAT_MODELS = {"linf": "Linf", "l2": "L2"}
# RobustBench has these names for preprocessings that end at 224×224.
_NAMED = {
    Preprocessing(resized_size=224): "Res224",
    Preprocessing("shorter_side", "bilinear", 256): "Res256Crop224",
    Preprocessing("shorter_side", "bicubic", 256): "BicubicRes256Crop224",
}
_CALL = """\
If the model's classes are {title}'s, in their usual order, this evaluates it with RobustBench:

```python
from robustbench.eval import benchmark

device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
natural, robust = benchmark(
    RobustModel(),
    dataset="{dataset}",
    threat_model="{threat_model}",
    eps={eps},
    n_examples={count},
    preprocessing={preprocessing},
    data_dir="data",
    device=device,
)
```"""


def robustbench_section(model: Classifier, config: ConfigDict | None) -> list[str]:
    """Returns the call of RobustBench, under the config's threat model if RobustBench has that."""
    if model.num_classes not in _DATASETS or model.network.channels != 3:
        return [
            "RobustBench has no dataset for this model. For your own images, "
            "`RobustModel().preprocess` turns a Pillow image into the model's input."
        ]
    dataset, title, count, eps = _DATASETS[model.num_classes]
    norm = "linf"
    if config and config.threat.norm in _THREAT_MODELS:
        norm, eps = config.threat.norm, config.threat.eps
    threat = {"threat_model": _THREAT_MODELS[norm], "eps": exact_length(eps)}
    preprocessing = _preprocessing(model, dataset)
    return [
        _CALL.format(
            title=title, dataset=dataset, count=count, preprocessing=preprocessing, **threat
        )
    ]


def _preprocessing(model: Classifier, dataset: str) -> str:
    """Returns the argument `preprocessing`: RobustBench's own if one is the same as the model's."""
    size, own = model.network.image_size, model.preprocessing
    resized = own.resized_size or size
    if dataset != "imagenet" and size == resized == 32:
        return "None"
    rounding = own.crop_rounding if own.resize == "shorter_side" else "even"
    name = _NAMED.get(Preprocessing(own.resize, own.interpolation, resized, rounding))
    return f'"{name}"' if name and size == 224 else "RobustModel().preprocess"
