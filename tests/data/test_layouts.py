"""Every layout gives the same table, and whatever a reading would leave unused is named."""

import json
import random
from typing import NamedTuple

import pytest

import robust_vit_jax as rv
from robust_vit_jax.experiment.build_data import build_data, describe_reading
from tests.datasets import csv_text, examples, load, write, write_parquet
from tests.support import short_config

SPLIT_NAMES = (
    ("train", "Training", "train_set", "seg_train", "train2017", "entrenamiento", "traindata"),
    ("val", "valid", "validation", "dev", "val_images"),
    ("test", "TESTING", "test_set", "testset", "PublicTest", "测试集", "Testdaten"),
)
NAMES = ["café, noir", "Zebra", "ant", "owl's nest", "猫", "a;b", "grade2", "grade10", "train"]


class Photo(NamedTuple):
    grey: int
    label: str
    split: str

    @property
    def name(self):
        return f"IMG {self.grey}.png"


def by_split(photos):
    return {p.split: [q for q in photos if q.split == p.split] for p in photos}.items()


def class_folders(root, photos, _):
    write(root, {f"{p.split}/{p.label}/{p.name}": p.grey for p in photos})


def spreadsheet(root, photos, chance):
    write(root, {f"images/{p.name}": p.grey for p in photos})
    header = chance.choice(["file", "Image", "path"]), "Label", chance.choice(["split", "usage"])
    folder = chance.choice(["", "images/", "C:\\upload\\7\\", "https://example.org/x/"])
    rows = [(*header, "area"), *((folder + p.name, p.label, p.split, "1,5") for p in photos)]
    order, delimiter = chance.sample(range(4), 4), chance.choice(",;\t|")
    title = chance.choice([[], [("My photos", "", "", ""), ("",) * 4]])
    rows = [*title, *([row[i] for i in order] for row in rows)]
    text = csv_text(rows, delimiter=delimiter, quoting=chance.randrange(2))
    (root / "labels.csv").write_bytes(text.encode(chance.choice(["utf-8", "utf-8-sig", "utf-16"])))


def a_table_for_each_split(root, photos, _):
    for split, items in by_split(photos):
        write(root, {f"{split}/{i}.png": p.grey for i, p in enumerate(items)})
        rows = [("id", "species"), *((i, p.label) for i, p in enumerate(items))]
        write(root, {f"{split}.csv": csv_text(rows)})


def a_table_beside_split_folders(root, photos, _):
    write(root, {f"{p.split}/{p.name}": p.grey for p in photos})
    rows = [("", "file", "kind"), *((i, p.name, p.label) for i, p in enumerate(photos))]
    write(root, {"annotations/all.csv": csv_text(rows)})


def json_lines(root, photos, _):
    for split, items in by_split(photos):
        lines = [{"file_name": p.name, "label": p.label, "boxes": [[1, 2]]} for p in items]
        write(root / split, {p.name: p.grey for p in items})
        write(root / split, {"metadata.jsonl": "\n".join(map(json.dumps, lines))})


def one_hot(root, photos, chance):
    classes, kind = sorted({p.label for p in photos}), chance.choice([int, float, bool])
    rows = [(p.name[:-4], p.split, *(kind(p.label == c) for c in classes)) for p in photos]
    write(root, {p.name: p.grey for p in photos})
    write(root, {"truth.csv": csv_text([("image", "set", *classes), *rows])})


def one_parquet_file(root, photos, _):
    greys, labels, splits = zip(*photos, strict=True)
    write_parquet(root / "all.parquet", greys, label=labels, partition=splits)


def parquet_shards(root, photos, _):
    for split, items in by_split(photos):
        for shard in range(2):
            greys, labels, _ = zip(*items[shard::2], strict=True)
            write_parquet(root / f"data/{split}-{shard:05}-of-00002.parquet", greys, label=labels)


WRITERS = [
    *(class_folders, spreadsheet, a_table_for_each_split, a_table_beside_split_folders),
    *(json_lines, one_hot, one_parquet_file, parquet_shards),
]


@pytest.mark.parametrize("seed", range(16))
def test_a_random_dataset_is_the_same_in_every_layout(tmp_path, seed):
    chance = random.Random(seed)
    classes = sorted(chance.sample(NAMES if seed % 2 else range(30), chance.randint(2, 5)))
    splits = [chance.choice(names) for names in SPLIT_NAMES]
    rows = [(str(c), s) for c in classes for s in splits for _ in range(chance.randint(1, 3))]
    chance.shuffle(rows)
    photos = [Photo(grey, *row) for grey, row in enumerate(rows)]
    expected = [[p[:2] for p in photos if p.split == split] for split in splits]
    for writer in WRITERS:
        writer(root := tmp_path / writer.__name__, photos, chance)
        found = load(root)
        assert (examples(found), found.ignored) == (expected, []), writer.__name__
        assert found.class_names == tuple(map(str, classes)), writer.__name__


CLASSES = {"cat/1.png": 1, "cat/2.png": 2, "dog/3.png": 3, "dog/4.png": 4}
PETS = [(1, "cat"), (2, "cat"), (3, "dog"), (4, "dog")]
FLAT = {name.split("/")[1]: grey for name, grey in CLASSES.items()}


def listed(header, *cells):
    rows = ((f"{grey}.png", label, cell) for (grey, label), cell in zip(PETS, cells, strict=True))
    return csv_text([("file", "label", header), *rows])


def under(folder, files):
    return {f"{folder}/{name}": grey for name, grey in files.items()}


@pytest.mark.parametrize(
    "beside",
    [
        {"README.txt": "See 1.png\nand 2.png", "LICENSE": "MIT", "LICENSE.txt": "1.png\n2.png"},
        {"predictions.csv": "file,x\n1.png,a\n2.png,b", "README.md": "![](1.png) ![](2.png)"},
        {"out.csv": "file,label,probability\ncat/1.png,dog,0.6\ncat/2.png,dog,0.7"},
        {"classes.csv": "id,name\n1,cat\n2,dog", "dataset_info.json": '{"names": ["cat"]}'},
        {"cat/1.txt": "0 0.5 0.5 1 1", "cat/2.json": '{"imagePath": "2.png"}'},
        {"labels.csv": listed("note", *"abcd")},
        {"labels.csv": "file,index\ncat/1.png,9\ncat/2.png,9\ndog/3.png,10\ndog/4.png,10"},
        {"runs/a/evaluation.sqlite": "", "runs/a/figures/examples.png": 9},
        {"audit/evaluation.sqlite": "", "audit/images.csv": "file,class\ncat/1.png,dog"},
        {"sample_submission.csv": "file,label\n1.png,dog\n2.png,dog"},
    ],
)
def test_what_lies_beside_class_folders_is_no_nuisance(tmp_path, beside):
    found = load(write(tmp_path, CLASSES | beside))
    assert (examples(found), found.ignored) == ([PETS, [], []], [])


def test_a_runs_own_folder_is_no_data(tmp_path):
    write(tmp_path, CLASSES | {"runs/a/figures/batch.png": 9})
    assert examples(load(tmp_path, workdir=str(tmp_path / "runs/a"))) == [PETS, [], []]


def test_images_are_found_beside_an_earlier_evaluation(tmp_path):
    write(tmp_path, under("pets", CLASSES | {"evaluation.sqlite": ""}))
    assert examples(load(tmp_path / "pets", workdir=str(tmp_path))) == [PETS, [], []]


@pytest.mark.parametrize(
    ("files", "message", "cure", "sizes"),
    [
        (  # These numbers would put a model's classes in another order than the names do.
            CLASSES | {"a.csv": "file,label\ncat/1.png,1\ncat/2.png,1\ndog/3.png,0\ndog/4.png,0"},
            r"a\.csv .* data\.layout=table or data\.layout=folders",
            {"layout": "table"},
            (4, 0, 0),
        ),
        (
            CLASSES | {"mine.csv": listed("note", *"abcd").replace("dog", "wolf")},
            r"mine\.csv .* data\.layout=table or data\.layout=folders",
            {"layout": "table"},
            (4, 0, 0),
        ),
        (
            CLASSES | {"meta/test.txt": "cat/2.png\ndog/4.png"},
            r"test\.txt.* data\.layout=folders",
            {"layout": "folders"},
            (4, 0, 0),
        ),
        (
            CLASSES | {"coco.json": '[{"file": "1.png"}, {"file": "3.png"}]'},
            r"coco\.json .* data\.layout=folders",
            {"layout": "folders"},
            (4, 0, 0),
        ),
        (
            CLASSES | {"meta/test.txt": "cat/2\ndog/4"},
            r"test\.txt",
            {"layout": "folders"},
            (4, 0, 0),
        ),
        (
            CLASSES | {"test.csv": "id,label\nx7,cat"},
            r"test\.csv",
            {"layout": "folders"},
            (4, 0, 0),
        ),
        (
            under("lernen", CLASSES) | under("prüfen", CLASSES),
            r"'lernen' and 'prüfen'.* data\.layout=classes",
            {"layout": "classes"},
            (8, 0, 0),
        ),
        (
            under("images", CLASSES) | {"docs/9.png": 9},
            "one is named 'images'",
            {"layout": "classes"},
            (5, 0, 0),
        ),
        (
            under("images", CLASSES) | {"meta/train.txt": "cat/2\ndog/4"},
            r"train\.txt.* data\.layout=folders",
            {"layout": "folders"},
            (4, 0, 0),
        ),
        (CLASSES | {"Labels.xlsx": "PK"}, r"Labels\.xlsx", {"layout": "folders"}, (4, 0, 0)),
        (CLASSES | {"x.parquet": "PAR1"}, r"x\.parquet", {"layout": "folders"}, (4, 0, 0)),
        (
            {"training/1.png": 1, "valid/2.png": 2, "unlabeled/3.png": 3},
            r"No image .* has a label.* data\.layout=classes",
            {"layout": "classes"},
            (3, 0, 0),
        ),
        (
            FLAT | {"a.csv": listed("is_valid", False, True, False, True)},
            r"'is_valid' .* data\.split_column",
            {"split_column": "is_valid"},
            (2, 0, 2),
        ),
        (
            FLAT | {"a.csv": listed("is_train", 1, 1, 1, 0)},
            r"'is_train' .* data\.split_column",
            {"split_column": "is_train"},
            (3, 0, 1),
        ),
        (
            FLAT | {"a.csv": listed("x", *"abcd"), "splits.json": '{"test": ["1.png", "3.png"]}'},
            r"splits\.json .* data\.layout=table",
            {"layout": "table"},
            (4, 0, 0),
        ),
        (
            FLAT | {"a.csv": "file,a,b,split,fold\n1,1,0,train,0\n2,0,1,train,1\n3,0,1,test,1"},
            "'fold'",
            {"split_column": "split"},
            (2, 0, 1),
        ),
        (FLAT | {"a.csv": listed("Fold", *"0120")}, "'Fold'", {"split_column": "none"}, (4, 0, 0)),
        (
            FLAT | {"a.csv": listed("set", *"ABAB")},
            r"splits 'A', 'B'.* data\.split_column=none",
            {"split_column": "none"},
            (4, 0, 0),
        ),
        (
            FLAT | {"a.csv": listed("split", "train", "train", "test", "test")},
            r"line 4 has the label 'dog'.* data\.literal_labels",
            {"literal_labels": True},
            (2, 0, 2),
        ),
    ],
)
def test_what_is_ambiguous_is_refused_with_the_key_that_settles_it(
    tmp_path, files, message, cure, sizes
):
    with pytest.raises(rv.UserError, match=message):
        load(write(tmp_path, files))
    assert tuple(map(len, examples(load(tmp_path, **cure)))) == sizes


@pytest.mark.parametrize(
    ("files", "named"),
    [
        (under("train", CLASSES) | {"test/9.png": 9}, "test/9.png"),
        (under("pets", CLASSES) | {"scans/9.dcm": "DICM"}, "scans/9.dcm"),
        (under("train", CLASSES) | {"train_extra/cat/9.png": 9}, "train_extra/cat/9.png"),
        (under("train", CLASSES) | {"test/cat/8.png": 8, "new/cat/9.png": 9}, "new/cat/9.png"),
        (FLAT | {"a.csv": listed("split", "train", "trian", "train", "test")}, "line 3"),
        (FLAT | {"a.csv": listed("split", "train", "", "train", "test")}, "line 3"),
        (FLAT | {"a.csv": listed("x", *"abcd"), "9.png": 9}, "9.png"),
        (FLAT | {"train.csv": listed("x", *"abcd"), "old.csv": listed("x", *"abcd")}, "old.csv"),
        *(
            (FLAT | {"a.csv": listed("x", *"abcd").replace("2.png,cat", f"2.png,{no}")}, "line 3")
            for no in (
                *("", "NA", "#N/A", "nan", "NULL", "None", "<NA>", "?", "#REF!"),
                *("N/a", "NAN", "Null", "#¡REF!", "Err:502", "—", ".", "[]"),
            )
        ),
    ],
)
def test_nothing_is_left_out_unless_that_is_asked_for(tmp_path, files, named):
    config = short_config(data__name="folder", data__dir=write(tmp_path, files))
    with pytest.raises(rv.UserError, match=rf": 1, such as \S*,? ?{named} .*data\.skip_files=true"):
        build_data(config)
    config.data.skip_files = True
    assert build_data(config, training=False).dataset.class_names == ("cat", "dog")


def test_spellings_are_one_class_unless_folders_or_the_user_tell_them_apart(tmp_path):
    labels = ["Owl's", "owl’s", "Owl's", "NA", "na"]
    rows = [("file", "label"), *((f"{i}.png", label) for i, label in enumerate(labels))]
    write(tmp_path / "a", {f"{i}.png": i for i in range(5)} | {"a.csv": csv_text(rows)})
    write_parquet(tmp_path / "b/all.parquet", range(5), label=labels)
    write(tmp_path / "c", {f"{label}/{i}.png": i for i, label in enumerate(labels)})
    for found in load(tmp_path / "a"), load(tmp_path / "b"):
        assert found.class_names == ("Owl's", "na")
        assert found.notes == ["'owl’s' counts as \"Owl's\"", "the class 'na' has only one image"]
    for found in load(tmp_path / "a", literal_labels=True), load(tmp_path / "c"):
        assert examples(found)[0] == list(enumerate(labels))


@pytest.mark.parametrize(
    ("holdout", "sizes", "use"),
    [(0.1, (4, 1, 1), "held out"), (0.5, (4, 1, 1), "held out"), (0, (5, 0, 1), "trained on")],
)
def test_a_validation_split_is_held_out_or_else_trained_on(tmp_path, holdout, sizes, use):
    others = {"val/cat/5.png": 5, "test/dog/6.png": 6, "test_hard/dog/7.png": 7}
    write(tmp_path, under("train", CLASSES) | others)
    config = short_config(data__name="folder", data__dir=tmp_path, data__holdout=holdout)
    data = build_data(config)
    assert (len(data.train), len(data.holdout), len(data.test)) == sizes
    assert [int(x[0, 0, 0]) for x, _ in (*data.holdout, *data.test)] == [5, 6][not holdout :]
    plan = describe_reading(config, data.dataset)
    assert f"the validation split of 1 images is {use}" in plan
    assert "the split 'test_hard' is not used" in plan


def test_classes_of_two_images_each_are_split(tmp_path):
    config = short_config(data__name="folder", data__dir=write(tmp_path, CLASSES), data__holdout=0)
    train, _, test = examples(build_data(config).dataset)
    assert [label for _, label in train] == [label for _, label in test] == ["cat", "dog"]


@pytest.mark.parametrize(
    ("header", "usual", "last"),
    [
        ("group", "learn", "test"),
        ("use", "train", "rest"),
        ("train_test", 0, 1),
        ("datasplits", 0, 1),
    ],
)
def test_one_word_of_a_split_in_a_column_is_enough_to_ask(tmp_path, header, usual, last):
    write(tmp_path, FLAT | {"a.csv": listed(header, usual, usual, usual, last)})
    with pytest.raises(rv.UserError, match=f"'{header}' .* looks like a split"):
        load(tmp_path)
    assert examples(load(tmp_path, split_column="none")) == [PETS, [], []]


def test_the_only_column_gives_the_labels_if_it_is_said_to_be_no_split(tmp_path):
    write(tmp_path, {"1.png": 1, "2.png": 2, "a.csv": "file,fold\n1.png,flat\n2.png,deep"})
    assert load(tmp_path, split_column="none").class_names == ("deep", "flat")


@pytest.mark.parametrize(
    ("train", "test"),
    [("pets/train", "pets/test"), ("a/b/train", "a/b/val"), ("seg_train/seg_train", "seg_test/x")],
)
def test_a_folder_that_an_archive_adds_is_no_class(tmp_path, train, test):
    write(tmp_path, under(train, CLASSES) | under(test, {"cat/5.png": 5, "dog/6.png": 6}))
    for training in (True, False):
        assert examples(load(tmp_path, training=training)) == [PETS, [], [(5, "cat"), (6, "dog")]]


def test_such_a_folder_may_hold_classes_or_tables_or_be_declared_a_class(tmp_path):
    assert examples(load(write(tmp_path, under("pets", CLASSES)))) == [PETS, [], []]
    assert load(tmp_path, layout="classes", training=False).class_names == ("pets",)
    tables = {f"data/{s}/metadata.csv": listed("x", *"abcd") for s in ("train", "test")}
    write(tmp_path / "hub", under("data/train", FLAT) | under("data/test", FLAT) | tables)
    assert examples(load(tmp_path / "hub")) == [PETS, [], PETS]
