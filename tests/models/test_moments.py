import numpy as np
import torch

from ckptfix.formats import detect
from ckptfix.models.optimizers.moments import moment_values


def test_8_bit_moments_are_looked_up_and_scaled_by_block(tmp_path):
    codes = (torch.arange(600) % 256).to(torch.uint8).reshape(4, 150)
    table, scales = torch.linspace(-1, 1, 256), torch.tensor([1.0, 10.0, 100.0])
    state = {"step": 1, "__bnb_optimizer_quant_state__": {"state1": codes, "qmap1": table, "absmax1": scales}}
    torch.save(state, tmp_path / "state.bin")
    expected = table[codes.long()] * scales[torch.arange(600) // 256].reshape(4, 150)
    np.testing.assert_allclose(moment_values(detect.read(tmp_path / "state.bin").value, 1), expected)
