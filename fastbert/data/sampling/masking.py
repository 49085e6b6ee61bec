"""Chooses the tokens to predict, and hides them by the paper's 80/10/10 rule."""

import numpy as np
from transformers import PreTrainedTokenizerBase

from fastbert.data.ragged import offsets, ranges
from fastbert.data.sampling.hashing import draw, draws


class Masker:
    def __init__(self, tokenizer: PreTrainedTokenizerBase, rate: float) -> None:
        self.rate = rate
        self.mask_id = tokenizer.mask_token_id
        self.ordinary_ids = np.setdiff1d(list(tokenizer.get_vocab().values()), tokenizer.all_special_ids)
        self.is_special = np.ones(max(tokenizer.get_vocab().values()) + 1, bool)
        self.is_special[self.ordinary_ids] = False

    def mask(
        self, ids: np.ndarray, joined: np.ndarray, lengths: np.ndarray, keys: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Changes `ids` in place, and returns the chosen positions and what stood there.

        A token that is `joined` is chosen together with the one before it.
        """
        order_keys, rounding, hiding_keys = draws(keys, 3)
        row_edges = offsets(lengths)
        positions = self.choose(*self.units(ids, joined), row_edges, order_keys, rounding)
        labels = ids[positions]
        rows = np.searchsorted(row_edges, positions, side="right") - 1
        replacements, tenths = np.divmod(draw(hiding_keys[rows], positions - row_edges[rows]), 10)
        random_ids = self.ordinary_ids[replacements % len(self.ordinary_ids)]
        ids[positions] = np.where(tenths < 8, self.mask_id, np.where(tenths == 8, random_ids, labels))
        return positions, labels

    def units(self, ids: np.ndarray, joined: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The start and length of each word or token that may be chosen."""
        special = self.is_special[ids]
        opens = ~joined
        opens[1:] |= special[:-1]
        edges = np.flatnonzero(opens | special)
        # A row ends in [SEP], so the last edge opens nothing that could be chosen.
        ordinary = np.flatnonzero(~special[edges])
        starts = edges[ordinary]
        return starts, edges[ordinary + 1] - starts

    def choose(
        self, starts: np.ndarray, sizes: np.ndarray, row_edges: np.ndarray, keys: np.ndarray, rounding: np.ndarray
    ) -> np.ndarray:
        """Takes each row's units in random order until they make up its share, and at least one."""
        unit_edges = np.searchsorted(starts, row_edges)
        counts = np.diff(unit_edges)
        rows = np.repeat(np.arange(len(counts)), counts)
        places = np.arange(len(starts)) - unit_edges[rows]
        # One sort of plain integers shuffles every row: the row, 20 random bits, and the place in the row.
        place_bits = int(counts.max(initial=0)).bit_length()
        ranked = np.sort((rows << 20 | draw(keys[rows], places) >> 43) << place_bits | places)
        order = unit_edges[rows] + (ranked & ((1 << place_bits) - 1))

        sizes = sizes[order]
        totals = offsets(sizes)
        row_totals = totals[unit_edges]
        wanted = self.rate * np.diff(row_totals)[rows] - (totals[:-1] - row_totals[rows])
        # The unit that straddles the limit is taken in proportion to how much of it fits, so the mean is the rate.
        taken = np.flatnonzero((sizes * (rounding / 2**63)[rows] < wanted) | (places == 0))
        return np.sort(ranges(starts[order[taken]], sizes[taken]))
