"""Runs a function of ours in a child process."""

import json
import sys
from typing import Any


def python_command(module: str, function: str, *arguments: Any) -> list[str]:
    """The arguments travel as JSON. The child imports from where this process does, not from the user's folder."""
    program = (
        f"import sys; sys.path[:] = sys.argv[2:]; import json; from {module} import {function}; "
        f"{function}(*json.loads(sys.argv[1]))"
    )
    return [sys.executable, "-c", program, json.dumps(arguments), *sys.path]
