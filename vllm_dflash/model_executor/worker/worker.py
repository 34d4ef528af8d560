"""vLLM's GPU worker, with our model runner."""

from typing import TYPE_CHECKING, Any

import torch
from vllm.logger import init_logger

from vllm_dflash import emulator
from vllm_dflash.model_executor import patches
from vllm_dflash.model_executor.config.selection import public_drafter_name
from vllm_dflash.model_executor.connectors import has_connector
from vllm_dflash.model_executor.messages import DraftTree
from vllm_dflash.model_executor.worker.runner import Runner
from vllm_dflash.model_executor.worker.speculator import StandIn
from vllm_dflash.model_executor.worker.summary import summary
from vllm_dflash.model_executor.worker.tally import Tally
from vllm_dflash.model_executor.worker.warm_up import compile_large_steps
from vllm_dflash.spec_decode.policy.plan import Limits

if TYPE_CHECKING or not emulator.enabled():
    from vllm.v1.worker.gpu_worker import Worker as Base
else:
    from vllm_dflash.emulator.worker import EmulatedWorker as Base

logger = init_logger(f"vllm.{__name__}")


class Worker(Base):
    model_runner: Runner

    def _make_model_runner(self) -> Runner:
        if has_connector(self.vllm_config):
            patches.name_drafter_for_nixl(public_drafter_name)
        return Runner(self.vllm_config, self.device)

    def _compile_or_warm_up_model(self) -> Any:
        compile_large_steps(self.model_runner)
        times = super()._compile_or_warm_up_model()
        if self.rank == 0:
            budget = None
            if not emulator.enabled():  # by default vLLM asks for the card, and takes what is free
                budget = min(self.requested_memory, self.init_snapshot.free_memory)
            logger.info("%s", summary(self.model_runner, times.num_kv_blocks, budget))
        return times

    def speculation_limits(self) -> Limits:
        """The scheduler's call before its first step."""
        return self.model_runner.limits

    def trees_for_grammars(self, forced: dict[str, list[int]]) -> dict[str, DraftTree]:
        """The scheduler's call in the middle of a step: see `CapturedRun.trees`."""
        return self.model_runner.trees_for_grammars(forced)

    def sleep(self, level: int = 1) -> None:
        """Level 2 would discard the drafter too, which a trainer seldom sends again."""
        kept = self.model_config.sleep_preserve_parameter_names
        if not any(pattern.startswith("draft.") for pattern in kept):
            self.model_config.sleep_preserve_parameter_names = [*kept, "draft.*"]
        super().sleep(level)
        self.model_runner.logits_block.made = False  # sleeping empties torch's cache

    def reload_weights(self, *args: Any, **kwargs: Any) -> None:
        super().reload_weights(*args, **kwargs)
        self._weights_changed()

    def finish_weight_update(self) -> None:
        super().finish_weight_update()
        self._weights_changed()

    @torch.inference_mode()
    def _weights_changed(self) -> None:
        if isinstance(speculator := self.model_runner.speculator, StandIn):
            for each in speculator.fp8_copies:
                each.refresh()
        if parts := self.model_runner.parts:
            parts.drafting.weights_changed()

    def speculation_summary(self) -> dict[str, Any]:
        """What has run since the last call. For `collective_rpc`."""
        tally = self.model_runner.tally
        self.model_runner.tally = Tally()
        return tally.summary()
