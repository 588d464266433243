import json

import pytest
import yaml

from tests.launch.world import AWKWARD, EXPERIMENT, assert_trained, short_run

pytestmark = pytest.mark.slow

SUBMIT = ["kubernetes.sh", "submit", "vit", "--image=example.test/vit:1"]


def submitted(world):
    return json.loads((world.folder / "manifest.json").read_text())


def test_the_pods_command_trains(world):
    world.plan(program=["train"])
    workdir = world.folder / "it's a $(JOB_COMPLETION_INDEX)"
    options = ["--gpus=1", f"--volume=results:{world.folder}", "--env=JAX_PLATFORMS=cpu"]
    world.run(*SUBMIT, *options, "--", *short_run(workdir))
    assert_trained(workdir)


@pytest.mark.parametrize("locale", ["C", "C.UTF-8"])
def test_gpu_hosts_get_a_coordinator_and_the_arguments_intact(world, locale):
    world.variables["LC_ALL"] = locale
    note = "".join(AWKWARD)
    options = ["--gpus=8", "--hosts=2", f"--env=NOTE={note}"]
    world.run(*SUBMIT, *options, "--", *EXPERIMENT, *AWKWARD)
    assert world.arguments("robust-vit") == [
        ["--cluster=vit-0.vit:8476", "--processes=2", f"--process={index}", *EXPERIMENT, *AWKWARD]
        for index in range(2)
    ]
    assert [call["variable"] for call in world.calls("robust-vit")] == [note] * 2
    service, job = submitted(world)
    template = job["spec"]["template"]
    # What gives pod 0 the name vit-0.vit.
    assert job["spec"]["completionMode"] == "Indexed"
    assert service["metadata"]["name"] == template["spec"]["subdomain"] == "vit"
    assert service["spec"]["selector"] == template["metadata"]["labels"]
    assert service["spec"]["clusterIP"] == "None"


@pytest.mark.parametrize(
    ("options", "hosts", "chips"),
    [
        (["--topology=1x1"], 1, 1),
        (["--topology=2x4", "--chips=8"], 1, 8),
        (["--topology=2x2x4"], 4, 4),
    ],
)
def test_a_topology_gives_the_hosts_and_chips(world, options, hosts, chips):
    world.run(*SUBMIT, "--tpu=tpu-v6e-slice", *options, "--", *EXPERIMENT)
    cluster = ["--cluster=auto"] if hosts > 1 else []
    assert world.arguments("robust-vit") == [[*cluster, *EXPERIMENT]] * hosts
    job = submitted(world)[-1]["spec"]
    assert (job["parallelism"], job["backoffLimit"]) == (hosts, 5 * hosts)
    pod = job["template"]["spec"]
    assert pod["containers"][0]["resources"]["limits"] == {"google.com/tpu": chips}
    assert pod["nodeSelector"] == {
        "cloud.google.com/gke-tpu-accelerator": "tpu-v6e-slice",
        "cloud.google.com/gke-tpu-topology": options[0].removeprefix("--topology="),
    }


def test_a_dry_run_prints_the_manifest_that_is_submitted(world):
    options = (
        "--gpus=2 --gpu-type=nvidia-l4 --spot --selector=pool=7 --request=memory=64Gi --grace=90 "
        "--volume=images:/data --secret=tokens --service-account=trainer --namespace=lab"
    )
    job = world.start(*SUBMIT, *options.split(), "--dry-run", "--", *EXPERIMENT)
    # Without standard error, where the warnings belong.
    output = job.communicate(timeout=60)[0].decode()
    assert world.calls() == []
    world.run(*SUBMIT, *options.split(), "--", *EXPERIMENT)
    assert output.startswith(f"# kubectl {' '.join(world.arguments('kubectl')[-1])}\n")
    [job] = yaml.safe_load_all(output)
    assert submitted(world) == [job]

    pod = job["spec"]["template"]["spec"]
    [container] = pod["containers"]
    assert pod["nodeSelector"] == {
        "pool": "7",
        "cloud.google.com/gke-accelerator": "nvidia-l4",
        "cloud.google.com/gke-spot": "true",
    }
    assert (pod["serviceAccountName"], pod["terminationGracePeriodSeconds"]) == ("trainer", 90)
    assert container["resources"]["requests"] == {"nvidia.com/gpu": "2", "memory": "64Gi"}
    assert container["envFrom"] == [{"secretRef": {"name": "tokens"}}]
    assert container["env"] == [{"name": "JAX_PLATFORMS", "value": "cuda,cpu"}]
    volumes = {volume.pop("name"): volume for volume in pod["volumes"]}
    assert {mount["mountPath"]: volumes[mount["name"]] for mount in container["volumeMounts"]} == {
        "/dev/shm": {"emptyDir": {"medium": "Memory"}},
        "/data": {"persistentVolumeClaim": {"claimName": "images"}},
    }
    rules = [rule for rule in job["spec"]["podFailurePolicy"]["rules"] if "onExitCodes" in rule]
    actions = {rule["action"]: rule["onExitCodes"]["values"] for rule in rules}
    assert actions == {"Ignore": [143], "FailJob": [2]}


def test_data_that_ends_with_the_pod_gets_a_warning(world):
    options = [*SUBMIT, "--gpus=1", "--volume=images:/data", "--dry-run"]
    lasting = ["--env=TFDS_DATA_DIR=/data/tfds"]
    for more, flags, warned in [
        ([], [], True),
        ([], ["--config.data.dir=/database"], True),
        ([], ["--config.data.dir", "/data/tfds"], False),
        ([], ["--config.data.dir=gs://bucket/tfds"], False),
        ([], ["--config.data.name=digits"], False),
        (lasting, [], False),
        (lasting, ["--config.data.dir=tfds"], True),
    ]:
        output = world.run(*options, *more, "--", *EXPERIMENT, *flags)
        assert ("downloads it again" in output) == warned, (more, flags)


def test_an_image_that_each_pod_pulls_again_is_refused(world):
    for image, refused in {
        "vit": True,
        "example.test:5000/vit": True,
        "example.test/vit:latest": True,
        "example.test:5000/vit:1": False,
        f"example.test/vit:latest@sha256:{'0' * 64}": False,
    }.items():
        options = [f"--image={image}", "--gpus=1", "--dry-run"]
        output = world.run(*SUBMIT, *options, "--", *EXPERIMENT, status=2 if refused else 0)
        assert ("@sha256:DIGEST" in output) == refused, image


def test_only_delete_removes_a_job(world):
    submit = [*SUBMIT, "--gpus=1", "--", *EXPERIMENT]
    world.run(*submit)
    labels = submitted(world)[0]["metadata"]["labels"]
    selector = "--selector=" + ",".join(f"{key}={value}" for key, value in labels.items())
    assert "exists already" in world.run(*submit, status=2)
    for command in ("status", "logs", "delete"):
        assert submitted(world)
        world.run("kubernetes.sh", command, "vit", "--context=lab", "--follow")
        assert {selector, "--context=lab"} <= set(world.arguments("kubectl")[-1])
    world.run(*submit)
    assert len(world.calls("robust-vit")) == 2


def test_mistakes(world):
    tpu = "--tpu=tpu-v6e-slice"
    for message, options in [
        ("Choose the hardware", []),
        ("Choose the hardware", [tpu]),
        ("Choose the hardware", [tpu, "--topology=4x4", "--gpus=1"]),
        ("--tpu=tpu-v6e-slice", ["--tpu=v6e-8"]),
        ("--topology=4x4", [tpu, "--topology=16"]),
        ("--chips", [tpu, "--topology=2x3"]),
        ("CLAIM:/PATH", ["--gpus=1", "--volume=results"]),
        ("NAME=VALUE", ["--gpus=1", "--env=HF_TOKEN"]),
    ]:
        assert message in world.refuse(*SUBMIT, *options, "--", *EXPERIMENT)
    assert "no image" in world.refuse(*SUBMIT[:3])
    assert "not a name" in world.refuse("kubernetes.sh", "delete", "cifar_vitb")
    outside = ["--gpus=1", "--volume=results:/data", "--", "--workdir=/database"]
    assert "ends with the pod" in world.refuse(*SUBMIT, *outside)
