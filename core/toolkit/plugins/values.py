"""What hooks return and receive, where more than one layer needs the type."""

import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Description:
    """What the `describe` hook returns. Leave as None what cannot be known.

    Attributes:
        rows: Lines of the plan by their labels, such as "Model" and "Data".
        total_parameters: Of the whole model.
        trainable_parameters: Those that the optimizer updates.
        memory_per_device_bytes: The least that a worker needs. A device with less refuses the run.
        checkpoint_bytes: The size of one checkpoint.
        final_bytes: The size of `final/`. A disk with no room for it and one checkpoint refuses the
            run.
        next_command: A command that tries the trained model, shown when the run completes.
        peak_memory_parts: The largest worker's peak memory, in bytes by name, such as
            "weights". The plan's estimate is their sum plus the framework's share.
        hidden_state_bytes: The size of one micro-batch's hidden state. If it is small, the estimate
            for a CPU adds fragmentation to the parts named "activations" and "gathered".
        rehearsal_stand_ins: For `--rehearse`, a function of `(run, say)`, written as
            "package.module:name". It runs in place of the `prepare` hooks and returns
            `run.prepared`, which may hold any objects, such as fake data. It calls `say` to name
            each stand-in.
        rehearsal_ranks: The ranks to trace: the first of each group that holds the same tensors,
            such as a pipeline stage.
    """

    rows: Mapping[str, str] = field(default_factory=dict)
    total_parameters: int | None = None
    trainable_parameters: int | None = None
    memory_per_device_bytes: int | None = None
    checkpoint_bytes: int | None = None
    final_bytes: int | None = None
    next_command: Sequence[str] = ()
    peak_memory_parts: Mapping[str, int] = field(default_factory=dict)
    hidden_state_bytes: int | None = None
    rehearsal_stand_ins: str | None = None
    rehearsal_ranks: Sequence[int] = (0,)


@dataclass(frozen=True)
class Family:
    """A transformers model type that the pretraining recipes can train, as changes to Llama.

    Attributes:
        model_type: Its `model_type` in `config.json`, and the value of `--family`.
        architecture: transformers' class, such as "LlamaForCausalLM".
        defaults: The values that transformers gives to keys that a `config.json` omits, where they
            are not Llama's. Listing a key also says that the family has that feature:
            `sliding_window`, `use_sliding_window`, `layer_types`, `rope_local_base_freq`,
            `query_pre_attn_scalar`, `attn_logit_softcapping` or `final_logit_softcapping`.
        gelu: The MLP's gate is GELU with the tanh approximation, and not SiLU.
        norm_offset: A norm's gain is 1 + w, so its weight starts at 0.
        post_norms: Attention and the MLP each have a norm after them too.
        qk_norms: Each head's queries and keys have a norm.
        qkv_biases: The query, key and value projections have biases.
        scales_embeddings: Embeddings are multiplied by the square root of the hidden size.
        window_pattern: Which layers have the window if a config does not say. L is a layer with
            it, G is one without, and the pattern repeats.
        text_model_of: A multimodal `model_type` whose `text_config` is of this family.
    """

    model_type: str
    architecture: str
    defaults: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    gelu: bool = False
    norm_offset: bool = False
    post_norms: bool = False
    qk_norms: bool = False
    qkv_biases: bool = False
    scales_embeddings: bool = False
    window_pattern: str = "L"
    text_model_of: str | None = None


@dataclass(frozen=True)
class Launch:
    """A command that starts the workers and lasts until they end. It runs without a shell.

    Attributes:
        argv: The command, as a list of words.
        env: Variables to add to the driver's environment.
        cwd: Where to run it. Default: the driver's working directory.
        watch: For a trainer that writes no events: returns new ones. It is polled while the command
            runs, and once after.
        stop: For a trainer that reads no stop request: called with the command's process id at
            Ctrl+C.
        rendezvous_port: If each node runs this command: its port on node 0. The drivers connect
            there first, to check that they share the run folder and agree on the run, and then
            monitor each other.
    """

    argv: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str | Path | None = None
    watch: Callable[[], Iterable[Mapping[str, Any]]] | None = None
    stop: Callable[[int], None] | None = None
    rendezvous_port: int | None = field(default=None, kw_only=True)

    def __post_init__(self) -> None:
        if isinstance(self.argv, str) or not self.argv:
            raise TypeError("Launch.argv must be a list of words")
        object.__setattr__(self, "argv", [os.fspath(word) for word in self.argv])
        object.__setattr__(self, "env", {name: str(value) for name, value in self.env.items()})


@dataclass(frozen=True)
class Generation:
    """What `toolkit generate` asks for. In `toolkit chat`, `prompt` and `system` are None.

    Attributes:
        prompt: The text to continue or to answer, if the user gave one.
        write: Shows the next piece of the text at once.
        say: Shows a remark, on standard error.
        max_tokens: The most tokens to generate.
        temperature: 0 is greedy. None is the model's own setting.
        seed: Seeds the sampling.
        system: A system message.
        device: "cpu" or "cuda".
    """

    prompt: str | None
    write: Callable[[str], None]
    say: Callable[[str], None]
    max_tokens: int = 256
    temperature: float | None = None
    seed: int = 0
    system: str | None = None
    device: str = "cpu"
