"""What is compared: each work as the flags of a `toolkit recipe` command, and its peers."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

from benchmarks.speed import inputs
from toolkit.machine.detection import detect_machine
from toolkit.planning.capacity import MARGIN
from toolkit_megatron.planning.memory import peak_parts
from toolkit_megatron.settings import PretrainSettings, load_recipe


@dataclass(frozen=True)
class Work:
    title: str
    peers: tuple[str, ...]
    steps: int
    command: Callable[[Path], list[str]]
    """Writes its inputs to a folder."""
    needs_gpu: bool = False


PEERS = {
    "defaults": "TRL, defaults",
    "fastest": "TRL, tuned",
    "unpadded": "TRL, tuned, one example a pass",
    "packed-512": "TRL, tuned, packed to 512 tokens",
    "packed-1024": "TRL, tuned, packed to 1,024 tokens",
    "compiled": "TRL, tuned and compiled",
    "liger": "TRL with Liger",
    "unsloth": "Unsloth",
    "trainer": "transformers' Trainer",
    "dpo": "TRL's DPOTrainer, tuned",
    "unshared": "toolkit, --no-shared-prefixes",
    "bare": "the task in a bare loop",
}
_FINE_TUNE = [
    *("qwen-lora-sft", "--profile=local", "--optim=adamw_torch_fused", "--learning-rate=2e-4"),
    *("--dev-fraction=0", "--lr-warmup-fraction=0"),
]
UNSHARED = "--no-shared-prefixes"


def fine_tune(model: object, rows: Path, batch: int) -> list[str]:
    sizes = [f"--micro-batch-size={batch}", f"--global-batch-size={batch}"]
    return [*_FINE_TUNE, f"--model-name={model}", f"--train-file={rows}", *sizes]


def _prompts(folder: Path) -> list[str]:
    rows = inputs.write_rows(inputs.long_logs(82), 200, folder / "logs.jsonl")
    return fine_tune(inputs.SMOL, rows, 1)


def _answers(folder: Path) -> list[str]:
    rows = inputs.write_rows(inputs.long_answers(), 800, folder / "answers.jsonl")
    return fine_tune(inputs.SMOL, rows, 8)


def _short(folder: Path) -> list[str]:
    rows = inputs.write_rows(inputs.short_examples(), 2000, folder / "short.jsonl")
    return [*fine_tune(inputs.SMOL, rows, 1), "--global-batch-size=32"]


def _system_prompt(folder: Path) -> list[str]:
    rows = inputs.write_rows(inputs.under_one_system_prompt(), 100, folder / "system.jsonl")
    return [*fine_tune(inputs.SMOL, rows, 1), "--global-batch-size=8"]


def _chats(folder: Path) -> list[str]:
    rows = inputs.write_rows(inputs.chats(turns=6), 100, folder / "chats.jsonl")
    template = f"--chat-template={files('trl') / 'chat_templates/qwen3.jinja'}"
    return [*fine_tune(inputs.SMOL, rows, 1), "--global-batch-size=12", template]


def _pairs(folder: Path) -> list[str]:
    rows = inputs.write_rows(inputs.pairs(), 50, folder / "pairs.jsonl")
    return ["lora-dpo", *fine_tune(inputs.SMOL, rows, 1)[1:], "--global-batch-size=2"]


def _unrelated(folder: Path) -> list[str]:
    rows = inputs.write_rows(inputs.unrelated(), 200, folder / "unrelated.jsonl")
    # The plan would turn sharing off. With the flag, each step looks for prefixes in vain.
    return [*fine_tune(inputs.SMOL, rows, 1), "--global-batch-size=8", "--shared-prefixes"]


def _qwen(folder: Path) -> list[str]:
    model = inputs.write_model(inputs.qwen3_5(layers=4), folder / "qwen")
    rows = inputs.write_rows(inputs.long_logs(160), 50, folder / "longer.jsonl")
    return [*fine_tune(model, rows, 1), "--max-length=2048"]


def _gemma2(folder: Path) -> list[str]:
    model = inputs.write_model(inputs.small_gemma2(), folder / "gemma2")
    return [
        *("gemma2-9b", f"--load={model}", f"--tokenizer-name-or-path={model}"),
        *("--data-path=builtin:python-reference", "--seq-length=1024", "--global-batch-size=1"),
        *("--nproc=1", "--tensor-model-parallel-size=1", "--learning-rate=1e-4"),
        *("--lr-decay-style=constant", "--lr-warmup-fraction=0"),
    ]


def _llama(folder: Path) -> list[str]:
    return _pretrain(inputs.write_model(inputs.small_llama3(), folder / "llama"))


def _pretrain(model: object) -> list[str]:
    return [
        *("pretrain", f"--load={model}", "--data-path=builtin:python-reference", "--nproc=1"),
        *("--seq-length=2048", "--global-batch-size=1", "--split=100,0,0", "--eval-iters=0"),
        *("--learning-rate=1e-4", "--lr-decay-style=constant", "--lr-warmup-fraction=0"),
    ]


def _full_qwen(folder: Path) -> list[str]:
    model = inputs.write_model(inputs.qwen3_5(layers=24), folder / "qwen-2b")
    prompts, answers = inputs.long_logs(400), inputs.long_answers()
    both = (
        {**row, "completion": " ".join(next(answers)["completion"] for _ in range(12))}
        for row in prompts
    )
    rows = inputs.write_rows(both, 400, folder / "longest.jsonl")  # Each is cut to 4,096 tokens.
    return [*fine_tune(model, rows, 1), "--global-batch-size=8", "--torch-compile"]


def _gemma2_widths(_: Path) -> list[str]:
    """As many layers as the card holds without saving memory."""
    values = {**load_recipe("gemma2-9b").values, "nproc": 1, "tensor_model_parallel_size": 1}
    values["reshard_each_pass"] = False
    room = detect_machine().accelerators[0].memory_bytes / (1 + MARGIN) - 2**30

    def fits(layers: int) -> bool:
        settings = PretrainSettings(**{**values, "num_layers": layers}, torch_compile=True)
        return sum(peak_parts(settings).values()) <= room

    return [
        *("gemma2-9b", f"--num-layers={max(filter(fits, range(1, 43)), default=1)}", "--nproc=1"),
        *("--data-path=builtin:python-reference", "--train-tokenizer", "--global-batch-size=8"),
        "--torch-compile",
    ]


def _small_steps(_: Path) -> list[str]:
    one_worker = ["--nproc=1", "--tensor-model-parallel-size=1"]
    return ["gemma2-9b", "--profile=local", *one_worker, "--eval-iters=0"]


WORKS = {
    "prompts": Work("SmolLM2-135M, long prompts", ("defaults", "fastest"), 4, _prompts),
    "answers": Work("SmolLM2-135M, long answers, batch 8", ("fastest", "unpadded"), 3, _answers),
    "short": Work(
        "SmolLM2-135M, short examples, micro-batch 1",
        ("fastest", "packed-512", "packed-1024"),
        4,
        _short,
    ),
    "system": Work("SmolLM2-135M, one long system prompt", ("fastest",), 3, _system_prompt),
    "chats": Work("SmolLM2-135M, six turns under Qwen3's template", ("unshared",), 3, _chats),
    "dpo": Work("SmolLM2-135M, DPO", ("dpo",), 3, _pairs),
    "unrelated": Work("SmolLM2-135M, nothing to share", ("unshared",), 4, _unrelated),
    "qwen": Work("Qwen3.5's widths, 4 layers", ("fastest",), 3, _qwen),
    "gemma2": Work("Gemma2, vocabulary 256,000", ("trainer",), 3, _gemma2),
    "llama": Work("Llama 3, vocabulary 128,256", ("trainer",), 3, _llama),
    "smol": Work("SmolLM2-135M, pretraining", ("trainer",), 3, lambda _: _pretrain(inputs.SMOL)),
    "driver": Work("Gemma2's local profile, one worker", ("bare",), 40, _small_steps),
    "qwen-2b": Work("Qwen3.5-2B, 4,096 tokens", ("fastest",), 1, _full_qwen, needs_gpu=True),
    "gemma2-9b": Work("Gemma2-9B's widths", (), 1, _gemma2_widths, needs_gpu=True),
}
