"""A device that is not the CPU, on which fake tensors run forward, backward and the update.

Importing this registers it for good, so give it a process of its own. Every `is_cpu` branch goes
the GPU's way, and an operation that mixes in a CPU tensor raises. Fake tensors on "cuda" itself
cannot run backward without a driver.
"""

import gc
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import ModuleType
from typing import Any
from unittest.mock import patch

import torch
import torch._dynamo
import torch.distributed.fsdp  # These look for an accelerator when they are imported.
import torch.nn.attention.flex_attention as flex
import torch.nn.functional as F
from torch import Tensor
from torch._inductor.compile_fx import compile_fx
from torch._subclasses import fake_tensor
from torch.fx import GraphModule
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from toolkit import Worker
from toolkit.planning import fake_tensors
from toolkit.training.torch import TorchTask, tuning
from toolkit.training.torch.kernels import attention

NAME = "gpu"


class _Stream(torch.cpu.Stream):
    def __init__(self, *_: object, **__: object) -> None:
        pass

    def record_event(self, *_: object) -> Any:
        return torch.cpu.Event()


def _register() -> None:
    module = ModuleType(NAME)
    vars(module).update(
        dict.fromkeys(("is_available", "is_initialized"), lambda: True)
        | dict.fromkeys(
            ("set_device", "manual_seed_all", "set_rng_state", "synchronize"), _nothing
        ),
        current_device=lambda: 0,
        device_count=lambda: 8,
        _is_in_bad_fork=lambda: False,
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        get_rng_state=lambda *_: torch.get_rng_state(),
        default_generators=[torch.Generator()],
        device=lambda _: torch.cpu.stream(None),  # type: ignore[arg-type]
        Stream=_Stream,
        Event=torch.cpu.Event,
        stream=torch.cpu.stream,
        current_stream=lambda *_: _Stream(),
    )
    _setup_privateuseone_for_python_backend(NAME, module)
    torch.autograd.set_multithreading_enabled(False)


def _nothing(*_: object, **__: object) -> None:
    pass


def _autocast() -> list[torch.library.Library]:
    """CUDA's rule for matrix products. They must stay referenced, or the rule is dropped."""
    everything, aten = torch.library.Library("_", "IMPL"), torch.library.Library("aten", "IMPL")
    everything.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for name in ("linear", "matmul", "conv1d"):

        def narrowed(*args: Any, op: Any = getattr(torch.ops.aten, name)) -> Any:  # noqa: B008
            dtype = torch.get_autocast_dtype(NAME)
            with torch.autocast(NAME, enabled=False):
                return op(*(x.to(dtype) if isinstance(x, Tensor) else x for x in args))

        aten.impl(name, narrowed, "AutocastPrivateUse1")
    return [everything, aten]


_register()
_LIBRARIES = _autocast()


def _flash_attention(
    q: Tensor, k: Tensor, v: Tensor, *_: Any, is_causal: bool = False, **options: Any
) -> Tensor:
    """The kernel that SDPA picks on a GPU, where another device would get the S × S formula."""
    flash = torch.ops.aten._scaled_dot_product_flash_attention
    return flash(q, k, v, is_causal=is_causal, scale=options.get("scale"))[0]


@contextmanager
def pretending(
    worker: Worker,
    capability: tuple[int, int],
    run_graph: Callable[[GraphModule, list[Any]], Any] = lambda graph, inputs: graph(*inputs),
) -> Iterator[fake_tensors.Ledger]:
    """Fake tensors and fake peers for `worker`. Trials run, and are taken to agree.

    torch.compile traces and partitions as ever. `run_graph` takes the place of code generation.
    """
    stays_real, real_compile = fake_tensors._stays_real, torch.compile

    def stays_on_the_host(func: Any, inputs: Any, args: Any, kwargs: Any) -> bool:
        on_the_host = isinstance(func, torch._ops.OpOverload) and NAME not in str(
            kwargs.get("device")
        )
        return on_the_host and stays_real(func, inputs, args, kwargs)

    def run_inductor_s_graph(graph: GraphModule, *_: Any, **__: Any) -> Any:
        def boxed(inputs: list[Any]) -> Any:
            # Most of its intermediate tensors are fused away. `run_graph` may count the rest.
            with patch.object(ledger, "counting", False):
                outputs = run_graph(graph, inputs)
            inputs.clear()
            for output in outputs:
                if isinstance(output, Tensor):
                    ledger.count(output.untyped_storage())
            return outputs

        vars(boxed)["_boxed_call"] = True
        return boxed

    def compile_whole(function: Any = None, *, options: Any = None, **rest: Any) -> Any:
        if not options:  # A library's own, which nothing here calls.
            return real_compile(function, **rest)
        options = {**options, "joint_graph_constant_folding": False}  # It needs real ones.
        how = {"inner_compile": run_inductor_s_graph, "config_patches": options}
        return real_compile(function, backend=partial(compile_fx, **how), **rest)

    replacements: list[tuple[Any, str, Any]] = [
        (fake_tensors, "_stays_real", stays_on_the_host),
        (fake_tensors.Ledger, "supports_higher_order_operators", True),
        (fake_tensors.Ledger, "ignore_compile_internals", classmethod(lambda _: True)),
        (fake_tensor, "CONSTANT_NUMEL_LIMIT", -1),  # A constant would be copied for real.
        (fake_tensor.FakeTensorMode, "avoid_device_init", True),
        (tuning, "relative_error", lambda found, expected: 0.0 * (found * expected).numel()),
        (torch, "compile", compile_whole),
        (TorchTask, "exchange", lambda _, values: [[*map(float, values)]] * worker.world_size),
        (flex, "_validate_device", _nothing),
        (F, "scaled_dot_product_attention", _flash_attention),
        (sys.modules["torch.optim.adam"], "_device_dtype_check_for_fused", _nothing),
        (torch.cuda, "get_device_capability", lambda *_: capability),
        (torch.cuda, "can_device_access_peer", lambda *_: False),
    ]
    gc.freeze()  # So that no collection walks the libraries.
    torch._dynamo.reset()
    attention._compiled_flex.cache_clear()
    with ExitStack() as stack:
        for owner, name, value in replacements:
            stack.enter_context(patch.object(owner, name, value))
        stack.enter_context(patch.object(torch.compiler.config, "force_disable_caches", True))
        ledger = stack.enter_context(fake_tensors.faking(worker))
        yield ledger
