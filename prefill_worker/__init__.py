"""The prefill role: compute prompts in waves and stage their blocks for decode."""
