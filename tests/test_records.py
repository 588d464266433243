"""What is added as one record, such as a model family, is refused if a piece of it is wrong."""

import dataclasses

import pytest

from robust_vit_jax.attacks.stages import COMPONENTS
from robust_vit_jax.evaluation.attack_names import parse_attacks, stages_of
from robust_vit_jax.models import vit_family
from robust_vit_jax.models.catalog import index_families, network_from_fields
from robust_vit_jax.models.network import Network


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("toy", {"family": None}, "needs a `family`"),
        ("toy", {"family": "vit"}, "needs a `family`"),
        ("vit_base", {}, "a model name that no other one has"),
        ("toy", {"tokens": None}, "Toy must define tokens"),
        ("toy", {"num_blocks": None}, "Toy must define num_blocks"),
        ("toy", {"body": None}, "Toy must define body"),
    ],
)
def test_a_family_with_a_missing_piece_or_a_taken_name_is_refused(name, changes, message):
    def index(name, **changes):
        pieces = {"family": "toy", "tokens": 4, "num_blocks": 2, "body": {"blocks": 2}} | changes
        network = type("Toy", (Network,), {k: v for k, v in pieces.items() if v})()
        return index_families(
            [vit_family.FAMILY, dataclasses.replace(vit_family.FAMILY, networks={name: network})]
        )

    assert list(index("toy")[0]) == ["vit", "toy"]
    with pytest.raises((TypeError, NotImplementedError), match=message):
        index(name, **changes)


def test_a_stored_model_of_an_unknown_family_is_not_read_as_another():
    with pytest.raises(ValueError, match="no model family 'mixer'"):
        network_from_fields("mixer", {})


@pytest.mark.parametrize("name", COMPONENTS)
def test_the_name_of_an_evaluation_attack_selects_that_attack(name):
    assert parse_attacks(name) == [name]
    assert stages_of(name, "linf", 0.1, randomized=False) == [COMPONENTS[name]]
