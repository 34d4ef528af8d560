"""Sleep while a trainer has the GPU, and wake with its weights. This needs a GPU:

python examples/rl.py [TARGET [CHECKPOINT...]]

Each checkpoint stands for one round of training. With none, the target's own weights are reloaded.
"""

import sys

from vllm import LLM, SamplingParams


def update(llm, checkpoint):
    llm.sleep(level=2)  # drops the target's weights and the cache; the drafter waits on the host
    # A trainer would use the GPU here, and write the checkpoint.
    llm.wake_up(tags=["weights"])
    llm.collective_rpc("reload_weights", kwargs={"weights_path": checkpoint})
    llm.wake_up(tags=["kv_cache"])


def main(target="Qwen/Qwen3-4B", *checkpoints):
    speculation = {"method": "dflash_adaptive"}
    llm = LLM(target, speculative_config=speculation, enable_sleep_mode=True, max_model_len=512)
    chat = [{"role": "user", "content": "Why is the sky blue?"}]
    for checkpoint in checkpoints or [target]:
        update(llm, checkpoint)
        (rollouts,) = llm.chat(chat, SamplingParams(n=2, temperature=1, max_tokens=48))
        for rollout in rollouts.outputs:
            print(f"\n> {checkpoint}\n{rollout.text}")


if __name__ == "__main__":
    main(*sys.argv[1:])
