import re
import runpy

from ckptfix.cli.main import main
from ckptfix.trainers.registry import LAYOUTS
from tests.support import ROOT


def test_the_page_of_findings_is_what_the_rules_say():
    generator = runpy.run_path(ROOT / "docs/generate_findings.py")
    assert generator["PAGE"].read_text(encoding="utf-8") == generator["page"](), "run `make docs`"


def test_the_index_of_errors_is_what_explain_knows():
    generator = runpy.run_path(ROOT / "docs/generate_errors.py")
    assert generator["PAGE"].read_text(encoding="utf-8") == generator["page"](), "run `make docs`"


def test_the_table_of_models_is_what_the_catalog_says():
    generator = runpy.run_path(ROOT / "docs/generate_models.py")
    assert generator["PAGE"].read_text(encoding="utf-8") == generator["page"](), "run `make docs`"


def test_every_option_is_in_the_manual():
    manual = (ROOT / "docs/commands.md").read_text(encoding="utf-8")
    options = {name for command in main.commands.values() for option in command.params for name in option.opts}
    assert {name for name in options if name.startswith("--")} - set(re.findall(r"--[a-z-]+", manual)) == set()


def test_every_layout_is_in_the_table():
    table = "".join((ROOT / f"docs/{page}.md").read_text(encoding="utf-8") for page in ("checkpoints", "models"))
    assert [name for name in LAYOUTS if f"`{name}`" not in table] == []
