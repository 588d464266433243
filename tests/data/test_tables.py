"""Labels from a CSV file or from parquet files give what the same images in class folders give."""

import io
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import robust_vit_jax as rv
from robust_vit_jax.data.sources import load_dataset

CLASSES = ("cat", "café, noir")
FILES = {f"{index:02}.png": CLASSES[index % 2] for index in range(10)}
CLEAN = "file,label\n" + "".join(f'{name},"{label}"\n' for name, label in FILES.items())


def png(grey):
    Image.new("RGB", (4, 4), (grey,) * 3).save(data := io.BytesIO(), "PNG")
    return data.getvalue()


@pytest.fixture
def photos(tmp_path):
    """A flat folder in which each image's grey is its number."""
    (tmp_path / "photos").mkdir()
    for index, name in enumerate(FILES):
        (tmp_path / "photos" / name).write_bytes(png(index))
    return tmp_path / "photos"


def load(path, **options):
    return load_dataset("folder", str(path), 0, **options)


def examples(dataset):
    """Each split's greys and class names."""
    splits = (map(split.read, split.indices) for split in (dataset.train, dataset.test))
    return [[(int(x[0, 0, 0]), dataset.class_names[y]) for x, y in split] for split in splits]


def lines(template, names=FILES):
    return "".join(template.format(n, FILES[n], n[:2], i) + "\n" for i, n in enumerate(names))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r"),
        lines("{0};{1}"),
        "sep=;\nMy photos;;\n;;\nLabel;Datei;\n" + lines("{1} ; {0};", reversed(FILES)) + ";;\n",
        "\tid\tnote\tClass\n" + lines("{3}\t{2}\tseen\t{1}"),
        "path,label\n" + lines('.\\{0},"{1}"').replace(".png", ".PNG"),
        CLEAN.replace('00.png,"cat"', '00.png,"Cat"') + "02.png,cat\n",
    ],
)
def test_a_table_as_people_save_it_gives_the_dataset_of_class_folders(photos, tmp_path, text):
    for name, label in FILES.items():
        (tmp_path / "classes" / label).mkdir(parents=True, exist_ok=True)
        (tmp_path / "classes" / label / name).symlink_to(photos / name)
    (photos / "labels.csv").write_text(CLEAN)
    clean = load(photos).fingerprint
    (photos / "labels.csv").write_bytes(text.encode())
    for path in (photos, photos / "labels.csv"):
        assert examples(load(path)) == examples(load(tmp_path / "classes"))
        assert load(path).fingerprint == clean


@pytest.mark.parametrize(
    ("row", "doubtful"),
    [("# Checked twice", False), ("#7.png,cat", True), ("# gone.PNG,cat", True)],
)
def test_a_comment_that_may_be_a_missing_image_counts_as_ignored(photos, row, doubtful):
    (photos / "labels.csv").write_text(CLEAN)
    clean = examples(load(photos))
    (photos / "labels.csv").write_text(f"{CLEAN}{row}\n{row}\n")
    assert examples(load(photos)) == clean
    assert sum("line 12" in name for name in load(photos).ignored) == doubtful


def test_a_table_may_name_the_splits_and_leave_images_out(photos):
    rows = "00.png,a,train\n01.png,b,Train\n02.png,b,val\n"
    (photos / "list.csv").write_text(f"image,kind,split\n{rows}")
    before = load(photos)
    assert examples(before) == [[(0, "a"), (1, "b")], [(2, "b")]]
    assert (len(before.ignored), before.sampled_test) == (7, False)
    (photos / "list.csv").write_text(f"image,kind,split\n{rows.replace(',a,', ',aa,')}")
    assert load(photos).fingerprint != before.fingerprint


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("00.png", "gone.png"), "line 2: 'gone.png' is no image"),
        (CLEAN + "04.png,\n", "line 12: '04.png' has no label"),
        ("file,Class\n" + lines("{0},"), "The column 'class' of .* is empty"),
        (CLEAN + "04.png,dog\n", "another label or split on line 6"),
        (
            "file,who,what\n" + lines("{0},me,{3}"),
            "it has 'file', 'who', 'what'.* data.label_column",
        ),
        (CLEAN + "04.png,#N/A\n", "line 12: '04.png' has no label"),
        (CLEAN.replace('"', ""), "line 3: '01.png' has more cells than the header"),
        ("file,label\n" + lines("{0},{3}").replace(",5", ',"5'), "stray quote"),
        ("id,label\n77,cat\n" + lines("{2},cat"), "line 2: '77' is no image"),
        ("a,b,label\n00,01,cat\n01,00,dog\n", "Two columns"),
        ("a,b\nc,d\n", "No column of .* names images"),
        (CLEAN.encode("cp1252"), "Save it as CSV UTF-8"),
    ],
)
def test_a_faulty_table_is_refused_with_the_cause(photos, text, message):
    (photos / "labels.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(rv.UserError, match=message):
        load(photos)


def test_a_row_number_is_not_taken_for_a_file_nor_a_split_for_a_class(tmp_path):
    for split in ("train", "test"):
        (tmp_path / split).mkdir()
        for index in range(6):
            (tmp_path / split / f"{index}.png").write_bytes(png(index + 100 * (split == "test")))
    rows = "".join(f"{row},{5 - row},{(5 - row) // 3}.0\n" for row in range(6))
    (tmp_path / "train.csv").write_text(f",id,label\n{rows}")
    with pytest.raises(rv.UserError, match=r"look like splits.* such as .*train\.csv"):
        load(tmp_path)
    train, test = examples(load(tmp_path / "train.csv"))
    assert sorted(train + test) == [(index, str(index // 3)) for index in range(6)]


def write_parquet(file, greys, names=("one", "zero"), **labels):
    """Writes what the library `datasets` writes for the features Image and ClassLabel."""
    table = pa.table({"img": [{"bytes": png(grey), "path": None} for grey in greys], **labels})
    features = {column: {"names": names, "_type": "ClassLabel"} for column in labels if names}
    info = {"info": {"features": {"img": {"_type": "Image"}, **features}}}
    file.parent.mkdir(exist_ok=True)
    table = table.replace_schema_metadata({"huggingface": json.dumps(info)})
    pq.write_table(table, file, row_group_size=2)


def test_the_hubs_parquet_files_give_their_splits_and_class_names(tmp_path):
    (tmp_path / "README.md").write_text("A dataset card")
    (tmp_path / "classes.csv").write_text("one,zero")
    (tmp_path / "assets").mkdir()
    (tmp_path / "assets/sample.png").write_bytes(png(0))
    write_parquet(tmp_path / "data/extra-00000-of-00001.parquet", [9], label=[1])
    write_parquet(tmp_path / "data/train-00000-of-00002.parquet", [1, 2, 3], label=[0, 1, 0])
    write_parquet(tmp_path / "data/train-00001-of-00002.parquet", [4], label=[1])
    write_parquet(tmp_path / "data/validation-00000-of-00001.parquet", [5], label=[1])
    write_parquet(tmp_path / "data/test-00000-of-00001.parquet", [6], label=[-1])
    expected = [[(1, "one"), (2, "zero"), (3, "one"), (4, "zero")], [(5, "zero")]]
    assert examples(load(tmp_path)) == examples(load(tmp_path, training=False)) == expected
    assert load(tmp_path).train.name(3) == "train-00001-of-00002.parquet/0"

    write_parquet(tmp_path / "data/validation-00000-of-00001.parquet", [7, 8], label=[0, 0])
    assert examples(load(tmp_path))[1] == [(7, "one"), (8, "one")]
    write_parquet(tmp_path / "data/test-00000-of-00001.parquet", [6])
    assert examples(load(tmp_path))[1] == [(7, "one"), (8, "one")]
    write_parquet(tmp_path / "data/test-00000-of-00001.parquet", [6], ("zero", "one"), label=[0])
    with pytest.raises(rv.UserError, match="number their classes differently"):
        load(tmp_path)


@pytest.mark.parametrize("labels", [["b", "a"] * 5, [10, 9] * 5])
def test_one_parquet_file_with_plain_labels_gives_up_a_fifth(tmp_path, labels):
    write_parquet(tmp_path / "all.parquet", range(10), (), label=labels)
    train, test = examples(dataset := load(tmp_path / "all.parquet"))
    assert (len(test), dataset.class_names) == (2, (str(labels[1]), str(labels[0])))
    assert sorted(train + test) == list(enumerate(map(str, labels)))


def test_faulty_parquet_files_are_refused_with_the_cause(tmp_path):
    file = tmp_path / "train.parquet"
    write_parquet(file, range(5), fine=[0, 1, 0, 1, 2], coarse=[0] * 5)
    with pytest.raises(rv.UserError, match=r"'fine', 'coarse'\. Set data\.label_column"):
        load(tmp_path)
    with pytest.raises(rv.UserError, match="has the label 2, which is no class"):
        load(tmp_path, label_column="fine")
    assert len(load(tmp_path, label_column="coarse").train) == 4
    write_parquet(file, range(4), label=[0, 1, 0, 1])
    with pytest.raises(rv.UserError, match="leaves 0 images to test"):
        load(tmp_path)
    file.write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(rv.UserError, match="Git LFS"):
        load(tmp_path)
