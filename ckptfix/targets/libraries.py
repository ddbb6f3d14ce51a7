"""The versions of the training libraries, read without importing them."""

import json
import os
import re
import sys
from pathlib import Path

from ckptfix.core.errors import CkptfixError
from ckptfix.core.target import Libraries

NAMES = ("torch", "diffusers", "transformers", "accelerate", "peft", "numpy")
_PROBE = """
import json, sys
sys.path[:] = [entry for entry in sys.path if entry]
from importlib import metadata
print(json.dumps({name: d.version for name in sys.argv[1:] for d in list(metadata.distributions(name=name))[:1]}))
"""


def read(python: str | None = None) -> Libraries:
    """Those of this environment, or of the one that `python` belongs to."""
    if python is None:
        return Libraries(_in_folder_names() or _in_metadata())
    import subprocess

    try:
        done = subprocess.run([python, "-c", _PROBE, *NAMES], capture_output=True, text=True, timeout=60, check=True)
        versions = dict(json.loads(done.stdout.splitlines()[-1]))
    except OSError as error:
        raise CkptfixError(f"--python {python} can't be run: {error.strerror}") from error
    except (subprocess.SubprocessError, ValueError, TypeError, IndexError) as error:
        raise CkptfixError(f"--python {python} is not a working Python 3.8 or later") from error
    if "diffusers" not in versions and "transformers" not in versions:
        raise CkptfixError(
            f"--python {python} has neither diffusers nor transformers; give the one that you train with"
        )
    return Libraries(versions)


def _in_metadata() -> dict[str, str]:
    from importlib import metadata

    return {name: d.version for name in NAMES for d in list(metadata.distributions(name=name))[:1]}


def _in_folder_names() -> dict[str, str] | None:
    """`importlib.metadata` would be a tenth of a small inspection. None unless each is `NAME-VERSION.dist-info`."""
    versions: dict[str, str] = {}
    record = re.compile(rf"(?i)({'|'.join(NAMES)})(?:-([0-9][0-9a-z.+]*)(?=\.dist-info)|-.*)?\.(?:dist|egg)-info")
    for entry in sys.path:
        try:
            found = [match for name in os.listdir(entry or ".") if (match := record.fullmatch(name))]  # noqa: PTH208
        except FileNotFoundError:
            continue
        except OSError:  # A zip, perhaps.
            return None
        here = {match[1].lower(): match[2] for match in found}
        is_whole = all(Path(entry, match[0], "METADATA").is_file() for match in found)
        if entry.endswith(".egg") or len(here) < len(found) or not (is_whole and all(here.values())):
            return None
        versions = here | versions
    return {name: versions[name] for name in NAMES if name in versions}
