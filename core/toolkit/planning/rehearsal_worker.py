"""One step of a recipe's own model and task at full size, on fake tensors and fake ranks."""

import gc
import pkgutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from traceback import extract_tb
from typing import Any, NoReturn

import torch
from torch._subclasses import fake_tensor
from torch.distributed.fsdp import FSDPModule
from torch.utils._pytree import tree_leaves

from toolkit.planning.fake_tensors import Ledger, culprit, faking, held_bytes, place
from toolkit.planning.rehearsal import RankTrace, Rehearsal
from toolkit.plugins.registry import Registry
from toolkit.runs.run import read_run_file, restore_run
from toolkit.settings.compiling import compiles
from toolkit.support.findings import Finding, UserError, summarize
from toolkit.support.redaction import redact
from toolkit.training.loop import share_of_step
from toolkit.training.task import Worker
from toolkit.training.torch.kernels import loss
from toolkit.training.torch.task import TorchTask

_BUILD, _PASSES, _UPDATE = "building and sharding", "forward and backward", "the update"
# Limits of fake tensors. Any other exception is a real error in the job.
_NEEDS_VALUES = (
    fake_tensor.DataDependentOutputException,
    fake_tensor.DynamicOutputShapeException,
    fake_tensor.UnsupportedFakeTensorException,
    fake_tensor.UnsupportedOperatorException,
)
_SAYS_SO = ("faketensor", "fake tensor", "meta tensor", "tensor subclass", "data pointer")


class _Prepared(dict[str, Any]):
    def __missing__(self, key: str) -> NoReturn:
        raise NotImplementedError(f"run.prepared[{key!r}] comes from `prepare`, which is not run")


def rehearse(run_file: str, stand_ins: str | None, passes: int, rank: int, last_rank: int) -> Any:
    stage = _Stage(Path(run_file), RankTrace(rank=rank, last_rank=last_rank), passes)
    with stage.attempt("the step"):
        stage.set_up(stand_ins)
        stage.trace()
    return stage.result.model_dump(mode="json")


class _Stage:
    def __init__(self, run_file: Path, trace: RankTrace, passes: int) -> None:
        stored, registry = read_run_file(run_file), Registry.discover()
        recipe = registry.find_stored(stored)
        self.run = restore_run(run_file, stored, recipe.settings, node_rank=0)
        self.result, self._trace, self._passes = Rehearsal(ranks=[trace]), trace, passes
        self._hooks, self._device = registry.hooks_for(recipe), self.run.settings.device

    def set_up(self, stand_ins: str | None) -> None:
        say = self.result.stood_in.append
        prepared = pkgutil.resolve_name(stand_ins)(self.run, say) if stand_ins else {}
        if self._device != "cpu":
            say(f"the CPU's kernels for {self._device}'s, which may keep other tensors")
            loss.CHUNK_LOGITS = loss.GPU_CHUNK_LOGITS
        settings, passes = self.run.settings, self._passes
        batch = passes * settings.micro_batch_size * settings.data_parallel_size
        if batch < settings.global_batch_size:
            say(f"{passes} micro-batches for all of a step's, which repeat them")
            settings = settings.model_copy(update={"global_batch_size": batch})
        if compiles(settings):
            say("uncompiled layers for compiled ones, which keep fewer tensors")
            settings = settings.model_copy(update={"torch_compile": False})
        settings = settings.model_copy(update={"device": "cpu"})
        self.run = replace(self.run, settings=settings, prepared=_Prepared(prepared or {}))

    def trace(self) -> None:
        settings, trace = self.run.settings, self._trace
        worker = Worker(trace.rank, settings.world_size, trace.rank % settings.nproc, "cpu")
        with faking(worker) as ledger:
            with self.attempt(_BUILD):
                task = self._build(worker)
                trace.traced.append(_BUILD)
            if trace.traced:
                self._step(task, ledger, trace)
        if places := "; ".join(ledger.guesses):
            self.result.stood_in.append(f"1 for the values that were asked of tensors at {places}")

    @contextmanager
    def attempt(self, part: str) -> Iterator[None]:
        try:
            yield
        except UserError as error:
            self.result.findings += error.findings
            self.result.not_traced.append(f"{part}, for the error below")
        except Exception as wrapped:
            *_, cause = chain = [*_causes(wrapped)]
            where = place(culprit([f for link in chain for f in extract_tb(link.__traceback__)]))
            problem = redact(" ".join(summarize(cause).split()))[:400].rstrip(".")
            if _is_untraceable(cause):
                self.result.not_traced.append(f"{part} ({where}): {problem}")
                message = f"The rehearsal could not trace {part}, and so has not checked it."
                self.result.findings.append(Finding("warning", "rehearsal", message))
            else:
                self.result.not_traced.append(f"{part}, for the error below")
                message = f"Rank {self._trace.rank} failed in {part} ({where}): {problem}."
                fix = "Check the sizes and the layout that this line works with."
                self.result.findings.append(Finding("error", "rehearsal", message, fix))

    def _build(self, worker: Worker) -> TorchTask:
        model = self._hooks.call.build_model(run=self.run, worker=worker)
        given = {"model": model, "objective": self._hooks.call.build_objective(run=self.run)}
        task = self._hooks.call.build_task(run=self.run, worker=worker, **given)
        if not isinstance(task, TorchTask):
            raise NotImplementedError(f"its task is a {type(task).__name__}, not a TorchTask")
        return task

    def _step(self, task: TorchTask, ledger: Ledger, trace: RankTrace) -> None:
        settings, parameters = self.run.settings, [*task.model.parameters()]
        gc.collect()
        # A model is built on the host, which is the device only on the CPU.
        built, ledger.peak = ledger.peak * (self._device == "cpu"), ledger.live
        with self.attempt(_PASSES):
            task.backward(1, share_of_step(task, settings, 1)[: self._passes])
            trace.traced.append(_PASSES)
        in_passes, early_state = ledger.peak, _optimizer_bytes(task)
        with self.attempt(_UPDATE):
            if _PASSES not in trace.traced:
                _skip_passes(task)
            trace.parts["weights"] = held_bytes(parameters)
            trace.parts["gradients"] = held_bytes(parameter.grad for parameter in parameters)
            task.scale_gradients(1.0)
            task.update(settings.learning_rate)
            trace.parts["optimizer"] = _optimizer_bytes(task)
            trace.traced.append(_UPDATE)
        if trace.traced == [_BUILD, _PASSES, _UPDATE]:
            # Every later step has the optimizer's state from its start.
            later = in_passes + trace.parts["optimizer"] - early_state
            trace.peak_bytes = max(built, ledger.peak, later)
            trace.parts["the rest"] = max(0, trace.peak_bytes - sum(trace.parts.values()))


def _skip_passes(task: TorchTask) -> None:
    """Leave the model as a successful backward pass would: resharded, and with gradients."""
    for module in task.model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    for parameter in task.model.parameters():
        parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None


def _optimizer_bytes(task: TorchTask) -> int:
    return held_bytes(tree_leaves([*task.optimizer.state.values()]))


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    """The chain of causes, since pipeline stages and DTensor wrap the informative error."""
    while error:
        yield error
        error = error.__cause__


def _is_untraceable(error: BaseException) -> bool:
    known = isinstance(error, (*_NEEDS_VALUES, NotImplementedError, OSError))
    return known or any(words in str(error).lower() for words in _SAYS_SO)
