import gzip
import hashlib
import io
import lzma
import tarfile

import numpy as np
import pytest

from fedlane._src.datasets import cifar10, cifar100, fashion_mnist, mnist, shakespeare
from fedlane.errors import DataError
from fedlane.simulation import baselines, datasets
from public_data.common import columns, train
from public_data.formats import example, idx_bytes, write_sqlite

RANDOM = np.random.default_rng(0)


def publish(mirror, name, content):
    """Returns the checksum that a loader must expect of this small stand-in."""
    mirror.files[name] = content
    return f"md5:{hashlib.md5(content).hexdigest()}"


@pytest.mark.parametrize(("module", "folder"), [(mnist, "mnist"), (fashion_mnist, "fashion-mnist")])
def test_idx_datasets(mirror, monkeypatch, tmp_path, module, folder):
    monkeypatch.setattr(fashion_mnist, "_DEBIAN_DIRECTORY", tmp_path / "not installed")
    arrays, checksums = [], {}
    for split, rows in ("train", 5), ("t10k", 3):
        for kind, shape in ("images-idx3", (rows, 28, 28)), ("labels-idx1", (rows,)):
            arrays.append(RANDOM.integers(0, 10, shape, np.uint8))
            name = f"{folder}/{split}-{kind}-ubyte.gz"
            checksums[name] = publish(mirror, name, gzip.compress(idx_bytes(arrays[-1])))
    with pytest.raises(DataError, match="not the published"):
        module.load_arrays()
    files = [file._replace(checksum=checksums[file.name]) for file in module._FILES]
    monkeypatch.setattr(module, "_FILES", files)
    np.testing.assert_equal(sum(module.load_arrays(cache_dir=tmp_path / "own"), ()), arrays)
    np.testing.assert_equal(sum(module.load_arrays(tmp_path / "own" / folder), ()), arrays)

    mirror.requests.clear()
    monkeypatch.setattr(fashion_mnist, "_DEBIAN_DIRECTORY", tmp_path / "own" / folder)
    np.testing.assert_equal(sum(datasets.fashion_mnist.load_arrays(), ()), arrays)
    assert not mirror.requests


def tar_of(members):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def cifar_batches(images):
    """An image a file: its label, and then its red, green and blue planes."""
    names = [f"data_batch_{i}.bin" for i in range(1, 6)] + ["test_batch.bin"]
    return {
        f"cifar-10-batches-bin/{name}": bytes(
            [i, *(v for c in range(3) for v in image[..., c].flat)]
        )
        for i, (name, image) in reversed(list(enumerate(zip(names, images, strict=True))))
    }


def test_cifar10(mirror, monkeypatch, tmp_path):
    images = RANDOM.integers(0, 256, (6, 32, 32, 3), np.uint8)
    expected = (images[:5], np.arange(5)), (images[5:], [5])
    batches = cifar_batches(images)
    archive = tar_of({**batches, "cifar-10-batches-bin/readme.html": b"<html>"})
    checksum = publish(mirror, "cifar-10-binary.tar.gz", archive)
    with pytest.raises(DataError, match="not the published c32a1d4a"):
        datasets.cifar10.load_arrays()
    monkeypatch.setattr(cifar10, "_FILE", cifar10._FILE._replace(checksum=checksum))
    np.testing.assert_equal(datasets.cifar10.load_arrays(), expected)
    (tmp_path / "cifar-10-batches-bin").mkdir()
    for name, content in batches.items():
        (tmp_path / name).write_bytes(content)
    np.testing.assert_equal(datasets.cifar10.load_arrays(tmp_path), expected)


def test_bad_cifar10_archives(tmp_path):
    batches = cifar_batches(np.zeros((6, 32, 32, 3), np.uint8))

    def header(size):
        member = tarfile.TarInfo("data_batch_1.bin")
        member.size = size
        return member.tobuf(tarfile.GNU_FORMAT)

    for content, message in [
        (tar_of({"cifar-10-batches-py/data_batch_1": b"pickle"}), "binary version"),
        (tar_of({**batches, "test_batch.bin": bytes(3000)}), "not whole records"),
        (tar_of({**batches, "test_batch.bin": b"\x0a" * 3073}), "the label 10"),
        (tar_of(batches)[:150], "damaged"),
        (gzip.compress(header(2**32)), "more than its limit"),
        (header(0) + header(-512), "damaged|binary version"),
        (header(0) + header(-(2**80)), "damaged|binary version"),
    ]:
        (tmp_path / "cifar-10-binary.tar.gz").write_bytes(content)
        with pytest.raises(DataError, match=message):
            datasets.cifar10.load_arrays(tmp_path)


def publish_database(mirror, tmp_path, name, splits):
    content = write_sqlite(tmp_path / name, splits).read_bytes()
    return publish(mirror, f"{name}.sqlite.lzma", lzma.compress(content, preset=0))


def test_emnist(mirror, tmp_path):
    pixels = RANDOM.random((28, 28), np.float32)
    names = "digits_only_train", "digits_only_test", "all_train", "all_test"
    splits = {name: {"f0": [example(pixels=pixels, label=i)]} for i, name in enumerate(names)}
    publish_database(mirror, tmp_path, "emnist_all", splits)
    loaded = *datasets.emnist.load_data(), *datasets.emnist.load_data(only_digits=False)
    for label, data in enumerate(loaded):
        (row,) = data["f0"]
        assert (list(row), row["label"], row["label"].dtype) == (["label", "pixels"], label, "i4")
        np.testing.assert_array_equal(row["pixels"], pixels)
        assert data.element_type_structure == datasets.emnist.get_synthetic().element_type_structure
    assert len(mirror.requests) == 1


def test_cifar100(mirror, monkeypatch, tmp_path):
    image = RANDOM.integers(0, 256, (32, 32, 3), np.uint8)
    record = example(image=image, label=99, coarse_label=19)
    splits = {"train": {"2": [record], "10": [record] * 2}, "test": {"0": [record]}}
    checksum = publish_database(mirror, tmp_path, "cifar100", splits)
    monkeypatch.setattr(cifar100, "_DATABASE", cifar100._DATABASE._replace(checksum=checksum))
    data, test = datasets.cifar100.load_data()
    assert (data.client_ids, test.client_ids) == (["10", "2"], ["0"])
    rows = columns(data["2"])
    np.testing.assert_equal(dict(rows), {"coarse_label": [19], "image": [image], "label": [99]})
    assert [column.dtype for column in rows.values()] == ["i8", "u1", "i8"]
    assert data.element_type_structure == datasets.cifar100.get_synthetic().element_type_structure


def test_shakespeare_with_a_role_that_has_no_test_lines(mirror, monkeypatch, tmp_path):
    lines = [example(snippets=b"abc"), example(snippets=b"star wars")]
    splits = {"train": {"A": lines, "B": lines[:1]}, "test": {"A": [], "B": lines[1:]}}
    checksum = publish_database(mirror, tmp_path, "shakespeare", splits)
    monkeypatch.setattr(shakespeare, "_DATABASE", shakespeare._DATABASE._replace(checksum=checksum))
    task = baselines.shakespeare.create_character_prediction_task(
        baselines.ClientSpec(1, 4), sequence_length=5
    )
    data = task.datasets
    assert [row["snippets"] for row in data.train_data["A"]] == [b"abc", b"star wars"]
    assert list(data.eval_preprocess_fn(data.test_data["A"])) == []
    assert [len(x) for x, _ in data.get_centralized_test_data()] == [2]
    (metrics,), _ = train(task.model_fn, data.sample_train_clients(2), 0.1, 1)
    assert (metrics["num_examples"], metrics["num_tokens"]) == (4, 4 + 4 + 5 + 4)


def test_the_cache_of_tff_itself_is_read_as_it_is(mirror, tmp_path):
    splits = {name: {"A": [example(snippets=b"a")]} for name in ("train", "test")}
    write_sqlite(tmp_path / "shakespeare.sqlite", splits)
    assert len(datasets.shakespeare.load_data(tmp_path)[1]["A"]) == 1
    assert not mirror.requests


def test_cifar10_is_never_unpacked_as_lzma(tmp_path, monkeypatch):
    monkeypatch.delattr("lzma.LZMAFile")
    (tmp_path / "cifar-10-binary.tar.gz").write_bytes(b"\x5d\xff\xff\xff\xff" + b"\xff" * 600)
    with pytest.raises(DataError, match="no tar archive"):
        cifar10.load_arrays(tmp_path)
