"""A graph while it grows: the values so far, and where a move gets its operands."""

import ml_dtypes
import numpy as np

from planish.errors import ModelError
from planish.ir import dims
from planish.ir.dims import Symbol
from planish.ir.graph import builder
from planish.ir.types import BF16, BOOL, F16, F32, F64, FLOATS, I8, I16, I32, I64, U8, U16, U32, U64, TensorType
from planish.ops.build import apply, cast, gather, iota, reshape, sliced, transpose
from planish.ops.folding import constant

SOME_FLOATS = [F32] * 8 + [F16, F16, BF16, F64]
SOME_INTEGERS = [I64, I64, I64, I32, I32, I8, U8, I16, U16, U32, U64]
SOME_TYPES = SOME_FLOATS * 2 + SOME_INTEGERS + [BOOL] * 3
_FIXED_SIZES = [1, 1, 1, 2, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 16, 17, 24, 33, 64] * 3 + [0]
_MOST_ELEMENTS = 60_000

MOVES = []


def move(weight):
    """A move takes a draft and gives a new value or several. The weight says how often it is drawn."""

    def register(function):
        MOVES.extend([function] * weight)
        return function

    return register


def numbers(rng, shape, dtype, is_wild=False):
    """Wild ones have NaN, infinities, both zeros and the limits of their type among them."""
    rng = np.random.default_rng(rng.getrandbits(32))
    if dtype == BOOL:
        return np.asarray(rng.random(shape) < rng.choice([0.3, 0.7, 0.7, 0.9]))
    if dtype in FLOATS:
        usual, odd = rng.normal(size=shape), np.array([np.nan, np.inf, -np.inf, 0, -0.0, 0, -0.0, 1, 0.5, -2.5], dtype)
    else:
        low, high = np.iinfo(dtype).min, np.iinfo(dtype).max
        usual = rng.integers(*((low, high + 1) if dtype.itemsize == 1 else (max(low, -9), 10)), shape)
        odd = np.array([low, high, low + 1, high - 1], dtype)
    usual = np.asarray(usual).astype(dtype)
    return np.where(rng.random(shape) < 0.1, rng.choice(odd, shape), usual) if is_wild else usual


def extremes(rng, shape, dtype):
    """Floats as real data may be: flat, all huge or all tiny, or with a few pixels marked as missing."""
    usual = numbers(rng, shape, dtype)
    if dtype not in FLOATS:
        return usual
    greatest, least = float(ml_dtypes.finfo(dtype).max), float(ml_dtypes.finfo(dtype).tiny)
    match rng.choice(["flat", "scaled", "marked", "marked"]):
        case "flat":
            levels = numbers(rng, [rng.choice([1, 1, size]) for size in shape], F64)
            return np.broadcast_to(levels * rng.choice([1, 100, 1e4]), shape).astype(dtype, order="C")
        case "scaled":
            return np.asarray(usual.astype(F64) * rng.choice([greatest**0.55, greatest / 16, least**0.55]), dtype)
    marker = rng.choice([np.nan, np.inf, -np.inf, -9999, -greatest, greatest**0.55])
    places = np.random.default_rng(rng.getrandbits(32)).random(shape) < 2 / max(usual.size, 4)
    return np.where(places, np.array(marker, dtype), usual)


class Draft:
    def __init__(self, rng):
        self.rng, self.graph, self.values = rng, builder().graph, []
        # The sizes of each run. `u` is either 1 or `a`, so the two broadcast.
        pools = [[0, 1, 1, 2, 3], [1, 2, 3, 4, 5], [2, 3, 4, 7, 8, 9], [1, 2, 5, 6, 13, 16, 17]]
        runs = [{name: rng.choice(pool) for name in "abc"} for pool in pools]
        runs[-1]["c"] = rng.choice([9, 17, 31, 33, 65, 70, 130, 300])
        for run in runs:
            run["u"] = rng.choice([1, run["a"]])
        rng.shuffle(runs)
        self.symbols = {}
        for name in "abcu":
            seen = [run[name] for run in runs]
            self.symbols[name] = Symbol(name, *rng.choice([(), (), (min(seen),), (min(seen), max(seen) + 1)]))
        self.runs = [{self.symbols[name]: size for name, size in run.items()} for run in runs]
        self.a, self.b, self.c, self.u = (symbol.dim for symbol in self.symbols.values())
        self.dynamism = rng.choice([0, 0.3, 0.5, 0.8])
        self._has_slipped = False

    def play(self, function):
        """A move that does not fit its operands, or makes too much, leaves nothing to choose from."""
        nodes, self._has_slipped = builder().graph.nodes, False
        start, input_count = len(nodes), len(self.graph.inputs)
        try:
            made = function(self)
        except ModelError:
            return
        touched = [*self.graph.inputs[input_count:], *(y for node in nodes[start:] for y in node.outputs)]
        if made is not None and all(self.most(value.type.size) <= _MOST_ELEMENTS for value in touched):
            self.values += made if isinstance(made, list) else [made]

    def most(self, size):
        if isinstance(size, int):
            return size
        from_data = {symbol: min(symbol.high, 20) for symbol in size.symbols}
        return max(dims.evaluate(size, from_data | run) for run in self.runs)

    def chance(self, probability):
        return self.rng.random() < probability

    def either(self, *choices):
        return self.rng.choice(choices)

    def nearly(self, right, *wrong):
        """A pattern has several of these, so that it mostly matches or misses by one thing."""
        if not self.chance(0.02 if self._has_slipped else 0.12):
            return right
        self._has_slipped = True
        return self.rng.choice(wrong)

    def shuffled(self, items):
        return self.rng.sample(list(items), len(items))

    def size(self, *fixed):
        if self.chance(self.dynamism):
            return self.either(self.a, self.a, self.b, self.b, self.c)
        return self.rng.choice(fixed or _FIXED_SIZES)

    def shape(self, rank):
        shape = [self.size() for _ in range(rank)]
        while self.most(dims.product(shape)) > _MOST_ELEMENTS // 10:
            shape[self.rng.randrange(rank)] = self.either(1, 2, 3)
        return tuple(shape)

    def axis(self, x):
        return self.rng.randrange(x.rank)

    def input(self, shape, dtype):
        return self.graph.add_input(f"x{len(self.graph.inputs)}", TensorType(dtype, tuple(shape)))

    def constant(self, shape, dtype=F32, scale=1):
        array = numbers(self.rng, tuple(shape), dtype)
        return constant((array * scale).astype(dtype) if dtype in FLOATS else array)

    def pick(self, dtypes=SOME_TYPES, ranks=range(6), wanted=lambda x: True):
        """Mostly a recent value, cast if it must be. None only if `wanted` is given."""
        fitting = [x for x in self.values if x.rank in ranks and wanted(x)]
        if fitting and self.chance(0.95):
            x = fitting[-1] if self.chance(0.65) else self.rng.choice(fitting)
            return x if x.dtype in dtypes else cast(x, self.rng.choice(dtypes))
        rank = self.rng.choice([rank for rank in (0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4, 5) if rank in ranks])
        x = self.input(self.shape(rank), self.rng.choice(dtypes))
        self.values.append(x)
        return x if wanted(x) else None

    def floats(self, least_rank=0):
        return self.pick(SOME_FLOATS, range(least_rank, 6))

    def like(self, shape, dtype, constants=0.3):
        """An earlier value, a constant, an input or a view of one, or else something looked up by position."""
        shape = tuple(shape)
        twins = [x for x in self.values if x.shape == shape]
        if twins and self.chance(0.5):
            return cast(self.rng.choice(twins), dtype)
        if self.most(dims.product(shape)) > _MOST_ELEMENTS:
            raise ModelError("too large")
        if not dims.symbols(*shape) and self.chance(constants):
            return self.constant(shape, dtype)
        if any(not isinstance(size, int) and dims.as_atom(size) not in self.runs[0] for size in shape):
            places = apply("rem", iota(dims.product(shape)) * self.either(1, 7), 61)
            return reshape(gather(self.constant([61], dtype), 0, places, clamps=True), shape)
        axis = self.rng.randrange(len(shape) or 1)
        if shape and self.chance(0.15):
            order = self.shuffled(range(len(shape)))
            return transpose(self.input([shape[i] for i in order], dtype), np.argsort(order).tolist())
        if shape and isinstance(size := shape[axis], int) and self.chance(0.15):
            wider = self.input((*shape[:axis], 2 * size + 1, *shape[axis + 1 :]), dtype)
            return sliced(wider, axis, *self.either((1, size), (size + 1, size), (0, size, 2), (size, size, -1)))
        return self.input(shape, dtype)

    def stretchable(self, shape):
        """A shape that broadcasts to this one, perhaps only at run time."""
        kept = shape[self.either(0, 0, self.rng.randint(0, len(shape))) :]
        ones = self.either(0, 0.3, 0.7)
        return tuple(1 if self.chance(ones) else self.u if n == self.a and self.chance(0.25) else n for n in kept)

    def beside(self, x, dtype=None):
        return self.like(self.stretchable(x.shape), dtype or x.dtype)

    def shared(self, x):
        """Now and then a value inside a pattern has another reader."""
        if self.chance(0.06):
            self.values.append(x)
        return x


def resized(shape, axis, size):
    return (*shape[:axis], size, *shape[axis + 1 :])
