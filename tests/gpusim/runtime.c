/* The machine that translated PTX runs on. ptx.py defines REGISTERS and SHARED_BYTES, and appends step().
 *
 * step() runs one thread until it ends or has to meet others. Each warp runs alone as far as the next barrier,
 * which is the worst skew that hardware allows, so a missing barrier gives a wrong result in one of the two orders.
 */
#include <math.h>
#include <stdint.h>
#include <string.h>

typedef uint8_t u8; typedef uint16_t u16; typedef uint32_t u32; typedef uint64_t u64; typedef unsigned __int128 u128;
typedef int8_t s8; typedef int16_t s16; typedef int32_t s32; typedef int64_t s64; typedef __int128 s128;

enum { DONE, BARRIER, WARP_SYNC, OUT_OF_BOUNDS = -1, MISALIGNED = -2, ENDLESS = -3 };
enum { MOST_BRANCHES = 1 << 22 }; /* for one thread */

typedef struct { int resume; u64 branches, offered, r[REGISTERS]; } Thread;
typedef struct { u64 low, high, loaded, stored; } Span;

static Thread threads[1024];
static u8 shared[SHARED_BYTES + 1] __attribute__((aligned(16)));
static u64 *parameters;
static Span *spans;
static int span_count, *grid, program[3];

static float from_f32(u64 x) { u32 bits = x; float f; memcpy(&f, &bits, 4); return f; }
static u64 to_f32(float f) { u32 bits; memcpy(&bits, &f, 4); return bits; }
static float from_bf16(u64 x) { return from_f32(x << 16); }
static u64 to_bf16(float f) { u32 b = to_f32(f); return isnan(f) ? 0x7fff : (b + 0x7fff + (b >> 16 & 1)) >> 16; }
static u64 to_e4m3(float f) {  // to nearest even, and at most 448
    if (isnan(f)) return 0x7f;
    float size = fminf(fabsf(f), 448);
    int exponent = size < 0x1p-6f ? -6 : ilogbf(size);
    return (signbit(f) ? 0x80 : 0) | (8 * (exponent + 6) + (int)rintf(ldexpf(size, 3 - exponent)));
}
static float from_f16(u64 x) { u16 bits = x; _Float16 h; memcpy(&h, &bits, 2); return h; }
static u64 to_f16(float f) { _Float16 h = f; u16 bits; memcpy(&bits, &h, 2); return bits; }
static float flush(float f) { return fpclassify(f) == FP_SUBNORMAL ? copysignf(0, f) : f; }

static u64 permute_bytes(u32 a, u32 b, u32 selectors) {
    u64 bytes = (u64)b << 32 | a, out = 0;
    for (int i = 0; i < 4; i++) {
        int selector = selectors >> 4 * i & 15;
        u8 byte = bytes >> 8 * (selector & 7);
        out |= (u64)(selector & 8 ? (byte & 128 ? 255 : 0) : byte) << 8 * i;
    }
    return out;
}

static int check_global(u64 address, int bytes, int store) {
    if (address % bytes) return MISALIGNED;
    for (Span *span = spans; span < spans + span_count; span++)
        if (address >= span->low && address <= span->high - bytes) {
            *(store ? &span->stored : &span->loaded) += bytes;
            return 0;
        }
    return OUT_OF_BOUNDS;
}

static int check_shared(u32 address, int bytes) {
    return address % bytes ? MISALIGNED : (u64)address + bytes > SHARED_BYTES ? OUT_OF_BOUNDS : 0;
}

static int step(int tid);

static int run_warp(int warp) {
    int state;
    do {
        state = DONE;
        for (int lane = 0; lane < 32; lane++) {
            int stopped = step(32 * warp + lane);
            if (stopped < 0) return stopped;
            if (stopped > state) state = stopped;
        }
    } while (state == WARP_SYNC);
    return state;
}

/* Runs programs first..stop of the grid. */
int run(u64 *parameters_, Span *spans_, int span_count_, int *grid_, int warps, int reverse, s64 first, s64 stop) {
    parameters = parameters_, spans = spans_, span_count = span_count_, grid = grid_;
    for (s64 i = first; i < stop; i++) {
        s64 id = reverse ? stop - 1 - (i - first) : i;
        program[0] = id % grid[0], program[1] = id / grid[0] % grid[1], program[2] = id / grid[0] / grid[1];
        memset(shared, 0xff, sizeof shared); /* NaN, should anything read it first */
        for (int t = 0; t < 32 * warps; t++) threads[t].resume = threads[t].branches = 0;
        for (int waiting = 1; waiting;) {
            waiting = 0;
            for (int w = 0; w < warps; w++) {
                int state = run_warp(reverse ? warps - 1 - w : w);
                if (state < 0) return state;
                waiting |= state;
            }
        }
    }
    return 0;
}
