"""Traffic for a real cluster or a simulated one, and what to make of the results."""
