"""The built-in recipes' stored checkpoints, with transformers and peft as the references."""

import math
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import save_file

from tests.bit.reference import summed_loss
from tests.sft import tiny
from tests.support import ROOT, toolkit
from toolkit import UserError
from toolkit.cli.generate import generate
from toolkit.saved.evaluator import evaluate
from toolkit.saved.opening import open_saved
from toolkit_bit.data.bits import encode
from toolkit_bit.engine.generate import load_model
from toolkit_bit.saved.config import Config
from toolkit_megatron.saved.export import write_model_files
from toolkit_sft.saved.grading import grade
from toolkit_sft.saved.loading import as_final

CHECKPOINT = Path("run/checkpoints/step-000002")
TEXT = "A file that the run has never seen, and that fills more than one sample. " * 2


def open_stored(version):
    shutil.copytree(ROOT / "tests" / "stored" / version, ".", dirs_exist_ok=True)
    Path("other.txt").write_text(TEXT)
    return open_saved("run").saved


@pytest.fixture
def measure(tmp_path_factory):
    def measure(name="run", data=None, answers=0):
        scratch = str(tmp_path_factory.mktemp("scratch"))
        alone = {"device": "cpu"}
        return evaluate(name, data and str(Path(data).absolute()), answers, alone, scratch)

    return measure


@pytest.fixture
def sample(capsys):
    def sample(name="run", **options):
        capsys.readouterr()
        generate(str(name), **{"max_tokens": 12, **options})
        return capsys.readouterr().out

    return sample


def checkpoint_weights():
    """By torch's own converter."""
    from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

    dcp_to_torch_save(CHECKPOINT, "whole.pt")
    return torch.load("whole.pt")["model"]


def finish(write):
    """Leave the run as a user who has deleted its checkpoints would."""
    Path("run/final").mkdir()
    write(Path("run/final"))
    shutil.rmtree("run/checkpoints")


def greedy(model, ids, **options):
    drawn = model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=12, **options)
    return drawn[0, len(ids) :].tolist()


@pytest.mark.slow
@pytest.mark.parametrize("version", ["v1", "mindspore-v1"])
def test_gemma2_of_any_engine_and_layout_is_evaluated_and_sampled(version, measure, sample):
    saved = open_stored(version)
    Path("hf").mkdir()
    write_model_files(saved.run, Path("hf"))
    if version == "v1":
        weights = {f"model.{name}": t for name, t in checkpoint_weights().items()}
        save_file(weights, "hf/model.safetensors")
    else:
        shutil.copy(CHECKPOINT / "model.safetensors", "hf")
    model = transformers.AutoModelForCausalLM.from_pretrained("hf", attn_implementation="eager")
    tokenizer = transformers.AutoTokenizer.from_pretrained("hf")

    ids = torch.tensor([*tokenizer(TEXT).input_ids, tokenizer.eos_token_id])
    length = saved.run.settings.seq_length
    logits = torch.cat([model(row[None]).logits[0] for row in ids[:-1].split(length)])
    figures = measure(data="other.txt")
    assert figures["targets"] == len(ids) - 1
    assert figures["loss"] == pytest.approx(F.cross_entropy(logits, ids[1:]).item(), abs=1e-5)

    prompt = tokenizer("The ").input_ids
    expected = tokenizer.decode(prompt[1:] + greedy(model, prompt)) + "\n"
    if version != "v1":  # Whose checkpoint takes a process of its own to convert.
        assert sample(prompt="The ", temperature=0) == expected
    finish(lambda final: shutil.copytree("hf", final, dirs_exist_ok=True))
    assert sample(prompt="The ", temperature=0) == expected
    assert sample(seed=1) == sample(seed=1) != sample(seed=2)
    assert measure(data="other.txt") == pytest.approx(figures, abs=1e-6)


def test_a_bit_transformer_is_the_same_from_its_checkpoint_and_its_final(measure, sample):
    settings, weights = open_stored("bit-v1").run.settings, checkpoint_weights()
    held_out, other, text = measure(), measure(data="other.txt"), sample(prompt="The ")
    assert measure(str(shutil.copytree(CHECKPOINT, "lone"))) == held_out

    def write(final):
        save_file(weights, final / "model.safetensors")
        Config.model_validate(settings.model_dump()).write(final)

    finish(write)
    assert measure() == pytest.approx(held_out, abs=1e-6)
    assert sample(prompt="The ") == sample(shutil.move("run/final", "bare"), prompt="The ") == text

    model, _ = load_model(Path("bare"))
    bits = torch.from_numpy(encode(np.frombuffer(TEXT.encode(), np.uint8))).long()
    rows = [row[None] for row in bits.split(settings.seq_length // 9 * 9)]
    nats = sum(summed_loss(model(row), row).item() for row in rows)
    assert other["bits_per_byte"] == pytest.approx(nats / math.log(2) / len(TEXT), abs=1e-4)


def test_a_fine_tune_answers_from_its_checkpoint_as_peft_does(measure, sample):
    saved = open_stored("sft-v1")
    base = transformers.AutoModelForCausalLM.from_pretrained("model")
    config = peft.LoraConfig(r=32, lora_alpha=32, target_modules=["up_proj", "q_proj"])
    model = peft.get_peft_model(base, config).eval()
    assert not model.load_state_dict(checkpoint_weights(), strict=False).unexpected_keys
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/prepared/tokenizer")
    asked = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Why?"}]
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True)["input_ids"]
    expected = tokenizer.decode(greedy(model, prompt)) + "\n"
    assert sample(prompt="Why?", system="Be brief.") == expected
    with pytest.raises(UserError, match="positions"):
        sample(prompt="x y " * 9999)

    Path("rows.jsonl").unlink()  # The run folder has its own tokens.
    held_out, transcript = measure(answers=1), sample(max_tokens=256)
    assert (held_out["answers"], held_out["exact_match"]) == (1, 0)
    finish(lambda final: as_final(saved, final))
    assert measure(answers=1) == pytest.approx(held_out, abs=1e-6)
    assert sample(max_tokens=256) == transcript


def test_answers_are_graded_after_their_reasoning_and_json_only_where_it_is_wanted():
    pairs = [
        ('<think>Hm.</think>\n\n{"a": 1}', '{"a": 1}\n'),
        ('{"a":1}', '{"a": 1}'),
        ('{"a": NaN}', '{"a": 1}'),
        ('{"a": 1} Anything else?', "[]"),
        ("4", "4"),
    ]
    assert grade(*zip(*pairs, strict=True)) == {"exact_match": 2 / 5, "json_valid": 2 / 4}
    assert grade(["{}"], ["No."]) == {"exact_match": 0}


@pytest.mark.slow
def test_a_fine_tune_learns_an_answer_that_its_base_lacks_and_llama_cpp_gives_it(measure):
    verdict = '{"cause": "disk_full"}'
    tiny.save_model("llama", "model")
    tiny.write_rows("rows.jsonl", [{**row, "completion": verdict} for row in tiny.ROWS])
    flags = ["--model-name", "model", "--train-file", "rows.jsonl", "--lora-r", 0]
    flags += ["--max-steps", 40, "--learning-rate", 0.01, "--output-dir", "run"]
    toolkit("recipe", "qwen-lora-sft", "--profile", "local", "--precision", "fp32", *flags)

    tiny.write_rows("other.jsonl", [{"prompt": "disk?", "completion": c} for c in (verdict, "{}")])
    figures = measure(data="other.jsonl", answers=9)
    scores = [
        figures[base + name] for base in ("", "base_") for name in ("exact_match", "json_valid")
    ]
    assert scores == [0.5, 1, 0, 0]

    toolkit("export", "run", "--format", "gguf", "--output", "out/model.gguf")
    assert [path.name for path in Path("out").iterdir()] == ["model.gguf"]
    assert gguf.GGUFReader("out/model.gguf").fields["general.architecture"].contents() == "llama"
    # Not llama-completion, which can exit before its logging thread has printed the answer.
    if not shutil.which("llama-cli"):
        pytest.skip("llama.cpp's llama-cli is not on PATH")
    chat = ["--jinja", "--single-turn", "--simple-io", "-p", "What broke on day 9?"]
    command = ["llama-cli", "-m", "out/model.gguf", "--temp", "0", "-n", "40", "-t", "1"]
    done = subprocess.run([*command, *chat], capture_output=True, text=True, input="")
    # Its line of timings follows at once, so the model stopped by itself.
    assert f"day 9?\n\n{verdict}\n\n[ Prompt:" in done.stdout, done.stdout + done.stderr[-2000:]
