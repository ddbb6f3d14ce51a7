"""The `ckptfix` program, and `python -m ckptfix`."""

import gc


def start() -> None:
    """What is imported lasts as long as the process, so the collector need never look through it, nor at exit."""
    gc.disable()
    from ckptfix.cli.main import main

    gc.freeze()
    gc.enable()
    main(prog_name="ckptfix")


if __name__ == "__main__":
    start()
