"""Starts stock vLLM as a worker's engine, and uses its KV events and its NIXL connector."""
