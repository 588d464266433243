"""Stand-ins for the programs that the launchers call, chosen by the name under which this runs.

They work in the folder $STAND_IN, follow its plan.json, and add each call to its calls.jsonl.
Each knows only flags and fields that the real program has, and refuses the rest.
"""

import argparse
import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

WORLD = Path(os.environ["STAND_IN"])
PLAN = json.loads((WORLD / "plan.json").read_text())
NAME, ARGUMENTS = Path(sys.argv[0]).name, sys.argv[1:]
STATE = WORLD / "state"
JOB = "4242"


def record(**more):
    """Returns the number of earlier calls that had the same `more`."""
    with (WORLD / "calls.jsonl").open("a+") as file:
        file.seek(0)
        calls = [json.loads(line) for line in file if line.endswith("\n")]
        call = {"name": NAME, "arguments": ARGUMENTS, "variable": os.environ.get("NOTE"), **more}
        file.write(json.dumps(call) + "\n")
    return sum({"name": NAME, **more}.items() <= call.items() for call in calls)


def parse(arguments, positional="", values="", required="", switches="", rest=False):
    parser = argparse.ArgumentParser(NAME, allow_abbrev=False)
    for name in positional.split():
        parser.add_argument(name.rstrip("+"), nargs="+" if name.endswith("+") else None)
    for name in f"{values} {required}".split():
        parser.add_argument(f"--{name}", required=name in required.split())
    for name in switches.split():
        parser.add_argument(f"--{name}", action="store_true")
    if rest:
        parser.add_argument("rest", nargs=argparse.REMAINDER)
    return parser.parse_args(arguments)


def robust_vit():
    """Does the next thing in its worker's list in the plan; the last is repeated."""
    worker = os.environ.get("WORKER", "0")
    signal.signal(signal.SIGTERM, lambda *_: (print("Saved.", flush=True), sys.exit(143)))
    turn = record(worker=worker)
    (WORLD / f"variables{worker}.json").write_text(json.dumps(dict(os.environ)))
    turns = PLAN.get(f"worker{worker}", PLAN.get("program", [0]))
    outcome = turns[min(turn, len(turns) - 1)]
    print(f"Turn {turn} of worker {worker}.", flush=True)
    if outcome == "train":
        # On a TPU, the copy that was uploaded.
        code = Path("source") if Path("source").is_dir() else Path(__file__).resolve().parents[2]
        command = [sys.executable, "-m", "robust_vit_jax.main", *ARGUMENTS]
        os.execve(sys.executable, command, {**os.environ, "PYTHONPATH": str(code.resolve())})
    if outcome in ("PREEMPTED", "ABSENT"):
        set_state(outcome)
        return 143
    if outcome == "killed":
        os.kill(os.getpid(), signal.SIGKILL)
    if outcome == "wait":
        deadline = time.time() + 60
        while not (WORLD / "release").exists() and time.time() < deadline:
            time.sleep(0.02)
        return 0
    return outcome


def sleep():
    record()
    time.sleep(0.02)


def set_state(state):
    (WORLD / "state.new").write_text(state)
    (WORLD / "state.new").replace(STATE)


def gcloud():
    assert ARGUMENTS[:3] == ["compute", "tpus", "tpu-vm"]
    verb = ARGUMENTS[3]
    turn = record(verb=verb)
    positional, values, required, switches = {
        "create": ("tpu", "accelerator-type network service-account", "version", "spot"),
        "delete": ("tpu", "", "", ""),
        "list": ("", "format", "", ""),
        "scp": ("paths+", "worker", "", "internal-ip"),
        "ssh": ("tpu", "worker ssh-flag", "command", "internal-ip"),
    }[verb]
    flags = parse(
        ARGUMENTS[4:], positional, f"{values} project", f"{required} zone", f"{switches} quiet"
    )
    state = STATE.read_text() if STATE.exists() else "ABSENT"
    homes = [WORLD / f"worker{index}" for index in range(PLAN.get("workers", 1))]
    if turn in PLAN.get(f"failing_{verb}", []):
        return f"ERROR: {verb} failed."
    if verb == "list":
        assert flags.format == "value(name.basename(),state,networkEndpoints.len())"
        print("vit-2\tPREEMPTED\t4")
        if state != "ABSENT":
            print(f"vit\t{state}\t{len(homes)}")
    elif verb == "create":
        assert state == "ABSENT"
        for home in homes:
            home.mkdir()
        set_state("READY")
    elif verb == "delete":
        for home in homes:
            # Moved, since a worker's last write may still be on its way.
            home.rename(WORLD / f"{home.name}-deleted{turn}")
        set_state("ABSENT")
    elif state != "READY":
        return f"ERROR: The TPU is {state}."
    else:
        selected = range(len(homes)) if flags.worker == "all" else [int(flags.worker or 0)]
        if verb == "ssh":
            return ssh(flags.command, {index: homes[index] for index in selected})
        assert flags.paths.pop() == "vit:"
        for index in selected:
            for path in flags.paths:
                shutil.copy(path, homes[index])
    return 0


def ssh(command, homes):
    if PLAN.get("banner"):
        print(PLAN["banner"], flush=True)
    sessions = [
        subprocess.Popen(
            ["sh", "-c", command],
            cwd=home,
            env={**os.environ, "HOME": str(home), "WORKER": str(index)},
            start_new_session=True,
        )
        for index, home in homes.items()
    ]
    statuses = [session.wait() for session in sessions]
    for session in sessions:
        # Whatever has not left the connection's session ends with it.
        with contextlib.suppress(ProcessLookupError):
            os.killpg(session.pid, signal.SIGHUP)
    return next(filter(None, statuses), 0)


def provide(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(WORLD / "bin/robust-vit", path)


def python3():
    flags = parse(ARGUMENTS[3:], "package", required="target", switches="quiet")
    assert [*ARGUMENTS[:3], flags.package] == ["-m", "pip", "install", "uv"]
    provide(Path(flags.target, "bin/uv"))


def uv():
    record()
    if ARGUMENTS[0] == "venv":
        flags = parse(ARGUMENTS[1:], "path", required="python", switches="quiet allow-existing")
        assert flags.python in ("3.11", "3.12", "3.13")
        Path(flags.path, "bin").mkdir(parents=True, exist_ok=flags.allow_existing)
    elif ARGUMENTS[1] == "freeze":
        flags = parse(ARGUMENTS[2:], required="python", switches="quiet exclude-editable")
        print(Path(flags.python).with_name("installed").read_text())
    else:
        flags = parse(ARGUMENTS[2:], "packages+", "requirements", "python editable", "quiet")
        assert Path(flags.editable.partition("[")[0], "pyproject.toml").is_file()
        installed = Path(flags.python).with_name("installed")
        pinned = Path(flags.requirements).read_text() if flags.requirements else ""
        assert re.fullmatch(r"(jax==\S+\n)?", pinned)
        if pinned or not installed.exists():
            # No two workers find the same newest release.
            installed.write_text(
                pinned.strip() or f"jax=={PLAN.get('jax', 1)}.{os.environ['WORKER']}"
            )
        provide(Path(flags.python).with_name("robust-vit"))


def kubectl():
    record()
    flags = parse(ARGUMENTS, values="context namespace", rest=True)
    verb, *rest = flags.rest
    saved = WORLD / "manifest.json"
    if verb == "create":
        import yaml

        assert parse(rest, required="filename").filename == "-"
        objects = list(yaml.safe_load_all(sys.stdin.buffer))
        for item in objects:
            check_fields(item, FIELDS[item["apiVersion"], item["kind"]])
        saved.write_text(json.dumps(objects))
        return run_pods(objects[-1]["spec"])
    if verb == "get":
        flags = parse(rest, "kinds+", "selector output", switches="ignore-not-found")
        if saved.exists():
            print("job.batch/vit")
    elif verb == "logs":
        parse(rest, values="selector tail max-log-requests", switches="prefix follow")
    else:
        assert verb == "delete"
        parse(rest, "kinds", "cascade", "selector")
        saved.unlink()
    return 0


_METADATA = {"name": str, "labels": dict}
_OBJECT = {"apiVersion": str, "kind": str, "metadata": _METADATA}
_CONTAINER = {
    "name": str,
    "image": str,
    "command": [str],
    "args": [str],
    "env": [{"name": str, "value": str}],
    "envFrom": [{"secretRef": {"name": str}}],
    "volumeMounts": [{"name": str, "mountPath": str}],
    "resources": {"limits": dict, "requests": dict},
}
_POD = {
    "restartPolicy": str,
    "subdomain": str,
    "terminationGracePeriodSeconds": int,
    "shareProcessNamespace": bool,
    "serviceAccountName": str,
    "nodeSelector": dict,
    "tolerations": [{"key": str, "operator": str, "effect": str}],
    "volumes": [
        {"name": str, "emptyDir": {"medium": str}, "persistentVolumeClaim": {"claimName": str}}
    ],
    "containers": [_CONTAINER],
}
_RULE = {
    "action": str,
    "onExitCodes": {"operator": str, "values": [int]},
    "onPodConditions": [{"type": str, "status": str}],
}
_JOB = {
    "completionMode": str,
    "completions": int,
    "parallelism": int,
    "backoffLimit": int,
    "podFailurePolicy": {"rules": [_RULE]},
    "template": {"metadata": _METADATA, "spec": _POD},
}
_SERVICE = {"clusterIP": str, "publishNotReadyAddresses": bool, "selector": dict}
FIELDS = {
    ("batch/v1", "Job"): {**_OBJECT, "spec": _JOB},
    ("v1", "Service"): {**_OBJECT, "spec": _SERVICE},
}


def check_fields(value, fields):
    if isinstance(fields, dict):
        for key, item in value.items():
            check_fields(item, fields[key])
    elif isinstance(fields, list):
        assert isinstance(value, list), value
        for item in value:
            check_fields(item, fields[0])
    else:
        assert isinstance(value, fields), value


def expand(text, variables):
    """The kubelet's rule: $$ is $, and $(NAME) is that variable if there is one."""
    return re.sub(
        r"\$\$|\$\(([^)]*)\)",
        lambda match: "$" if match[1] is None else variables.get(match[1], match[0]),
        text,
    )


def run_pods(job):
    [container] = job["template"]["spec"]["containers"]
    for index in map(str, range(job["completions"])):
        variables = {}
        for variable in container["env"]:
            variables[variable["name"]] = expand(variable["value"], variables)
        variables["JOB_COMPLETION_INDEX"] = index
        command = [expand(word, variables) for word in container["command"] + container["args"]]
        subprocess.run(command, env={**os.environ, **variables, "WORKER": index}, check=True)


def sbatch():
    """Runs the job at once, and returns its status."""
    record()
    flags = parse(
        ARGUMENTS,
        values="job-name nodes ntasks-per-node gres cpus-per-task signal open-mode output time "
        "partition export cpus-per-gpu mem mem-per-cpu mem-per-gpu",
        switches="requeue",
        rest=True,
    )
    assert not (flags.cpus_per_gpu and flags.cpus_per_task)
    memory = {"NODE": flags.mem, "CPU": flags.mem_per_cpu, "GPU": flags.mem_per_gpu}
    if not any(memory.values()):
        memory = {unit: os.environ.get(f"SBATCH_MEM_PER_{unit}") for unit in memory}
    # Slurm runs a copy of the script, away from the files beside it.
    script = shutil.copy(flags.rest[0], WORLD / "slurm_script")
    output = re.sub("%(.)", lambda match: {"%": "%", "j": JOB}[match[1]], flags.output)
    variables = {
        "SLURM_JOB_ID": JOB,
        "SLURM_NTASKS": str(int(flags.nodes) * int(flags.ntasks_per_node)),
        "SLURM_CPUS_PER_TASK": flags.cpus_per_task,
        "SLURM_EXPORT_ENV": flags.export or "ALL",
        **{f"SLURM_MEM_PER_{unit}": size for unit, size in memory.items() if size},
        **dict(re.findall(r"(\w+)=([^,]*)", flags.export or "")),
    }
    with open(output, {"append": "a", "truncate": "w"}[flags.open_mode]) as log:
        job = subprocess.Popen(
            [script, *flags.rest[1:]], env={**os.environ, **variables}, stdout=log, stderr=log
        )
        (WORLD / "batch.pid").write_text(str(job.pid))
        return job.wait()


def srun():
    record()
    flags = parse(ARGUMENTS, values="kill-on-bad-exit wait cpus-per-task export", rest=True)
    assert sum(name.startswith("SLURM_MEM_PER_") for name in os.environ) <= 1
    inherited = dict(os.environ)
    if (flags.export or os.environ["SLURM_EXPORT_ENV"]) == "NONE":
        inherited = {name: inherited[name] for name in inherited if re.match("SLURM|STAND", name)}
    tasks = []
    signal.signal(signal.SIGUSR1, lambda *_: [task.terminate() for task in tasks])
    (WORLD / "step.pid").write_text(str(os.getpid()))
    for index in map(str, range(int(os.environ["SLURM_NTASKS"]))):
        variables = dict.fromkeys(("SLURM_PROCID", "SLURM_LOCALID", "WORKER"), index)
        variables |= {"SLURM_STEP_NODELIST": "localhost", "SLURM_STEP_NUM_NODES": "1"}
        tasks.append(subprocess.Popen(flags.rest, env={**inherited, **variables}))
    statuses = [task.wait() for task in tasks]
    return 128 - min(statuses) if min(statuses) < 0 else max(statuses)


def scancel():
    record()
    flags = parse(ARGUMENTS, "job", required="signal", switches="batch")
    assert flags.job == JOB
    if flags.batch:
        os.kill(int((WORLD / "batch.pid").read_text()), signal.Signals[f"SIG{flags.signal}"])
    else:
        assert flags.signal == "TERM"
        os.kill(int((WORLD / "step.pid").read_text()), signal.SIGUSR1)


def scontrol():
    record()
    assert ["requeue", JOB] == ARGUMENTS


sys.exit(globals()[NAME.replace("-", "_")]())
