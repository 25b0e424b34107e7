from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.megatron.reference import reference_model
from toolkit import Run
from toolkit_megatron.settings import PretrainSettings, load_recipe
from toolkit_megatron.weights.pretrained import prepare_weights, read_architecture


def test_a_runs_own_converted_weights_load_into_it_under_another_layout_and_stay():
    reference_model().save_pretrained("model")
    values = {**load_recipe("gemma2-9b").values, **read_architecture("model"), "output_dir": "run"}
    load = "model"
    for layout in ((2, 1), (1, 3), None):
        run = Run("gemma2-9b", PretrainSettings(**{**values, "load": load}))
        source = {path: path.read_bytes() for path in Path(load).rglob("*") if path.is_file()}
        load = str(prepare_weights(run, layout))
        assert Path(load).parent == Path("run/prepared").absolute()
        assert source == {path: path.read_bytes() for path in source}
    before, after = (load_file(Path(folder, "model.safetensors")) for folder in ("model", load))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
