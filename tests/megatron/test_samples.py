from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from megatron.core.datasets.blended_megatron_dataset_config import (
    convert_split_vector_to_split_matrix,
    parse_and_normalize_split,
)
from megatron.core.datasets.gpt_dataset import _get_ltor_masks_and_position_ids
from megatron.core.datasets.helpers import build_blending_indices

from toolkit import UserError
from toolkit.data import TokenFile, parse_blend
from toolkit.data.indexed import write_tokens
from toolkit.plugins.registry import Registry
from toolkit_megatron.data.samples import Samples, split_points
from toolkit_megatron.settings import PretrainSettings


def settings(**changes):
    values = Registry.discover().find("gemma2-9b").values
    return PretrainSettings(**{**values, "seq_length": 4, "global_batch_size": 8, **changes})


def source(name, sequences, weight=None):
    with write_tokens(Path(name), 256_000) as writer:
        for sequence in sequences:
            writer.add(list(sequence), ends_document=True)
    return {"name": name, "prefix": name, "weight": weight}


def test_an_epoch_predicts_each_training_token_once_and_evaluation_each_of_the_rest():
    samples = Samples([source("a", [range(90)])], settings(split="90,10,0", eval_iters=5))
    inputs, labels = samples.batch(range(20, 40), training=True)
    assert np.array_equal(labels, inputs + 1)
    assert sorted(labels.flatten()) == list(range(1, 81))
    _, labels = samples.batch(range(samples.eval_count), training=False)
    assert labels.tolist() == [[82, 83, 84, 85], [86, 87, 88, 89]]


def test_the_last_held_out_sample_is_padded_and_the_third_share_is_never_read():
    samples = Samples([source("a", [range(100)])], settings(split="80,7,13", eval_iters=5))
    _, labels = samples.batch(range(samples.eval_count), training=False)
    assert labels.tolist() == [[81, 82, 83, 84], [85, 86, -100, -100]]


@pytest.mark.parametrize("split", ["969,30,1", "98,2", "8/1/1"])
def test_the_split_falls_between_the_sequences_that_megatron_would_choose(split):
    lengths = [1 + number % 7 for number in range(1234)]
    source("a", [range(length) for length in lengths])
    bounds = convert_split_vector_to_split_matrix(parse_and_normalize_split(split))[1]
    expected = tuple(sum(lengths[: round(bound * len(lengths))]) for bound in bounds)
    assert split_points(TokenFile(Path("a")), *settings(split=split).split_shares) == expected


def test_a_blend_draws_from_each_source_as_often_as_megatrons():
    weights = [0.15, 0.25, 0.6]
    corpus = [source(f"s{i}", [[i] * 50], weight) for i, weight in enumerate(weights)]
    inputs, _ = Samples(corpus, settings()).batch(range(1000), training=True)
    theirs = np.zeros(1000, np.int16)
    build_blending_indices(theirs, np.zeros(1000, np.int64), weights, 3, 1000, False)
    assert Counter(inputs[:, 0].tolist()) == Counter(theirs.tolist())


def test_a_token_outside_the_vocabulary_is_an_error_and_not_a_zero_vector():
    samples = Samples([source("a", [[1, 2, 999, 4, 5]])], settings(vocab_size=512))
    with pytest.raises(UserError, match="a holds token id 999"):
        samples.batch([0], training=True)


def test_too_little_text_is_an_error():
    with pytest.raises(UserError, match="4 tokens to train on"):
        Samples([source("a", [range(4)])], settings())


@pytest.mark.parametrize(
    ("data_path", "parsed"),
    [
        (["a", "b"], [(None, "a"), (None, "b")]),
        (["0.3", "a", "7", "my file"], [(0.3, "a"), (7, "my file")]),
        (["0.3 a", "0.7 b"], [(0.3, "a"), (0.7, "b")]),
        (["2024", "2024 notes"], [(None, "2024"), (None, "2024 notes")]),
    ],
)
def test_blends_are_read_in_each_spelling_and_a_file_may_be_named_like_a_weight(data_path, parsed):
    for name in ("2024", "2024 notes"):
        Path(name).touch()
    assert parse_blend(data_path) == parsed


@pytest.mark.parametrize(("end_token", "sequences"), [(1, 1), (None, 40)])
@pytest.mark.parametrize("training", [True, False])
def test_documents_start_where_megatron_resets_its_mask(end_token, sequences, training):
    """By the end tokens of one long sequence, and by the index with no tokenizer."""
    documents = [[*range(2, 2 + n * n % 13), 1] for n in range(40)]
    stored = documents if sequences > 1 else [[token for each in documents for token in each]]
    samples = Samples([source("a", stored)], settings(seq_length=16, split="70,30", eval_iters=1))
    inputs, _ = samples.batch(range(3), training)
    found = samples.document_starts(range(3), training, end_token)
    for ids, starts in zip(torch.tensor(inputs), found, strict=True):
        hidden, _, _ = _get_ltor_masks_and_position_ids(ids, 1, False, True, False, True)
        assert starts.any()
        assert starts.tolist() == (~hidden[0]).int().argmax(dim=1).tolist()
