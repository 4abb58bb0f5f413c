"""A compiled call is one node of autograd's graph, where eager has many. This makes it give what those would.

    wiring          what eager's nodes look like, and what no single node can stand for
    last_step       one that saves its result keeps a node of its own
    terms           an input that is read several times gets each term of its gradient by itself
    layouts         the strides of an incoming gradient decide how PyTorch sums it, so code is compiled for them
    uses            what each block's backward has been seen to do. `watching` looks at the first, which is stock
    backward        one graph's code and its call: `backward_node` finds the node, and `rerun` hooks it
    user_hooks      where one node would call the user's hooks otherwise than eager's nodes do
    variants        a graph's code for each set of layouts

A forward cannot know what its backward will be asked. So the first is watched, and a later surprise is run eagerly.
"""
