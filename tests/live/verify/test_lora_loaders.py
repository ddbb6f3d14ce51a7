"""A LoRA is read as its model's own pipeline reads it."""

import shutil
from dataclasses import replace

import diffusers
import pytest

from ckptfix.commands.inspect import inspect
from ckptfix.core.target import Precision
from ckptfix.live.verify.built.lora_loaders import mixin_of
from ckptfix.live.verify.built.prove import prove
from ckptfix.targets import TargetOptions, resolve
from tests.runs import LoraRun
from tests.stack import needs
from tests.support import rename_keys
from tests.tiny_transformers import BUILDERS

PIPELINES = {
    "FluxTransformer2DModel": "FluxPipeline",
    "Flux2Transformer2DModel": "Flux2Pipeline",
    "HiDreamImageTransformer2DModel": "HiDreamImagePipeline",
    "CogVideoXTransformer3DModel": "CogVideoXPipeline",
    "MochiTransformer3DModel": "MochiPipeline",
}


@pytest.mark.parametrize("model", PIPELINES)
def test_the_mixin_is_that_of_the_models_pipeline(model):
    pipeline = getattr(diffusers, PIPELINES[model], None) or pytest.skip(f"this diffusers has no {model}")
    assert mixin_of(model) in pipeline.__bases__


def test_an_unknown_class_has_no_mixin():
    assert (mixin_of("MyTransformer"), mixin_of("")) == (None, None)


@needs("diffusers", "0.36", "reading ComfyUI's keys")
@pytest.mark.parametrize("has_base", [True, False])
@pytest.mark.parametrize(("name", "loads"), [("QwenImageTransformer2DModel", True), ("SanaTransformer2DModel", False)])
def test_comfyuis_keys_load_only_where_the_pipeline_converts_them(tmp_path, name, loads, has_base):
    model = BUILDERS[name]()
    model.save_pretrained(tmp_path / "base/transformer")
    folder = LoraRun(model, ["to_q"]).train().save(tmp_path / "checkpoint-2")
    resume = inspect(folder, resolve(TargetOptions(base=str(tmp_path / "base") if has_base else None))).resume
    respelled = shutil.copytree(folder, tmp_path / "respelled")
    rename_keys(respelled, lambda key: key.replace("transformer.", "diffusion_model.", 1))
    target = replace(resume.target, transformer=None if has_base else name)
    resume = replace(resume, target=target, checkpoint=replace(resume.checkpoint, path=respelled))
    proof = prove(resume, "cpu", Precision.NO)
    assert (proof.holds, bool(proof.failures)) == (loads, not loads)
