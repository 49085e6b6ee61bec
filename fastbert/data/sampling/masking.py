"""Chooses the tokens to predict, and hides them by the paper's 80/10/10 rule."""

import numpy as np
from transformers import PreTrainedTokenizerBase

from fastbert.data.ragged import cumulative, ranges
from fastbert.data.sampling.hashing import draw, draws
from fastbert.data.tokenizer import ordinary_ids


class Masker:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, rate: float) -> None:
        self.rate = rate
        self.mask_id = tokenizer.mask_token_id
        self.ordinary_ids = np.array(ordinary_ids(tokenizer))
        self.is_special = np.ones(max(tokenizer.get_vocab().values()) + 1, bool)
        self.is_special[self.ordinary_ids] = False

    def mask(
        self, ids: np.ndarray, joined: np.ndarray, lengths: np.ndarray, keys: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Changes `ids` in place, and returns the chosen positions and what stood there.

        A token that is `joined` is chosen together with the one before it.
        """
        order_keys, rounding, hiding_keys = draws(keys, 3)
        cu_seqlens = cumulative(lengths)
        positions = self.choose(*self.units(ids, joined), cu_seqlens, order_keys, rounding)
        labels = ids[positions]
        rows = np.searchsorted(cu_seqlens, positions, side="right") - 1
        replacements, tenths = np.divmod(draw(hiding_keys[rows], positions - cu_seqlens[rows]), 10)
        random_ids = self.ordinary_ids[replacements % len(self.ordinary_ids)]
        ids[positions] = np.where(tenths < 8, self.mask_id, np.where(tenths == 8, random_ids, labels))
        return positions, labels

    def units(self, ids: np.ndarray, joined: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The start and length of each word or token that may be chosen."""
        special = self.is_special[ids]
        opens = ~joined
        opens[1:] |= special[:-1]
        firsts = np.flatnonzero(opens | special)
        # A row ends in [SEP], so the last unit holds nothing that could be chosen.
        ordinary = np.flatnonzero(~special[firsts])
        starts = firsts[ordinary]
        return starts, firsts[ordinary + 1] - starts

    def choose(
        self, starts: np.ndarray, sizes: np.ndarray, cu_seqlens: np.ndarray, keys: np.ndarray, rounding: np.ndarray
    ) -> np.ndarray:
        """Takes each row's units in random order until they make up its share, and at least one."""
        cu_units = np.searchsorted(starts, cu_seqlens)
        counts = np.diff(cu_units)
        rows = np.repeat(np.arange(len(counts)), counts)
        indices = np.arange(len(starts)) - cu_units[rows]
        # One sort of plain integers shuffles every row: the row, 20 random bits, and the index in the row.
        index_bits = int(counts.max(initial=0)).bit_length()
        ranked = np.sort((rows << 20 | draw(keys[rows], indices) >> 43) << index_bits | indices)
        order = cu_units[rows] + (ranked & ((1 << index_bits) - 1))

        sizes = sizes[order]
        totals = cumulative(sizes)
        row_totals = totals[cu_units]
        wanted = self.rate * np.diff(row_totals)[rows] - (totals[:-1] - row_totals[rows])
        # The unit that straddles the limit is taken in proportion to how much of it fits, so the mean is the rate.
        taken = np.flatnonzero((sizes * (rounding / 2**63)[rows] < wanted) | (indices == 0))
        return np.sort(ranges(starts[order[taken]], sizes[taken]))
