"""Which devices the program starts with: alone, under a scheduler, and when a GPU is missing."""

import contextlib
import fnmatch
import importlib.util
import json
import os
import subprocess
import sys
import types

import jax
import pytest

import robust_vit_jax as rv
from robust_vit_jax.cli import cluster
from robust_vit_jax.main import main
from robust_vit_jax.runtime import accelerator, cache
from tests.programs import Program, free_port
from tests.support import short_config
from tests.toys import linear_problem

SCHEDULERS = ("SLURM_", "OMPI_", "CUDA_VISIBLE_DEVICES", "JAX_LOCAL_DEVICE_IDS")
ORTE = {"OMPI_MCA_orte_hnp_uri": "4096.0;tcp://127.0.0.1:1", "OMPI_COMM_WORLD_SIZE": "1"}
EIGHT = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}


@pytest.fixture(autouse=True)
def no_scheduler(monkeypatch):
    for name in list(os.environ):
        if name.startswith(SCHEDULERS):
            monkeypatch.delenv(name)


@pytest.fixture
def platforms():
    """Sets JAX_PLATFORMS for a JAX that has already fallen back to the CPU."""
    jax.devices()
    before = jax.config.values["jax_platforms"]
    yield lambda value: jax.config.update("jax_platforms", value)
    jax.config.update("jax_platforms", before)


def refused(message):
    return pytest.raises(rv.UserError, match=message) if message else contextlib.nullcontext()


def slurm(tasks, node=0, task=0):
    return {
        "SLURM_JOB_ID": "1",
        "SLURM_STEP_NODELIST": "localhost",
        "SLURM_NTASKS": "1",
        "SLURM_PROCID": "0",
        "SLURM_STEP_TASKS_PER_NODE": tasks,
        "SLURM_NODEID": str(node),
        "SLURM_LOCALID": str(task),
    }


def open_mpi(processes, process=0):
    local = {"OMPI_COMM_WORLD_LOCAL_SIZE": processes, "OMPI_COMM_WORLD_LOCAL_RANK": process}
    return ORTE | {"OMPI_COMM_WORLD_RANK": "0"} | {name: str(n) for name, n in local.items()}


# JAX's own detection runs, in a cluster of one process on loopback.
VISIBLE = """
import json, os, sys, jax
from robust_vit_jax.cli import cluster

cluster.require_accelerator = cluster.gather = lambda *arguments: None
cluster.is_leader, jax.default_backend = lambda: True, lambda: "cpu"
base = dict(os.environ)
for variables in json.loads(sys.argv[1]):
    os.environ.clear()
    os.environ.update(base | variables)
    jax.config.update("jax_cuda_visible_devices", "all")
    cluster.start_jax("auto", None, None)
    print(jax.config.values["jax_cuda_visible_devices"])
    jax.distributed.shutdown()
"""


@pytest.mark.slow
def test_a_process_takes_all_gpus_unless_it_shares_them_with_others_on_its_host():
    cases = [
        (slurm("1(x4)", node=3) | EIGHT, "all"),
        (slurm("8(x2)", task=5) | EIGHT, "5"),
        (slurm("2(x3),1", node=2, task=1) | EIGHT, "1"),
        (slurm("2(x3),1", node=3) | EIGHT, "all"),
        (slurm("8", task=5) | {"CUDA_VISIBLE_DEVICES": "5"}, "all"),
        (slurm("4", task=3) | {"CUDA_VISIBLE_DEVICES": "6,7", "SLURM_GPUS_PER_TASK": "2"}, "all"),
        (
            slurm("8", task=3) | EIGHT | {"SLURM_GPUS_PER_TASK": "a100:1"},
            "3",
        ),  # They are not bound.
        (slurm("1") | EIGHT | {"JAX_LOCAL_DEVICE_IDS": "2,3"}, "2,3"),
        (open_mpi(1), "all"),
        (open_mpi(8, process=6) | slurm("1") | EIGHT, "6"),
    ]
    ports = [free_port() for _ in cases]
    variables = [
        case | {"JAX_COORDINATOR_PORT": str(n), "JAX_COORDINATOR_BIND_ADDRESS": f"127.0.0.1:{n}"}
        for (case, _), n in zip(cases, ports, strict=True)
    ]
    command = [sys.executable, "-c", VISIBLE, json.dumps(variables)]
    output = subprocess.check_output(command, text=True, timeout=120)
    assert output.split() == [expected for _, expected in cases]


@pytest.mark.parametrize(
    ("variables", "idle"),
    [(slurm("2"), True), (slurm("8"), False), (slurm("2") | {"JAX_LOCAL_DEVICE_IDS": "3"}, False)],
)
def test_idle_gpus_stop_the_run_unless_they_were_chosen(monkeypatch, variables, idle):
    for name, value in (variables | EIGHT).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(cluster, "_connect", lambda options: None)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_device_count", lambda: 1)
    with refused("only 2 of a host's 8 GPUs" if idle else None):
        cluster.start_jax("auto", None, None)


def test_open_mpi_5_is_told_what_it_lacks(monkeypatch):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "2")
    monkeypatch.setattr(cluster, "_connect", lambda options: pytest.fail("It tried to connect."))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(rv.UserError, match="pip install mpi4py"):
        cluster.start_jax("auto", None, None)


@pytest.mark.slow
@pytest.mark.parametrize("requested", ["cuda,cpu", "cuda", "rocm,cpu"])
def test_a_missing_accelerator_that_was_asked_for_is_one_error(tmp_path, requested):
    output = Program(tmp_path / "run", environment={"JAX_PLATFORMS": requested}).finish(2)
    [message] = output.splitlines()
    assert message.startswith("Error: JAX")
    assert "JAX_PLATFORMS=cpu" in message
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "reason", ["ABORTED: The TPU is already in use", "INTERNAL: Getting local topologies failed"]
)
def test_a_device_or_a_peer_that_is_not_ready_is_retried(monkeypatch, tmp_path, reason):
    def start():
        raise RuntimeError(f"Unable to initialize backend 'tpu': {reason}")

    monkeypatch.setattr(jax, "default_backend", start)
    assert main(["--config=configs/quickstart.py", f"--workdir={tmp_path}"]) == 75


@pytest.mark.parametrize(
    ("requested", "plugin", "device", "variables", "reason"),
    [
        (None, "jax_plugins", "/dev/nvidia3", {}, "has a GPU"),
        (None, "jax_plugins", "a card without its driver", {}, "has a GPU"),
        (None, "jax_plugins", "", EIGHT, "names a GPU"),
        (None, "libtpu", "/dev/accel0", {}, "has a TPU"),
        (None, "", "", {"SLURM_GPUS_ON_NODE": "4"}, "Slurm"),
        ("cuda,cpu", "", "", {}, "asks for cuda"),
        ("cpu", "jax_plugins", "/dev/nvidia0", {"SLURM_GPUS_ON_NODE": "4"}, None),
        (None, "jax_plugins", "/dev/nvidia0", {"CUDA_VISIBLE_DEVICES": ""}, None),
        (None, "jax_plugins", "", {}, None),  # It is there for planning.
        (None, "", "/dev/nvidia0", {}, None),
    ],
)
def test_the_library_stops_on_a_cpu_that_was_not_intended(
    platforms, monkeypatch, tmp_path, requested, plugin, device, variables, reason
):
    platforms(requested)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    finder = types.SimpleNamespace(util=types.SimpleNamespace(find_spec=plugin.__eq__))
    monkeypatch.setattr(accelerator, "importlib", finder)
    files = types.SimpleNamespace(glob=lambda pattern: fnmatch.filter([device], pattern))
    monkeypatch.setattr(accelerator, "glob", files)
    monkeypatch.setattr(accelerator, "_PCI_DEVICES", tmp_path)
    (tmp_path / "0").mkdir()
    (tmp_path / "0/vendor").write_text("0x10de\n")
    (tmp_path / "0/class").write_text("0x030200\n" if "card" in device else "0x060400\n")
    with refused(reason and f"{reason}.*JAX_PLATFORMS=cpu"):
        assert rv.evaluate(*linear_problem(count=4), eps=0.01, attacks="")["examples"] == 4


def test_training_stops_on_such_a_cpu_before_it_opens_the_data(platforms, tmp_path):
    platforms("cuda,cpu")
    with refused("only the CPU"):
        rv.train(short_config(data__name="folder", data__dir=tmp_path / "none"), tmp_path / "run")
    assert not list(tmp_path.iterdir())


def test_xla_keeps_its_own_caches_out_of_a_bucket(monkeypatch):
    settings = {"jax_compilation_cache_dir": "gs://bucket/cache"}
    config = types.SimpleNamespace(values=settings, update=settings.__setitem__)
    monkeypatch.setattr(cache, "jax", types.SimpleNamespace(config=config, process_count=lambda: 1))
    cache.enable_compilation_cache()
    assert settings["jax_persistent_cache_enable_xla_caches"] == "none"
    assert settings.keys() <= jax.config.values.keys()


@pytest.mark.slow
def test_an_export_does_not_start_the_accelerator(copy):
    # JAX raises an error if it tries to start a platform that it does not have.
    Program(copy, "--mode=export", environment={"JAX_PLATFORMS": "rocm,cpu"}).finish()
    assert (copy / "export/model.safetensors").exists()
