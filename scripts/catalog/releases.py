"""Build the classes under the older releases of their libraries, and find the orders that have changed since."""

import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

from ckptfix.targets import build_empty

# Orders don't change within a minor release. Each list has those before the installed one, the newest first.
_MINOR = {library: int(metadata.version(library).split(".")[1]) for library in ("diffusers", "transformers")}
OLDER = {
    "diffusers": [f"0.{minor}" for minor in range(_MINOR["diffusers"] - 1, 10, -1)],
    "transformers": [
        *(f"5.{minor}" for minor in reversed(range(_MINOR["transformers"]))),
        *(f"4.{minor}" for minor in range(57, 45, -1)),
    ],
}
# An older release needs none of these, and may fail to import beside their newer ones.
_HIDDEN = {"diffusers", "transformers", "peft", "accelerate", "bitsandbytes", "kernels"}


def described(library, release, requests, work):
    """Return what `build_empty` says of these requests under a release, which is installed into the folder `work`."""
    folders = [_installed(work, f"{library}=={release}.*", with_dependencies=library == "transformers")]
    if library == "diffusers" and release < "0.36":
        folders.append(_installed(work, "huggingface_hub==0.25.2" if release < "0.33" else "huggingface_hub==0.36.*"))
    hiding = f"import sys; sys.modules.update(dict.fromkeys({sorted(_HIDDEN - {library})}))\n"
    program = hiding + Path(build_empty.__file__).read_text(encoding="utf-8")
    done = subprocess.run(
        [sys.executable, "-c", program],
        input=json.dumps(requests),
        env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, folders))},
        capture_output=True,
        text=True,
        check=True,
    )
    models = json.loads(done.stdout.splitlines()[-1])
    if not any(models):
        raise RuntimeError(f"{library} {release} builds nothing here")
    return models


def _installed(work, requirement, *, with_dependencies=False):
    folder = work / requirement.removesuffix(".*").replace("==", "-")
    if not folder.exists():
        options = ["--quiet", "--no-compile", "--target", folder, *([] if with_dependencies else ["--no-deps"])]
        subprocess.run([sys.executable, "-m", "pip", "install", *options, requirement], check=True)
    return folder


def changed(old, new):
    """Return the modules whose children had another order, each with its old orders and the new ones that agree."""
    found = {}
    for parent, old_orders in old.items():
        if contradicted := [order for order in new.get(parent, ()) if _contradicts(order, old_orders, new[parent])]:
            found[parent] = [*old_orders, *(order for order in new[parent] if order not in contradicted)]
    return found


def _contradicts(order, old_orders, new_orders):
    """Return whether an old order has some of these children the other way round, and is none of today's."""
    gone = [old for old in old_orders if not any(is_within(old, new) for new in new_orders)]
    return any(_shared(order, old) != _shared(old, order) for old in gone)


def is_within(order, other):
    return _shared(other, order) == order.split()


def _shared(order, other):
    return [word for word in order.split() if word in other.split()]
