"""An export, or any other replacement of files, can be interrupted anywhere and repeated."""

import itertools
import os
import shutil
import types
from pathlib import Path

import pytest

import robust_vit_jax as rv
from robust_vit_jax.storage import files
from robust_vit_jax.storage.replacing import replacing_files
from tests.support import contents, tiny_model


def named(folder):
    return {file.name: data for file, data in contents(folder).items()}


def interrupted(call, after):
    """Calls the function, stops it after that many changes to files, and says whether it did."""
    changes = itertools.count()

    def counted(function):
        def change(*arguments, **options):
            if next(changes) == after:
                raise KeyboardInterrupt
            return function(*arguments, **options)

        return change

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in (os, "replace"), (Path, "unlink"), (shutil, "copy2"):
            patch.setattr(owner, name, counted(getattr(owner, name)))
        try:
            call()
        except KeyboardInterrupt:
            return True
    return False


@pytest.mark.parametrize("before", ["nothing", "other weights", "other names"])
def test_an_export_can_be_retried_from_any_point_and_loses_nothing(tmp_path, before):
    model, start = tiny_model(), tmp_path / "start"
    expected = named(rv.export(model, tmp_path / "expected"))
    start.mkdir()
    if before != "nothing":
        other = tiny_model(depth=2) if before == "other weights" else model
        rv.export(other.replace(class_names=tuple("abcde")), start)
        (start / "README.md").write_text("Mine")
    earlier = named(start)
    for point in itertools.count():
        folder = shutil.copytree(start, tmp_path / f"{point}/out")
        if not interrupted(lambda folder=folder: rv.export(model, folder), point):
            break
        left = named(folder).items()
        assert left <= earlier.items() or left <= expected.items()
        assert named(rv.export(model, folder)) == expected
        archives = [named(archive) for archive in folder.parent.glob("out.earlier/*")]
        assert not earlier or earlier in [expected | archive for archive in archives]
    assert point >= 4


def test_a_report_is_never_there_without_its_own_files(tmp_path):
    endings = {"figure": ".figure", "page": ".page", "main": ".main"}

    def write(folder, text):
        with replacing_files(folder, endings, f"{folder}.earlier/", "main") as new:
            for name in endings:
                (new / name).write_bytes(text)

    for point in range(8):
        write(folder := tmp_path / str(point), b"old")
        assert interrupted(lambda folder=folder: write(folder, b"new"), point)
        if "main" in named(folder):
            assert named(folder) == dict.fromkeys(endings, b"old")
        write(folder, b"new")
        assert named(folder) == dict.fromkeys(endings, b"new")
        kept = named(tmp_path / f"{point}.earlier")
        assert any(all(kept.get(f"{n}.{name}") == b"old" for name in endings) for n in (1, 2))


@pytest.mark.slow
def test_a_part_of_an_export_in_a_work_directory_does_not_block_the_next(copy):
    (copy / "export").mkdir()
    (copy / "export/README.md").write_text("Uploaded first")
    assert rv.load(rv.export(copy)).num_classes == 10
    assert (copy / "export.earlier/1/README.md").read_text() == "Uploaded first"


def test_a_bucket_gets_what_was_set_aside_before_it_loses_the_original(tmp_path, monkeypatch):
    calls = []
    client = types.SimpleNamespace(put_file=lambda _, to: calls.append(to), rm_file=calls.append)
    monkeypatch.setattr(files, "bucket_files", lambda: client)
    folder = files.Folder("gs://bucket", tmp_path)
    for name in ("changed", "gone"):
        (folder / name).touch()
    folder.upload()
    (folder / "earlier").mkdir()
    (folder / "gone").rename(folder / "earlier/gone")
    (folder / "changed").write_text("new")
    folder.upload()
    assert calls[2:] == [f"gs://bucket/{name}" for name in ("earlier/gone", "gone", "changed")]
