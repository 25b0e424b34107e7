"""The model, its samples and its loss. TorchTask adds workers, AdamW and checkpoints."""

import torch
from torch import nn

from toolkit import UserError
from toolkit.data import Text, shuffled
from toolkit.training.torch import Loss, TorchTask


def make_model(settings):
    hidden = [nn.Flatten(), nn.Linear(settings.context * 16, settings.width), nn.GELU()]
    return nn.Sequential(nn.Embedding(256, 16), *hidden, nn.Linear(settings.width, 256))


class NextByte(TorchTask):
    def __init__(self, run, worker, model):
        super().__init__(run, worker, model)
        context = run.settings.context
        text = "".join(piece.text for piece in Text.find(run.settings.data_path).pieces(print))
        data = torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8)
        if len(data) < 20 * (context + 1):
            raise UserError(f"{run.settings.data_path} is too short.", "Give more text.")
        # A sample is the number of a window: a context and its next byte. The last are held out.
        self.windows = data.unfold(0, context + 1, 1)
        self.train_size = len(self.windows) - min(len(self.windows) // 10, 4096) - context

    def train_samples(self, step):
        size, seed = self.run.settings.global_batch_size, self.run.settings.seed
        return [shuffled(at, self.train_size, seed) for at in range((step - 1) * size, step * size)]

    def eval_samples(self):
        return range(self.train_size + self.run.settings.context, len(self.windows))

    def loss(self, samples, training):
        windows = self.windows[list(samples)].to(self.device).long()  # [samples, context + 1]
        logits = self.model(windows[:, :-1]).float()
        total = nn.functional.cross_entropy(logits, windows[:, -1], reduction="sum")
        return Loss(total, targets=len(samples), tokens=windows.numel())
