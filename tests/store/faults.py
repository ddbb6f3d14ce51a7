"""Stop a change at each of its file operations in turn, and check what is left. `test_faults.py` runs this.

It is a process of its own, since an audit hook can't be taken off, and since forking is slow once torch is loaded.
The hook sees every open, listing, rename, deletion, lock and change of mode, by whichever function it is made.
"""

import errno
import fcntl
import io
import itertools
import json
import os
import shutil
import signal
import sys
import time
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

from ckptfix.cli.main import main
from ckptfix.core.errors import CkptfixError
from ckptfix.store import commit, copy, disk, journal, rollback
from ckptfix.store.changes import Changes, NewFile
from ckptfix.store.stream import Stream

AUDITED = {
    "open",
    "fcntl.flock",
    *(f"os.{name}" for name in ["listdir", "scandir", "mkdir", "rmdir", "rename", "remove"]),
}
AUDITED |= {"os.chmod", "os.chown", "os.utime"}
STOPS = ("error", "lasting error", "late error", "ctrl-c", "death")
GATE = "optimizer.bin"


class Injector:
    def __init__(self, root):
        self.root, self.on_operation = str(root), None
        sys.addaudithook(self._audited)
        os.fsync = lambda _: self._operation("sync")  # Only a power cut would show that the real one is left out.
        real_write = Stream.write

        def write(stream, data):
            half = real_write(stream, data[: len(data) // 2])
            stream.flush()
            self._operation("write")
            return half + real_write(stream, data[half:])

        Stream.write = write

    def _audited(self, event, args):
        if self.on_operation and event in AUDITED:
            path = "" if isinstance(args[0], int) else os.fspath(args[0])
            if path.startswith(self.root) or not path.startswith("/"):
                self._operation(event, *args[:2])

    def _operation(self, *what):
        if handler := self.on_operation:
            self.on_operation = None
            try:
                handler(*what)
            finally:
                self.on_operation = handler

    def run(self, action, at, how):
        """What `action` returns, and whether it came as far as operation number `at`. `how` may be a function."""
        calls = itertools.count()

        def on_operation(_, *args):
            number = next(calls)
            if number == at and callable(how):
                how()
            elif number == at or (number > at and how == "lasting error"):
                if how == "death":
                    os.kill(os.getpid(), signal.SIGKILL)
                if how == "late error":  # On NFS, a rename that is reported to have failed may have been done.
                    Path(args[0]).replace(args[1])
                raise KeyboardInterrupt if how == "ctrl-c" else OSError(errno.EIO, "injected")

        def armed():
            self.on_operation = on_operation
            try:
                return action()
            finally:
                self.on_operation = None

        if how == "death":
            code = in_child(armed)
            return code, code == -signal.SIGKILL
        return armed(), next(calls) > at

    def sweep(self, prepare, action, how):
        """Yields the exit code after each stop. An error is tried at reads too; other stops there would be repeats."""
        events = []
        prepare()
        self.on_operation = lambda event, *args: events.append("read" if is_read(event, *args) else event)
        assert action() == 0
        self.on_operation = None
        for at, event in enumerate(events):
            if event == "os.rename" or (how != "late error" and (event != "read" or how == "error")):
                prepare()
                code, is_reached = self.run(action, at, how)
                assert is_reached
                yield code


def is_read(event, *args):
    return event in ("os.listdir", "os.scandir") or (event == "open" and args[1] in ("r", None))


def in_child(action):
    if child := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    code = 99
    try:
        code = action()
    finally:
        os._exit(code)


def cli(*words, into=None):
    with redirect_stdout(into or io.StringIO()), redirect_stderr(io.StringIO()):
        try:
            main([str(word) for word in words])
        except SystemExit as end:
            return end.code


def findings(folder):
    code = cli("inspect", folder, "--json", into=(text := io.StringIO()))
    return code, {finding["code"] for finding in json.loads(text.getvalue())["findings"]}


def tree(folder):
    """With ckptfix's own files, and None for a folder."""
    paths = sorted(folder.rglob("*"))
    return {path.relative_to(folder).as_posix(): None if path.is_dir() else path.read_bytes() for path in paths}


def loadable(content):
    return {name: data for name, data in content.items() if data is not None and not name.startswith(disk.HOME)}


def lay_out(folder, content):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for name, data in content.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).mkdir() if data is None else (folder / name).write_bytes(data)


class Judge:
    """Holds a folder to the promises. `whole` are the states that may load, from the original to the repaired one."""

    def __init__(self, folder, whole):
        self.folder, self.whole, self.seen = folder, whole, set()

    def check(self):
        left = tree(self.folder)
        state = frozenset((name.partition("/lock.")[0], data) for name, data in left.items())
        if state in self.seen:
            return
        self.seen.add(state)
        assert set(self.whole[0].values()) <= set(left.values()), "an original is gone"
        self.settle(left, is_whole=loadable(left) in self.whole)

    def settle(self, left, is_whole):
        code, codes = findings(self.folder)
        assert tree(self.folder) == left
        if not is_whole:
            assert GATE not in left, "a mix would load"
            assert (code, codes) == (1, {"interrupted"})
        elif any("/new/" in name for name in left):
            assert "interrupted" in codes
        assert cli("repair", self.folder) == 0
        assert loadable(tree(self.folder)) == self.whole[-1]
        assert "interrupted" not in findings(self.folder)[1]
        assert (cli("undo", self.folder), tree(self.folder)) == (0, self.whole[0])
        lay_out(self.folder, left)
        assert (cli("undo", self.folder), tree(self.folder)) == (0, self.whole[0])


def states(folder):
    old = tree(folder)
    assert cli("repair", folder) == 0
    return old, tree(folder)


def in_place(injector, folder, verb):
    old, repaired = states(folder)
    judge = Judge(folder, [old, loadable(repaired)])
    start, goal = (old, judge.whole[1]) if verb == "repair" else (repaired, old)
    for how in STOPS:
        for code in injector.sweep(lambda: lay_out(folder, start), lambda: cli(verb, folder), how):
            assert code in {"death": [-signal.SIGKILL], "ctrl-c": [130]}.get(how, [0, 2]), (how, code)
            now = loadable(tree(folder))
            assert code != 0 or now == goal
            assert now in judge.whole or verb == "undo" or how in ("death", "lasting error"), "it must put things back"
            judge.check()
            yield how


def one_file(injector, file):
    """A checkpoint that is one file is its own gate: it is the old one, the new one, or absent and reported."""
    folder, change = file.parent, ["set", file, "--lr", 0.5]
    old = tree(folder)
    assert cli(*change) == 0
    new = tree(folder)
    for start, words in ((old, change), (new, ["undo", file])):
        for how in ("late error", "ctrl-c", "death"):
            for _ in injector.sweep(lambda start=start: lay_out(folder, start), lambda w=words: cli(*w), how):
                left = loadable(tree(folder))
                if left not in (old, loadable(new)):
                    assert file.name not in left
                    assert findings(file) == (1, {"interrupted"})
                assert (cli("undo", file), tree(folder)) == (0, old)
                yield how


def clean(injector, folder):
    old, repaired = states(folder)
    for how in ("error", "death"):
        for _ in injector.sweep(lambda: lay_out(folder, repaired), lambda: cli("clean", folder), how):
            left = tree(folder)
            assert loadable(left) == loadable(repaired)
            assert cli("undo", folder) == 0
            assert tree(folder) in (old, loadable(repaired))
            lay_out(folder, left)
            assert (cli("clean", folder), tree(folder)) == (0, loadable(repaired))
            yield how


def output(injector, folder):
    old, repaired = states(folder)
    lay_out(folder, old)
    result = folder.parent / "made" / folder.name
    for how in ("error", "death"):
        for code in injector.sweep(
            lambda: shutil.rmtree(result.parent, ignore_errors=True),
            lambda: cli("repair", folder, "--output", result),
            how,
        ):
            assert tree(folder) == old
            left = loadable(tree(result))
            assert code != 0 or left == loadable(repaired)
            if left not in ({}, loadable(repaired)):
                assert copy.is_incomplete(result)
                assert findings(result) == (1, {"interrupted"})
                assert GATE not in left or loadable(repaired)[GATE].startswith(left[GATE])  # A cut zip doesn't load.
            yield how


def rival(injector, folder):
    """A second repair starts at each operation of the first, where only the claims can keep them apart."""
    old, repaired = states(folder)
    judge, codes = Judge(folder, [old, loadable(repaired)]), []

    def no_locks(*_):
        raise OSError(errno.ENOLCK, "no locks")

    def second():
        codes.append(in_child(lambda: cli("repair", folder)))

    fcntl.flock, time.sleep = no_locks, lambda _: None
    for code in injector.sweep(lambda: lay_out(folder, old), lambda: cli("repair", folder), second):
        assert (code, codes[-1]) in ((0, 0), (0, 2))
        assert tree(folder) == repaired
        judge.check()
        yield "second repair"
    assert set(codes) == {0, 2}


def full_disk(_, folder):
    """`folder` is on a small filesystem of its own. The check beforehand is blinded, as by a quota."""
    old, repaired = states(folder)
    judge, filler, usage = Judge(folder, [old, loadable(repaired)]), folder.parent / "filler", shutil.disk_usage

    def fill(leaving):
        filler.write_bytes(bytes(usage(folder).free - leaving))

    lay_out(folder, old)
    fill(4096)
    assert cli("repair", folder, "--json", into=(text := io.StringIO())) == 2
    assert "4.1 kB free" in text.getvalue()
    shutil.disk_usage = lambda path: usage(path)._replace(free=1 << 40)
    for free in itertools.count(0, 4096):
        filler.unlink()
        lay_out(folder, old)
        fill(free)
        if (code := cli("repair", folder, "--json", into=(text := io.StringIO()))) == 0:
            break
        assert (code, tree(folder)) == (2, old)
        assert "No space left" in text.getvalue()
        yield "full disk"
    assert loadable(tree(folder)) == judge.whole[1]
    filler.unlink()
    fill(0)
    assert (usage(folder).free, cli("undo", folder), tree(folder)) == (0, 0, old)


class StoreJudge(Judge):
    def settle(self, left, is_whole):
        if not is_whole:
            assert "gate" not in left, "a mix would load"
            assert rollback.is_interrupted(journal.read_all(self.folder))
        rollback.undo_interrupted(self.folder)
        assert loadable(tree(self.folder)) in self.whole
        rollback.undo(self.folder, journal.read_all(self.folder))
        assert loadable(tree(self.folder)) == self.whole[0]
        assert not (self.folder / disk.HOME).exists()


def store(injector, folder, gate):
    """Two changes on top of each other, with subfolders. The second's gate is `kept`, `replaced` or `added`."""

    def guarded(action):
        with suppress(OSError, KeyboardInterrupt, CkptfixError):
            action()
            return 0
        return 2

    def apply(writes, *removals):
        new = {name: NewFile(lambda stream, data=data: stream.write(data), 9, "kept") for name, data in writes.items()}
        changes, stamps = Changes(new, frozenset(removals), "gate", ("test",)), disk.stamps(disk.listing(folder))
        commit.commit(folder, changes, lambda _: None, stamps, lambda: disk.listing(folder))

    old = {"replaced": b"old", "removed": b"gone", "kept": b"same", "deep/replaced": b"old deep"}
    old |= {} if gate == "added" else {"gate": b"old gate"}
    writes = {"replaced": b"new", "added": b"added", "deep/replaced": b"new deep", "fresh/added": b"new folder"}
    writes |= {} if gate == "kept" else {"gate": b"new gate"}
    lay_out(folder, old)
    apply({"replaced": b"between"})
    between = tree(folder)
    apply(writes, "removed")
    new = tree(folder)
    assert loadable(new) == {name: data for name, data in (old | writes).items() if name != "removed"}
    judge = StoreJudge(folder, [old, loadable(between), loadable(new)])
    for start, action in [
        (between, lambda: guarded(lambda: apply(writes, "removed"))),
        (new, lambda: guarded(lambda: rollback.undo(folder, journal.read_all(folder)))),
    ]:
        for how in ("error", "late error", "death"):
            for _ in injector.sweep(lambda start=start: lay_out(folder, start), action, how):
                judge.check()
                yield how


if __name__ == "__main__":
    place, scenario, *options = Path(sys.argv[1]), *sys.argv[2:]
    if scenario == "full_disk":
        place = Path(shutil.copytree(place, Path(options.pop()) / place.name))
    stops = list(globals()[scenario](Injector(place.parent), place, *options))
    print(json.dumps({how: stops.count(how) for how in dict.fromkeys(stops)}))
