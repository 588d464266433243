"""A small ViT on the built-in 8×8 digits: offline, in about a minute on a CPU."""

from ml_collections import ConfigDict

import robust_vit_jax as rv


def get_config() -> ConfigDict:
    config = rv.default_config()
    config.epochs = 30
    config.log_every = 20
    config.model.name = "vit"
    config.data.image_size = 8
    config.data.crop_padding = 0
    config.data.flip = False
    config.mix.prob = 0.0
    # Each of these follows other keys. None stands for the key's default.
    rv.derive(config, "threat.eps", lambda c: 0.1 if c.threat.norm == "linf" else None)
    rv.derive(config, "attack.steps", lambda c: None if c.attack.name == "nfgsm" else 5)
    rv.derive(
        config,
        "attack.step_size",
        lambda c: 0.4 * c.threat.eps if (c.attack.steps, c.threat.norm) == (5, "linf") else None,
    )
    rv.derive(config, "warmup.epochs", lambda c: c.epochs / 6)
    rv.derive(config, "optimizer.lr_drops", lambda c: (c.epochs * 24 / 30, c.epochs * 28 / 30))
    return config
