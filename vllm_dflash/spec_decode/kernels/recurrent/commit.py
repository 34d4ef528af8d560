"""Commits each request's accepted path to its page, for all layers at once.

The path's updates were computed when it was verified. They are appended to the page's log if they
fit, and otherwise folded into the state along with that log.
"""

from typing import Any, NamedTuple

from torch import Tensor

from vllm_dflash.compat import tl, triton
from vllm_dflash.spec_decode.kernels.background import skippable
from vllm_dflash.spec_decode.kernels.recurrent.pages import (
    Pages,
    Scratch,
    Sizes,
    fold,
    load_path,
    load_state,
    store_conv_state,
    store_state,
)
from vllm_dflash.spec_decode.kernels.recurrent.routes import (
    BLOCK_FIELDS,
    CHECKPOINT_BLOCK,
    FIRST_BLOCK,
    LAST_BLOCK,
    NARROW,
    SOURCE_BLOCK,
    Routes,
)
from vllm_dflash.spec_decode.nodes import NODES

# The tensors of `Pages`, in order.
CONV_STATE, SSM_STATE, KEYS, UPDATES, DECAYS, LOG_LEN, TENSORS = map(tl.constexpr, range(7))
ELEMENTS = 4096  # that a program copies at a time


class Layers(NamedTuple):
    """Every layer's pages have the types and strides of the first's."""

    addresses: Tensor  # [layers, TENSORS] int64: of the tensors in each one's `Pages`
    groups: Tensor  # [layers]: each one's cache group


@triton.jit
def _layer_tensor(layers: Layers, which: tl.constexpr, like: tl.tensor) -> tl.tensor:
    address = tl.load(layers.addresses + tl.program_id(1) * TENSORS + which)
    return tl.multiple_of(address.to(tl.pointer_type(like.dtype.element_ty)), 16)


@triton.jit
def _plan_commit(
    layers: Layers, pages: Pages, routes: Routes, blocks: tl.tensor, num_sampled: tl.tensor,
    LOG: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """For a deferred request. Both kernels call this, and must get the same answer.

    `boundary_len` is 0 unless accepted drafts run past the end of FIRST_BLOCK. The prefix cache
    may keep that block, so it gets the state after so many tokens of the path.
    """
    request = tl.program_id(0)
    num_accepted = tl.maximum(tl.load(num_sampled + request) - 1, 0)
    path_len = tl.load(routes.num_fixed + request) + num_accepted
    block_room = tl.load(routes.block_room + request)
    source_block = tl.load(blocks + SOURCE_BLOCK)
    first_block = tl.load(blocks + FIRST_BLOCK)
    block = tl.where(path_len <= block_room, first_block, tl.load(blocks + LAST_BLOCK))
    crosses = (num_accepted > 0) & (block != first_block) & (first_block > 0)
    boundary_len = tl.where(crosses, block_room, 0)
    log_len = path_len * 0
    if LOG > 0:
        lengths = _layer_tensor(layers, LOG_LEN, pages.log_len)
        at = source_block.to(tl.int64) * pages.word_stride
        log_len = tl.load(lengths + at, source_block > 0, 0)
    appends = (block == source_block) & (log_len + path_len <= LOG)
    return path_len, block, log_len, appends, boundary_len


@triton.jit
def _path_row(
    routes: Routes, paths: tl.tensor, depth: tl.tensor, live: tl.tensor, NODES: tl.constexpr
) -> tl.tensor:
    """The row of the accepted path at this depth."""
    request = tl.program_id(0)
    if paths is not None:
        is_draft = live & (depth >= tl.load(routes.num_fixed + request))
        depth = tl.where(is_draft, tl.load(paths + request * NODES + depth, is_draft, 0), depth)
    return tl.load(routes.query_start + request) + depth


@skippable
@triton.jit
def _write_states(
    layers: Layers, pages: Pages, scratch: Scratch, routes: Routes, paths: tl.tensor,
    num_sampled: tl.tensor, max_num_reqs: tl.tensor, capacity: tl.tensor, HK: tl.constexpr,
    HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, HISTORY: tl.constexpr, LOG: tl.constexpr,
    NODES: tl.constexpr, BV: tl.constexpr, DEPTHS: tl.constexpr, STOCHASTIC: tl.constexpr,
) -> None:  # fmt: skip
    request = tl.program_id(0)
    layer = tl.program_id(1).to(tl.int64)
    if tl.load(routes.deferred + request) == 0:
        return
    no_drafts = tl.load(routes.query_len + request) == tl.load(routes.num_fixed + request)
    if no_drafts & (LOG == 0):  # the scan has written it
        return
    group = tl.load(layers.groups + layer)
    blocks = routes.blocks + (group * max_num_reqs + request) * BLOCK_FIELDS
    path_len, block, _, appends, boundary_len = _plan_commit(
        layers, pages, routes, blocks, num_sampled, LOG
    )
    if appends | (block == 0):
        return
    ssm_state = _layer_tensor(layers, SSM_STATE, pages.ssm_state)
    keys = _layer_tensor(layers, KEYS, pages.keys)
    updates = _layer_tensor(layers, UPDATES, pages.updates)
    decays = _layer_tensor(layers, DECAYS, pages.decays)
    log_len = _layer_tensor(layers, LOG_LEN, pages.log_len)
    source_block = tl.load(blocks + SOURCE_BLOCK)
    first_block = tl.load(blocks + FIRST_BLOCK)
    seed = tl.load(routes.context_len + request)
    depth = tl.arange(0, DEPTHS)
    row = _path_row(routes, paths, depth, depth < path_len, NODES)
    earlier_rows = layer * capacity  # of `scratch`: those of the layers before
    for tile in tl.range(
        tl.program_id(2), HV * V // BV, tl.num_programs(2), num_stages=1, disable_licm=True
    ):
        offs_v = tile * BV + tl.arange(0, BV)
        head = tile * BV // V
        u, k, d = load_path(
            scratch.keys + earlier_rows * (HK * K), scratch.updates + earlier_rows * (HV * V),
            scratch.decays + earlier_rows * HV, row, depth < path_len, offs_v, head, HK, HV, K, V,
        )  # fmt: skip
        state = load_state(
            ssm_state, keys, updates, decays, log_len, source_block, pages, offs_v, head,
            HK, HV, K, V, LOG,
        )  # fmt: skip
        tl.debug_barrier()  # either block may be the one just read
        if boundary_len > 0:
            at_boundary = fold(state, u, k, d, boundary_len)
            store_state(ssm_state, first_block, pages, offs_v, at_boundary, seed, K, STOCHASTIC)
        state = fold(state, u, k, d, path_len)
        store_state(ssm_state, block, pages, offs_v, state, seed, K, STOCHASTIC)


@triton.jit
def _copy(to: tl.tensor, source: tl.tensor, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> None:
    for start in tl.static_range(0, COUNT, BLOCK):
        offsets = start + tl.arange(0, BLOCK)
        tl.store(to + offsets, tl.load(source + offsets, offsets < COUNT), offsets < COUNT)


@skippable
@triton.jit
def _write_logs(
    layers: Layers, pages: Pages, scratch: Scratch, routes: Routes, paths: tl.tensor,
    num_sampled: tl.tensor, max_num_reqs: tl.tensor, capacity: tl.tensor, HK: tl.constexpr,
    HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr, HISTORY: tl.constexpr, LOG: tl.constexpr,
    NODES: tl.constexpr, BLOCK: tl.constexpr, HEADS: tl.constexpr,
) -> None:  # fmt: skip
    """The convolution states too. It runs second, since it changes what `_plan_commit` reads."""
    CHANNELS: tl.constexpr = 2 * HK * K + HV * V
    request = tl.program_id(0)
    layer = tl.program_id(1).to(tl.int64)
    if tl.load(routes.query_len + request) == 0:
        return
    group = tl.load(layers.groups + layer)
    blocks = routes.blocks + (group * max_num_reqs + request) * BLOCK_FIELDS
    # The scan has written these two for a request that is not deferred. Their logs are emptied.
    block = tl.load(blocks + LAST_BLOCK)
    earlier_block = tl.load(blocks + CHECKPOINT_BLOCK)
    new_log_len = block * 0
    if tl.load(routes.deferred + request) != 0:
        path_len, block, log_len, appends, boundary_len = _plan_commit(
            layers, pages, routes, blocks, num_sampled, LOG
        )
        earlier_block = tl.where(boundary_len > 0, tl.load(blocks + FIRST_BLOCK), 0)
        source_block = tl.load(blocks + SOURCE_BLOCK)
        conv_state = _layer_tensor(layers, CONV_STATE, pages.conv_state)
        inputs = scratch.inputs + layer * capacity * CHANNELS
        # The earlier block goes second, since both turns read it.
        for turn in range(tl.where(boundary_len > 0, 2, 1)):
            last = tl.where(turn == 0, path_len, boundary_len) - 1
            row = _path_row(routes, paths, last, path_len > 0, NODES)
            for start in range(0, CHANNELS, BLOCK):
                store_conv_state(
                    conv_state, tl.where(turn == 0, block, earlier_block), source_block, pages,
                    inputs, CHANNELS, routes.conv_sources, row, start + tl.arange(0, BLOCK),
                    CHANNELS, HISTORY,
                )  # fmt: skip
        if LOG > 0:
            page = block.to(tl.int64)
            head = tl.arange(0, HEADS)
            keys = _layer_tensor(layers, KEYS, pages.keys) + page * pages.log_stride
            updates = _layer_tensor(layers, UPDATES, pages.updates) + page * pages.log_stride
            decays = _layer_tensor(layers, DECAYS, pages.decays) + page * pages.word_stride + head
            appends &= block > 0
            continues = appends & (log_len > 0) & (head < HV)
            decay_so_far = tl.load(decays + (log_len - 1) * HV, continues, 0.0)
            for depth in range(tl.where(appends, path_len, 0)):
                at = layer * capacity + _path_row(routes, paths, depth, appends, NODES)
                entry = log_len + depth
                _copy(keys + entry * (HK * K), scratch.keys + at * (HK * K), HK * K, BLOCK)
                _copy(updates + entry * (HV * V), scratch.updates + at * (HV * V), HV * V, BLOCK)
                decay = tl.load(scratch.decays + at * HV + head, head < HV)
                tl.store(decays + entry * HV, decay_so_far + decay, head < HV)
            new_log_len = tl.where(appends, log_len + path_len, 0)
    if LOG > 0:
        tl.debug_barrier()  # every thread has read the old length
        lengths = _layer_tensor(layers, LOG_LEN, pages.log_len)
        tl.store(lengths + earlier_block.to(tl.int64) * pages.word_stride, 0, earlier_block > 0)
        tl.store(lengths + block.to(tl.int64) * pages.word_stride, new_log_len, block > 0)


def commit_paths(
    layers: Layers,
    pages: Pages,  # the first layer's
    scratch: Scratch,  # of all layers, which are the first dimension
    routes: Routes,
    sizes: Sizes,
    num_sampled: Tensor,  # [requests]: accepted drafts plus one; 0 in the middle of a prompt
    paths: Tensor | None,  # [requests, NODES]: the accepted node at each depth. None for chains
    max_draft_len: int,
    stochastic: bool = False,
) -> None:
    """Each state goes to the block of its last token. Call this after every forward pass, with or
    without drafts.
    """
    num_layers, capacity, _ = scratch.inputs.shape
    num_reqs = len(num_sampled)
    shared: dict[str, Any] = dict(
        layers=layers,
        pages=pages,
        scratch=scratch,
        routes=routes,
        paths=paths,
        num_sampled=num_sampled,
        max_num_reqs=len(routes.query_len),
        capacity=capacity,
        **sizes._asdict(),
        NODES=NODES,
    )
    # Most requests write no state, and in a large batch their idle programs add up.
    programs = min(max(512 // num_reqs, 2), 16, sizes.num_tiles)
    _write_states[(num_reqs, num_layers, programs)](
        **shared,
        BV=sizes.BV,
        DEPTHS=max(triton.next_power_of_2(max_draft_len + 1), NARROW),
        STOCHASTIC=stochastic,
        num_warps=4,
    )
    _write_logs[(num_reqs, num_layers)](
        **shared,
        BLOCK=min(ELEMENTS, triton.next_power_of_2(sizes.channels)),
        HEADS=triton.next_power_of_2(sizes.HV),
        num_warps=8,
        num_stages=1,
    )
