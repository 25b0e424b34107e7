import torch
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel

from toolkit import Worker
from toolkit.training.torch.distributed import process_group
from toolkit.training.torch.storage import begin_writing_state, write_safetensors


def test_a_background_save_calls_no_cuda_from_its_thread(tmp_path, monkeypatch):
    """That thread's device is GPU 0, on which every rank would open a context."""
    state, calls = {"model": {"w": torch.arange(4.0)}, "optimizer": {}}, []
    with process_group(Worker(0, 1, 0, "cpu"), 0):
        write = begin_writing_state(tmp_path / "saved", state, local_workers=1)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda *_: calls.append("stream"))
        write()
    assert not calls
    assert (tmp_path / "saved/.metadata").exists()


def test_transformers_opens_weights_written_in_several_shards(tmp_path):
    model = GPT2LMHeadModel(GPT2Config(n_layer=2, n_embd=16, n_head=2, vocab_size=64))
    model.config.save_pretrained(tmp_path)
    write_safetensors(tmp_path, model.named_parameters(), shard_bytes=10_000)
    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) > 2
    opened = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(opened.state_dict(), model.state_dict(), rtol=0, atol=0)
