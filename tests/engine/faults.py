"""Checks for waste and damage that the output does not show."""

from unittest import mock

from tests.engine.cases import params
from tests.engine.steps import chain, following
from tests.support import generate, prompts, scheduler


def logprobs_are_for_the_output_alone(llm):
    from vllm_dflash.spec_decode.step import logprobs

    scoring = mock.patch.object(logprobs, "compute_topk_scores", wraps=logprobs.compute_topk_scores)
    asked = [params(max_tokens=4), *[params(max_tokens=4, logprobs=None)] * 2]
    with following(llm, chain(llm, width=2, copy=True)), scoring as score:
        generate(llm, prompts(3, 4, 5), asked)
    assert max(len(call.args[0]) for call in score.call_args_list) == 2


class Unwalkable(dict):
    def __iter__(self):
        raise AssertionError("a step's time would grow with the queue")

    keys = values = items = __iter__


def scheduling_never_walks_the_queue(llm):
    core = scheduler(llm)
    with mock.patch.object(core, "requests", Unwalkable(core.requests)):
        assert len(generate(llm, prompts(*[2] * 6), max_tokens=2, logprobs=None)) == 6
