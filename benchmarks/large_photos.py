"""Times `configs/photos.py:cpu` on photos of 12 megapixels, and on the same photos saved small.

    python benchmarks/large_photos.py PHOTOS SCRATCH [--photos 400] [--format heic] [--whole]

PHOTOS holds class folders of real photos. They are enlarged to 4032×3024, given a sensor's noise,
and saved in SCRATCH as a phone saves them: about 3 MB as JPEG, every other one on its side. The
small copies are JPEGs of 504×378 pixels.

Each folder is trained on, then evaluated and predicted, by the real program in a process of its
own. Only the model is cheaper than the recipe's: a tiny ViT takes the recipe's image size,
preprocessing, batches, steps and attacks. The difference between the folders is then the cost of
the photos, without the noise of minutes of arithmetic. `--whole` uses DINOv2 instead.
"""

import argparse
import itertools
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pillow_heif
from PIL import ExifTags, Image, ImageOps

SIZE = 4032, 3024
SAVED = {"jpg": {"quality": 92}, "heic": {"quality": 48, "enc_params": {"preset": "ultrafast"}}}
TINY = {"model.name": "vit", "model.pretrained": "", "model.patch_size": 28, "model.width": 16}
TINY |= {"model.depth": 1, "model.heads": 1, "data.resize": "crop"}
TINY |= {"data.image_size": 56, "min_epoch_steps": 50}


def write_photos(source: Path, root: Path, count: int, suffix: str) -> None:
    """Writes whichever photos root/large and root/small do not have yet."""
    classes = [sorted(folder.iterdir()) for folder in sorted(source.iterdir()) if folder.is_dir()]
    files = list(filter(None, itertools.chain(*itertools.zip_longest(*classes))))[:count]
    if len(files) < count:
        sys.exit(f"{source} has only {len(files)} photos.")
    noise = np.random.default_rng(0).normal(0, 4, (SIZE[1], SIZE[0], 1)).round().astype(np.int16)

    def write(index: int, file: Path) -> None:
        name = Path(file.parent.name, f"{index}.{suffix}")
        large, small = root / "large" / name, (root / "small" / name).with_suffix(".jpg")
        if small.exists():
            return
        enlarged = np.asarray(ImageOps.fit(Image.open(file).convert("RGB"), SIZE))
        photo = Image.fromarray((enlarged + noise).clip(0, 255).astype(np.uint8))
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = 6 if index % 2 else 1
        for path, image in (large, photo), (small, photo.reduce(8)):
            path.parent.mkdir(parents=True, exist_ok=True)
            image.save(path, exif=exif.tobytes(), **SAVED[path.suffix[1:]])

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(write, itertools.count(), files))


def seconds(flags: list[str]) -> np.ndarray:
    """Runs the program, and returns its wall time and its CPU time."""
    before, started = os.times(), time.perf_counter()
    command = [sys.executable, "-m", "robust_vit_jax.main", *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return np.array([time.perf_counter() - started, sum(os.times()[2:4]) - sum(before[2:4])])


def time_modes(folder: Path, keys: dict[str, object]) -> dict[str, np.ndarray]:
    with tempfile.TemporaryDirectory() as workdir:
        config = [f"--config.{key}={value}" for key, value in {"data.dir": folder, **keys}.items()]
        modes = {
            "train": ["--config=configs/photos.py:cpu", *config],
            "eval": ["--mode=eval", "--config.eval.attacks=pgd10"],
            "predict": ["--mode=predict", f"--images={folder}"],
        }
        return {mode: seconds([f"--workdir={workdir}", *flags]) for mode, flags in modes.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    parser.add_argument("scratch", type=Path)
    parser.add_argument("--photos", type=int, default=400)
    parser.add_argument("--format", choices=SAVED, default="jpg")
    parser.add_argument("--workers", default="auto")
    parser.add_argument("--whole", action="store_true")
    options = parser.parse_args()
    pillow_heif.register_heif_opener()
    root = options.scratch / f"{options.photos}-{options.format}"
    write_photos(options.source, root, options.photos, options.format)
    megabytes = np.mean([file.stat().st_size for file in root.glob("large/*/*")]) / 1e6
    print(f"{options.photos} {options.format} photos of {megabytes:.1f} MB.", flush=True)
    keys = {"data.workers": options.workers, **({} if options.whole else TINY)}
    # The first round fills the compilation cache, which would otherwise favour the second folder.
    _, small, large = (time_modes(root / name, keys) for name in ("small", "small", "large"))
    print(f"{'Seconds: wall (CPU)':<20}{'small':>14}{'large':>14}{'added':>14}")
    for mode in small:
        times = small[mode], large[mode], large[mode] - small[mode]
        print(f"{mode:<20}" + "".join(f"{f'{wall:.0f} ({cpu:.0f})':>14}" for wall, cpu in times))


if __name__ == "__main__":
    main()
