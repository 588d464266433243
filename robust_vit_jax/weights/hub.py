"""Downloads a model from the Hugging Face Hub, or finds it in the local cache."""

import contextlib
import errno
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors

from robust_vit_jax.errors import Outage, UserError, first_line, is_outage_status, outage
from robust_vit_jax.models.provenance import TRAINING_IMAGES
from robust_vit_jax.runtime.console import log
from robust_vit_jax.weights.formats import INDEX, shard_names

_WHOLE = ("model.safetensors", "pytorch_model.bin")
_WITH_CONFIG = (*_WHOLE, *(name + INDEX for name in _WHOLE))
OPEN_CLIP_FILES = ("open_clip_model.safetensors", "open_clip_pytorch_model.bin")
WEIGHT_FILES = (*_WITH_CONFIG, *OPEN_CLIP_FILES)
CONFIG = "config.json"
OPEN_CLIP_CONFIG = "open_clip_config.json"
PREPROCESSOR = "preprocessor_config.json"
PROCESSOR = "processor_config.json"
_UNWRITABLE = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR, errno.EEXIST)


def download(name: str) -> Path:
    """Downloads a model, and returns the path of its weights file. Its JSON files are beside it."""
    config = fetch(name, CONFIG)
    weights = config and _fetch_first(name, _WITH_CONFIG)
    if not (config and weights):
        if weights := _fetch_first(name, OPEN_CLIP_FILES):
            fetch(name, OPEN_CLIP_CONFIG)
            return weights
        raise UserError(
            f"{name} lacks {CONFIG}, or both {' and '.join(_WHOLE)}, and has no weights of "
            "open_clip. Download its weights yourself, and give the file."
        )
    for shard in shard_names(weights) if weights.name.endswith(INDEX) else ():
        fetch(name, shard)
    if b'"pretrained_cfg"' not in config.read_bytes():  # timm keeps its preprocessing there.
        # A cache that has the older file serves offline, though it never asked for the newer.
        has_older = fetch(name, PREPROCESSOR)
        with contextlib.suppress(UserError) if has_older else contextlib.nullcontext():
            fetch(name, PROCESSOR)
    if b'"robust_vit_jax"' in config.read_bytes():
        try:
            fetch(name, TRAINING_IMAGES)
        except UserError:  # Offline, an export loads without this file.
            log.warning(
                "Cannot get %s of %s, so a test on its training images would go unnoticed.",
                TRAINING_IMAGES,
                name,
            )
    return weights


def _fetch_first(name: str, files: tuple[str, ...]) -> Path | None:
    return next(filter(None, (fetch(name, file) for file in files)), None)


def fetch(name: str, file: str) -> Path | None:
    """Returns the local path of one of a model's files, or None if it is known not to exist."""
    unknown_name = UserError(
        f"{name} is neither a folder nor an open model on the Hugging Face Hub. Check the name; "
        "for a private or gated model, set HF_TOKEN."
    )
    try:
        return Path(huggingface_hub.hf_hub_download(name, file))
    except hub_errors.RemoteEntryNotFoundError:
        return None
    except hub_errors.LocalEntryNotFoundError as error:
        if huggingface_hub.try_to_load_from_cache(name, file) is huggingface_hub._CACHED_NO_EXIST:
            return None
        if _status(error.__cause__) in (401, 403, 404):
            raise unknown_name from error
        raise (UserError if huggingface_hub.constants.HF_HUB_OFFLINE else Outage)(
            f"{name} is not in the local cache, and the Hugging Face Hub cannot be reached. Check "
            "the connection and HF_HUB_OFFLINE, or download it elsewhere and give the folder."
        ) from error
    except (hub_errors.RepositoryNotFoundError, hub_errors.HFValidationError) as error:
        raise unknown_name from error
    except Exception as error:  # The Hub's HTTP library, and so its errors, varies by release.
        cause, status = f"Downloading {name} failed ({first_line(error)})", _status(error)
        unwritable = getattr(error, "errno", None) in _UNWRITABLE
        if unwritable or (status and not is_outage_status(status)):
            raise UserError(f"{cause}. Check HF_TOKEN, and that HF_HOME is writable.") from error
        raise outage(cause) from error


def _status(error: BaseException | None) -> int | None:
    """Returns the HTTP status of the response that caused an error, if there was one."""
    return getattr(getattr(error, "response", None), "status_code", None)
