"""PTX to C, one statement for each instruction. Whatever does not match a rule in full raises."""

import operator
import re

INTEGER, INTEGER_TYPE = r"([bsu])(8|16|32|64)", r"[su](?:8|16|32|64)"
OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^"}
COMPARISONS = {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">="}
FUNCTIONS = {"max": "fmaxf", "min": "fminf", "fma": "fmaf", "ex2": "exp2f", "lg2": "log2f", "abs": "fabsf", "neg": "-"}
FUNCTIONS |= {"rsqrt": "1 / sqrtf", "sqrt": "sqrtf"}
RULES = []


class UnknownInstruction(NotImplementedError):
    pass


def rule(pattern):
    """The rule's arguments are the translator, the operands as text, and the pattern's groups."""
    return lambda function: RULES.append((re.compile(pattern), function)) or function


class Translator:
    def __init__(self):
        self.registers, self.pauses = {}, 0

    def value(self, operand):
        if special := re.fullmatch(r"%(n?)ctaid\.([xyz])", operand):
            return f"{'grid' if special[1] else 'program'}[{'xyz'.index(special[2])}]"
        if re.fullmatch(r"_|%(p|rs|r|rd|f)\d+", operand):
            return f"r[{self.registers.setdefault(operand, len(self.registers))}]"
        if re.fullmatch(r"0f[0-9A-F]{8}", operand):
            return f"0x{operand[2:]}ull"
        if re.fullmatch(r"-?(0x[0-9a-fA-F]+|\d+)U?", operand):
            return f"{int(operand.rstrip('U'), 0) % 2**64}ull"
        if parameter := re.fullmatch(r"\w+_param_(\d+)", operand):  # a tensor map, which stands for its own address
            return f"parameters[{parameter[1]}]"
        if operand not in ("%tid.x", "global_smem"):
            raise UnknownInstruction(f"operand {operand}")
        return "tid" if operand == "%tid.x" else "0"

    def integer(self, operand, sign, bits):
        return f"(({'s' if sign == 's' else 'u'}{bits}){self.value(operand)})"

    def real(self, operand, kind="f32"):
        return f"from_{kind}({self.value(operand)})"

    def vector(self, operand):
        return [self.value(part.strip()) for part in operand.strip("{}").split(",")]

    def address(self, operand):
        return "(" + " + ".join(self.value(part.strip()) for part in operand.strip("[]").split("+")) + ")"

    def assign(self, operand, expression, bits=64):
        return f"{self.value(operand)} = (u{bits})({expression});"

    def pause(self, state):
        self.pauses += 1
        return f"t->resume = {self.pauses}; return {state}; resume{self.pauses}:;"

    def exchange(self, offered, statement):
        """Every lane offers a value, then runs a statement that reads the others'."""
        return f"t->offered = {offered}; {self.pause('WARP_SYNC')} {statement} {self.pause('WARP_SYNC')}"

    def statement(self, text):
        if text.endswith(":"):
            return f"{text[1:]};"
        negated, predicate, opcode, rest = re.fullmatch(r"(?:@(!?)(%p\d+)\s+)?(\S+)\s*(.*)", text, re.DOTALL).groups()
        operands = [part.strip() for part in re.findall(r"\{[^}]*\}|\[[^\]]*\]|[^,\s][^,]*", rest)]
        for pattern, function in RULES:
            if match := pattern.fullmatch(opcode):
                guard = f"if ({negated}{self.value(predicate)}) " if predicate else ""
                return f"{guard}{{ {function(self, operands, *match.groups())} }}"
        raise UnknownInstruction(text)


def translate(ptx):
    """Returns the C function step(), and the number of registers that it uses."""
    body = ptx[ptx.index("{", ptx.index(".reqntid")) + 1 : ptx.index("$L__func_end0:")]
    body = re.sub(r"//.*|^\s*\.(loc|reg|pragma)\b.*", "", body, flags=re.MULTILINE)
    body = re.sub(r"\{\s*waitLoop:\s*(mbarrier[^;]*;)\s*@!complete bra(?:\.uni)? waitLoop;\s*\}", r"\1", body)
    c = Translator()
    texts = filter(None, map(operator.methodcaller("strip"), re.sub(r"(\$L\w+:)", r"\1;", body).split(";")))
    lines = [c.statement(text) for text in texts]
    cases = " ".join(f"case {pause}: goto resume{pause};" for pause in range(1, c.pauses + 1))
    head = f"Thread *t = threads + tid; u64 *r = t->r; switch (t->resume) {{ case -1: return DONE; {cases} }}"
    return "\n".join(["static int step(int tid) {", head, *lines, "}"]), len(c.registers)


# Control


@rule(r"ret")
def _return(c, o):
    return "t->resume = -1; return DONE;"


@rule(r"bra(?:\.uni)?")
def _branch(c, o):
    return f"if (++t->branches > MOST_BRANCHES) return ENDLESS; goto {o[0][1:]};"


@rule(r"bar(\.warp)?\.sync")
def _barrier(c, o, warp):
    return c.pause("WARP_SYNC" if warp else "BARRIER")


@rule(r"shfl\.sync\.(bfly|idx)\.b32")
def _shuffle(c, o, mode):
    if o[3] != "31":
        raise UnknownInstruction(f"a shuffle within part of a warp: {o}")
    lane = f"tid ^ {c.value(o[2])}" if mode == "bfly" else f"(tid & ~31) | ({c.value(o[2])} & 31)"
    return c.exchange(c.value(o[1]), c.assign(o[0], f"threads[{lane}].offered", 32))


@rule(r"redux\.sync\.(min|max)\.([su])32")
def _warp_extreme(c, o, which, sign):
    kind, beats = f"{sign}32", "<" if which == "min" else ">"
    scan = f"for (int l = 0; l < 32; l++) {{ {kind} x = threads[(tid & ~31) + l].offered; if (x {beats} b) b = x; }}"
    return c.exchange(c.value(o[1]), f"{{ {kind} b = t->offered; {scan} {c.assign(o[0], 'b', 32)} }}")


# Memory


@rule(r"ld\.param(?:::entry)?\.([bsuf])(8|16|32|64)")
def _parameter(c, o, sign, bits):
    index, _, offset = o[1].strip("[]").rsplit("_", 1)[1].partition("+")
    return c.assign(o[0], f"({'s' if sign == 's' else 'u'}{bits})(parameters[{index}] >> 8 * {offset or 0})")


@rule(r"(ld|st)\.(global|shared)(?:::cta|\.nc)?(?:\.v[248])?\.([bsuf])(8|16|32|64)")
def _access(c, o, kind, space, sign, bits):
    store = kind == "st"
    values, address = c.vector(o[store]), c.address(o[not store])
    size = len(values) * int(bits) // 8
    check = f"check_global(a, {size}, {int(store)})" if space == "global" else f"check_shared(a, {size})"
    pointer = f"({'s' if sign == 's' else 'u'}{bits} *)" + ("a" if space == "global" else "(shared + (u32)a)")
    moves = [f"p[{i}] = {value};" if store else f"{value} = p[{i}];" for i, value in enumerate(values)]
    return f"u64 a = {address}; int fault = {check}; if (fault) return fault; __auto_type p = {pointer}; " + "".join(
        moves
    )


@rule(r"(ld|st)matrix\.sync\.aligned\.m8n8\.x[124](\.trans)?\.shared(?:::cta)?\.b16")
def _matrix(c, o, kind, transposed):
    """Lane 8 * i + j gives the address of row j of matrix i. Each lane holds two neighbours of every matrix."""
    store, moves = kind == "st", []
    for i, value in enumerate(c.vector(o[store])):
        cells = [("(tid & 31) / 4", f"2 * (tid & 3) + {half}")[:: -1 if transposed else 1] for half in (0, 1)]
        low, high = (f"((u16 *)(shared + (u32)threads[(tid & ~31) + {8 * i} + {j}].offered))[{k}]" for j, k in cells)
        moves.append(f"{low} = {value}; {high} = {value} >> 16;" if store else f"{value} = {low} | (u64){high} << 16;")
    return c.exchange(c.address(o[not store]), " ".join(moves))


# Moves and conversions


@rule(r"mov\.[bsuf](16|32|64)")
def _move(c, o, bits):
    if o[0].startswith("{"):
        parts = c.vector(o[0])
        size = int(bits) // len(parts)
        return f"u64 v = {c.value(o[1])}; " + " ".join(
            f"{x} = (u{size})(v >> {size * i});" for i, x in enumerate(parts)
        )
    parts = c.vector(o[1])
    size = int(bits) // len(parts)
    return c.assign(o[0], " | ".join(f"(u64)(u{size}){x} << {size * i}" for i, x in enumerate(parts)))


@rule(r"selp\.[bsuf](16|32|64)")
def _select(c, o, bits):
    return c.assign(o[0], f"{c.value(o[3])} ? {c.value(o[1])} : {c.value(o[2])}", bits)


@rule(rf"cvt\.({INTEGER_TYPE})\.({INTEGER_TYPE})")
def _resize(c, o, to, source):
    return c.assign(o[0], f"({to})({source}){c.value(o[1])}")


@rule(rf"cvt\.rn\.f32\.({INTEGER_TYPE})")
def _integer_to_float(c, o, source):
    return c.assign(o[0], f"to_f32(({source}){c.value(o[1])})")


@rule(r"cvt\.f32\.(b?f16)")
def _widen(c, o, source):
    return c.assign(o[0], f"to_f32({c.real(o[1], source)})")


@rule(r"cvt\.rn\.(b?f16)(x2)?\.f32")
def _narrow(c, o, to, pair):
    halves = [f"to_{to}({c.real(operand)})" for operand in o[1:]]
    return c.assign(o[0], f"{halves[0]} << 16 | {halves[1]}" if pair else halves[0])


@rule(r"cvt\.rn\.satfinite\.e4m3x2\.f32")
def _narrow_to_fp8(c, o):
    return c.assign(o[0], f"to_e4m3({c.real(o[1])}) << 8 | to_e4m3({c.real(o[2])})")


@rule(r"copysign\.f32")
def _copy_sign(c, o):
    return c.assign(o[0], f"to_f32(copysignf({c.real(o[2])}, {c.real(o[1])}))")


# Predicates


@rule(r"(and|or|xor|not|mov)\.pred")
def _logic(c, o, name):
    if name in OPERATORS:
        return c.assign(o[0], f"({c.value(o[1])} {OPERATORS[name]} {c.value(o[2])}) & 1")
    return c.assign(o[0], f"{'!' if name == 'not' else '!!'}{c.value(o[1])}")


@rule(rf"setp\.(eq|ne|lt|le|gt|ge)\.{INTEGER}")
def _compare(c, o, name, sign, bits):
    return c.assign(o[0], f"{c.integer(o[1], sign, bits)} {COMPARISONS[name]} {c.integer(o[2], sign, bits)}")


@rule(r"setp\.(eq|ne|lt|le|gt|ge|nan|num)(u?)\.f32")
def _compare_floats(c, o, name, or_unordered):
    a, b = c.real(o[1]), c.real(o[2])
    ordered = f"{a} {COMPARISONS[name]} {b}" if name in COMPARISONS else int(name == "num")
    return c.assign(o[0], f"isunordered({a}, {b}) ? {int(bool(or_unordered) or name == 'nan')} : {ordered}")


# Arithmetic. The approximate instructions are computed exactly.


@rule(r"(add|sub|mul|div|max|min|fma|ex2|lg2|abs|neg|r?sqrt)(?:\.rn|\.full|\.approx)?(\.ftz)?\.f32")
def _float(c, o, name, ftz):
    flush = "flush" if ftz else ""
    values = [f"{flush}({c.real(operand)})" for operand in o[1:]]
    return c.assign(o[0], f"to_f32({flush}({_arithmetic(name, values)}))")


@rule(r"cvt\.r([np])i(?:\.ftz)?\.f32\.f32")
def _whole(c, o, way):
    return c.assign(o[0], f"to_f32({'rintf' if way == 'n' else 'ceilf'}({c.real(o[1])}))")


@rule(r"cvt\.rzi\.u32\.f32")
def _float_to_integer(c, o):
    return c.assign(o[0], f"fminf(fmaxf({c.real(o[1])}, 0), 0xffffff00)", 32)


def _arithmetic(name, values):
    return f" {OPERATORS[name]} ".join(values) if name in OPERATORS else f"{FUNCTIONS[name]}({', '.join(values)})"


@rule(r"(add|sub|mul|fma|neg|abs|max)(?:\.rn)?\.(b?f16)(x2)?")
def _short_float(c, o, name, kind, pair):
    def half(shift):
        values = [f"from_{kind}((u16)({c.value(operand)} >> {shift}))" for operand in o[1:]]
        return f"to_{kind}({_arithmetic(name, values)}) << {shift}"

    return c.assign(o[0], " | ".join(map(half, (0, 16) if pair else (0,))))


@rule(rf"(add|sub|div|rem|and|or|xor)\.{INTEGER}")
def _binary(c, o, name, sign, bits):
    a, b = (c.integer(operand, sign, bits) for operand in o[1:])
    result = f"{a} {OPERATORS[name]} {b}"
    return c.assign(o[0], f"{b} ? {result} : -1" if name in ("div", "rem") else result, bits)


@rule(rf"(?:mul|mad)\.(lo|hi|wide)\.{INTEGER}")
def _multiply(c, o, part, sign, bits):
    product = f"(u128){c.integer(o[1], sign, bits)} * {c.integer(o[2], sign, bits)}"
    result = f"({product} >> {bits if part == 'hi' else 0}) + {c.value(o[3]) if len(o) == 4 else 0}"
    return c.assign(o[0], result, int(bits) * (2 if part == "wide" else 1))


@rule(rf"sh([lr])\.{INTEGER}")
def _shift(c, o, way, sign, bits):
    x, by = c.integer(o[1], sign, bits), c.integer(o[2], "u", 32)
    return c.assign(o[0], f"{f'(u128){x} <<' if way == 'l' else f'(s128){x} >>'} ({by} > 64 ? 64 : {by})", bits)


@rule(r"shf\.([lr])\.(wrap|clamp)\.b32")
def _funnel_shift(c, o, way, mode):
    both, by = f"((u64){c.integer(o[2], 'u', 32)} << 32 | {c.integer(o[1], 'u', 32)})", c.integer(o[3], "u", 32)
    by = f"({by} & 31)" if mode == "wrap" else f"({by} > 32 ? 32 : {by})"
    return c.assign(o[0], f"{both} << {by} >> 32" if way == "l" else f"{both} >> {by}", 32)


@rule(rf"(min|max)\.{INTEGER}")
def _extreme(c, o, name, sign, bits):
    a, b = (c.integer(operand, sign, bits) for operand in o[1:])
    return c.assign(o[0], f"{a} {'<' if name == 'min' else '>'} {b} ? {a} : {b}", bits)


@rule(rf"(not|neg)\.{INTEGER}")
def _unary(c, o, name, sign, bits):
    return c.assign(o[0], f"{'~' if name == 'not' else '-'}{c.integer(o[1], sign, bits)}", bits)


@rule(r"bfe\.([su])(32|64)")
def _bit_field(c, o, sign, bits):
    x, start, length = c.integer(o[1], sign, bits), c.value(o[2]), c.value(o[3])
    return c.assign(o[0], f"({sign}128)((u128){x} << (128 - {start} - {length})) >> (128 - {length})", bits)


@rule(r"prmt\.b32")
def _permute(c, o):
    return c.assign(o[0], f"permute_bytes({', '.join(map(c.value, o[1:]))})")


# Hopper's asynchronous instructions, which hopper.c runs


@rule(r"wgmma\.(?:fence|commit_group|wait_group)\.sync\.aligned|fence\.proxy\.async.*|mbarrier\.inval\..*")
@rule(r"cp\.async\.bulk\.(?:commit_group|wait_group(?:\.read)?)")
def _ordering(c, o):
    return ""


@rule(r"cvta\.param\.u64")
def _generic_address(c, o):
    return c.assign(o[0], c.value(o[1]))


@rule(r"elect\.sync")
def _elect(c, o):
    return c.assign(o[0].split("|")[1], "tid % 32 == 0")


@rule(r"mbarrier\.(init|arrive\.expect_tx|try_wait\.parity)\.shared(?:::cta)?\.b64")
def _memory_barrier(c, o, kind):
    address, value = c.address(o[-2]), c.value(o[-1])
    return {
        "init": f"*barrier_at({address}) = (Barrier){{0, {value}, {value}, 0}};",
        "arrive.expect_tx": f"barrier_update({address}, 1, {value});",
        "try_wait.parity": f"if (barrier_at({address})->phase == ({value} & 1)) return ENDLESS;",
    }[kind]


@rule(
    r"cp\.async\.bulk\.tensor\.2d\.(shared::\w+\.global\.mbarrier::complete_tx::bytes|global\.shared::cta\.bulk_group)"
)
def _tensor_copy(c, o, way):
    store = way.startswith("global")
    tensor_map, x, y = map(c.value, re.findall(r"[^][{},\s]+", o[not store]))
    copy = f"int bytes = copy_box((TensorMap *){tensor_map}, {x}, {y}, {c.address(o[store])}, {int(store)});"
    return f"{copy} if (bytes < 0) return bytes;" + ("" if store else f"barrier_update({c.address(o[2])}, 0, -bytes);")


@rule(r"wgmma\.mma_async\.sync\.aligned\.m64n(\d+)k16\.f32\.bf16\.bf16")
def _warpgroup_product(c, o, columns):
    if o[4:] != ["1", "1", "0", "0"] or o[1].startswith("{"):
        raise UnknownInstruction(f"a product that negates, transposes or reads registers: {o[1:]}")
    sums = ", ".join(register[2:-1] for register in c.vector(o[0]))
    call = f"multiply(tid, r, sums, {columns}, {', '.join(map(c.value, o[1:4]))})"
    return f"static const int sums[] = {{{sums}}}; int fault = {call}; if (fault) return fault;"
