"""How many images and classes a config has, as far as that is known without its data."""

from pathlib import Path
from typing import NamedTuple

from ml_collections import ConfigDict

from robust_vit_jax.config import held_out_count
from robust_vit_jax.data.sources import load_dataset


class Workload(NamedTuple):
    train: int
    test: int
    classes: int
    channels: int = 3
    assumed: bool = False


_PUBLISHED = {
    "cifar10": Workload(50_000, 10_000, 10),
    "cifar100": Workload(50_000, 10_000, 100),
    "imagenette/full-size": Workload(12_894, 500, 10),
    "imagenet2012": Workload(1_281_167, 50_000, 1000),
}
_ASSUMED = Workload(100_000, 10_000, 1000, assumed=True)


def workload(config: ConfigDict) -> Workload:
    """The images that are trained on and evaluated. It lists a folder, and downloads nothing."""
    data = config.data
    whole = _PUBLISHED.get(data.name, _ASSUMED)
    if data.name == "digits" or (data.name == "folder" and Path(data.dir).expanduser().is_dir()):
        found = load_dataset(data.name, data.dir, data.split_seed, training=True)
        whole = Workload(len(found.train), len(found.test), len(found.class_names), found.channels)
    available = min(whole.train, data.train_limit or whole.train)
    return whole._replace(
        train=available - held_out_count(config, available),
        test=min(whole.test, config.eval.limit or whole.test),
    )
