"""What a run asks of the import beyond `create_model`: heads by class, sizes and questions."""

import json

import jax
import numpy as np
import pytest

import robust_vit_jax as rv
from robust_vit_jax.models.family import Untold
from robust_vit_jax.models.preprocessing import Preprocessing
from robust_vit_jax.models.provenance import TRAINING_IMAGES, Provenance, provenance_of
from robust_vit_jax.runs import checkpoint_format
from robust_vit_jax.weights.pretrained import Request, pretrained_model
from robust_vit_jax.weights.read import read_pretrained
from tests import oracles
from tests.support import SIZES, random_batch, tiny_model

BODY = {size: SIZES[size] for size in ("width", "depth", "heads", "mlp_ratio")}


def imported(folder, name="auto", sizes=BODY, mean=(0,), **fields):
    request = Request(name, dict(sizes), mean, (1,), **fields)
    return pretrained_model(request, read_pretrained(str(folder)), jax.random.key(0))


@pytest.mark.parametrize("kind", ["vit", "distilled"])
@pytest.mark.parametrize("rows", [[4, None, 0], [1, 0, 2, 3, 4]])
def test_each_kept_class_keeps_its_logit(tmp_path, capsys, kind, rows):
    theirs, calls = oracles.timm_model(kind), []
    (oracles.save(theirs, tmp_path) / "config.json").write_text(
        '{"label_names": ["a", "b", "c", "d", "e"]}'
    )
    sizes = {**BODY, "num_classes": len(rows)}
    model, _, changes = imported(
        tmp_path, sizes=sizes, head_rows=lambda *a: calls.append(a) or rows
    )
    images, kept = random_batch()[0], [row for row in rows if row is not None]
    logits = np.asarray(model(images))[:, [row is not None for row in rows]]
    np.testing.assert_allclose(logits, theirs(oracles.nchw(images)).detach()[:, kept], atol=1e-5)
    assert calls == [(tuple("abcde"), True)]
    assert (bool(changes.new), changes.adapted) == (None in rows, {})
    assert f"kept the rows of {len(kept)} classes" in capsys.readouterr().err


def test_without_a_number_of_classes_the_head_is_kept_whole(tmp_path):
    theirs, calls = oracles.timm_vit(), []
    model, *_ = imported(oracles.save(theirs, tmp_path), head_rows=lambda *a: calls.append(a) or [])
    oracles.assert_same_function(model, theirs)
    assert calls == [(tuple("01234"), False)]


def test_all_that_is_unknown_is_asked_in_one_message(tmp_path):
    state = oracles.timm_model("wide_cifar").state_dict()
    oracles.torch.save({"a": state, "b": state, "args": {"crop_pct": 0.9}}, tmp_path / "two.pth")
    fields = {"head_rows": lambda *_: Untold("its classes", "sorted"), "resize_given": False}
    with pytest.raises(rv.UserError) as asked:
        imported(tmp_path, sizes={}, mean=None, ask_image_size=True, **fields)
    keys = ["model.pretrained", "model.stem", "data.image_size", "data.classes", "data.mean"]
    assert [key for key in (*keys, "data.resize") if f"Set {key} " not in str(asked.value)] == []


def test_an_image_size_is_asked_for_only_if_the_weights_do_not_show_it(tmp_path):
    state = oracles.timm_vit(init_values=1.0).state_dict()
    oracles.torch.save(state, tmp_path / "a.pth")
    assert imported(tmp_path, ask_image_size=True)[0].input_shape == (8, 8, 3)
    # DINOv2's code resizes the positions, so they do not tell at which size its head was trained.
    oracles.torch.save(state | {"mask_token": oracles.torch.zeros(1, 16)}, tmp_path / "a.pth")
    with pytest.raises(rv.UserError, match=r"Set data\.image_size"):
        imported(tmp_path, ask_image_size=True)


@pytest.mark.parametrize(
    ("name", "sizes", "patch_size"),
    [
        ("vit", {}, 8),
        ("vit", {"image_size": 16}, 8),
        ("vit", {"image_size": 32}, 8),
        ("vit", {"image_size": 8}, 2),
        ("vit", {"image_size": 36}, 2),
        ("vit", {"image_size": 8, "patch_size": 4}, 4),
        ("vit", {"image_size": 8, "enlarged_size": 32}, 8),
        ("auto", {"image_size": 8}, 8),
    ],
)
def test_patches_are_the_weights_own_where_they_suit_the_image(tmp_path, name, sizes, patch_size):
    oracles.save(oracles.timm_vit(img_size=16, patch_size=8), tmp_path)
    model, *_ = imported(tmp_path, name, BODY | sizes, small_patch_size=2)
    assert model.network.patch_size == patch_size


def test_auto_asks_for_patches_that_divide_the_image(tmp_path):
    oracles.save(oracles.timm_vit(img_size=16, patch_size=8), tmp_path)
    with pytest.raises(
        rv.UserError, match=r"model\.patch_size to one of 2, 3, 4, 6\. .*data\.mean"
    ):
        imported(tmp_path, sizes=BODY | {"image_size": 12}, mean=None, small_patch_size=2)


def test_an_export_keeps_how_it_reads_colours_at_another_size(tmp_path):
    colours = {"background": "#ffffff", "bit_depth": 12}
    model = tiny_model().replace(preprocessing=Preprocessing("shorter_side", **colours))
    again = rv.create_model("auto", pretrained=rv.export(model, tmp_path / "a"), image_size=4)
    assert again.preprocessing == Preprocessing(**colours)


def test_an_export_finds_its_training_images_in_itself_or_in_its_work_directory(tmp_path):
    def known(folder):
        return provenance_of(rv.load(folder)).trained_on([1, 2]).tolist()

    export = rv.export(tiny_model(), tmp_path / "export")
    np.save(tmp_path / TRAINING_IMAGES, np.uint64([1]))
    assert known(export) == [True, False]
    np.save(export / TRAINING_IMAGES, np.uint64([2]))
    assert known(export) == [False, True]
    (export / TRAINING_IMAGES).unlink()
    assert provenance_of(rv.load(export.rename(tmp_path / "other"))).training_images is None


def test_stored_guesses_reach_a_report_and_no_new_export(tmp_path):
    old = {"guesses": ["`/home/me/secret.pth` states no mean."], "names_classes": True}
    metadata = {"format_version": 3, "threat": {}, "epoch": 1, "provenance": old}
    stored = checkpoint_format.upgrade(metadata, 1, "")["provenance"]
    resaved = Provenance.from_dict(stored, None).to_dict()
    assert Provenance.from_dict(resaved, None).warnings == old["guesses"]

    file = rv.export(tiny_model(), tmp_path / "old") / "config.json"
    config = json.loads(file.read_text())
    config["robust_vit_jax"] |= {"format_version": 2, "provenance": old}
    file.write_text(json.dumps(config))
    for model in (rv.load(file.parent), rv.create_model("auto", pretrained=file.parent)):
        assert rv.evaluate(model, *random_batch(2), eps=0, attacks="")["warnings"] == old["guesses"]
    new = rv.export(model, tmp_path / "new")
    assert "secret" not in (new / "config.json").read_text()
    assert "left out" in provenance_of(rv.load(new)).warnings[0]
