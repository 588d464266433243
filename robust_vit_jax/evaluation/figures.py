"""The report's figures."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from robust_vit_jax.evaluation.report import Report
from robust_vit_jax.text import format_length, printable


class Picture(NamedTuple):
    clean: np.ndarray
    adversarial: np.ndarray
    clean_class: str
    adversarial_class: str


def can_show(image_shape: tuple[int, ...]) -> bool:
    return len(image_shape) == 2 or (len(image_shape) == 3 and image_shape[2] in (1, 3))


def draw_examples(pictures: Sequence[Picture], file: Path) -> None:
    figure = new_figure(0.6 + 1.7 * len(pictures), 5.8)
    grid = figure.subplots(3, len(pictures), squeeze=False)
    for column, picture in zip(grid.T, pictures, strict=True):
        delta = picture.adversarial - picture.clean
        gain = 0.5 / max(float(np.abs(delta).max()), 1e-6)
        images = (picture.clean, 0.5 + gain * delta, picture.adversarial)
        titles = (picture.clean_class, f"× {gain:.3g}", picture.adversarial_class)
        for axes, image, title in zip(column, images, titles, strict=True):
            _show(axes, image, title)
    for axes, name in zip(grid[:, 0], ("Clean", "Perturbation", "Adversarial"), strict=True):
        axes.set_ylabel(name)
    save_figure(figure, file)


def draw_batch(pixels: np.ndarray, class_names: Sequence[str], file: Path) -> None:
    """The first 64 of these uint8 images."""
    count = min(len(pixels), 64)
    columns = min(count, 8)
    rows = -(-count // columns)
    figure = new_figure(1.5 * columns, 1.7 * rows)
    for index in range(count):
        _show(figure.add_subplot(rows, columns, index + 1), pixels[index] / 255, class_names[index])
    save_figure(figure, file)


def draw_curve(report: Report, file: Path) -> None:
    figure = new_figure(6, 4)
    axes = figure.subplots()
    points = [(point["eps"], point["accuracy"], point["interval"]) for point in report["curve"]]
    eps, accuracy, bounds = zip(*points, strict=True)
    axes.fill_between(eps, *np.transpose(bounds), alpha=0.2, linewidth=0, label="95% interval")
    axes.plot(eps, accuracy, marker="o", clip_on=False, label="AutoAttack (fast)")
    axes.set(xlabel=f"ε ({report['threat']['norm']})", ylabel="Accuracy (%)", ylim=(0, 100))
    if len(eps) <= 10:
        axes.set_xticks(eps, [format_length(radius) for radius in eps])
    axes.legend(frameon=False)
    axes.grid(alpha=0.3)
    save_figure(figure, file)


def _show(axes: Any, image: np.ndarray, title: str) -> None:
    axes.imshow(image.clip(0, 1), cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    title = printable(title)
    # A class name is text, even with dollar signs in it.
    axes.set_title(title if len(title) <= 20 else f"{title[:19]}…", size=9, parse_math=False)
    axes.set(xticks=[], yticks=[])


def new_figure(width: float, height: float) -> Any:
    from matplotlib.figure import Figure  # Slow to import. Without pyplot it needs no display.

    return Figure((width, height), layout="constrained")


def save_figure(figure: Any, file: Path) -> None:
    file.parent.mkdir(exist_ok=True)
    with warnings.catch_warnings():
        # A name in a script that the font lacks shows as boxes; the report has it as text.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(file, dpi=120)
