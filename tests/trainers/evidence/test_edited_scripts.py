"""A script that keeps a stock name is the stock script only while its source builds the same things."""

import pytest
import torch
from diffusers import FluxPipeline
from diffusers.optimization import get_scheduler
from peft import LoraConfig, get_peft_model_state_dict

from ckptfix.targets import diffusers_scripts
from ckptfix.targets.scripts import script_text
from tests import tiny_models
from tests.runs import LoraRun
from tests.support import Report, contents, load, swap_layers
from tests.trainer import Trainer

CLIP = ["q_proj", "k_proj", "v_proj", "out_proj"]
SOURCE = """
unet = UNet2DConditionModel.from_pretrained(base)
config = LoraConfig(r=args.rank, lora_alpha=args.rank, target_modules=["to_k", "to_q", "to_v", "to_out.0"])
trained = list(filter(lambda p: p.requires_grad, unet.parameters()))
trained = trained + list(filter(lambda p: p.requires_grad, text_encoder.parameters()))
optimizer = torch.optim.AdamW(trained, betas=(args.adam_beta1, args.adam_beta2))
"""
EDITS = [
    (
        "trained + list(filter(lambda p: p.requires_grad, text_encoder.parameters()))",
        "list(text.parameters()) + trained",
    ),
    ("AdamW(trained,", "AdamW(trained[::-1],"),
    ("AdamW(trained,", "AdamW(sorted(trained, key=len),"),
    ("optimizer =", "trained.reverse()\noptimizer ="),
    ("AdamW", "RAdam"),
    ('["to_k", "to_q", "to_v", "to_out.0"]', '"all-linear"'),
    ("config =", "parser.add_argument('--lora_alpha')\nconfig ="),
    ("config =", "layers.remove('to_k')\nother = LoraConfig(target_modules=layers)\nconfig ="),
    ("trained = list(", "for name, p in named:\n    p.requires_grad_('lora_A' not in name)\ntrained = list("),
    ("trained = list(", "config.lora_alpha = 32\ntrained = list("),
    ("r=args.rank", "r=4"),
    ("AdamW(trained,", "AdamW(unet.parameters(),"),
    ("p.requires_grad, unet.parameters()", "p.requires_grad, unet.up_blocks.parameters()"),
    ("adam_beta2))", "adam_beta2))\noptimizer.step()\nif is_last:\n    lr_scheduler.step()"),
    ("adam_beta2))", "adam_beta2))\noptimizer.add_param_group({'params': unet.conv_out.parameters()})"),
    ("adam_beta2))", "adam_beta2))\nunet.conv_out.requires_grad_(True)"),
    ("config =", "def save_model_hook(models, weights, folder):\n    torch.save(head, folder)\nconfig ="),
    ("config =", "unet.down_blocks.requires_grad_(False)\nconfig ="),
    ("optimizer =", "scheduler = OneCycleLR(optimizer, 0.1, 8)\noptimizer ="),
    ('"to_k", ', '"to_k", "proj_in", '),
    ("(args.adam_beta1, args.adam_beta2)", "(0.5, 0.9)"),
]
# No list of known edits has these. They show only as statements that the stock script never had.
NEW_EDITS = [
    ("trained = list(", "freeze_some(unet)\ntrained = list("),
    ("trained = list(", "unet = with_head(unet)\ntrained = list("),
    ("trained = list(", "unet.head = torch.nn.Linear(4, 4)\ntrained = list("),
    ("config =", "args.rank *= 2\nconfig ="),
    ("config =", "args.adam_weight_decay = 0.0\nconfig ="),
    ("config =", "global_step = int(path.split('-')[1]) * steps_per_epoch\nconfig ="),
    ("adam_beta2))", "adam_beta2))\noptimizer.param_groups[0]['params'].reverse()"),
    ("optimizer =", "if is_second_stage:\n    optimizer ="),
]
HARMLESS_EDITS = [
    "print(optimizer)",
    "logger.info(f'{unet}')",
    "n_params = sum(p.numel() for p in unet.parameters())",
    "loss = F.huber_loss(unet(batch).sample, noise)",
    "args.resolution = 64",
]


@pytest.fixture(autouse=True)
def source_is_stock(monkeypatch):
    """Let SOURCE stand for the stock script, whose own source is not part of this project."""
    monkeypatch.setattr(diffusers_scripts, "known_statements", lambda: script_text.of_source(SOURCE).statements)


def command(tmp_path, source, *flags):
    (tmp_path / "train_dreambooth_lora.py").write_text(source)
    return ["--", "python", tmp_path / "train_dreambooth_lora.py", "--train_text_encoder", *flags]


@pytest.mark.parametrize("added", ["", *HARMLESS_EDITS])
def test_the_stock_script_gets_its_optimizer_reordered(tmp_path, healthy, added):
    swap_layers(healthy, 1, 2)
    assert Report("repair", healthy, *command(tmp_path, SOURCE + added))["written"] == ["optimizer.bin"]


@pytest.mark.parametrize(("old", "new"), [*EDITS, *NEW_EDITS])
def test_an_edited_copy_keeps_its_own_order(tmp_path, healthy, old, new):
    swap_layers(healthy, 1, 2)
    before = contents(healthy)
    report = Report("repair", healthy, "--lossy", *command(tmp_path, SOURCE.replace(old, new)))
    assert (report.exit_code, contents(healthy)) == (0, before)


def test_a_flag_that_the_script_overrides_is_not_held_against_the_checkpoint(tmp_path, healthy):
    assert Report("inspect", healthy, *command(tmp_path, SOURCE, "--rank", 8)).exit_code == 1
    fixed = SOURCE.replace("r=args.rank", "r=4")
    assert Report("inspect", healthy, *command(tmp_path, fixed, "--rank", 8)).exit_code == 0


def test_a_lost_optimizer_gets_no_default_betas_where_the_script_has_its_own(tmp_path, healthy):
    (healthy / "optimizer.bin").unlink()
    report = Report("repair", healthy, *command(tmp_path, SOURCE.replace(*EDITS[-1])))
    assert (report["verdict"], report["written"]) == ("needs-decision", [])


def test_a_copy_that_names_its_saves_by_epoch_is_not_told_to_rename_them(tmp_path):
    run = Trainer(tiny_models.SD)
    folder = [run.train(3).save(tmp_path / f"out/checkpoint-{epoch}") for epoch in (1, 2)][-1]
    step = "global_step = int(path.split('-')[1])"
    assert "folder-name" in Report("inspect", folder, *command(tmp_path, SOURCE + step)).codes
    for words in ([], command(tmp_path, f"{SOURCE}{step} * steps_per_epoch")):
        assert Report("inspect", folder, *words).codes.isdisjoint({"folder-name", "processes-differ"})


def test_a_lost_scheduler_is_not_made_from_flags_that_the_script_passes_over(tmp_path, healthy):
    (healthy / "scheduler.bin").unlink()
    source = f"{SOURCE}lr_scheduler = get_scheduler(args.lr_scheduler)\nlr_scheduler = SequentialLR(optimizer, parts)"
    report = Report("repair", healthy, *command(tmp_path, source, "--lr_scheduler", "constant"))
    assert (report.exit_code, report["written"]) == (1, [])


class TextFirst(LoraRun):
    """A Flux LoRA whose optimizer has the text encoder's group first."""

    def __init__(self):
        super().__init__(tiny_models.flux(), tiny_models.FLUX_LAYERS)
        self.encoder = self.adapted(
            tiny_models.clip().requires_grad_(False), LoraConfig(r=4, lora_alpha=4, target_modules=CLIP)
        )
        text, denoiser = ([p for p in model.parameters() if p.requires_grad] for model in (self.encoder, self.main))
        self.optimizers = [torch.optim.AdamW([{"params": text, "lr": 5e-4}, {"params": denoiser}], 1e-3)]
        self.schedulers = [get_scheduler("constant", self.optimizers[0])]
        self.models["text_encoder"] = self.encoder

    def outputs(self):
        layers = (layer for model in self.models.values() for layer in model.modules() if hasattr(layer, "lora_A"))
        return (layer(torch.randn(3, layer.in_features)) for layer in layers)

    def save_hook(self, weights, folder):
        weights.clear()
        FluxPipeline.save_lora_weights(folder, *map(get_peft_model_state_dict, self.models.values()))


def test_groups_that_the_stock_script_makes_in_another_order_keep_their_rates(tmp_path):
    folder = TextFirst().train(6).save(tmp_path / "checkpoint-6")
    script = ["--", "python", "train_dreambooth_lora_flux.py", "--train_text_encoder", "--learning_rate", "1e-3"]
    script += ["--lora_layers", ",".join(tiny_models.FLUX_LAYERS)]
    assert "settings-overridden" not in Report("inspect", folder, *script).codes
    assert Report("repair", folder, *script).exit_code == 0
    assert load(folder / "scheduler.bin")["base_lrs"] == [1e-3, 5e-4]
