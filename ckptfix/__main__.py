"""The `ckptfix` program, and `python -m ckptfix`."""

import gc

from ckptfix.cli.main import main


def start() -> None:
    gc.set_threshold(50_000)  # A file's header is thousands of small objects, and none of them is garbage.
    main(prog_name="ckptfix")


if __name__ == "__main__":
    start()
