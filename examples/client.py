"""Stream an answer from examples/serve.sh: `python examples/client.py [QUESTION [BASE_URL]]`.

Nothing here is particular to the plugin: clients need no change.
"""

import os
import sys

from openai import OpenAI


def main(question="Why is the sky blue?", base_url="http://127.0.0.1:8000/v1"):
    client = OpenAI(base_url=base_url, api_key=os.environ.get("OPENAI_API_KEY", "unused"))
    chunks = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=[{"role": "user", "content": question}],
        temperature=0,
        max_tokens=48,
        stream=True,
    )
    for chunk in chunks:
        print(chunk.choices[0].delta.content or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main(*sys.argv[1:])
