"""`--init neighbours`: a stock BERT that starts out guessing a token from its neighbours.

From random weights BERT spends thousands of steps on what can be counted: how common each token is, which tokens are
alike, and which stand next to each other. docs/fast-recipe.md has the measurements.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# The first columns of the embeddings hold a cosine and a sine of the position at each frequency; the rest, the word.
MOST_FREQUENCIES = 16
FASTEST, SLOWEST = 2.0, 0.05  # Radians a position.
# By how much a head's score for its neighbour exceeds that for the tokens next to it.
SCORE_GAP = 3.0
# The distances at which company makes tokens alike, and how many directions are taken from it.
DISTANCES = (1, 2)
MOST_RANK = 256
# What is left of the random values beside the counted ones. It tells apart tokens of the same company.
NOISE = 0.2
# The length of a word's vector, and the largest logit that one can be given at the start.
WORD_LENGTH, LOGIT_RANGE = 0.57, 12.8
# The first layer's guess, against a token's own embedding.
GUESS_STRENGTH = 3.0
GUESS_TOKENS = 200_000


def head_offsets(heads: int) -> list[int]:
    """+1, -1, +2, -2 and so on."""
    return [(head // 2 + 1) * (-1) ** head for head in range(heads)]


def word_vectors(tokens: Tensor, counts: Tensor, rank: int) -> Tensor:
    """A unit vector for each token: the leading singular vectors of its mutual information with its neighbours.

    Each side and distance has its own columns, which keeps the grammar.
    """
    size, blocks = len(counts), []
    for distance in DISTANCES:
        found = np.unique((tokens[:-distance] * size + tokens[distance:]).numpy(), return_counts=True)
        pairs, together = map(torch.from_numpy, found)
        left, right = pairs // size, pairs % size
        apart = counts[left] * counts[right]
        # Common pairs weigh more, since their counts are surer.
        values = torch.log1p(together * len(tokens) / apart) * apart**0.25 / distance**0.5
        blocks += [(left, right, values), (right, left, values)]
    indices = torch.cat([torch.stack([rows, columns + n * size]) for n, (rows, columns, _) in enumerate(blocks)], 1)
    values, shape = torch.cat([block[2] for block in blocks]), (size, len(blocks) * size)
    # torch 2.11 warns unless the choice is made this way.
    with torch.sparse.check_sparse_tensor_invariants(False):
        matrix = torch.sparse_coo_tensor(indices, values, shape).coalesce()
        vectors, strengths, _ = torch.svd_lowrank(matrix, min(rank + 9, size))
    # The first direction only says how common a token is.
    return F.normalize((vectors * strengths.sqrt())[:, 1 : rank + 1], dim=1)


def _set_embeddings(embeddings: Any, tokens: Tensor, counts: Tensor, frequencies: Tensor) -> None:
    words, positions = embeddings.word_embeddings.weight, embeddings.position_embeddings.weight
    width, split = words.shape[1], 2 * len(frequencies)
    deviation, seen = WORD_LENGTH / width**0.5, counts > 1
    vectors = word_vectors(tokens, counts, min(width - split, MOST_RANK))
    # A random rotation gives every column the same scale, which Adam's equal steps suit.
    rotation = torch.linalg.qr(torch.randn(width - split, vectors.shape[1])).Q
    words.normal_(std=deviation)
    words[:, :split] *= NOISE
    words[seen, split:] = NOISE * words[seen, split:] + vectors[seen] @ rotation.T * deviation * (width - split) ** 0.5
    if (padding := embeddings.word_embeddings.padding_idx) is not None:
        words[padding] = 0
    angles = torch.arange(len(positions))[:, None] * frequencies
    positions *= 0.1
    positions[:, :split] = torch.cat([angles.cos(), angles.sin()], 1) * deviation * 2**0.5
    embeddings.token_type_embeddings.weight.normal_(std=0.4 * deviation)[:, :split] = 0


def _aim_heads(attention: Any, embedded: Tensor, frequencies: Tensor) -> None:
    """A query reads the position, and a key reads it turned back by the head's offset, so they meet there."""
    heads, split = attention.num_attention_heads, 2 * len(frequencies)
    power = 2 * embedded[:, :split].square().mean()
    gain = (SCORE_GAP * attention.attention_head_size**0.5 / (power * (1 - frequencies.cos()).sum())).sqrt()
    queries, keys = (linear.weight.unflatten(0, (heads, -1)) for linear in (attention.query, attention.key))
    for query, key, offset in zip(queries, keys, head_offsets(heads), strict=True):
        cos, sin = (frequencies * offset).cos().diag(), (frequencies * offset).sin().diag()
        query[:split], key[:split] = 0, 0
        query[:split, :split] = gain * torch.eye(split)
        key[:split, :split] = gain * torch.cat([torch.cat([cos, sin], 1), torch.cat([-sin, cos], 1)])


def _guess_from_neighbours(attention: Any, words: Tensor) -> None:
    """A head's value and output turn its neighbour into the words that go with it. `words` is text, as vectors."""
    heads, size = attention.self.num_attention_heads, attention.self.attention_head_size
    words = words - words.mean(0)
    covariances = torch.stack([words.T @ words.roll(-offset, 0) for offset in head_offsets(heads)]) / len(words)
    outputs, strengths, values = torch.linalg.svd(covariances)
    # The heads read different tokens, so the squares of their guesses add up.
    guesses = covariances @ words[:4096].T
    scale = GUESS_STRENGTH * words.norm(dim=1).mean() / guesses.square().sum((0, 1)).mean().sqrt()
    roots = (scale * strengths[:, :size, None]).sqrt()
    attention.self.value.weight += (roots * values[:, :size]).flatten(0, 1)
    attention.output.dense.weight += (roots * outputs.mT[:, :size]).flatten(0, 1).T


@torch.no_grad()
def start_from_neighbours(model: Any, tokens: Tensor, special_ids: Sequence[int]) -> None:
    """Changes a new BertForPreTraining in place. `tokens` is running text from the training split."""
    config, embeddings, layers = model.config, model.bert.embeddings, model.bert.encoder.layer
    width, attention, predictions = config.hidden_size, layers[0].attention, model.cls.predictions
    count = min(MOST_FREQUENCIES, attention.self.attention_head_size // 2, width // 4)
    frequencies, split = torch.logspace(math.log10(FASTEST), math.log10(SLOWEST), count), 2 * count
    counts = torch.bincount(tokens, minlength=config.vocab_size) + 1.0
    _set_embeddings(embeddings, tokens, counts, frequencies)

    # In a deep model, the random layers would otherwise drown the first one's guess.
    for layer in layers:
        for output in (layer.attention.output, layer.output):
            output.dense.weight *= min(1, 2 / len(layers)) ** 0.5
    words, positions = embeddings.word_embeddings.weight, embeddings.position_embeddings.weight
    some = tokens[: len(positions)]
    summed = words[some] + positions[: len(some)] + embeddings.token_type_embeddings.weight[0]
    _aim_heads(attention.self, embeddings.LayerNorm(summed), frequencies)
    _guess_from_neighbours(attention, words[tokens[:GUESS_TOKENS]])

    # The head passes the guess on to the tied decoder, whose bias is each token's share of the labels.
    predictions.transform.dense.weight[split:, split:] += torch.eye(width - split)
    predictions.transform.LayerNorm.weight.fill_(LOGIT_RANGE / (WORD_LENGTH * width**0.5))
    counts[list(special_ids)] = 1
    predictions.bias.copy_((counts / counts.sum()).log())
