"""Write the data on diffusers' scripts in ckptfix/targets, and ckptfix/models/catalog.json."""

import argparse
import logging
import warnings
from pathlib import Path

from ckptfix.models import catalog
from ckptfix.targets import diffusers_scripts
from scripts.catalog import examples, models, write

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--diffusers", type=Path, required=True, help="a clone of huggingface/diffusers, with its tags")
parser.add_argument("--work", type=Path, required=True, help="the folder to install the older releases into")
arguments = parser.parse_args()
warnings.simplefilter("ignore")
logging.disable(logging.CRITICAL)
write(diffusers_scripts.DATA, examples.scripts(arguments.diffusers), "scripts")
lines = (f"{digest}\n" for digest in examples.statement_digests(arguments.diffusers))
diffusers_scripts.STATEMENTS.write_text("".join(lines), encoding="utf-8")
write(catalog.DATA, models.catalog(arguments.work), "classes")
