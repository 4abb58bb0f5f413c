"""A compiled call is one node of autograd's graph, where eager has many. This makes it give what those would.

wiring          what eager's nodes look like, and what no single node can stand for
terms           an input that is read several times gets each term of its gradient by itself
layouts         the strides of an incoming gradient decide how PyTorch sums it, so code is compiled for them
uses            what each block's backward has been seen to do
backward        one graph's code and its call: `backward_node` finds the node, and `unused` and `rerun` hook it
variants        a graph's code for each set of layouts
"""
