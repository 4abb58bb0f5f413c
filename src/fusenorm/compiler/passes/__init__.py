"""Passes over a graph of ATen operators. `sequence` has their order, and `allow_list` what they may fuse."""
