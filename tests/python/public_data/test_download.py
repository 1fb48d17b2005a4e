import errno
import fcntl
import hashlib
import lzma
import os
import socket
import sys
from unittest import mock

import numpy as np
import pytest

from fedlane._src.datasets import cache, transfer
from fedlane._src.datasets.download import Published, fetch, fetch_unpacked
from fedlane.errors import DataError
from runtime.processes import PATIENCE, Child, in_thread, wait_until

CONTENT = np.random.default_rng(0).bytes(200_000)
HOME = "file:///nonexistent/file.bin"
FILE = Published("set/file.bin", HOME, f"sha256:{hashlib.sha256(CONTENT).hexdigest()}", 10**6)


@pytest.fixture
def target(mirror, tmp_path):
    mirror.files[FILE.name] = CONTENT
    (tmp_path / "cache/set").mkdir(parents=True)
    return tmp_path / "cache/set/file.bin"


def starts(mirror):
    return [start for _, start in mirror.requests]


def test_a_file_is_downloaded_once_with_progress(mirror, target, capsys):
    assert fetch(FILE, None) == target
    assert "Downloading file.bin: 100%" in capsys.readouterr().err
    assert fetch(FILE, None).read_bytes() == CONTENT
    assert (len(mirror.requests), capsys.readouterr().err) == (1, "")


def test_where_the_cache_is(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FEDLANE_CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", "relative")
    assert cache.cache_folder(None) == tmp_path / ".cache/fedlane"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache.cache_folder(None) == tmp_path / "xdg/fedlane"
    monkeypatch.setenv("FEDLANE_CACHE_DIR", "~/variable")
    assert cache.cache_folder(None) == tmp_path / "variable"
    assert cache.cache_folder("~/argument") == tmp_path / "argument"


@pytest.mark.parametrize(
    ("faults", "expected"),
    [
        (["cut", "cut"], [0, 100_000, 150_000]),
        (["cut", "no ranges"], [0, 100_000]),
        ([503, "cut", 429], [0, 0, 100_000, 100_000]),
        (["stall"], [0, 100_000]),
        (["no length"], [0]),
    ],
)
def test_a_broken_transfer_goes_on(mirror, target, monkeypatch, faults, expected):
    if "stall" in faults:
        monkeypatch.setattr(transfer, "_SILENCE_SECONDS", 1.0)
    mirror.faults = [*faults]
    assert fetch(FILE, None).read_bytes() == CONTENT
    assert starts(mirror) == expected


def test_a_later_call_goes_on_from_what_came(mirror, target):
    mirror.faults = ["cut"] + [503] * 5
    with pytest.raises(DataError, match=r"503.*go on from the 100,000 bytes"):
        fetch(FILE, None)
    assert not target.exists()
    assert fetch(FILE, None).read_bytes() == CONTENT
    assert starts(mirror)[-1] == 100_000


@pytest.mark.parametrize("left", [b"other bytes", CONTENT, CONTENT + b"more"], ids=len)
def test_leftovers_do_no_harm(target, left):
    target.with_name("file.bin.part").write_bytes(left)
    assert fetch(FILE, None).read_bytes() == CONTENT


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("mute", "no answer within 0.2 s"),
        ("trickle", "fewer than 16,384 bytes|no answer"),
        ("page", "is a web page"),
        (404, "404"),
    ],
)
def test_a_bad_server_is_given_up(mirror, target, monkeypatch, fault, message):
    if fault in ("mute", "trickle"):
        monkeypatch.setattr(transfer, "_SILENCE_SECONDS", 0.2)
    mirror.faults = [fault] * 9
    with pytest.raises(DataError, match=message):
        fetch(FILE, None)
    assert not target.exists()


def test_without_a_network_the_error_says_where_the_file_goes(target, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        monkeypatch.setenv("FEDLANE_DATA_MIRROR", f"http://127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(DataError, match=f"refused.*fetch {HOME} .* put it at {target}"):
            fetch(FILE, None)
        target.write_bytes(CONTENT)
        assert fetch(FILE, None) == target


def test_a_wrong_checksum_is_refused(mirror, target):
    mirror.files[FILE.name] = CONTENT[::-1]
    with pytest.raises(DataError, match=f"not the published {FILE.checksum[7:]}"):
        fetch(FILE, None)
    assert not list(target.parent.glob("file*"))
    target.write_bytes(b"put there by hand")
    with pytest.raises(DataError, match=r"checksum.*Delete it"):
        fetch(FILE, None)
    assert target.read_bytes() == b"put there by hand"


@pytest.mark.parametrize("fault", ["stall", "no length"])
def test_a_file_past_its_limit_is_refused(mirror, target, fault):
    mirror.faults = [fault]
    with pytest.raises(DataError, match="limit of 150,000 bytes"):
        fetch(FILE._replace(max_bytes=150_000), None)
    assert len(mirror.requests) == 1
    assert sum(file.stat().st_size for file in target.parent.iterdir()) == 0


def test_a_cache_serves_as_a_mirror(target, tmp_path, monkeypatch):
    fetch(FILE, None)
    monkeypatch.setenv("FEDLANE_DATA_MIRROR", (tmp_path / "cache").as_uri())
    assert fetch(FILE, tmp_path / "second").read_bytes() == CONTENT
    monkeypatch.setenv("FEDLANE_DATA_MIRROR", str(tmp_path))
    with pytest.raises(DataError, match="must start with"):
        fetch(FILE, tmp_path / "third")


def test_a_proxy_does_not_capture_a_local_mirror(mirror, target, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{mirror.server_port}")
    monkeypatch.setenv("no_proxy", "")
    fetch(FILE, None)
    # A proxy is asked for the whole URL.
    assert mirror.requests == [(FILE.name, 0)]


def test_threads_and_processes_share_one_download(mirror, target, monkeypatch):
    """The download ends only after all three have found no file, and asked for its lock."""
    mirror.faults = ["pause"]
    asking = mock.Mock(wraps=cache._wait_until)
    monkeypatch.setattr(cache, "_wait_until", asking)
    script = (
        "from fedlane._src.datasets import cache\n"
        "from fedlane._src.datasets.download import Published, fetch\n"
        "wait = cache._wait_until\n"
        "cache._wait_until = lambda *arguments: print('asking') or wait(*arguments)\n"
        f"print(fetch({FILE!r}, None).stat().st_size)"
    )
    with Child([sys.executable, "-u", "-c", script]) as other:
        threads = [in_thread(fetch, FILE, None) for _ in range(2)]
        assert other.read_line() == "asking"
        wait_until(lambda: len(asking.call_args_list) == 2)
        mirror.resumed.set()
        assert {thread.result(PATIENCE).read_bytes() for thread in threads} == {CONTENT}
        assert int(other.read_line()) == len(CONTENT)
    assert len(mirror.requests) == 1


def test_a_frozen_downloader_is_not_awaited_for_ever(target, monkeypatch):
    monkeypatch.setattr(cache, "_STALL_SECONDS", 0.2)
    with target.with_name(".file.bin.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with pytest.raises(DataError, match="another process is writing"):
            fetch(FILE, None)


def test_a_full_disk_is_named(target):
    def write(part):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.raises(DataError, match=r"No space left.*cache_dir"):
        cache.make_once(target, write)
    assert not target.exists()


@pytest.mark.parametrize("container", [lzma.FORMAT_XZ, lzma.FORMAT_ALONE])
def test_unpacking(mirror, tmp_path, container):
    file = Published("zeros.lzma", HOME, None, 10**6)
    packed = mirror.files[file.name] = lzma.compress(bytes(3 * 2**20), container, preset=0)
    with pytest.raises(DataError, match="unpacks to more than its limit of 2,000,000"):
        fetch_unpacked(file, 2_000_000, None)
    assert [path.name for path in (tmp_path / "cache").glob("zeros*")] == ["zeros.lzma"]
    assert fetch_unpacked(file, 3 * 2**20, None).read_bytes() == bytes(3 * 2**20)
    mirror.files[file.name] = packed[:-30]
    with pytest.raises(DataError, match="is damaged"):
        fetch_unpacked(file, 2**30, tmp_path / "second")


def test_a_program_without_a_console_can_download(mirror, monkeypatch):
    file = Published("small.lzma", HOME, None, 10**6)
    mirror.files[file.name] = lzma.compress(b"content")
    monkeypatch.setattr(sys, "stderr", None)
    assert fetch_unpacked(file, 100, None).read_bytes() == b"content"
