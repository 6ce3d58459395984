"""Stubs of the gRPC package kvrelay.v1, written by scripts/generate_stubs.py."""
