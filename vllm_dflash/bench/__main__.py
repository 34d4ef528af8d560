import argparse
import sys

from vllm_dflash.bench import command

if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m vllm_dflash.bench", description=command.__doc__)
    command.add_arguments(parser)
    sys.exit(command.run(parser.parse_args()))
