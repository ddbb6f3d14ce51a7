"""Write docs/errors.md from the messages that `ckptfix explain` knows."""

from itertools import groupby
from pathlib import Path

from ckptfix.commands.explain.catalogue import messages
from ckptfix.trainers.registry import all_rules

PAGE = Path(__file__).with_name("errors.md")
INTRODUCTION = """<!-- Written by `make docs` from ckptfix/commands/explain/messages.yaml. Edit that, not this page. -->
# Error messages

What goes wrong when training resumes from a checkpoint, by the text that you see. `ckptfix explain` finds the same
answers from a [finding's code](findings.md), an error, a whole traceback or a log:

```sh
ckptfix explain "Attempting to unscale FP16 gradients"
ckptfix explain train.log                    # or on stdin; the last megabyte is read
```

It exits 0 if it knows the text, and 1 if not. `--json` gives `explanations`, the last error first, each with `title`,
`happened`, `fault` (`files`, `script`, `either`, `environment` or `nothing`), `commands` and `codes`; and `similar`,
the codes that a mistyped one may mean. Where no command would help, `commands` is empty, and `happened` says what to
change.

Below, PATH is the checkpoint, RUN the output folder, and COMMAND your training command.
"""


def escaped(text):
    return "".join(f"\\{char}" if char in "\\`*_[]<>" else char for char in text)


def link(code):
    is_rule = any(rule.code == code for rule in all_rules())
    return f"[{code}](findings.md#{code})" if is_rule else f"[{code}](verify.md#what-is-proved)"


def entry(message):
    explanation = message.explanation
    parts = [f"### {escaped(explanation.title)}"]
    if others := message.texts[1:]:
        parts.append("Also:\n\n```text\n" + "\n".join(others) + "\n```")
    parts.append("`".join(part if i % 2 else escaped(part) for i, part in enumerate(explanation.happened.split("`"))))
    findings = f" Findings: {', '.join(map(link, explanation.findings))}." if explanation.findings else ""
    parts.append(f"**At fault:** {explanation.fault.told}{findings}")
    if explanation.commands:
        parts.append("```sh\n" + "\n".join(explanation.commands) + "\n```")
    return "".join(f"\n{part}\n" for part in parts)


def page():
    sections = groupby(messages(), lambda message: message.section)
    return INTRODUCTION + "".join(f"\n## {title}\n{''.join(map(entry, members))}" for title, members in sections)


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
