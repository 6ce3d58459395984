"""Serve language models on Ray, with prefill and decode disaggregated."""
