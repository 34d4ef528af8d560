"""`vllm-dflash bench`: plain decoding, stock speculation and ours, measured in turns."""
