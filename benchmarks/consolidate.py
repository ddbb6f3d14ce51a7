"""The time and peak memory of `inspect` and `consolidate`, for shards of several sizes. Linux only.

python benchmarks/consolidate.py [MB of weights ...]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SAVE = """
import sys, torch, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor, Shard
mesh = torch.distributed.init_device_mesh("cpu", (2,))
part = DTensor.from_local(torch.rand(int(sys.argv[2]) * 1000 // 32, 1000) + 1, mesh, [Shard(0)])
weights = {f"layer{index}.weight": part for index in range(4)}
state = {key: {"step": torch.tensor(9.0), "exp_avg": part, "exp_avg_sq": part} for key in weights}
group = {"params": list(weights), "lr": 1e-4, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0, "amsgrad": False}
dcp.save({"model": weights}, checkpoint_id=f"{sys.argv[1]}/pytorch_model_fsdp_0")
dcp.save({"optimizer": {"state": state, "param_groups": [group]}}, checkpoint_id=f"{sys.argv[1]}/optimizer_0")
"""
TORCHRUN = ["-m", "torch.distributed.run", "--standalone", "--local_addr", "127.0.0.1", "--nproc_per_node", "2"]


def measured(*words):
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "ckptfix", *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, words
    seconds = f"{time.perf_counter() - start:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU)"
    return f"{words[0]} {seconds}, {usage.ru_maxrss * 1024 / 1e6:.0f} MB"


for megabytes in sys.argv[1:] or ["100", "1000"]:
    with tempfile.TemporaryDirectory() as temporary:
        work = Path(temporary)
        (work / "save.py").write_text(SAVE)
        subprocess.run([sys.executable, *TORCHRUN, work / "save.py", work / "shards", megabytes], check=True)
        size = sum(file.stat().st_size for file in work.glob("shards/*/*"))
        inspect, consolidate = (
            measured("inspect", work / "shards"),
            ("consolidate", work / "shards", "--output", work / "plain"),
        )
        print(f"{size / 1e9:.1f} GB of shards: {inspect}; {measured(*consolidate)}")
