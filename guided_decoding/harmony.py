"""Harmony, gpt-oss's format, in which a reply is a series of messages that each have a header.

A message is `<|start|>assistant<|channel|>final<|message|>Hello<|end|>`. The prompt has the first
message's `<|start|>assistant`, and the last message ends with `<|return|>` or `<|call|>`.
"""

import re
from typing import NamedTuple

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
END, RETURN, CALL = "<|end|>", "<|return|>", "<|call|>"
TAGS = (START, CHANNEL, CONSTRAIN, MESSAGE, END, RETURN, CALL)
ANALYSIS, COMMENTARY, FINAL = "analysis", "commentary", "final"
NAMESPACE = "functions."  # of the caller's tools
MAX_HEADER = 256  # characters, which is room for the longest name of a tool

_CHANNEL = re.compile(rf"{re.escape(CHANNEL)}\s*(\w+)")
_RECIPIENT = re.compile(r"to=([^\s<]+)")


class HarmonyHeader(NamedTuple):
    channel: str
    recipient: str  # It may come before or after the channel, and only a tool call has one.

    @classmethod
    def parse(cls, text: str) -> "HarmonyHeader":
        channel, recipient = _CHANNEL.search(text), _RECIPIENT.search(text)
        return cls(channel[1] if channel else "", recipient[1] if recipient else "")

    @property
    def is_thinking(self) -> bool:
        return self.channel == ANALYSIS and not self.recipient
