"""The quick dataclasses behave as frozen ones do."""

import subprocess
import sys
from dataclasses import asdict, field, replace

from ckptfix.immutable import immutable, immutable_by_identity
from tests.support import ROOT


@immutable
class Point:
    x: int
    tags: tuple = field(default_factory=tuple)


@immutable
class Lookalike:
    x: int
    tags: tuple = ()


@immutable_by_identity
class Handle:
    x: int


def test_values_of_one_class_are_equal_by_all_their_fields():
    assert len({Point(1), Point(1, ()), Point(2), Point(1, ("a",)), Lookalike(1), (1, ())}) == 5


def test_one_by_identity_equals_only_itself():
    handle = Handle(1)
    assert len({handle, handle, Handle(1)}) == 2


def test_the_functions_of_dataclasses_take_them():
    assert asdict(replace(Point(1), tags=("a",))) == {"x": 1, "tags": ("a",)}
    assert repr(Point(1)) == "Point(x=1, tags=())"


def test_mypy_refuses_an_assignment(tmp_path):
    classes = "".join(
        f"@{kind}\nclass A{n}:\n    x: int\nA{n}(1).x = 2\n"
        for n, kind in enumerate(["immutable", "immutable_by_identity"])
    )
    program = f"from ckptfix.immutable import immutable, immutable_by_identity\n{classes}"
    options = ["--config-file=", "--follow-imports=skip", f"--cache-dir={tmp_path}", "ckptfix/immutable.py"]
    (tmp_path / "use.py").write_text(program)
    command = [sys.executable, "-m", "mypy", *options, tmp_path / "use.py"]
    said = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout
    assert said.count("is read-only") == 2, said
