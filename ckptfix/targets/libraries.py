"""Read the versions of the training libraries without importing them."""

import json
import subprocess
from importlib import metadata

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
    """Return the library versions of this environment, or of the one that `python` belongs to."""
    if python is None:
        return Libraries(_installed())

    try:
        result = subprocess.run([python, "-c", _PROBE, *NAMES], capture_output=True, text=True, timeout=60, check=True)
        versions = dict(json.loads(result.stdout.splitlines()[-1]))
    except OSError as error:
        raise CkptfixError(f"--python {python} can't be run: {error.strerror}") from error
    except (subprocess.SubprocessError, ValueError, TypeError, IndexError) as error:
        raise CkptfixError(f"--python {python} is not a working Python 3.8 or later") from error
    if "diffusers" not in versions and "transformers" not in versions:
        raise CkptfixError(
            f"--python {python} has neither diffusers nor transformers; give the one that you train with"
        )
    return Libraries(versions, python)


def _installed() -> dict[str, str]:
    return {name: package.version for name in NAMES for package in list(metadata.distributions(name=name))[:1]}
