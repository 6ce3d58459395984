"""Quantized weights and KV: their formats, how they are read, and how they are made."""
