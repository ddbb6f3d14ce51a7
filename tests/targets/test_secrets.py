import shlex

import pytest

from ckptfix.targets import command
from tests.support import cli

SECRET = "0123abcd0123abcd"
TOKEN = "hf_" + "aB" * 17


@pytest.mark.parametrize(
    "text",
    [
        "python t.py --wandb_api_key {}",
        "python t.py --hub_tok {} --hf_auth {}",
        "python t.py --API-KEY={} --huggingface_token {}",
        "python t.py --db.password {} --clientSecret {} --credentials {}",
        "wandb_api_key={} AWS_SECRET_ACCESS_KEY={} python t.py",
        'export MY_TOKEN={}; python t.py --header "Auth $MY_TOKEN"',
        "wandb login {} && python t.py # --hub_token {}",
        "python t.py logger.api_key={}",
        'python t.py --tracker \'{{"api_key": "{}"}}\'',
        "https_proxy=http://me:{}@proxy:80 python t.py --data 'https://host/a?b=1&token={}'",
        "srun --export=ALL,HF_TOKEN={} python t.py",
        "python t.py --header 'Authorization: Bearer {}' -H 'X-Api-Key: {}'",
        "python t.py --data 'https://host/a?sv=1&sig={}' --more 'https://host/a?X-Amz-Signature={}'",
        "python t.py --slack_webhook https://host/{} --notify https://hooks.host/services/{}",
        "env GH_PAT={} MYSQL_PWD={} python t.py --db_pw {}",
        "python t.py --pw {} --pat {}",
        "python t.py --pwd {} --wandb_login {} --neptune_api {}",
        "python t.py --opts WANDB.API_KEY {} SOLVER.LR 1 --set hub_token {}",
        "GH=ghp_{0}{0} python t.py --repo https://host/glpat-{0}{0} --judge sk-A{0}{0}",
        f"python t.py --hub_tok {TOKEN}",
    ],
)
def test_no_secret_is_printed_back(healthy, text):
    text = text.format(*[SECRET] * 3)
    forms = [[text], [text.replace("t.py", "t.sh")]] + ([] if "&&" in text or ";" in text else [shlex.split(text)])
    for typed in forms:
        for options in ([], ["--json"]):
            output = cli("inspect", healthy, *options, "--", *typed).output
            assert SECRET not in output
            assert TOKEN not in output


def test_a_key_that_is_given_to_a_bare_wandb_flag_is_left_out():
    assert command.without_secrets(["t.py", "--wandb", "0a" * 20, "--wandb", "run"]) == ["t.py", "--wandb", "run"]
    assert command.without_secrets(["t.py", "--wandb_id", "0a" * 20]) == ["t.py"]


@pytest.mark.parametrize(
    "key",
    [
        "Xk3_9fTq7ZpL2mVb8RcW4nYd-6HsJ1uGaE5oKiQ0wBt",
        "q8ZrT2vLm0XcB7nKd4WfY1hGs",
        "3f2b8c1e-7a4d-4e9b-b6c0-91d5e8a2f7c3",
    ],
)
def test_a_random_word_is_left_out_under_any_flag_but_a_labels(key):
    labels = ["--revision", key, "--run_id", key]
    assert command.without_secrets(["t.py", "--wandb", key, f"--comet={key}", *labels]) == ["t.py", *labels]


def test_flags_that_only_sound_like_secrets_are_kept():
    words = shlex.split(
        "TOKENIZERS_PARALLELISM=false python t.py --placeholder_token '<cat>' --initializer_token toy --id_token TOK"
        " --tokenizer_name gpt2 --max_token_length 225 --keep_tokens 1 --sig 2 --image_key jpg --token_abstraction TOK"
        " --use_auth_token --output_dir hf_checkpoints --instance_prompt 'a key on a secret door' --pad_token_id 0"
        " --arch Qwen2VLForConditionalGeneration --note sd_xl_v1_r16_a32_lr1e4 --model FluxTransformer2DModel"
        " --pat 3 --pw 0.5 --run_name sk-lora-of-a-dog-with-rank-16-and-alpha-32"
    )
    assert command.without_secrets(words) == words
    assert command.without_secrets([*words, "--data", "https://me:pw@host/a"]) == [*words, "--data", "https://host/a"]


def test_an_exceptions_text_loses_the_secrets_of_the_command_and_the_environment(monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "from-the-environment")
    parsed = command.parse(["python", "t.py", "--password", SECRET])
    text = f"KeyError: 'unet.a' {SECRET} from-the-environment {TOKEN} Namespace(hub_token='x y', rank=4) ftp://a:b@c"
    expected = "KeyError: 'unet.a' *** *** *** Namespace(hub_token='***', rank=4) ftp://***@c"
    assert command.redacted(text, parsed) == expected


def test_a_command_in_the_place_of_the_path_is_not_printed_back():
    assert SECRET not in cli("inspect", "--json", "--", f"python t.py --hub_token {SECRET}").output
