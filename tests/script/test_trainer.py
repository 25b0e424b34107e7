"""An unmodified transformers script, against the same script run with no toolkit."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.script.support import SCRIPT, ended, given, kill_launched, launched, log, written
from tests.support import events, series, thorough, toolkit, wait_until

pytestmark = pytest.mark.slow

# Five steps to an epoch on two workers, so that both resumes cross an epoch's end.
FLAGS = shlex.split(
    "--use_cpu --max_steps 12 --per_device_train_batch_size 2 --gradient_accumulation_steps 2 "
    "--learning_rate 1e-2 --logging_steps 1 --save_steps 4 --save_total_limit 2 "
    "--eval_strategy steps --eval_steps 6"
)
# Two ranks that import transformers once between them.
FORKED = """
source = open("with_trainer.py").read()
imports, _, rest = source.partition("class Rows")
exec(imports)
import socket
with socket.create_server(("127.0.0.1", 0)) as free:
    port = free.getsockname()[1]
child = os.fork()
rank = str(int(not child))
os.environ.update(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
exec("class Rows" + rest)
os._exit(child and os.waitstatus_to_exitcode(os.wait()[1]))
"""


def plain(*argv, name="loss"):
    """The figures of a run with no toolkit, by step."""
    subprocess.run([sys.executable, *argv, "--output_dir", "plain"], check=True)
    last = max(Path("plain").glob("checkpoint-*"), key=lambda path: int(path.name[11:]))
    history = json.loads((last / "trainer_state.json").read_text())["log_history"]
    return {entry["step"]: entry[name] for entry in history if name in entry}


def names(pattern):
    return sorted(path.name for path in Path().glob(pattern))


def held(point, ranks=2):
    wait_until(lambda: len(names(f"held-{point}-*")) == ranks)


def interrupt_in_step(driver, step, ranks=2):
    held(f"step-{step}", ranks)
    driver.send_signal(signal.SIGINT)
    wait_until(lambda: names("run/.script/*/stop"))
    Path(f"hold-step-{step}").unlink()
    return ended(driver, 130)


def weights(folder):
    return Path(folder, "model.safetensors").read_bytes()


def test_two_workers_are_interrupted_then_killed_in_a_save_and_resume_exactly(start, monkeypatch):
    monkeypatch.setenv("WARM_WORKERS", "1")  # torchrun alone, which no signal is sent to.
    command = [given("with_trainer.py"), *FLAGS, "--output_dir", "out"]
    unbroken = plain(written(FORKED), *FLAGS)

    Path("hold-step-3").touch()
    interrupt_in_step(start(*SCRIPT, "--nproc", 2, "--", *command), 3)
    assert [events("run")[-1][key] for key in ("status", "step")] == ["stopped", 3]
    assert names("run/checkpoints/*") == ["step-000003"]
    assert names("out/*") == ["checkpoint-3"]  # What follows train() has not run.

    Path("hold-save-8").touch()
    driver = start("resume", "run")
    held("save-8")
    wait_until(lambda: events("run", "checkpoint")[-1]["step"] == 4)
    driver.kill()
    kill_launched()
    wait_until(lambda: not launched())
    Path("hold-save-8").unlink()
    assert "model.safetensors" in names("out/checkpoint-8/*")
    assert "trainer_state.json" not in names("out/checkpoint-8/*")

    assert "checkpoint-8 was being written" in toolkit("resume", "run").output
    assert [event["step"] for event in events("run", "start")] == [0, 3, 4]
    assert series("run", "loss") == unbroken
    assert list(series("run", "loss", "eval")) == [6, 12]
    assert weights("run/final") == weights("out") == weights("plain")
    # The script's save_total_limit holds in its own folder, and in the run's.
    assert names("out/checkpoint-*") == ["checkpoint-12", "checkpoint-8"]
    assert names("run/checkpoints/*") == ["step-000008", "step-000012"]


@pytest.mark.thorough
def test_a_run_resumes_from_its_folder_alone_whatever_the_script_asks_for(start, plugin):
    plugin("seer", "@hookimpl\ndef on_checkpoint(checkpoint): print('SAW', checkpoint.step)")
    unbroken = plain(given("with_trainer.py"), *FLAGS)
    Path("hold-step-6").touch()
    asking = ["--output_dir", "out", "--resume_from_checkpoint", "plain/checkpoint-8"]
    output = interrupt_in_step(start(*SCRIPT, "--", "with_trainer.py", *FLAGS, *asking[:2]), 6, 1)
    assert "SAW 4" in output
    assert "SAW 6" in output
    shutil.rmtree("out")
    again = [*SCRIPT, "--resume-from-checkpoint", "latest"]
    command = ["--", "with_trainer.py", *FLAGS, *asking]
    assert "The command differs" in toolkit(*again, *command, expect=2).output
    toolkit(*again, "--resume-with-changes", *command)
    assert series("run", "loss") == unbroken
    assert [event["step"] for event in events("run", "metrics")] == [*range(1, 13)]


@pytest.mark.parametrize("strategy", thorough("epoch", "best"))
def test_a_stop_at_an_epoch_s_end_keeps_its_evaluation_and_the_best_model(start, strategy):
    script = Path(given("with_trainer.py"))
    script.write_text(script.read_text() + "trainer.evaluate()")
    # The highest loss counts as best, so that it is the first epoch's.
    flags = shlex.split(
        "--use_cpu --num_train_epochs 3 --per_device_train_batch_size 7 --learning_rate 1e-2 "
        f"--gradient_accumulation_steps 2 --eval_strategy epoch --save_strategy {strategy} "
        "--load_best_model_at_end --metric_for_best_model loss --greater_is_better true"
    )
    plain(script, *flags)
    Path("hold-step-3").touch()
    interrupt_in_step(start(*SCRIPT, "--", script, *flags, "--output_dir", "out"), 3, 1)
    assert list(series("run", "loss", "eval")) == [3]
    Path("hold-step-6").touch()
    interrupt_in_step(start("resume", "run"), 6, 1)
    shutil.rmtree("out")  # As on another machine.
    toolkit("resume", "run")
    assert [event["step"] for event in events("run", "eval")] == [3, 6, 9]
    assert weights("run/final") == weights("plain") == weights("plain/checkpoint-3")
    assert names("out/checkpoint-3/*") == names("plain/checkpoint-3/*")


@pytest.mark.thorough
def test_a_stop_in_the_step_that_stops_early_lets_the_script_finish(start):
    stopper = """
import transformers
class Early(transformers.TrainerCallback):
    def on_evaluate(self, args, state, control, **_):
        control.should_training_stop = True
trainer.add_callback(Early)
torch_save ="""
    script = Path(given("with_trainer.py"))
    script.write_text(script.read_text().replace("\ntorch_save =", stopper))
    Path("hold-step-6").touch()
    driver = start(*SCRIPT, "--", script, *FLAGS)
    held("step-6", 1)
    driver.send_signal(signal.SIGINT)
    wait_until(lambda: names("run/.script/*/stop"))
    Path("hold-step-6").unlink()
    driver.communicate(timeout=180)
    assert [events("run")[-1][key] for key in ("status", "step")] == ["completed", 6]


@pytest.mark.thorough
def test_a_subclass_that_saves_in_its_own_way_still_completes():
    script = Path(given("with_trainer.py"))
    own = "trainer._save_checkpoint = lambda *_, **__: None\ntorch_save ="
    script.write_text(script.read_text().replace("torch_save =", own))
    assert "the run cannot keep it" in toolkit(*SCRIPT, "--", script, *FLAGS).output
    assert names("run/checkpoints/*") == []


@pytest.mark.thorough
def test_a_script_s_own_resume_skips_a_half_written_checkpoint():
    unbroken = plain(given("with_trainer.py"), *FLAGS)
    Path("plain/checkpoint-12/trainer_state.json").write_text('{"global_st')
    asking = ["--output_dir", "plain", "--resume_from_checkpoint", "last"]
    assert "half written" in toolkit(*SCRIPT, "--", "with_trainer.py", *FLAGS, *asking).output
    assert series("run", "loss") == {step: unbroken[step] for step in range(9, 13)}


@pytest.mark.thorough
def test_a_restart_after_training_takes_no_further_step():
    plain(given("with_trainer.py"), *FLAGS)
    Path("fail-after-training").touch()
    command = ["with_trainer.py", *FLAGS, "--output_dir", "out"]
    assert "The upload failed." in toolkit(*SCRIPT, "--max-restarts", 1, "--", *command).output
    assert [event["step"] for event in events("run", "start")] == [0, 12]
    assert max(series("run", "loss")) == 12
    assert weights("run/final") == weights("plain")


@pytest.mark.thorough
def test_a_second_run_into_the_same_output_dir_leaves_the_first_s_checkpoints_intact():
    from toolkit import RunFolder

    command = [given("with_trainer.py"), *FLAGS, "--output_dir", "out", "--save_total_limit", 9]
    toolkit(*SCRIPT, "--", *command)
    Path("out/checkpoint-4/notes.txt").write_text("mine")
    os.link("out/checkpoint-4/notes.txt", "backup.txt")
    toolkit("recipe", "script", "--", *command, "--learning_rate", 0.1)
    assert Path("out/checkpoint-4/notes.txt").read_text() == "mine"
    assert names("out/.*") == []
    assert [saved.damage() for saved in RunFolder(Path("run")).checkpoints()] == [None] * 3


@pytest.mark.thorough
def test_only_a_script_s_first_training_is_followed():
    script = Path(given("with_trainer.py"))
    script.write_text(script.read_text() + "Trainer(model, args, None, Rows(), Rows()).train()")
    assert "trains again" in toolkit(*SCRIPT, "--", script, *FLAGS).output
    assert [event["step"] for event in events("run", "metrics")] == [*range(1, 13)]


@pytest.mark.thorough
def test_slurm_s_sigterm_to_every_process_saves_at_one_step(start):
    Path("hold-step-3").touch()
    loaders = ["--dataloader_num_workers", 1, "--dataloader_persistent_workers"]
    driver = start(*SCRIPT, "--nproc", 2, "--", given("with_trainer.py"), *FLAGS, *loaders)
    held("step-3")
    for pid in (driver.pid, *(process.pid for process in launched())):
        os.kill(pid, signal.SIGTERM)
    Path("hold-step-3").unlink()
    ended(driver, 143)
    assert {"rng_state_0.pth", "rng_state_1.pth"} < {*names("run/checkpoints/step-000003/*")}


@pytest.mark.thorough
def test_a_command_with_its_own_launcher_is_stopped_and_resumed(start):
    script = [given("with_trainer.py"), *FLAGS]
    unbroken = plain(written(FORKED), *FLAGS)
    own = ["python", "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    own += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    Path("hold-step-3").touch()
    interrupt_in_step(start(*SCRIPT, "--env", "GLOO_SOCKET_IFNAME=lo", "--", *own, *script), 3)
    toolkit("resume", "run")
    assert series("run", "loss") == unbroken
    assert "'loss'" in log(0)
    assert Path("run/logs/rank-1.log").exists()


@pytest.mark.thorough
def test_trl_s_own_command_is_stopped_and_resumed(start):
    pytest.importorskip("trl")
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import GPT2Config, GPT2LMHeadModel, PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({str(n): n for n in range(32)}, unk_token="0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0").save_pretrained("model")
    config = GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2, eos_token_id=0)
    GPT2LMHeadModel(config).save_pretrained("model")
    Path("data").mkdir()
    rows = ({"text": " ".join(str(n * k % 31 + 1) for k in range(8))} for n in range(64))
    Path("data/train.jsonl").write_text("\n".join(map(json.dumps, rows)))
    flags = shlex.split(
        "sft --model_name_or_path model --dataset_name data --use_cpu --bf16 false "
        "--max_steps 150 --logging_steps 1 --report_to none"
    )
    unbroken = plain(trl(), *flags)
    driver = start(*SCRIPT, "--", trl(), *flags, "--output_dir", "out")
    wait_until(lambda: events("run", "metrics") or driver.poll() is not None)
    driver.send_signal(signal.SIGINT)
    ended(driver, 130)
    assert 0 < events("run", "checkpoint")[-1]["step"] == events("run")[-1]["step"] < 150
    toolkit("resume", "run")
    assert series("run", "loss") == unbroken
    assert "mean_token_accuracy" in events("run", "metrics")[-1]


def trl():
    """TRL's console script, wherever pip has put it."""
    from importlib.metadata import distribution

    return str(next(f for f in distribution("trl").files if f.name == "trl").locate().resolve())
