"""Copies of the samples that ai-toolkit, SimpleTuner and OneTrainer wrote."""

import os
import shutil
import time

from tests.support import ROOT

SAMPLES = ROOT / "samples/trainers"
JOB_FILES = ("mylora_000000002.safetensors", "mylora_000000004.safetensors", "mylora.safetensors")
BACKUPS = ("2026-08-20_10-00-02-backup-2-0-2", "2026-08-20_10-00-04-backup-4-0-4")


def renew(*files):
    """Give the files the newest change times, in this order."""
    for file in files:
        time.sleep(0.011)
        file.chmod(0o644)


def age(folder):
    """A save that has just changed is watched for a while, to see whether it is being written."""
    for path in (*folder.rglob("*"), folder):
        os.utime(path, (1000, 1000))


def cut(file):
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])


def ai_toolkit(folder):
    shutil.copytree(SAMPLES / "ai-toolkit", folder, copy_function=shutil.copyfile)
    renew(*(folder / name for name in JOB_FILES))
    return folder


def simpletuner(folder):
    """Return the newer of its two checkpoints, which are put beside this folder."""
    shutil.copytree(SAMPLES / "simpletuner", folder.parent / "out")
    return folder.parent / "out/checkpoint-4"


def onetrainer(folder):
    """Return the newer of its two backups, which are put in a workspace beside this folder."""
    shutil.copytree(SAMPLES / "onetrainer", folder.parent / "workspace/backup")
    return folder.parent / "workspace/backup" / BACKUPS[1]
