"""Takes one scheduled batch through the captured step, across vLLM's calls to the runner."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext

import numpy as np
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, ModelRunnerOutput
from vllm.v1.worker.gpu.async_utils import async_copy_to_np
from vllm.v1.worker.gpu.states import RequestState

from vllm_dflash.model_executor.messages import DraftTree, Order, TreeMasks
from vllm_dflash.model_executor.worker.captured.handover import Handover
from vllm_dflash.model_executor.worker.captured.target import TargetModel
from vllm_dflash.model_executor.worker.captured.transfer import Requests, Transfer
from vllm_dflash.model_executor.worker.output import (
    Interval,
    Measures,
    PendingOutput,
    mark,
    unpack_output,
)
from vllm_dflash.spec_decode.policy.shapes import as_verified
from vllm_dflash.spec_decode.step.interfaces import Shape, StepInputs
from vllm_dflash.spec_decode.step.sampling import HostMasks
from vllm_dflash.spec_decode.step.step import CapturedStep


class CapturedRun:
    """`launch`, then `trees` if grammars need them, then `finish`."""

    def __init__(
        self,
        step: CapturedStep,
        target: TargetModel,
        states: RequestState,
        scheduled: SchedulerOutput,
        order: Order,
        transfer: Transfer | None,
        handover: Handover | None,
    ) -> None:
        self.step = step
        self.order = order
        self.misses = step.graphs.misses
        self.target = target
        self.scheduled = scheduled
        self.transfer = transfer
        self.handover = handover
        self.without_layer_hooks = transfer.without_layer_hooks if transfer else nullcontext
        drafts = scheduled.scheduled_spec_decode_tokens
        counts = scheduled.num_scheduled_tokens
        self.req_ids = req_ids = [*drafts, *(req_id for req_id in counts if req_id not in drafts)]
        idx_mapping = np.array([states.req_id_to_index[req_id] for req_id in req_ids])
        reserved = np.zeros(len(req_ids), dtype=np.int32)
        reserved[: len(drafts)] = [len(placeholders) for placeholders in drafts.values()]
        num_fixed = np.array([counts[req_id] for req_id in req_ids]) - reserved
        prefilled = states.num_computed_prefill_tokens[idx_mapping] + num_fixed
        plan = as_verified(order.plan, step.limits)
        self.inputs = StepInputs(
            plan,
            len(order.load.requests),
            states.max_model_len,
            idx_mapping,
            num_fixed,
            max_draft_len=np.minimum(reserved, plan.width - 1) * plan.proposes,
            emits=prefilled >= states.prefill_len.np[idx_mapping],
            mean_context=int(states.num_computed_tokens_np[idx_mapping].sum()) / len(req_ids),
            lora_slot=target.adapters.activate(req_ids, idx_mapping) if target.adapters else None,
        )
        self.shape: Shape | None = None  # until the target is started
        if target.mrope:
            target.mrope.update(states.prefill_len.np)
        if target.recurrence:
            target.recurrence.before(scheduled, req_ids, idx_mapping, num_fixed)

    def launch(self) -> None:
        """Start the drafter and, unless the order is held, the target."""
        started = mark()
        self.step.propose(self.inputs, forced=self.order.held)
        self.drafting = Interval(started, mark())
        if not self.order.held:
            self._forward(None)

    def trees(self, forced: Mapping[str, Sequence[int]]) -> dict[str, DraftTree]:
        """These requests' trees, so that their masks are made while the target runs.

        In a held step, the text that each grammar forces is drafted too.
        """
        at = self._positions(list(forced))
        if self.order.held:
            self._restore_adapters()
            self._forward({i: text for i, text in zip(at, forced.values(), strict=True) if text})
        self.arranged.synchronize()  # a host sync
        tokens, parents, verified = self.copies
        sizes = {i: 1 + verified[i] if self.inputs.max_draft_len[i] else 1 for i in at}
        return {
            self.req_ids[i]: DraftTree(tokens[i, :size].tolist(), parents[i, :size].tolist())
            for i, size in sizes.items()
        }

    def _restore_adapters(self) -> None:
        """Between two of vLLM's calls, the engine may have loaded an adapter over the step's."""
        if self.target.adapters and self.inputs.lora_slot is not None:
            self.target.adapters.restore(self.req_ids, self.inputs.idx_mapping)

    def _forward(self, forced: Mapping[int, Sequence[int]] | None) -> None:
        step = self.step
        tree = self.step.tree
        self.forecast = step.arrange(self.inputs, forced)
        if self.order.sends_trees:
            parts = tree.token, tree.parent, tree.num_verified
            self.copies = [async_copy_to_np(part[: len(self.req_ids)]) for part in parts]
            self.arranged = mark()
        demand = step.demand(self.inputs)
        shape = step.shape(demand)
        if ranks := self.target.ranks:
            shape = step.shape(ranks.agree(demand, shape.num_tokens, len(self.req_ids)))
        self.shape = shape
        step.lay_out_rows(shape)
        if self.transfer:
            self._load(self.transfer, shape)
        with self.without_layer_hooks():
            if ranks and ranks.uneven is not None:
                step.graphs.misses += 1
                step.run_target(shape)
            else:
                step.forward(shape)

    def _load(self, transfer: Transfer, shape: Shape) -> None:
        step = self.step
        inputs = self.inputs
        metadata = None
        if self.order.load.prefill:
            metadata = self.target.cache.for_backend(step.rows, shape, step.rows.seq_lens, True)
        idx_mapping = step.batch.idx_mapping[: len(self.req_ids)]
        num_tokens = int(inputs.num_fixed.sum()) + inputs.budget
        transfer.load(Requests(self.req_ids, idx_mapping, num_tokens), metadata)

    def finish(self, masks: TreeMasks | None) -> AsyncModelRunnerOutput:
        step = self.step
        inputs = self.inputs
        req_ids = self.req_ids
        bits = None
        self._restore_adapters()
        if self.shape is None:  # held for grammars whose requests have ended since
            self._forward({})
        assert self.shape is not None
        if masks is not None:
            at = self._positions(masks.structured_output_request_ids)
            bits = HostMasks(at, masks.lines, masks.grammar_bitmask)
        packed, scores = step.sample(inputs, self.shape, bits)
        intervals = self._commit(self.shape)
        measures = Measures(*intervals, step.graphs.misses > self.misses, self.forecast)

        def read() -> ModelRunnerOutput:
            output = unpack_output(req_ids, packed, measures.read())
            output.logprobs = scores and scores.tolists(packed[:, 0])
            if inputs.plan.tree:  # its unverified nodes are alternatives, not drafts that were cut
                output.num_drafted_tokens_per_req = output.num_verified_tokens_per_req
            return output

        pending = PendingOutput(read)
        return self.transfer.save(pending) if self.transfer else pending

    def _commit(self, shape: Shape) -> tuple[Interval | None, Interval]:
        """Returns the intervals of drafting and of verifying."""
        sampled = mark()
        if (handover := self.handover) is None:
            with self.without_layer_hooks():
                self.step.commit(shape)
            return self.drafting, Interval(self.drafting.end, sampled)
        handover.locate(len(self.req_ids))
        self.step.commit(shape)
        num_tokens = self.step.demand(self.inputs).num_tokens
        handover.draft(self.inputs, num_tokens, self.scheduled)
        return handover.late_draft.ended(sampled), Interval(self.drafting.start, sampled)

    def _positions(self, req_ids: Sequence[str]) -> list[int]:
        positions = {req_id: i for i, req_id in enumerate(self.req_ids)} if req_ids else {}
        return [positions[req_id] for req_id in req_ids]
