"""Finds the shape of cluster that suits some traffic, by estimates and then by simulation."""
