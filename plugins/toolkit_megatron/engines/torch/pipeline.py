"""Pipeline stages on torch's 1F1B schedule, and the tied embedding that two of them share."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor

from toolkit_megatron.engines.torch.model import Decoder
from toolkit_megatron.families.architecture import EMBEDDING, HEAD
from toolkit_megatron.settings import PretrainSettings


class Pipeline:
    def __init__(
        self,
        model: Decoder,
        settings: PretrainSettings,
        mesh: DeviceMesh,
        device: torch.device,
        dtype: torch.dtype,
        with_loss_scale: Callable[[Tensor], Tensor],
    ) -> None:
        self._model, self._settings, self._mesh, self._device = model, settings, mesh, device
        self._with_loss_scale = with_loss_scale
        stage, stages = mesh.get_local_rank("pp"), settings.pipeline_model_parallel_size
        self.first, self.last = stage == 0, stage == stages - 1

        # Stating the shapes spares torch a trial pass through every stage to learn them.
        batch, length = settings.micro_batch_size, settings.local_length
        tokens = torch.empty(batch, length, dtype=torch.int64, device="meta")
        if settings.sequence_parallel:
            length //= settings.tensor_model_parallel_size
        shape = (batch, length, settings.hidden_size)
        hidden = torch.empty(shape, dtype=dtype, device="meta", requires_grad=True)
        loss = torch.empty((), device="meta", requires_grad=True)
        if not self.first:
            # If its first call is an evaluation, torch 2.11 makes inputs that take no gradient.
            model.register_forward_pre_hook(lambda _, args: args[0].requires_grad_(), prepend=True)
        self._schedule = Schedule1F1B(
            PipelineStage(
                *(model, stage, stages, device),
                input_args=tokens if self.first else hidden,
                output_args=loss if self.last else hidden,
                group=mesh.get_group("pp"),
            ),
            settings.micro_batches,
            loss_fn=lambda loss, _labels: with_loss_scale(loss),  # The last stage returns the loss.
            scale_grads=False,
        )
        ends = [[ranks[0], ranks[-1]] for ranks in mesh.mesh.flatten(1).T.tolist()]
        self._ends, _ = dist.new_subgroups_by_enumeration(ends)

    def run(self, inputs: Tensor, labels: Tensor, starts: Tensor | None, training: bool) -> float:
        """All of this worker's micro-batches, end to end. The last stage gets the summed loss."""
        losses: list[Tensor] = []
        args = (inputs,) if self.first else ()
        kwargs: dict[str, Any] = {"labels": labels, "target": labels} if self.last else {}
        kwargs |= {} if starts is None else {"starts": starts}
        run = self._schedule.step if training else self._schedule.eval
        run(*args, **kwargs, losses=losses, return_outputs=False)
        shares = self._settings.is_tied and (self.first or self.last)
        if training and shares and self._model.embed_tokens.weight.requires_grad:
            # With the same gradient, the two copies of the embedding stay the same.
            gradient = self._model.embed_tokens.weight.grad
            assert isinstance(gradient, DTensor)
            dist.all_reduce(gradient.to_local(), group=self._ends)
        scale = self._with_loss_scale(torch.ones((), dtype=torch.float64)).item()
        return torch.stack(losses).detach().double().sum().item() / scale if self.last else 0.0

    def gather(self, mine: Iterator[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """Given each stage's unsharded weights, yields the whole model's on rank 0, one by one."""
        leaders = self._mesh.mesh[:, 0, 0].tolist()
        if not self.first:
            for name, tensor in mine:
                if dist.get_rank() in leaders and name != EMBEDDING:
                    dist.send(tensor.cpu(), dst=0)
            return
        yield from mine
        if dist.get_rank() == 0:
            stages = range(1, len(leaders))
            owner = {f"layers.{i}": s for s in stages for i in self._settings.stage_layers(s)}
            owner |= dict.fromkeys(("norm.weight", HEAD), stages[-1])
            for name, shape in self._settings.weight_shapes().items():
                if stage := owner.get(".".join(name.split(".")[:2])):
                    tensor = torch.empty(shape)
                    dist.recv(tensor, src=leaders[stage])
                    yield name, tensor
