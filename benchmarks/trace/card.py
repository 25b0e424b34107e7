"""Inductor's own lowering of a graph for a CUDA card that is not there. It needs Triton."""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config, debug, scheduler
from torch._inductor.codecache import PyCodeCache
from torch._inductor.fx_passes.post_grad import post_grad_passes
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map

_CUDA = torch.device("cuda", 0)


@dataclass(frozen=True)
class Card:
    """From NVIDIA's data sheets. `flops` is for dense products in 16 bits."""

    capability: tuple[int, int]
    shared_memory: int
    processors: int
    flops: float
    bandwidth: float


CARDS = {
    "T4": Card((7, 5), 65_536, 40, 65e12, 320e9),
    "A100": Card((8, 0), 166_912, 108, 312e12, 2039e9),
    "L4": Card((8, 9), 101_376, 58, 121e12, 300e9),
    "H100": Card((9, 0), 232_448, 132, 989e12, 3350e9),
}


@contextmanager
def lowered(graph: GraphModule, inputs: Sequence[Any], card: Card) -> Iterator[GraphLowering]:
    """For the sizes of these `inputs`, on whichever device they and the graph are."""
    with _disable_current_modes(), torch._guards.tracing(None), _installed(card):
        mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)

        def fake(device: torch.device | None, x: Any) -> Any:
            if isinstance(x, Tensor):
                return torch.empty_strided(
                    x.shape, x.stride(), dtype=x.dtype, device=device or x.device
                )
            return device if device and isinstance(x, torch.device) else x

        def call(*tensors: Tensor) -> Any:
            rest = iter(tensors)
            return graph(*(next(rest) if isinstance(x, Tensor) else x for x in inputs))

        with (
            torch.no_grad(),
            mode,
            V.set_fake_mode(mode),
            V.set_debug_handler(debug.DebugContext()),
        ):
            traced = make_fx(call)(*(fake(None, x) for x in inputs if isinstance(x, Tensor)))
            post_grad_passes(traced, is_inference=False)
            on_cuda = partial(tree_map, partial(fake, _CUDA))
            for module in traced.modules():
                assert isinstance(module, GraphModule)
                for node in module.graph.nodes:
                    node.args, node.kwargs = on_cuda((node.args, dict(node.kwargs)))
                    if "val" in node.meta and node.op != "get_attr":
                        node.meta["val"] = on_cuda(node.meta["val"])
            tensors = [node.meta["val"] for node in traced.graph.find_nodes(op="placeholder")]
            lowering = GraphLowering(traced, tensors, shape_env=mode.shape_env)
            with V.set_graph_handler(lowering):
                lowering.run(*tensors)
                yield lowering


def template_shared_memory(lowering: GraphLowering, card: Card) -> Iterator[int]:
    """Compiles each template kernel, as flex attention's are, to the card's machine code."""
    import triton
    from triton.backends.compiler import GPUTarget

    code = lowering.codegen()[0].value
    target = GPUTarget("cuda", 10 * card.capability[0] + card.capability[1], 32)
    for source in re.findall(r"async_compile\.triton\('\w+', '''(.*?)''', device_str", code, re.S):
        if "triton_heuristics.template" in source:
            (name,) = re.findall(r"def (triton_\w+)\(", source)
            kernel = getattr(PyCodeCache.load(source), name)
            meta, (launch,) = kernel.triton_meta, kernel.configs
            parts = kernel.fn, meta["signature"], meta["constants"], meta["configs"][0]
            options = {"num_warps": launch.num_warps, "num_stages": launch.num_stages}
            yield triton.compile(triton.compiler.ASTSource(*parts), target, options).metadata.shared


@contextmanager
def _installed(card: Card) -> Iterator[None]:
    properties = SimpleNamespace(
        name="made up",
        major=card.capability[0],
        minor=card.capability[1],
        multi_processor_count=card.processors,
        shared_memory_per_block_optin=card.shared_memory,
        regs_per_multiprocessor=65_536,
        max_threads_per_multi_processor=2048,
        warp_size=32,
        total_memory=80 << 30,
        gcnArchName="",
    )
    replacements: list[tuple[Any, str, Any]] = [
        (torch.cuda, "get_device_capability", lambda *_: card.capability),
        (torch.cuda, "get_device_properties", lambda *_: properties),
        (CudaInterface, "get_device_properties", staticmethod(lambda *_: properties)),
        (scheduler, "has_triton", lambda: True),
        (torch.utils._triton, "triton_hash_with_backend", lambda: "none"),
    ]
    DeviceProperties.create.cache_clear()
    with ExitStack() as stack:
        stack.enter_context(config.patch(compile_threads=1))
        for owner, name, value in replacements:
            stack.enter_context(patch.object(owner, name, value))
        yield
