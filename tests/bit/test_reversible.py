"""The reversible backward pass, against plain autograd."""

import json
import os
import subprocess
import sys

import pytest
import torch

from tests.bit import reference
from tests.bit.support import random_bits, random_model
from tests.support import ROOT
from toolkit import Run, Worker
from toolkit.training.torch.distributed import process_group
from toolkit_bit.data.corpus import prepare_corpus
from toolkit_bit.engine.task import BitTask

ALONE = Worker(0, 1, 0, "cpu")
BITS = random_bits(2, 40)


def gradients(model, autocast=False):
    torch.manual_seed(5)
    with torch.autocast("cpu", enabled=autocast):
        loss = reference.summed_loss(model(BITS), BITS)
    loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def test_gradients_equal_plain_autograd_with_dropout_on():
    model = random_model(num_layers=24, dropout=0.2)
    expected = reference.gradients(model.state_dict(), model.shape, [BITS], seed=5)
    after_one_forward_pass = torch.get_rng_state()
    assert reference.worst_error(gradients(model), expected) < 1e-5
    assert torch.equal(torch.get_rng_state(), after_one_forward_pass)


def test_under_autocast_the_error_is_within_twice_that_of_plain_bf16():
    model = random_model(num_layers=24, dropout=0.2)
    exact, plain = (
        reference.gradients(model.state_dict(), model.shape, [BITS], 5, dtype)
        for dtype in (torch.float32, torch.bfloat16)
    )
    error = reference.overall_error(gradients(model, autocast=True), exact)
    assert 1e-4 < error < 2 * reference.overall_error(plain, exact)


def test_backward_inside_autocast_reaches_every_weight():
    outside = gradients(random_model(), autocast=True)
    with torch.autocast("cpu"):
        inside = gradients(random_model(), autocast=True)
    assert reference.overall_error(inside, outside) < 0.02


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("gain", [1e-4, 1, 300])
def test_backward_rebuilds_every_input_bit_for_bit(dtype, gain):
    model, seen = random_model(num_layers=24, dropout=0.2).to(dtype), []
    for layer in model.layers:
        for branch in layer.children():
            branch.out.weight.data *= gain
            branch.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
    gradients(model)
    assert len(seen) == 4 * 24
    assert all(map(torch.equal, seen[:48], reversed(seen[48:])))


def test_what_autograd_stores_does_not_grow_with_depth():
    def stored_bytes(layers):
        model, saved = random_model(num_layers=layers), []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes), id):
            model(BITS)
        return sum(saved)

    assert stored_bytes(24) == stored_bytes(1) > 0


def test_two_forward_passes_may_share_one_backward_pass():
    model, batches = random_model(dropout=0.2), [BITS, 1 - BITS]
    expected = reference.gradients(model.state_dict(), model.shape, batches, seed=5)
    torch.manual_seed(5)
    sum(reference.summed_loss(model(bits), bits) for bits in batches).backward()
    assert reference.worst_error({n: p.grad for n, p in model.named_parameters()}, expected) < 1e-5


def test_frozen_parameters_leave_the_other_gradients_right():
    model = random_model()
    expected = reference.gradients(model.state_dict(), model.shape, [BITS], seed=5)
    for frozen in (model.embedding, model.layers[0], model.layers[1].attention):
        frozen.requires_grad_(False)
    trained = {name: expected[name] for name, p in model.named_parameters() if p.requires_grad}
    assert reference.worst_error(gradients(model), trained) < 1e-5


def test_a_loss_on_a_layer_s_output_reaches_the_layers_before_it():
    def gradient(of_the_model, of_a_layer):
        model, taken = random_model(), []
        model.layers[1].register_forward_hook(lambda *args: taken.append(args[-1][0]))
        total = reference.summed_loss(model(BITS), BITS) * of_the_model
        (total + taken[0].square().sum() * of_a_layer).backward()
        return model.layers[0].attention.qkv.weight.grad

    assert gradient(0, 1).norm() > 1
    torch.testing.assert_close(
        gradient(1, 1), gradient(1, 0) + gradient(0, 1), rtol=1e-4, atol=1e-3
    )


@pytest.mark.slow
@pytest.mark.thorough
def test_compiled_it_rebuilds_every_input_bit_for_bit_and_has_eager_s_gradients():
    def step(compiled):
        values = {"seq_length": 40, "dropout": 0.2, "nproc": 1, "micro_batch_size": 2}
        model, seen = random_model(**values, torch_compile=compiled), []
        prepared = prepare_corpus(Run("bit-transformer", model.shape), print)
        task = BitTask(Run("bit-transformer", model.shape, prepared=prepared), ALONE, model)
        assert [*task.tuner.trials.values()] == [None] * 3 * compiled
        for branch in (branch for layer in model.layers for branch in layer.children()):
            branch.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].detach()))
        with torch.compiler.set_stance("fail_on_recompile"):
            loss = task.backward(1, [[0, 1]]).loss
        assert len(seen) == 12
        assert all(map(torch.equal, seen[:6], reversed(seen[6:])))
        return loss / 80, {name: p.grad.full_tensor() / 80 for name, p in model.named_parameters()}

    with process_group(ALONE, 0):
        torch.testing.assert_close(step(True), step(False), rtol=0, atol=1e-5)


def test_a_second_backward_pass_is_refused():
    loss = random_model()(BITS).sum()
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="one backward pass"):
        loss.backward()


def test_the_streams_do_not_hide_a_nan():
    model = random_model()
    model.layers[0].attention.out.weight.data[0, 0] = torch.nan
    assert model(BITS).isnan().all()


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, 2])
def test_under_fsdp2_at_24_layers_with_dropout_and_accumulation(ranks, tmp_path):
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    env = {**os.environ, "GLOO_SOCKET_IFNAME": loopback}
    command = [sys.executable, "-m", "tests.bit.sharded"]
    workers = [
        subprocess.Popen([*command, str(rank), str(ranks), tmp_path], cwd=ROOT, env=env)
        for rank in range(ranks)
    ]
    try:
        assert [worker.wait(timeout=240) for worker in workers] == [0] * ranks
    finally:
        for worker in workers:
            worker.kill()
    results = json.loads((tmp_path / "0.json").read_text())
    print(results)
    assert results["fp32"]["worst"] < 1e-5
    assert 1e-4 < results["bf16"]["ours"] < 2 * results["bf16"]["plain"]
    for result in results.values():
        assert result["streams_alive"] <= 4, "one layer's inputs and outputs"
        assert result["layers_gathered"] == 1
