"""The type of an evaluation's report, and the parser of `report.json`."""

import json
import sys
from typing import Annotated, NotRequired, TypedDict

import msgspec

from robust_vit_jax.evaluation.report_upgrade import upgrade

REPORT_JSON, REPORT_MARKDOWN, REPORT_HTML = "report.json", "report.md", "report.html"

Percent = Annotated[float, msgspec.Meta(ge=0, le=100)]
Interval = Annotated[list[Percent], msgspec.Meta(min_length=2, max_length=2)]
Length = Annotated[float, msgspec.Meta(ge=0, le=sys.float_info.max)]


class Estimate(TypedDict):
    """An accuracy and the bounds of its 95% confidence interval."""

    accuracy: Percent
    interval: Interval


class CurvePoint(Estimate):
    """The accuracy at one radius in the worst case, and under each of the `attacks`."""

    eps: Length
    attacks: dict[str, Percent]


class Passes(TypedDict):
    """The number of times that an attack passed an image through the model, in each direction."""

    forward: int
    backward: int


_ClassSize = TypedDict("_ClassSize", {"class": str, "examples": int})


class ClassResult(_ClassSize):
    accuracy: dict[str, Percent]
    worst_case: Percent
    median_radius: NotRequired[Length | None]


class Steps(TypedDict):
    """The accuracy at increasing radii. Up to the next radius, it is no higher."""

    eps: list[Length]
    accuracy: list[Percent]


# The number of images of a class whose nearest adversarial example is taken for another class.
Confusion = TypedDict("Confusion", {"class": str, "adversarial_class": str, "count": int})


class Radii(TypedDict):
    """The radii at which the images that are classified correctly were broken.

    The `median` is None if half of them are unbroken, and 0 if there is no such image. In its 95%
    `interval` too, None stands for infinity.
    """

    median: Length | None
    interval: Annotated[list[Length | None], msgspec.Meta(min_length=2, max_length=2)]
    curve: Steps
    confusions: list[Confusion]


class Change(TypedDict):
    """A difference in percentage points, or a ratio of median radii, with its 95% interval."""

    value: float
    interval: Annotated[list[float], msgspec.Meta(min_length=2, max_length=2)]


class Before(TypedDict):
    """The figures of the model that training started from, and how training has changed them."""

    accuracy: dict[str, Percent]
    worst_case: Estimate
    per_class: list[ClassResult]
    curve: list[CurvePoint]
    radii: NotRequired[Radii]
    changes: dict[str, Change]


class ThreatFacts(TypedDict):
    norm: str
    eps: Length


class FurtherThreat(ThreatFacts):
    """The accuracy under another threat model than the report's own: by attack, and at worst."""

    accuracy: dict[str, Percent]
    worst_case: Estimate


class CheckpointFacts(TypedDict):
    """The weights that were evaluated. `kind` is `best`, `last` or `pretrained`."""

    kind: str
    step: NotRequired[int]
    epoch: NotRequired[int]


class Budget(TypedDict):
    """How `max_drop` chose the model: the `share` of the training's change to the weights that it
    kept, and the natural accuracy on the held-out `images`."""

    points: Percent
    met: bool
    share: float
    images: int
    before: Percent
    after: Percent


class TrainingFacts(TypedDict):
    unfinished: bool
    precisions: list[str]
    images: NotRequired[int]
    accuracy: NotRequired[float]
    probe: NotRequired[bool]
    budget: NotRequired[Budget]
    threat: ThreatFacts


_FailedFile = TypedDict("_FailedFile", {"file": str, "class": str})


class Failure(_FailedFile):
    """A test image that is not robust, with its clean prediction and the attack that broke it."""

    prediction: str
    attack: str


class ModelFacts(TypedDict):
    name: str
    parameters: int
    pretrained: str
    digest: str
    normalization: NotRequired[dict[str, list[float]]]


class DataFacts(TypedDict):
    name: str
    dir: str
    subset: str
    extra_images: bool
    test_examples: int
    preprocessing: str


class Origins(TypedDict, total=False):
    """The fields of a report that say where its model and its images come from.

    The report on a plain function has none of them, but for the `images_path` that it was given.
    """

    checkpoint: CheckpointFacts
    method: str | None
    training: TrainingFacts | None
    tested_training_images: int | None
    model: ModelFacts
    data: DataFacts
    images_path: str


class Versions(TypedDict):
    robust_vit_jax: str
    jax: str
    flax: str
    device: str


class Report(Origins):
    """The contents of `report.json`.

    Only an aimed evaluation has `target_success`, only a transferred one has `source`, and only
    one of named files has `failures`. With further `threats`, `union` is the accuracy on the images
    that survive them all, and `threat` too. Only a search for each image's radius gives `radii`,
    and a `median_radius` for each class. Only `eval.before` gives `before`.
    """

    format_version: int
    examples: int
    image_shape: NotRequired[list[int]]
    images_digest: NotRequired[str]
    accuracy: dict[str, Percent]
    intervals: dict[str, Interval]
    worst_case: Estimate
    stages: dict[str, dict[str, Percent]]
    per_class: list[ClassResult]
    curve: list[CurvePoint]
    radii: NotRequired[Radii]
    before: NotRequired[Before]
    threat: ThreatFacts
    threats: NotRequired[list[FurtherThreat]]
    union: NotRequired[Estimate]
    step_size: Length
    seed: int
    precision: str
    passes: dict[str, Passes | None]
    target_success: NotRequired[dict[str, Percent]]
    source: NotRequired[str]
    verdict: str
    failures: NotRequired[list[Failure]]
    flags: list[str]
    warnings: list[str]
    versions: Versions


def is_attacked(report: Report) -> bool:
    return len(report["accuracy"]) > 1


def parse_report(contents: bytes) -> Report:
    """Reads the `report.json` of this release or an earlier one, and checks each field.

    Raises:
        ValueError: if it is not a report that this release can read. The message says why.
    """
    try:
        report = msgspec.convert(upgrade(json.loads(contents)), Report)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from error
    except (ArithmeticError, AttributeError, LookupError, TypeError) as error:
        # The upgrade reads some fields before they have been checked.
        raise ValueError(f"a field is missing or has the wrong type: {error}") from error
    if "natural" not in report["accuracy"]:
        raise ValueError("it lacks the natural accuracy")
    return report
