"""A chain of elementwise steps around sums over rows, in one pass. The compiler finds chains, and only it calls this.

A `program` says what to compute. `source` writes a Triton kernel for it, from the entries of `eager/elementwise.py` and
the row kernel's orders and tilings. Set the `fusenorm` logger to DEBUG to see each kernel that it writes.
"""
