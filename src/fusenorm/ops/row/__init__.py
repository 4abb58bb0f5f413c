"""`gated_add`, `norm_modulate` and `add_norm_modulate`: one kernel, in which every part is optional.

A program holds a tile of rows in registers, so it reads memory once. Where the kernel cannot sum in PyTorch's order,
the "split" path runs PyTorch's norm between one launch for the add and one for the modulation.
"""
