"""The 1,797 handwritten digits, 8×8 and grey, that ship with scikit-learn (Alpaydin and Kaynak)."""

import numpy as np
from PIL import Image

from robust_vit_jax.data.dataset import Dataset, Split, divide_by_class


def load_digits(seed: int) -> Dataset:
    from sklearn import datasets  # Slow to import, and needed nowhere else.

    digits = datasets.load_digits()
    pixels = np.round(digits.images * 255 / 16).astype(np.uint8)

    def read(index: int) -> tuple[Image.Image, int]:
        return Image.fromarray(pixels[index]), int(digits.target[index])

    train, test = divide_by_class(Split(read, np.arange(len(pixels))), digits.target, seed)
    return Dataset(
        train, test, tuple("0123456789"), channels=1, fingerprint="digits", drawn_test=True
    )
