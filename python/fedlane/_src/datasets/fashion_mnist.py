"""Fashion-MNIST (Xiao, Rasul and Vollgraf, 2017)."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np

from fedlane._src.datasets.idx import read_idx
from fedlane._src.specs import Array
from fedlane.errors import DataError

_DEBIAN_DIRECTORY = "/usr/share/datasets/fashion-mnist"
_IMAGE_SHAPE = (28, 28)
_CLASSES = 10


def load_arrays(
    directory: str | os.PathLike[str] | None = None,
) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
    """Returns `(x_train, y_train), (x_test, y_test)`: uint8 images of 28 by 28, and their labels.

    `directory` holds the four IDX files under their published names, gzipped or not. The default
    is where Debian's package `dataset-fashion-mnist` puts them. Nothing is downloaded.
    """
    folder = Path(_DEBIAN_DIRECTORY if directory is None else directory).expanduser()
    return _load_split(folder, "train"), _load_split(folder, "t10k")


def _load_split(folder: Path, split: str) -> tuple[Array, Array]:
    image_path = _find(folder, f"{split}-images-idx3-ubyte")
    label_path = _find(folder, f"{split}-labels-idx1-ubyte")
    images, labels = read_idx(image_path), read_idx(label_path)
    if images.dtype != np.uint8 or images.shape[1:] != _IMAGE_SHAPE:
        raise DataError(
            f"{image_path} holds {images.dtype} of shape {images.shape}, "
            "not uint8 images of 28 by 28"
        )
    if labels.dtype != np.uint8 or labels.shape != images.shape[:1]:
        raise DataError(
            f"{label_path} holds {labels.dtype} of shape {labels.shape}, "
            f"not a uint8 label for each of {len(images):,} images"
        )
    if labels.max(initial=0) >= _CLASSES:
        raise DataError(f"{label_path} has the label {labels.max()}; there are {_CLASSES} classes")
    return images, labels


def _find(folder: Path, name: str) -> Path:
    # Some unpackers restore the name inside the archive, which has a dot before "idx".
    for spelling in f"{name}.gz", name, name.replace("-idx", ".idx"):
        if (folder / spelling).is_file():
            return folder / spelling
    raise DataError(
        f"Fashion-MNIST's {name}.gz is not in {folder}. On Debian or Ubuntu, run "
        "`sudo apt-get install dataset-fashion-mnist`; or download the four files from "
        "https://github.com/zalandoresearch/fashion-mnist and pass their folder as `directory`"
    )
