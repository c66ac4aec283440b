"""What is known of torch's API without importing it. The tests check these against torch.

A name that is missing here costs only a dialect where the native ``Pipe`` would have done.
"""


def _words(text: str, prefix: str = "") -> frozenset[str]:
    return frozenset(prefix + word for word in text.split())


def _sized(text: str, prefix: str) -> frozenset[str]:
    return frozenset(f"{word}{n}d" for word in _words(text, prefix) for n in (1, 2, 3))


SEQUENTIAL = "torch.nn.Sequential"

#: Methods that return the module itself, or a tensor for a tensor.
RETURNS_SELF = _words("bfloat16 cpu cuda double eval float half isolate requires_grad_ to train")

TRANSPARENT_DECORATORS = _words("enable_grad inference_mode no_grad", "torch.")

#: Layers that return one tensor, whatever they are given.
TENSOR_LAYERS = _words(
    """CELU Dropout ELU Embedding EmbeddingBag Flatten GELU GLU GroupNorm Hardsigmoid Hardswish
    Hardtanh LayerNorm LazyLinear LeakyReLU Linear LocalResponseNorm LogSigmoid LogSoftmax Mish
    PReLU PixelShuffle ReLU ReLU6 SELU SiLU Sigmoid Softmax Softplus Softsign Tanh Transformer
    TransformerDecoder TransformerDecoderLayer TransformerEncoder TransformerEncoderLayer Unflatten
    Upsample ZeroPad2d""",
    "torch.nn.",
) | _sized(
    """AdaptiveAvgPool AvgPool BatchNorm ConstantPad Conv ConvTranspose Dropout InstanceNorm
    ReflectionPad ReplicationPad""",
    "torch.nn.",
)

#: Layers that return one tensor unless asked for indices, and the position of ``return_indices``.
POOLS = {
    **dict.fromkeys(_sized("MaxPool", "torch.nn."), 4),
    **dict.fromkeys(_sized("AdaptiveMaxPool", "torch.nn."), 1),
}

#: Layers that return a pair whose first item is a tensor, when they are given a tensor.
PAIR_LAYERS = _words("GRU LSTM MultiheadAttention RNN", "torch.nn.")

_OPERATIONS = """abs add bmm clamp clone cos div exp flatten log log_softmax masked_fill matmul
    mean mul permute pow relu reshape sigmoid sin softmax sqrt squeeze sub sum t tanh transpose
    unsqueeze"""

#: Methods of a tensor that return one tensor.
TENSOR_METHODS = _words(f"{_OPERATIONS} contiguous detach expand long repeat type_as view view_as")

#: Functions that return one tensor.
TENSOR_FUNCTIONS = (
    _words(f"{_OPERATIONS} cat einsum stack", "torch.")
    | _words(
        """dropout elu gelu interpolate layer_norm leaky_relu linear log_softmax normalize pad relu
        sigmoid silu softmax tanh""",
        "torch.nn.functional.",
    )
    | _sized("adaptive_avg_pool avg_pool conv", "torch.nn.functional.")
)
