"""GGUF files, with llama.cpp itself as the reader and transformers as the reference."""

import copy
import json
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
import transformers
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers, trainers
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN2
from transformers.models.qwen3_5.tokenization_qwen3_5 import PRETOKENIZE_REGEX as QWEN3_5

from tests.core.data.test_published_tokenizer import name_class
from tests.sft import tiny
from tests.support import thorough
from toolkit import UserError
from toolkit.saved.gguf.writer import convert

needs_llama_cpp = pytest.mark.skipif(
    not shutil.which("llama-debug"), reason="llama.cpp's llama-debug is not on PATH"
)
# Longer than the window, and with text that each way of splitting words splits differently.
TEXT = "It's 12345 o'clock:\n\n  IT'S 2024 (café), नमस्ते 🙂 disk_full(cache) at 09:41.\tDone"
SIZES = {**tiny.MODELS["llama"][1], "hidden_size": 64, "initializer_range": 0.15}
HEADS = {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "linear_num_value_heads": 4}
HYBRID = {**tiny.QWEN3_5, **SIZES, **HEADS, "head_dim": 32}
HYBRID["rope_parameters"] = {
    "rope_type": "default",
    "rope_theta": 1e4,
    "partial_rotary_factor": 0.25,
    "mrope_section": [2, 1, 1],
    "mrope_interleaved": True,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e3,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
LINEAR = {"rope_type": "linear", "rope_theta": 5e3, "factor": 8.0}
# Of a head's 8 frequencies, YaRN keeps the first, blends the next three and divides the rest.
YARN = {**LINEAR, "rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
OWN_YARN = {**YARN, "attention_factor": 1.3}
OWN_RAMP = {**OWN_YARN, "beta_fast": 8.0, "beta_slow": 2.0, "truncate": False}
TIED, UNTIED = {"tie_word_embeddings": True}, {"tie_word_embeddings": False}
LOCAL = {"rope_type": "default", "rope_theta": 300.0}
GEMMA3 = {"num_hidden_layers": 7, "sliding_window": 8, "query_pre_attn_scalar": 40}
GEMMA3["rope_parameters"] = {"full_attention": LINEAR, "sliding_attention": LOCAL}
SLIDING, FULL = "sliding_attention", "full_attention"
ONE_IN_THREE = {"num_hidden_layers": 4, "layer_types": [SLIDING, SLIDING, FULL, SLIDING]}
VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
VISION |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
GEMMA2 = {"sliding_window": 8, "query_pre_attn_scalar": 40, "attn_logit_softcapping": 2.0}
NO_CAPS = {"attn_logit_softcapping": None, "final_logit_softcapping": None}
# The model's class, its config's values, and its tokenizer.
CASES = {
    "smollm2": ("LlamaForCausalLM", {"tie_word_embeddings": True}, "digits"),
    "llama3": ("LlamaForCausalLM", {"rope_parameters": LLAMA3_ROPE}, "llama3"),
    "mistral": ("MistralForCausalLM", {"sliding_window": None}, "llama2"),
    "qwen2": ("Qwen2ForCausalLM", {}, "qwen2"),
    "qwen3": ("Qwen3ForCausalLM", {"head_dim": 32}, "qwen2"),
    "qwen3_5": ("Qwen3_5ForCausalLM", HYBRID, "qwen3_5"),
    "qwen3_5_whole": ("Qwen3_5ForConditionalGeneration", None, "qwen3_5"),
    "gemma2": ("Gemma2ForCausalLM", {**GEMMA2, "final_logit_softcapping": 3.0}, "gemma"),
    "gemma2_uncapped": ("Gemma2ForCausalLM", {**GEMMA2, **NO_CAPS}, "plain"),
    "gemma2_27b": ("Gemma2ForCausalLM", {"num_hidden_layers": 46, "head_dim": 32}, "plain"),
    "llama2_yarn": ("LlamaForCausalLM", {"rope_parameters": OWN_RAMP}, "llama2_published"),
    "qwen2_yarn": ("Qwen2ForCausalLM", {"rope_parameters": OWN_YARN, **TIED}, "qwen2"),
    "qwen3_yarn": ("Qwen3ForCausalLM", {"rope_parameters": YARN, **TIED}, "qwen2"),
    "gemma3": ("Gemma3ForCausalLM", {**GEMMA3, **UNTIED, "final_logit_softcapping": 3.0}, "gemma"),
    "gemma3_whole": ("Gemma3ForConditionalGeneration", GEMMA3, "gemma"),
}
VARIANTS = {
    "llama_linear": ("LlamaForCausalLM", {"rope_parameters": LINEAR}, "llama2"),
    "llama_biased": ("LlamaForCausalLM", {"attention_bias": True, "mlp_bias": True}, "llama2"),
    "mistral_yarn": (
        "MistralForCausalLM",
        {"rope_parameters": YARN, "sliding_window": None},
        "llama2",
    ),
    "qwen2_linear": ("Qwen2ForCausalLM", {"rope_parameters": LINEAR}, "qwen2"),
    "qwen2_default_yarn": ("Qwen2ForCausalLM", {"rope_parameters": YARN}, "qwen2"),
    "qwen3_linear": ("Qwen3ForCausalLM", {"rope_parameters": LINEAR}, "qwen2"),
    "qwen3_own_yarn": ("Qwen3ForCausalLM", {"rope_parameters": OWN_YARN}, "qwen2"),
    "gemma2_one_in_three": ("Gemma2ForCausalLM", {**GEMMA2, **ONE_IN_THREE}, "plain"),
    "gemma3_wide_window": ("Gemma3ForCausalLM", {**GEMMA3, "sliding_window": 512}, "gemma"),
    "gemma3_alternating": ("Gemma3ForCausalLM", {**GEMMA3, "sliding_window_pattern": 2}, "plain"),
    "gemma3_27b": (
        "Gemma3ForCausalLM",
        {**GEMMA3, "num_hidden_layers": 62, "head_dim": 32},
        "plain",
    ),
    "gemma3_whole_untied": ("Gemma3ForConditionalGeneration", {**GEMMA3, **UNTIED}, "gemma"),
}


def make_tokenizer(kind):
    """Trained on the text with no splitting, so that a wrong split gives other tokens."""
    if kind in ("llama2_published", "lowercase"):
        # Llama 2's tokenizer.json marks spaces in its normalizer, and has no pre-tokenizer.
        tokenizer = make_tokenizer("llama2")
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        steps += [normalizers.Lowercase()] * (kind == "lowercase")
        tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(steps)
        tokenizer.backend_tokenizer.pre_tokenizer = None
        return tokenizer
    in_pieces, specials = kind in ("llama2", "gemma"), ["<unk>", "<s>", "</s>", "<pad>", "<mask>"]
    bpe = Tokenizer(models.BPE())
    whole = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bpe.pre_tokenizer = pre_tokenizers.Metaspace() if in_pieces else whole
    trainer = trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=specials + [f"<0x{byte:02X}>" for byte in range(256) if in_pieces],
        initial_alphabet=[] if in_pieces else whole.alphabet(),
        show_progress=False,
    )
    # SentencePiece is left some characters that it must spell in bytes.
    text = TEXT.encode("ascii", "ignore").decode().replace("\n", "") if in_pieces else TEXT
    bpe.train_from_iterator([text, "12345 " * 3], trainer)
    roles = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    if in_pieces:
        model = json.loads(bpe.to_str())["model"]
        family = transformers.GemmaTokenizer if kind == "gemma" else transformers.LlamaTokenizer
        merges = list(map(tuple, model["merges"]))
        return family(vocab=model["vocab"], merges=merges, add_bos_token=True, **roles)
    words = pre_tokenizers.ByteLevel(add_prefix_space=False)
    patterns = {"qwen2": QWEN2, "qwen3_5": QWEN3_5, "llama3": QWEN2.replace(r"N}|", r"N}{1,3}|", 1)}
    steps = {
        "plain": [words],
        "digits": [pre_tokenizers.Digits(individual_digits=True), words],
        "unknown": [pre_tokenizers.Punctuation(), words],
        **{k: [pre_tokenizers.Split(Regex(p), "isolated"), whole] for k, p in patterns.items()},
    }
    bpe.pre_tokenizer = pre_tokenizers.Sequence(steps[kind])
    bpe.model.ignore_merges = kind == "llama3"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=bpe, **roles)


def save(case, tokenizer=None, **changes):
    architecture, values, kind = (CASES | VARIANTS)[case]
    if values is None:
        vision = {**tiny.MODELS["qwen3_5_whole"][1]["vision_config"], "out_hidden_size": 64}
        values = {"text_config": HYBRID, "vision_config": vision, "tie_word_embeddings": True}
    else:
        values = copy.deepcopy({**SIZES, **values, **changes})
    if architecture == "Gemma3ForConditionalGeneration":
        tied = values.get("tie_word_embeddings", True)
        values = {"text_config": values, "vision_config": VISION, "tie_word_embeddings": tied}
        values["mm_tokens_per_image"] = 4
    model_class = getattr(transformers, architecture)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**values, attn_implementation="eager")).eval()
    for parameter in model.parameters():
        if parameter.ndim == 1:  # Else every norm and bias would be its neutral value.
            parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained("model")
    make_tokenizer(tokenizer or kind).save_pretrained("model")
    return model


def run_llama_cpp(model):
    """Its tokens for the text, and its largest error in the next token's logits."""
    exact = ["-ctk", "f32", "-ctv", "f32", "-fa", "off", "-t", "1", "-c", "256", "--no-warmup"]
    command = ["llama-debug", "-m", "model.gguf", "-p", TEXT, "--save-logits", *exact]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    assert done.returncode == 0, done.stderr[-2000:]
    tokens = np.fromfile("data/llamacpp-model-tokens.bin", np.int32).tolist()
    logits = torch.from_numpy(np.fromfile("data/llamacpp-model.bin", np.float32))
    with torch.no_grad():
        expected = model(torch.tensor([tokens])).logits[0, -1]
    return tokens, ((logits - expected).abs().max() / expected.std()).item()


@needs_llama_cpp
@pytest.mark.parametrize("case", [*CASES, *thorough(*VARIANTS)])
def test_llama_cpp_gives_the_tokens_and_the_logits_of_transformers(case):
    model = save(case)
    assert convert("model", "model.gguf", "tiny", None) == []
    tokens, error = run_llama_cpp(model)
    assert tokens == Tokenizer.from_file("model/tokenizer.json").encode(TEXT).ids
    assert error < (5e-3 if "gemma" in case else 1e-4)  # llama.cpp's GELU is a table in fp16.


def context_length():
    fields = gguf.GGUFReader("model.gguf").fields
    return fields[f"{fields['general.architecture'].contents()}.context_length"].contents()


@needs_llama_cpp
def test_a_window_that_llama_cpp_ignores_becomes_the_context_length_and_the_user_is_told():
    window = len(make_tokenizer("llama2")(TEXT).input_ids)
    model = save("mistral", sliding_window=window)
    (remark,) = convert("model", "model.gguf", "tiny", None)
    assert f"the window's {window} tokens instead of 131,072" in remark
    assert context_length() == window
    assert run_llama_cpp(model)[1] < 1e-4
    # One more token would be too many. If llama.cpp gains the window, this fails.
    assert run_llama_cpp(save("mistral", sliding_window=window - 1))[1] > 1e-3


@pytest.mark.parametrize(
    ("values", "length"),
    [
        ({"use_sliding_window": False, "max_window_layers": 1}, 32768),
        ({"use_sliding_window": True, "max_window_layers": 2}, 32768),
        ({"use_sliding_window": True, "max_window_layers": 1}, 8),
        ({"rope_scaling": {"type": "yarn", "factor": 4.0}}, 131072),
    ],
    ids=["as-published", "no-sliding-layer", "sliding", "yarn"],
)
def test_the_context_length_follows_a_config_in_the_form_of_qwen2_5(values, length):
    save("qwen2")
    config = json.loads(Path("model/config.json").read_text())
    del config["layer_types"], config["rope_parameters"]
    config |= {"sliding_window": 8, "rope_theta": 1e6, **values}
    Path("model/config.json").write_text(json.dumps(config))
    assert len(convert("model", "model.gguf", "tiny", None)) == (length == 8)
    assert context_length() == length


@needs_llama_cpp
@pytest.mark.parametrize(("dtype", "most"), [("fp16", 0.02), ("bf16", 0.15), ("q8_0", 0.3)])
def test_narrower_types_stay_close(dtype, most):
    model = save("smollm2")
    convert("model", "model.gguf", "tiny", dtype)
    kinds = {tensor.tensor_type.name for tensor in gguf.GGUFReader("model.gguf").tensors}
    assert kinds == {"F32", dtype.upper().replace("FP", "F")}
    assert run_llama_cpp(model)[1] < most


def test_the_file_keeps_the_type_the_template_and_the_token_that_ends_a_turn():
    save("smollm2").bfloat16().save_pretrained("model")
    tiny.tokenizer("smollm2").save_pretrained("model")
    Path("model/generation_config.json").write_text(json.dumps({"eos_token_id": [2, 0]}))
    convert("model", "model.gguf", "tiny", None)
    reader = gguf.GGUFReader("model.gguf")
    fields = {name: field.contents() for name, field in reader.fields.items()}
    assert (fields["tokenizer.ggml.eos_token_id"], fields["tokenizer.ggml.eot_token_id"]) == (2, 0)
    assert fields["tokenizer.chat_template"] == tiny.template("smollm2")
    assert {tensor.tensor_type.name for tensor in reader.tensors} == {"F32", "BF16"}


def test_the_vocabulary_is_the_published_one_with_the_converter_s_control_tokens():
    save("smollm2")
    tokenizer = make_tokenizer("digits")
    tokenizer.add_tokens(added := ["<|fim_pad|>", "<\uff5cUser\uff5c>", "<unused3>", "<think>"])
    tokenizer.save_pretrained("model")
    name_class("model", "GPT2Tokenizer")
    convert("model", "model.gguf", "tiny", None)
    fields = {name: f.contents() for name, f in gguf.GGUFReader("model.gguf").fields.items()}
    assert fields["tokenizer.ggml.pre"] == "smollm"
    types = [fields["tokenizer.ggml.token_type"][i] for i in tokenizer.convert_tokens_to_ids(added)]
    assert types == [*[gguf.TokenType.CONTROL] * 3, gguf.TokenType.USER_DEFINED]


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: tiny.save_model("gpt2", "model"), "this is gpt2"),
        (lambda: save("smollm2", "unknown"), "splits words"),
        (lambda: save("mistral", "lowercase"), "normalizes"),
    ],
    ids=["family", "tokenizer", "normalizer"],
)
def test_what_llama_cpp_would_compute_otherwise_is_refused_with_another_way(make, said):
    make()
    with pytest.raises(UserError, match=said) as refusal:
        convert("model", "model.gguf", "tiny", None)
    assert "convert_hf_to_gguf.py" in refusal.value.findings[0].fix


@pytest.mark.parametrize(
    ("case", "changes", "said"),
    [
        ("gemma2", UNTIED, "tie_word_embeddings is False"),
        ("gemma2", {"layer_types": [FULL, SLIDING]}, "layer_types"),
        ("gemma2", {"layer_types": [FULL, FULL]}, "no sliding_attention layer"),
        ("gemma3", {"num_hidden_layers": 2}, "no full_attention layer"),
        ("gemma3", {"rope_parameters": {FULL: LINEAR, SLIDING: LINEAR}}, "in its sliding layers"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("qwen2", {"rope_parameters": OWN_RAMP}, "YaRN beta_fast is 8"),
        ("qwen2", {"head_dim": 32}, "head_dim"),
        ("qwen3", {"attention_bias": True}, "attention_bias"),
        ("mistral", {"rope_parameters": {**LINEAR, "rope_type": "dynamic"}}, "dynamic RoPE"),
    ],
)
def test_a_model_that_llama_cpp_cannot_run_is_not_sent_to_its_converter(case, changes, said):
    save(case, **changes)
    with pytest.raises(UserError, match=said) as refusal:
        convert("model", "model.gguf", "tiny", None)
    assert "with transformers" in refusal.value.findings[0].fix


@pytest.mark.parametrize(
    ("case", "changes", "said"),
    [
        ("qwen3", {"tokenizer": "plain"}, "with a gpt-2 tokenizer"),
        ("gemma3_alternating", {}, "one layer in 6"),
        *[
            pytest.param("gemma3", changes, said, marks=pytest.mark.thorough)
            for changes, said in [
                ({"num_hidden_layers": 26}, "final_logit_softcapping"),
                ({"num_hidden_layers": 34, "rope_parameters": None}, "factor is not 8"),
            ]
        ],
    ],
)
def test_what_only_ollama_would_compute_otherwise_is_refused_for_ollama(case, changes, said):
    save(case, **changes)
    with pytest.raises(UserError, match=said) as refusal:
        convert("model", "model.gguf", "tiny", None, bare=True)
    assert "--format gguf" in refusal.value.findings[0].fix
