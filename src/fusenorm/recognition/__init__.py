"""Whether a module computes the same as a given function.

The module's `forward` runs on small stand-in tensors, and `expressions` records its operations as a tree. Meanwhile
`surroundings` watches its Python code, with the help of `bytecode`, for all else that could steer it. `search` compares
the tree with each candidate's. The caller supplies the candidates, so nothing here knows what a norm is.
Under `torch.compile` the search runs on a replica of the module (`replica`). `modules` is the way in.
"""
