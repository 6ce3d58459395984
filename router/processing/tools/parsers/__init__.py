"""Parses tool calls out of a reply as it arrives. How the text is split makes no difference."""
