"""For --mode=eval on imported weights, at their own sizes and RobustBench's ImageNet radius."""

from ml_collections import ConfigDict

import robust_vit_jax as rv


def get_config() -> ConfigDict:
    config = rv.default_config()
    rv.derive(config, "model.name", lambda c: "auto")  # A stored evaluation keeps its own.
    config.data.name = "imagenet2012"
    config.data.image_size = 0
    rv.derive(config, "threat.eps", lambda c: 4 / 255 if c.threat.norm == "linf" else None)
    config.eval.attacks = "pgd20,cw20,pgd100,autoattack"
    return config
