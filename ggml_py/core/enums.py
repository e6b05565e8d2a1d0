# Generated from ggml's headers by `python -m codegen`. Do not edit.
"""ggml's enumerations."""

from enum import IntEnum


class Type(IntEnum):
    F32 = 0
    F16 = 1
    Q4_0 = 2
    Q4_1 = 3
    Q5_0 = 6
    Q5_1 = 7
    Q8_0 = 8
    Q8_1 = 9
    Q2_K = 10
    Q3_K = 11
    Q4_K = 12
    Q5_K = 13
    Q6_K = 14
    Q8_K = 15
    IQ2_XXS = 16
    IQ2_XS = 17
    IQ3_XXS = 18
    IQ1_S = 19
    IQ4_NL = 20
    IQ3_S = 21
    IQ2_S = 22
    IQ4_XS = 23
    I8 = 24
    I16 = 25
    I32 = 26
    I64 = 27
    F64 = 28
    IQ1_M = 29
    BF16 = 30
    TQ1_0 = 34
    TQ2_0 = 35
    MXFP4 = 39
    NVFP4 = 40
    Q1_0 = 41
    Q2_0 = 42
    F8_E4M3 = 43


class Op(IntEnum):
    NONE = 0
    DUP = 1
    ADD = 2
    ADD_ID = 3
    ACC = 4
    SUB = 5
    MUL = 6
    DIV = 7
    SQR = 8
    SQRT = 9
    LOG = 10
    SIN = 11
    COS = 12
    SUM = 13
    SUM_ROWS = 14
    CUMSUM = 15
    MEAN = 16
    ARGMAX = 17
    COUNT_EQUAL = 18
    REPEAT = 19
    REPEAT_BACK = 20
    CONCAT = 21
    SILU_BACK = 22
    NORM = 23
    RMS_NORM = 24
    RMS_NORM_BACK = 25
    GROUP_NORM = 26
    L2_NORM = 27
    MUL_MAT = 28
    MUL_MAT_ID = 29
    OUT_PROD = 30
    SCALE = 31
    SET = 32
    CPY = 33
    CONT = 34
    RESHAPE = 35
    VIEW = 36
    PERMUTE = 37
    TRANSPOSE = 38
    GET_ROWS = 39
    GET_ROWS_BACK = 40
    SET_ROWS = 41
    DIAG = 42
    SOFT_MAX = 43
    SOFT_MAX_BACK = 44
    ROPE = 45
    ROPE_BACK = 46
    CLAMP = 47
    CONV_TRANSPOSE_1D = 48
    IM2COL = 49
    IM2COL_BACK = 50
    IM2COL_3D = 51
    COL2IM_1D = 52
    CONV_2D = 53
    CONV_3D = 54
    CONV_2D_DW = 55
    CONV_TRANSPOSE_2D = 56
    POOL_1D = 57
    POOL_2D = 58
    POOL_2D_BACK = 59
    UPSCALE = 60
    PAD = 61
    PAD_REFLECT_1D = 62
    ROLL = 63
    ARANGE = 64
    TIMESTEP_EMBEDDING = 65
    ARGSORT = 66
    TOP_K = 67
    LEAKY_RELU = 68
    TRI = 69
    FILL = 70
    FLASH_ATTN_EXT = 71
    FLASH_ATTN_BACK = 72
    SSM_CONV = 73
    SSM_SCAN = 74
    WIN_PART = 75
    WIN_UNPART = 76
    GET_REL_POS = 77
    ADD_REL_POS = 78
    RWKV_WKV6 = 79
    GATED_LINEAR_ATTN = 80
    RWKV_WKV7 = 81
    SOLVE_TRI = 82
    GATED_DELTA_NET = 83
    LIGHTNING_INDEXER = 84
    DSV4_HC_COMB = 85
    DSV4_HC_PRE = 86
    DSV4_HC_POST = 87
    TOP_K_MASK = 88
    UNARY = 89
    MAP_CUSTOM1 = 90
    MAP_CUSTOM2 = 91
    MAP_CUSTOM3 = 92
    CUSTOM = 93
    CROSS_ENTROPY_LOSS = 94
    CROSS_ENTROPY_LOSS_BACK = 95
    OPT_STEP_ADAMW = 96
    OPT_STEP_SGD = 97
    GLU = 98
    SLEEP = 99
    SIGMOID_BACK = 100


class UnaryOp(IntEnum):
    ABS = 0
    SGN = 1
    NEG = 2
    STEP = 3
    TANH = 4
    ELU = 5
    RELU = 6
    SIGMOID = 7
    GELU = 8
    GELU_QUICK = 9
    SILU = 10
    HARDSWISH = 11
    HARDSIGMOID = 12
    EXP = 13
    EXPM1 = 14
    SOFTPLUS = 15
    GELU_ERF = 16
    XIELU = 17
    FLOOR = 18
    CEIL = 19
    ROUND = 20
    TRUNC = 21


class GluOp(IntEnum):
    REGLU = 0
    GEGLU = 1
    SWIGLU = 2
    SWIGLU_OAI = 3
    GEGLU_ERF = 4
    GEGLU_QUICK = 5
    SWIGLU_CLAMP = 6


class Pool(IntEnum):
    MAX = 0
    AVG = 1


class Hint(IntEnum):
    NONE = 0
    SRC0_IS_HADAMARD = 1


class Prec(IntEnum):
    UNDEFINED = 0
    F32 = 10
    BF16 = 15
    F16 = 20
    Q8 = 30
    Q4 = 40


class ScaleMode(IntEnum):
    NEAREST = 0
    BILINEAR = 1
    BICUBIC = 2


class ScaleFlag(IntEnum):
    ALIGN_CORNERS = 256
    ANTIALIAS = 512


class SortOrder(IntEnum):
    ASC = 0
    DESC = 1


class TriType(IntEnum):
    UPPER_DIAG = 0
    UPPER = 1
    LOWER_DIAG = 2
    LOWER = 3


class RopeMode(IntEnum):
    NORMAL = 0
    NEOX = 2
    MROPE = 8
    VISION = 24
    IMROPE = 40
