"""Compares each fast path with plain torch when a worker starts, on its own device."""
