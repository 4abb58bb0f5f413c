"""The replayed way: a module's whole call as a CUDA graph, with the blocks inside it and the code between them.

A replay skips the module's Python, so it is right only if that Python would do the same again, and nothing but launch
kernels. This needs no compiler. What cannot be shown is refused, and the modules inside then try for themselves.

    way         when a call is timed, observed, recorded, checked and replayed
    laps        whether it is worth trying, and keeping
    observing   one real call of the stock code: which functions it runs, and whether any reaches outside
    state       all that those functions can read. It must be the same after that call, and before every replay
    watching    telling that quickly, with `words` and `fields`
    operators   an extra run: whether a graph can hold its operators, and which tensors they read and write
    calls       arguments and results as flat lists
    pauses      a language model's cache and attention, which run between the pieces of a recording
    recording   the pieces, and the copies into them and out of them
    checking    comparing a replay with the stock code
    arena       their memory, which PyTorch takes back when it runs short
"""
