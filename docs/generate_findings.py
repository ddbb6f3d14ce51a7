"""Write docs/findings.md from the rules' own text."""

from pathlib import Path

from ckptfix.trainers.registry import all_rules

PAGE = Path(__file__).with_name("findings.md")
INTRODUCTION = """<!-- Written by `make docs` from ckptfix/rules/. Edit the rules, not this page. -->
# Findings

Codes are stable. `repair --allow CODE` permits one finding's lossy fix. [verify](verify.md#what-is-proved) has its own.
"""


def page():
    return INTRODUCTION + "".join(f"\n## {rule.code}\n\n{rule.explanation.strip()}\n" for rule in all_rules())


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
