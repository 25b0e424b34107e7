"""One run that is broken again and again, resumed each time, and compared with an unbroken one."""

import json
import os
import signal
import uuid
from dataclasses import asdict
from pathlib import Path

import psutil

from tests.chaos.faults import (
    CACHE,
    FLIPPED,
    FOREIGN,
    FULL_DISK,
    OBSERVER,
    SWAPPED,
    TORN,
    TRUNCATED,
)
from tests.support import events, series, toolkit, wait_until
from toolkit.runs.checkpoints import checkpoint_path, find_damage, list_checkpoints

STEPS_PER_FAULT = 14


class Ordeal:
    """The folder `name` is a small file system that holds nothing but the run."""

    def __init__(self, name, command, workers, faults, deck):
        self.name, self.workers, self.faults, self.deck = name, workers, faults, deck
        disk = Path(name).absolute()
        self.folder, self.filler = disk / "run", disk / "filler"
        self.command = [*command, "--nproc", workers, "--max-steps", 5 + STEPS_PER_FAULT * faults]
        self.inputs, self.cache = Path(f"inputs-{name}"), Path(f"cache-{name}").absolute()
        self.env = {"XDG_CACHE_HOME": str(self.cache)}
        self.injected, self.foreign = [], []

    def run(self):
        try:
            return self.break_and_compare()
        except Exception as error:
            # Now, and not when the other jobs have ended.
            self.say(f"FAILED: {type(error).__name__}: {error}")
            raise

    def say(self, text):
        print(f"{self.name:14}{text}\n", end="", flush=True)

    def break_and_compare(self):
        unbroken = Path(f"unbroken-{self.name}")
        toolkit(*self.command, "--output-dir", unbroken, env=self.env)
        command = [*self.command, "--output-dir", self.folder]
        command += ["--save-steps", 3, "--keep-checkpoints", 3]
        while True:
            others = []
            if 0 < len(self.injected) < self.faults and len(self.saved()) > 1:
                last = len(self.injected) == self.faults - 1
                others = [self.deck.other()] if last or self.deck.random.random() < 0.7 else []
            ends_early = len(self.injected) + len(others) < self.faults
            blow = self.deck.blow(self.workers) if ends_early else None
            self.launch(command, blow, others)
            if blow is None:
                break
            command = ["resume", self.folder]

        weights = list(Path(unbroken, "final").glob("*.safetensors"))
        assert weights
        for path in weights:
            assert (self.folder / "final" / path.name).read_bytes() == path.read_bytes(), path.name
        for field in ("loss", "grad_norm"):
            assert series(self.folder, field) == series(unbroken, field), field
        assert not list(self.folder.rglob("*.partial"))
        self.say("the final weights and every loss are the unbroken run's")
        return self.injected

    def launch(self, command, blow, others):
        names = [*others, *([str(blow)] if blow else [])]
        start, expected = self.harm_the_folder(others)
        self.say(f"from step {start:3}: {'; '.join(names) or 'no fault'}")
        receipt = Path(f"struck-{uuid.uuid4().hex}").absolute()
        orders = {"blow": blow and asdict(blow), "observer_raises": OBSERVER in others}
        orders = json.dumps({**orders, "receipt": str(receipt)})

        done = toolkit(*command, expect=None, env={"CHAOS": orders, **self.env})
        if blow and (blow.kind, blow.target) == ("SIGKILL", "driver"):
            wait_until(lambda: not survivors(orders))  # They save first.
        assert not survivors(orders), survivors(orders)
        self.filler.unlink(missing_ok=True)

        assert receipt.exists() == bool(blow), done.output
        assert done.returncode == exit_code(blow), f"exit {done.returncode}\n{done.output}"
        assert events(self.folder, "start")[-1]["step"] == start, done.output
        assert sorted(p.read_text() for p in self.folder.rglob("notes-*")) == sorted(self.foreign)
        assert not any(find_damage(checkpoint.path) for checkpoint in self.saved())
        if (
            OBSERVER in others
            and f"saved checkpoints/step-{self.saved()[-1].step:06}" in done.output
        ):
            expected += ["Plugin saboteur failed in on_checkpoint"] * (done.returncode >= 0)
        if blow and blow.kind == FULL_DISK:
            expected.append("is full. The earlier checkpoints are intact")
            assert start == 0 or self.saved()[-1].step >= start
        elif blow and (blow.kind, blow.target) == ("SIGKILL", "worker"):
            expected.append(f"Rank {blow.rank} was killed (SIGKILL)")
        else:  # Not one step is lost. An earlier launch may have got further before its fault.
            reached = [e["step"] for e in events(self.folder) if e["event"] in ("start", "metrics")]
            assert self.saved()[-1].step == reached[-1], done.output
        for text in expected:
            assert text in done.output, f"{text!r} is not in\n{done.output}"
        self.injected += names

    def harm_the_folder(self, faults):
        """Returns the step that the next launch must start from, and what it must say."""
        saved, said = self.saved(), []
        if SWAPPED in faults:
            self.try_a_swapped_input()
        if CACHE in faults:
            self.damage_the_cache()
        if FOREIGN in faults:
            self.leave_foreign_files(saved)
        if TORN in faults:
            line = (self.folder / "events.jsonl").read_bytes().splitlines()[-1]
            with (self.folder / "events.jsonl").open("ab") as stream:
                stream.write(line[: self.deck.random.randrange(1, len(line))])
        if TRUNCATED in faults or FLIPPED in faults:
            shard = self.deck.random.choice(sorted(saved.pop().path.glob("*.distcp")))
            at = self.deck.random.randrange(shard.stat().st_size)
            if TRUNCATED in faults:
                os.truncate(shard, at)
            else:
                content = bytearray(shard.read_bytes())
                content[at] ^= 1
                shard.write_bytes(content)
            said.append(f"{shard.parent} is damaged: {shard.name}")
        return saved[-1].step if saved else 0, said

    def try_a_swapped_input(self):
        """One letter of the data, or one bit of the base model, with the same size and date."""
        inputs = [
            p for p in self.inputs.rglob("*") if p.suffix in (".txt", ".jsonl", ".safetensors")
        ]
        path = self.deck.random.choice(sorted(inputs))
        content, dates, before = path.read_bytes(), path.stat(), self.contents()
        swapped = bytearray(content)
        swapped[-2 if path.suffix == ".safetensors" else len(content.rstrip(b'"}]\n.')) - 1] ^= 1
        path.write_bytes(swapped)
        os.utime(path, ns=(dates.st_atime_ns, dates.st_mtime_ns))
        said = toolkit("resume", self.folder, expect=2, env=self.env).output
        assert "--resume-with-changes" in said, said
        assert self.contents() == before
        path.write_bytes(content)

    def contents(self):
        found = (path for path in self.folder.rglob("*") if ".control" not in path.parts)
        return {path: path.read_bytes() for path in found if path.is_file()}

    def damage_the_cache(self):
        """Also damages a fine-tune's tokens in prepared/. An empty file has no byte to flip."""
        entries = [*self.cache.rglob("*.bin"), *self.folder.glob("prepared/*.bin")]
        entries = [path for path in entries if path.stat().st_size]
        assert entries
        for path in entries:
            size, flipped = path.stat().st_size, bytearray(path.read_bytes())
            flipped[size // 4 * 2] ^= 1
            path.write_bytes(
                self.deck.random.choice([bytes(size), flipped, flipped[: size // 100]])
            )

    def leave_foreign_files(self, saved):
        """Also in a checkpoint that will be pruned, and where later outputs will go."""
        ahead = checkpoint_path(self.folder, saved[-1].step // 3 * 3 + 3)
        inside = (self.folder / name for name in ("", "checkpoints", "final", "logs"))
        for folder in (*inside, saved[0].path, ahead):
            folder.mkdir(exist_ok=True)
            self.foreign.append(name := f"notes-{len(self.foreign)}")
            (folder / name).write_text(name)

    def saved(self):
        return list_checkpoints(self.folder)


def exit_code(blow):
    if blow is None:
        return 0
    if (blow.kind, blow.target) == ("SIGKILL", "driver"):
        return -signal.SIGKILL
    return 1 if blow.kind in ("SIGKILL", FULL_DISK) else 128 + signal.Signals[blow.kind]


def survivors(orders):
    """Every process of a launch has inherited its orders."""
    everyone = psutil.process_iter(["environ", "cmdline"])
    return [p.info["cmdline"] for p in everyone if (p.info["environ"] or {}).get("CHAOS") == orders]
