import torch
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

from toolkit.training.torch.storage import write_safetensors


def test_transformers_opens_weights_written_in_several_shards(tmp_path):
    model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=64))
    model.config.save_pretrained(tmp_path)
    write_safetensors(tmp_path, model.named_parameters(), shard_bytes=10_000)
    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) > 2
    opened = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(opened.state_dict(), model.state_dict(), rtol=0, atol=0)
