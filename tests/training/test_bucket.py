import signal
import subprocess
import sys

import pytest

from tests.programs import Program
from tests.support import assert_same_run, without_timing

pytestmark = pytest.mark.slow


def saved(bucket):
    names = (name.split("/") for name in list(bucket.objects))
    return sorted(
        int(n[2]) for n in names if n[1:2] + n[3:] == ["checkpoints", "commit_success.txt"]
    )


def test_a_run_in_a_bucket_stops_resumes_and_exports_as_one_on_a_disk(bucket, finished, tmp_path):
    options = {"environment": bucket.environment, "devices": 2}
    program = Program("gs://bucket/run/", **options)
    program.wait_until(lambda: len(saved(bucket)) == 2)
    program.process.send_signal(signal.SIGTERM)
    program.finish(143)
    *_, before, last = saved(bucket)
    # The last is damaged, and a later one was never finished.
    bucket.put(f"run/checkpoints/{last}/_CHECKPOINT_METADATA", b"{")
    bucket.put("run/checkpoints/19/_CHECKPOINT_METADATA", b"{}")

    assert f"resuming after step {before}" in Program("gs://bucket/run", **options).finish()
    assert (
        "Export: gs://bucket/run/export"
        in Program("gs://bucket/run", "--mode=export", **options).finish()
    )
    workdir = bucket.download("run/", tmp_path)
    assert_same_run(workdir, finished)
    assert without_timing(workdir) == without_timing(finished)
    assert (workdir / f"damaged_checkpoints/{last}.1/_CHECKPOINT_METADATA").read_text() == "{"
    assert (workdir / "export/model.safetensors").exists()
    assert not (workdir / "checkpoints/19").exists()
    assert not (workdir / ".lock").exists()


def test_a_bucket_that_is_not_there_is_named(bucket):
    output = Program("gs://other/run", environment=bucket.environment).finish(2)
    assert output.startswith("Error: Cannot use gs://other/run")


def test_the_tests_reach_the_bucket_through_the_class_that_users_get(bucket):
    assert not [name for name in bucket.environment if name.startswith("GCSFS_")]
    program = "from robust_vit_jax.storage.buckets import *; print(type(bucket_files()).__name__)"
    name = subprocess.check_output([sys.executable, "-c", program], env=bucket.environment)
    assert name == b"ExtendedGcsFileSystem\n"


LEASES = """
import time
from google.cloud import storage
from robust_vit_jax.storage import locks

locks.RENEW_SECONDS, locks.LAPSE_SECONDS = 0.1, 2
path, blob = "gs://bucket/lock", storage.Client(project=None).bucket("bucket").blob("lock")
with locks.locked(path):
    try:
        with locks.locked(path):
            print("twice")
    except locks.Busy:
        print("busy")
print("released", not blob.exists())

blob.upload_from_string(b"")  # Its holder was killed.
started = time.monotonic()
with locks.locked(path) as held:
    print("lapsed", time.monotonic() - started >= 2, held())
    # Its own renewal went through, and the answer was lost.
    blob.upload_from_string(storage.Blob("lock", blob.bucket).download_as_bytes())
    time.sleep(1)
    print("kept", held())
    blob.upload_from_string(b"")  # Another has taken it over.
    time.sleep(1)
    print("lost", not held())
print("left to the other", blob.exists())
"""


def test_a_lock_in_a_bucket_excludes_lapses_and_knows_when_it_is_lost(bucket):
    done = subprocess.run(
        [sys.executable, "-c", LEASES], env=bucket.environment, capture_output=True, text=True
    )
    expected = (
        "busy\nreleased True\nlapsed True True\nkept True\nlost True\nleft to the other True\n"
    )
    assert done.stdout == expected, done.stderr
