"""The samples, the command line, and ways to break a checkpoint."""

import hashlib
import json
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from click.testing import CliRunner

from ckptfix.cli.main import main
from tests.stack import TEXT_MODEL

ROOT = Path(__file__).parent.parent
CASES = ROOT / "samples/cases"
BASES = ROOT / "samples/bases"
WEIGHTS = "pytorch_lora_weights.safetensors"


@dataclass
class Sample:
    name: str

    def __post_init__(self):
        self.facts = json.loads((CASES / self.name / "case.json").read_text())
        self.flags = [word for flag in self.facts["flags"] for word in flag.split("=", 1)]
        self.base = BASES / self.flags[self.flags.index("--pretrained_model_name_or_path") + 1]
        self.command = ["--", "python", self.facts["script"], *self.flags]
        self.target = self.command if self.facts["needs_command"] else []
        self.lossy = ["--lossy"] if self.facts["lossy"] else []
        # Its only fault is that it is from the older libraries, and those are installed.
        self.is_native = bool(TEXT_MODEL) and self.name.startswith("tf4-")

    def copy(self, into):
        """One of transformers 5 gets the keys that the installed transformers would have saved."""
        folder = Path(shutil.copytree(CASES / self.name / self.facts["checkpoint"], into / self.facts["checkpoint"]))
        if TEXT_MODEL and self.facts["libraries"]["transformers"] >= "5" and "--train_text_encoder" in self.flags:
            with safetensors.safe_open(folder / WEIGHTS, "pt") as file:
                metadata = file.metadata()
            old = load(folder / WEIGHTS)
            new = {re.sub(r"^text_encoder\.(?=encoder)", f"text_encoder.{TEXT_MODEL}", k): v for k, v in old.items()}
            safetensors.torch.save_file(new, folder / WEIGHTS, metadata)
        return folder


def samples(**facts):
    """The SD and SDXL LoRA runs whose case.json has one of the given values for each fact."""
    every = [Sample(path.name) for path in sorted(CASES.iterdir()) if "lora" in path.name and "flux" not in path.name]
    every += [Sample("sdxl-dora-te")]
    return [s.name for s in every if all(s.facts[fact] in allowed for fact, allowed in facts.items())]


def environment(folder, **versions):
    """A Python whose only packages are the records of these libraries, which is all that --python reads."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", folder], check=True)
    for name, version in versions.items():
        record = next(folder.glob("lib/*/site-packages")) / f"{name}-{version}.dist-info"
        record.mkdir()
        (record / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
    return ["--python", folder / "bin/python"]


def cli(*words):
    return CliRunner().invoke(main, [str(word) for word in words], catch_exceptions=False)


class Report(dict):
    """A command's JSON, with its exit code."""

    def __init__(self, verb, *words):
        result = cli(verb, "--json", *words)
        super().__init__(json.loads(result.stdout))
        self.exit_code = result.exit_code

    @classmethod
    def of(cls, printed, exit_code):
        """Return the report of a command that has run in another process."""
        report = cls.__new__(cls)
        report.update(printed)
        report.exit_code = exit_code
        return report

    @property
    def codes(self):
        return {finding["code"] for finding in self["findings"]}

    def finding(self, code):
        (finding,) = (finding for finding in self["findings"] if finding["code"] == code)
        return finding


def contents(folder, *, backups=True):
    files = (path for path in folder.rglob("*") if backups or ".ckptfix" not in path.parts)
    return {
        path.relative_to(folder).as_posix(): path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest()
        for path in files
    }


@contextmanager
def editing(path, metadata=None):
    """Load a file with the real library, and save it again afterwards."""
    if path.suffix == ".safetensors":
        value = safetensors.torch.load(path.read_bytes())
        yield value
        safetensors.torch.save_file({key: tensor.clone() for key, tensor in value.items()}, path, metadata)
    else:
        value = torch.load(path, weights_only=False)
        yield value
        torch.save(value, path)


@contextmanager
def editing_json(path):
    value = json.loads(path.read_text())
    yield value
    path.write_text(json.dumps(value))


def load(path):
    return safetensors.torch.load(path.read_bytes()) if path.suffix == ".safetensors" else torch.load(path)


def rename_keys(folder, rename, file=WEIGHTS):
    with editing(folder / file) as weights:
        renamed = {rename(key): weights.pop(key) for key in list(weights)}
        weights.update(renamed)


def swap_layers(folder, first, second):
    """Exchange the Adam states of two LoRA layers, given by their positions among the layers."""
    with editing(folder / "optimizer.bin") as optimizer:
        state = optimizer["state"]
        for part in (0, 1):
            one, other = 2 * first + part, 2 * second + part
            state[one], state[other] = state[other], state[one]
