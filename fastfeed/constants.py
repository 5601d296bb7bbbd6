"""Numbers that every backend shares. Saved feed states depend on those before SLOT_ALIGN, which can never change."""

IGNORE_INDEX = -100  # the label of a token that is not learnt, as in torch and transformers

# The shuffle
ROUNDS = 8  # of the Feistel network
MIN_BITS = 8  # on a smaller domain the Feistel network reaches some orders far more often than others
MULTIPLIERS = (0x21F0AAAD, 0x735A2D97)  # both under 2^31, so that a 32-bit product never overflows an int64
LOW_32 = 0xFFFFFFFF
FILLER = -1  # the sample index of a row that only evens out the ranks
UNSHUFFLED = -1  # the shuffle key of a feed that does not shuffle

# Mixtures
LIMB = 30  # bits: a share is a fraction of 2 ** (2 * LIMB), and is multiplied in halves so that nothing overflows

# Masked language modelling, in tenths of the chosen tokens. The last tenth stays as it is.
MASK_SHARE = 8
RANDOM_SHARE = 1

SLOT_ALIGN = 16  # values: each batch of a column starts on a 16-byte boundary, so that stores can be 128 bits wide

NEGLIGIBLE = -1e4  # a logit this far below the largest has a probability of 0. It stands for -inf, since 0 * inf is NaN

FP8_LARGEST = 448.0  # the largest value of e4m3
DROPOUT_BITS = 24  # the random bits for each value, as many as a uniform float32 has
MAX_SEQ_LEN = 1 << 24  # columns are int32, and a launch grid holds 65,535 runs of 1024
OVERFLOWS = ("split", "truncate", "drop", "error")  # what may become of a document that is longer than a row
