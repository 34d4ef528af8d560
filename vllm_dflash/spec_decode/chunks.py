"""Logits are made a chunk of rows at a time, since their memory comes out of the K/V cache."""

import math

# Enough rows to fill the card, or fewer for a large vocabulary.
MOST_ROWS = 512
MOST_LOGITS = 80_000_000
TILE = 64  # rows


def chunk_rows(vocab_size: int) -> int:
    return min(MOST_ROWS, max(MOST_LOGITS // vocab_size // TILE, 1) * TILE)


def even_chunks(count: int, most: int, multiple: int = 1) -> list[slice]:
    """The fewest that have about `most` items or fewer each. All start at a `multiple`."""
    step = multiple * math.ceil(count / math.ceil(count / most) / multiple)
    return [slice(first, min(first + step, count)) for first in range(0, count, step)]
