import pytest

from tests.test_scripts import losses, run


@pytest.mark.slow
def test_finetune_lora(tmp_path):
    output = run("finetune_lora.py", "--save", tmp_path, needs="peft").stdout
    first, last = losses(output)
    assert last < first / 3
    assert "Each stage runs on a device of its own." in output
    assert (tmp_path / "adapter_model.safetensors").stat().st_size > 100_000
