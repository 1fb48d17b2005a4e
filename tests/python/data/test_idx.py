import gzip
import struct

import numpy as np
import pytest

from fedlane.errors import DataError
from fedlane.simulation.datasets import fashion_mnist, read_idx


def idx(code, shape, body=b""):
    return struct.pack(f">2xBB{len(shape)}I", code, len(shape), *shape) + body


VALID = idx(0x08, (2, 3), bytes(range(6)))


@pytest.fixture
def read(tmp_path):
    def write_and_read(content):
        (tmp_path / "file").write_bytes(content)
        return read_idx(tmp_path / "file")

    return write_and_read


@pytest.mark.parametrize("wrap", [bytes, gzip.compress])
@pytest.mark.parametrize(
    ("code", "letter"), [(8, "B"), (9, "b"), (11, "h"), (12, "i"), (13, "f"), (14, "d")]
)
def test_every_element_type_is_read_plain_or_gzipped(read, wrap, code, letter):
    values = [1, 200 if letter == "B" else -100, 3, 4]
    array = read(wrap(idx(code, (2, 1, 2), struct.pack(f">4{letter}", *values))))
    assert (array.dtype, array.shape, array.ravel().tolist()) == (letter, (2, 1, 2), values)
    assert array.flags.writeable


def test_empty_arrays_scalars_and_gzip_in_several_members(read):
    assert read(idx(0x0D, (0, 28))).shape == (0, 28)
    assert read(idx(0x08, (), b"\x07")) == 7
    assert read(gzip.compress(VALID[:5]) + gzip.compress(VALID[5:])).sum() == 15


@pytest.mark.parametrize("content", [VALID, gzip.compress(VALID)], ids=["plain", "gzip"])
def test_a_file_cut_anywhere_is_refused(read, content):
    for length in range(2, len(content)):
        with pytest.raises(DataError, match="file is truncated"):
            read(content[:length])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (VALID + b"\n", "trailing bytes"),
        (gzip.compress(VALID + bytes(10**6)), "trailing bytes"),
        (gzip.compress(VALID) + b"junk", "damaged gzip"),
        (gzip.compress(VALID)[:-8] + bytes(8), "damaged gzip"),
        (gzip.compress(gzip.compress(VALID)), "compressed twice"),
        (idx(0x08, (2**32 - 1,) * 3), "the limit is 4 GiB"),
        (idx(0x08, (0, *(2**32 - 1,) * 3)), "the limit is 4 GiB"),
        (idx(0x08, (2**31,)), "only 0 follow"),
        (idx(0x0A, (1,), b"\0"), "not an IDX file"),
        (b"<!DOCTYPE html>", "web page"),
        (b"label,pixel1", "starts with b'label,pixel1'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_named_with_its_fault(read, content, message):
    with pytest.raises(DataError, match=f"/file .*{message}"):
        read(content)


def test_fashion_mnist_is_the_published_data():
    (x_train, y_train), (x_test, y_test) = fashion_mnist.load_arrays()
    assert (x_train.shape, x_test.shape) == ((60_000, 28, 28), (10_000, 28, 28))
    assert {a.dtype for a in (x_train, y_train, x_test, y_test)} == {np.dtype(np.uint8)}
    assert np.bincount(y_train).tolist() == [6000] * 10
    assert np.bincount(y_test).tolist() == [1000] * 10
    assert x_train.mean() / 255 == pytest.approx(0.2860, abs=1e-4)


def test_fashion_mnist_from_another_folder(tmp_path):
    with pytest.raises(DataError, match="apt-get install dataset-fashion-mnist"):
        fashion_mnist.load_arrays(tmp_path)
    for split in "train", "t10k":
        (tmp_path / f"{split}-images.idx3-ubyte").write_bytes(idx(8, (2, 28, 28), bytes(1568)))
        (tmp_path / f"{split}-labels-idx1-ubyte").write_bytes(idx(8, (2,), b"\1\2"))
    assert fashion_mnist.load_arrays(str(tmp_path))[1][1].tolist() == [1, 2]
    (tmp_path / "t10k-labels-idx1-ubyte").write_bytes(idx(8, (1,), b"\1"))
    with pytest.raises(DataError, match="label for each of 2 images"):
        fashion_mnist.load_arrays(tmp_path)
