"""Runs in a subprocess before launch: measures the model, and tokenizes the data."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import GenerationConfig

from toolkit import Finding, UserError
from toolkit.data import Tokenizer, user_path
from toolkit_sft.data.encoding import Encoder
from toolkit_sft.data.report import Survey
from toolkit_sft.data.store import TOKENIZER
from toolkit_sft.data.survey import Reading, survey
from toolkit_sft.data.template import ALPACA, plain_template
from toolkit_sft.engine import model as models
from toolkit_sft.engine import routers, suitability
from toolkit_sft.engine.init_weights import load_init_adapter
from toolkit_sft.engine.quantized import Quantized
from toolkit_sft.engine.vocabulary import add_tokens, plain, stored_tables, untrained_findings
from toolkit_sft.planning.base_model import location, revision, weights_at_hand
from toolkit_sft.planning.fast_path import why_plain, why_plain_at_first, why_unshared
from toolkit_sft.planning.inspection import (
    PROGRESS,
    Answer,
    ModelFacts,
    Sizes,
    Tokenizing,
    TokenRow,
    Vocabulary,
)
from toolkit_sft.settings import Data, Model


class _Settings(Model, Data):
    attn_implementation: str  # Empty for the model's own choice.


def study(
    values: dict[str, Any],
    folder: str,
    with_model: bool,
    own_tokenizer: str | None = None,
    reading: Iterable[Any] = (),
    trained_ids: Iterable[int] = (),
) -> dict[str, Any]:
    settings, answer = _Settings(**values), Answer()
    encoder, vocabulary = None, Vocabulary()
    with _reported(answer, f"The tokenizer of {settings.model_name} cannot be loaded"):
        tokenizer, own_template = _load_tokenizer(settings, answer, own_tokenizer)
        vocabulary = add_tokens(tokenizer, settings.add_tokens, trained_ids)
        encoder = Encoder(tokenizer, settings)
    if with_model:
        of_tokenizer, answer.findings = answer.findings, []
        with _reported(answer, f"The model {settings.model_name} cannot be built"):
            answer.model, stored_rows = _measure(settings, vocabulary)
        answer.findings += of_tokenizer
    if encoder:
        tokenizer.save_pretrained(Path(folder, TOKENIZER))
        progress = partial(_write_progress, Path(folder, PROGRESS))
        answer.survey = survey(settings, Path(folder), encoder, Reading(*reading), progress)
        # Not save_pretrained, which refuses the odd but harmless settings of many published models.
        generation = _generation_config(settings, encoder, answer.survey)
        generation.to_json_file(Path(folder, TOKENIZER, "generation_config.json"))
        if answer.model:
            answer.findings += _check_ids(answer.survey, answer.model)
            vocabulary.unchecked = _frozen_targets(
                tokenizer, answer.survey, answer.model, vocabulary
            )
            answer.findings += _check_rows(settings, answer.model, stored_rows, vocabulary)
        end = encoder.template.end_of_turn
        answer.tokenizing = Tokenizing(
            own_template=own_template, end_of_turn=end, vocabulary=vocabulary
        )
    return answer.model_dump(mode="json")


def _check_ids(found: Survey, facts: ModelFacts) -> Iterator[Finding]:
    if (largest := max(report.largest_id for report in found.files)) >= facts.sizes.vocabulary:
        message = (
            f"The tokenizer gives the id {largest:,}, but the model has "
            f"{facts.sizes.vocabulary:,} embeddings."
        )
        fix = "Put the model's own tokenizer in its folder, or name that token in --add-tokens."
        yield Finding("error", "model", message, fix)


def _frozen_targets(
    tokenizer: Any, found: Survey, facts: ModelFacts, vocabulary: Vocabulary
) -> dict[int, str]:
    """The special and added tokens that are supervised, and whose rows this run does not train."""
    ids = found.train.supervised_ids & {*vocabulary.added} - {*vocabulary.ids}
    return {} if facts.trains_head else {at: tokenizer.decode([at]) for at in sorted(ids)}


def _check_rows(
    settings: Model, facts: ModelFacts, rows: int, vocabulary: Vocabulary
) -> Iterator[Finding]:
    """If the weights are not downloaded yet, the workers check the rows before the first step."""
    if vocabulary.unchecked and (folder := weights_at_hand(settings.model_name)):
        yield from untrained_findings(stored_tables(folder, rows, facts.sizes.hidden), vocabulary)
        vocabulary.unchecked = {}


def _write_progress(path: Path, line: str) -> None:
    path.write_bytes(line.encode(errors="replace"))


def _measure(settings: _Settings, vocabulary: Vocabulary) -> tuple[ModelFacts, int]:
    """Also returns the count of embeddings in the model's files."""
    base = models.build_on_meta(settings)
    stored_width, quantized = base.dtype.itemsize, Quantized.of(base.config, settings)
    findings = [
        *suitability.findings(base, settings.model_name),
        *(quantized.findings() if quantized else ()),
    ]
    stored_rows = len(base.get_input_embeddings().weight)
    layers = models.linear_layers(base)
    quantizable = sum(layer.weight.numel() for layer in layers.values())
    start = Path(settings.init_adapter) if settings.init_adapter else None
    with torch.device("meta"):
        model = models.make_trainable(base, settings, start, vocabulary)
    grown = range(stored_rows, len(_embedding(base)))  # Their rows are trained too.
    vocabulary.rows += [TokenRow(id=at) for at in grown if at not in vocabulary.ids]
    parameters = list(model.parameters())
    if start and settings.lora_r:
        load_init_adapter(model, start)
    is_chosen = settings.lora_r and not (start or settings.modules_to_save)
    chosen = models.chosen_layers(layers, settings.lora_target_modules) if is_chosen else {}
    if bare := [name for name in chosen if not hasattr(base.get_submodule(name), "lora_A")]:
        message = f"{len(bare)} linear layers, such as {bare[0]}, get no adapter."
        findings.append(Finding("info", "model", message, "peft could not load it once saved."))
    layer_types = getattr(base.config.get_text_config(), "layer_types", None) or ()
    facts = ModelFacts(
        architecture=type(base).__name__,
        attention=base.config._attn_implementation,
        total=sum(parameter.numel() for parameter in parameters),
        trainable=sum(parameter.numel() for parameter in parameters if parameter.requires_grad),
        quantizable=quantizable,
        adapted_layers=sum(hasattr(module, "lora_A") for module in base.modules()),
        has_linear_attention="linear_attention" in layer_types,
        can_recompute=base.supports_gradient_checkpointing,
        plain_because=why_plain(base.config.get_text_config()),
        plain_at_first_because=why_plain_at_first(
            base.config.get_text_config(), settings.max_length
        ),
        unshared_because=why_unshared(base.config.get_text_config(), settings.max_length),
        stored_width=stored_width,
        packed_width=quantized.packed_width() if quantized else None,
        router_loss=routers.own_coefficient(base),
        caps_scores=models.caps_scores(base.config),
        trains_head=plain(base.get_output_embeddings()).weight.requires_grad,
        findings=findings,
        sizes=measure_sizes(base, [*layers.values()]),
    )
    return facts, stored_rows


def _load_tokenizer(settings: _Settings, answer: Answer, own: str | None) -> tuple[Any, bool]:
    tokenizer = Tokenizer.for_transformers(
        own or location(settings.model_name),
        revision=revision(settings.model_name),
        trust_remote_code=settings.trust_remote_code,
    )
    # Given a model's config.json and no vocabulary, transformers makes up an empty tokenizer.
    if len(tokenizer) <= len(tokenizer.added_tokens_decoder) + 1:
        raise ValueError("it has no vocabulary")
    own_template = bool(tokenizer.chat_template)
    if settings.chat_template == ALPACA:
        tokenizer.chat_template = plain_template(tokenizer, ALPACA)
    elif settings.chat_template:
        try:
            tokenizer.chat_template = user_path(settings.chat_template).read_text("utf-8-sig")
        except (OSError, ValueError) as error:
            message = f"--chat-template {settings.chat_template[:200]} cannot be read: "
            message += f"{getattr(error, 'strerror', error)}."
            raise UserError(message, "Give a Jinja file, in UTF-8.", code="template") from None
    elif not own_template:
        tokenizer.chat_template = plain_template(tokenizer)
        message = 'The model has no chat template, so turns start with "User:" and "Assistant:".'
        fix = "That template is saved with the result. --chat-template gives another."
        answer.findings.append(Finding("info", "template", message, fix))
    return tokenizer, own_template


def _generation_config(settings: Model, encoder: Encoder, found: Survey) -> GenerationConfig:
    """The base's config, with the end-of-turn token as first EOS. Qwen3.5's own EOS differs."""
    config: Any = GenerationConfig()
    with suppress(OSError, ValueError):  # Many models have none.
        name = settings.model_name
        config = GenerationConfig.from_pretrained(location(name), revision=revision(name) or "main")
    stops = config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
    used = (stop for report in found.files for stop in report.stop_ids)
    usual = encoder.tokenizer.convert_tokens_to_ids(encoder.template.end_of_turn)
    stops = [usual, *used, *stops, encoder.tokenizer.eos_token_id]
    config.eos_token_id = list(dict.fromkeys(stop for stop in stops if stop is not None))
    pads = (config.pad_token_id, encoder.tokenizer.pad_token_id, stops[0])
    config.pad_token_id = next(pad for pad in pads if pad is not None)
    config._from_model_config = False  # Else transformers may put the model's own values back.
    return config


@contextmanager
def _reported(answer: Answer, what: str) -> Iterator[None]:
    try:
        yield
    except UserError as error:
        answer.findings += error.findings
    except Exception as error:  # transformers and peft refuse in many ways.
        reason = " ".join(str(error).split())[:400].rstrip(".")
        fix = "Check --model-name, and the settings that the message names."
        if "trust_remote_code" in str(error):
            reason, fix = (
                "it needs to run its own code",
                "If you trust it, pass --trust-remote-code.",
            )
        answer.findings.append(Finding("error", "model", f"{what}: {reason}.", fix))


def measure_sizes(base: Any, linears: list[Any]) -> Sizes:
    """`linears` are the decoder's, found before the adapter was put on them."""
    config, (vocabulary, hidden) = base.config.get_text_config(), _embedding(base).shape
    stacks = [m for m in models.decoder_of(base).modules() if type(m) is nn.ModuleList]
    blocks = max(stacks, key=lambda stack: len([*stack.parameters()]), default=[base])
    adapters = (m.base_layer for m in base.modules() if hasattr(m, "lora_A"))
    heads = _size(config, "num_attention_heads")
    # MoE experts are not linear modules, and each token passes through only a few of them.
    experts = _size(config, "num_experts_per_tok")
    ffn = experts and _size(config, "moe_intermediate_size")
    ffn = (ffn or _size(config, "intermediate_size") or 4 * hidden) * (experts or 1)
    head = _size(config, "head_dim") or hidden // (heads or 1)
    recurrent = _size(config, "linear_num_value_heads") * _size(config, "linear_value_head_dim")
    return Sizes(
        vocabulary=vocabulary,
        hidden=hidden,
        layers=len(blocks),
        heads=heads,
        mixed=heads * head,
        keys=(_size(config, "num_key_value_heads") or heads) * head,
        recurrent=recurrent,
        state=recurrent * _size(config, "linear_key_head_dim"),
        ffn=ffn,
        outputs=sum(_widths(layer)[1] for layer in linears) / len(blocks) + 2 * ffn * bool(experts),
        adapted_inputs=sum(_widths(layer)[0] for layer in adapters) / len(blocks),
        in_layers=sum(parameter.numel() for block in blocks for parameter in block.parameters()),
        has_output_norms=hasattr(blocks[0], "post_feedforward_layernorm"),
        tied=plain(base.get_output_embeddings()).weight is _embedding(base),
    )


def _size(config: Any, name: str) -> int:
    """The config's largest integer `name`, or 0 if it is missing or is a per-layer list."""
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    values = (getattr(layer, name, None) for layer in layers)
    return max((value for value in values if isinstance(value, int)), default=0)


def _embedding(base: Any) -> Any:
    return plain(base.get_input_embeddings()).weight


def _widths(layer: Any) -> tuple[int, int]:
    """(inputs, outputs). GPT-2's Conv1D stores its weight transposed."""
    rows, columns = layer.weight.shape
    return (columns, rows) if isinstance(layer, nn.Linear) else (rows, columns)
