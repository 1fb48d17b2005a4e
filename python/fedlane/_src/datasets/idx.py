"""The IDX format, in which MNIST and its relatives come."""

from __future__ import annotations

import gzip
import io
import math
import os
import struct
import zlib

import numpy as np

from fedlane._src.specs import Array
from fedlane.errors import DataError

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_LOOKALIKES = {
    _GZIP_MAGIC: "it was compressed twice; gunzip it once",
    b"PK": "it is a zip archive; unpack it",
    b"\x93NUMPY": "it is a NumPy file; use numpy.load",
    b"<": "it looks like a web page, as a failed download leaves",
    b"version https:": "it is a Git LFS pointer; run git lfs pull",
}
_MAX_RANK = 32
_MAX_BYTES = 2**32
_CHUNK_BYTES = 2**22


def read_idx(path: str | os.PathLike[str]) -> Array:
    """Reads an IDX file of up to 4 GiB, plain or gzipped, whatever its name.

    Returns an array of the file's shape and element type, in this machine's byte order. Raises
    `DataError` if the file is of another format, damaged, or not as long as its header says.
    """
    with open(os.path.expanduser(path), "rb") as file:
        try:
            if not file.peek(2).startswith(_GZIP_MAGIC):
                return _read(file)
            with gzip.GzipFile(fileobj=file) as unzipped:
                return _read(unzipped)
        except EOFError:
            problem = "is truncated: its gzip stream ends early"
        except (gzip.BadGzipFile, zlib.error) as error:
            problem = f"is a damaged gzip file: {error}"
        except DataError as error:
            problem = str(error)
    raise DataError(f"{os.fspath(path)} {problem}")


def _read(file: io.BufferedIOBase) -> Array:
    dtype, shape = _read_header(file)
    size = math.prod(shape) * dtype.itemsize
    declared = f"its header declares {dtype.name} of shape {shape}, which is {size:,} bytes"
    # Zeros count as ones, since NumPy refuses a huge shape even where it is empty.
    if math.prod(max(n, 1) for n in shape) * dtype.itemsize > _MAX_BYTES:
        raise DataError(f"is too large, or damaged: {declared}; the limit is 4 GiB")
    # Memory grows with what the file holds, not with what its header claims.
    data = bytearray()
    while chunk := file.read(min(_CHUNK_BYTES, size - len(data))):
        data += chunk
    if len(data) < size:
        raise DataError(f"is truncated: {declared}, but only {len(data):,} follow")
    if file.read(1):
        raise DataError(f"has trailing bytes: {declared}, but more follow")
    return np.frombuffer(data, dtype).astype(dtype.newbyteorder("="), copy=False).reshape(shape)


def _read_header(file: io.BufferedIOBase) -> tuple[np.dtype[np.generic], tuple[int, ...]]:
    magic = file.read(4)
    if not magic:
        raise DataError("is empty")
    if len(magic) < 4 and not any(magic[:2]):
        raise DataError("is truncated inside its header")
    if any(magic[:2]) or magic[2] not in _DTYPES or magic[3] > _MAX_RANK:
        start = magic + file.read(12)
        hints = (hint for prefix, hint in _LOOKALIKES.items() if start.startswith(prefix))
        raise DataError(f"is not an IDX file: {next(hints, f'it starts with {start!r}')}")
    sizes = file.read(4 * magic[3])
    if len(sizes) < 4 * magic[3]:
        raise DataError("is truncated inside its header")
    return np.dtype(_DTYPES[magic[2]]), struct.unpack(f">{magic[3]}I", sizes)
