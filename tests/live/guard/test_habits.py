"""Scripts with other habits than diffusers'. A healthy one must end as it does without the hook."""

import copy
import gc
import json
import os
import pickle
import shutil
import sys
from functools import partial
from pathlib import Path

import pytest
import safetensors.torch
import schedulefree
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from peft import LoraConfig, get_peft_model, inject_adapter_in_model, set_peft_model_state_dict
from torch import nn

import ckptfix
from ckptfix import ResumeError
from tests.support import Report, cli, contents


def start(is_guarded=True, **options):
    torch.manual_seed(0)
    accelerator = Accelerator(cpu=True, **options)
    if is_guarded:
        ckptfix.guard(accelerator)
    return accelerator, nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))


def adam(*models):
    return torch.optim.Adam([p for model in models for p in model.parameters() if p.requires_grad], lr=0.1)


def steps(accelerator, model, optimizer):
    for _ in range(2):
        accelerator.backward(model(torch.randn(3, 4)).square().mean())
        optimizer.step()
        optimizer.zero_grad()


def session(accelerator, model, optimizer, folder, after_load=lambda: None):
    """Resumes if it can, and saves if it couldn't."""
    if is_resumed := folder.exists():
        accelerator.load_state(folder)
        after_load()
    steps(accelerator, model, optimizer)
    if not is_resumed:
        accelerator.save_state(folder)
    return model


def teacher_first(accelerator, model, folder):
    teacher = copy.deepcopy(model).requires_grad_(False)
    return session(accelerator, *accelerator.prepare(teacher, model, adam(model))[1:], folder)


def clips_its_weights(accelerator, model, folder):
    def clip():
        model[0].weight.data.clamp_(-0.1, 0.1)

    return session(accelerator, *accelerator.prepare(model, adam(model)), folder, clip)


def steps_with_a_closure(accelerator, model, folder):
    model, optimizer = accelerator.prepare(model, torch.optim.LBFGS(model.parameters(), max_iter=2))

    def closure():
        optimizer.zero_grad()
        accelerator.backward(loss := model(torch.ones(4)).square().mean())
        return loss

    optimizer.step(closure)
    return model


def has_an_idle_optimizer(accelerator, model, folder):
    critic = copy.deepcopy(model)
    model, _, optimizer, idle = accelerator.prepare(model, critic, adam(model), adam(critic))
    accelerator.backward(model(torch.ones(4)).sum())
    idle.step()
    optimizer.step()
    return model


def goes_back_to_its_best(accelerator, model, folder):
    model, optimizer = accelerator.prepare(model, adam(model[2]))
    steps(accelerator, model, optimizer)
    accelerator.load_state(accelerator.save_state(folder.with_name(f"best-{folder.exists()}")))
    steps(accelerator, model, accelerator.prepare(adam(model)))
    return model


def only_evaluates(accelerator, model, folder):
    if not folder.exists():
        return session(accelerator, *accelerator.prepare(model, adam(model)), folder)
    accelerator.prepare(model)
    accelerator.load_state(folder)
    return model


def keeps_a_head_in_its_own_file(accelerator, model, folder):
    head, file = nn.Linear(4, 4), folder / "head.pt"
    _, optimizer = accelerator.prepare(model, adam(model, head))
    whole = session(
        accelerator, nn.Sequential(model, head), optimizer, folder, lambda: head.load_state_dict(torch.load(file))
    )
    if not file.exists():
        torch.save(head.state_dict(), file)
    return whole


def exports_a_narrow_copy(accelerator, model, folder):
    session(accelerator, *accelerator.prepare(model, adam(model)), folder)
    if not (folder / "export").exists():
        (folder / "export").mkdir()
        safetensors.torch.save_file(copy.deepcopy(model).bfloat16().state_dict(), folder / "export/model.safetensors")
    return model


def pickles_itself(accelerator, model, folder):
    model, optimizer = accelerator.prepare(model, adam(model))
    average = copy.deepcopy(model)
    assert b"ckptfix" not in pickle.dumps([model, average, optimizer.optimizer])
    session(accelerator, model, optimizer, folder)
    torch.save(average, "average.pt")
    return model


def is_scripted(accelerator, model, folder):
    model = torch.jit.script(model)
    return session(accelerator, *accelerator.prepare(model, adam(model)), folder)


def is_scripted_and_traced_after_prepare(accelerator, model, folder):
    model, optimizer = accelerator.prepare(model, adam(model))
    torch.jit.trace(model, torch.ones(3, 4))
    session(accelerator, torch.jit.script(model), optimizer, folder)
    return model


def is_compiled_whole(accelerator, model, folder):
    model, optimizer = accelerator.prepare(model, adam(model))
    compiled = torch.compile(lambda inputs: model(inputs), backend="eager", fullgraph=True)
    session(accelerator, compiled, optimizer, folder)
    return model


def is_compiled_before_prepare(accelerator, model, folder):
    model = torch.compile(model, backend="eager", fullgraph=True)
    return session(accelerator, *accelerator.prepare(model, adam(model)), folder)


def runs_with_a_teachers_parameters(accelerator, model, folder):
    model, optimizer = accelerator.prepare(model, adam(model))
    teacher = {key: nn.Parameter(torch.ones_like(value)) for key, value in model.named_parameters()}

    def distil(inputs):
        return torch.func.functional_call(model, teacher, inputs).detach() - model(inputs)

    session(accelerator, distil, optimizer, folder)
    return model


def has_a_lazy_layer(accelerator, model, folder):
    model, optimizer = accelerator.prepare(model.append(nn.LazyLinear(2)), adam(model))
    steps(accelerator, model, optimizer)
    return model


def has_sparse_gradients(accelerator, _, folder):
    table = nn.Embedding(4, 4, sparse=True)
    table, optimizer = accelerator.prepare(table, torch.optim.SGD(table.parameters(), lr=0.1, momentum=0.9))
    session(accelerator, lambda _: table(torch.tensor([1])), optimizer, folder)
    return table


def has_masks(accelerator, model, folder):
    model.register_buffer("attn_bias", torch.full((3, 4), -torch.inf).triu(1))
    model.transitions = nn.Parameter(torch.full((3, 4), -torch.inf).triu(2))
    model, optimizer = accelerator.prepare(model, adam(model))
    session(accelerator, lambda x: (model(x) + model.attn_bias + model.transitions).softmax(-1), optimizer, folder)
    return model


def resizes_a_buffer_as_it_loads(accelerator, model, folder):
    model.insert(1, torch.ao.quantization.PerChannelMinMaxObserver(ch_axis=1))
    return session(accelerator, *accelerator.prepare(model, adam(model)), folder)


def keeps_records_with_nan(accelerator, model, folder):
    model.register_buffer("losses", torch.full((4,), torch.nan))  # The biases have this shape too.
    model.register_buffer("accuracy", torch.zeros(3))
    model, optimizer = accelerator.prepare(model, adam(model))
    model.accuracy[0] = torch.nan
    return session(accelerator, model, optimizer, folder)[:]


def with_lora_export(load_hook):
    def script(accelerator, model, folder):
        model = inject_adapter_in_model(LoraConfig(r=2, target_modules=["0"]), model)

        def export(models, weights, path):
            average = {f"unet.{k.replace('.default', '')}": v / 2 for k, v in model.state_dict().items() if "lora" in k}
            safetensors.torch.save_file(average, Path(path, "pytorch_lora_weights.safetensors"))

        accelerator.register_save_state_pre_hook(export)
        if load_hook:
            accelerator.register_load_state_pre_hook(load_hook)
        return session(accelerator, *accelerator.prepare(model, adam(model)), folder)

    return script


def load_accelerates_file(models, path):
    safetensors.torch.load_model(models.pop(), Path(path, "model.safetensors"))


def trains_fp16_with_sgd(accelerator, model, folder):
    model, optimizer = accelerator.prepare(model.half(), torch.optim.SGD(model.parameters(), lr=0.1))
    session(accelerator, lambda inputs: model(inputs.half()), optimizer, folder)
    return model


def has_two_accelerators(accelerator, model, folder):
    second, critic = Accelerator(cpu=True), nn.Linear(4, 2)
    if folder.parent.name == "True":
        ckptfix.guard(second)
    critic, other = second.prepare(critic, adam(critic))
    session(accelerator, *accelerator.prepare(model, adam(model)), folder, lambda: steps(second, critic, other))
    return nn.Sequential(model, critic)


def keeps_master_weights(accelerator, model, folder):
    masters = [nn.Parameter(parameter.detach().clone()) for parameter in model.parameters()]
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(masters, lr=0.1))
    if is_resumed := folder.exists():
        accelerator.load_state(folder)
    accelerator.backward(model(torch.ones(4)).sum())
    for master, parameter in zip(masters, model.parameters(), strict=True):
        master.data, master.grad = parameter.data, parameter.grad
    optimizer.step()
    if not is_resumed:
        accelerator.save_state(folder)
    return model


def evaluates_a_part(accelerator, model, folder):
    if not folder.exists():
        return session(accelerator, *accelerator.prepare(model, adam(model)), folder)
    part = accelerator.prepare(model[:1])
    accelerator.load_state(folder, strict=False)
    return part


def with_peft_hooks(home, **settings):
    def script(accelerator, model, folder):
        model = get_peft_model(model, LoraConfig(r=2, target_modules=["0"], **settings))

        def load(models, path):
            saved = safetensors.torch.load_file(Path(path, home, "adapter_model.safetensors"))
            set_peft_model_state_dict(models.pop(), saved)

        def save(models, weights, path):
            weights.clear()
            model.save_pretrained(Path(path, home))

        accelerator.register_save_state_pre_hook(save)
        accelerator.register_load_state_pre_hook(load)
        return session(accelerator, *accelerator.prepare(model, adam(model)), folder)

    return script


HEALTHY = {
    script.__name__: script
    for script in (
        *(teacher_first, clips_its_weights, steps_with_a_closure, has_an_idle_optimizer, goes_back_to_its_best),
        *(only_evaluates, keeps_a_head_in_its_own_file, exports_a_narrow_copy, pickles_itself, is_scripted),
        *(is_scripted_and_traced_after_prepare, is_compiled_whole, is_compiled_before_prepare, has_a_lazy_layer),
        *(runs_with_a_teachers_parameters, has_sparse_gradients, has_masks, trains_fp16_with_sgd),
        *(has_two_accelerators, keeps_master_weights, evaluates_a_part),
        *(resizes_a_buffer_as_it_loads, keeps_records_with_nan),
    )
} | {"adapter_in_a_folder": with_peft_hooks("lora"), "modules_to_save": with_peft_hooks("", modules_to_save=["2"])}
HEALTHY |= {
    "export_and_no_load_hook": with_lora_export(None),
    "export_and_a_hook_that_takes_no_model": with_lora_export(lambda *_: None),
    "export_and_a_hook_that_loads_accelerates_file": with_lora_export(load_accelerates_file),
}


@pytest.fixture
def unoptimized_torchscript():
    """Its executor changes its arithmetic after the first few calls."""
    with torch.jit.optimized_execution(False):
        yield


@pytest.mark.usefixtures("unoptimized_torchscript")
@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_script_ends_as_it_does_unguarded_and_its_checkpoint_is_untouched(name, capsys):
    ends = []
    for is_guarded in (False, True):
        folder = Path(str(is_guarded), "checkpoint-2")
        HEALTHY[name](*start(is_guarded), folder)
        before = contents(folder)
        if before and is_guarded:
            assert ckptfix.prepare_resume(folder.parent) == folder
        ends.append([tensor.tolist() for tensor in HEALTHY[name](*start(is_guarded), folder).state_dict().values()])
        assert contents(folder) == before
    assert ends[0] == ends[1]
    assert "could not check" not in capsys.readouterr().err


def plain(folder, is_guarded=True, **options):
    accelerator, model = start(is_guarded, **options)
    model, optimizer = accelerator.prepare(model, adam(model))
    if folder:
        session(accelerator, model, optimizer, Path(folder))
    return accelerator, model, optimizer


@pytest.mark.parametrize("name", ["step_{}", "epoch_{}", "ckpt-{}", "{}", "checkpoints/checkpoint_{}"])
def test_any_series_of_names_is_resumed_from_its_last_good_one(name):
    good, cut = (Path("out", name.format(number)) for number in (9, 10))
    for folder in (Path("out", name.format(8)), good, cut):
        plain(folder, is_guarded=False)
    assert cli("latest", "out").output.strip() == str(cut)
    for file in ("optimizer.bin", "random_states_0.pkl"):
        (cut / file).unlink()
    assert ckptfix.prepare_resume("out") == good
    with pytest.raises(ResumeError, match=f"Resume from .*{good} instead"):
        plain(cut)


def test_names_that_tell_no_order_never_mean_a_fresh_start():
    plain("out/last")
    assert ckptfix.prepare_resume("out") == Path("out/last")
    plain("out/last")
    plain("out/best")
    with pytest.raises(ResumeError, match="best and last, and their names don't tell the newest"):
        ckptfix.prepare_resume("out")
    assert cli("latest", "out").exit_code == 2


def test_a_skipped_save_makes_way_for_accelerates_own_naming():
    def named(iteration):
        settings = ProjectConfiguration("out", automatic_checkpoint_naming=True, iteration=iteration)
        return plain(None, project_config=settings)

    steps(*(first := named(0)))
    first[0].save_state()
    Path("out/checkpoints/checkpoint_1").mkdir()
    accelerator = named(1)[0]
    accelerator.load_state()
    assert Path(accelerator.save_state(), "optimizer.bin").exists()


@pytest.mark.parametrize("rename", [os.rename, os.replace, shutil.move])
def test_a_skipped_save_makes_way_for_one_that_is_renamed(rename):
    for name in ("out/step_2", "out/step_4"):
        plain(name, is_guarded=False)
    Path("out/step_4/model.safetensors").write_bytes(b"cut")
    accelerator, *_ = plain(ckptfix.prepare_resume("out"))
    accelerator.save_state("out/unfinished")
    rename("out/unfinished", "out/step_4")
    assert cli("latest", "out").output.strip() == "out/step_4"
    assert [file.read_bytes() for file in Path("out/.ckptfix").rglob("model.safetensors")] == [b"cut"]


def test_a_hook_that_misses_a_file_is_not_replaced():
    accelerator, *_ = plain("checkpoint-2")
    accelerator.register_load_state_pre_hook(lambda _, folder: json.loads(Path(folder, "step.json").read_text()))
    with pytest.raises(ResumeError, match=r"step\.json"):
        accelerator.load_state("checkpoint-2")


@pytest.mark.parametrize(("key", "exit_code"), [("losses", 0), ("gain", 1), ("3.running_var", 1)])
def test_nan_in_a_file_counts_only_in_what_is_trained_or_computed_with(key, exit_code):
    accelerator, model = start(is_guarded=False)
    model.append(nn.BatchNorm1d(4)).register_buffer("losses", torch.zeros(4))
    model.gain = nn.Parameter(torch.ones(5))
    model, optimizer = accelerator.prepare(model, adam(model))
    steps(accelerator, lambda inputs: model(inputs) * model.gain.sum(), optimizer)
    model.state_dict()[key][0] = torch.nan
    assert cli("inspect", accelerator.save_state("checkpoint-2")).exit_code == exit_code


def test_a_buffer_that_keeps_another_shape_stops_in_the_load():
    def script(size):
        accelerator, model = start()
        model.register_buffer("table", torch.ones(size))
        session(accelerator, *accelerator.prepare(model, adam(model)), Path("checkpoint-2"))

    script(2)
    with pytest.raises(ResumeError, match="stopped with RuntimeError"):
        script(3)


def test_nan_in_a_buffer_is_not_saved():
    accelerator, model = start()
    model, _ = accelerator.prepare(model.append(nn.BatchNorm1d(4)), adam(model))
    model(torch.full((2, 4), torch.nan))
    with pytest.raises(ResumeError, match="NaN has got into 2 buffers"):
        accelerator.save_state("checkpoint-1")


def test_nan_statistics_of_a_discriminator_are_saved_and_resumed_with_a_warning(capsys):
    def script():
        (accelerator, model), critic = start(), nn.BatchNorm1d(4)
        model, critic, *optimizers = accelerator.prepare(model, critic, adam(model), adam(critic))
        critic(torch.full((2, 4), torch.nan))
        if Path("checkpoint-4").exists():
            accelerator.load_state("checkpoint-4")
        for optimizer in optimizers:
            steps(accelerator, lambda inputs: critic(model(inputs)), optimizer)
        return accelerator

    report = Report("inspect", script().save_state("checkpoint-4"))
    assert "NaN in eval mode" in capsys.readouterr().err
    assert (report.exit_code, "weights-not-finite" in report.codes) == (0, True)
    script()


def test_a_trained_weight_that_no_file_holds_stops_the_resume():
    def script():
        (accelerator, model), loose = start(), nn.Parameter(torch.ones(1))
        model, optimizer = accelerator.prepare(model, torch.optim.Adam([*model.parameters(), loose]))
        session(accelerator, lambda inputs: model(inputs) * loose, optimizer, Path("checkpoint-2"))

    script()
    with pytest.raises(ResumeError, match="lacks 1 trained weight outside the prepared models"):
        script()


def test_nan_that_the_script_loads_by_hand_into_a_trained_weight_stops_the_resume():
    def script():
        (accelerator, model), loose = start(), nn.Parameter(torch.ones(1))
        model, optimizer = accelerator.prepare(model, torch.optim.Adam([*model.parameters(), loose]))
        load = partial(loose.data.fill_, torch.nan)
        session(accelerator, lambda inputs: model(inputs) * loose, optimizer, Path("checkpoint-2"), load)

    script()
    with pytest.raises(ResumeError, match="loaded NaN into 1 trained weight"):
        script()


def test_a_scheduler_that_was_never_saved_is_said_to_start_again(capsys):
    plain("checkpoint-2")
    accelerator, model, optimizer = plain(None)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer)
    session(accelerator, model, optimizer, Path("checkpoint-2"))
    assert (scheduler.last_epoch, "the scheduler starts again" in capsys.readouterr().err) == (0, True)


def test_a_model_that_takes_the_place_of_the_prepared_one_stops_the_run():
    accelerator, model, optimizer = plain(None)
    with pytest.raises(ResumeError, match="none of the optimizer's parameters got a gradient"):
        steps(accelerator, start(is_guarded=False)[1], optimizer)
    assert all(parameter.grad is None for parameter in model.parameters())


def test_going_back_to_the_initial_weights_is_no_adjustment():
    accelerator, model = start()
    model, optimizer = accelerator.prepare(model, torch.optim.Adam(model.parameters(), lr=1e-4))
    initial = copy.deepcopy(model.state_dict())
    session(accelerator, model, optimizer, Path("checkpoint-2"))
    accelerator, model, optimizer = plain(None)
    with pytest.raises(ResumeError, match="weights-not-restored"):
        session(accelerator, model, optimizer, Path("checkpoint-2"), lambda: model.load_state_dict(initial))


@pytest.mark.parametrize("is_resumed", [False, True])
def test_a_script_that_catches_the_stop_still_cannot_rotate_its_last_good_checkpoint_away(is_resumed):
    if is_resumed:
        plain("out/checkpoint-2", is_guarded=False)
    _accelerator, model, _ = plain("out/checkpoint-2")
    model[0].weight.data.fill_(torch.nan)
    for _ in range(2):
        with pytest.raises(ResumeError, match="NaN or infinite"):
            shutil.rmtree("out/checkpoint-2")
    assert Path("out/checkpoint-2/optimizer.bin").exists()


def test_a_script_that_only_evaluates_needs_no_sound_optimizer():
    plain("checkpoint-2")
    Path("checkpoint-2/optimizer.bin").write_bytes(b"")
    accelerator, model = start()
    accelerator.prepare(model)
    accelerator.load_state("checkpoint-2")


def test_a_schedule_free_optimizer_that_was_saved_in_eval_mode_trains_on_to_the_bit():
    def run(is_guarded, resumes):
        accelerator, model = start(is_guarded)
        model, optimizer = accelerator.prepare(model, schedulefree.AdamWScheduleFree(model.parameters()))
        optimizer.train()
        if resumes:
            accelerator.load_state("checkpoint-2")
        else:
            steps(accelerator, model, optimizer)
            optimizer.eval()
            accelerator.save_state("checkpoint-2")
            optimizer.train()
        steps(accelerator, model, optimizer)
        return [parameter.tolist() for parameter in model.parameters()]

    unbroken = run(is_guarded=False, resumes=False)
    with pytest.raises(Exception, match="train mode"):
        run(is_guarded=False, resumes=True)
    assert run(is_guarded=True, resumes=True) == unbroken


def test_a_schedule_free_optimizer_stays_in_eval_mode_until_the_script_first_switches_it():
    for is_resumed in (False, True):
        accelerator, model = start()
        model, optimizer = accelerator.prepare(model, schedulefree.AdamWScheduleFree(model.parameters()))
        if not is_resumed:
            optimizer.train()
            steps(accelerator, model, optimizer)
            optimizer.eval()
        (accelerator.load_state if is_resumed else accelerator.save_state)("checkpoint-2")
    model(torch.ones(4))
    assert optimizer.param_groups[0]["train_mode"] is False


@pytest.mark.parametrize("save", [torch.save, safetensors.torch.save_file, None])
def test_a_script_that_saves_by_itself_is_told_once_what_is_not_guarded(save, capsys):
    gc.collect()  # An Accelerator of an earlier test, which used save_state, would settle the matter.
    accelerator, model, optimizer = plain(None)
    torch.save({"latents": torch.ones(7)}, "cache.pt")
    for _ in range(2):
        steps(accelerator, model, optimizer)
        if save:
            getattr(sys.modules[save.__module__], save.__name__)(model.state_dict(), "job.weights")
        else:
            torch.save(model.state_dict(), "export.pt")
            accelerator.save_state("checkpoint-2")
    assert capsys.readouterr().err.count("saves by itself") == (1 if save else 0)
