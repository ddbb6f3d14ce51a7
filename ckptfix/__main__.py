"""The `ckptfix` program, and `python -m ckptfix`."""

import gc
import os
import sys


def start() -> None:
    gc.set_threshold(50_000)  # A file's header is thousands of small objects, and none of them is garbage.
    try:
        from ckptfix.cli.main import main  # Ctrl-C may come during this import, which is most of a short run.

        main(prog_name="ckptfix")
    except KeyboardInterrupt:
        sys.exit(130)
    except OSError as error:  # The commands report their own, so this one is from printing.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # Python would try to flush the rest again as it exits.
        print(f"Error: the report can't be written: {error.strerror}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    start()
