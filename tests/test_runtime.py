import os
import subprocess
import sys

import jax
import pytest

pytestmark = pytest.mark.skipif(
    jax.default_backend() != "cpu", reason="needs a machine with only a CPU"
)

PROGRAM = """
import os, sys, jax
from robust_vit_jax import runtime
os.cpu_count = lambda: 2
runtime.split_cpu(int(sys.argv[1]))
print(jax.device_count(), "terminate_timeout" in os.environ["XLA_FLAGS"])
"""


@pytest.mark.parametrize(
    ("batch_size", "flags", "expected"),
    [
        (64, "", "2 True"),
        (63, "", "1 False"),
        (64, "--xla_force_host_platform_device_count=4", "4 False"),
    ],
)
def test_the_cpu_is_split_unless_the_batch_or_the_user_says_otherwise(batch_size, flags, expected):
    command = [sys.executable, "-c", PROGRAM, str(batch_size)]
    output = subprocess.check_output(command, env={**os.environ, "XLA_FLAGS": flags}, text=True)
    assert output.strip() == expected
