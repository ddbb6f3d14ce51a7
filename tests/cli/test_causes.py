"""What copies, downloads and editors do to a checkpoint is named as such, and is never papered over by a repair."""

import codecs
import json
import os
import re
import shutil
import subprocess
import zipfile

import pytest
import safetensors.torch
import torch

from tests.support import BASES, WEIGHTS, Report, cli, contents, editing_json, load

OPTIMIZER = "optimizer.bin"
UNET = "diffusion_pytorch_model"
INDEX = f"unet/{UNET}.safetensors.index.json"


def said(report):
    return " ".join([report.get("error", ""), *(finding["message"] for finding in report["findings"])])


def is_refused(folder, cause):
    before, report = contents(folder), Report("inspect", folder)
    assert re.search(cause, said(report)), said(report)
    return (report.exit_code, Report("repair", folder).exit_code, contents(folder)) == (1, 1, before)


@pytest.fixture
def sharded(tmp_path):
    pipeline = shutil.copytree(BASES / "tiny-sd", tmp_path / "pipeline")
    (whole,) = (pipeline / "unet").glob("*.safetensors")
    tensors = load(whole)
    homes = {key: f"{UNET}-0000{number % 2 + 1}-of-00002.safetensors" for number, key in enumerate(tensors)}
    for home in set(homes.values()):
        shard = {key: tensor for key, tensor in tensors.items() if homes[key] == home}
        safetensors.torch.save_file(shard, pipeline / "unet" / home, {"format": "pt"})
    (pipeline / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": homes}, indent=1))
    whole.unlink()
    assert Report("inspect", pipeline).exit_code == 0
    return pipeline


@pytest.mark.parametrize("file", [WEIGHTS, OPTIMIZER])
@pytest.mark.parametrize(
    ("harm", "cause"),
    [
        (lambda _: b"", "is empty"),
        (lambda data: data[:-5000] + bytes(5000), "zeros"),
        (lambda data: bytes(len(data)), "zeros"),
        (lambda _: b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "Git LFS pointer"),
        (lambda _: b"<!doctype html>\n<html><title>429</title>", "web page"),
        (lambda _: b"Entry not found", "server's error"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_file_that_is_not_what_it_should_be(healthy, file, harm, cause):
    (healthy / file).write_bytes(harm((healthy / file).read_bytes()))
    assert is_refused(healthy, cause)


@pytest.mark.parametrize(("file", "slack"), [(WEIGHTS, 0), (OPTIMIZER, 1000)])
def test_a_file_that_is_cut_short_and_by_how_much(healthy, file, slack):
    size = (healthy / file).stat().st_size
    os.truncate(healthy / file, size - size // 3)
    missing = re.search(r"cut short: (about )?([\d,]+) of", said(Report("inspect", healthy)))[2]
    assert abs(int(missing.replace(",", "")) - size // 3) <= slack


@pytest.mark.parametrize(
    ("name", "save", "cause"),
    [
        ("pytorch_lora_weights.bin", safetensors.torch.save_file, "safetensors"),
        (WEIGHTS, torch.save, r"torch\.save"),
    ],
)
def test_weights_in_the_other_format_than_their_name_says(healthy, name, save, cause):
    weights = load(healthy / WEIGHTS)
    (healthy / WEIGHTS).unlink()
    save(weights, healthy / name)
    report = Report("inspect", healthy)
    assert re.search(f"(is|holds) [^.]*{cause}", said(report)), said(report)
    assert Report("repair", healthy).exit_code == 0
    respelled = {
        re.sub(r"lora\w*\.(down|up)", lambda match: "lora_A" if match[1] == "down" else "lora_B", key): tensor
        for key, tensor in weights.items()
    }
    torch.testing.assert_close(load(healthy / WEIGHTS), respelled, rtol=0, atol=0)


def test_torchs_format_from_before_1_6_is_read_and_repaired(broken, tmp_path):
    Report("repair", broken, "--output", tmp_path / "expected")
    for name in (OPTIMIZER, "pytorch_lora_weights.bin"):
        torch.save(torch.load(broken / name), broken / name, _use_new_zipfile_serialization=False)
    assert Report("repair", broken).exit_code == 0
    for name, part in ((OPTIMIZER, lambda value: value["state"]), (WEIGHTS, dict)):
        torch.testing.assert_close(part(load(broken / name)), part(load(tmp_path / "expected" / name)), rtol=0, atol=0)


def test_a_missing_shard(sharded):
    (sharded / f"unet/{UNET}-00002-of-00002.safetensors").unlink()
    assert is_refused(sharded, r"00002-of-00002\.safetensors is missing")


@pytest.mark.parametrize("lead", ["../../", "{}/", "..\\..\\"])
def test_no_name_in_an_index_leads_outside_the_folder(sharded, tmp_path, lead):
    shard = f"{UNET}-00002-of-00002.safetensors"
    data = (sharded / "unet" / shard).rename(tmp_path / shard).read_bytes()
    with editing_json(sharded / INDEX) as index:
        index["weight_map"] = {
            k: (lead.format(tmp_path) if v == shard else "") + v for k, v in index["weight_map"].items()
        }
    assert is_refused(sharded, r"index\.json")
    assert (tmp_path / shard).read_bytes() == data


def test_no_name_in_a_zip_is_ever_a_path(healthy, tmp_path):
    with zipfile.ZipFile(healthy / OPTIMIZER, "a") as archive:
        archive.writestr("optimizer/../../../escaped", "x")
    assert Report("repair", healthy, "--output", tmp_path / "a/checkpoint-2").exit_code == 0
    assert not list(tmp_path.rglob("escaped"))


@pytest.mark.parametrize("file", [INDEX, "unet/config.json", "model_index.json"])
def test_json_may_have_crlf_but_its_loader_refuses_a_bom(sharded, file):
    data = (sharded / file).read_bytes().replace(b"\n", b"\r\n")
    (sharded / file).write_bytes(data)
    assert Report("inspect", sharded).exit_code == 0
    (sharded / file).write_bytes(codecs.BOM_UTF8 + data)
    with pytest.raises(json.JSONDecodeError):
        json.loads((sharded / file).read_text(encoding="utf-8"))  # As diffusers and transformers do.
    report = Report("inspect", sharded)
    assert (report.exit_code, f"{file} starts with a byte-order mark" in said(report)) == (1, True)


def test_a_zip_that_was_never_extracted(healthy, tmp_path):
    (folder := tmp_path / "checkpoint-2").mkdir()
    archive = shutil.make_archive(folder / "checkpoint-2", "zip", healthy)
    assert is_refused(folder, "has not been unpacked")
    assert "is an archive; unpack it" in Report("inspect", archive)["error"]
    shutil.copy(archive, healthy / OPTIMIZER)
    assert is_refused(healthy, "is a zip archive that holds")


@pytest.mark.parametrize("name", ["optimizer (1).bin", "Copy of optimizer.bin", "optimizer-002.bin", "optimizer.bin.1"])
def test_a_renamed_optimizer_gets_its_name_back_and_is_not_replaced_by_a_new_one(healthy, name):
    original = contents(healthy)
    (healthy / OPTIMIZER).rename(healthy / name)
    renamed = contents(healthy)
    assert said(Report("inspect", healthy)).strip() == f"optimizer.bin is there only as {name}"
    assert (Report("repair", healthy).exit_code, contents(healthy, backups=False)) == (0, original)
    assert (Report("undo", healthy).exit_code, contents(healthy)) == (0, renamed)


def test_a_second_copy_is_a_warning_and_two_candidates_are_the_users_choice(healthy):
    shutil.copy(healthy / OPTIMIZER, healthy / "optimizer (1).bin")
    report = Report("inspect", healthy)
    assert (report.exit_code, report.codes) == (0, {"file-misnamed"})
    (healthy / OPTIMIZER).rename(healthy / "optimizer (2).bin")
    assert is_refused(healthy, "could each be optimizer.bin")


def test_an_unfinished_download_is_not_replaced_by_a_new_optimizer(healthy):
    (healthy / OPTIMIZER).rename(healthy / "optimizer.bin.crdownload")
    assert is_refused(healthy, "has not finished downloading")


def test_litter_changes_no_verdict_and_is_left_where_it_is(broken, sharded):
    for folder, home in ((broken, broken), (sharded, sharded / "unet")):
        clean, files = Report("inspect", folder), [file for file in home.iterdir() if "lora" not in file.name]
        for litter in (".ipynb_checkpoints", "__MACOSX"):
            (home / litter).mkdir()
        for file in files:
            shutil.copy(file, home / ".ipynb_checkpoints" / f"{file.stem}-checkpoint{file.suffix}")
            for litter in (home, home / "__MACOSX"):
                (litter / f"._{file.name}").write_bytes(b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X")
        (home / ".DS_Store").write_bytes(b"\x00\x00\x00\x01Bud1")
        assert Report("inspect", folder) == clean
        assert Report("repair", folder).exit_code == 0
        assert all((home / f"._{file.name}").exists() for file in files)
    (broken.parent / ".ipynb_checkpoints").mkdir()
    (broken.parent / f"._{broken.name}").write_bytes(b"\x00\x05\x16\x07")
    assert cli("latest", broken.parent).stdout.strip() == str(broken)


def test_litter_that_the_lora_loader_could_pick_is_named_and_set_aside(healthy):
    original = contents(healthy)
    (healthy / f"._{WEIGHTS}").write_bytes(b"\x00\x05\x16\x07\x00\x02\x00\x00Mac OS X")
    assert f"._{WEIGHTS}" in said(Report("inspect", healthy))
    assert (Report("repair", healthy).exit_code, contents(healthy, backups=False)) == (0, original)


def test_a_doubly_nested_folder(healthy, tmp_path):
    shutil.copytree(healthy, tmp_path / "out/checkpoint-2/checkpoint-2")
    assert is_refused(tmp_path / "out/checkpoint-2", "nested: its files are in checkpoint-2/")
    assert Report("inspect", tmp_path / "out").exit_code == 1


@pytest.mark.skipif(not shutil.which("bash"), reason="needs bash")
@pytest.mark.parametrize("name", ["my run [v2] (1)", "学習 نموذج ёж", "it's $(x) `y` !*", "a\x1b[2J\nb", "-rf"])
def test_the_commands_that_are_printed_can_be_pasted_whatever_the_path(broken, tmp_path, monkeypatch, name):
    def pasted(line):
        shown = subprocess.run(["bash", "-c", f"printf '%s\\0' {line}"], capture_output=True, check=True).stdout
        return cli(*map(os.fsdecode, shown.split(b"\0")[1:-1]))

    monkeypatch.chdir(tmp_path)
    folder = broken.parent.rename(tmp_path / name) / broken.name
    original, output = contents(folder), cli("inspect", f"./{name}/{broken.name}/").output
    repaired = pasted(output.splitlines()[-1].removeprefix("Next: "))
    assert repaired.exit_code == 0
    assert contents(folder) != original
    undone = pasted(re.search("To restore them: (.*)", repaired.output)[1])
    assert (undone.exit_code, contents(folder)) == (0, original)
    assert "\x1b" not in output + repaired.output + undone.output


def test_a_pickle_that_asks_for_code_is_reported_and_not_run(healthy, tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save(load(healthy / OPTIMIZER) | {"more": MakesAFolder()}, healthy / OPTIMIZER)
    assert is_refused(healthy, "asks for .*mkdir to be run")
    assert Report("verify", healthy).exit_code == 1
    assert not (tmp_path / "ran").exists()
