import os
import shutil
import sys
import zlib
from contextlib import closing
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

from apex.errors import FormatError, StoreError
from apex.store import snapshot as snapshots
from apex.store.connection import Store
from apex.store.snapshot import Snapshot

DATA = Path(__file__).parents[1] / "data"


def contents(server):
    reads = {b"hash": ("HGETALL",), b"string": ("GET",), b"stream": ("XRANGE", "-", "+"), b"zset": ("ZRANGE", 0, -1)}
    with closing(Store(server.url)) as store:
        found = {}
        for key in store.call("KEYS", "*"):
            name, *arguments = reads[store.call("TYPE", key)]
            value = store.call(name, key, *arguments)
            found[key] = dict(zip(value[::2], value[1::2], strict=True)) if name == "HGETALL" else value
        return found


@pytest.fixture
def snapshot(tmp_path):
    with (snapshot := Snapshot(tmp_path)).serve() as server:
        Store(server.url).call("SET", "apex:key", "value")
        snapshot.save(server)
    return snapshot


def test_a_replay_passes_whole_from_each_server_to_each_other(tmp_path, monkeypatch):
    folders = sorted(Path(sys.prefix, "servers").glob("*/bin"))
    if len(folders) < 2:
        pytest.skip("scripts/test.sh installs further servers")
    monkeypatch.setattr(snapshots, "_PAGE_BYTES", 1000)  # Commands then span pages, and large ones are split.
    shutil.copy(DATA / "format-1" / "run" / "replay.rdb", tmp_path)
    path, seen = os.environ["PATH"], []
    for folder in [*folders, folders[0], *reversed(folders)]:
        monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{path}")
        with Snapshot(tmp_path).serve() as server:
            assert str(folder.parent).encode() in Store(server.url).call("INFO", "server")
            seen.append(contents(server))
            Snapshot(tmp_path).save(server, is_last=True)
        assert [path.name for path in tmp_path.iterdir()] == ["replay.aof"]
    assert len(seen[0]) > 15 and all(before == after for before, after in pairwise(seen))


@pytest.mark.parametrize(
    ("harm", "message"),
    [
        (lambda whole: whole[:-30], "its end is missing"),
        (lambda whole: b"", "its end is missing"),
        (lambda whole: whole.replace(b"value", b"valuf"), "checksum is wrong.*remove it"),
        (lambda whole: whole.replace(b"#apex 0001", b"#apex 0002"), "upgrade apex"),
    ],
)
def test_a_damaged_or_newer_snapshot_is_refused(snapshot, harm, message):
    snapshot.path.write_bytes(harm(snapshot.path.read_bytes()))
    with pytest.raises(FormatError, match=message), snapshot.serve():
        pass


def test_a_snapshot_can_only_store_data(snapshot):
    commands = b"*3\r\n$4\r\nEVAL\r\n$8\r\nreturn 1\r\n$1\r\n0\r\n"
    snapshot.path.write_bytes(commands + b"#apex 0001 %08x\r\n" % zlib.crc32(commands))
    with pytest.raises(FormatError, match="does not store data"), snapshot.serve():
        pass


@pytest.mark.skipif(sys.platform != "linux", reason="only there can the limits of another process be set")
def test_a_server_that_cannot_write_says_why_and_the_last_snapshot_stays(snapshot):
    before = snapshot.path.read_bytes()
    with snapshot.serve() as server:
        pid = int(Store(server.url).call("INFO", "server").split(b"process_id:")[1].split()[0])
        Store(server.url).call("SET", "apex:large", os.urandom(1 << 20))
        psutil.Process(pid).rlimit(psutil.RLIMIT_FSIZE, (1 << 16, 1 << 16))
        with pytest.raises(OSError, match=r"cannot write .*replay.aof.*File too large.*space"):
            snapshot.save(server)
    assert snapshot.path.read_bytes() == before
    assert list(snapshot.path.parent.iterdir()) == [snapshot.path]


@pytest.mark.parametrize(
    ("harm", "error", "message"),
    [
        (
            lambda rdb: rdb.replace(b"0010", b"0099", 1),
            StoreError,
            r"saved by Redis 7\.0.*at least that version on PATH(?!.*remove)",
        ),
        (lambda rdb: rdb[:5000], FormatError, "is damaged.*remove it"),
        (lambda rdb: b"no snapshot at all", FormatError, "is damaged.*remove it"),
    ],
)
def test_a_released_snapshot_that_does_not_load_gets_its_real_cause(tmp_path, harm, error, message):
    (tmp_path / "replay.rdb").write_bytes(harm((DATA / "format-1" / "run" / "replay.rdb").read_bytes()))
    with pytest.raises(error, match=message), Snapshot(tmp_path).serve():
        pass


def test_a_server_starts_under_a_locale_that_is_not_installed(snapshot, monkeypatch):
    monkeypatch.setenv("LC_ALL", "xx_YY.UTF-8")
    with snapshot.serve() as server:
        assert contents(server) == {b"apex:key": b"value"}
