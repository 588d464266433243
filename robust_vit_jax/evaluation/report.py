"""The report, for people."""

import re
from importlib import metadata
from typing import Any

import jax

from robust_vit_jax.evaluation.attack_names import title

FORMAT_VERSION = 1


def versions() -> dict[str, str]:
    """What a reader needs to know to get the same numbers."""
    found = {}
    for package in ("robust_vit_jax", "jax", "flax"):
        try:
            found[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            found[package] = "unknown"
    return {**found, "device": jax.devices()[0].device_kind}


def format_length(length: float) -> str:
    """8/255 for a whole number of grey levels, and a decimal otherwise."""
    levels = length * 255
    is_whole = 0.5 < levels < 50 and abs(levels - round(levels)) < 1e-6
    return f"{round(levels)}/255" if is_whole else f"{length:.4g}"


def accuracy_table(report: dict[str, Any]) -> str:
    accuracy = report["accuracy"]
    rows = (
        [f"{title(name):>7}" for name in accuracy],
        ["------:"] * len(accuracy),
        [f"{value:7.2f}" for value in accuracy.values()],
    )
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def describe_checkpoint(checkpoint: dict[str, Any]) -> str:
    if checkpoint["kind"] == "pretrained":
        return "the pretrained weights, without training"
    text = f"{checkpoint['kind']}, after epoch {checkpoint['epoch']} (step {checkpoint['step']})"
    if checkpoint["kind"] == "best":
        text += ", chosen by PGD-10 accuracy on held-out training images"
    return text


def to_markdown(report: dict[str, Any]) -> str:
    """`report.md`, from the report of a work directory."""
    threat, model, data = report["threat"], report["model"], report["data"]
    facts = {
        "Checkpoint": describe_checkpoint(report["checkpoint"]),
        "Model": f"{model['name']}, {model['parameters']:,} parameters",
        "Pretrained weights": verbatim(model["pretrained"]) if model["pretrained"] else "none",
        "Training method": report["method"] or "none",
        "Data": " in ".join(verbatim(text) for text in (data["name"], data["dir"]) if text),
        "Preprocessing": data.get("preprocessing", "bilinear resize to a square"),
        "Test images": f"{report['examples']:,} of {data['test_examples']:,}",
        "Threat": f"{threat['norm']}, ε = {format_length(threat['eps'])}",
        "Attack step": format_length(report["step_size"]),
        "Seed": report["seed"],
        "Versions": ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
    }
    parts = [
        "# Robustness report",
        "Accuracy in percent. An image is robust only if it is classified correctly both clean and "
        "attacked. A stronger attack can only lower these figures.",
        accuracy_table(report),
        *(f"**Warning:** {warning}" for warning in report["warnings"]),
        "\n".join(f"- {name}: {fact}" for name, fact in facts.items()),
    ]
    return "\n\n".join(parts) + "\n"


def verbatim(text: str) -> str:
    """A code span that the text cannot break out of."""
    text = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    longest = max((len(run) for run in re.findall("`+", text)), default=0)
    fence, space = "`" * (longest + 1), " " if longest else ""
    return f"{fence}{space}{text}{space}{fence}"
