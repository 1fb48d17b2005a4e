"""Convolution, pooling, recurrence and attention in NumPy, as loops over their definitions."""

import math

import numpy as np

from ops.references import sigmoid


def _each(value, rank):
    return [int(n) for n in np.broadcast_to(value, rank)]


def _pads(padding, x, window, strides, dilations):
    if not isinstance(padding, str):
        items = [padding] * len(window) if isinstance(padding, int) else padding
        return [_each(item, 2) for item in items]
    pads = []
    for size, n, stride, dilation in zip(x.shape[1:-1], window, strides, dilations, strict=True):
        reach = (n - 1) * dilation
        needed = max((math.ceil(size / stride) - 1) * stride + reach + 1 - size, 0)
        half = needed // 2
        pads.append({"valid": (0, 0), "causal": (reach, 0), "same": (half, needed - half)}[padding])
    return pads


def _under(tap, counts, strides, dilations):
    """The index of the pixels that one element of the window meets."""
    axes = zip(tap, counts, strides, dilations, strict=True)
    return (slice(None), *[slice(t * d, t * d + (n - 1) * s + 1, s) for t, n, s, d in axes])


def _taps(x, window, strides, padding, dilations, fill):
    """An array (taps, batch, *windows, channels)."""
    window, strides, dilations = (_each(v, x.ndim - 2) for v in (window, strides, dilations))
    pads = _pads(padding, x, window, strides, dilations)
    x = np.pad(x, [(0, 0), *pads, (0, 0)], constant_values=fill)
    axes = zip(x.shape[1:-1], window, strides, dilations, strict=True)
    counts = [len(range(0, size - (n - 1) * d, s)) for size, n, s, d in axes]
    return np.stack([x[_under(tap, counts, strides, dilations)] for tap in np.ndindex(*window)])


def conv(x, kernel, bias=0.0, strides=1, padding="valid", dilations=1, groups=1):
    taps = _taps(x, kernel.shape[:-2], strides, padding, dilations, 0)
    matrices = kernel.reshape(len(taps), *kernel.shape[-2:])
    pairs = zip(np.split(taps, groups, -1), np.split(matrices, groups, -1), strict=True)
    return np.concatenate([np.tensordot(a, w, ((0, -1), (0, 1))) for a, w in pairs], -1) + bias


def depthwise_conv(x, kernel, bias=0.0, **options):
    channels = [conv(x[..., [c]], kernel[..., [c], :], **options) for c in range(x.shape[-1])]
    return np.concatenate(channels, -1) + bias


def conv_transpose(
    x, kernel, bias=0.0, strides=1, padding="valid", output_padding=0, dilations=1, groups=1
):
    rank, window, counts = x.ndim - 2, kernel.shape[:-2], x.shape[1:-1]
    strides, dilations, extra = (_each(v, rank) for v in (strides, dilations, output_padding))
    axes = zip(counts, window, strides, dilations, strict=True)
    sizes = [(n - 1) * s + (k - 1) * d + 1 for n, k, s, d in axes]
    y = np.zeros((len(x), *sizes, kernel.shape[-2] * groups))
    for tap in np.ndindex(*window):
        pairs = zip(np.split(x, groups, -1), np.split(kernel[tap], groups, -1), strict=True)
        y[_under(tap, counts, strides, dilations)] += np.concatenate(
            [a @ w.T for a, w in pairs], -1
        )
    same = np.multiply(counts, strides)
    pads = _pads(padding, np.empty((0, *same, 0)), window, strides, dilations)
    for axis, (before, after) in enumerate(pads):
        full = y.shape[axis + 1]
        end = before + same[axis] if padding == "same" else full - after
        positions = np.arange(before, end + extra[axis])
        inside = (positions >= 0) & (positions < full)
        y = y.take(positions, axis + 1, mode="clip") * inside.reshape(-1, *[1] * (rank - axis))
    return y + bias


def max_pool(x, window, strides=None, padding="valid", dilations=1):
    return _taps(x, window, strides or window, padding, dilations, -np.inf).max(0)


def avg_pool(x, window, strides=None, padding="valid", count_padding=False):
    counted = _taps(np.ones_like(x), window, strides or window, padding, 1, count_padding)
    return _taps(x, window, strides or window, padding, 1, 0).sum(0) / counted.sum(0)


def _along_each_axis(x, size, pixel):
    """`pixel(lines, i, count)` gives the new pixel `i` of `count` from the old ones."""
    for axis, count in enumerate(_each(size, x.ndim - 2), 1):
        x = np.stack([pixel(np.moveaxis(x, axis, 0), i, count) for i in range(count)], axis)
    return x


def _share(lines, i, count):
    return lines[math.floor(i * len(lines) / count) : math.ceil((i + 1) * len(lines) / count)]


def adaptive_avg_pool(x, size):
    return _along_each_axis(x, size, lambda *place: _share(*place).mean(0))


def adaptive_max_pool(x, size):
    return _along_each_axis(x, size, lambda *place: _share(*place).max(0))


def resize(x, size, method="nearest", align_corners=False):
    def pixel(lines, i, count):
        n = len(lines)
        if method != "bilinear":
            return lines[int((i + 0.5 * (method == "nearest-exact")) * n / count)]
        place = i * (n - 1) / max(count - 1, 1) if align_corners else (i + 0.5) * n / count - 0.5
        tent = np.maximum(1 - np.abs(np.arange(n) - place), 0)
        return np.tensordot(tent / tent.sum(), lines, 1)

    return _along_each_axis(x, size, pixel)


def rms_norm(x, scale=None, axis=-1, epsilon=1e-6):
    y = x / np.sqrt((x**2).mean(axis, keepdims=True) + epsilon)
    others = tuple(np.delete(np.arange(x.ndim), axis))
    return y if scale is None else y * np.expand_dims(scale, others)


def group_norm(x, scale=1.0, offset=0.0, groups=None, axis=-1, epsilon=1e-5):
    x = np.moveaxis(x, axis, -1)
    examples = [
        np.concatenate([(g - g.mean()) / np.sqrt(g.var() + epsilon) for g in parts], -1)
        for parts in (np.split(example, groups, -1) for example in x)
    ]
    return np.moveaxis(np.stack(examples) * scale + offset, -1, axis)


def _unrolled(step, x, state, mask=None, zero_output_for_mask=False, reverse=False):
    """One example at a time."""
    state = [part.copy() for part in state]
    outputs = np.zeros((*x.shape[:2], state[0].shape[1]))
    for row in range(len(x)):
        output = 0.0
        for t in range(x.shape[1])[:: -1 if reverse else 1]:
            if mask is None or mask[row, t]:
                new = step(x[row, t], *[part[row] for part in state])
                for part, value in zip(state, new, strict=True):
                    part[row] = value
                output = new[0]
            elif zero_output_for_mask:
                output = 0.0
            outputs[row, t] = output
    return outputs, state


def _or_zeros(state, x, recurrent):
    return np.zeros((len(x), len(recurrent))) if state is None else state


def lstm(
    x,
    kernel,
    recurrent,
    bias=0.0,
    initial_state=(None, None),
    activation=np.tanh,
    recurrent_activation=sigmoid,
    **options,
):
    def step(x, h, c):
        i, f, g, o = np.split(x @ kernel + h @ recurrent + bias, 4)
        c = recurrent_activation(f) * c + recurrent_activation(i) * activation(g)
        return recurrent_activation(o) * activation(c), c

    return _unrolled(step, x, [_or_zeros(part, x, recurrent) for part in initial_state], **options)


def gru(
    x,
    kernel,
    recurrent,
    bias=None,
    reset_after=True,
    initial_state=None,
    activation=np.tanh,
    recurrent_activation=sigmoid,
    **options,
):
    biases = np.zeros((2, kernel.shape[1]))
    if bias is not None:
        biases[: bias.ndim] = bias

    def step(x, h):
        xz, xr, xn = np.split(x @ kernel + biases[0], 3)
        hz, hr, hn = np.split(h @ recurrent + biases[1], 3)
        z, r = recurrent_activation(xz + hz), recurrent_activation(xr + hr)
        n = activation(xn + (r * hn if reset_after else np.split((r * h) @ recurrent, 3)[2]))
        return (n + z * (h - n),)

    return _unrolled(step, x, [_or_zeros(initial_state, x, recurrent)], **options)


def simple_rnn(x, kernel, recurrent, bias=0.0, initial_state=None, activation=np.tanh, **options):
    def step(x, h):
        return (activation(x @ kernel + h @ recurrent + bias),)

    return _unrolled(step, x, [_or_zeros(initial_state, x, recurrent)], **options)


def bidirectional(layer, x, forward, backward, merge_mode="concat", initial_state=None, mask=None):
    run = globals()[layer.__name__]
    states = [{"initial_state": state} for state in initial_state] if initial_state else [{}, {}]
    mask = np.ones(x.shape[:2], bool) if mask is None else mask
    a, last = run(x, *forward, mask=mask, **states[0])
    b, first = run(x[:, ::-1], *backward, mask=mask[:, ::-1], **states[1])
    a, b = a * mask[..., None], b[:, ::-1] * mask[..., None]
    merged = {"concat": np.dstack([a, b]), "sum": a + b, "mul": a * b, "ave": (a + b) / 2}
    return merged.get(merge_mode, (a, b)), last, first


def dot_product_attention(
    query, key, value, mask=True, bias=0.0, causal=False, scale=None, return_weights=False
):
    serving = np.arange(query.shape[-2]) * key.shape[-2] // query.shape[-2]
    key, value = key[..., serving, :], value[..., serving, :]
    scale = query.shape[-1] ** -0.5 if scale is None else scale
    weights = np.exp(np.einsum("...qhd,...khd->...hqk", query, key) * scale + bias) * mask
    weights = np.tril(weights) if causal else weights
    totals = weights.sum(-1, keepdims=True)
    weights = weights / np.where(totals > 0, totals, 1)
    result = np.einsum("...hqk,...khd->...qhd", weights, value)
    return (result, weights) if return_weights else result


def multi_head_attention(
    query, key, value, kernels, biases=(0, 0, 0, 0), return_weights=False, **options
):
    for name in ("mask", "bias"):
        if np.ndim(options.get(name)) == query.ndim:
            options[name] = options[name][..., None, :, :]
    inputs = zip((query, key, value), kernels, biases, strict=False)
    heads = [np.einsum("...f,fhd->...hd", x, kernel) + bias for x, kernel, bias in inputs]
    attended, weights = dot_product_attention(*heads, return_weights=True, **options)
    result = np.einsum("...hd,hdo->...o", attended, kernels[3]) + biases[3]
    return (result, weights) if return_weights else result


def scan(f, init, xs=None, length=None, reverse=False):
    """For a flat `xs` and `y`."""
    carry, ys = init, {}
    for i in range(len(xs) if length is None else length)[:: -1 if reverse else 1]:
        carry, ys[i] = f(carry, None if xs is None else xs[i])
    return carry, np.stack([ys[i] for i in sorted(ys)])
