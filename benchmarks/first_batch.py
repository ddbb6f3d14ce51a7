"""How long a resume at batch 100,000 takes to its first batch, beside a fresh start. It exits 1 above twice as long.

    python benchmarks/first_batch.py

Each start is a process of its own under `ckptfix run`. A sample is a JPEG of 512 x 512 that is decoded and cropped. The
checkpoint is made by a real run of 100,000 steps, in which alone the samples after the first batch are not decoded.
"""

import io
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

STEPS, BATCH_SIZE, SAMPLES, ROUNDS = 100_000, 4, 500_000, 3


def train(folder, mode, workers, started):
    import numpy as np
    import torch
    from accelerate import Accelerator
    from accelerate.utils import set_seed
    from PIL import Image

    set_seed(0)
    jpeg = io.BytesIO()
    Image.fromarray(np.random.randint(0, 255, (512, 512, 3), np.uint8)).save(jpeg, "JPEG")

    class Photos(torch.utils.data.Dataset):
        fetched = 0

        def __len__(self):
            return SAMPLES

        def __getitem__(self, index):
            top, self.fetched = int(torch.randint(8, ())), self.fetched + 1
            if mode == "make" and BATCH_SIZE < self.fetched <= STEPS * BATCH_SIZE:
                return torch.zeros(3)
            return torch.tensor(np.asarray(Image.open(io.BytesIO(jpeg.getvalue())))[top:].mean((0, 1))).float()

    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(3, 1)
    loader = torch.utils.data.DataLoader(Photos(), BATCH_SIZE, shuffle=True, num_workers=workers)
    model, optimizer, loader = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1e-9), loader)
    if mode == "resume":
        accelerator.load_state(folder)
    asked = time.time()
    for _epoch in range(1):
        for step, batch in enumerate(loader, 1):
            if mode != "make":
                return print(json.dumps([step, time.time() - started, time.time() - asked]))
            accelerator.backward(model(batch).sum())
            optimizer.step()
            if step == STEPS:
                return accelerator.save_state(folder)
    return None


def start(folder, mode, workers):
    command = [sys.executable, "-m", "ckptfix", "run", "--", sys.executable, __file__, folder, mode, workers]
    done = subprocess.run([*map(str, command), str(time.time())], capture_output=True, text=True, check=True)
    return json.loads(done.stdout or "null")


def main():
    print("| Workers | From | Fresh start | Resume | Ratio |\n|---|---|---|---|---|")
    worst = 0
    with tempfile.TemporaryDirectory() as work:
        folder = Path(work, f"checkpoint-{STEPS}")
        start(folder, "make", 0)
        for workers in (0, 2):
            rounds = [[start(folder, mode, workers) for mode in ("fresh", "resume")] for _ in range(ROUNDS)]
            assert all((fresh[0], resumed[0]) == (1, STEPS + 1) for fresh, resumed in rounds), rounds
            for column, origin in ((1, "the command's start"), (2, "the loop's first request")):
                fresh, resumed = (statistics.median(pair[which][column] for pair in rounds) for which in (0, 1))
                print(f"| {workers} | {origin} | {fresh:.2f} s | {resumed:.2f} s | {resumed / fresh:.2f} x |")
                worst = max(worst, resumed / fresh if column == 1 else 0)
    return int(worst > 2)


if __name__ == "__main__":
    if sys.argv[1:]:
        train(sys.argv[1], sys.argv[2], int(sys.argv[3]), float(sys.argv[4]))
    else:
        sys.exit(main())
