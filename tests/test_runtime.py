import os
import subprocess
import sys

import jax
import pytest

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs a machine with only a CPU"),
]

PROGRAM = """
import os, sys, jax
from robust_vit_jax.cli.process import split_cpu
from robust_vit_jax.models.catalog import NETWORKS
os.cpu_count = lambda: 2
split_cpu(int(sys.argv[1]), NETWORKS[sys.argv[2]])
print(jax.device_count(), "terminate_timeout" in os.environ["XLA_FLAGS"])
"""


@pytest.mark.parametrize(
    ("batch_size", "model", "flags", "expected"),
    [
        (64, "deit_small", "", "2 True"),
        (64, "vit_base", "", "1 False"),
        (63, "vit", "", "1 False"),
        (64, "vit", "--xla_force_host_platform_device_count=4", "4 False"),
    ],
)
def test_the_cpu_is_split_unless_the_batch_the_model_or_the_user_says_otherwise(
    batch_size, model, flags, expected
):
    command = [sys.executable, "-c", PROGRAM, str(batch_size), model]
    output = subprocess.check_output(command, env={**os.environ, "XLA_FLAGS": flags}, text=True)
    assert output.strip() == expected
