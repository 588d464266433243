import itertools

import jax
import numpy as np
import pytest

from robust_vit_jax.create import parameter_shapes
from robust_vit_jax.models.catalog import make_network
from tests import oracles
from tests.oracles import timm, torch
from tests.support import input_gradient, random_batch, relative_error


@pytest.mark.parametrize("name", ["vit_base", "vit_small", "deit_tiny", "deit_small"])
def test_named_sizes_are_timms(name):
    with torch.device("meta"):
        theirs = timm.create_model(f"{name}_patch16_224")
    network = make_network(name)
    ours = sum(leaf.size for leaf in jax.tree.leaves(parameter_shapes(network)))
    assert ours == sum(parameter.numel() for parameter in theirs.parameters())
    assert network.heads == theirs.blocks[0].attn.num_heads


@pytest.mark.parametrize("depth", [1, 3])
def test_ard_is_timm_with_those_attention_outputs_detached(tmp_path, depth):
    theirs = oracles.timm_vit(depth=depth)
    ours = oracles.imported(theirs, tmp_path, depth=depth)
    images, labels = random_batch()
    for skip in itertools.product([False, True], repeat=depth):
        function = oracles.with_skips(theirs, skip)
        logits, gradient = oracles.logits_and_gradient(function, images, labels)
        assert relative_error(ours(images, skip), logits) < 1e-5
        actual = input_gradient(ours, images, labels, np.array(skip))
        np.testing.assert_allclose(actual, gradient, rtol=0, atol=1e-4 * np.abs(gradient).max())
