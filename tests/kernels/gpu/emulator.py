"""Executes PTX text on one block of 128 threads in lockstep, as NVIDIA's PTX manual defines each instruction.

It knows what the compiler emits for GPUs before Hopper, and shares nothing with the twins that it checks. An access
that is misaligned or out of bounds raises, and `cp.async` delivers only when it is waited for.
"""

import operator
import re

import ml_dtypes
import numpy as np

THREAD = np.arange(128, dtype=np.uint64)
_WARP, _GROUP, _MEMBER = np.indices((4, 8, 4)).reshape(3, -1)
_FLOATS = {"f32": np.float32, "f16": np.float16, "bf16": ml_dtypes.bfloat16}
_COMPARISONS = {name: getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_ARITHMETIC = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor")},
    **{"and": operator.and_, "or": operator.or_, "not": operator.invert, "min": np.minimum, "max": np.maximum},
    **dict.fromkeys(("mad", "fma"), lambda a, b, c: a * b + c),
    **{"shl": operator.lshift, "shr": operator.rshift, "ex2": np.exp2, "rsqrt": lambda a: a**-0.5},
}


def _width(kind):
    return 1 if kind == "pred" else int(re.search(r"\d+", kind)[0])


def _decode(bits, kind):
    """The numbers in `bits`: float64, int64 or uint64, with a last axis for the halves of a pair."""
    if kind.endswith("x2"):
        return np.stack([_decode(bits >> shift, kind[:-2]) for shift in (0, 16)], -1)
    if kind == "pred":
        return bits != 0
    narrow = bits.astype(f"uint{_width(kind)}")
    if kind in _FLOATS:
        # By hand, since a conversion on one of XLA's threads flushes subnormals to zero.
        info, magnitude = ml_dtypes.finfo(_FLOATS[kind]), (narrow << 1 >> 1).astype(np.int64)
        exponent, mantissa = np.divmod(magnitude, 1 << info.nmant)
        size = np.ldexp(mantissa / (1 << info.nmant) + (exponent > 0), np.maximum(exponent, 1) - 1 + info.minexp)
        size = np.where(exponent == (1 << info.nexp) - 1, np.where(mantissa, np.nan, np.inf), size)
        return np.where(magnitude == narrow, size, -size)
    return narrow.view(f"int{_width(kind)}").astype(np.int64) if kind[0] == "s" else narrow.astype(np.uint64)


def _encode(numbers, kind):
    if kind.endswith("x2"):
        return _encode(numbers[..., 0], kind[:-2]) | _encode(numbers[..., 1], kind[:-2]) << 16
    if kind in _FLOATS:
        numbers = numbers.astype(_FLOATS[kind]).view(f"uint{_width(kind)}")
    return numbers.astype(np.uint64) & (1 << _width(kind)) - 1


class Block:
    """`memories[0]` is shared memory, and `memories[i]` starts at address `i << 32`; all are uint8 arrays."""

    def __init__(self, names, memories=()):
        self.values, self.memories, self.copies = {"%tid.x": THREAD, **names}, memories, [[]]

    def run(self, statements, labels=None):
        place = 0
        while place < len(statements):
            guard, words, operands = statements[place]
            place += 1
            if guard:
                taken = (self[guard.lstrip("!")] != 0) != guard.startswith("!")
                assert taken.all() or not taken.any(), "Threads diverge."
                if not taken[0]:
                    continue
            if words[0] in ("bra", "ret"):
                place = labels[operands[0]] if operands else len(statements)
            else:
                with np.errstate(all="ignore"):
                    getattr(self, f"_{words[0]}", self._arithmetic)(words, *operands)

    def __getitem__(self, name):
        if name not in self.values:
            base, plus, offset = name.strip("[]").partition("+")
            if plus or base != name:
                return self[base] + self[offset or "0"]
            self.values[name] = (int(name[2:], 16) if name.startswith("0f") else int(name, 0)) % 2**64
        return np.broadcast_to(np.asarray(self.values[name], np.uint64), THREAD.shape)

    def _arithmetic(self, words, result, *operands):
        kind = words[-1]
        # A shift's distance is a 32-bit number, and a wide product's addend is as wide as the product.
        wide = kind[0] + str(2 * _width(kind)) if "wide" in words else kind
        numbers = [_decode(self[name], wide if place == 2 else kind) for place, name in enumerate(operands)]
        if words[0] == "mul" and "hi" in words:
            value = numbers[0] * numbers[1] >> _width(kind)
        else:
            value = _ARITHMETIC[words[0]](*numbers)
        self.values[result] = _encode(value, wide)

    def _mov(self, words, result, source):
        width = _width(words[-1])
        sources, results = _names(source), _names(result)
        whole = sum(
            _encode(self[name], f"b{width // len(sources)}") << width // len(sources) * i
            for i, name in enumerate(sources)
        )
        for place, name in enumerate(results):
            self.values[name] = _encode(whole >> width // len(results) * place, f"b{width // len(results)}")

    def _cvta(self, words, result, source):
        self.values[result] = self[source]

    def _cvt(self, words, result, *sources):
        numbers = [_decode(self[name], words[-1]) for name in reversed(sources)]
        self.values[result] = _encode(np.stack(numbers, -1) if len(numbers) == 2 else numbers[0], words[-2])

    def _setp(self, words, result, *operands):
        self.values[result] = _COMPARISONS[words[1]](*(_decode(self[name], words[-1]) for name in operands))

    def _selp(self, words, result, a, b, predicate):
        self.values[result] = np.where(self[predicate], self[a], self[b])

    def _bfe(self, words, result, value, start, length):
        assert words[-1][0] == "u"
        self.values[result] = self[value] >> self[start] & (1 << self[length]) - 1

    def _lop3(self, words, result, a, b, c, table):
        bit = np.arange(32, dtype=np.uint64)[:, None]
        rows = 4 * (self[a] >> bit & 1) + 2 * (self[b] >> bit & 1) + (self[c] >> bit & 1)
        self.values[result] = ((self[table] >> rows & 1) << bit).sum(0)

    def _prmt(self, words, result, a, b, selectors):
        assert words == ["prmt", "b32"]
        place = np.arange(4, dtype=np.uint64)[:, None]
        selector = self[selectors.rstrip("U")] >> 4 * place & 15
        chosen = (self[b] << 32 | self[a] & 0xFFFFFFFF) >> 8 * (selector % 8) & 255
        self.values[result] = (np.where(selector < 8, chosen, chosen // 128 * 255) << 8 * place).sum(0)

    def _shfl(self, words, result, value, mask, *_):
        assert words[2] == "bfly"
        self.values[result] = self[value][THREAD ^ self[mask]]

    def _bar(self, *_):
        """Threads in lockstep have already met."""

    def _bytes(self, addresses, size):
        """The memory that `addresses` point into, and the indices `[128, size]` in it."""
        assert not (addresses % size).any(), "Misaligned access."
        [memory] = {*(addresses >> 32).tolist()}
        return self.memories[memory], (addresses & 0xFFFFFFFF).astype(int)[:, None] + np.arange(size)

    def _ld(self, words, result, address):
        if words[1].startswith("param"):
            self.values[result] = self[address]
            return
        names, size = _names(result), _width(words[-1]) // 8
        memory, indices = self._bytes(self[address], size * len(names))
        self.values.update(zip(names, memory[indices].view(f"uint{8 * size}").T, strict=True))

    def _st(self, words, address, source):
        data = np.stack([self[name] for name in _names(source)], 1).astype(f"uint{_width(words[-1])}").view(np.uint8)
        memory, indices = self._bytes(self[address], data.shape[1])
        memory[indices] = data

    def _cp(self, words, *operands):
        if words[2] == "commit_group":
            self.copies.append([])
        elif words[2] == "wait_group":
            while len(self.copies) - 1 > int(operands[0]):
                for indices, data in self.copies.pop(0):
                    self.memories[0][indices] = data
        else:
            (shared, into), (memory, indices) = (self._bytes(self[name], int(operands[2])) for name in operands[:2])
            shared[into] = 0xFF
            self.copies[-1].append((into, memory[indices]))

    def _ldmatrix(self, words, result, address):
        memory, indices = self._bytes(self[address], 16)
        matrices = memory[indices].view(np.uint16).reshape(4, 4, 8, 8)
        matrices = np.ascontiguousarray(matrices.swapaxes(2, 3) if "trans" in words else matrices)
        for place, name in enumerate(_names(result)):
            self.values[name] = matrices[:, place].view(np.uint32).reshape(-1)

    def _mma(self, words, result, a, b, c):
        kind = words[-2]
        count = 32 // _width(kind)
        left, right = np.zeros((4, 16, 8 * count)), np.zeros((4, 8 * count, 8))
        for element in range(count):
            for place, name in enumerate(_names(a)):
                column = (place // 2 * 4 + _MEMBER) * count + element
                left[_WARP, _GROUP + place % 2 * 8, column] = _decode(self[name] >> _width(kind) * element, kind)
            for place, name in enumerate(_names(b)):
                row = (place * 4 + _MEMBER) * count + element
                right[_WARP, row, _GROUP] = _decode(self[name] >> _width(kind) * element, kind)
        product = left @ right
        sums = [
            _decode(self[name], words[-1]) + product[_WARP, _GROUP + place // 2 * 8, 2 * _MEMBER + place % 2]
            for place, name in enumerate(_names(c))
        ]
        for name, total in zip(_names(result), sums, strict=True):
            self.values[name] = _encode(total.astype(np.int64) if words[-1] == "s32" else total, words[-1])


def _names(operand):
    return re.findall(r"[^{}, ]+", operand)


def parse(text):
    """The statements of `text`, as a guard, the opcode's words and the operands, and the place of each label."""
    statements, labels = [], {}
    text = re.sub(r"//.*|^\s*\.loc.*|\{ \.reg[^;]*|(?<=;) \}", "", text, flags=re.MULTILINE)
    for statement in text.split(";"):
        labels |= dict.fromkeys(re.findall(r"(\$L\w+):", statement), len(statements))
        parts = re.match(r"\s*(?:@(\S+)\s+)?([a-z]\S*)(.*)", re.sub(r"\$L\w+:", "", statement), flags=re.DOTALL)
        if parts:
            statements.append((parts[1], parts[2].split("."), re.findall(r"\{[^}]*\}|[^,\s]+", parts[3])))
    return statements, labels


def launch(code, buffers):
    """Runs a `MachineCode`'s whole grid over `buffers`, its inputs and then its outputs, in place."""
    program = parse(re.search(r"^\{$(.*?)^\}$", code.ptx, flags=re.MULTILINE | re.DOTALL)[1])
    names = {f"{code.name}_param_{place}": (1 + buffer) << 32 for place, buffer in enumerate(code.parameters)}
    for block in np.ndindex(code.grid):
        coordinates = dict(zip(("%ctaid.x", "%ctaid.y", "%ctaid.z"), block, strict=True))
        memories = [np.full(code.shared_bytes, 0xFF, np.uint8), *(each.reshape(-1).view(np.uint8) for each in buffers)]
        Block({**names, **coordinates, "__dynamic_shmem__0": 0}, memories).run(*program)
