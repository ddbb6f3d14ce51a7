"""Python runs this first in each process of the training command, since its folder leads `PYTHONPATH`.

It imports ckptfix by its location, so that the rest of ckptfix's environment stays out of the script's.
"""

import os
import sys


def _run_shadowed_sitecustomize() -> None:
    """Run the environment's own `sitecustomize`, which this file hides, if there is one."""
    from importlib import machinery, util

    here = os.path.dirname(os.path.abspath(__file__))  # noqa: PTH100, PTH120
    others = [entry for entry in sys.path if os.path.abspath(entry) != here]  # noqa: PTH100
    spec = machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        spec.loader.exec_module(util.module_from_spec(spec))


def _start() -> None:
    """Import ckptfix by its location, and start verify's watcher or the hook, as the environment says."""
    from importlib import import_module, util
    from pathlib import Path

    package = Path(__file__).resolve().parents[3]
    spec = util.spec_from_file_location("ckptfix", package / "__init__.py", submodule_search_locations=[str(package)])
    assert spec
    assert spec.loader
    sys.modules["ckptfix"] = util.module_from_spec(spec)
    spec.loader.exec_module(sys.modules["ckptfix"])
    if "CKPTFIX_WATCH" in os.environ:
        import_module("ckptfix.live.launch.arming").arm(Path(os.environ["CKPTFIX_WATCH"]))
    else:
        import_module("ckptfix.live.guard.arming").arm(lossy=os.environ["CKPTFIX_RUN"] == "lossy")


class _Refusal:
    """An import finder for a Python that is too old, which exits when accelerate is imported.

    So a helper program may run on an older Python, but a training script may not.
    """

    def find_spec(self, name: str, *_: object) -> None:
        if name == "accelerate":
            sys.exit(f"ckptfix can't guard {sys.executable}, which must be Python 3.10 or later")


try:
    _run_shadowed_sitecustomize()
finally:
    if "CKPTFIX_RUN" in os.environ and sys.version_info < (3, 10):
        sys.meta_path.insert(0, _Refusal())
    elif os.environ.keys() & {"CKPTFIX_WATCH", "CKPTFIX_RUN"}:
        try:
            _start()
        except Exception as error:  # Unwatched, the script would train on, and write.
            print(
                f"ckptfix can't watch {sys.executable}, which must be Python 3.10 or later: {error!r}", file=sys.stderr
            )
            os._exit(1)
