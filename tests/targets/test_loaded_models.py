"""What a script loads from a checkpoint by its own code."""

import pytest

from ckptfix.targets import command
from ckptfix.targets.scripts import loaded_models


@pytest.mark.parametrize(
    ("hook", "reads"),
    [
        ("set_peft_model_state_dict(model, load_peft_weights(path))", False),
        ("model = PeftModel.from_pretrained(base, path)", True),
        ("helpers.restore(model, path)", True),
    ],
)
def test_an_adapters_config_is_needed_unless_the_script_loads_only_its_weights(tmp_path, hook, reads):
    source = f"def load(models, path):\n    {hook}\na.register_load_state_pre_hook(load)\na.load_state(folder)\n"
    (tmp_path / "mine.py").write_text(source)
    assert loaded_models.may_read_adapter_config(command.parse(["python", str(tmp_path / "mine.py")])) == reads
