"""ckptfix: the fsck of training checkpoints. The command line is its interface; every submodule is internal."""

__version__ = "0.1.0"
