"""The fallback's logits: how many there can be, and where they go.

torch keeps the blocks that it frees, but cannot join them. So every step with more rows than any
before it would add its logits to the process, up to a gigabyte at a time. One block with room for
the largest step serves them all.
"""

import contextlib

import torch
from vllm.config import VllmConfig
from vllm.v1.worker.gpu.spec_decode.rejection_sampler import get_max_chunk_logits


class LogitsBlock:
    def __init__(self, config: VllmConfig, most_drafts: int, device: torch.device) -> None:
        """`most_drafts` is for all the requests of one step."""
        scheduler = config.scheduler_config
        model = config.model_config
        self.device = device
        self.made = False
        self.warm_rows = scheduler.max_num_seqs  # vLLM's warm-up leaves blocks for this many
        self.rows = min(self.warm_rows + most_drafts, scheduler.max_num_batched_tokens)
        vocab_size = model.get_vocab_size()
        copied = min(self.rows, get_max_chunk_logits(vocab_size))  # to float32, for sampling
        self.size = vocab_size * (self.rows * model.head_dtype.itemsize + copied * 4)

    def make(self, beside: int = 0) -> None:
        """It is freed at once, and stays in torch's cache. `beside` adds that many bytes."""
        torch.empty(self.size + beside, dtype=torch.uint8, device=self.device)

    def expect(self, rows: int) -> None:
        """Start-up ends by emptying that cache, so the first step that needs the block makes it."""
        if self.made or rows <= self.warm_rows:
            return
        self.made = True
        free, _ = torch.accelerator.get_memory_info(self.device)
        if free >= 2 * self.size:  # with less, torch soon has to give its idle blocks back anyway
            with contextlib.suppress(torch.OutOfMemoryError):
                self.make()
