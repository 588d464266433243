"""Finds the logit of each of a dataset's classes in a pretrained model, or what to ask."""

from collections.abc import Sequence

from robust_vit_jax.data.dataset import Dataset
from robust_vit_jax.data.labels import find_classes
from robust_vit_jax.models.family import Untold


def head_rows(
    dataset: Dataset, order: str, training: bool, names: Sequence[str], named: bool
) -> Sequence[int | None] | Untold:
    """Returns the row of a pretrained head for each of the dataset's classes, or what to ask.

    `order` is `data.classes`. Only for `training` may a class have no row.
    """
    rows, count = find_classes(dataset, names, named, order), len(dataset.class_names)
    file = f"a file with the dataset's name for each of its {len(names):,} logits"
    if len(names) == count:
        file = f"sorted (torchvision's order), natural (timm's, and that of numbers), or {file}"
    if rows is None:
        cure = "; or set model.new_head=true" if training else ""
        return Untold("in which order it has these classes", file + cure)
    if None in rows and not training:
        question = f"which of its logits is for {dataset.class_names[rows.index(None)]!r}"
        own = f", such as {names[0]!r}" if named else ""
        sizes = f"it has {len(names):,} classes{own}, and the images have {count:,}"
        return Untold(f"{question} ({sizes})", file)
    return rows
