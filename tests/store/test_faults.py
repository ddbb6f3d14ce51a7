"""Stop a change at each of its file operations in turn, by an error and by death."""

import errno
import itertools
import os
import shutil
import sys
from pathlib import Path

import pytest

from ckptfix.store import commit, copy, disk, journal, rollback
from ckptfix.store.changes import Changes, NewFile

OLD = {"gate": b"old gate", "replaced": b"old", "removed": b"gone", "kept": b"same", "deep/replaced": b"old deep"}
NEW = {"replaced": b"new", "added": b"added", "deep/replaced": b"new deep"}
OPERATIONS = [(os, "fsync"), (os, "rmdir"), (Path, "replace"), (Path, "unlink"), (Path, "mkdir"), (Path, "rmdir")]
pytestmark = [
    pytest.mark.skipif(sys.platform == "win32", reason="needs fork"),
    pytest.mark.filterwarnings("ignore:.*fork"),
]


def files(folder):
    return {name: path.read_bytes() for name, path in disk.listing(folder).items()}


def laid_out(folder, content):
    shutil.rmtree(folder, ignore_errors=True)
    for name, data in content.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(data)
    return folder


def changes(writes):
    new = {name: NewFile(lambda stream, data=data: stream.write(data), 9, "kept") for name, data in writes.items()}
    return Changes(new, frozenset({"removed"}), "gate", ("test",))


def undo(folder):
    rollback.undo(folder, journal.read_all(folder))


def apply(folder, writes):
    commit.commit(
        folder, changes(writes), lambda _: None, disk.stamps(disk.listing(folder)), lambda: disk.listing(folder)
    )


def is_stopped(action, at, how):
    """Run it in a child whose operation number `at` fails. False if there were fewer operations than that."""
    if child := os.fork():
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        assert code in (0, 1), "it raised something other than the injected error"
        return code == 1
    calls, code = itertools.count(), 2

    def failing(real):
        def operation(*args, **kwargs):
            number = next(calls)
            if number == at and how == "death":
                os._exit(1)
            if number == at or (number > at and how == "lasting error"):
                raise KeyboardInterrupt if how == "ctrl-c" else OSError(errno.ENOSPC, "injected")
            return real(*args, **kwargs)

        return operation

    try:
        for owner, name in OPERATIONS:
            setattr(owner, name, failing(getattr(owner, name)))
        action()
        code = int(next(calls) > at)
    except (OSError, KeyboardInterrupt):
        code = int(next(calls) > at) or 2
    finally:
        os._exit(code)


@pytest.mark.parametrize("how", ["death", "error", "lasting error", "ctrl-c"])
@pytest.mark.parametrize("gate", ["kept", "replaced", "added"])
@pytest.mark.parametrize("stopped", ["repair", "undo"])
def test_no_stop_leaves_a_mix_that_loads_or_loses_a_byte(tmp_path, stopped, gate, how):
    old = {name: data for name, data in OLD.items() if name != "gate" or gate != "added"}
    writes = NEW | ({} if gate == "kept" else {"gate": b"new gate"})
    new = {name: data for name, data in (old | writes).items() if name != "removed"}
    folder = tmp_path / "checkpoint-1"
    for at in itertools.count():
        laid_out(folder, old)
        if stopped == "undo":
            apply(folder, writes)
        if not is_stopped(lambda: apply(folder, writes) if stopped == "repair" else undo(folder), at, how):
            break
        if files(folder) not in (old, new):
            assert "gate" not in files(folder)
            assert rollback.is_interrupted(journal.read_all(folder))
        rollback.settle(folder)
        assert files(folder) in (old, new)
        undo(folder)
        assert files(folder) == old
        assert not (folder / disk.HOME).exists()
    assert at > 15
    assert files(folder) == (new if stopped == "repair" else old)


@pytest.mark.parametrize("how", ["death", "error"])
def test_a_stopped_copy_is_whole_or_marked_or_empty(tmp_path, how):
    source, output = laid_out(tmp_path / "source", OLD), tmp_path / "made/checkpoint-1"
    new = {name: data for name, data in (OLD | NEW).items() if name != "removed"}
    for at in itertools.count():
        shutil.rmtree(output.parent, ignore_errors=True)
        if not is_stopped(lambda: copy.write_copy(disk.listing(source), changes(NEW), output), at, how):
            break
        assert files(source) == OLD
        if output.exists() and files(output) not in ({}, new):
            assert copy.is_incomplete(output)
            assert "gate" not in files(output)
    assert files(output) == new
