"""A seeded batch of requests with text, pools of drafts and page tables, for kernel tests."""

import random

import torch
from vllm.v1.worker.gpu.input_batch import InputBuffers

from vllm_dflash.spec_decode.batch import Batch, Header
from vllm_dflash.spec_decode.buffers import PageTable, Pool, Rows, Tree, Verdict
from vllm_dflash.spec_decode.kernels.arrange import arrange
from vllm_dflash.spec_decode.kernels.calibration import Calibration

ROWS, REACH, TOKENS, PAGE = 6, 9, 400, 16


class World:
    """Three requests with drafts, then a prompt's last chunk and an earlier one."""

    def __init__(self, device, seed, vocab=5, max_len=192, **header):
        torch.manual_seed(seed)
        self.rng = rng = random.Random(seed)
        self.device = device = torch.device(device)
        self.text = torch.randint(vocab, (ROWS, max_len), dtype=torch.int32)
        self.computed = torch.randint(1, max_len - 70, (ROWS,), dtype=torch.int32)
        self.row = rng.sample(range(ROWS), 5)
        self.fixed, self.emits = [1, 1, 1, 5, 23], [1, 1, 1, 1, 0]
        self.reach = [REACH, REACH, rng.randint(1, 3), 0, 0]
        self.context = self.computed[self.row].tolist()
        self.batch = Batch(
            self.computed.to(device, copy=True), self.text.to(device, copy=True), vocab
        )
        self.header = Header(5, TOKENS, width=64, max_len=max_len)._replace(**header)
        self.upload(row=self.row, fixed=self.fixed, reach=self.reach, emits=self.emits)
        self.rows = Rows(InputBuffers(ROWS, TOKENS, device))
        self.pool, self.tree = Pool(ROWS, device), Tree(ROWS, device)
        self.verdict = Verdict(ROWS, REACH, device)
        self.chains = torch.zeros(ROWS, REACH, dtype=torch.int64, device=device)
        self.calibration = Calibration(device)
        self.calibration.refresh()
        blocks = torch.randperm(ROWS * max_len // PAGE, dtype=torch.int32).view(ROWS, -1)
        self.table = PageTable(blocks.to(device), PAGE, PAGE)

    def upload(self, **fields):
        self.batch.upload(self.header, **fields)

    def fill_pool(self, depth, beam):
        """Returns each request's drafts as {path of tokens: calibration bin}."""
        drafts = []
        for request in range(3):
            paths, above = {}, [(-1, ())]
            for level in range(depth):
                options = [(*node, t) for node in above for t in range(self.batch.vocab_size)]
                chosen, above = self.rng.sample(options, min(beam, len(options))), []
                self.pool.bin[request, level * beam : (level + 1) * beam] = -1
                for at, (parent, path, token) in enumerate(chosen, level * beam):
                    paths[(*path, token)] = bin = self.rng.randrange(10, 28)
                    self.pool.token[request, at], self.pool.parent[request, at] = token, parent
                    self.pool.bin[request, at] = bin
                    above.append((at, (*path, token)))
            drafts.append(paths)
        return drafts

    def arrange(self, depth, beam, matches=None):
        costs = self.calibration.costs
        arrange(self.tree, self.chains, self.pool, self.batch, costs, matches, 4, depth, beam)

    def paths(self, request, count=None):
        """The tree's nodes in order, each as the tokens that lead to it."""
        tokens, parents = self.tree.token[request].tolist(), self.tree.parent[request].tolist()
        paths = [()]
        for node in range(1, 1 + int(self.tree.offered[request] if count is None else count)):
            paths.append((*paths[parents[node]], tokens[node]))
        return paths

    def slot(self, state_row, place):
        return int(self.table.blocks[state_row, place // PAGE]) * PAGE + place % PAGE
