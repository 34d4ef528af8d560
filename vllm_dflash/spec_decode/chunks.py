"""Logits are made a chunk of rows at a time, since their memory comes out of the K/V cache."""

# Enough rows to fill the card, or fewer for a large vocabulary.
MOST_ROWS = 512
MOST_LOGITS = 80_000_000
TILE = 64  # rows


def chunk_rows(vocab_size: int) -> int:
    return min(MOST_ROWS, max(MOST_LOGITS // vocab_size // TILE, 1) * TILE)
