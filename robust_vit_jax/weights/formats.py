"""Reads the tensors of a safetensors, NumPy or PyTorch file. It runs no code from any of them."""

import argparse
import importlib.util
import pickletools
import zipfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

from robust_vit_jax.errors import UserError, failure, first_line
from robust_vit_jax.models.family import Tensors
from robust_vit_jax.runtime.console import log
from robust_vit_jax.text import verbatim

# This has only one entry, because safetensors writes several in a random order.
EXPORT_METADATA = {"robust_vit_jax": "export"}
# timm looks for the weights under the first five of these keys, and RobustBench under `last`.
_STATE_DICTS = (
    *("state_dict_ema", "model_ema", "state_dict", "model_state_dict", "model"),
    *("last", "net"),
)


class Contents(NamedTuple):
    """What one weights file holds.

    Attributes:
        origin: `authors` if it is laid out as the scripts of Mo et al. save theirs, `export` if
            this package wrote it, and otherwise empty.
        config: what a training script saved beside the tensors, in the form of timm's config.json.
        guesses: a sentence for each assumption that was made in reading it.
    """

    tensors: Tensors
    origin: str = ""
    config: Mapping[str, Any] = {}
    guesses: tuple[str, ...] = ()


def read_tensors(file: Path) -> Contents:
    """Reads a file's tensors as float32. Its first bytes tell the format, as its name may not."""
    with file.open("rb") as opened:
        start = opened.read(9)
    if start[8:] == b"{":
        return _read_safetensors(file)
    if start.startswith(b"PK") and file.suffix.lower() == ".npz":
        return Contents(_read_npz(file))
    if start.startswith((b"PK", b"\x80")):
        return _read_torch(file)
    raise UserError(
        f"{file} is not a safetensors, .npz or PyTorch file: it starts with {start!r}. If it is a "
        "web page or a Git LFS pointer, download the weights that it stands for."
    )


def _damaged(file: Path, kind: str, error: Exception) -> UserError:
    cause = first_line(error)[:120]
    return failure(f"{file} is not a whole {kind} file ({cause})", error, "Download it again.")


def _read_safetensors(file: Path) -> Contents:
    try:
        with safetensors.safe_open(file, framework="numpy") as opened:
            names = opened.keys()
            tensors = {n: opened.get_tensor(n).astype(np.float32, copy=False) for n in names}
            return Contents(tensors, "export" if opened.metadata() == EXPORT_METADATA else "")
    except (AttributeError, TypeError) as error:
        raise UserError(
            f"{file} holds numbers that NumPy cannot read ({first_line(error)}). Choose weights in "
            "float32, float16 or bfloat16."
        ) from error
    except safetensors.SafetensorError as error:
        raise _damaged(file, "safetensors", error) from error


def _read_npz(file: Path) -> Tensors:
    def as_float(array: np.ndarray) -> np.ndarray:
        # NumPy saves bfloat16 as pairs of raw bytes.
        return (array.view(jnp.bfloat16) if array.dtype == "V2" else array).astype(np.float32)

    try:
        with file.open("rb") as opened, np.load(opened, allow_pickle=False) as arrays:
            return {name: as_float(np.asarray(array)) for name, array in arrays.items()}
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError) as error:
        if "allow_pickle" in str(error):
            raise _holds_objects(file) from error
        raise _damaged(file, ".npz", error) from error


def _read_torch(file: Path) -> Contents:
    cure = 'Run pip install "torch>=2.6", or convert the file to safetensors.'
    if importlib.util.find_spec("torch") is None:
        raise UserError(f"{file} is a PyTorch file, which takes PyTorch to read. {cure}")
    import torch

    if torch.__version__ < "2.6":  # CVE-2025-32434: weights_only could be made to run code.
        raise UserError(f"PyTorch {torch.__version__} cannot read {file} safely. {cure}")
    try:
        # timm's training script saves its flags beside the weights.
        with torch.serialization.safe_globals([argparse.Namespace]), file.open("rb") as opened:
            saved = torch.load(opened, map_location="cpu", weights_only=True)
    except Exception as error:  # A truncated file fails in many ways.
        # A file that ends in the middle of a name fails like one that names a forbidden class.
        if "GLOBAL" in str(error) and not _is_truncated_pickle(file):
            raise _holds_objects(file) from error
        raise _damaged(file, "PyTorch", error) from error

    state, guesses = _state_dict(saved)
    if not (isinstance(state, Mapping) and state and all(map(torch.is_tensor, state.values()))):
        raise UserError(
            f"{file} holds no state dict, by itself or under state_dict or model. Save "
            "model.state_dict()."
        )
    tensors = {str(name): tensor.detach().float().numpy() for name, tensor in state.items()}
    tensors.pop("n_averaged", None)  # This is the counter of PyTorch's AveragedModel.
    origin = "authors" if set(saved) == {"state_dict", "epoch", "opt"} else ""
    return Contents(tensors, origin, {} if state is saved else _training_config(saved), guesses)


def _is_truncated_pickle(file: Path) -> bool:
    """Returns whether a file in PyTorch's old format ends early. It runs none of the opcodes."""
    with file.open("rb") as opened:
        try:
            # That format starts with four pickles. A plain pickle file ends after its first.
            for _ in range(4):
                if opened.peek(1)[:1] == b"\x80":
                    list(pickletools.genops(opened))
        except ValueError:
            return True
    return False


def _state_dict(saved: Any) -> tuple[Any, tuple[str, ...]]:
    """Returns the saved weights, and a warning if the file holds others that might be meant."""
    entries = saved if isinstance(saved, Mapping) else {}
    dicts = {name: entry for name, entry in entries.items() if isinstance(entry, Mapping) and entry}
    weights = [name for name in dicts if all(hasattr(x, "shape") for x in dicts[name].values())]
    key = next((key for key in _STATE_DICTS if key in weights), None)
    if key is None:
        return saved, ()
    if others := [str(other) for other in entries if other != key]:
        log.info("Dropped %s: the model is under %s.", ", ".join(others), key)
    averages = [name for name in dicts if "ema" in str(name).split("_")]
    rivals = [verbatim(str(name)) for name in dict.fromkeys(weights + averages) if name != key]
    guess = f"The file holds weights under {key}, which are taken, and under {', '.join(rivals)}."
    return dicts[key], (guess,) if rivals else ()


def _training_config(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Builds a config.json from the flags that scripts like timm's save beside the weights."""
    flags = saved.get("args")
    flags = vars(flags) if isinstance(flags, argparse.Namespace) else flags
    flags = {
        key: value.tolist() if hasattr(value, "tolist") else value
        for key, value in (flags.items() if isinstance(flags, Mapping) else ())
    }
    size = flags.get("input_size") or flags.get("img_size")
    size = size[1:] if isinstance(size, list | tuple) else size and [size, size]
    input_flags = ("mean", "std", "crop_pct", "interpolation")
    inputs = {key: flags[key] for key in input_flags if flags.get(key)}
    if size:
        inputs["input_size"] = [3, *size]
    names = (saved.get("arch"), flags.get("model"), flags.get("arch"))
    config = {
        "architecture": next((name for name in names if isinstance(name, str)), None),
        "global_pool": flags.get("gp"),
        "bn_eps": flags.get("bn_eps"),
        "model_args": flags.get("model_kwargs"),
        "pretrained_cfg": inputs,
    }
    return {key: value for key, value in config.items() if value}


def _holds_objects(file: Path) -> UserError:
    return UserError(
        f"{file} holds pickled Python objects, and loading those could run any code. If you trust "
        "it, load it yourself and save its tensors alone, as safetensors."
    )
