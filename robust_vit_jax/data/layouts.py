"""Tells the layout of the user's files by what is among them, and has its reader list the rows."""

import dataclasses
from pathlib import Path, PurePosixPath

from robust_vit_jax.data.documents import find_tables, is_paperwork
from robust_vit_jax.data.folder import holds_splits, read_folders, wrapper
from robust_vit_jax.data.label_table import read_tables
from robust_vit_jax.data.labels import caseless
from robust_vit_jax.data.listing import TABLES, Listing, list_files
from robust_vit_jax.data.split_names import TRAIN, file_split, role
from robust_vit_jax.data.table import Reading, Table
from robust_vit_jax.errors import UserError
from robust_vit_jax.text import printable


def read_files(directory: str, reading: Reading) -> Table:
    """Lists the rows of `data.dir`: a folder in any layout, a table or a parquet file."""
    if "://" in directory:
        raise UserError(
            f"An image folder must be local, and {directory} is not. Copy it to a disk, or mount "
            "the bucket with gcsfuse."
        )
    path = Path(directory).expanduser()
    if not path.exists():
        raise UserError(f"{path} does not exist. Set data.dir to the folder of your images.")
    if path.is_dir():
        return _read_folder(list_files(path, reading.workdir), reading)
    if path.suffix.lower() == ".parquet":
        return _read_parquet({path: ""}, reading)
    if path.suffix.lower() in (*TABLES, ".txt"):
        return read_tables(list_files(path.parent, reading.workdir), {path.name: ""}, reading)
    raise UserError(
        f"{path} is not a folder, a CSV file or a parquet file. Set data.dir to one of those; "
        "unpack an archive first."
    )


def _read_folder(listing: Listing, reading: Reading) -> Table:
    """Reads the layout that `data.layout` names, or else the only one that the folder allows."""
    root, layout = listing.root, reading.layout
    if layout in ("folders", "classes"):
        return _read_subfolders(listing, reading)
    shards = [name for name in listing.others if name.lower().endswith(".parquet")]
    tables, unread = ([], []) if layout == "parquet" else find_tables(listing)
    classes = layout == "auto" and _has_class_folders(listing)
    if not (tables or shards or classes):  # The reader of such a table can say what is wrong.
        tables = [
            n for n in listing.documents if n.lower().endswith(TABLES) and not is_paperwork(n)
        ]
    if layout != "auto" and not (tables if layout == "table" else shards):
        raise UserError(f"{root} has no {layout} file. Correct data.dir or data.layout.")
    if shards and layout != "table":
        if tables or classes:
            raise _two_layouts(root, shards[0], "parquet", "table" if tables else "folders")
        table = _read_parquet({root / name: file_split(name) for name in shards}, reading)
        beside = [f"the {len(listing.images):,} pictures beside the parquet files are not used"]
        return dataclasses.replace(table, notes=[*table.notes, *(beside if listing.images else ())])
    if unread and layout == "auto":
        raise UserError(
            f"{printable(str(root / unread[0]))} may hold labels or splits, and is not read. Save "
            f"it as CSV, or set data.layout={'table' if tables else 'folders'} to go without it."
        )
    if not tables:
        return _read_subfolders(listing, reading)
    try:
        table = _read_tables(listing, tables, reading)
    except UserError as error:
        if not (classes or wrapper(listing.images)):
            raise
        raise UserError(f"{error} To go by the folders alone, set data.layout=folders.") from error
    if classes and not _agrees_with_folders(table):
        if not (named := _named_by_folders(table)):
            raise _two_layouts(root, tables[0], "table", "folders")
        return named
    return table


def _read_subfolders(listing: Listing, reading: Reading) -> Table:
    """Reads folders of classes or splits, or the one folder that an archive put around them."""
    inner = "" if reading.layout == "classes" else wrapper(listing.images)
    if not inner or holds_splits(listing.root):
        return read_folders(listing, reading)
    table = _read_folder(list_files(listing.root / inner, reading.workdir), reading)
    beside = (name for name in listing.others if "/" in name and not name.startswith(inner))
    unused = [*table.unused, *(f"{listing.root / name} (it is no image)" for name in beside)]
    notes = [f"the images are those in {inner!r}", *table.notes]
    return dataclasses.replace(table, unused=unused, notes=notes)


def _two_layouts(root: Path, file: str, first: str, second: str) -> UserError:
    other = "a table" if second == "table" else "folders that may be classes"
    return UserError(
        f"{root} has both {printable(file)} and {other}. Say which gives the labels, with "
        f"data.layout={first} or data.layout={second}."
    )


def _has_class_folders(listing: Listing) -> bool:
    depth = int(holds_splits(listing.root))
    paths = (name.split("/") for name in listing.images)
    folders = (path[depth] for path in paths if len(path) > depth + 1)
    first = next(folders, None)
    return any(folder != first for folder in folders)


def _agrees_with_folders(table: Table) -> bool:
    """Returns whether each image lies in a folder that has the name of its label."""
    return all(
        part.name and caseless(str(label)) in caseless(part.name(row)).split("/")[:-1]
        for part in table.parts
        for row, label in enumerate(part.labels or ())
    )


def _named_by_folders(table: Table) -> Table | None:
    """Gives the classes their folders' names, if the table only numbers those in their order."""
    parts, pairs = [], set[tuple[str, str]]()
    for part in table.parts:
        assert part.name
        labels = [str(label) for label in part.labels or ()]
        folders = [PurePosixPath(part.name(row)).parent.name for row in range(len(labels))]
        pairs.update(zip(labels, folders, strict=True))
        parts.append(part._replace(labels=folders))
    if not all(label.isdecimal() and folder for label, folder in pairs):
        return None
    in_order = [folder for _, folder in sorted(pairs, key=lambda pair: int(pair[0]))]
    if in_order != sorted(set(in_order)) or len({int(label) for label, _ in pairs}) < len(pairs):
        return None
    if any(folder.isdecimal() or role(folder) for folder in in_order):
        return None
    note = "the classes have the names of their folders, which the table numbers"
    return dataclasses.replace(table, parts=parts, notes=[*table.notes, note])


def _read_tables(listing: Listing, names: list[str], reading: Reading) -> Table:
    """Reads the one table, or that of each split. Any other table is reported as unused."""
    tables = {name: file_split(name) for name in names}
    if TRAIN in map(role, tables.values()):
        tables = {name: split for name, split in tables.items() if split}
    by_role: dict[str, str] = {}
    for name, split in tables.items():
        if (other := by_role.setdefault(role(split) or TRAIN, name)) != name:
            raise UserError(
                f"{listing.root} has both {printable(other)} and {printable(name)}. Set data.dir "
                "to one of them."
            )
    table = read_tables(listing, tables, reading)
    unused = [f"{listing.root / n} (its name gives no split)" for n in names if n not in tables]
    return dataclasses.replace(table, unused=[*unused, *table.unused])


def _read_parquet(files: dict[Path, str], reading: Reading) -> Table:
    from robust_vit_jax.data.parquet import read_parquet  # PyArrow is slow to import.

    folders: dict[str, Path] = {}
    for file, split in files.items():
        if (other := folders.setdefault(split, file.parent)) != file.parent:
            both = printable(f"{other} and {file.parent}")
            raise UserError(f"{both} hold two datasets. Set data.dir to one.")
    return read_parquet(dict(sorted(files.items())), reading)
