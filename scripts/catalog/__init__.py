"""Write the package's data on models and training scripts. `make models` runs this."""

import json


def write(path, data, key):
    """Write the data as JSON, with a line for each entry under `key`, so that a change shows in a diff."""
    rest = json.dumps({name: value for name, value in data.items() if name != key})
    lines = (f"{json.dumps(name)}: {json.dumps(entry, separators=(',', ':'))}" for name, entry in data[key].items())
    path.write_text(f'{rest[:-1]}, "{key}": {{\n' + ",\n".join(lines) + "\n}}\n", encoding="utf-8")
