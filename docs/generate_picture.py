"""Write docs/report.svg, the README's picture, from a real run of `ckptfix inspect` on a sample."""

import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import TerminalTheme
from rich.text import Text

PICTURE = Path(__file__).with_name("report.svg")
SAMPLE = PICTURE.parent.parent / "samples/cases/dblora-0.19.3-te/checkpoint-2"
WORDS = ["inspect", "out/checkpoint-2"]
# Black, red, green, yellow, blue, magenta, cyan and white.
COLOURS = ["1c2128", "ff7b72", "7ee787", "e3b341", "79c0ff", "d2a8ff", "76e3ea", "e6edf3"]
# rich's own template fetches a font. Each piece of text has its length set, so any monospaced font lines up.
TEMPLATE = """<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg" role="img">
<title>ckptfix inspect, on a checkpoint that would resume wrongly</title>
<style>
.{unique_id}-matrix {{ font-family: Menlo, Consolas, "DejaVu Sans Mono", monospace; font-size: {char_height}px }}
{styles}
</style>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})" class="{unique_id}-matrix">{matrix}</g>
</svg>
"""


def report():
    with tempfile.TemporaryDirectory() as folder:
        shutil.copytree(SAMPLE, Path(folder, WORDS[1]))
        environment = os.environ | {"FORCE_COLOR": "1", "NO_COLOR": "", "TERM": "xterm", "PYTHONUTF8": "1"}
        done = subprocess.run(
            [sys.executable, "-m", "ckptfix", *WORDS], cwd=folder, env=environment, capture_output=True, check=False
        )
    if done.returncode != 1 or done.stderr:
        sys.exit(f"inspect did not report a broken checkpoint: {done.stderr.decode()}")
    return Text.from_ansi(done.stdout.decode().rstrip())


def picture():
    console = Console(record=True, width=121, file=io.StringIO(), color_system="standard")
    console.print(Text.assemble(("$ ", "dim"), " ".join(["ckptfix", *WORDS])), report(), sep="\n")
    colours = [tuple(bytes.fromhex(colour)) for colour in COLOURS]
    theme = TerminalTheme(colours[0], colours[-1], colours)
    svg = console.export_svg(title="", theme=theme, code_format=TEMPLATE, unique_id="report")
    return re.sub(r' clip-path="[^"]*"', "", svg)


if __name__ == "__main__":
    PICTURE.write_text(picture(), encoding="utf-8")
