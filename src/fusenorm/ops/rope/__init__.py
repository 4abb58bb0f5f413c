"""`norm_rope`: an optional norm of q or k, and then RoPE, in one kernel.

A program takes a tile of one token's heads, or all of them if the norm runs across heads. The norm sums in the same
orders as the row kernel, and shares its self-check. `by_axes` is a second operation on this kernel, for compact tables.
"""
