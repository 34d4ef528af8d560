"""What requests ask of their logits, beyond a temperature and filters."""

from typing import NamedTuple

from torch import Tensor


class Penalties(NamedTuple):
    """For requests whose `PENALTIES` bit is set. All by `req_idx`."""

    repetition: Tensor
    frequency: Tensor
    presence: Tensor
    prompt_bin_mask: Tensor  # [max_num_reqs, words]: a bit for each token of the prompt
    output_bin_counts: Tensor  # [max_num_reqs, vocabulary]


class TokenLists(NamedTuple):
    """A list of tokens for each `req_idx`."""

    lengths: Tensor
    tokens: Tensor  # [max_num_reqs, stride]
    stride: int


class Marker(NamedTuple):
    """A run of tokens that starts or ends a model's thinking."""

    tokens: Tensor
    length: int


class Lists(NamedTuple):
    """For requests whose `LISTS` bit is set: the rules that name tokens. All by `req_idx`."""

    prompt_len: Tensor
    allowed: TokenLists
    biased: TokenLists
    biases: Tensor  # beside `biased.tokens`
    stops: TokenLists  # forbidden until the text is `min_len` long
    min_len: Tensor
    stops_yield: Tensor  # unless nothing else is left, as a grammar may have it
    bad_words: TokenLists  # end to end; its lengths count words
    bad_word_offsets: Tensor  # [max_num_reqs, offsets_stride]
    offsets_stride: int
    thinking_budget: Tensor  # -1 for none
    thinking_start: Marker
    thinking_end: Marker
    forced_end: Marker  # what a spent budget puts in the output


class Rules(NamedTuple):
    penalties: Penalties
    lists: Lists
