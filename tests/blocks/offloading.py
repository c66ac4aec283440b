"""What the tests of ``offload=True`` share, on the CPU and on GPUs."""

import copy

from pipe_adapter import apply_pipeline, find_blocks


def mostly_frozen(model):
    """Freeze all matrices but one in the first block, so that backward goes through all blocks."""
    first = model.get_submodule(find_blocks(model)[0])
    trained = next(weight for weight in first.parameters() if weight.dim() > 1)
    for weight in model.parameters():
        weight.requires_grad_(weight.dim() == 1 or weight is trained)
    return model


def offloaded(model, devices, **options):
    """``model`` with ``offload=True``, and a plain copy of it."""
    plain = copy.deepcopy(model)
    return apply_pipeline(model, devices=devices, offload=True, **{"chunks": 4} | options), plain


def frozen_block_weights(model):
    blocks = map(model.get_submodule, find_blocks(model))
    return [weight for block in blocks for weight in block.parameters() if not weight.requires_grad]


def assert_at_rest(model):
    """The blocks' frozen weights are in pinned memory, and all other weights on GPUs."""
    frozen = set(frozen_block_weights(model))
    assert frozen and all(weight.is_cpu and weight.is_pinned() for weight in frozen)
    assert not any(weight.is_cpu for weight in set(model.parameters()) - frozen)
