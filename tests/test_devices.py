import types

import jax
import numpy as np
import pytest

from robust_vit_jax.runtime import devices
from robust_vit_jax.runtime.chunks import chunk_count, in_chunks
from robust_vit_jax.runtime.devices import make_mesh


@pytest.mark.parametrize("chunks", [1, 2, 3, 12])
def test_chunks_give_the_whole_batchs_result_in_order(chunks):
    x, y = np.arange(24).reshape(12, 2), np.arange(12)
    np.testing.assert_array_equal(
        in_chunks(lambda x, y: x * y[:, None], chunks, x, y), x * y[:, None]
    )


@pytest.mark.parametrize("batch_size", [2, 22, 64, 100])
@pytest.mark.parametrize("tokens", [5, 65, 197, 1025])
def test_chunks_divide_each_devices_share(batch_size, tokens):
    assert (batch_size // 2) % chunk_count(make_mesh(2), batch_size, tokens) == 0


def test_hosts_that_are_each_a_slice_make_one_mesh(monkeypatch):
    """As GPU hosts are, which `jax.make_mesh` refuses."""
    gpus = [
        types.SimpleNamespace(platform="gpu", device_kind="H100", slice_index=index // 2)
        for index in range(4)
    ]
    monkeypatch.setattr(jax, "devices", lambda: gpus)
    monkeypatch.setattr(devices, "Mesh", lambda array, names, axis_types: list(array))
    assert devices.make_mesh() == gpus
