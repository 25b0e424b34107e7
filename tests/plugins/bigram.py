"""A third party's torch recipe, on examples of unequal length with a short last batch."""

import torch
from torch import nn

from toolkit import Recipe, Settings, hookimpl
from toolkit.training.torch import Loss, TorchTask

TRAIN, HELD_OUT = 11, 5


class BigramSettings(Settings):
    dropout: float = 0


def example(index):
    generator = torch.Generator().manual_seed(index)
    return torch.randint(16, (2 + index * 5 % 13,), generator=generator)


def make_model(dropout=0.0):
    model = nn.Sequential(nn.Embedding(16, 8), nn.Dropout(dropout), nn.Linear(8, 16))
    model.unused = nn.Parameter(torch.ones(3))
    return model


def batch_of(step):
    """Eight examples, then the three that are left, and so on."""
    return range(8) if step % 2 else range(8, TRAIN)


def pairs(samples):
    examples = [example(sample) for sample in samples]
    return torch.cat([e[:-1] for e in examples]), torch.cat([e[1:] for e in examples])


class Bigram(TorchTask):
    def train_samples(self, step):
        return batch_of(step)

    def eval_samples(self):
        return range(TRAIN, TRAIN + HELD_OUT)

    def loss(self, samples, training):
        inputs, labels = pairs(samples)
        total = nn.functional.cross_entropy(self.model(inputs).float(), labels, reduction="sum")
        return Loss(total, len(labels), len(inputs))


@hookimpl
def register_recipes():
    values = {"max_steps": 4, "learning_rate": 0.05, "lr_decay_style": "constant", "device": "cpu"}
    values |= {"clip_grad": 0.3, "weight_decay": 0.1}
    return [Recipe("bigram", "Predicts the next token.", BigramSettings, values)]


@hookimpl
def build_model(run):
    return make_model(run.settings.dropout)


@hookimpl
def build_task(run, worker, model):
    return Bigram(run, worker, model)
