"""Every built-in layer that draws no random numbers, with its options."""

import keras
import numpy as np
from keras import layers as L

from keras_models.harness import BACKEND, floats, ids

# name -> (a function that makes the function under test, its inputs)
CASES = {}
VECTOR, SEQUENCE, IMAGE, VOLUME = (6,), (7, 4), (7, 6, 4), (5, 4, 5, 2)
SPATIAL = {1: SEQUENCE, 2: IMAGE, 3: VOLUME}
TOKENS = ids(5, 6)
FIRST = {"data_format": "channels_first"}


def add(name, make, *inputs):
    assert name not in CASES, name
    CASES[name] = (make, inputs)


def each(name, shape, *option_sets, **common):
    """A case for each set of options. Older versions of Keras lack some layers."""
    for options in (option_sets or [{}]) if hasattr(L, name) else ():
        label = ",".join(f"{key}={value}" for key, value in options.items())
        add(f"{name}({label})", lambda o=options: getattr(L, name)(**common | o), shape)


def chain(*layers):
    def apply(x):
        for layer in layers:
            x = layer(x)
        return x

    return apply


def masked(*layers):
    return chain(L.Embedding(7, 4, mask_zero=True), *layers)


def listed(layer):
    return lambda *inputs: layer(list(inputs))


# Core
each("Dense", VECTOR, {}, {"use_bias": False, "activation": "relu"}, {"lora_rank": 2}, units=3)
add("Dense on sequences", lambda: L.Dense(3, "tanh"), SEQUENCE)
each("TernaryDense", VECTOR, units=3)
each(
    "EinsumDense",
    SEQUENCE,
    {"equation": "abc,cd->abd", "output_shape": (None, 3), "bias_axes": "d"},
    {"equation": "...c,cde->...de", "output_shape": (2, 3), "activation": "gelu"},
)
each("Embedding", TOKENS, {}, {"mask_zero": True}, input_dim=7, output_dim=3)
add("Embedding of floats", lambda: lambda x: L.Embedding(7, 3)(x * 1.0), TOKENS)
if hasattr(L, "ReversibleEmbedding"):

    def there_and_back(**options):
        layer = L.ReversibleEmbedding(7, 3, **options)
        return lambda x: layer(layer(x), reverse=True)

    add("ReversibleEmbedding", there_and_back, TOKENS)
    add("ReversibleEmbedding untied", lambda: there_and_back(tie_weights=False), TOKENS)
each("Identity", VECTOR)
add("Lambda", lambda: L.Lambda(lambda x, k: x[:, ::2] ** 2 * k, arguments={"k": 3}), VECTOR)
add(
    "Masking",
    lambda: lambda x, t: L.GRU(3)(L.Masking()(x * keras.ops.cast(t[..., None] > 0, "float32"))),
    (6, 4),
    TOKENS,
)
each("ActivityRegularization", VECTOR, {"l1": 0.1, "l2": 0.05})

# Activations
NEED_MORE = ("get", "serialize", "deserialize", "threshold", "glu")
for activation in sorted(vars(keras.activations)):
    if activation[0] != "_" and activation not in NEED_MORE:
        each("Activation", VECTOR, {"activation": activation})
each("ELU", VECTOR, {"alpha": 0.7})
each("LeakyReLU", VECTOR, {}, {"negative_slope": 0.1})
each("PReLU", IMAGE, {}, {"shared_axes": [1, 2]})
each(
    "ReLU", VECTOR, {}, {"max_value": 6}, {"max_value": 1, "negative_slope": 0.1, "threshold": 0.2}
)
each("Softmax", IMAGE, {}, {"axis": 1}, {"axis": (1, 2)})
add("Softmax masked", lambda: lambda x, t: L.Softmax()(x, mask=t > 0) * 2, VECTOR, TOKENS)

# Convolutions and pooling
for rank, shape in SPATIAL.items():
    windows = [
        {},
        {"padding": "same", "strides": 2},
        {"padding": "same", "dilation_rate": 2, "use_bias": False},
        {"kernel_size": 1, "strides": 2},
        FIRST,
    ]
    each(f"Conv{rank}D", shape, *windows, {"groups": 2}, filters=4, kernel_size=2)
    extra = [
        {"strides": 3},
        {"strides": 2, "output_padding": 1, "padding": "same", "kernel_size": 3},
    ]
    # On a CPU, TensorFlow has no kernel for some of them.
    lacking = [FIRST, windows[2]] if BACKEND == "tensorflow" else []
    usable = [options for options in windows if options not in lacking]
    each(f"Conv{rank}DTranspose", shape, *usable, *extra, filters=3, kernel_size=2)
    if rank < 3:
        wider = {"depth_multiplier": 2}
        each(f"DepthwiseConv{rank}D", shape, *windows, wider, kernel_size=3)
        each(f"SeparableConv{rank}D", shape, *windows, wider, filters=3, kernel_size=3)
    for kind in ("Max", "Average"):
        overlapping = {"pool_size": 3, "strides": 2, "padding": "same"}
        each(
            f"{kind}Pooling{rank}D", shape, {}, overlapping, {"padding": "same"}, FIRST, pool_size=2
        )
        each(f"Global{kind}Pooling{rank}D", shape, {}, {"keepdims": True, **FIRST})
        each(f"Adaptive{kind}Pooling{rank}D", shape, {}, FIRST, output_size=2)
    each(f"Cropping{rank}D", shape, {"cropping": 1})
    each(f"ZeroPadding{rank}D", shape, {"padding": 1}, {"padding": 2, **FIRST})
    each(f"UpSampling{rank}D", shape)
each("Conv1D", SEQUENCE, {"padding": "causal", "dilation_rate": 2}, filters=3, kernel_size=3)
each("Conv2D", IMAGE, {"kernel_size": (3, 2), "strides": (1, 2), "activation": "relu"}, filters=3)
each("Cropping2D", IMAGE, {"cropping": ((0, 2), (1, 0)), **FIRST})
each("ZeroPadding2D", IMAGE, {"padding": ((0, 2), (1, 0))})
each("UpSampling2D", IMAGE, {"size": (2, 3), "interpolation": "bilinear"}, FIRST)
add("GlobalAveragePooling1D masked", lambda: masked(L.GlobalAveragePooling1D()), TOKENS)

# Normalisation
each(
    "BatchNormalization",
    IMAGE,
    {},
    {"axis": 1, "momentum": 0.6, "epsilon": 0.1},
    {"center": False, "scale": False},
    {"trainable": False},
)
add("BatchNormalization masked", lambda: masked(L.BatchNormalization(momentum=0.5)), TOKENS)
add("BatchNormalization shared", lambda: chain(*[L.BatchNormalization(momentum=0.5)] * 2), SEQUENCE)
each("LayerNormalization", IMAGE, {}, {"axis": (1, 3)}, {"center": False, "scale": False})
each("GroupNormalization", IMAGE, {"groups": 2}, {"groups": -1, "axis": 2, "center": False})
each("RMSNormalization", SEQUENCE)
each("UnitNormalization", SEQUENCE, {}, {"axis": (1, 2)})

# Reshaping and merging
each("Flatten", IMAGE, {}, FIRST)
each("Permute", IMAGE, {"dims": (3, 1, 2)})
each("RepeatVector", VECTOR, {"n": 3})
each("Reshape", IMAGE, {"target_shape": (-1, 8)})
for name in ("Add", "Average", "Maximum", "Minimum", "Multiply", "Subtract", "Concatenate"):
    add(name, lambda name=name: listed(getattr(L, name)()), SEQUENCE, SEQUENCE)
add("Add broadcast", lambda: listed(L.Add()), SEQUENCE, (1, 4), SEQUENCE)
for name in ("Add", "Multiply", "Concatenate"):
    add(
        f"{name} masked",
        lambda name=name: lambda a, b: L.LSTM(2)(getattr(L, name)()([masked()(a), masked()(b)])),
        TOKENS,
        ids(5, 6, seed=1),
    )
add("Dot", lambda: listed(L.Dot(axes=(1, 2))), (3, 4), (5, 3))
add("Dot normalized", lambda: listed(L.Dot(axes=-1, normalize=True)), VECTOR, VECTOR)

# Recurrent layers
for name in ("LSTM", "GRU", "SimpleRNN"):
    kind, cell = getattr(L, name), getattr(L, f"{name}Cell")
    each(
        name,
        SEQUENCE,
        {},
        {"return_sequences": True, "return_state": True, "go_backwards": True},
        {"use_bias": False, "activation": "softsign", "unroll": True},
        units=3,
    )
    for options in (
        {},
        {"return_sequences": True, "return_state": True},
        {"return_sequences": True, "go_backwards": True, "zero_output_for_mask": True},
    ):
        add(f"{name} masked {options}", lambda k=kind, o=options: masked(k(3, **o)), TOKENS)
    count = 2 if name == "LSTM" else 1
    add(
        f"{name} with a state",
        lambda k=kind, n=count: lambda x, h: k(3)(x, initial_state=[h, h * 2][:n]),
        SEQUENCE,
        (3,),
    )
    add(
        f"{name} masked, with a state",
        lambda k=kind, n=count: (
            lambda t, h: k(3, return_sequences=True)(masked()(t), initial_state=[h, h * 2][:n])
        ),
        TOKENS,
        (3,),
    )
    add(f"RNN of {name}Cell", lambda c=cell: L.RNN(c(3), return_sequences=True), SEQUENCE)
    # So rare that nothing is dropped, but the layer takes its path for dropout.
    each(name, SEQUENCE, {"dropout": 1e-9, "recurrent_dropout": 1e-9}, units=3)
each(
    "GRU",
    SEQUENCE,
    {"reset_after": False},
    {"reset_after": False, "recurrent_dropout": 1e-9, "go_backwards": True},
    {"recurrent_activation": "hard_sigmoid"},
    units=3,
)
add("LSTM masked, with dropout", lambda: masked(L.LSTM(3, recurrent_dropout=1e-9)), TOKENS)
add("StackedRNNCells", lambda: L.RNN([L.LSTMCell(3), L.GRUCell(2)]), SEQUENCE)
add(
    "StackedRNNCells masked",
    lambda: masked(L.RNN([L.LSTMCell(3), L.LSTMCell(2)], return_sequences=True)),
    TOKENS,
)
for mode in ("concat", "sum", "mul", "ave", None):
    add(
        f"Bidirectional {mode}",
        lambda mode=mode: L.Bidirectional(L.LSTM(3, return_sequences=True), merge_mode=mode),
        SEQUENCE,
    )
add(
    "Bidirectional masked and stacked",
    lambda: masked(
        L.Bidirectional(L.GRU(3, return_sequences=True)),
        L.Bidirectional(L.LSTM(2, return_state=True)),
    ),
    TOKENS,
)
add(
    "Bidirectional of two kinds",
    lambda: L.Bidirectional(L.GRU(3), backward_layer=L.SimpleRNN(2, go_backwards=True)),
    SEQUENCE,
)
each("ConvLSTM1D", (3, 5, 2), {}, {"go_backwards": True, "strides": 2}, filters=2, kernel_size=2)
each(
    "ConvLSTM2D",
    (3, 4, 4, 2),
    {"padding": "same", "return_sequences": True},
    filters=2,
    kernel_size=3,
)
each("ConvLSTM3D", (2, 3, 3, 3, 1), filters=2, kernel_size=2)
add("TimeDistributed Dense", lambda: masked(L.TimeDistributed(L.Dense(3))), TOKENS)
add("TimeDistributed Conv1D", lambda: L.TimeDistributed(L.Conv1D(2, 3)), IMAGE)
add("TimeDistributed GRU", lambda: L.TimeDistributed(L.GRU(2)), (3, 4, 2))
add("TimeDistributed BatchNormalization", lambda: L.TimeDistributed(L.BatchNormalization()), IMAGE)

# Attention
for name, options in (
    ("Attention", {}),
    ("Attention", {"use_scale": True, "score_mode": "concat"}),
    ("AdditiveAttention", {}),
):
    add(f"{name} {options}", lambda n=name, o=options: listed(getattr(L, n)(**o)), (3, 4), SEQUENCE)
add(
    "Attention masked and causal",
    lambda: masked(lambda x: L.Attention()([x, x], use_causal_mask=True)),
    TOKENS,
)
for name, make in (
    ("MultiHeadAttention", lambda: L.MultiHeadAttention(2, 3)),
    ("GroupedQueryAttention", lambda: L.GroupQueryAttention(3, 4, 2)),
):
    add(name, make, (3, 4), SEQUENCE)
    add(
        f"{name} with scores",
        lambda make=make: lambda x: make()(x, x, return_attention_scores=True),
        SEQUENCE,
    )
    add(
        f"{name} masked and causal",
        lambda make=make: masked(lambda x: make()(x, x, use_causal_mask=True)),
        TOKENS + np.eye(1, 6, dtype="int32") * (TOKENS == 0),
    )
add(
    "MultiHeadAttention over an image",
    lambda: lambda x: L.MultiHeadAttention(2, 2, 3, output_shape=5, attention_axes=(1, 2))(x, x),
    (3, 2, 4),
)


# Preprocessing
def adapted(**options):
    layer = L.Normalization(**options)
    layer.adapt(floats(20, *VECTOR) * 2 + 1)
    return layer


add("Normalization adapted", adapted, VECTOR)
each("Normalization", VECTOR, {"axis": None, "mean": 0.5, "variance": 2.0, "invert": True})
each("Rescaling", IMAGE, {"scale": 0.5, "offset": 1.0})
each(
    "Resizing",
    IMAGE,
    {},
    {"interpolation": "nearest"},
    {"interpolation": "bicubic", "crop_to_aspect_ratio": True},
    FIRST,
    height=4,
    width=9,
)
each("CenterCrop", IMAGE, {"height": 4, "width": 3}, {"height": 9, "width": 9})
each(
    "CategoryEncoding",
    TOKENS,
    {"output_mode": "one_hot"},
    {"output_mode": "multi_hot"},
    {"output_mode": "count"},
    num_tokens=7,
)
each("Discretization", VECTOR, {}, {"output_mode": "one_hot"}, bin_boundaries=[-0.5, 0.1, 1.0])
each("AutoContrast", IMAGE, {"value_range": (-3, 3)})
add("Pipeline", lambda: L.Pipeline([L.Rescaling(2.0), L.CenterCrop(3, 3)]), IMAGE)
each("STFTSpectrogram", (32, 1), {"mode": "psd"}, frame_length=8, frame_step=4, fft_length=8)
