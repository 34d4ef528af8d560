import pytest

from tests.policy.world import TREES, Phase, World
from vllm_dflash.options import Options
from vllm_dflash.spec_decode.policy import make_policy
from vllm_dflash.spec_decode.policy.watch import AcceptanceWatch


@pytest.mark.parametrize("requests", [1, 64])
@pytest.mark.parametrize(
    ("accept", "copyable", "warnings"),
    [(0.003, 0, 1), (0.003, 0.1, 1), (0.2, 0, 0), (0.6, 0.1, 0), (0.6, 1, 0)],
)
def test_warns_once_of_a_useless_drafter_whatever_is_copied(requests, accept, copyable, warnings):
    policy, watch, said = make_policy(Options(policy="fixed"), TREES), AcceptanceWatch(), []
    policy.observe = lambda outcome: said.append(watch.observe(outcome))
    World(TREES).run(Phase(requests, 300, accept, copyable=copyable), policy=policy)
    assert sum(said) == warnings
    assert not any(said[:30])
