import pytest
import torch

from seatrial.engines.full_precision import full_precision

backends = torch.backends
SWITCHES = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv)
SETTINGS = {
    "default": lambda: None,
    "older call": lambda: torch.set_float32_matmul_precision("medium"),
    "older flag": lambda: setattr(backends.cuda.matmul, "allow_tf32", True),
    "one switch": lambda: setattr(backends.cuda.matmul, "fp32_precision", "tf32"),
    "all switches": lambda: setattr(backends, "fp32_precision", "tf32"),
}


def precisions():
    return [switch.fp32_precision for switch in SWITCHES]


@pytest.fixture(autouse=True)
def torch_s_defaults():
    before = precisions()
    yield
    torch.set_float32_matmul_precision("highest")
    backends.fp32_precision = "none"
    for switch, precision in zip(SWITCHES, before, strict=True):
        switch.fp32_precision = precision


@pytest.mark.parametrize("setting", SETTINGS)
def test_every_way_to_reduce_precision_is_undone_and_put_back(setting):
    SETTINGS[setting]()
    before = precisions()
    with full_precision("cpu"):
        assert precisions() == ["ieee"] * 4
        assert backends.cuda.matmul.allow_tf32 is False  # Raises if torch's two interfaces disagree.
    assert precisions() == before


def test_the_older_setting_is_put_back_after_an_error():
    torch.set_float32_matmul_precision("high")
    with pytest.raises(KeyError), full_precision("cpu"):
        raise KeyError
    assert torch.get_float32_matmul_precision() == "high"


def test_a_switch_still_follows_its_parent_afterwards():
    backends.fp32_precision = "tf32"
    with full_precision("cpu"):
        pass
    backends.fp32_precision = "ieee"
    assert backends.cuda.matmul.fp32_precision == "ieee"


def test_autocast_is_off_within():
    rows = torch.ones(2, 2)
    with torch.autocast("cpu"):
        with full_precision("cpu"):
            assert (rows @ rows).dtype == torch.float32
        assert (rows @ rows).dtype == torch.bfloat16
