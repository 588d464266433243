"""The work directory: the names of its files, how they are read and written, and its lock.

docs/workdir.md describes the files. Evaluation and export name the files within their own output.
"""

import contextlib
import json
import os
import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np
from etils import epath
from ml_collections import ConfigDict

from robust_vit_jax.config.resolve import parse
from robust_vit_jax.config.stored import upgrade
from robust_vit_jax.errors import InUse, UserError, first_line
from robust_vit_jax.evaluation.report import REPORT_JSON, REPORT_MARKDOWN, Report, parse_report
from robust_vit_jax.models.provenance import TRAINING_IMAGES, read_training_images
from robust_vit_jax.runtime.hosts import is_leader, on_each, on_leader
from robust_vit_jax.storage import JOURNAL, files
from robust_vit_jax.storage.buckets import explain_bucket_errors, in_bucket
from robust_vit_jax.storage.locks import Busy, locked
from robust_vit_jax.storage.replacing import set_aside
from robust_vit_jax.weights.hub import WEIGHT_FILES

CONFIG, METRICS, EVENTS = "config.json", "metrics.jsonl", "events.out.tfevents"
EXPORT, BATCH_FIGURE, PLAN = "export", "figures/batch.png", "plan"
_CHECKPOINTS, _DAMAGED, _LOCK = "checkpoints", "damaged_checkpoints", ".lock"
_KEYS_OF_ANY_CONFIG = {"method", "model", "threat"}
# From a bucket, a reader fetches only `_FOR_READERS`, and a run all but `_NOT_FETCHED`.
_FOR_READERS = (CONFIG, REPORT_JSON, TRAINING_IMAGES)
_NOT_FETCHED = (f"{_CHECKPOINTS}/", f"{_DAMAGED}/", EVENTS, EXPORT, _LOCK)


class Workdir(files.Folder):
    """The folder of one run. In a bucket, Orbax reads and writes the checkpoints directly."""

    uploaded_last = REPORT_JSON

    def fetch(self, wanted: Callable[[str], bool]) -> list[str]:
        names = super().fetch(wanted)
        if any(name == CONFIG or name.startswith(f"{_CHECKPOINTS}/") for name in names):
            (self / _CHECKPOINTS).mkdir(exist_ok=True)  # Its presence is a sign of a run.
        return names

    def write(self, name: str, contents: str | bytes) -> None:
        """Writes a file atomically, and creates its folder if necessary."""
        (self / name).parent.mkdir(parents=True, exist_ok=True)
        files.write_atomically(self / name, contents)

    def saved_config(self, cure: str = "Choose another --workdir.") -> ConfigDict | None:
        """Returns the config of the experiment that the directory holds, if it holds one.

        If the directory has results but no usable config, it raises an error that ends with `cure`.
        """
        if not (self / CONFIG).exists():
            for name in (_CHECKPOINTS, METRICS, REPORT_JSON, REPORT_MARKDOWN):
                if (self / name).exists():
                    raise UserError(
                        f"{self} has {name} but no {CONFIG}, so it holds an unknown experiment. "
                        f"{cure}"
                    )
            return None
        try:
            return parse(upgrade(json.loads((self / CONFIG).read_bytes())))
        except (ValueError, TypeError) as error:
            reason = str(error).rstrip(".")
            raise UserError(
                f"{self}/{CONFIG} is not from a run of this release ({reason}). {cure}"
            ) from error

    def write_config(self, config: ConfigDict) -> None:
        self.write(CONFIG, files.to_json(config.to_dict()))
        self.upload()

    def saved_report(self) -> Report | None:
        """Returns the directory's report, or None if it has none. It refuses an invalid one."""
        file = self / REPORT_JSON
        try:
            return parse_report(file.read_bytes()) if file.exists() else None
        except ValueError as error:
            raise self.report_error(first_line(error)) from error

    def report_error(self, reason: str) -> UserError:
        return UserError(
            f"{self}/{REPORT_JSON} is not a report of this run and release ({reason}). Restore it, "
            "or evaluate the run again with --mode=eval."
        )

    def training_images(self) -> np.ndarray | None:
        """Returns the digests of the images that the run was trained on, if they are on record."""
        return read_training_images(self / TRAINING_IMAGES)

    @property
    def checkpoint_folder(self) -> epath.Path:
        folder = f"{self}/{_CHECKPOINTS}"
        return epath.Path(folder if in_bucket(folder) else os.path.realpath(folder))

    def checkpoint_paths(self) -> list[epath.Path]:
        """Lists the checkpoints whose saving has finished, the oldest first."""
        folder = self.checkpoint_folder
        with explain_bucket_errors(folder):
            paths = [p for p in folder.iterdir() if p.name.isdecimal()] if folder.is_dir() else []
            # Orbax ends a save on a disk by renaming its folder, and in a bucket with this file.
            paths = [p for p in paths if not in_bucket(p) or (p / "commit_success.txt").exists()]
        return sorted(paths, key=lambda path: int(path.name))

    def set_aside_damaged(self, checkpoints: Iterable[epath.Path]) -> None:
        """Moves damaged checkpoints away, or they would count as the newest and block new saves."""
        for path in checkpoints:
            set_aside({path: ""}, f"{self.checkpoint_folder.parent}/{_DAMAGED}/{path.name}.")

    def never_started(self) -> bool:
        """Returns whether a run wrote its config here, but neither took a step nor evaluated."""
        try:
            is_config = files.read_json(self / CONFIG).keys() >= _KEYS_OF_ANY_CONFIG
        except UserError:
            return False
        results = (REPORT_JSON, REPORT_MARKDOWN, JOURNAL, _DAMAGED, EXPORT)
        has_results = self._has_metrics() or any((self / name).exists() for name in results)
        return is_config and not has_results and not self.checkpoint_paths()

    def check_never_trained(self) -> None:
        """Refuses to start at step 0 over the results of a run whose checkpoints were removed."""
        if not self._has_metrics():
            return
        # A run that stopped before its first checkpoint has that folder, and no report of its own.
        report = self.saved_report()
        reported = report and report.get("checkpoint") != {"kind": "pretrained"}
        if reported or not (self / _CHECKPOINTS).exists():
            raise UserError(
                f"{self} has the results of a run, but not its checkpoints. Put them back, or "
                "choose another --workdir."
            )

    def _has_metrics(self) -> bool:
        return (self / METRICS).exists() and (self / METRICS).stat().st_size > 0


def is_workdir(path: str) -> bool:
    """Returns whether a source of pretrained weights is a work directory, and holds no others."""
    folder = Path(path).expanduser()
    has_run = (folder / _CHECKPOINTS).is_dir() and (folder / CONFIG).exists()
    return in_bucket(path) or (has_run and not any((folder / n).exists() for n in WEIGHT_FILES))


@contextlib.contextmanager
def open_workdir(path: str | os.PathLike[str]) -> Iterator[Workdir]:
    """Opens a work directory without locking it. In a bucket, new files are uploaded on exit."""
    if not in_bucket(path):
        allowed = "a folder on this machine, or gs://BUCKET/FOLDER"
        folder = files.as_workdir(path, allowed, writable=False)
        yield Workdir(str(folder), folder)
        return
    with tempfile.TemporaryDirectory() as temporary:
        workdir = Workdir(os.fspath(path).rstrip("/"), Path(temporary))
        workdir.fetch(_FOR_READERS.__contains__)
        yield workdir
        workdir.upload()


@contextlib.contextmanager
def claim_workdir(path: str | os.PathLike[str]) -> Iterator[Workdir]:
    """Opens and locks a work directory for one run, whose leader writes to it.

    Any folders that it creates and that stay empty are removed on exit.
    """
    with contextlib.ExitStack() as stack:
        workdir = stack.enter_context(open_workdir(path))
        on_leader(lambda: _claim(workdir, stack))
        if not in_bucket(path):
            on_each(lambda: _check_shared(workdir))
        yield workdir
        on_leader(workdir.upload)  # No process may leave before the upload is done.


def _claim(workdir: Workdir, stack: contextlib.ExitStack) -> None:
    if not in_bucket(str(workdir)):
        files.as_workdir(workdir.local)
        folders = (workdir.local, *workdir.local.absolute().parents)
        stack.callback(_remove_if_empty, [folder for folder in folders if not folder.exists()])
    try:
        with explain_bucket_errors(str(workdir)):
            workdir.still_held = stack.enter_context(locked(f"{workdir}/{_LOCK}"))
    except Busy as error:
        raise InUse(
            f"Another run is using {workdir}. Wait for it, stop it, or choose another --workdir."
        ) from error
    workdir.fetch(lambda name: not name.startswith(_NOT_FETCHED))
    stack.callback(workdir.upload)  # This runs however the run ends, while the lock is held.


def _check_shared(workdir: Workdir) -> None:
    """Checks that this host sees the leader's lock file, and so shares its folder."""
    if not (is_leader() or files.wait_for_file(workdir / _LOCK)):
        raise UserError(
            f"{workdir} is not the same folder on every host. Choose one that they share, or "
            "gs://BUCKET/FOLDER."
        )


def _remove_if_empty(folders: list[Path]) -> None:
    with contextlib.suppress(OSError):
        for folder in folders:
            folder.rmdir()
