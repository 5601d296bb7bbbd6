/* Hopper's tensor memory accelerator, its barriers, and the warpgroup's matrix instruction. It follows runtime.c.
 *
 * Each finishes as it is issued, so a missing wait for one does not show. Only 16-bit values are known.
 */
typedef struct { u64 base, rows, columns, row_bytes, box_rows, box_columns, swizzle; } TensorMap;
typedef struct { u8 phase, expected; s16 pending; s32 bytes; } Barrier;

static Barrier *barrier_at(u32 address) { return (Barrier *)(shared + address); }

static void barrier_update(u32 address, int arrivals, int bytes) {
    Barrier *b = barrier_at(address);
    b->pending -= arrivals, b->bytes += bytes;
    if (!b->pending && !b->bytes) b->phase ^= 1, b->pending = b->expected;
}

/* A swizzle of 1, 2 or 3 permutes the 16-byte pieces within 32, 64 or 128 bytes. */
static inline u32 swizzled(u32 address, int swizzle) { return address ^ (address >> 7 & ((1 << swizzle) - 1)) << 4; }

/* What lies outside the tensor is read as 0, and is not written. Returns a fault, or the box's bytes. */
__attribute__((optimize("O2"))) static int copy_box(TensorMap *map, s32 x, s32 y, u32 address, int store) {
    int bytes = 2 * map->box_rows * map->box_columns;
    if (!map->base || address + bytes > SHARED_BYTES) return OUT_OF_BOUNDS;
    if (address % 128 || map->base % 16 || map->row_bytes % 16 || x % 8) return MISALIGNED;
    for (u64 i = 0; i < map->box_rows; i++)
        for (u64 j = 0; j < map->box_columns; j++) {
            u16 *near = (u16 *)(shared + swizzled(address + 2 * (i * map->box_columns + j), map->swizzle));
            u64 far = map->base + (y + i) * map->row_bytes + 2 * (x + j);
            int inside = y + i < map->rows && x + j < map->columns, fault = inside ? check_global(far, 2, store) : 0;
            if (fault) return fault;
            if (!store) *near = inside ? *(u16 *)far : 0;
            else if (inside) *(u16 *)far = *near;
        }
    return bytes;
}

/* The 16 values of one row of an operand whose depth is contiguous, and swizzled within 128 bytes. */
__attribute__((optimize("O2"))) static void operand_row(u64 descriptor, int row, float *out) {
    u32 start = ((descriptor & 0x3fff) << 4) + row / 8 * ((descriptor >> 32 & 0x3fff) << 4) + row % 8 * 128;
    for (int half = 0; half < 2; half++) {
        u32 at = start + 16 * half;
        u16 *values = (u16 *)(shared + (at ^ (at >> 3 & 0x70)));
        for (int k = 0; k < 8; k++) ((u32 *)out)[8 * half + k] = (u32)values[k] << 16;
    }
}

/* This thread's part of a 64 x `columns` product: two rows, and two neighbours in every eight columns. */
__attribute__((optimize("O2", "no-strict-aliasing")))
static int multiply(int tid, u64 *r, const int *sums, int columns, u64 left, u64 right, int adds) {
    if (left >> 62 != 1 || right >> 62 != 1) return MISALIGNED;
    float a[2][16], b[16];
    for (int i = 0; i < 2; i++) operand_row(left, tid % 128 / 32 * 16 + tid % 32 / 4 + 8 * i, a[i]);
    for (int n = 0; n < columns / 4; n++) {
        operand_row(right, n / 2 * 8 + tid % 4 * 2 + n % 2, b);
        for (int i = 0; i < 2; i++) {
            float *sum = (float *)(r + sums[n / 2 * 4 + 2 * i + n % 2]), total = adds ? *sum : 0;
            for (int k = 0; k < 16; k++) total += a[i][k] * b[k];
            *sum = total;
        }
    }
    return 0;
}
