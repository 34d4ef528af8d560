"""Everything that the host tells the device about a step, in one upload."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from vllm.utils.math_utils import round_up
from vllm.utils.torch_utils import async_tensor_h2d

NO_WINDOW = 1 << 30


class Header(NamedTuple):
    requests: int = 0
    tokens: int = 0  # padded; 0 if vLLM lays out this step's rows
    budget: int = 0  # drafts to verify, over all requests
    width: int = 1
    window: int = NO_WINDOW
    copy: int = 0
    tree: int = 0
    max_len: int = 1


class Fields:
    """Named views of one int32 buffer. Each has an entry per batch position."""

    COUNT = 11

    def __init__(self, buffer: Tensor) -> None:
        fields = buffer.view(self.COUNT, -1)
        self.row = fields[0]  # the request's row in vLLM's state and block tables
        self.fixed = fields[1]  # tokens that are not drafts
        self.reach = fields[2]  # how deep its drafts may go; 0 for none
        self.emits = fields[3]  # 0 for a prompt chunk that is not the last
        self.top_k = fields[4]
        self.temperature, self.draft_temperature, self.top_p, self.min_p = fields[5:9].view(
            torch.float32
        )
        self.seed = fields[9:].flatten().view(torch.int64)


class Batch(Fields):
    """The device's copy. Graphs read it, so it never moves. Requests with drafts come first."""

    HEADER = 16

    def __init__(self, computed: Tensor, text: Tensor, vocab_size: int) -> None:
        self.computed = computed  # [rows] tokens in the cache
        self.text = text  # [rows, max_len] prompt and output, the last sampled token included
        self.vocab_size = vocab_size
        self.max_requests = len(computed)
        self.device = computed.device
        size = self.HEADER + self.COUNT * round_up(self.max_requests, 4)
        self._device = torch.zeros(size, dtype=torch.int32, device=self.device)
        super().__init__(self._device[self.HEADER :])
        self.requests, self.tokens, self.budget, self.width = self._device[:4, None]
        self.window, self.copy, self.tree, self.max_len = self._device[4:8, None]
        host = torch.zeros(size, dtype=torch.int32, device="cpu")
        self._host = host.numpy()
        self._fields = {k: v.numpy() for k, v in vars(Fields(host[self.HEADER :])).items()}

    def upload(self, header: Header, **fields: np.ndarray | list[int]) -> None:
        self._host[: len(header)] = header
        for name, values in fields.items():
            self._fields[name][: header.requests] = values
        for name in ("fixed", "reach"):  # what makes a padded position idle
            self._fields[name][header.requests :] = 0
        async_tensor_h2d(self._host, out=self._device)
