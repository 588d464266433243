"""Reads the tensors of a safetensors, NumPy or PyTorch file. It runs no code from any of them."""

import contextlib
import importlib.util
import pickletools
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors

from robust_vit_jax.errors import UserError, failure, first_line
from robust_vit_jax.models.family import Tensors
from robust_vit_jax.storage.files import read_json
from robust_vit_jax.weights.flags import saved_settings
from robust_vit_jax.weights.pickles import STAND_INS

# This has only one entry, because safetensors writes several in a random order.
EXPORT_METADATA = {"robust_vit_jax": "export"}
INDEX = ".index.json"  # This ends the name of the file that lists a model's shards.
_BY_FUNCTION = "evaluate it as FILE.py:FUNCTION, where the function returns"
_DEEPEST = 4  # Lightning keeps an average at callbacks.NAME.average_model_state.


class Contents(NamedTuple):
    """What one weights file holds.

    Attributes:
        entries: each group of tensors by its dotted path in the file, which is empty at the top.
        config: what a training script saved beside the tensors, in the form of timm's config.json.
        is_export: whether this package wrote it.
    """

    entries: dict[str, Tensors]
    config: Mapping[str, Any] = {}
    is_export: bool = False


def read_tensors(file: Path) -> Contents:
    """Reads the tensors of a file, or of all the shards that it lists, as float32."""
    if not file.name.endswith(INDEX):
        return _read_file(file)
    tensors: Tensors = {}
    for name in shard_names(file):
        if not file.with_name(name).exists():
            raise UserError(f"{file} lists the shard {name}, which is missing. Download it too.")
        tensors |= _read_file(file.with_name(name)).entries.get("", {})
    return Contents({"": tensors})


def shard_names(index: Path) -> list[str]:
    """Returns the names of the files that an index lists. They must lie beside it."""
    places = read_json(index).get("weight_map")
    names = sorted(set(map(str, places.values()))) if isinstance(places, dict) else []
    if not names or not all(re.fullmatch(r"\w[\w.-]*", name) for name in names):
        raise UserError(f"{index} does not list files of its own folder. Download it again.")
    return names


def _read_file(file: Path) -> Contents:
    """Reads one file. Its first bytes tell the format, as its name may not."""
    with file.open("rb") as opened:
        start = opened.read(9)
    if start[8:] == b"{":
        return _read_safetensors(file)
    if start.startswith(b"PK") and file.suffix.lower() == ".npz":
        return Contents({"": _read_npz(file)})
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
            return Contents({"": tensors}, is_export=opened.metadata() == EXPORT_METADATA)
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
    if _is_torchscript(file):
        raise UserError(
            f"{file} is a TorchScript program, and loading it would run its code. If you trust it, "
            f"{_BY_FUNCTION} `torch.jit.load` of it. Or save the model's state dict."
        )
    try:
        with torch.serialization.safe_globals(STAND_INS), file.open("rb") as opened:
            saved = torch.load(opened, map_location="cpu", weights_only=True)
    except Exception as error:  # A truncated file fails in many ways.
        # A file that ends in the middle of a name fails like one that names a forbidden class.
        if "GLOBAL" in str(error) and not _is_truncated_pickle(file):
            raise _holds_objects(file) from error
        raise _damaged(file, "PyTorch", error) from error

    entries: dict[str, Tensors] = {}
    for path, name, value in _leaves(saved):
        if torch.is_tensor(value):
            entries.setdefault(".".join(path), {})[name] = value.detach().float().numpy()
    if not entries:
        raise UserError(f"{file} holds no state dict. Save model.state_dict().")
    return Contents(entries, saved_settings(saved))


def _leaves(saved: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[tuple[str, ...], str, Any]]:
    """Yields each value of nested mappings after its path and its name.

    That leaves out an optimiser's state, which is numbered.
    """
    for name, value in saved.items() if isinstance(saved, Mapping) else ():
        if isinstance(name, str) and len(path) <= _DEEPEST:
            yield path, name, value
            yield from _leaves(value, (*path, name))


def _is_torchscript(file: Path) -> bool:
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        return any(name.endswith("/constants.pkl") for name in archive.namelist())
    return False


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


def _holds_objects(file: Path) -> UserError:
    return UserError(
        f"{file} holds pickled Python objects, and loading those could run any code. If you trust "
        "it, load it yourself and save its tensors alone, as safetensors. Or, for a whole "
        f"model, {_BY_FUNCTION} what you load."
    )
