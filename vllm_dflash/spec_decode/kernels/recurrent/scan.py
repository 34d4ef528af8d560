"""Takes each request's state through its rows, a chunk at a time, for the layer's outputs.

The time goes into reading states. So a program reads its tile of one only once, however many
drafts there are, and holds it in registers through a whole prompt.
"""

from torch import Tensor

from vllm_dflash.compat import current_platform, tl, triton
from vllm_dflash.spec_decode.kernels.background import skippable
from vllm_dflash.spec_decode.kernels.recurrent.delta_rule import (
    DeltaGates,
    Solution,
    delta_chunk,
    solve,
)
from vllm_dflash.spec_decode.kernels.recurrent.mamba2 import Mamba2Gates, mamba2_chunk
from vllm_dflash.spec_decode.kernels.recurrent.pages import (
    Pages,
    Scratch,
    fold,
    load_state,
    store_conv_state,
    store_state,
)
from vllm_dflash.spec_decode.kernels.recurrent.routes import (
    BLOCK_FIELDS,
    CHECKPOINT_BLOCK,
    CHECKPOINT_LEN,
    CHUNK_FIELDS,
    FIRST_ROW,
    LAST_BLOCK,
    REQUEST,
    ROWS_DONE,
    ROWS_LEFT,
    SOURCE_BLOCK,
    WIDE,
    LayerMetadata,
    Routes,
)


@triton.jit
def _run_chunk(
    state: tl.tensor, out: tl.tensor, qkv: tl.tensor, rule: tl.tensor,
    scratch: Scratch, routes: Routes, first_row: tl.tensor, count: tl.tensor, offs_v: tl.tensor,
    head: tl.tensor, HK: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    ROWS: tl.constexpr, DELTA: tl.constexpr, DEFERRED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Writes the chunk's outputs, and returns the arguments of `fold`.

    `rule` is a `Solution` if DELTA, and `Mamba2Gates` otherwise.
    """
    CHANNELS: tl.constexpr = 2 * HK * K + HV * V
    first_row = first_row.to(tl.int64)
    index = tl.arange(0, ROWS)
    row = index[:, None]
    live = row < count
    qkv += first_row * CHANNELS
    queries = qkv + (row * CHANNELS + head // (HV // HK) * K + tl.arange(0, K)[None, :])
    q = tl.load(queries, live, 0.0)
    k = tl.load(queries + HK * K, live, 0.0)
    v = tl.load(qkv + (row * CHANNELS + 2 * HK * K + offs_v[None, :]), live, 0.0)
    if DELTA:
        outputs, updates, decays = delta_chunk(
            state, q, k, v, rule, first_row, count, head, HV, ROWS
        )
    else:
        outputs, updates, decays = mamba2_chunk(
            state, q, k, v, rule, routes.ancestors, first_row, count, head, ROWS
        )
    offsets = row * (HV * V) + offs_v[None, :]
    tl.store(out + first_row * (HV * V) + offsets, outputs, live)
    if DEFERRED:
        tl.store(scratch.updates + first_row * (HV * V) + offsets, tl.trans(updates), live)
        # Every tile of a head stores the same decays.
        tl.store(scratch.decays + first_row * HV + head + index * HV, decays, index < count)
    return updates, k, decays


@skippable
@triton.jit(do_not_specialize=["first_chunk"], do_not_specialize_on_alignment=["blocks"])
def _scan(
    out: tl.tensor, qkv: tl.tensor, rule: tl.tensor, inputs: tl.tensor,
    input_stride: tl.tensor, pages: Pages, scratch: Scratch, routes: Routes, blocks: tl.tensor,
    first_chunk: tl.tensor, HK: tl.constexpr, HV: tl.constexpr, K: tl.constexpr, V: tl.constexpr,
    HISTORY: tl.constexpr, LOG: tl.constexpr, ROWS: tl.constexpr, IS_WIDE: tl.constexpr,
    BV: tl.constexpr, CHANNELS_PER_TILE: tl.constexpr, DELTA: tl.constexpr,
    STOCHASTIC: tl.constexpr,
) -> None:  # fmt: skip
    CHANNELS: tl.constexpr = 2 * HK * K + HV * V
    TILES: tl.constexpr = HV * V // BV
    WRITES_NOW: tl.constexpr = LOG == 0 and not IS_WIDE
    num_items = tl.load(routes.num_chunks + IS_WIDE) * TILES
    for item in tl.range(
        tl.program_id(0), num_items, tl.num_programs(0), num_stages=1, disable_licm=True
    ):
        chunk = routes.chunks + (first_chunk + item // TILES) * CHUNK_FIELDS
        tile = item % TILES
        request = tl.load(chunk + REQUEST)
        first_row = tl.load(chunk + FIRST_ROW)
        query_len = tl.load(chunk + ROWS_LEFT)
        # The program of a request's first chunk goes on through the others.
        if tl.load(chunk + ROWS_DONE) == 0 if IS_WIDE else True:
            offs_v = tile * BV + tl.arange(0, BV)
            head = tile * BV // V
            own_blocks = blocks + request * BLOCK_FIELDS
            source_block = tl.load(own_blocks + SOURCE_BLOCK)
            state = load_state(
                pages.ssm_state, pages.keys, pages.updates, pages.decays, pages.log_len,
                source_block, pages, offs_v, head, HK, HV, K, V, LOG,
            )  # fmt: skip
            if tl.load(routes.deferred + request) != 0 if IS_WIDE else True:
                updates, keys, own_decays = _run_chunk(
                    state, out, qkv, rule, scratch, routes, first_row, query_len, offs_v, head,
                    HK, HV, K, V, ROWS, DELTA, DEFERRED=True,
                )  # fmt: skip
                # With no log and no drafts, the commit would only read the state a second time.
                if query_len == tl.load(routes.num_fixed + request) if WRITES_NOW else False:
                    store_state(
                        pages.ssm_state, tl.load(own_blocks + LAST_BLOCK), pages, offs_v,
                        fold(state, updates, keys, own_decays, query_len),
                        tl.load(routes.context_len + request), K, STOCHASTIC,
                    )  # fmt: skip
            else:
                checkpoint_len = tl.load(own_blocks + CHECKPOINT_LEN)
                channel = tile * CHANNELS_PER_TILE + tl.arange(0, CHANNELS_PER_TILE)
                # Segment 0 ends at the checkpoint, if there is one, and segment 1 at the last row.
                for segment in tl.range(tl.where(checkpoint_len > 0, 0, 1), 2, disable_licm=True):
                    end = tl.where(segment == 0, checkpoint_len, query_len)
                    for done in range(segment * checkpoint_len, end, ROWS):
                        count = tl.minimum(end - done, ROWS)
                        u, k, decays = _run_chunk(
                            state, out, qkv, rule, scratch, routes, first_row + done, count, offs_v,
                            head, HK, HV, K, V, ROWS, DELTA, DEFERRED=False,
                        )  # fmt: skip
                        state = fold(state, u, k, decays, count)
                    field = tl.where(segment == 0, CHECKPOINT_BLOCK, LAST_BLOCK)
                    block = tl.load(own_blocks + field)
                    seed = tl.load(routes.context_len + request)
                    store_state(pages.ssm_state, block, pages, offs_v, state, seed, K, STOCHASTIC)
                    store_conv_state(
                        pages.conv_state, block, source_block, pages, inputs, input_stride,
                        routes.conv_sources, first_row + end - 1, channel, CHANNELS, HISTORY,
                    )  # fmt: skip


def scan(
    out: Tensor,  # [tokens, HV * V]
    qkv: Tensor,  # from `convolve`
    inputs: Tensor,  # what that read
    gates: DeltaGates | Mamba2Gates,
    pages: Pages,
    metadata: LayerMetadata,
) -> None:
    """Fill `out`. It never writes the page of a request with drafts."""
    sizes = metadata.sizes
    routes = metadata.routes
    max_num_reqs = len(routes.query_len)
    num_sms = current_platform.num_compute_units(qkv.device.index)
    # Only the device knows how many chunks there are, so programs loop over them.
    max_num_chunks = min(len(qkv), max_num_reqs + len(qkv) // WIDE)
    # As many chunks in flight as fit shared memory, of which AMD's cards have 64 KiB.
    num_stages = 2 if qkv.element_size() == 2 and not current_platform.is_rocm() else 1
    for is_wide, rows in enumerate(metadata.tiling):
        if not rows:
            continue
        rule: Solution | Mamba2Gates
        if isinstance(gates, DeltaGates):
            rule = solve(qkv, gates, metadata, is_wide, max_num_chunks, num_sms)
        else:
            rule = gates
        # A narrow chunk needs a warp for each 16 lines of the tile, and no more.
        num_warps = 4 if is_wide else sizes.BV // 16
        programs_per_sm = 2 if is_wide else 48 // num_warps
        _scan[(min(max_num_chunks * sizes.num_tiles, programs_per_sm * num_sms),)](
            out=out,
            qkv=qkv,
            rule=rule,
            inputs=inputs,
            input_stride=inputs.stride(0),
            pages=pages,
            scratch=metadata.scratch,
            routes=routes,
            blocks=routes.blocks[metadata.group],
            first_chunk=is_wide * max_num_reqs,
            **sizes._asdict(),
            ROWS=rows,
            IS_WIDE=is_wide,
            BV=sizes.BV,
            CHANNELS_PER_TILE=triton.next_power_of_2(triton.cdiv(sizes.channels, sizes.num_tiles)),
            DELTA=isinstance(gates, DeltaGates),
            STOCHASTIC=metadata.stochastic,
            num_warps=num_warps,
            num_stages=num_stages,
        )
