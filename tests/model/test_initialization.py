import pytest
import torch
from transformers import BertConfig, BertForPreTraining

from fastbert.model.initialization import start_from_neighbours

SPECIAL, MASK, WORDS, KINDS = [0, 1], 1, 60, 6


def text(count, seed=0):
    """Words of six kinds, which follow each other in a ring. Within a kind, some are four times as common."""
    shares = torch.tensor([4.0] * 5 + [1.0] * 5)
    choices = torch.multinomial(shares, count, replacement=True, generator=torch.Generator().manual_seed(seed))
    return len(SPECIAL) + torch.arange(count) % KINDS * (WORDS // KINDS) + choices


def started(width=128, heads=2, layers=2, tokens=None, **options):
    torch.manual_seed(0)
    sizes = {"hidden_size": width, "num_attention_heads": heads, "num_hidden_layers": layers}
    config = BertConfig(vocab_size=WORDS + 8, intermediate_size=width, attn_implementation="eager", **sizes, **options)
    model = BertForPreTraining(config).eval().requires_grad_(False)
    start_from_neighbours(model, text(6000) if tokens is None else tokens, SPECIAL)
    return model


@pytest.mark.parametrize(("width", "heads"), [(128, 2), (256, 4), (128, 1), (128, 4), (96, 6), (75, 3), (384, 6)])
def test_each_first_head_looks_at_its_neighbour_in_stock_transformers(width, heads):
    length = 512 if width // heads >= 32 else 48
    first = started(width, heads, layers=1).bert(text(length, seed=1)[None], output_attentions=True).attentions[0][0]
    positions = torch.arange(3, length - 3)
    for weights, offset in zip(first, (1, -1, 2, -2, 3, -3), strict=False):
        assert torch.equal(weights[positions].argmax(1), positions + offset)
        assert weights[positions, positions + offset].mean() > 0.6


@pytest.mark.parametrize(("width", "heads", "layers"), [(128, 2, 2), (256, 4, 4), (64, 4, 24)])
def test_a_masked_word_is_guessed_from_its_neighbours_before_any_step(width, heads, layers):
    words, masked = text(240, seed=1), torch.arange(3, 240, 7)
    logits = started(width, heads, layers)(words.index_fill(0, masked, MASK)[None]).prediction_logits[0, masked]
    kinds = (torch.stack([logits.argmax(1), words[masked]]) - len(SPECIAL)) // (WORDS // KINDS)
    assert (kinds[0] == kinds[1]).float().mean() > 0.9


def test_the_decoder_stays_tied_and_its_bias_is_each_words_share():
    model = started(tokens=torch.cat([text(6000), torch.zeros(3000, dtype=torch.long)]))
    decoder = model.cls.predictions.decoder
    assert decoder.weight is model.bert.embeddings.word_embeddings.weight and not decoder.weight[0].any()
    shares = decoder.bias.exp()
    assert shares[2:7].sum() == pytest.approx(0.8 / KINDS, rel=0.05)
    assert shares[7:12].sum() == pytest.approx(0.2 / KINDS, rel=0.15)
    assert shares[SPECIAL].max() < 1e-3 and shares[-1] > 0


def test_a_few_tokens_and_no_padding_token_give_finite_distinct_words():
    model = started(tokens=text(5), pad_token_id=None)
    assert all(weight.isfinite().all() for weight in model.parameters())
    assert torch.pdist(model.bert.embeddings.word_embeddings.weight).min() > 0.05
