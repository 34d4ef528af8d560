"""Results get shared and committed, so they should not show how this machine is laid out."""

import re
from collections.abc import Sequence

ABSOLUTE = re.compile(r"(?<![\w./<])(?:/[\w.@+~-]+){2,}")


def without_local_paths(text: str, typed: Sequence[str]) -> str:
    """Cut each absolute path that the user did not type to its place in a package, or its name."""
    kept = {path for argument in typed for path in ABSOLUTE.findall(argument)}

    def shorten(match: re.Match[str]) -> str:
        path = match[0]
        if path.rstrip(".") in kept:
            return path
        _, in_package, rest = path.rpartition("-packages/")
        return ".../" + (rest if in_package else path.rpartition("/")[2])

    return ABSOLUTE.sub(shorten, text)
