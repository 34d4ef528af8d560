"""The worlds and traffic that `auto` is judged on."""

from dataclasses import replace

from tests.policy.world import CHAINS, TREES, UNIFORM, Phase, World, experts

USELESS = 0.003
EAGLE = replace(CHAINS, block=False)
EAGLE_TREES = replace(TREES, block=False)
DELEGATED = replace(UNIFORM, delegated=True)
WINDOWED = replace(CHAINS, window=True)
NO_DRAFTER = replace(CHAINS, depth=0, max_draft_len=15, copy=True)


def sweep(**traffic):
    return [Phase(requests, **traffic) for requests in (1, 8, 32, 256, 1, 64)]


def shifts(requests):
    return [Phase(requests, 600, accept) for accept in (0.62, USELESS, 0.8, 0.3, 0.8)]


CHURN = [
    Phase(32, 200, prefills=0.4),
    Phase(1),
    Phase(8, prefills=0.12),
    Phase(32, prefills=0.4),
    Phase(128, prefills=0.9),
    Phase(256, prefills=0.97),
]

SCENARIOS = {
    "dense": (World(), sweep()),
    "eagle": (World(EAGLE), sweep()),
    "experts": (World(verify=experts), sweep()),
    "experts-trees": (World(EAGLE_TREES, experts), sweep()),
    "long-context": (World(), [Phase(n, context=c) for n in (8, 64) for c in (200, 16000)]),
    "trees": (World(TREES), sweep(copyable=0.1)),
    "eagle-trees": (World(EAGLE_TREES), sweep(copyable=0.1)),
    "churn": (World(), CHURN),
    "churn-trees": (World(TREES), CHURN),
    "churn-uniform": (World(UNIFORM), CHURN),
    "useless": (World(TREES), sweep(accept=USELESS)),
    "useless-eagle": (World(EAGLE_TREES), sweep(accept=USELESS)),
    "useless-but-copyable": (World(TREES), sweep(accept=USELESS, copyable=0.3)),
    "no-drafter": (World(NO_DRAFTER), sweep(copyable=0.3)),
    "shifts-1": (World(), shifts(1)),
    "shifts-1-eagle": (World(EAGLE_TREES), shifts(1)),
    "shifts-128": (World(EAGLE), shifts(128)),
    "uniform": (World(UNIFORM), sweep()),
    "uniform-experts": (World(UNIFORM, experts), sweep()),
    "lagged": (World(DELEGATED), sweep()),
    "lagged-captured": (World(replace(CHAINS, delegated=True, copy=True)), sweep(copyable=0.1)),
    "lagged-shifts": (World(replace(DELEGATED, block=False)), shifts(32)),
    "host-bound": (World(TREES, host_ms=7), sweep()),
    "host-bound-drafter": (World(drafter_host_ms=6), sweep(accept=0.3)),
    "waits-show": (World(UNIFORM, drafter_host_ms=6, waits_show=True), sweep(accept=0.3)),
    "sync": (World(TREES, host_ms=3, overlap=False), sweep()),
    "shared-card": (World(), [Phase(64), Phase(64, 40, slowdown=2), Phase(64, 600)]),
    "collapse": (World(WINDOWED), [Phase(n, context=7000, trained_to=384) for n in (1, 8)]),
    "needs-context": (World(WINDOWED), [Phase(n, context=7000, needs=4000) for n in (1, 8)]),
}
