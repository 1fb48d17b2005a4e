"""CIFAR-10 (Krizhevsky, 2009), from its binary version: the Python version is made of pickles."""

from __future__ import annotations

import os
import tarfile
import zlib
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import numpy as np

from fedlane._src.datasets.download import Published, fetch
from fedlane._src.datasets.idx_images import Splits
from fedlane._src.readers.source_files import read_whole
from fedlane._src.specs import Array
from fedlane.errors import DataError

# The checksum is from the dataset's page.
_FILE = Published(
    "cifar-10-binary.tar.gz",
    "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
    "md5:c32a1d4ab5d03f1284b67883e8d87530",
    max_bytes=2**28,
)
_MAX_UNPACKED_BYTES = 2**28
_TRAIN = tuple(f"data_batch_{number}.bin" for number in range(1, 6))
_TEST = ("test_batch.bin",)
# A label, then the red, green and blue planes.
_RECORD_BYTES = 1 + 3 * 32 * 32
_CLASSES = 10


def load_arrays(
    directory: str | os.PathLike[str] | None = None,
    *,
    cache_dir: str | os.PathLike[str] | None = None,
) -> Splits:
    """Returns `(x_train, y_train), (x_test, y_test)`: uint8 images of 32 by 32 by 3, and labels.

    `directory` holds `cifar-10-binary.tar.gz`, or what it unpacks to. Without it, the archive is
    downloaded once into `cache_dir`.
    """
    if directory is None:
        source = fetch(_FILE, cache_dir)
        batches = _read_archive(source)
    else:
        source = Path(directory).expanduser()
        batches = _read_folder(source)
    return _split(source, batches, _TRAIN), _split(source, batches, _TEST)


def _read_folder(folder: Path) -> dict[str, bytes]:
    if (folder / _FILE.name).is_file():
        return _read_archive(folder / _FILE.name)
    if (folder / "cifar-10-batches-bin").is_dir():
        folder /= "cifar-10-batches-bin"
    return {
        name: read_whole(folder / name, _MAX_UNPACKED_BYTES, "it is not CIFAR-10's")
        for name in _TRAIN + _TEST
        if (folder / name).is_file()
    }


def _read_archive(archive: Path) -> dict[str, bytes]:
    """Into memory: no name in the archive ever becomes a path."""
    batches = {}
    try:
        with archive.open("rb") as stream:
            is_gzip = stream.read(2) == b"\x1f\x8b"
        # Left to guess, it would take noise for an LZMA header, which can ask for gigabytes.
        with tarfile.open(archive, "r:gz" if is_gzip else "r:") as tar:
            for member in tar:
                # Older Pythons would seek backwards, and go round for ever.
                if member.size < 0:
                    raise tarfile.TarError(f"{member.name!r} has a negative size")
                if member.offset_data + member.size > _MAX_UNPACKED_BYTES:
                    raise DataError(
                        f"{archive} unpacks to more than its limit of {_MAX_UNPACKED_BYTES:,} bytes"
                    )
                name = PurePosixPath(member.name).name
                if name in _TRAIN + _TEST and member.isfile() and (file := tar.extractfile(member)):
                    batches[name] = file.read()
    except DataError:
        raise
    except (tarfile.TarError, EOFError, zlib.error, OSError, ValueError, OverflowError) as error:
        raise DataError(f"{archive} is damaged, or is no tar archive: {error}") from None
    return batches


def _split(source: Path, batches: dict[str, bytes], names: Sequence[str]) -> tuple[Array, Array]:
    for name in names:
        if name not in batches:
            raise DataError(f"{source} has no {name}; it must be CIFAR-10's binary version")
        if not batches[name] or len(batches[name]) % _RECORD_BYTES:
            raise DataError(
                f"{name} in {source} has {len(batches[name]):,} bytes, which are not whole "
                f"records of {_RECORD_BYTES:,}"
            )
    data = b"".join([batches.pop(name) for name in names])
    records = np.frombuffer(data, np.uint8).reshape(-1, _RECORD_BYTES)
    labels = records[:, 0].copy()
    if labels.max() >= _CLASSES:
        raise DataError(f"{source} has the label {labels.max()}; there are {_CLASSES} classes")
    return records[:, 1:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1).copy(), labels
