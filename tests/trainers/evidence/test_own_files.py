"""Parts that only a script of one's own saves: its EMA, its other files, and weights of unusual types."""

import json
import shutil
from pathlib import Path

import pytest
import safetensors.torch
import torch
from diffusers.training_utils import EMAModel

import ckptfix
from ckptfix.core.target import Libraries, Target
from ckptfix.live.guard import fallback
from tests import tiny_models
from tests.generated.optimizers import SignMomentum
from tests.runs import FolderRun, LoraRun, PlainRun
from tests.stack import needs_lora_header
from tests.support import Report, cli, contents, editing
from tests.tiny_models import ATTENTION

EMA_FLAG = "parser.add_argument('--ema', type=int, default=1)"
MINE = ["--", "python", "mine.py"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_a_lost_ema_config_is_taken_from_the_run_and_never_guessed():
    run = FolderRun({"unet": tiny_models.unconditional()})
    run.ema = EMAModel(run.main.parameters(), decay=0.5, model_cls=type(run.main), model_config=run.main.config)
    earlier, folder = (run.train().save(Path(f"checkpoint-{step}")) for step in (2, 4))
    saved = run.ema.state_dict()
    config = folder / "unet_ema/config.json"
    config.unlink()
    earlier.rename("elsewhere")
    assert (Report("repair", folder)["verdict"], config.exists()) == ("needs-decision", False)
    Path("elsewhere").rename(earlier)
    assert Report("repair", folder).exit_code == 0
    rebuilt = json.loads(config.read_text())
    assert (rebuilt["decay"], rebuilt["optimization_step"]) == (saved["decay"], saved["optimization_step"]) == (0.5, 4)


@pytest.mark.parametrize(
    ("home", "flags", "exit_code"), [("unet_ema", ["--use_ema"], 1), ("unet_ema", [], 0), ("other", ["--use_ema"], 0)]
)
def test_the_ema_folder_that_a_script_names_is_missed(home, flags, exit_code):
    folder = FolderRun({"unet": tiny_models.unconditional()}).train().save(Path("checkpoint-2"))
    Path("mine.py").write_text(f"EMAModel.from_pretrained(folder / '{home}')")
    before = contents(folder)
    assert Report("repair", folder, "--lossy", *MINE, *flags).exit_code == exit_code
    assert contents(folder) == before


@pytest.mark.parametrize(("name", "save"), [("extra.pt", torch.save), ("ema.safetensors", safetensors.torch.save_file)])
def test_a_scripts_own_file_that_is_cut_short_is_found_and_left_alone(name, save):
    folder = PlainRun({"model": torch.nn.Linear(2, 2)}).train().save(Path("checkpoint-2"))
    save({"weight": torch.ones(99)}, folder / name)
    (folder / "step.bin").write_bytes(b"2")
    Path("mine.py").write_text(f"load(folder / '{name}')")
    assert Report("inspect", folder, *MINE)["verdict"] == "resumes"
    (folder / name).write_bytes((folder / name).read_bytes()[:-40])
    before = contents(folder)
    assert Report("inspect", folder)["verdict"] == "resumes-if"
    assert (Report("repair", folder, "--lossy", *MINE)["verdict"], contents(folder)) == ("needs-decision", before)


def test_complex_weights_are_parameters():
    run = PlainRun({"model": torch.nn.Sequential(torch.nn.Linear(2, 3, dtype=torch.complex64), torch.nn.Linear(4, 5))})
    run.loss = lambda: sum(parameter.abs().sum() for parameter in run.main.parameters())
    assert Report("inspect", run.train().save(Path("checkpoint-2")))["verdict"] == "resumes"


def test_a_state_of_unknown_shapes_in_the_scripts_own_groups_gets_no_order():
    def by_size(parameters, lr):
        return SignMomentum([{"params": [p for p in parameters if (p.ndim > 1) == big]} for big in (True, False)], lr)

    folder = FolderRun({"transformer": tiny_models.flux()}, optimizer=by_size).train().save(Path("checkpoint-2"))
    report = Report("inspect", folder)
    assert (report["verdict"], report.codes) == ("resumes", {"order-unconfirmed"})


@pytest.mark.parametrize(("alpha", "exit_code"), [(8, 0), (4, 1)])
@needs_lora_header
def test_the_alpha_that_a_models_own_save_lora_adapter_records_is_compared(alpha, exit_code):
    run = LoraRun(tiny_models.unet(), ATTENTION, lora_alpha=8)
    run.save_hook = lambda weights, folder: (weights.clear(), run.main.save_lora_adapter(folder))
    folder = run.train().save(Path("checkpoint-2"))
    assert Report("inspect", folder, *MINE, "--lora_alpha", str(alpha)).exit_code == exit_code


def test_a_script_with_only_a_save_hook_is_judged_by_accelerates_files():
    run = LoraRun(tiny_models.flux(), tiny_models.FLUX_LAYERS)
    export = run.save_hook
    run.save_hook = lambda _, folder: export([], folder)
    folder = run.train().save(Path("checkpoint-2"))
    Path("mine.py").write_text("accelerator.register_save_state_pre_hook(export)\naccelerator.load_state(path)")
    assert Report("inspect", folder, *MINE)["verdict"] == "resumes"
    with editing(folder / "model.safetensors") as weights:
        next(tensor for key, tensor in weights.items() if "lora_B" in key).fill_(torch.nan)
    assert "weights-not-finite" in Report("inspect", folder, *MINE).codes


@pytest.mark.parametrize("optimizer", [torch.optim.AdamW, torch.optim.SGD, SignMomentum])
@pytest.mark.parametrize(("spoiled", "verdict"), [("gates.default", "lost"), ("table", "lost"), ("losses", "resumes")])
def test_nan_counts_under_any_name_but_that_of_a_record(optimizer, spoiled, verdict):
    model = torch.nn.Linear(3, 3)
    model.gates = torch.nn.ParameterDict({"default": torch.nn.Parameter(torch.ones(3))})
    model.register_buffer("table", torch.ones(2, 5))
    model.register_buffer("losses", torch.ones(3))
    run = PlainRun({"model": model}, optimizer=optimizer)
    _, folder = (run.train().save(Path(f"checkpoint-{step}")) for step in (2, 4))
    with editing(folder / "model.safetensors") as weights:
        weights[spoiled].view(-1)[0] = torch.nan
    assert Report("inspect", folder)["verdict"] == verdict


@pytest.mark.parametrize(
    ("file", "is_lost", "code"),
    [
        ("model.safetensors", False, "state-mixed"),
        ("custom_checkpoint_0.pkl", False, "state-mixed"),
        ("scheduler.bin", True, "scheduler-missing"),
    ],
)
def test_a_registered_ema_hides_no_file_that_is_lost_or_from_the_save_before(file, is_lost, code):
    run = PlainRun({"model": tiny_models.unet()}).with_ema()
    run.registered = [run.ema]
    earlier, folder = (run.train().save(Path(f"checkpoint-{step}")) for step in (2, 4))
    assert Report("inspect", folder)["verdict"] == "resumes"
    (folder / file).unlink()
    if not is_lost:
        (folder / file).write_bytes((earlier / file).read_bytes())
    report = Report("inspect", folder)
    assert (report.exit_code, code in report.codes) == (1, True)


@pytest.mark.parametrize(("shape", "steps"), [((2, 5), [2]), ((2, 5), [2, 4]), ((4, 4), [2, 4])])
def test_a_memory_bank_that_starts_as_nan_is_no_divergence(shape, steps):
    model = torch.nn.Linear(4, 4)
    model.register_buffer("bank", torch.full(shape, torch.nan))
    run = PlainRun({"model": model})
    *_, folder = (run.train().save(Path(f"checkpoint-{step}")) for step in steps)
    assert Report("inspect", folder)["verdict"] == "resumes"


@pytest.mark.parametrize(("name", "steps", "code"), [("done.pt", [2], 0), ("x.pt", [2, 4], 0), ("x.pt", [2], 1)])
def test_an_empty_marker_is_not_a_file_that_was_cut_short(name, steps, code):
    run = PlainRun({"model": torch.nn.Linear(2, 2)})
    for step in steps:
        folder = run.train().save(Path(f"checkpoint-{step}"))
        (folder / name).touch()
    Path("mine.py").write_text(f"path = folder / '{name}'")
    assert Report("inspect", folder, *MINE).exit_code == code


def test_an_ema_that_is_kept_beside_the_checkpoints_is_not_missed():
    run = FolderRun({"unet": tiny_models.unconditional()})
    folder = run.train().save(Path("checkpoint-2"))
    run.with_ema().ema.save_pretrained("unet_ema")
    Path("mine.py").write_text("EMAModel.from_pretrained(output / 'unet_ema')")
    assert Report("inspect", folder, *MINE, "--use_ema").exit_code == 0


@pytest.mark.parametrize(
    ("lines", "exit_code"),
    [
        ("path = folder / 'ema.pt'\ntorch.save(ema, path)\nif path.exists(): torch.load(path)", 1),
        ("path = folder / 'ema.pt'\nif is_best: torch.save(ema, path)\nif path.exists(): torch.load(path)", 0),
        ("parser.add_argument('--ema', action='store_true')\nif args.ema: torch.load(folder / 'ema.pt')", 0),
        ("parser.add_argument('--ema', type=int, default=1)\nif args.ema: torch.load(folder / 'ema.pt')", 1),
        ("if ema is not None: torch.load(folder / 'ema.pt')", 0),
        ("try: torch.load(folder / 'ema.pt')\nexcept OSError: pass", 0),
        ("if folder:\n accelerator.load_state(folder)\n torch.load(folder / 'ema.pt')", 1),
        ("ema.load_state_dict(torch.load(f'{folder}/ema.pt'))", 1),
        ("torch.save(ema.state_dict(), folder / 'ema.pt')", 0),
        ("def sample(): torch.load(folder / 'ema.pt')", 0),
        ("def restore(): torch.load(folder / 'ema.pt')\nrestore()", 1),
        ("def restore(): torch.load(folder / 'ema.pt')\nif evaluates: restore()", 0),
        ("def restore(): torch.load(folder / 'ema.pt')\naccelerator.register_load_state_pre_hook(restore)", 1),
        ("def restore():\n if not ema: return\n torch.load(folder / 'ema.pt')\nrestore()", 0),
        ("def restore():\n if not folder: return\n a.load_state(folder)\n torch.load(folder / 'ema.pt')", 1),
        ("with suppress(OSError): torch.load(folder / 'ema.pt')", 0),
        (f"{EMA_FLAG}\nema = make() if args.ema else None\nif ema is not None: torch.load(folder / 'ema.pt')", 1),
        (f"{EMA_FLAG}\nema = None\nif args.ema: ema = make()\nif ema: torch.load(folder / 'ema.pt')", 1),
        (f"{EMA_FLAG}\nema = make() if is_long else None\nif ema: torch.load(folder / 'ema.pt')", 0),
        ("ema and torch.load(folder / 'ema.pt')", 0),
    ],
)
def test_a_file_that_the_saves_before_have_is_missed_if_the_script_loads_it(lines, exit_code):
    run = PlainRun({"model": tiny_models.small()})
    *earlier, folder = (run.train().save(Path(f"checkpoint-{step}")) for step in (2, 4, 6))
    for save in earlier:
        torch.save(run.main.state_dict(), save / "ema.pt")
    Path("mine.py").write_text(lines)
    assert Report("inspect", folder, *MINE).exit_code == exit_code
    assert Report("inspect", folder)["verdict"] == "resumes-if"
    (earlier[0] / "ema.pt").unlink()  # Then only some saves have it, as those with the best loss so far.
    assert Report("inspect", folder, *MINE).exit_code == ("load_state(folder)" in lines)


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize("pace", [1, 2])
@pytest.mark.parametrize("epochs", [2, 3, 4])
def test_a_lost_scheduler_of_a_run_that_counts_nothing_is_rebuilt_right_or_not_at_all(first, pace, epochs):
    run = PlainRun({"model": tiny_models.small()}, optimizer=lambda given, lr: torch.optim.SGD(given, lr, momentum=0.9))
    run.schedulers = [torch.optim.lr_scheduler.CosineAnnealingLR(run.optimizers[0], 20)]
    *_, folder = (run.train(pace).save(Path(f"epoch_{first + epoch}")) for epoch in range(epochs))
    (folder / "scheduler.bin").unlink()
    is_rebuilt = Report("repair", folder).exit_code == 0
    assert is_rebuilt == (epochs > 2 or first == pace == 1)
    assert not is_rebuilt or torch.load(folder / "scheduler.bin")["last_epoch"] == pace * epochs


@pytest.mark.parametrize("text", ["", '{"st'])
@pytest.mark.parametrize(("line", "exit_code"), [("json.load(open(path))", 1), ("json.dump(x, open(path, 'w'))", 0)])
def test_a_json_file_that_the_script_loads_may_be_cut_short(text, line, exit_code):
    run = PlainRun({"model": tiny_models.small()})
    earlier, folder = (run.train().save(Path(f"checkpoint-{step}")) for step in (2, 4))
    (earlier / "progress.json").write_text('{"step": 2}')
    (folder / "progress.json").write_text(text)
    Path("mine.py").write_text(f"path = folder / 'progress.json'\n{line}")
    assert Report("inspect", folder, *MINE).exit_code == exit_code


@pytest.mark.parametrize(("shape", "exit_code"), [((2, 3), 1), ((12, 8), 0)])
def test_stale_weights_are_found_unless_the_optimizer_may_train_another_file(shape, exit_code):
    run = PlainRun({"model": torch.nn.Linear(8, 12)})
    earlier, folder = (run.train().save(Path(f"checkpoint-{step}")) for step in (2, 4))
    torch.save(torch.ones(shape), folder / "other.pt")
    (folder / "progress.json").write_text("{}")
    (folder / "model.safetensors").write_bytes((earlier / "model.safetensors").read_bytes())
    assert Report("inspect", folder).exit_code == exit_code


def test_a_registered_ema_is_proved_beside_an_optimizer_with_the_scripts_own_order():
    model = tiny_models.unconditional()
    run = PlainRun({"unet": model}, trained=sorted(model.parameters(), key=torch.Tensor.dim)).with_ema()
    run.registered = [run.ema]
    assert Report("verify", run.train().save(Path("checkpoint-2")))["verdict"] == "proved"


@pytest.mark.parametrize("twin", ["ema.pt", "slow.pt"])
@pytest.mark.parametrize("stale", ["model.safetensors", "ema.pt", "meta.json"])
def test_a_stale_file_is_found_beside_weights_that_were_saved_by_hand(stale, twin):
    run = PlainRun({"model": torch.nn.Linear(8, 12)})
    for step in (2, 4, 6):
        folder = run.train().save(Path(f"checkpoint-{step}"))
        for name in ("ema.pt", twin):
            torch.save(run.main.state_dict(), folder / name)
        (folder / "meta.json").write_text(json.dumps({"step": step}))
    Path("mine.py").write_text("torch.load(folder / 'ema.pt'), json.load(open(folder / 'meta.json'))")
    assert Report("inspect", folder, *MINE).exit_code == 0
    (folder / stale).write_bytes(Path("checkpoint-4", stale).read_bytes())
    assert Report("inspect", folder, *MINE).finding("state-mixed")["file"] == stale


def test_a_torch_file_with_the_epoch_before_is_found_and_latest_goes_back_for_a_lost_one():
    run = PlainRun({"model": torch.nn.Linear(8, 12)})
    for epoch in range(3):
        folder = run.train().save(Path(f"out/epoch_{epoch}"))
        torch.save({"epoch": epoch + 1}, folder / "progress.pt")
    Path("mine.py").write_text("torch.load(folder / 'progress.pt')")
    assert Report("inspect", folder, *MINE).exit_code == 0
    (folder / "progress.pt").write_bytes(Path("out/epoch_1/progress.pt").read_bytes())
    assert Report("inspect", folder, *MINE).finding("state-mixed")["file"] == "progress.pt"
    (folder / "progress.pt").unlink()
    assert cli("latest", "out", *MINE).stdout.strip().endswith("epoch_1")
    assert "no progress.pt" in cli("latest", "out").stderr


def test_latest_takes_the_scripts_own_save_before_a_copy_of_it():
    folder = PlainRun({"model": torch.nn.Linear(8, 12)}).train().save(Path("out/checkpoint-2"))
    shutil.copytree(folder, "out/checkpoint-2-backup")
    assert cli("latest", "out").stdout.strip().endswith("checkpoint-2")


def test_a_registered_ema_of_the_epoch_before_is_found():
    run = PlainRun({"unet": tiny_models.unconditional()}).with_ema()
    run.registered = [run.ema]
    _, earlier, folder = (run.train(3).save(Path(f"epoch_{epoch}")) for epoch in range(3))
    assert Report("inspect", folder).exit_code == 0
    shutil.copy(earlier / "custom_checkpoint_0.pkl", folder)
    assert Report("inspect", folder).finding("state-mixed")["file"] == "custom_checkpoint_0.pkl"


@pytest.mark.parametrize(
    ("line", "flags", "exit_code"),
    [
        ("torch.load(os.path.join(args.resume, 'ema.pt'))", [], 1),
        ("(Path(args.resume) / 'step.json').read_text()", [], 1),
        ("open(f'{args.resume}/step.txt')", [], 1),
        ("open(f'{args.resume}/log.txt', 'a')", [], 0),
        ("torch.load(os.path.join(args.output, 'ema.pt'))", [], 0),
        ("args.resume = parent; torch.load(args.resume + '/ema.pt')", [], 0),
        ("if args.ema: torch.load(args.resume + '/ema.pt')", [], 1),
        ("if args.ema: torch.load(args.resume + '/ema.pt')", ["--no-ema"], 0),
        ("if args.ema: torch.load(args.resume + '/ema.pt')", ["--no-ema", "--ema"], 1),
    ],
)
def test_a_lone_checkpoint_needs_the_files_that_its_script_always_loads(line, flags, exit_code):
    folder = PlainRun({"model": tiny_models.small()}).train().save(Path("checkpoint-2"))
    Path("mine.py").write_text(
        "parser.add_argument('--ema', action=argparse.BooleanOptionalAction, default=True)\n"
        f"if args.resume:\n accelerator.load_state(args.resume)\n {line}"
    )
    assert Report("inspect", folder, *MINE, *flags).exit_code == exit_code


def test_the_step_of_the_best_loss_may_stay_the_same():
    run = PlainRun({"model": torch.nn.Linear(8, 12)})
    for step in (2, 4, 6):
        folder = run.train().save(Path(f"checkpoint-{step}"))
        (folder / "best.json").write_text(json.dumps({"step": min(step, 4)}))
    Path("mine.py").write_text("json.load(open(folder / 'best.json'))")
    assert Report("inspect", folder, *MINE).exit_code == 0


def test_latest_goes_back_when_the_model_is_lost_beside_a_file_of_the_scripts_own():
    run = PlainRun({"model": torch.nn.Linear(8, 12)})
    for step in (2, 4):
        folder = run.train().save(Path(f"out/checkpoint-{step}"))
        torch.save(run.main.state_dict(), folder / "ema.pt")
    (folder / "model.safetensors").unlink()
    assert Report("inspect", folder).finding("weights-missing")["file"] == "model.safetensors"
    assert cli("latest", "out").stdout.strip().endswith("checkpoint-2")
    assert fallback.pick(Path("out"), Target(Libraries({})), lossy=False).path.name == "checkpoint-2"


def with_side_files(steps):
    run = PlainRun({"model": torch.nn.Linear(8, 12)}, scheduled=False)
    schedule = torch.optim.lr_scheduler.StepLR(torch.optim.SGD(run.main.parameters()), 3)
    for step in steps:
        folder = run.train().save(Path(f"checkpoint-{step}"))
        torch.save(run.main.state_dict(), folder / "ema.pt")
        (folder / "meta.json").write_text(json.dumps({"step": step}))
        (folder / "step.txt").write_text(f"{step}\n")
        (folder / "meta.yaml").write_text(f"name: mine\nepoch: {step}\n")
        torch.save(schedule.state_dict() | {"last_epoch": step}, folder / "rates.pt")
        torch.save(torch.rand(3), folder / "queue.pt")
    names = ["meta.json", "step.txt", "meta.yaml", "rates.pt", "queue.pt"]
    Path("mine.py").write_text("\n".join(["if ema: torch.load(f / 'ema.pt')", *(f"open(f / '{n}')" for n in names)]))
    return folder


@pytest.mark.parametrize("origin", [2, 4])
@pytest.mark.parametrize("stale", ["ema.pt", "meta.json", "step.txt", "meta.yaml", "rates.pt"])
def test_a_side_file_of_any_earlier_save_is_found(stale, origin):
    folder = with_side_files([2, 4, 6])
    assert Report("inspect", folder, *MINE).exit_code == 0
    shutil.copy(Path(f"checkpoint-{origin}", stale), folder)
    assert Report("inspect", folder, *MINE).finding("state-mixed")["file"] == stale
    assert Report("inspect", f"checkpoint-{origin}", *MINE).exit_code == 0
    alone = Report("inspect", folder)
    assert (alone.exit_code, stale in alone.finding("unchecked")["message"]) == (0, True)


@pytest.mark.parametrize("steps", [[2], [2, 4]])
def test_a_step_file_that_was_left_empty_is_found(steps):
    folder = with_side_files(steps)
    (folder / "step.txt").write_text("")
    assert Report("inspect", folder, *MINE).finding("file-damaged")["file"] == "step.txt"


@pytest.mark.parametrize(("name", "exit_code"), [("ema", 1), ("target_network", 0)])
def test_a_prepared_copy_of_the_model_must_move_if_it_is_an_ema(name, exit_code):
    model, twin = torch.nn.Linear(8, 12), torch.nn.Linear(8, 12).requires_grad_(False)
    run = PlainRun({"model": model, "twin": twin}, trained=list(model.parameters()))
    for step in (2, 4, 6):
        twin.weight.lerp_(model.weight.detach(), 0.1)
        folder = run.train().save(Path(f"checkpoint-{step}"))
    Path("mine.py").write_text(f"{name} = accelerator.prepare(deepcopy(model))")
    assert Report("inspect", folder, *MINE).exit_code == 0
    shutil.copy("checkpoint-4/model_1.safetensors", folder)
    report = Report("inspect", folder, *MINE)
    assert (report.exit_code, "model_1.safetensors" in str(report["findings"])) == (exit_code, True)


@pytest.mark.parametrize(
    ("layers", "exit_code"), [("to_q to_v", 0), ("to_q to_v none", 0), ("to_q", 1), ("to_q to_k to_v", 1)]
)
def test_layers_that_a_script_passes_to_its_lora_config_are_compared_with_the_weights(layers, exit_code):
    folder = LoraRun(tiny_models.unet(), ["to_q", "to_v"]).train().save(Path("checkpoint-2"))
    Path("mine.py").write_text("parser.add_argument('--layers', nargs='+')\nLoraConfig(target_modules=args.layers)")
    assert Report("inspect", folder, *MINE, "--layers", *layers.split()).exit_code == exit_code


def test_a_side_file_of_unknown_meaning_that_has_stopped_changing_is_only_noted():
    folder = with_side_files([2, 4, 6])
    shutil.copy("checkpoint-4/queue.pt", folder)
    report = Report("inspect", folder, *MINE)
    assert (report.exit_code, "queue.pt is the same" in str(report["findings"])) == (0, True)


def test_latest_tells_of_an_absent_file_that_the_script_may_load():
    (with_side_files([2, 4, 6]) / "ema.pt").unlink()
    result = cli("latest", ".", *MINE)
    assert (result.exit_code, "no ema.pt" in result.stderr) == (0, True)


def test_the_project_folder_of_automatic_naming_stands_for_its_checkpoints():
    folder = PlainRun({"model": tiny_models.small()}).train().save(Path("project/checkpoints/checkpoint_0"))
    Path("project/logs").mkdir()
    before = contents(folder)
    assert (cli("inspect", "project").exit_code, ckptfix.inspect("project").verdict) == (0, "resumes")
    assert (cli("repair", "project", "--mixed-precision", "fp16").exit_code, contents(folder) != before) == (0, True)
    assert (cli("undo", "project").exit_code, contents(folder)) == (0, before)


LOOP = (
    "torch.load(f / 'ema.pt')\nfor batch in data:\n    loss.backward()\n    {}\n    torch.save(ema.state_dict(), f)\n{}"
)


@pytest.mark.parametrize(
    ("in_loop", "after_loop", "exit_code"),
    [
        ("ema.update(model)", "", 1),
        ("if step % 6 == 0: ema.update(model)", "", 0),
        ("pass", "ema.update(model)", 0),
        ("ema.update(model)", "class EMA:\n    def update(self, model): return self.step % 10", 0),
    ],
)
def test_an_ema_may_be_unchanged_unless_the_script_updates_it_at_every_step(in_loop, after_loop, exit_code):
    folder = with_side_files([2, 4, 6])
    Path("mine.py").write_text(LOOP.format(in_loop, after_loop))
    shutil.copy("checkpoint-4/ema.pt", folder)
    report = Report("inspect", folder, *MINE)
    assert (report.exit_code, "ema.pt" in str(report["findings"])) == (exit_code, True)
    shutil.copy("checkpoint-2/ema.pt", folder)
    assert Report("inspect", folder, *MINE).exit_code == 1


@pytest.mark.parametrize(("steps", "exit_code"), [([2, 4, 6], 1), ([2], 0)])
def test_a_step_file_that_contradicts_its_folder_is_found_without_its_origin(steps, exit_code):
    folder = with_side_files(steps)
    for step in steps:
        Path(f"checkpoint-{step}/meta.json").write_text(json.dumps({"global_step": step}))
    (folder / "meta.json").write_text(json.dumps({"global_step": 40}))
    report = Report("inspect", folder, *MINE)
    assert (report.exit_code, "says step 40" in str(report["findings"])) == (exit_code, True)
