"""The user's cache folder, and JAX's compilation cache within it."""

import os
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from robust_vit_jax.runtime.console import log


def cache_folder() -> Path:
    """Returns the folder for files that save time and are safe to delete."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "robust_vit_jax"


def enable_compilation_cache() -> None:
    """Keeps compiled programs on disk, so that a restart skips compilation."""
    if jax.config.values["jax_compilation_cache_dir"] is not None:
        return
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        log.warning("No compilation cache: %s. Set JAX_COMPILATION_CACHE_DIR to get one.", error)
        return
    compilation_cache.set_cache_dir(str(folder))
    # JAX decides at its first compilation whether it has a cache.
    compilation_cache.reset_cache()
