"""Kernels that compile on other threads while an engine starts."""

import pytest
import torch

from tests.kernels.world import World
from vllm_dflash.spec_decode.kernels.background import BackgroundCompiler
from vllm_dflash.spec_decode.kernels.verify.layout import share_budget

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("threads", [1, 4])
def test_a_skipped_kernel_is_ready_for_its_capture(device, threads):
    world = World(device, 0, vocab=2, tree=1, budget=17)
    world.fill_pool(7, 16)
    world.arrange(7, 16)
    verified = world.tree.num_verified.zero_()
    compiler = BackgroundCompiler(threads)
    with compiler.empty_batch():
        share_budget(world.tree, world.batch, 4, 32)  # a variant that no other test compiles
    assert verified.sum() == (0 if threads > 1 else 17)

    compiler.finish()
    verified.zero_()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        share_budget(world.tree, world.batch, 4, 32)
    graph.replay()
    assert verified.sum() == 17
