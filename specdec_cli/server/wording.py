"""Messages are written for the command line. This rewords one for a client of the server."""

import re

_FIELDS = {
    r"--temp (\S*\d)": r'"temperature": \1',
    '^"temp" must': '"temperature" must',
    "--reasoning off": '"reasoning_effort": "none"',
    r"(?<!\S)-n\b": '"max_tokens"',
    r"--stop\b": '"stop"',
    r", or use generate --raw": "",
    r"Pass --raw, or ": "Use /v1/completions, or pass ",
    r"(?<=\s)(-c \d+|-c|--chat-template-file)\b": r"the server's \1",
    r"(?<!\S)\S*[/\\](?=[^\s/\\]+\.(?:gguf|jinja)\b)": "",  # A folder's name is not the client's business.
}


def in_fields(message: str) -> str:
    for pattern, replacement in _FIELDS.items():
        message = re.sub(pattern, replacement, message)
    return message
