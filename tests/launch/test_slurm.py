import os
import shlex
import signal

import pytest

from tests.launch.world import AWKWARD, EXPERIMENT, assert_trained, short_run
from tests.programs import free_port

pytestmark = pytest.mark.slow

SUBMIT = ["slurm.sh", "submit"]


def test_two_tasks_train_together(world):
    world.plan(program=["train"])
    port = str(free_port())
    world.variables["JAX_COORDINATOR_PORT"] = port
    world.variables["JAX_COORDINATOR_BIND_ADDRESS"] = f"127.0.0.1:{port}"
    workdir = world.folder / "it's a $run"
    options = ["--gpus-per-node=2", "--retries=0", "--env=JAX_PLATFORMS=cpu"]
    world.run(*SUBMIT, *options, "--", *short_run(workdir))
    assert_trained(workdir)
    assert len(world.calls("robust-vit")) == 2


def test_each_gpu_has_a_task_with_the_arguments_intact(world):
    options = ["--nodes=2", "--gpus-per-node=a100:2", "--cpus-per-task=6", "--logs=100%j logs"]
    options.append(f"--env=NOTE={''.join(AWKWARD)}")
    output = world.run(*SUBMIT, *options, "--dry-run", "--", *EXPERIMENT, *AWKWARD)
    assert world.calls() == []
    assert not (world.folder / "100%j logs").exists()

    world.run(*SUBMIT, *options, "--", *EXPERIMENT, *AWKWARD)
    assert world.arguments("robust-vit") == [["--cluster=auto", *EXPERIMENT, *AWKWARD]] * 4
    assert world.seen(3)["NOTE"] == "".join(AWKWARD)
    [sbatch] = world.arguments("sbatch")
    assert shlex.split(output.partition("\n")[2]) == ["sbatch", *sbatch]
    assert {"--gres=gpu:a100:2", "--ntasks-per-node=2", "--requeue"} <= set(sbatch)
    assert "--cpus-per-task=6" in world.arguments("srun")[0]
    assert "of worker 3" in (world.folder / "100%j logs/slurm-4242.out").read_text()


@pytest.mark.parametrize(
    ("inherited", "options", "platforms"),
    [
        ("", [], "cuda,cpu"),
        ("cpu", [], "cuda,cpu"),
        ("cpu,cuda", ["--export=NONE"], "cuda,cpu"),
        ("rocm", [], "rocm,cpu"),
        ("rocm", ["--env=JAX_PLATFORMS=cpu"], "cpu"),
        ("", ["--export=ALL,JAX_PLATFORMS=cpu"], "cpu"),
    ],
)
def test_only_an_option_puts_the_job_on_the_cpu(world, inherited, options, platforms):
    world.variables["JAX_PLATFORMS"] = inherited
    world.run(*SUBMIT, *options, "--", *EXPERIMENT)
    assert world.seen()["JAX_PLATFORMS"] == platforms
    assert "HOME" in world.seen()


@pytest.mark.parametrize(
    ("variables", "options", "memory"),
    [
        ({}, ["--nodes=2", "--gpus-per-node=a100:2"], {"NODE": "48G"}),
        ({"SLURM_MEM_PER_CPU": "100"}, [], {"NODE": "24G"}),
        ({}, ["--mem=0"], {"NODE": "0"}),
        ({}, ["--mem-per-cpu=2G"], {"CPU": "2G"}),
        ({}, ["--mem-per-gpu=9G"], {"GPU": "9G"}),
        ({"SBATCH_MEM_PER_GPU": "9G"}, [], {"GPU": "9G"}),
        ({}, ["--mem=none"], {}),
    ],
)
def test_memory_grows_with_the_gpus_unless_it_is_chosen(world, variables, options, memory):
    world.variables |= variables
    world.run(*SUBMIT, *options, "--", *EXPERIMENT)
    seen = {name: size for name, size in world.seen().items() if name.startswith("SLURM_MEM")}
    assert seen == {f"SLURM_MEM_PER_{unit}": size for unit, size in memory.items()}


def test_cpus_per_gpu_replaces_the_default(world):
    world.run(*SUBMIT, "--cpus-per-gpu=6", "--", *EXPERIMENT)
    assert "--cpus-per-task=6" in world.arguments("srun")[0]


def test_tasks_that_fail_differently_are_retried_until_one_finds_a_mistake(world):
    world.plan(worker0=[75, 0, 75, 2], worker1=[1, 1, "killed", 1])
    world.run(*SUBMIT, "--nodes=2", "--retries=9", "--", *EXPERIMENT, status=2)
    assert len(world.calls("srun")) == 4


@pytest.mark.parametrize(
    ("outcomes", "status", "runs"), [([75, 1, 0], 0, 3), ([1], 1, 3), ([2], 2, 1), ([143], 143, 1)]
)
def test_only_crashes_are_retried(world, outcomes, status, runs):
    world.plan(program=outcomes)
    world.run(*SUBMIT, "--retries=2", "--", *EXPERIMENT, status=status)
    assert world.arguments("robust-vit") == [EXPERIMENT] * runs
    assert world.arguments("sleep") == [["60"]] * (runs - 1)
    assert world.calls("scontrol") == []


@pytest.mark.parametrize(
    ("event", "restarts", "requeued"), [("limit", 1, True), ("limit", 2, False), ("stop", 0, False)]
)
def test_the_time_limit_and_stop_save(world, event, restarts, requeued):
    world.plan(program=["wait"])
    world.variables["SLURM_RESTART_COUNT"] = str(restarts)
    job = world.start(*SUBMIT, "--nodes=2", "--requeues=2", "--grace=90", "--", *EXPERIMENT)
    world.wait_for_programs(2)
    if event == "stop":
        world.run("slurm.sh", "stop", "4242")
    else:
        assert "--signal=B:USR1@90" in world.arguments("sbatch")[0]
        os.kill(int((world.folder / "batch.pid").read_text()), signal.SIGUSR1)
    world.finish(job, 143)
    assert (world.folder / "slurm-4242.out").read_text().count("Saved.") == 2
    assert len(world.calls("scontrol")) == requeued


def test_mistakes(world):
    for message, options in {
        "--gpus-per-node": ["--gres=gpu:2"],
        "one task for each GPU": ["--gpus-per-task=1"],
        "--nodes=4": ["--nodes=1-4"],
        "--grace": ["--signal=TERM"],
        "--name=VALUE": ["--partition", "gpu"],
        "--env=NAME=VALUE": ["--env=HF_TOKEN"],
        "backslash": ["--logs=a\\b"],
    }.items():
        assert message in world.refuse(*SUBMIT, *options, "--", *EXPERIMENT)
    assert "nothing to run" in world.refuse(*SUBMIT)
    assert "job's number" in world.refuse("slurm.sh", "stop")
    (world.folder / "lr=1").symlink_to("bin")
    world.variables["PATH"] = str(world.folder / "lr=1")
    assert "without a =" in world.refuse(*SUBMIT, "--", *EXPERIMENT)
    (world.folder / "bin/robust-vit").unlink()
    assert "Activate" in world.refuse(*SUBMIT, "--", *EXPERIMENT)
