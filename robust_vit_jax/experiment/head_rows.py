"""Finds the logit of each of a dataset's classes in a pretrained model, or what to ask."""

from collections.abc import Sequence

from robust_vit_jax.data.dataset import Dataset
from robust_vit_jax.data.labels import find_classes
from robust_vit_jax.errors import UserError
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


def whole_head(
    dataset: Dataset, order: str, names: Sequence[str], named: bool
) -> Sequence[int | None] | Untold:
    """Returns the rows of a head that has just the dataset's classes, or none for a backbone's."""
    rows, count = head_rows(dataset, order, True, names, named), len(dataset.class_names)
    if isinstance(rows, Untold) or (None not in rows and len(names) == count):
        return rows
    # ImageNet's head, or the one logit of a run without labels, is not the user's own.
    if len(names) == 1 or (len(names) >= 1000 and 2 * list(rows).count(None) > count):
        return [None] * count
    if len(names) == count:
        return head_rows(dataset, order, False, names, named)
    raise UserError(
        f"The model has {len(names):,} classes and the images have {count:,}, so the result could "
        "not replace it. Give images of just its classes, or set model.new_head=true to use it as "
        "a backbone for these."
    )
