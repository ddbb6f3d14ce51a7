"""Filesystems that lack something, and what is asked of those that don't."""

import errno
import hashlib
import io
import os
import stat
import subprocess
import sys
import threading
import time
import zlib
from pathlib import Path

import pytest
import safetensors.torch
import torch

from ckptfix.core import bulk
from ckptfix.core.errors import BusyError
from ckptfix.formats import detect, torchzip
from ckptfix.formats import safetensors as ours
from ckptfix.store import claims, commit, disk, journal, writing
from ckptfix.store.changes import Changes, NewFile
from ckptfix.store.stream import STRIDE, Stream
from tests.support import ROOT, Report, contents

fcntl = pytest.importorskip("fcntl")


def refusal(code):
    def refuse(*_, **__):
        raise OSError(code, os.strerror(code))

    return refuse


@pytest.fixture
def poor_mount(monkeypatch):
    """As Colab's Drive: no links, locks, modes, owners, copies in the kernel or syncs of a folder."""
    for name in ("symlink", "link", "chmod", "chown", "copy_file_range"):
        monkeypatch.setattr(os, name, refusal(errno.ENOTSUP), raising=False)
    monkeypatch.setattr(fcntl, "flock", refusal(errno.ENOLCK))
    monkeypatch.setattr(os, "fsync", lambda fd: stat.S_ISDIR(os.fstat(fd).st_mode) and refusal(errno.EINVAL)())


def test_repair_undo_and_clean_work_on_a_mount_that_has_only_files_and_renames(small, poor_mount):
    original = contents(small)
    assert Report("repair", small)["written"]
    repaired = contents(small, backups=False)
    assert (Report("undo", small).exit_code, contents(small)) == (0, original)
    assert [Report(verb, small).exit_code for verb in ("repair", "clean")] == [0, 0]
    assert contents(small) == repaired != original


def test_an_object_store_takes_output_and_is_not_harmed_by_a_repair_in_place(small, poor_mount, tmp_path, monkeypatch):
    Report("repair", small, "--output", tmp_path / "expected")
    for name in ("rename", "replace"):
        monkeypatch.setattr(os, name, refusal(errno.ENOSYS))
        monkeypatch.setattr(Path, name, refusal(errno.ENOSYS))  # In Python 3.10 it keeps the functions of `os`.
    monkeypatch.setattr(Stream, "seek", refusal(errno.ESPIPE))
    assert Report("repair", small, "--output", tmp_path / "bucket/checkpoint-2").exit_code == 0
    assert contents(tmp_path / "bucket/checkpoint-2") == contents(tmp_path / "expected")
    original, report = contents(small), Report("repair", small)
    assert (report.exit_code, contents(small)) == (2, original)
    assert "--output" in report["error"]


def test_no_file_is_open_while_it_is_moved_or_deleted_as_windows_demands(small, monkeypatch):
    import psutil

    def checked(real):
        def operation(path, *args, **kwargs):
            assert str(path) not in {file.path for file in psutil.Process().open_files()}
            return real(path, *args, **kwargs)

        return operation

    for name in ("replace", "unlink"):
        monkeypatch.setattr(Path, name, checked(getattr(Path, name)))
    assert [Report(verb, small).exit_code for verb in ("repair", "undo")] == [0, 0]


def test_each_step_is_on_the_disk_before_the_next_as_a_power_cut_demands(small, monkeypatch):
    originals, synced, owed, moves = {path.stat().st_ino for path in small.iterdir()}, set(), set(), []
    real = Path.replace

    def sync(descriptor):
        synced.add(inode := os.fstat(descriptor).st_ino)
        owed.discard(inode)

    def replace(source, destination):
        if not source.stat().st_size:  # The check that renames work at all.
            return real(source, destination)
        assert source.stat().st_ino in originals | synced
        assert not owed
        owed.update(path.parent.stat().st_ino for path in (source, destination))
        moves.append(destination.name)
        return real(source, destination)

    monkeypatch.setattr(os, "fsync", sync)
    monkeypatch.setattr(Path, "replace", replace)
    assert Report("repair", small).exit_code == 0
    assert not owed
    assert moves[:2] == moves[:-3:-1] == ["journal.json", "optimizer.bin"]


def test_files_that_a_repair_does_not_change_are_not_copied(small):
    before = {path.name: path.stat().st_ino for path in small.iterdir()}
    Report("repair", small)
    assert all((small / name).stat().st_ino == before[name] for name in ("optimizer.bin", "scheduler.bin"))
    assert {path.stat().st_ino for path in small.rglob("*")} >= set(before.values())


@pytest.mark.parametrize("name", ["a.safetensors", "a.bin"])
@pytest.mark.parametrize("kernel", ["copies", "stops half-way", "refuses"])
def test_copied_tensors_keep_their_place_in_a_block_so_that_reflinks_can_share_them(
    tmp_path, monkeypatch, name, kernel
):
    tensors, is_zip = {"small": torch.randn(3), "x": torch.randn(70_001), "y": torch.randn(99_999)}, ".bin" in name
    (torch.save if is_zip else safetensors.torch.save_file)(tensors, tmp_path / name)
    old = detect.state_dict(detect.read(tmp_path / name))
    renamed = {f"longer.{key}": tensor for key, tensor in old.items()}
    if kernel != "copies" and hasattr(os, "copy_file_range"):
        tries = [os.copy_file_range] if kernel == "stops half-way" else []
        monkeypatch.setattr(os, "copy_file_range", lambda *a: (tries.pop() if tries else refusal(errno.EXDEV))(*a))

    def write(stream):
        return torchzip.write(stream, renamed) if is_zip else ours.write(stream, ours.Safetensors(renamed, None))

    disk.create(path := tmp_path / f"new-{name}", write)
    write(plain := io.BytesIO())
    assert path.read_bytes() == plain.getvalue()
    loaded, new = (torch.load if is_zip else safetensors.torch.load_file)(path), detect.state_dict(detect.read(path))
    assert all(torch.equal(loaded[f"longer.{key}"], tensor) for key, tensor in tensors.items())
    assert all((new[f"longer.{key}"].in_file.offset - old[key].in_file.offset) % bulk.BLOCK == 0 for key in "xy")


def test_of_real_repairs_started_together_one_does_the_work(small):
    original = contents(small)
    command = [sys.executable, "-m", "ckptfix", "repair", small]
    processes = [subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) for _ in "123"]
    outputs = [process.communicate()[0] for process in processes]
    assert sum(b"Repaired." in output for output in outputs) == 1
    assert all(any(word in out for word in (b"Repaired.", b"another ckptfix", b"Nothing to")) for out in outputs)
    assert (Report("undo", small)["repairs"], contents(small)) == (1, original)


def test_the_claim_of_another_machine_holds_until_its_lease_ends(small):
    (claim := small / disk.HOME / "lock.abc.1.def").parent.mkdir()
    claim.touch()
    assert "on another machine" in Report("repair", small)["error"]
    with pytest.raises(BusyError), disk.locked(small, shared=True):
        pass
    os.utime(claim, (time.time() - claims.LEASE - 1,) * 2)
    assert Report("repair", small).exit_code == 0
    assert not claim.exists()


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "full")], ids=["ctrl-c", "error"])
def test_when_one_large_file_fails_those_being_written_beside_it_stop(tmp_path, monkeypatch, error):
    together, threads = threading.Barrier(2, timeout=60), threading.active_count()

    def failing(_):
        together.wait()
        raise error

    def endless(stream):
        together.wait()
        while True:
            stream.write(b"x")

    monkeypatch.setattr(bulk, "cores", lambda: 2)
    files = [(tmp_path / write.__name__, NewFile(write, 1 << 30, ""), tmp_path) for write in (failing, endless)]
    with pytest.raises(type(error)):
        writing.create_all(files)
    assert threading.active_count() == threads


def test_what_is_written_and_what_is_copied_arrive_in_order(tmp_path):
    (source := tmp_path / "source").write_bytes(os.urandom(1 << 19))
    pieces = [os.urandom(size) for size in (5, 3 << 20, 3 << 20, 7, 9 << 20, 1 << 20)]

    def write(stream):
        for _ in range(2):
            for piece in pieces:
                stream.write(reused := bytearray(piece))
                reused[0] ^= 1
            writing.copy_of(source)(stream)

    disk.create(tmp_path / "new", write)
    assert (tmp_path / "new").read_bytes() == 2 * b"".join([*pieces, source.read_bytes()])


def commit_large_files(folder, review):
    names = ("a", "b")
    for name in names:
        (folder / name).write_bytes(b"old")
    new = {name: NewFile(lambda stream: stream.write(bytes(STRIDE + 1)), STRIDE + 1, name) for name in names}
    files = {name: folder / name for name in names}
    with disk.locked(folder):
        commit.commit(folder, Changes(new, frozenset(), "a", ()), review, disk.stamps(files), lambda: files)


@pytest.mark.parametrize("code", [errno.EIO, errno.ENOSPC])
def test_a_sync_that_fails_only_once_as_on_linux_stops_the_change(tmp_path, monkeypatch, code):
    real, first, running = os.fsync, iter([refusal(code)]), threading.active_count()

    def sync(descriptor):
        (next(first, real) if os.fstat(descriptor).st_size > STRIDE else real)(descriptor)

    monkeypatch.setattr(os, "fsync", sync)
    with pytest.raises(OSError, match=r"0001/new/[ab]") as raised:
        commit_large_files(tmp_path, lambda _: None)
    assert (raised.value.errno, threading.active_count()) == (code, running)
    assert contents(tmp_path) == dict.fromkeys("ab", hashlib.sha256(b"old").hexdigest())


def test_a_large_file_has_the_fingerprint_that_the_manual_describes(tmp_path):
    data = os.urandom((70 << 20) + 3)
    (file := tmp_path / "big").write_bytes(data)
    new = NewFile(lambda stream: stream.write(data[1:]), len(data), "big")
    files = {"big": file}
    with disk.locked(tmp_path):
        changes = Changes({"big": new}, frozenset(), "big", ())
        commit.commit(tmp_path, changes, lambda _: None, disk.stamps(files), lambda: files)

    def as_the_manual_says(content):
        mibs = (content[at : at + (1 << 20)] for at in range(0, len(content), 1 << 20))
        crcs = b"".join(zlib.crc32(mib).to_bytes(4, "little") for mib in mibs)
        return "crcs:" + hashlib.sha256(len(content).to_bytes(8, "little") + crcs).hexdigest()

    ((entry,),) = (record.entries for record in journal.read_all(tmp_path))
    assert (entry.before, entry.after) == (as_the_manual_says(data), as_the_manual_says(data[1:]))
