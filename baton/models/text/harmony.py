"""gpt-oss's Harmony format, in which one reply is several messages, each on a channel.

A message is `<|start|>HEADER<|message|>BODY<|end|>`, and the prompt has begun the first one's header. The channel
`analysis` is thinking and `final` is the answer. `commentary` is a remark to the user, or a call if it has a recipient.
"""

import re

THINKING = "<|channel|>analysis<|message|>"
_HEADER = r"(?P<header>(?:(?!<\|message\|>).)*)"
_BODY = r"(?:<\|message\|>(?P<body>.*?)(?:(?P<end><\|end\|>|(?=<\|start\|>|<\|channel\|>))|\Z))?"
_MESSAGE = re.compile(_HEADER + _BODY, re.S)


def has_messages(reply: str) -> bool:
    return "<|message|>" in reply or reply.startswith("<|channel|>")


def with_marks(reply: str, opening: str, closing: str, remarks_are_thinking: bool) -> str:
    """The reply's text without headers, and with its thinking between two marks. A call keeps its header's words."""
    parts = []
    for message in _MESSAGE.finditer(reply):
        header = message["header"]
        body = message["body"] or ""
        has_ended = message["end"] is not None
        is_remark = "<|channel|>commentary" in header and has_ended
        if "to=" in header:
            parts.append(re.sub(r"<\|\w+\|>", "", header) + body)
        elif "<|channel|>analysis" in header or (is_remark and remarks_are_thinking):
            parts.append(opening + body + closing * has_ended)
        else:
            parts.append(body + "\n" * is_remark)
    return "".join(parts)
