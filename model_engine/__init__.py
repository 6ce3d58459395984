"""Models, kernels and the sampler, behind one call that runs a flat batch."""
