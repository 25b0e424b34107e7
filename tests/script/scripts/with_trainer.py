"""An ordinary transformers script, which knows nothing of the toolkit."""

# ruff: noqa: E402
import gc
import os
import sys
import time
from pathlib import Path

# Only to start faster.
gc.disable()
sys.modules.update(dict.fromkeys(("datasets", "pandas", "peft", "kernels", "sklearn", "scipy")))

import torch
from transformers import GPT2Config, GPT2LMHeadModel, HfArgumentParser, Trainer, TrainingArguments


class Rows(torch.utils.data.Dataset):
    def __len__(self):
        return 40

    def __getitem__(self, index):
        tokens = torch.randint(32, (8,), generator=torch.Generator().manual_seed(index))
        return {"input_ids": tokens, "labels": tokens}


def hold(point):
    """Lets a test act at an exact place: waits while a file of this name exists."""
    while Path(f"hold-{point}").exists():
        Path(f"held-{point}-{os.environ.get('RANK', 0)}").touch()
        time.sleep(0.02)


(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
gc.freeze()
torch.manual_seed(0)
config = GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=1, n_head=2)  # With dropout.
model = GPT2LMHeadModel(config)
trainer = Trainer(model, args, train_dataset=Rows(), eval_dataset=Rows())
model.register_forward_pre_hook(lambda *_: hold(f"step-{trainer.state.global_step + 1}"))
torch_save = torch.save


def save(value, path):
    torch_save(value, path)
    hold(f"save-{trainer.state.global_step}")


torch.save = save
resume = args.resume_from_checkpoint
trainer.train(resume_from_checkpoint=resume == "last" or resume)
if Path("fail-after-training").exists():
    Path("fail-after-training").unlink()
    sys.exit("The upload failed.")
trainer.save_model()
