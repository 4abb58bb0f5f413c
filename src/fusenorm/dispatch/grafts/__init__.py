"""Eager's bits for a second derivative through a fused node, whose forward could not know that one would come.

A second derivative adds terms to the gradients of the tensors inside a call, which one node does not have. So a
backward with `create_graph=True` makes eager's nodes after the fact, as a graft beside the fused one. Autograd's edges
cannot be moved, so each later backward is steered: it runs the graft in the fused node's place.

    the call's readers -> fused node ..> handover -> eager's nodes -> entries -> the call's inputs
                                the first derivative's nodes --^

    graft       runs a call again, and gives each term of its inputs' gradients
    steering    a backward through grafts
    order       the order in which eager's nodes would run, which is the order of its sums
    numbering   makes the engine follow that order
    engine      the private names that this takes
"""
