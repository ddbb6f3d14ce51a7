import subprocess
import sys

import pytest

import ckptfix
from tests.support import BASES, ROOT, contents


def test_importing_ckptfix_imports_nothing_else():
    code = "import sys; before = set(sys.modules); import ckptfix; print(set(sys.modules) - before)"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert done.stdout == "{'ckptfix'}\n"


def test_every_public_name_is_there_and_in_the_manual():
    manual = (ROOT / "docs/python.md").read_text(encoding="utf-8")
    assert [name for name in ckptfix.__all__ if not (getattr(ckptfix, name) and f"`{name}" in manual)] == []


def test_inspect_repair_and_verify_return_typed_results(broken):
    before, report = contents(broken), ckptfix.inspect(str(broken))
    assert (type(report), report.verdict, report.resumes) == (ckptfix.Report, "repairable", False)
    assert ("moments-misplaced", "exact") in {(finding.code, finding.safety) for finding in report.findings}
    assert ckptfix.repair(broken, dry_run=True).fixed
    assert contents(broken) == before
    repaired = ckptfix.repair(broken, command="python train_dreambooth_lora.py --train_text_encoder")
    assert (repaired.resumes, "moments-misplaced" in {finding.code for finding in repaired.fixed}) == (True, True)
    proof = ckptfix.verify(broken, base=BASES / "tiny-sd", device="cpu")
    assert (type(proof), proof.verdict, proof.obstacle) == (ckptfix.Verification, "proved", None)


def test_a_run_folder_has_a_report_for_each_checkpoint(broken):
    assert [checkpoint.verdict for checkpoint in ckptfix.inspect(broken.parent).checkpoints] == ["repairable"]
    assert ckptfix.repair(broken.parent).resumes


def test_a_wrong_call_raises(tmp_path):
    with pytest.raises(ckptfix.CkptfixError, match="doesn't exist"):
        ckptfix.inspect(tmp_path / "nothing")
    with pytest.raises(ckptfix.CkptfixError, match="needs accelerate's Accelerator"):
        ckptfix.guard(object())
