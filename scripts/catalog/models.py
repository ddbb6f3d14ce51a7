"""Describe every model class in the form that `ckptfix.models.catalog` reads."""

import importlib
import sys
from bisect import bisect_left
from collections import defaultdict
from functools import cache

from ckptfix.models.architectures import children_of, unnumbered
from ckptfix.models.catalog import depths_of
from ckptfix.targets.build_empty import describe
from scripts.catalog import configs, loaders, releases

CLASSES = {"diffusers": configs.diffusers_classes, "transformers": configs.transformers_classes}


def catalog(work):
    """Return the releases that the data is from, and the entry of each class."""
    entries, versions, spellings = {}, {}, loaders.converted_spellings()
    for library, find_classes in CLASSES.items():
        versions[library] = importlib.import_module(library).__version__
        requests = []
        for name, kind in find_classes():
            if not (found := configs.explored(library, name)):
                print(f"{name} can't be built; give it a config in STARTS", file=sys.stderr)
                continue
            entries[name] = _entry(library, name, kind, [model for _, model in found], spellings)
            # An older release may refuse the config with the most layers, so it gets the plainest too.
            richest = max(found, key=lambda built: len(built[1]["parameters"]))
            requests += [(library, name, built[0]) for built in found if built is found[0] or built is richest]
        _add_history(entries, library, requests, work)
    return {"versions": versions, "classes": entries}


def bare_keys(name, keys):
    """Return a model's keys as ckptfix names them. CLIP's have `text_model.` only in some releases."""
    return [key.removeprefix("text_model.") if name.startswith("CLIPTextModel") else key for key in keys]


def _entry(library, name, kind, models, spellings):
    orders = _orders(name, models)
    buffers = {unnumbered(key) for model in models for key in bare_keys(name, model["buffers"])}
    architecture = {"children": _longest(orders), "buffers": sorted(buffers), "library": library}
    entry = {"kind": kind, "architecture": architecture}
    if library == "transformers":
        return entry | {"model_type": getattr(importlib.import_module(library), name).config_class.model_type}
    if kind != "transformer":
        return entry
    architecture["optional"] = _optional(orders)
    if published := describe(library, name, configs.STARTS.get(name, [{}])[0]):
        shapes = {key: shape for key, shape in published["parameters"].items() if len(shape) > 1}
        entry |= {"depths": depths_of(shapes), "widths": sorted({n for shape in shapes.values() for n in shape[:2]})}
    return entry | spellings(name, models)


def _orders(name, models):
    """Return every order that each module has in any of these models."""
    orders = defaultdict(list)
    for model in models:
        for parent, found in children_of(bare_keys(name, model["parameters"])).items():
            orders[parent] += [order for order in found if order not in orders[parent]]
    return orders


def _longest(orders):
    """Return the orders without those that are a part of another, and without those of plain layers."""
    return {
        parent: [
            order for order in found if not any(order != other and releases.is_within(order, other) for other in found)
        ]
        for parent, found in orders.items()
        if set(found) - {"weight", "weight bias"}
    }


def _optional(orders):
    """Return the modules that one of their parent's orders lacks."""
    return sorted(
        f"{parent}.{word}".lstrip(".")
        for parent, found in orders.items()
        for word in set(" ".join(found).split()) - {"weight", "bias"}
        if not all(word in order.split() for order in found)
    )


def _add_history(entries, library, requests, work):
    """Give each architecture the orders that differed in older releases, and the buffers that only those saved."""

    @cache
    def built(release):
        models = defaultdict(list)
        for (_, name, _), model in zip(requests, releases.described(library, release, requests, work), strict=True):
            models[name] += [model] if model else []
        return models

    def changes(release):
        found = {
            name: releases.changed(_longest(_orders(name, m)), children[name]) for name, m in built(release).items()
        }
        return {name: changed for name, changed in found.items() if changed}

    children = {name: dict(entry["architecture"]["children"]) for name, entry in entries.items()}
    older = releases.OLDER[library]
    newer = [".".join(importlib.import_module(library).__version__.split(".")[:2]), *older]
    index = 0
    while index < len(older):
        if library == "transformers":  # It has all of its classes in each release, so a search by halves will do.
            index = bisect_left(older, True, index, key=lambda release: bool(changes(release)))
        for name, changed in changes(older[index]).items() if index < len(older) else ():
            entries[name]["architecture"].setdefault("before", {})[newer[index]] = changed
            children[name] |= changed
            print(f"{library} {newer[index]} changed the order of {name}: {', '.join(changed)}", file=sys.stderr)
        for name, models in built(older[min(index, len(older) - 1)]).items():
            buffers = {unnumbered(key) for model in models for key in bare_keys(name, model["buffers"])}
            entries[name]["architecture"]["buffers"] = sorted(buffers.union(entries[name]["architecture"]["buffers"]))
        index += 1
