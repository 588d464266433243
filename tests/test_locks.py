"""Locks on a disk. tests/training/test_bucket.py has those in a bucket."""

import errno
import os
import signal
import subprocess
import sys

import pytest

import robust_vit_jax as rv
from robust_vit_jax.storage.locks import Busy, locked
from robust_vit_jax.storage.replacing import staging_folder
from tests.support import short_config

HOLDER = """
import sys
from robust_vit_jax.storage.locks import locked

with locked(sys.argv[1]):
    print(flush=True)
    sys.stdin.read()
"""


def test_a_lock_excludes_others_until_its_process_is_killed(tmp_path):
    file = tmp_path / "run/.lock"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, file], **pipes) as holder:
        assert holder.stdout.readline()
        with pytest.raises(Busy), locked(str(file)):
            pass
        holder.kill()
        assert holder.wait() == -signal.SIGKILL
    assert file.exists()
    with locked(str(file)), pytest.raises(Busy), locked(str(file)):
        pass
    assert not file.exists()


@pytest.fixture(params=[errno.ENOSYS, errno.ENOLCK])
def no_locks(monkeypatch, request):
    def flock(*arguments):
        raise OSError(request.param, os.strerror(request.param))

    monkeypatch.setattr("fcntl.flock", flock)


@pytest.mark.usefixtures("no_locks")
def test_a_lock_that_cannot_be_taken_stops_the_run_and_changes_nothing(tmp_path):
    with pytest.raises(rv.UserError, match="ROBUST_VIT_WITHOUT_LOCKS=1"):
        rv.train(short_config(), tmp_path / "run")
    assert not list(tmp_path.iterdir())
    (another_hosts := tmp_path / ".lock").touch()
    with pytest.raises(rv.UserError), locked(str(another_hosts), wait_message="Waiting."):
        pytest.fail("It went on without the lock.")
    assert another_hosts.exists()


@pytest.mark.usefixtures("no_locks")
def test_the_user_may_do_without_locks(tmp_path, monkeypatch):
    monkeypatch.setenv("ROBUST_VIT_WITHOUT_LOCKS", "1")
    file = tmp_path / ".lock"
    with locked(str(file)):
        assert file.exists()  # Other hosts look for it.
        with locked(str(file)) as held:  # A killed run would have left the same file.
            assert held()
    with staging_folder(tmp_path, []) as first, staging_folder(tmp_path, []):
        assert first.exists()
    assert not list(tmp_path.iterdir())


def test_a_lock_file_that_cannot_be_opened_is_not_taken_for_a_lack_of_locks(tmp_path):
    (tmp_path / ".lock").mkdir()
    with pytest.raises(IsADirectoryError), locked(str(tmp_path / ".lock")):
        pytest.fail("It went on without the lock.")
