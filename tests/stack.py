"""What differs between the libraries that the tests run on."""

from importlib.metadata import version

import pytest
from packaging.version import Version


def has(library, release):
    return Version(version(library)).release >= Version(release).release


def needs(library, release, feature):
    return pytest.mark.skipif(not has(library, release), reason=f"{feature} needs {library} {release}")


def lora_metadata(models):
    """The arguments with which the scripts' `save_lora_weights` records each adapter's config."""
    if not has("diffusers", "0.34"):
        pytest.skip("a LoRA's header needs diffusers 0.34")
    from diffusers.training_utils import _collate_lora_metadata

    return _collate_lora_metadata(models)


def tensorboard_tracker(name, folder):
    """accelerate's tracker, started. Older releases start it as it is made."""
    from accelerate.tracking import TensorBoardTracker

    tracker = TensorBoardTracker(name, folder)
    if hasattr(tracker, "start"):
        tracker.start()
    return tracker


TEXT_MODEL = "" if has("transformers", "5.6") else "text_model."  # What a CLIPTextModel's keys start with.
needs_bare_clip_keys = needs("transformers", "5.6", "a CLIP without `text_model.`")
needs_lora_header = needs("diffusers", "0.34", "a LoRA's header")
needs_free_batch_size = needs("transformers", "5.3", "a resume with the command's batch size")
