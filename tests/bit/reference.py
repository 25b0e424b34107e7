"""The model again, from its weights alone, under plain autograd. It shares no code with ours."""

import torch
import torch.nn.functional as F


def logits(weights, shape, bits, training=True):
    """The branches run in the weights' dtype, and the residuals add up in fp32."""
    d, heads, size = shape.d_model, shape.num_heads, shape.d_model // shape.num_heads
    length, dtype = bits.shape[1], weights["head.weight"].dtype
    angles = torch.outer(torch.arange(length), 10_000 ** (-torch.arange(0, size, 2) / size))
    later = torch.ones(length, length, dtype=torch.bool).triu(1)

    def rotated(x):
        even, odd, cos, sin = x[..., ::2], x[..., 1::2], angles.cos(), angles.sin()
        return torch.stack([even * cos - odd * sin, even * sin + odd * cos], -1).flatten(-2)

    def branch(name, x, first, mix):
        gain, bias = weights[f"{name}.norm.weight"], weights[f"{name}.norm.bias"]
        x = F.layer_norm(x.to(dtype), (d,), gain, bias) @ weights[f"{name}.{first}.weight"].T
        return F.dropout(mix(x) @ weights[f"{name}.out.weight"].T, shape.dropout, training)

    def attend(qkv):
        q, k, v = qkv.float().unflatten(-1, (3, heads, size)).permute(2, 0, 3, 1, 4)
        scores = (rotated(q) @ rotated(k).mT / size**0.5).masked_fill(later, -torch.inf)
        return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2).to(dtype)

    hadamard = torch.ones(1, 1)
    while len(hadamard) < d:
        hadamard = torch.kron(torch.tensor([[1.0, 1.0], [1.0, -1.0]]), hadamard)
    before = F.pad(F.one_hot(bits[:, :-1], 2), (0, 0, 1, 0)).to(dtype)
    x1 = x2 = before @ weights["embedding.weight"] + hadamard[torch.arange(length) % 9 + 1, :d]
    for layer in range(shape.num_layers):
        x1 = x1 + branch(f"layers.{layer}.attention", x2, "qkv", attend)
        x2 = x2 + branch(f"layers.{layer}.feed_forward", x1, "up", F.gelu)
    return F.layer_norm(x1 + x2, (d,)) @ weights["head.weight"].float().T


def summed_loss(logits, bits):
    return F.cross_entropy(logits.flatten(0, 1), bits.flatten(), reduction="sum")


def gradients(weights, shape, batches, seed, dtype=torch.float32):
    masters = {name: weight.detach().clone().requires_grad_() for name, weight in weights.items()}
    torch.manual_seed(seed)
    for bits in batches:
        cast = {name: master.to(dtype) for name, master in masters.items()}
        summed_loss(logits(cast, shape, bits), bits).backward()
    return {name: master.grad for name, master in masters.items()}


def worst_error(ours, theirs):
    """The largest difference in any tensor, relative to that tensor's largest value."""
    return max(((ours[n] - theirs[n]).abs().max() / theirs[n].abs().max()).item() for n in theirs)


def overall_error(ours, theirs):
    a, b = (torch.cat([side[name].flatten() for name in theirs]) for side in (ours, theirs))
    return (a.dist(b) / b.norm()).item()
