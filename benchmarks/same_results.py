"""Record what inspect, repair and undo do with each case of a corpus, to show that new code does the same.

    python benchmarks/same_results.py RECORD CASES...

Each CASES folder is laid out like samples/cases. If the file RECORD is absent, it is written. Otherwise the results are
compared with it: the JSON, the text, the exit codes and the bytes of every file outside .ckptfix.
"""

import difflib
import hashlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

from click.testing import CliRunner

from ckptfix.cli.main import main as ckptfix


def digests(folder):
    files = (file for file in sorted(folder.rglob("*")) if file.is_file() and ".ckptfix" not in file.parts)
    return [f"{file} {hashlib.sha256(file.read_bytes()).hexdigest()}" for file in files]


def output(*words):
    result = CliRunner().invoke(ckptfix, [str(word) for word in words], catch_exceptions=False)
    return [f"$ {' '.join(map(str, words[:3]))}: exit {result.exit_code}", *result.output.splitlines()]


def results(case):
    facts = json.loads((case / "case.json").read_text())
    copy = Path(shutil.copytree(case, case.name))
    folder = next(path for path in (copy / "out" / facts["checkpoint"], copy / facts["checkpoint"]) if path.exists())
    command = ["--", "python", facts["script"], *facts["flags"]] if facts.get("script") else []
    lines = [*output("inspect", folder), *output("inspect", "--json", folder.parent), *output("latest", folder.parent)]
    for flags in ([], command, ["--lossy", *command]):
        lines += output("inspect", "--json", folder, *(flag for flag in flags if flag != "--lossy"))
        lines += [*output("repair", "--json", folder, *flags), *digests(copy)]
        lines += [*output("undo", "--json", folder), *digests(copy)]
    return [line.replace(str(Path.cwd()), "WORK") for line in lines]


def main(record, homes):
    cases = sorted(file.parent.resolve() for home in homes for file in Path(home).glob("*/case.json"))
    with tempfile.TemporaryDirectory() as work:
        os.chdir(work)
        now = {case.name: results(case) for case in cases}
    if not record.exists():
        record.write_text(json.dumps(now))
        print(f"Recorded {len(now)} cases.")
        return 0
    then = json.loads(record.read_text())
    changed = [name for name in sorted(now.keys() | then.keys()) if now.get(name) != then.get(name)]
    for name in changed:
        print(*difflib.unified_diff(then.get(name, []), now.get(name, []), name, name, n=1, lineterm=""), sep="\n")
    print(f"{len(now) - len(changed)} cases are the same, and {len(changed)} differ.")
    return int(bool(changed))


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]).absolute(), sys.argv[2:]) if len(sys.argv) > 2 else __doc__)
