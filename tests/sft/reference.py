"""Fine-tuning as plain transformers and peft do it: whole logits, and one example at a time."""

import zlib

import peft
import torch
import transformers

from tests.sft import tiny

ENDINGS = {"llama": "<|eot_id|>", "gpt2": "<|endoftext|>"}
ENDINGS |= dict.fromkeys(("gemma2", "gemma3"), "<end_of_turn>")


def examples(name, folder, rows=tiny.ROWS):
    # It reads tokenizer.json as saved. AutoTokenizer would give some families their own splitting.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    for row in rows:
        answer = row["completion"] + ENDINGS.get(name, "<|im_end|>")
        if name == "gpt2":
            prompt, answer = f"User: {row['prompt']}\n\nAssistant:", f" {answer}"
        else:
            asked = [{"role": "user", "content": row["prompt"]}]
            prompt = tokenizer.apply_chat_template(
                asked, add_generation_prompt=True, tokenize=False
            )
        if name == "qwen3":
            answer = f"<think>\n\n</think>\n\n{answer}"
        prompt, answer = tokenizer([prompt, answer], add_special_tokens=False).input_ids
        yield torch.tensor([prompt + answer]), torch.tensor([[-100] * len(prompt) + answer])


def with_lora(base, **options):
    config = {"r": 16, "lora_alpha": 32, "target_modules": "all-linear", "task_type": "CAUSAL_LM"}
    return peft.get_peft_model(base, peft.LoraConfig(**{**config, **options}))


def draw_adapter(model):
    """The same values for the same names. B starts at zero, which would leave A no gradient."""
    for name, parameter in model.named_parameters():
        if ".lora_A." in name or ".lora_B." in name:
            generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
            parameter.data.copy_(0.05 * torch.randn(parameter.shape, generator=generator))
    return model


def backward(model, batch):
    """The mean loss over the batch's supervised tokens, with its gradient left in `model`."""
    count = sum(int((labels != -100).sum()) for _, labels in batch)
    total = 0.0
    for ids, labels in batch:
        loss = model(input_ids=ids, labels=labels).loss * (labels != -100).sum() / count
        loss.backward()
        total += loss.item()
    return total
