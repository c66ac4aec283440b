"""``offload=True``: the blocks' frozen weights stay in host memory, and visit a GPU in turn.

Each block is a stage, and takes all micro-batches before its GPU goes on to the next one. The
weights of that one arrive meanwhile::

    GPU 0   copies    0 │ 2       │ 4       │
            computes    │ 0 0 0 0 │ 2 2 2 2 │ 4 4 4 4
    GPU 1   copies    1   │ 3       │ 5       │
            computes      │ 1 1 1 1 │ 3 3 3 3 │ 5 5 5 5

``weights`` says which tensors are offloaded, and ``copies`` puts one block's on a GPU. ``streamer``
decides when, and ``saving`` keeps autograd from holding on to them.
"""
