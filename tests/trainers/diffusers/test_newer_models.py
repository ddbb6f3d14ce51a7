"""LoRAs of the transformers that are known only from generated data, and of their scripts."""

import json
import shutil
import sys
from pathlib import Path

import diffusers
import pytest
import torch

from ckptfix.models import catalog, recognition
from ckptfix.models.architectures import unnumbered
from tests.runs import LoraRun
from tests.support import WEIGHTS, Report, contents, editing, environment, load, rename_keys
from tests.tiny_models import ATTENTION
from tests.tiny_transformers import BUILDERS

QWEN, SANA, FLUX2, WAN = (
    *("QwenImageTransformer2DModel", "SanaTransformer2DModel"),
    *("Flux2Transformer2DModel", "WanTransformer3DModel"),
)
SCRIPTS = {
    QWEN: "train_dreambooth_lora_qwen_image.py",
    SANA: "train_dreambooth_lora_sana.py",
    FLUX2: "train_dreambooth_lora_flux2_klein.py",
    "Lumina2Transformer2DModel": "train_dreambooth_lora_lumina2.py",
    "ZImageTransformer2DModel": "train_dreambooth_lora_z_image.py",
}
ADDED = ["add_k_proj", "add_v_proj"]
SPELLINGS = {
    "comfyui": lambda key: key.replace("transformer.", "diffusion_model.", 1),
    "kohya": lambda key: "lora_unet_{}.lora_{}.weight".format(
        key.removeprefix("transformer.").partition(".lora_")[0].replace(".", "_"), "down" if "_A" in key else "up"
    ),
}


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(class_name, layers=ATTENTION, lora=None, **config):
    model = BUILDERS[class_name](**config)
    model.save_pretrained("base/transformer")
    run = LoraRun(model, list(layers), **lora or {})
    run.train(4).save(Path("checkpoint-4"))
    return run


def command(class_name, *flags):
    return ["--", "python", SCRIPTS[class_name], *flags]


def reorder(run, arrange):
    """Save the optimizer's states in another order of the parameters' names."""
    names = [name for name, parameter in run.main.named_parameters() if parameter.requires_grad]
    with editing(Path("checkpoint-4/optimizer.bin")) as saved:
        saved["state"] = {slot: saved["state"][names.index(name)] for slot, name in enumerate(arrange(names))}


def resumes_exactly(run, class_name, layers=ATTENTION, **config):
    return LoraRun(BUILDERS[class_name](**config), list(layers)).resume("checkpoint-4").digests() == run.digests()


@pytest.mark.parametrize("class_name", SCRIPTS)
def test_a_healthy_lora_is_named_by_its_base_and_gets_no_finding(class_name):
    trained(class_name, ["to_q", "to_k", "to_v"])
    assert Report("inspect", "checkpoint-4")["findings"] == []
    report = Report("inspect", "checkpoint-4", "--base", "base")
    assert (report["checkpoint"]["kind"], report["findings"]) == (f"{catalog.title(class_name)} LoRA", [])


@pytest.mark.parametrize("class_name", [QWEN, "Lumina2Transformer2DModel"])
def test_swapped_states_are_put_back_only_for_a_stock_script(class_name):
    config = {"num_layers": 4} | ({} if class_name == QWEN else {"num_kv_heads": 2})
    run = trained(class_name, **config)
    reorder(run, lambda names: [n.replace("to_k", "?").replace("to_v", "to_k").replace("?", "to_v") for n in names])
    before = contents(Path("checkpoint-4"))
    Report("repair", "checkpoint-4", "--base", "base")
    assert contents(Path("checkpoint-4")) == before
    assert Report("inspect", "checkpoint-4", *command(class_name)).codes >= {"moments-misplaced"}
    assert Report("repair", "checkpoint-4", *command(class_name)).exit_code == 0
    assert resumes_exactly(run, class_name, **config)


def wan_of_0_34():
    config = {"num_layers": 4, "image_dim": 8, "added_kv_proj_dim": 16}
    run = trained(WAN, [*ATTENTION, *ADDED], **config)
    if run.main.blocks[0].attn2.__class__.__name__ == "Attention":
        pytest.skip("this diffusers has the old order itself")
    old = ["to_q", "to_k", "to_v", *ADDED, "to_out"]
    reorder(run, lambda names: sorted(names, key=lambda n: (n.split(".")[:3], old.index(n.split(".")[3]))))
    return run, config


def test_wans_old_order_is_changed_once_the_class_is_known():
    run, config = wan_of_0_34()
    assert Report("repair", "checkpoint-4")["verdict"] == "needs-decision"
    assert Report("repair", "checkpoint-4", "--base", "base").exit_code == 0
    assert resumes_exactly(run, WAN, [*ATTENTION, *ADDED], **config)


def test_wans_old_order_is_right_for_an_old_diffusers_and_for_a_copy_of_the_class(tmp_path):
    wan_of_0_34()
    old = environment(tmp_path / "old", diffusers="0.34.0")
    assert Report("inspect", "checkpoint-4", "--base", "base", *old)["verdict"] == "resumes"
    Path("mine.py").write_text(f"from my_models import {WAN}")
    assert Report("inspect", "checkpoint-4", "--base", "base", "--", "python", "mine.py")["verdict"] == "resumes"


@pytest.mark.parametrize(("class_name", "layers"), [(QWEN, ATTENTION), ("FluxTransformer2DModel", ["to_q", *ADDED])])
def test_a_published_model_is_known_by_its_sizes(class_name, layers):
    known = catalog.classes()[class_name]
    paths = [path for path in known.architecture.layers if path.endswith(tuple(map(unnumbered, layers)))]
    shapes = {
        path.replace("#", str(known.depths[path.partition(".")[0]] - 1), 1).replace("#", "0"): (3072, 3072)
        for path in paths
    }
    found = recognition.transformer(shapes)
    assert (found.classes[0].name, found.is_named, found.is_certain) == (class_name, True, True)
    assert not recognition.transformer(dict.fromkeys(shapes, (16, 16))).is_certain


def test_a_class_that_the_data_lacks_is_built_by_the_targets_python():
    model = diffusers.AutoencoderKL(block_out_channels=(32,))
    model.save_pretrained("base/transformer")
    LoraRun(model, list(ATTENTION)).train(4).save(Path("checkpoint-4"))
    assert Report("inspect", "checkpoint-4").codes == {"order-unconfirmed"}
    report = Report("inspect", "checkpoint-4", "--base", "base", "--python", sys.executable)
    assert (report["checkpoint"]["kind"], report.codes) == ("AutoencoderKL LoRA", set())


def test_code_that_a_base_names_is_never_run():
    trained(QWEN)
    Path("base/transformer/config.json").write_text(json.dumps({"_class_name": "Mine", "auto_map": {"Mine": "x.Mine"}}))
    for file in ("base/transformer/x.py", "diffusers.py", "json.py"):
        Path(file).write_text("open('ran', 'w')")
    assert Report("inspect", "checkpoint-4", "--base", "base")["checkpoint"]["kind"] == "LoRA of an unknown model"
    assert not Path("ran").exists()


@pytest.mark.parametrize("other", [{"num_attention_heads": 4}, {"num_layers": 1}])
def test_a_base_of_other_sizes_is_found(other):
    trained(QWEN)
    BUILDERS[QWEN](**other).save_pretrained("other/transformer")
    assert Report("inspect", "checkpoint-4", "--base", "other").codes == {"base-differs"}


@pytest.mark.parametrize("base", [[], ["--pretrained_model_name_or_path", "base"]])
@pytest.mark.parametrize(
    ("class_name", "layers"),
    [
        (FLUX2, ATTENTION),
        (FLUX2, ["to_qkv_mlp_proj", *(f"single_transformer_blocks.{index}.attn.to_out" for index in (0, 1))]),
        (QWEN, [*ATTENTION, *ADDED]),
        (QWEN, [f"transformer_blocks.1.attn.{layer}" for layer in ATTENTION]),
        (SANA, ["attn2.to_q", "attn2.to_k", "attn2.to_v", "attn1.to_q"]),
    ],
)
def test_the_flag_that_is_printed_gives_the_trained_layers(class_name, layers, base):
    run = trained(class_name, layers)
    report = Report("inspect", "checkpoint-4", *command(class_name, *base))
    _, flag, value = report.finding("command-differs")["needs"].split()
    assert (report.exit_code, flag) == (1, "--lora_layers")
    assert Report("inspect", "checkpoint-4", *command(class_name, *base, flag, value)).exit_code == 0
    assert resumes_exactly(run, class_name, value.split(","))


def test_without_a_command_the_report_gives_the_layers_that_are_not_the_default():
    trained(FLUX2)
    assert "--lora_layers to_q,to_k,to_v,to_out.0" in str(Report("inspect", "checkpoint-4", "--base", "base"))


def test_a_scripts_default_alpha_and_decay_are_known_without_its_source():
    trained(QWEN, lora={"lora_alpha": 16, "records": True})
    assert Report("inspect", "checkpoint-4", *command(QWEN)).finding("alpha-differs")["needs"] == "pass --lora_alpha 16"
    Path("checkpoint-4/optimizer.bin").unlink()
    assert Report("repair", "checkpoint-4", *command(QWEN, "--lora_alpha", "16")).exit_code == 0
    assert load(Path("checkpoint-4/optimizer.bin"))["param_groups"][0]["weight_decay"] == 1e-4


@pytest.mark.parametrize(
    ("source", "exit_code"),
    [
        ("config = LoraConfig(target_modules=['to_q', 'to_k'] + ['to_v', 'to_out.0'])", 0),
        ("config = LoraConfig(target_modules=['to_q', 'to_k', 'to_v', 'to_out.0', 'no_layer'])", 0),
        ("config = LoraConfig(target_modules=['to_q', 'to_k'])", 1),
        ("layers = ['to_q', 'to_k', 'to_v', 'to_out.0', 'add_k_proj']\nm.add(LoraConfig(target_modules=layers))", 1),
        ("layers = ['to_q']\nlayers.extend(more)\nconfig = LoraConfig(target_modules=layers)", 0),
        ("if fresh:\n    config = LoraConfig(target_modules=['to_q'])", 0),
        ("layers = args.on.split(',') if args.on else ['to_q']\nconfig = LoraConfig(target_modules=layers)", 1),
    ],
)
def test_the_layers_in_the_source_of_a_script_of_ones_own_are_compared_if_they_are_certain(source, exit_code):
    trained(QWEN)
    Path("mine.py").write_text(source)
    assert Report("inspect", "checkpoint-4", "--base", "base", "--", "python", "mine.py").exit_code == exit_code


def respelled(spelling):
    folder = Path("checkpoint-4")
    rename_keys(folder, SPELLINGS[spelling])
    with editing(folder / WEIGHTS) as saved:
        stems = {key.partition(".")[0] for key in saved if spelling == "kohya"}
        saved.update({f"{stem}.alpha": torch.tensor(4.0) for stem in stems})
    return contents(folder)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_keys_that_the_models_loader_converts_are_left_alone(spelling):
    trained(QWEN)
    original = load(Path("checkpoint-4", WEIGHTS))
    before = respelled(spelling)
    loaded = diffusers.loaders.QwenImageLoraLoaderMixin.lora_state_dict(load(Path("checkpoint-4", WEIGHTS)))
    assert all(torch.equal(loaded[key], tensor) for key, tensor in original.items())
    report = Report("repair", "checkpoint-4", *command(QWEN))
    assert (report.exit_code, report.codes - {"unchecked"}, contents(Path("checkpoint-4"))) == (0, set(), before)


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_keys_that_the_models_loader_ignores_are_renamed(spelling):
    run = trained(SANA, ["to_q", "to_k", "to_v"])
    before = respelled(spelling)
    assert Report("repair", "checkpoint-4")["verdict"] == "needs-decision"
    assert contents(Path("checkpoint-4")) == before
    assert Report("inspect", "checkpoint-4", *command(SANA)).codes >= {"keys-not-loaded"}
    assert Report("repair", "checkpoint-4", *command(SANA)).exit_code == 0
    assert resumes_exactly(run, SANA, ["to_q", "to_k", "to_v"])


LIST_FLAG = "parser.add_argument('--lora_layers', nargs='+', default=['to_q', 'to_v'])\n"


def test_a_flag_that_takes_a_list_is_advised_as_a_list():
    trained(QWEN)
    Path("mine.py").write_text(LIST_FLAG + "config = LoraConfig(target_modules=args.lora_layers)")
    needs = Report("inspect", "checkpoint-4", "--base", "base", "--", "python", "mine.py").finding("command-differs")[
        "needs"
    ]
    assert needs == "pass --lora_layers to_q to_k to_v to_out.0"
    assert Report("inspect", "checkpoint-4", "--", "python", "mine.py", *needs.split()[1:]).exit_code == 0


@pytest.mark.parametrize(
    "source",
    [
        "args.lora_layers.remove('to_k')\nconfig = LoraConfig(target_modules=args.lora_layers)",
        "args.lora_layers[:] = ['1.attn.to_q']\nconfig = LoraConfig(target_modules=args.lora_layers)",
        "config = LoraConfig(target_modules=['to_q'])\nconfig.target_modules.add('to_v')",
        "inject_adapter_in_model(LoraConfig(target_modules=args.lora_layers), model.transformer_blocks[1])",
        "for block in model.blocks[1:]:\n get_peft_model(block, LoraConfig(target_modules=args.lora_layers))",
    ],
)
def test_targets_that_the_script_changes_or_puts_on_a_part_are_not_held_against_it(source):
    trained(QWEN, ["1.attn.to_q", "1.attn.to_v"])
    Path("mine.py").write_text(LIST_FLAG + source)
    assert Report("inspect", "checkpoint-4", "--base", "base", "--", "python", "mine.py").exit_code == 0


@pytest.mark.parametrize("narrowing", ["layers_to_transform=[1]", "exclude_modules='.*0.attn.*'", "**more"])
def test_a_config_that_narrows_its_targets_may_adapt_fewer_layers(narrowing):
    trained(QWEN, ["1.attn.to_q", "1.attn.to_v"])
    Path("mine.py").write_text(LIST_FLAG + f"config = LoraConfig(target_modules=args.lora_layers, {narrowing})")
    assert Report("inspect", "checkpoint-4", "--base", "base", "--", "python", "mine.py").exit_code == 0


@pytest.mark.parametrize(
    ("flags", "exit_code"), [([], 0), (["--lora_layers", "to_v", "to_q"], 0), (["--lora_layers", "to_q"], 1)]
)
def test_a_list_that_was_logged_as_text_is_compared_by_its_items(flags, exit_code):
    logs = Path("logs/mine/1700000000.0/hparams.yml")
    logs.parent.mkdir(parents=True)
    logs.write_text("lora_layers: \"['to_q', 'to_v']\"")
    trained(QWEN, ["to_q", "to_v"])
    Path("mine.py").write_text(LIST_FLAG)
    assert Report("inspect", "checkpoint-4", "--", "python", "mine.py", *flags).exit_code == exit_code


def test_a_base_of_another_family_is_found():
    trained(WAN)
    BUILDERS[QWEN]().save_pretrained("other/transformer")
    report = Report("inspect", "checkpoint-4", "--base", "other")
    assert "base-differs" in report.codes
    assert report["checkpoint"]["kind"] == "LoRA"
    lone = shutil.copy("checkpoint-4/pytorch_lora_weights.safetensors", "lone.safetensors")
    assert Report("inspect", lone, "--base", "other")["lora"]["models"][0] == "Wan"


def script_with(config):
    flags = "parser.add_argument('--lora_r', type=int, default=4)\nparser.add_argument('--alpha', type=int, default=16)"
    Path("mine.py").write_text(f"{flags}\nconfig = LoraConfig(r=args.lora_r, lora_alpha=args.alpha, {config})")
    return ["--", "python", "mine.py"]


@pytest.mark.parametrize("is_stabilized", [False, True])
def test_rank_and_alpha_are_followed_under_any_name_and_advised_as_the_script_takes_them(is_stabilized):
    trained(QWEN, lora={"lora_alpha": 16, "records": True, "use_rslora": is_stabilized})
    mine = script_with(f"use_rslora={is_stabilized}")
    assert Report("inspect", "checkpoint-4", *mine).exit_code == 0
    assert (
        Report("inspect", "checkpoint-4", *mine, "--lora_r=8").finding("command-differs")["needs"] == "pass --lora_r 4"
    )
    assert Report("inspect", "checkpoint-4", *mine, "--alpha=8").finding("alpha-differs")["needs"] == "pass --alpha 16"
    before = load(Path("checkpoint-4", WEIGHTS))
    assert Report("repair", "checkpoint-4", "--allow", "alpha-differs", *mine, "--alpha=8").exit_code == 0
    after = load(Path("checkpoint-4", WEIGHTS))
    assert all(torch.equal(after[key], 2 * tensor) for key, tensor in before.items() if "lora_B" in key)


@pytest.mark.parametrize("settings", [{}, {"use_rslora": True}, {"alpha_pattern": {"to_v": 2}}])
def test_a_logged_alpha_is_taken_for_the_strength_only_of_a_plain_lora(settings):
    logs = Path("logs/mine/1700000000.0/hparams.yml")
    logs.parent.mkdir(parents=True)
    logs.write_text("alpha: 16")
    trained(QWEN, lora={"lora_alpha": 16, **settings})
    mine = script_with(", ".join(f"{key}={value}" for key, value in settings.items()))
    assert Report("inspect", "checkpoint-4", *mine).exit_code == 0
    report = Report("inspect", "checkpoint-4", *mine, "--alpha=8")
    assert report.finding("logs-differ" if settings else "alpha-differs")["needs"] == "pass --alpha 16"


def test_the_alpha_in_keys_that_are_dropped_is_kept_and_compared():
    trained(SANA, ["to_q", "to_k", "to_v"], lora={"lora_alpha": 12})
    with editing(Path("checkpoint-4", WEIGHTS)) as saved:
        saved.update({f"{key.partition('.lora_')[0]}.alpha": torch.tensor(12.0) for key in list(saved)})
    report = Report("repair", "checkpoint-4", "--lossy", *command(SANA))
    assert (report.exit_code, report.finding("alpha-differs")["needs"]) == (1, "pass --lora_alpha 12")
    assert Report("inspect", "checkpoint-4", *command(SANA, "--lora_alpha=12")).exit_code == 0


def test_kohyas_keys_with_the_original_models_names_are_renamed():
    run = trained(WAN, ["attn1.to_q"])
    rename_keys(Path("checkpoint-4"), lambda key: SPELLINGS["kohya"](key).replace("attn1_to_q", "self_attn_q"))
    Path("mine.py").write_text("model.add_adapter(c); save_lora_weights(f); lora_state_dict(f)")
    assert Report("repair", "checkpoint-4", "--base", "base", "--", "python", "mine.py")["written"] == [WEIGHTS]
    assert resumes_exactly(run, WAN, ["attn1.to_q"])


@pytest.mark.parametrize("width", [3072, 24])
@pytest.mark.parametrize(("layers", "is_noted"), [("to_q", True), ("transformer_blocks.0.attn.to_q", False)])
def test_without_a_base_the_models_further_blocks_are_noted(layers, is_noted, width):
    trained(QWEN, ["transformer_blocks.0.attn.to_q"])
    Path("checkpoint-4/optimizer.bin").unlink()
    with editing(Path("checkpoint-4", WEIGHTS)) as saved:
        saved |= {key: torch.ones((4, width) if "lora_A" in key else (width, 4)) for key in saved}
    report = Report("inspect", "checkpoint-4", *command(QWEN, "--lora_layers", layers))
    assert ("unchecked" in report.codes and "also adapts" in str(report["findings"])) == is_noted


@pytest.mark.parametrize(
    ("source", "is_known"),
    [
        ("model = {0}.from_pretrained(path)", True),
        ("def load():\n return {0}.from_pretrained(path)\nif __name__ == '__main__':\n load()", True),
        ("if small:\n model = {0}.from_pretrained(path, bits=4)\nelse:\n model = {0}.from_pretrained(path)", True),
        ("if wan:\n model = {0}.from_pretrained(path)\nelse:\n model = load(path)", False),
        ("def wan():\n return {0}.from_pretrained(path)\nmodel = wan() if is_wan else load(path)", False),
        ("model = load(path)\nprint(isinstance(model, {0}))", False),
        (
            "from diffusers import AutoModel\na, b = {0}.from_pretrained(a), AutoModel.from_pretrained(b)",
            False,
        ),
    ],
)
def test_a_class_in_the_source_names_the_model_only_if_the_script_always_builds_it(source, is_known):
    wan_of_0_34()
    before = contents(Path("checkpoint-4"))
    Path("mine.py").write_text(f"from diffusers import {WAN}\n{source.format(WAN)}")
    Report("repair", "checkpoint-4", "--", "python", "mine.py")
    assert (contents(Path("checkpoint-4")) != before) == is_known
