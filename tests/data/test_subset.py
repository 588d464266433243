import pytest

import robust_vit_jax as rv
from robust_vit_jax.experiment.build_data import build_data
from robust_vit_jax.experiment.overlap import choose_test_set
from robust_vit_jax.experiment.select_model import SelectedModel
from robust_vit_jax.models.provenance import Provenance
from robust_vit_jax.runs.run import Run
from tests.support import short_config, tiny_model, write_classes


@pytest.fixture
def choose(tmp_path):
    write_classes(tmp_path / "images/train", {"a": 1, "é b": 1})
    write_classes(tmp_path / "images/val", {"a": 3, "é b": 4})

    def names(text, encoding="utf-8", folder="images", training=True, **changes):
        (tmp_path / "list.txt").write_bytes(text.encode(encoding))
        data = {"data__name": "folder", "data__dir": tmp_path / folder, "data__holdout": 0}
        config = short_config(**data | changes, eval__subset=tmp_path / "list.txt")
        found = build_data(config, training=training)
        if not training:
            pretrained = SelectedModel(tiny_model(num_classes=2), Provenance(), None, {}, [])
            found = choose_test_set(Run(config, tmp_path, None), pretrained, found).data
        test = found.test
        return [test.name(index) for index in test.indices]

    return names


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("a/1.png\né b/3.png\n", "utf-8"),
        ("6\n1", "utf-8"),
        ("# Mine\r\n\r\n 3.png \r\n./a\\1.png\r\n", "utf-8-sig"),
        ("/data/val/a/1.png\re\u0301 b/3.png", "utf-16"),
    ],
)
def test_names_and_indices_choose_the_same_images(choose, text, encoding):
    assert choose(text, encoding) == ["a/1.png", "é b/3.png"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a/1.png\na/9.png", "line 2: 'a/9.png' is not among .* such as 'a/0.png'"),
        ("7", "run from 0 to 6"),
        ("-1", "not among"),
        ("1.png", "names 2 test images"),
        ("3.png\n\né b/3.png", "line 3: .* repeats line 1"),
        ("# Nothing\n", "lists no image"),
    ],
)
def test_a_faulty_list_is_named(choose, text, message):
    with pytest.raises(rv.UserError, match=message):
        choose(text)


def test_other_text_and_unnamed_images_are_refused(choose):
    with pytest.raises(rv.UserError, match="not UTF-8"):
        choose("é b/3.png", "latin-1")
    with pytest.raises(rv.UserError, match="have no names"):
        choose("a.png", data__name="digits", data__dir="")


def test_only_a_model_that_never_trained_there_may_be_tested_on_a_whole_folder(choose):
    every = [f"a/{index}.png" for index in range(3)]
    assert choose("\n".join(every), folder="images/val", training=False) == every
    with pytest.raises(rv.UserError, match="not among the test images"):
        choose("\n".join(every), folder="images/val")
