"""The user's cache folder, and JAX's compilation cache within it."""

import contextlib
import os
import tempfile
from pathlib import Path

import jax
from jax.experimental.compilation_cache import compilation_cache

from robust_vit_jax.runtime.console import log
from robust_vit_jax.runtime.hosts import gather, is_leader


def cache_folder() -> Path:
    """Returns the folder for files that save time and are safe to delete."""
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "robust_vit_jax"


def enable_compilation_cache() -> None:
    """Keeps compiled programs on disk, so that a restart skips compilation.

    Several processes get a cache only if they all share it. JAX lets only process 0 write to it.
    With a cache of its own, that process would skip a compilation for which the others then wait,
    because XLA divides the tuning of GPU kernels among them.
    """
    configured = jax.config.values["jax_compilation_cache_dir"]
    folder = _default_cache() if configured is None else configured
    if jax.process_count() > 1 and not _is_shared(folder):
        log.info(
            "The hosts share no compilation cache, so every start compiles. To get one, set "
            "JAX_COMPILATION_CACHE_DIR to a shared folder or a gs:// path."
        )
        folder = None
    if folder and "://" in folder:  # XLA's own caches need a disk, and fail on a GPU without one.
        jax.config.update("jax_persistent_cache_enable_xla_caches", "none")
    if folder != configured:
        jax.config.update("jax_compilation_cache_dir", folder)
        compilation_cache.reset_cache()  # JAX decides at its first compilation whether it has one.


def _default_cache() -> str | None:
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
    except OSError as error:
        log.info("No compilation cache: %s. Set JAX_COMPILATION_CACHE_DIR to get one.", error)
        return None
    return str(cache_folder())


def _is_shared(folder: str | None) -> bool:
    """Returns whether every process finds in its folder a file that the leader puts there."""
    folders = gather(folder)
    if not all(folders) or any("://" in str(other) for other in folders):
        return bool(folder) and len(set(folders)) == 1
    with contextlib.ExitStack() as stack:
        name = None
        if is_leader():
            with contextlib.suppress(OSError):
                Path(str(folder)).mkdir(parents=True, exist_ok=True)
                name = Path(stack.enter_context(tempfile.NamedTemporaryFile(dir=folder)).name).name
        name = gather(name)[0]
        return all(gather(name is not None and os.path.exists(Path(str(folder), name))))
