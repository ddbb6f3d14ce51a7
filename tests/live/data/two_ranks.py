"""One job of two ranks that makes several runs, since starting the processes takes longer than all of them."""

import json
import os
from pathlib import Path

import torch

import ckptfix
from tests.live.data.train import main

FLAGS = ["--samples", "20", "--resume_from_checkpoint", "latest"]
VALIDATING = ["--validates", "--all_save"]
RANK = os.environ["RANK"]


def guarded(*flags):
    return main([*FLAGS, *flags], ckptfix.guard)


found = {"twin": main([*FLAGS, "--output_dir", "twin"])}
found["parts"] = [guarded("--stop_at", step) for step in ("3", "5", "0")]
found["validating twin"] = main([*FLAGS, *VALIDATING, "--output_dir", "validating-twin"])
guarded(*VALIDATING, "--output_dir", "validating", "--stop_at", "7", "--ends_with", "another step")
found["validating"] = guarded(*VALIDATING, "--output_dir", "validating")
guarded("--output_dir", "changed", "--stop_at", "7")
found["one rank's data changed"] = guarded("--output_dir", "changed", "--shift", RANK)
Path(f"result-{RANK}.json").write_text(json.dumps(found))
torch.distributed.barrier()
torch.distributed.destroy_process_group()  # Otherwise gloo may abort as the process exits.
