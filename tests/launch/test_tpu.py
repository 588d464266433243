import os
import shlex
import shutil
import signal

import pytest

from tests.launch.world import AWKWARD, EXPERIMENT, assert_trained, short_run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which("flock") and shutil.which("setsid")),
        reason="A worker needs Linux's flock and setsid",
    ),
]
RECREATE = ["--recreate=1", "--type=v6e-8", "--spot"]


def tpu(command, *arguments):
    return "tpu.sh", command, "vit", "--zone=europe-west4-a", *arguments


def prepare(world, **plan):
    world.plan(**plan)
    world.run(*tpu("create", "--type=v6e-8", "--spot"))
    world.run(*tpu("install"))


def paid_calls(world):
    return [call["verb"] for call in world.calls("gcloud") if call["verb"] in ("create", "delete")]


def installed(world):
    return [path.read_text() for path in world.folder.glob("worker?/robust-vit/venv/bin/installed")]


def test_the_uploaded_checkout_trains(world):
    prepare(world, program=["train"])
    # Polling as fast as the stand-in allows would take the CPU from the training.
    (world.folder / "bin/sleep").write_text(f"#!/bin/sh\nexec {shutil.which('sleep')} 1\n")
    workdir = world.folder / "it's a $run"
    options = ["--retries=0", "--env=JAX_PLATFORMS=cpu"]
    output = world.run(*tpu("run", *options, "--", *short_run(workdir)))
    assert_trained(workdir)
    assert "Accuracy (%)" in output
    assert "billed until" in output
    assert paid_calls(world) == ["create"]
    world.run(*tpu("delete"))
    assert world.run(*tpu("status")) == "vit is ABSENT.\n"


def test_every_worker_gets_the_arguments_intact(world):
    prepare(world, workers=2)
    note = "".join(AWKWARD)
    options = ["--project=lab", "--internal-ip", f"--env=NOTE={note}"]
    world.run(*tpu("run", *options, "--", *EXPERIMENT, *AWKWARD))
    assert world.arguments("robust-vit") == [["--cluster=auto", *EXPERIMENT, *AWKWARD]] * 2
    assert [call["variable"] for call in world.calls("robust-vit")] == [note] * 2
    assert [world.seen(worker)["JAX_PLATFORMS"] for worker in range(2)] == ["tpu,cpu"] * 2
    assert {"--project=lab", "--internal-ip"} <= set(world.arguments("gcloud")[-1])
    log = world.run(*tpu("logs", "--worker=1"))
    assert "of worker 1" in log
    assert "of worker 0" not in log
    assert "gs://" in world.run(*tpu("run", "--", EXPERIMENT[0]), status=2)


def test_the_program_outlives_the_watcher_and_stop_saves(world):
    prepare(world, program=["wait"])
    watcher = world.start(*tpu("run", "--", *EXPERIMENT))
    world.wait_for_programs(1)
    os.killpg(watcher.pid, signal.SIGHUP)
    world.finish(watcher, -signal.SIGHUP)
    assert "running" in world.run(*tpu("status"))
    assert "Another command" in world.run(*tpu("run", "--", *EXPERIMENT, "--mode=eval"), status=2)
    assert "stop command" in world.run(*tpu("install"), status=2)

    before = len(world.calls("sleep"))
    watcher = world.start(*tpu("run", "--", *EXPERIMENT))
    world.wait_for(lambda: len(world.calls("sleep")) > before)
    world.run(*tpu("stop"))
    assert "Saved." in world.finish(watcher, 143)
    assert len(world.calls("robust-vit")) == 1

    world.release()
    assert "has finished" in world.run(*tpu("run", "--", *EXPERIMENT))
    assert len(world.calls("robust-vit")) == 2


def test_one_workers_crash_restarts_all(world):
    prepare(world, workers=2, worker0=["wait", 0], worker1=[75, 0], failing_list=[1])
    output = world.run(*tpu("run", "--", *EXPERIMENT))
    assert "Retry 1 of 3" in output
    assert "Saved." in output
    assert len(world.calls("robust-vit")) == 4


@pytest.mark.parametrize(("outcomes", "status", "runs"), [([75, 1], 1, 2), ([2], 2, 1)])
def test_retries_are_bounded_and_spare_mistakes(world, outcomes, status, runs):
    prepare(world, program=outcomes)
    output = world.run(*tpu("run", "--retries=1", "--", *EXPERIMENT), status=status)
    assert "billed until" in output
    assert len(world.calls("robust-vit")) == runs


def test_a_preempted_tpu_is_replaced_only_when_asked(world):
    prepare(world, program=["PREEMPTED", 0], failing_create=[1])
    assert "--recreate" in world.run(*tpu("run", "--", *EXPERIMENT), status=1)
    assert paid_calls(world) == ["create"]

    world.run(*tpu("run", *RECREATE, "--create-flag=--network=lab", "--", *EXPERIMENT))
    assert paid_calls(world) == ["create", "delete", "create", "create"]
    created = [call for call in world.arguments("gcloud") if "create" in call]
    assert {"--spot", "--network=lab", "--version=v2-alpha-tpuv6e"} <= set(created[-1])
    assert world.arguments("robust-vit") == [EXPERIMENT] * 2


@pytest.mark.parametrize(
    ("outcome", "status", "paid"), [("PREEMPTED", 1, ["delete", "create"]), ("ABSENT", 2, [])]
)
def test_replacements_are_bounded_and_a_deleted_tpu_stays_so(world, outcome, status, paid):
    prepare(world, program=[outcome])
    world.run(*tpu("run", *RECREATE, "--", *EXPERIMENT), status=status)
    assert paid_calls(world) == ["create", *paid]


def test_all_workers_keep_the_first_versions_until_an_upgrade(world):
    prepare(world, workers=2, jax=1, banner="== Welcome ==")
    assert installed(world) == ["jax==1.0"] * 2
    world.plan(workers=2, jax=2)
    world.run(*tpu("delete"))
    world.run(*tpu("create", "--type=v6e-8"))
    assert "tpu-vit.txt" in world.run(*tpu("install"))
    assert installed(world) == ["jax==1.0"] * 2

    world.run(*tpu("install", "--upgrade"))
    assert installed(world) == ["jax==2.0"] * 2
    record = world.folder / ".local/state/robust_vit_jax/tpu-vit.txt"
    assert record.read_text() == "jax==2.0\n"
    # Another machine's older record does not undo the upgrade.
    record.write_text("jax==1.0\n")
    world.run(*tpu("install"))
    assert installed(world) == ["jax==2.0"] * 2


def test_a_replacement_gets_the_versions_that_another_machine_installed(world):
    prepare(world, jax=1)
    world.variables["XDG_STATE_HOME"] = str(world.folder / "elsewhere")
    world.plan(jax=2, program=["PREEMPTED", 0])
    world.run(*tpu("run", *RECREATE, "--", *EXPERIMENT))
    assert paid_calls(world) == ["create", "delete", "create"]
    assert installed(world) == ["jax==1.0"]


def test_install_stops_if_it_could_not_record_the_versions(world):
    (world.folder / "file").touch()
    world.variables["XDG_STATE_HOME"] = str(world.folder / "file")
    assert "Set XDG_STATE_HOME" in world.run(*tpu("install"), status=2)
    assert world.calls() == []


def test_run_neither_creates_nor_installs(world):
    assert "no TPU vit" in world.run(*tpu("run", *RECREATE, "--", *EXPERIMENT), status=2)
    assert paid_calls(world) == []
    world.run(*tpu("create", "--type=v4-8"))
    assert "install command" in world.run(*tpu("run", "--", *EXPERIMENT), status=2)


def test_a_dry_run_prints_the_real_command(world):
    arguments = [*EXPERIMENT, *AWKWARD]
    output = world.run(*tpu("run", "--dry-run", *RECREATE, "--", *arguments))
    assert world.calls() == []
    assert "tpu-vm delete vit" in output
    command = next(word for word in shlex.split(output, comments=True) if " start " in word)
    assert shlex.split(command)[-len(arguments) :] == arguments


def test_mistakes(world):
    (world.folder / "mine.py").touch()
    for message, command in {
        "no zone": ("tpu.sh", "create", "vit"),
        "not a name": ("tpu.sh", "delete", "--zone=a"),
        "no type": tpu("create"),
        "v5litepod": tpu("create", "--type=v5e-8"),
        "kubernetes.sh": tpu("create", "--type=tpu7x-8"),
        "Only run": tpu("create", "--type=v6e-8", "--", *EXPERIMENT),
        "Only logs": tpu("stop", "--worker=1"),
        "Only install": tpu("run", "--upgrade", "--", *EXPERIMENT),
        "nothing to run": tpu("run"),
        "configs/": tpu("run", "--", "--config", "mine.py:trades"),
        "--recreate=3": tpu("run", "--recreate"),
        "--spot": tpu("run", "--recreate=1", "--type=v6e-8", "--", *EXPERIMENT),
        "loses its disk": tpu("run", *RECREATE, "--", *EXPERIMENT, "--workdir=runs/a"),
    }.items():
        assert message in world.refuse(*command)
    (world.folder / "bin/gcloud").unlink()
    assert "gcloud is not on PATH" in world.refuse(*tpu("status"))
