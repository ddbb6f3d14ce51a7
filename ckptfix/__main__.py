"""`python -m ckptfix`."""

from ckptfix.cli.main import main

main(prog_name="ckptfix")
