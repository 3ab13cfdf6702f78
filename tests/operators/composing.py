"""Random graphs, composed of the examples, held against TensorFlow.

A chain of operators can be ill-conditioned, as 1 / (x - mean(x)) is. So TensorFlow also runs each graph with noise of
about a hundred roundings after every step. A value may differ by a few times what that noise moves it, and one that the
noise changes outright is not compared. Noise breaks ties but makes none, so one more run rounds every step coarsely:
TensorFlow's 1 / 2 is not quite 0.5 on some processors. These runs do without TensorFlow's optimiser, so a value that
depends on it, as not(NaN > 0) does, is not compared either.
"""

import sys
from collections import Counter

import numpy as np
import tensorflow as tf

from agent.builder.exports.table import EXPORTERS
from agent.builder.operators.lowering.table import LOWERINGS
from agent.builder.operators.table import TABLES
from model_contracts.acceptance import magnitude
from model_contracts.errors import ContractError
from tests.operators import values
from tests.operators.examples import CANCELLING, EXAMPLES, KINDS, SHAPE, kinds_of
from tests.operators.rows import CANCELLED, SUMMED, UNSETTLED, specs_of
from tests.operators.trial import Reference, difference, is_excused

_INPUTS = ("x", "y", "i")
_NOISE = 1e-5
# Zero stands for the run that rounds. The two weakest leave zeros as they are.
_SIGNS = (1, -1, 0.3, -0.3, 0.1, -0.1, 0)
# Their rounding does not shrink with the result. Mfcc's terms for silence cancel to nothing in TensorFlow's float64,
# and ONNX Runtime's sigmoid is good to 1e-7 as a gate.
_HELD_TO_LARGEST = ("Mfcc", "+swish")


def _operand(kind, pool, whole, random):
    """The latest result is the likeliest, so that chains grow long."""
    x = pool[-1] if random.random() < 0.6 else pool[random.integers(len(pool))]
    dtype = KINDS[kind][0]
    if dtype == tf.bool:
        return x > 0.25
    return x if dtype == tf.float32 else tf.cast(whole, dtype)


def _fitted(y, like):
    """Any result as floats of the usual shape."""
    y = tf.cast(y, tf.float32)
    if y.shape.rank == 4 and y.shape == like.shape:
        return y
    count = tf.size(like)
    return tf.reshape(tf.concat([tf.reshape(y, [-1]), tf.fill([count], 0.5)], 0)[:count], [-1, *SHAPE[1:]])


def _noisy(y, noise, name, seed):
    random = np.random.default_rng(seed)
    shape = (2, *SHAPE[1:])
    # A sum can cancel one pattern by chance, so the weak runs have another than the strong ones.
    patterns = [np.float32(random.choice([-1, 1], shape) * random.uniform(0.5, 1.5, shape) * _NOISE) for _ in range(2)]
    pattern = tf.where(tf.abs(noise) < 1, patterns[1], patterns[0])
    largest = tf.reduce_max(tf.where(tf.math.is_finite(y), tf.abs(y), 0))
    # A zero that moves can change a later step outright, and so hide a tie that follows.
    stays = tf.equal(y, 0) & (tf.abs(noise) < 0.2)
    moved = y + noise * (pattern[0] * y + tf.where(stays, 0.0, pattern[1] * largest / 30))
    moved += noise * pattern[1] / 30 * (name in CANCELLING)
    rounded = tf.bitcast((tf.bitcast(y, tf.int32) + 64) // 128 * 128, tf.float32)
    return tf.where(tf.math.is_finite(y), tf.where(tf.equal(noise, 0), rounded, moved), y)


def _compose(names, seed, x, y, i, noise=None, *, unread):
    random = np.random.default_rng(seed)
    pool = [x, y] if noise is None else [_noisy(x, noise, "", 100), _noisy(y, noise, "", 101)]
    for step, name in enumerate(names):
        results = tf.nest.flatten(EXAMPLES[name](*(_operand(k, pool, i, random) for k in kinds_of(EXAMPLES[name]))))
        result = _fitted(results[0], x)
        pool.append(result if noise is None else _noisy(result, noise, name, step))
    # The last step's results go out in their own shapes. So does whatever they do not read, since an engine need not
    # fail at a step whose values are never used.
    candidates = [*pool[:-1], i]
    if noise is None:
        read = _values_read(results)
        unread[:] = [place for place, each in enumerate(candidates) if each.op not in read]
    return [*results, *(candidates[place] for place in unread)]


def _values_read(tensors):
    seen, pending = set(), [each.op for each in tensors]
    while pending:
        if (op := pending.pop()) not in seen and op.type not in ("Shape", "Size", "Rank", "ZerosLike", "OnesLike"):
            seen.add(op)
            pending += [each.op for each in op.inputs]
    return seen


def _steady(want, moved, last_step):
    """The outputs with their margins, less what the noise changes outright. None if nothing is left."""
    if want is None or any(each is None for each in moved):
        return {} if want is None and all(each is None for each in moved) else None
    margins = {}
    for name, expected in want.items():
        if any(each[name].shape != expected.shape for each in moved):
            return None
        with np.errstate(invalid="ignore", over="ignore"):
            others = np.stack([each[name] for each in moved]).astype(float)
            same = (others == expected) | (np.isnan(others) & np.isnan(expected.astype(float)))
            spread = np.nan_to_num(np.where(same, 0, np.abs(others - expected)), nan=np.inf, posinf=np.inf).max(0)
            spread = spread if expected.dtype.kind == "f" else np.where(spread > 0, np.inf, 0)
            margins[name] = 5 * spread + np.nan_to_num(1e-4 * np.abs(expected.astype(float)), posinf=0) + 1e-35
    # No noise follows the last step, so its own result is allowed what its row is.
    margins["y0"] += CANCELLED if last_step in CANCELLING else 0
    margins["y0"] += SUMMED * magnitude(want["y0"]) if last_step in _HELD_TO_LARGEST else 0
    return margins


def try_graph(seed, engine, names, tally):
    """Returns the differences, or None if this choice of steps makes no graph that the engine is given."""
    random, specs = np.random.default_rng(seed), specs_of(_INPUTS, engine)
    steps = [str(name) for name in random.choice(names, random.integers(2, 7))]
    if engine.endswith("+winograd"):
        steps.insert(random.integers(len(steps)), "Conv2D/wide-relu")
    # The plain graph fills it in, so that the noisy one has the same outputs.
    unread = []
    try:
        plain = Reference(lambda *inputs: _compose(steps, seed, *inputs, unread=unread), specs)
    except ValueError:
        return None
    with_noise = specs | {"noise": ("float32", ())}
    noisy = Reference(lambda *inputs: _compose(steps, seed, *inputs, unread=unread), with_noise, optimised=False)
    cases = [(family, request, plain.answer(request)) for family, request in values.requests(specs, random)]
    sample = next((request for _, request, want in cases if want), None)
    if sample is None:
        return None
    differences = []
    try:
        with plain.served(engine, sample) as ask:
            for family, request, want in cases:
                margins = _steady(want, [noisy.answer(request | {"noise": sign}) for sign in _SIGNS], steps[-1])
                got = ask(request)
                if margins is None or (want and is_excused(got, want)):
                    tally["unsteady" if margins is None else "turned down"] += 1
                elif problem := difference(got, want, lambda name, _, margins=margins: margins[name]):
                    differences.append(f"seed {seed} {steps}, {family}: {problem}")
                else:
                    tally["alike" if want else "refused by both"] += 1
    except ContractError:
        tally["graphs left to TensorFlow"] += 1
        return None
    tally["graphs"] += 1
    return differences


def check_graphs(engine, count, first_seed=0):
    # Those that the rows leave out would only send the graph to TensorFlow.
    names = [name for name in EXAMPLES if _is_taken(name, engine)]
    tally, wrong, seed = Counter(), [], first_seed
    while tally["graphs"] < count:
        # An engine may crash the process.
        print("seed", seed, file=sys.stderr)
        wrong += (try_graph(seed, engine, names, tally) or [])[:1]
        seed += 1
        assert seed - first_seed < 5 * count + 20, f"{engine} takes too few of the graphs: {tally}"
    print(engine, dict(tally))
    assert not wrong, "\n".join(wrong)
    assert tally["alike"] > tally["turned down"] + tally["unsteady"]


def _is_taken(name, engine):
    export = engine.removesuffix("+winograd")
    operator = name.partition("/")[0]
    row = TABLES[export].get(operator)
    is_listed = (row is not None and not row.refusal) or (EXPORTERS[export].lowered and operator in LOWERINGS)
    return name not in UNSETTLED and (name.startswith("+") or is_listed)
