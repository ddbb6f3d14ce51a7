"""A script that keeps a stock name is the stock script only while its source builds the same things."""

import pytest

from tests.support import Report, contents, swap_layers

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
    ("trained = list(", "for name, p in named:\n    p.requires_grad_('lora_A' not in name)\ntrained = list("),
    ("trained = list(", "config.lora_alpha = 32\ntrained = list("),
    ("r=args.rank", "r=4"),
    ('"to_k", ', '"to_k", "proj_in", '),
    ("(args.adam_beta1, args.adam_beta2)", "(0.5, 0.9)"),
]


def command(tmp_path, source, *flags):
    (tmp_path / "train_dreambooth_lora.py").write_text(source)
    return ["--", "python", tmp_path / "train_dreambooth_lora.py", "--train_text_encoder", *flags]


def test_the_stock_script_gets_its_optimizer_reordered(tmp_path, healthy):
    swap_layers(healthy, 1, 2)
    assert Report("repair", healthy, *command(tmp_path, SOURCE))["written"] == ["optimizer.bin"]


@pytest.mark.parametrize(("old", "new"), EDITS)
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
