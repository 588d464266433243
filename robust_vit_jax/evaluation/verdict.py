"""Says in plain words whether a report shows a robust model and, if not, what to try."""

import statistics

from robust_vit_jax.evaluation.report import Report
from robust_vit_jax.text import format_length

_STRONG_ATTACKS = {"autoattack", "autoattack_adaptive", "autoattack_plus", "autoattack_rand"}
_CLEAR_GAP = 20  # This is in points of accuracy.


def verdict(report: Report) -> str:
    """Returns a short paragraph that compares the accuracies with always guessing one class.

    No attack can lower the accuracy of that guess, so a robust model has to beat it.
    """
    natural, worst = report["accuracy"]["natural"], report.get("worst_case")
    if not (worst and report["per_class"]):  # Reports of early releases lack these.
        return ""
    guess = 100 * max(row["examples"] for row in report["per_class"]) / report["examples"]
    clean = f"It classifies {natural:.1f}% of the {report['examples']:,} test images correctly"
    baseline = f"Always guessing the commonest class would give {guess:.1f}%."
    if len(report["accuracy"]) == 1:
        return f"Robustness was not tested. {clean}. {baseline}"
    threat = f"{report['threat']['norm']} ε = {format_length(report['threat']['eps'])}"
    figures = f"{clean}, and {worst['accuracy']:.1f}% under attack at {threat}. {baseline}"
    if "target_success" in report or "source" in report:
        return f"Aimed or transferred attacks cannot show that a model is robust. {figures}"
    if len(report["per_class"]) == 1:
        return f"The test images are of one class, so guessing it cannot be beaten. {clean}."
    if worst["accuracy"] <= guess:
        return f"The model is not robust. {figures} {_advice(report, guess)}"
    if worst["interval"][0] <= guess:
        more = "The lead over guessing is within the noise, so test on more images."
        return f"The model is not clearly robust. {figures} {more} {_advice(report, guess)}"
    if report.get("flags") or report.get("tested_training_images"):
        return f"The model seems robust, but see the warnings before you trust that. {figures}"
    figures += " Read the warnings before you rely on that." * bool(report["warnings"])
    if _STRONG_ATTACKS.isdisjoint(report["accuracy"]):
        confirm = "Weak attacks flatter a model, so also run autoattack or autoattack_adaptive."
        return f"Under these attacks, the model is more robust than guessing. {figures} {confirm}"
    return f"The model is more robust than guessing. {figures}"


def _advice(report: Report, guess: float) -> str:
    """Returns the likeliest reason why the model is not robust, and what to try."""
    training, threat = report.get("training"), report["threat"]
    rows = report["per_class"]
    balanced, even = statistics.fmean(row["worst_case"] for row in rows), 100 / len(rows)
    if min(balanced, guess) > even + _CLEAR_GAP / 2:
        return (
            "The classes are unbalanced, though, which favours guessing: averaged over the classes "
            f"it keeps {balanced:.1f}%, and guessing {even:.1f}%. Judge it class by class."
        )
    if not training:
        return "If it was not trained against this threat, train it so; otherwise try a smaller ε."
    if training["unfinished"]:
        return "Its training is unfinished. Run the training command again to finish it."
    if str(report["method"]).startswith("natural"):
        return "It was trained without an attack. Train it with method=at."
    trained = training.get("threat", threat)
    if trained["norm"] != threat["norm"] or trained["eps"] < threat["eps"]:
        return (
            f"It was trained against {trained['norm']} ε = {format_length(trained['eps'])}. Train "
            "it against the threat that you test."
        )
    fit = training.get("accuracy", 0)
    if (
        fit > report["worst_case"]["accuracy"] + _CLEAR_GAP
        and report["accuracy"]["natural"] <= guess
    ):
        return (
            "It fitted its training images, but does no better than guessing on these even without "
            "an attack. Check their labels, and that they resemble the training images."
        )
    if fit > max(report["worst_case"]["accuracy"] + _CLEAR_GAP, guess):
        images = f" {training['images']:,}" if "images" in training else ""
        start = "the pretrained DINOv2 of configs/photos.py"
        if report["model"]["name"].startswith("dinov2"):
            start = "a larger pretrained model"
        return (
            f"It withstood its training attack on {fit:.0f}% of its{images} training images, so it "
            f"has probably overfitted to them, or to that attack. Try more images, {start}, fewer "
            "epochs, or a training attack with more steps."
        )
    if not report["model"]["pretrained"]:
        return (
            "It was trained from scratch, which takes tens of thousands of images. Set "
            "model.pretrained, or lower threat.eps."
        )
    return (
        "It does little better on its training images, so it has not learnt enough. Try more "
        "epochs, a lower optimizer.lr, warmup.eps_epochs, or a smaller threat.eps."
    )
