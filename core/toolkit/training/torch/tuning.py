"""Tries each tuned path against the plain one, on the real device, before a run relies on it."""

import math
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.utils._pytree import tree_leaves, tree_map_only

from toolkit.support.findings import Finding, summarize
from toolkit.support.redaction import redact

Function = Callable[..., Any]
Exchange = Callable[[Sequence[float]], list[list[float]]]

# Relative error in norm. Rounding stays well below these, and a wrong kernel is off by about 1.
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.05, torch.bfloat16: 0.1}
_TF32_TOLERANCE = 0.02
_LIBRARIES = ("transformers.", "peft.", "torch.", "bitsandbytes.")
_MOST_GRAPHS = 64  # Per function. Past torch's default of 8, a new shape would end the run.


class Tuner:
    """Chooses a run's tuned kernels. Every rank must make the same calls, and all decide alike."""

    def __init__(self, device: torch.device, dtype: torch.dtype, exchange: Exchange) -> None:
        self.device, self.dtype, self._exchange = device, dtype, exchange
        self.trials: dict[str, str | None] = {}
        """By name, why each path was turned down, or None if it is in use."""
        self._generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int, std: float = 1.0) -> Tensor:
        """A random trial input that requires grad, and is the same on every rank."""
        values = torch.randn(shape, generator=self._generator, device="cpu") * std
        return values.to(self.device, self.dtype).requires_grad_()

    def passes(
        self,
        name: str,
        plain: Function,
        tuned: Function,
        *inputs: Any,
        parameters: Iterable[Tensor] = (),
        slack: float = 1.0,
    ) -> bool:
        """Whether, on every worker, `tuned` runs and gives `plain`'s outputs and gradients.

        Gradients are compared for the `inputs` and `parameters` that require one. `slack`
        multiplies the tolerance, for a function of many layers.
        """
        trained = [parameter for parameter in parameters if parameter.requires_grad]
        expected, problem = self._results(plain, inputs, trained), None
        # Each rank votes once: after compiling, or else at the end. So no rank enters a
        # collective that a rank whose compiler failed would never join.
        dissenter = cache(lambda: self._dissenter(problem is None))

        def after_compiling(*_: object) -> None:
            if dissenter() is not None:
                raise _FailedElsewhere

        try:
            with _calling_after_compiling(after_compiling):
                found = self._results(tuned, inputs, trained)
        except Exception as error:  # Compilers and kernels fail in many ways.
            print(redact(traceback.format_exc()))
            problem = _one_line(error)
        else:
            problem = self._disagreement(found, expected, slack)
        ranks = [rank for rank in (dissenter(), self._dissenter(not problem)) if rank is not None]
        if ranks and (problem is None or _FailedElsewhere.__name__ in problem):
            problem = f"it failed on rank {ranks[0]}, whose log says why"
        self.trials[name] = problem
        if problem:
            print(f"{name}: {problem}")
        return not problem

    def compile(
        self,
        name: str,
        function: Function,
        *inputs: Any,
        parameters: Iterable[Tensor] = (),
        **options: Any,
    ) -> Function | None:
        """`function` compiled whole, with Inductor's `options`, if it passes on these inputs."""
        compiled = self.compile_whole(function, **options)
        passed = self.passes(name, function, compiled, *inputs, parameters=parameters)
        return compiled if passed else None

    @staticmethod
    def compile_whole(function: Function, **options: Any) -> Function:
        """Compile, unchecked: no graph breaks, static shapes unless marked, eager's dropout."""
        config = torch._dynamo.config
        config.recompile_limit = max(config.recompile_limit, _MOST_GRAPHS)
        # Otherwise Inductor times several orders of a reduction, and keeps the fastest.
        exact = torch.are_deterministic_algorithms_enabled()
        options = {"fallback_random": True, "deterministic": exact, **options}
        return torch.compile(function, fullgraph=True, dynamic=False, options=options)

    def unaltered(self, name: str, modules: Iterable[tuple[str, nn.Module]], own: str = "") -> bool:
        """Whether no worker's `modules` have a hook, or a class from outside the package `own`.

        The tuned path `name` would bypass such a change. Call this before FSDP adds its own hooks.
        """
        problem = next(_alterations(modules, (*_LIBRARIES, *filter(None, [own]))), None)
        if (rank := self._dissenter(not problem)) is not None:
            self.trials[name] = problem or f"the model of rank {rank} is altered"
        return rank is None

    def agreed(self, mine: bool) -> bool:
        """Whether `mine` is true on every rank."""
        return self._dissenter(mine) is None and mine  # A rehearsal's fake peers all say yes.

    def findings(self) -> Iterator[Finding]:
        for name, problem in self.trials.items():
            if problem:
                message = f"The run goes on without {name}: {problem}."
                fix = "The plain path is slower. `toolkit doctor --test` tries each kernel alone."
                yield Finding("warning", "plain-path", message, fix)
        if used := [name for name, problem in self.trials.items() if not problem]:
            yield Finding("info", "tuned", f"Checked and in use: {'; '.join(used)}.")

    def _dissenter(self, mine: bool) -> int | None:
        votes = self._exchange([mine])
        return next((rank for rank, (vote,) in enumerate(votes) if not vote), None)

    def _results(
        self, function: Function, inputs: Sequence[Any], parameters: list[Tensor]
    ) -> dict[str, Tensor | None]:
        leaves = [x for x in tree_leaves(inputs) if isinstance(x, Tensor) and x.requires_grad]
        leaves += parameters
        others = [] if self.device.type == "cpu" else [self.device]
        try:
            with torch.random.fork_rng(others, device_type=self.device.type), torch.enable_grad():
                torch.manual_seed(0)  # The same dropout for both.
                outputs = [y for y in tree_leaves(function(*inputs)) if isinstance(y, Tensor)]
                roots = [y for y in outputs if y.requires_grad]
                torch.autograd.backward(roots, [_upstream(y) for y in roots])
            results: dict[str, Any] = {f"output {n}": y.detach() for n, y in enumerate(outputs)}
            results |= {f"gradient {n}": leaf.grad for n, leaf in enumerate(leaves)}
            return tree_map_only(DTensor, DTensor.to_local, results)
        finally:
            for leaf in leaves:
                leaf.grad = None

    def _disagreement(
        self, found: dict[str, Tensor | None], expected: dict[str, Tensor | None], slack: float
    ) -> str | None:
        tolerance = _TOLERANCE[self.dtype]
        if self.device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32:
            tolerance = max(tolerance, _TF32_TOLERANCE)
        for name, theirs in expected.items():
            ours = found.get(name)
            if theirs is None or not theirs.numel():
                continue
            if ours is None or ours.shape != theirs.shape:
                return f"its {name} is missing, or has another shape than the plain path's"
            if not (error := relative_error(ours, theirs)) <= slack * tolerance:
                return f"its {name} differs from the plain path's by {error:.1%}"
        return None


class _FailedElsewhere(Exception):
    pass


def relative_error(found: Tensor, expected: Tensor) -> float:
    """Over the finite part of `expected`, since fp16 may overflow. With no such part, NaN."""
    finite = expected.isfinite()
    if not finite.any():
        return math.nan
    found, expected = (x.float().where(finite, 0) for x in (found, expected))
    return ((found - expected).norm() / expected.norm().clamp(min=1e-30)).item()


def _upstream(output: Tensor) -> Tensor:
    """A random output gradient. With all ones, a norm's or softmax's gradient is nearly zero."""
    generator = torch.Generator().manual_seed(output.numel())
    values = torch.randn(output.shape, generator=generator, device="cpu")
    return values.to(output.device, output.dtype)


@contextmanager
def _calling_after_compiling(hook: Function) -> Iterator[None]:
    """Call `hook` after each graph compiles, with its backward graph compiled eagerly too."""
    with (
        torch._dynamo.convert_frame.register_bytecode_hook(hook),
        torch._functorch.config.patch(force_non_lazy_backward_lowering=True),
    ):
        yield


def _one_line(error: Exception) -> str:
    return redact(" ".join(summarize(error).split("\n\n")[0].split()))[:300].rstrip(".")


def _alterations(modules: Iterable[tuple[str, nn.Module]], known: tuple[str, ...]) -> Iterator[str]:
    for name, module in modules:
        forward = module._forward_hooks, module._forward_pre_hooks, "forward" in vars(module)
        if not type(module).__module__.startswith(known):
            yield f"{name} is a {type(module).__name__}, of the model's or a plugin's own"
        elif any((*forward, module._backward_hooks, module._backward_pre_hooks)):
            yield f"{name} has a hook"
