import argparse
import collections
import datetime
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest

import robust_vit_jax as rv
from tests import oracles
from tests.oracles import torch

STATE = oracles.timm_vit().state_dict()


def write(file, state=STATE):
    if file.suffix == ".safetensors":
        return oracles.save(oracles.timm_vit(), file.parent) / file.name
    if file.suffix == ".npz":
        np.savez(file, **state)
    else:
        torch.save(state, file, _use_new_zipfile_serialization=file.stem != "legacy")
    return file


@pytest.mark.parametrize("name", ["model.safetensors", "a.npz", "a.pth", "legacy.pth"])
def test_a_whole_file_loads_and_one_that_is_cut_anywhere_is_named(tmp_path, name):
    file = write(tmp_path / name)
    oracles.assert_same_function(oracles.create("vit", tmp_path), oracles.timm_vit())
    whole = file.read_bytes()
    for length in (0, 5, 20, 200, 2000, len(whole) // 2, len(whole) - 100, len(whole) - 1):
        file.write_bytes(whole[:length])
        with pytest.raises(rv.UserError, match=f"{name} is not a (whole|safetensors, .npz or)"):
            oracles.create("vit", file)


def test_a_checkpoint_of_timms_training_script_loads(tmp_path):
    saved = {"state_dict": STATE, "args": argparse.Namespace(lr=0.1), "epoch": 3}
    ours = oracles.create("vit", write(tmp_path / "last.pth.tar", saved))
    oracles.assert_same_function(ours, oracles.timm_vit())


@pytest.mark.parametrize("name", ["a.pth", "legacy.pth"])
def test_numpys_values_and_paths_may_lie_beside_the_weights(tmp_path, name):
    flags = {"mean": np.array([0.1, 0.2, 0.3], ">f8"), "std": np.float32(0.25), "data": Path("a")}
    beside = {
        "scores": [
            np.float16(1),
            np.int64(2),
            np.bool_(True),
            np.str_("a"),
            np.eye(2),
            np.empty(0),
        ],
        "history": collections.defaultdict(list, loss=[collections.deque([1.0], 5), range(3)]),
        "saved": (torch.__version__, datetime.datetime.now(datetime.UTC)),
        "random": np.random.RandomState(0).get_state(),
        "objects": np.array([{"a": 1}, None]),
        "classes": np.array(["e", "dd", "c", "b", "a"]),
    }
    file = write(tmp_path / name, {"model": STATE, "args": argparse.Namespace(**flags), **beside})
    ours = oracles.create("vit", file, mean=None, std=None)
    assert (ours.mean, ours.std) == ((0.1, 0.2, 0.3), (0.25,) * 3)
    assert ours.class_names == ("e", "dd", "c", "b", "a")


def test_a_file_that_numpy_1_wrote_loads(tmp_path):
    file = write(
        tmp_path / "legacy.pth", {"model": STATE, "best": np.float64(1), "all": np.ones(2)}
    )
    file.write_bytes(file.read_bytes().replace(b"numpy._core.", b"numpy.core."))
    assert oracles.create("vit", file).num_classes == 5


class Touch:
    """Makes a file when it is unpickled."""

    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


@pytest.mark.parametrize("name", ["a.npz", "a.pth", "legacy.pth", "plain.pkl", "array.pth"])
def test_a_pickle_is_never_executed(tmp_path, monkeypatch, name):
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    mark = tmp_path / "ran"
    extra = np.array([Touch(mark)]) if name == "array.pth" else Touch(mark)
    file = write(tmp_path / name, {**STATE, "extra": extra})
    if name == "plain.pkl":
        file.write_bytes(pickle.dumps(Touch(mark), protocol=2))
    with pytest.raises(rv.UserError, match=r"pickled Python objects.*FILE\.py:FUNCTION"):
        oracles.create("vit", file)
    assert not mark.exists()
    pickle.loads(pickle.dumps(Touch(mark)))
    assert mark.exists()


@pytest.mark.filterwarnings("ignore:`torch.jit")
def test_torchscript_is_not_taken_for_a_damaged_file(tmp_path):
    torch.jit.trace(torch.nn.Linear(2, 2), torch.zeros(2)).save(tmp_path / "a.pt")
    with pytest.raises(rv.UserError, match=r"is a TorchScript program.*FILE\.py:FUNCTION"):
        oracles.create("vit", tmp_path / "a.pt")


def test_only_pytorch_files_need_pytorch_and_a_safe_release_of_it(tmp_path, monkeypatch):
    files = [write(tmp_path / name) for name in ("model.safetensors", "a.npz", "a.pth")]
    monkeypatch.setattr(torch, "__version__", type(torch.__version__)("2.5.1"))
    with pytest.raises(rv.UserError, match="safely"):
        oracles.create("vit", files[2])
    monkeypatch.setitem(sys.modules, "torch", None)
    assert [oracles.create("vit", file).num_classes for file in files[:2]] == [5, 5]
    with pytest.raises(rv.UserError, match="takes PyTorch to read"):
        oracles.create("vit", files[2])


def test_what_is_no_weights_file_is_named(tmp_path):
    with pytest.raises(rv.UserError, match="has no model"):
        rv.create_model("vit", pretrained=tmp_path)
    with pytest.raises(rv.UserError, match="do not exist"):
        rv.create_model("vit", pretrained="weights/vit.safetensors")
    (tmp_path / "page.pth").write_text("<!DOCTYPE html>")
    with pytest.raises(rv.UserError, match="web page"):
        rv.create_model("vit", pretrained=tmp_path)
    with pytest.raises(rv.UserError, match="holds no state dict"):
        rv.create_model("vit", pretrained=write(tmp_path / "list.pth", [1, 2]))
    with pytest.raises(rv.UserError, match="2 other weights files"):
        rv.create_model("vit", pretrained=tmp_path)
