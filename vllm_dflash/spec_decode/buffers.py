"""The device buffers that the phases of a step hand to each other."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from vllm.v1.worker.gpu.input_batch import InputBuffers

from vllm_dflash.spec_decode.shapes import NODES, POOL


@dataclass(frozen=True)
class PageTable:
    """Where one K/V cache group keeps each request's tokens."""

    blocks: Tensor  # [rows, blocks]
    block_size: int
    block_stride: int  # slots from one block to the next


class Rows:
    """The tokens of one forward pass.

    A row sees the cache below `base`, and place `base + i` if bit i of `mask` is set. That
    covers prompts, chains, trees and two-way blocks alike.
    """

    def __init__(self, inputs: InputBuffers) -> None:
        self.input_ids, self.positions = inputs.input_ids, inputs.positions
        self.query_start, self.seq_lens = inputs.query_start_loc, inputs.seq_lens
        self.is_padding = inputs.is_padding
        like = partial(torch.zeros_like, inputs.input_ids)
        self.owner = like()  # the request's state row
        self.place = like() - 1  # where its K/V goes in that request's cache; -1 for nowhere
        self.base = like()
        self.mask = like(dtype=torch.int64)
        self.source = like()  # the row that it follows from; each writer says in which pass


class Pool:
    """Drafts as a drafter makes them, depth by depth: [requests, POOL]."""

    def __init__(self, requests: int, device: torch.device) -> None:
        zeros = partial(torch.zeros, requests, POOL, dtype=torch.int32, device=device)
        self.token = zeros()
        self.parent = zeros()  # -1 for the last sampled token
        self.cost = zeros()  # minus the log of the drafter's probability of the path, in 1/1024
        self.bin = zeros()  # its calibration bin; -1 for no draft


class Tree:
    """Drafts as the target verifies them, likeliest first: [requests, NODES], the root at 0.

    Parents come before children, so every prefix is a tree.
    """

    def __init__(self, requests: int, device: torch.device) -> None:
        zeros = partial(torch.zeros, dtype=torch.int32, device=device)
        self.token = zeros(requests, NODES)
        self.parent = zeros(requests, NODES)
        self.depth = zeros(requests, NODES)
        self.ancestors = zeros(requests, NODES, dtype=torch.int64) + 1  # a bit each, itself too
        self.cost = zeros(requests, NODES)  # minus the log of its calibrated chance
        self.bin = zeros(requests, NODES)
        self.forecast = zeros(requests, NODES)  # packed for the host: see `arrange`
        self.offered = zeros(requests)  # drafts that may be verified
        self.verified = zeros(requests)  # those that are


class Verdict:
    """What the target made of each request's tree."""

    TALLIES = 3

    def __init__(self, requests: int, reach: int, device: torch.device) -> None:
        zeros = partial(torch.zeros, dtype=torch.int32, device=device)
        # Counts of sampled, verified and offered tokens, then the sampled tokens.
        self.packed = zeros(requests, self.TALLIES + reach + 1)
        self.num_sampled = zeros(requests)
        self.path = zeros(requests, NODES)  # the accepted node at each depth
