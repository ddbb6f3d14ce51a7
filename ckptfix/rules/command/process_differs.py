"""The running script built another model or optimizer than the one that was saved. Only the hook can see that.

The rank, the trained layers, the kind of optimizer and the registered objects can't change in the middle of a run. The
files may well be sound: restore the flags or the code of the original run.
"""

from collections.abc import Iterator

from ckptfix.core.checkpoint import Certainty, OptimizerKind
from ckptfix.core.findings import Finding, Severity
from ckptfix.core.process import Setup
from ckptfix.core.target import Resume
from ckptfix.core.wording import count
from ckptfix.models.lora import keys
from ckptfix.models.optimizers import moments
from ckptfix.saves import accelerate_state as state
from ckptfix.targets import live_setup

CODE = "process-differs"


def given_process(resume: Resume, setup: Setup) -> Iterator[Finding]:
    """Yield an error for the first difference between the checkpoint and what the running script built."""
    if resume.checkpoint.weights:
        for message, found in [*_of_weights(resume, setup), *_of_optimizers(resume, setup)][:1]:
            yield Finding(
                CODE, Severity.ERROR, message, found=found, needs="resume with the original run's flags and code"
            )


def _of_weights(resume: Resume, setup: Setup) -> Iterator[tuple[str, str | None]]:
    """Yield a message, and an example if there is one, for each misfit of the weights or the registered objects."""
    checkpoint, loader = resume.checkpoint, resume.loader
    tensors, places = checkpoint.model_tensors, loader.places
    # A buffer may take the saved shape as it is loaded, so only the load can tell whether it fits.
    buffers = setup.buffers if isinstance(setup, live_setup.LiveSetup) else frozenset()
    if wrong := [name for name, place in places.items() if place.shape != tensors[name].shape and place not in buffers]:
        shapes = f"{list(tensors[wrong[0]].shape)}, and the process has {list(places[wrong[0]].shape)}"
        yield f"{count(len(wrong), 'saved tensor')} have other shapes in the process", f"{wrong[0]} is {shapes}"
    trained = [name for name in tensors if name in loader.trained and not keys.is_surplus(name)]
    if places and (unplaced := [name for name in trained if name not in places and name.part in keys.PARTS]):
        yield f"the process has no place for {count(len(unplaced), 'trained tensor')}", str(unplaced[0])
    placed = set(places.values())
    optimized = (parameter for optimizer in setup.optimizers for parameter in optimizer.parameters)
    # A script may load a model that it never prepared from anywhere. The first step shows whether it did.
    prepared = setup.prepared if isinstance(setup, live_setup.LiveSetup) else len(setup.models)
    unsaved = [p for p in optimized if p.is_trained and p.model is not None and p.model < prepared and p not in placed]
    may_load_more = setup.registered or state.unread(checkpoint) or live_setup.loads_weights_itself(resume.target)
    if places and unsaved and not may_load_more:
        yield f"the process trains {count(len(unsaved), 'weight')} that the checkpoint lacks", unsaved[0].key
    written = {weight.file for weight in loader.derived}
    if absent := sorted(loader.registered - checkpoint.listing - written):
        yield f"{absent[0]} is missing: the script has registered more objects, or the save was cut short", None


def _of_optimizers(resume: Resume, setup: Setup) -> Iterator[tuple[str, str | None]]:
    """Yield a message, and an example if there is one, for each misfit of a saved optimizer with the live one."""
    for live, wanted in zip(setup.optimizers, resume.loader.optimizers, strict=True):
        saved = resume.checkpoint.optimizers.get(wanted.file)
        if saved is None:
            continue
        if saved.state and saved.kind is not wanted.kind:
            yield f"it was trained with {saved.kind.value}, and the process has {wanted.kind.value}", None
        if saved.certainty is not Certainty.UNCHECKED:
            continue
        sizes, live_sizes = [len(g.names) for g in saved.groups], [len(g.parameters) for g in live.groups]
        if sizes != live_sizes:
            yield f"{wanted.file} has groups of {sizes} parameters, and the process has {live_sizes}", None
        for name, parameter in zip(saved.names, live.parameters, strict=False):
            shape = moments.shape(saved.state.get(name, {}))
            if saved.kind is not OptimizerKind.OTHER and shape not in (None, parameter.shape):
                yield f"the states in {wanted.file} don't fit the process's parameters", parameter.key
                break
