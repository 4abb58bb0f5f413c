"""The loops that Inductor is given for the allow-list's operators.

In each file, `lowering_of` takes a node. If it returns a lowering, it has put the nodes that this takes in
`meta["tensors"]`.
"""
