"""The type of an evaluation's report, and the parser of the `report.json` of any release."""

import json
import math
import typing
from typing import Any, NotRequired, TypedDict, cast

FORMAT_VERSION = 1
REPORT_JSON, REPORT_MARKDOWN = "report.json", "report.md"


class Estimate(TypedDict):
    """An accuracy and the bounds of its 95% confidence interval, in percent."""

    accuracy: float
    interval: list[float]


class CurvePoint(Estimate):
    """The accuracy at one radius in the worst case, and under each of the `attacks`."""

    eps: float
    attacks: NotRequired[dict[str, float]]


class Passes(TypedDict):
    """The number of times that an attack passed an image through the model, in each direction."""

    forward: int
    backward: int


_ClassSize = TypedDict("_ClassSize", {"class": str, "examples": int})


class ClassResult(_ClassSize, total=False):
    accuracy: dict[str, float]
    worst_case: float


class ThreatFacts(TypedDict):
    norm: str
    eps: float


class CheckpointFacts(TypedDict):
    """The weights that were evaluated. `kind` is `best`, `last` or `pretrained`."""

    kind: str
    step: NotRequired[int]
    epoch: NotRequired[int]


class TrainingFacts(TypedDict):
    unfinished: bool
    precisions: list[str]
    images: NotRequired[int]
    accuracy: NotRequired[float]
    threat: NotRequired[ThreatFacts]


_FailedFile = TypedDict("_FailedFile", {"file": str, "class": str})


class Failure(_FailedFile):
    """A test image that is not robust, with its clean prediction and the attack that broke it."""

    prediction: str
    attack: str


class ModelFacts(TypedDict):
    name: str
    parameters: int
    pretrained: str
    digest: NotRequired[str]


class DataFacts(TypedDict):
    name: str
    dir: str
    subset: str
    extra_images: bool
    test_examples: int
    preprocessing: NotRequired[str]


class Origins(TypedDict, total=False):
    """The fields of a report that say where its model and its images come from.

    The report on a plain function has none of them.
    """

    checkpoint: CheckpointFacts
    method: str | None
    training: TrainingFacts | None
    tested_training_images: int | None
    model: ModelFacts
    data: DataFacts


class Report(Origins):
    """The contents of `report.json`, with accuracies in percent.

    Reports of early releases lack the optional fields.
    """

    format_version: int
    examples: int
    accuracy: dict[str, float]
    intervals: dict[str, list[float]]
    worst_case: NotRequired[Estimate]
    stages: dict[str, dict[str, float]]
    per_class: list[ClassResult]
    curve: list[CurvePoint]
    threat: ThreatFacts
    step_size: float
    seed: int
    precision: NotRequired[str]
    passes: NotRequired[dict[str, Passes | None]]
    target_success: NotRequired[dict[str, float]]
    source: NotRequired[str]
    verdict: NotRequired[str]
    failures: NotRequired[list[Failure]]
    flags: NotRequired[list[str]]
    warnings: list[str]
    versions: dict[str, str]


def parse_report(contents: bytes) -> Report:
    """Reads `report.json`, and fills in what early releases left out.

    Raises:
        ValueError: if it is not a report that this release can read. The message says why.
    """
    stored = json.loads(contents)
    _check_type(stored, dict[str, object], "it")
    if stored.get("format_version") not in range(FORMAT_VERSION + 1):
        raise ValueError("its format is newer, or unknown")
    report: Any = {"intervals": {}, "stages": {}, "per_class": [], "curve": [], **stored}
    if isinstance(report.get("data"), dict):
        report["data"] = {"subset": "", "extra_images": False, **report["data"]}
        # In a report without the field `training`, only this warning marks an unfinished run.
        unfinished = "'Training is unfinished" in str(report.get("warnings"))
        report.setdefault("training", {"unfinished": unfinished, "precisions": []})
    _check_type(report, Report, "it")
    if "natural" not in report["accuracy"] or max(report["accuracy"].values()) > 100:
        raise ValueError("an accuracy is missing, or not a percentage")
    return cast(Report, report)


def _check_type(value: Any, kind: Any, name: str) -> None:
    """Raises a ValueError unless a JSON value has that type. A float must be finite and ≥ 0."""
    outer, inner = typing.get_origin(kind) or kind, typing.get_args(kind)
    if type(None) in inner:
        return None if value is None else _check_type(value, inner[0], name)
    is_record = typing.is_typeddict(kind)
    expected: Any = dict if is_record else (int, float) if kind is float else outer
    if not isinstance(value, expected):
        raise ValueError(f"{name} has the wrong type")
    if kind is float and not 0 <= value < math.inf:
        raise ValueError(f"{name} is {value}")
    if is_record:
        for field, field_kind in typing.get_type_hints(kind).items():
            if field in value:
                _check_type(value[field], field_kind, field)
            elif field in kind.__required_keys__:
                raise ValueError(f"{name} lacks {field!r}")
    for item in (value.values() if outer is dict else value) if inner else ():
        _check_type(item, inner[-1], name)
