"""Seeded small programs: two layers, each followed by some steps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jkernels as jk
from tests import structured

LAST = ("NHWC", "HWIO", "NHWC")


def conv(x, w):
    groups = x.shape[-1] // w.shape[2]
    return lax.conv_general_dilated(
        x, w, (1, 1), "SAME", dimension_numbers=LAST, feature_group_count=groups
    )


def channels_first(x, w):
    y = lax.conv(x.transpose(0, 3, 1, 2), w.transpose(3, 2, 0, 1), (1, 1), "SAME")
    return y.transpose(0, 2, 3, 1)


def upsampled(x, w):
    y = lax.conv_transpose(x, w[:2, :2], (2, 2), "SAME")
    return y[:, 1 : 1 + x.shape[1], 2 : 2 + x.shape[2]]


def ours(x, w):
    """The float64 program is the reference, so it is all `lax`."""
    layer = conv if x.dtype == "float64" else functools.partial(jk.depthwise_conv, padding="SAME")
    return layer(x, w[:, :, :1])


@jax.custom_jvp
def with_a_linear_rule(x, w):
    return conv(x, w)


with_a_linear_rule.defjvp(lambda a, t: (conv(*a), conv(t[0], a[1]) + conv(a[0], t[1])))


@jax.custom_jvp
@functools.wraps(jax.nn.relu)
def straight_through(z):
    return jnp.maximum(z, 0)


straight_through.defjvps(lambda tangent, *_: tangent)


def normalised(z, row, old):
    """Its statistics are read twice."""
    mean, variance = z.mean((0, 1, 2), keepdims=True), z.var((0, 1, 2), keepdims=True)
    return ((z - mean) * lax.rsqrt(variance + 1) + mean) * row


LAYERS = [
    *[conv] * 3,
    channels_first,
    lambda x, w: conv(x, w[:, :, :1]),
    lambda x, w: conv(x, w[:1, :1]),
    lambda x, w: jax.vmap(lambda image: conv(image[None], w)[0])(x),
    upsampled,
    ours,
    with_a_linear_rule,
    lambda x, w: jax.linear_transpose(lambda a: conv(a, w), x)(x)[0],
    lambda x, w: jax.linear_transpose(lambda a: a + conv(a, w) / 3, x)(x)[0],
]
SMOOTH = [functools.partial(jax.nn.gelu, approximate=False), jax.nn.silu, jnp.tanh]
# Each takes z, a number for each channel, and an earlier value.
STEPS = [
    lambda z, row, old: z + row,
    lambda z, row, old: z - row,
    lambda z, row, old: row * z,
    lambda z, row, old: z / row,
    lambda z, row, old: (z - row) * row + row,
    lambda z, row, old: old + z,
    lambda z, row, old: z * old,
    lambda z, row, old: jnp.maximum(z, 0),
    lambda z, row, old: jnp.clip(z, -1, 2),
    lambda z, row, old: jax.nn.leaky_relu(z, 0.3),
    lambda z, row, old: jax.nn.relu(z),
    lambda z, row, old: jax.nn.relu6(z),
    lambda z, row, old: straight_through(z),
    lambda z, row, old: (y := z + row) * jax.nn.relu(y),
    normalised,
    *SMOOTH,
]
WRAPPERS = [
    *[lambda f: f] * 4,
    jax.jit,
    jax.jit,
    jax.checkpoint,
    lambda f: lambda *a: lax.cond(True, f, lambda z, *_: z, *a),
    lambda f: lambda z, *a: lax.scan(lambda z, _: (f(z, *a), None), z, length=1)[0],
]


def program(seed, noise=None):
    """A function of x, weights and rows that returns its last value and one before.

    `noise` is a flat array of small numbers. It stands for rounding: each element that a step reads
    or writes is changed by such a share of itself, and so is its derivative.
    """

    def f(x, w, rows):
        random, values, places = np.random.default_rng(seed), [x], iter(range(10**4))

        def pick(choices):
            return choices[random.integers(len(choices))]

        def error(a):
            start = next(places)
            return a * noise[start : start + a.size].reshape(a.shape)

        def rounded(a):
            return a if noise is None else a + error(a)

        for _ in range(2):
            values.append(pick(WRAPPERS)(pick(LAYERS))(rounded(values[-1]), rounded(w)))
            for _ in range(random.integers(5)):
                wrap, step, z = pick(WRAPPERS[:6]), pick(STEPS), rounded(values[-1])
                others = rounded(pick(rows)), rounded(pick(values))
                y = wrap(step)(z) if step in SMOOTH else wrap(step)(z, *others)
                # These find a small result as the difference of larger numbers.
                if noise is not None and step in (*SMOOTH, normalised):
                    means = sum(own.mean((0, 1, 2)) for own in (z, 2 * abs(z)))
                    y += error(z + means if step is normalised else z)
                values.append(y)
        return rounded(values[-1]), rounded(pick(values))

    return f


def arguments(seed, shape, x_kind="gaussian", w_kind="gaussian"):
    random, channels = np.random.default_rng(seed), shape[-1]
    x, w, rows = map(random.standard_normal, (shape, (3, 3, channels, channels), (3, channels)))
    x = structured.ACTIVATIONS[x_kind](random, x)
    w = structured.WEIGHTS[w_kind](random, w / np.sqrt(8 * channels))
    return tuple(np.float32(array) for array in (x, w, rows / 4 + np.sign(rows)))
