import pytest

from robust_vit_jax.evaluation.verdict import verdict

THREAT = {"norm": "linf", "eps": 4 / 255}
TRAINING = {"unfinished": False, "images": 320, "accuracy": 30.0, "threat": THREAT}
UNBALANCED = [{"examples": 360, "worst_case": 86}, {"examples": 40, "worst_case": 74}]


def report(robust, low, attack="autoattack", training=None, **changes):
    return {
        "examples": 400,
        "accuracy": {"natural": 76.0, attack: robust},
        "worst_case": {"accuracy": robust, "interval": [low, 100]},
        "per_class": [{"examples": count, "worst_case": robust} for count in (100, 120, 90, 90)],
        "threat": THREAT,
        "method": "at",
        "warnings": [],
        "training": TRAINING | (training or {}),
        "model": {"name": "resnet18", "pretrained": "some/weights"},
    } | changes


@pytest.mark.parametrize(
    ("given", "start", "advice"),
    [
        (report(42, 37), "The model is more robust", "would give 30.0%."),
        (report(42, 37, "pgd20"), "Under these attacks", "autoattack_adaptive."),
        (report(42, 37, flags=["square"]), "The model seems robust", "see the warnings"),
        (report(42, 37, tested_training_images=3), "The model seems robust", "see the warnings"),
        (report(42, 37, source="other"), "Aimed or transferred", "cannot show"),
        (report(32, 28), "The model is not clearly robust", "test on more images"),
        (report(30, 26), "The model is not robust", "has not learnt enough"),
        (report(42, 37, warnings=["A guess."]), "The model is more robust", "Read the warnings"),
        (
            report(85, 81, per_class=UNBALANCED),
            "The model is not robust",
            "keeps 80.0%, and guessing 50",
        ),
        (
            report(10, 7, training={"accuracy": 90}, accuracy={"natural": 25, "pgd20": 10}),
            "The model is not robust",
            "Check their labels",
        ),
        (report(10, 7, training={"accuracy": 90}), "The model is not robust", "90% of its 320"),
        (report(10, 7, training={"accuracy": 90}), "The model is not robust", "configs/photos.py"),
        (
            report(10, 7, training={"accuracy": 90}, model={"name": "dinov2_small"}),
            "The model is not robust",
            "more images, a larger pretrained model,",
        ),
        (report(10, 7, training={"unfinished": True}), "The model is not robust", "unfinished"),
        (report(0, 0, method="natural"), "The model is not robust", "method=at"),
        (report(10, 7, model={"pretrained": ""}), "The model is not robust", "from scratch"),
        (
            report(1, 0, threat={"norm": "l2", "eps": 1}),
            "The model is not",
            "against linf ε = 4/255",
        ),
        (report(76, 70, accuracy={"natural": 76}), "Robustness was not tested", "76.0%"),
    ],
)
def test_the_verdict_compares_with_guessing_and_names_a_cause(given, start, advice):
    assert verdict(given).startswith(start)
    assert advice in verdict(given)
