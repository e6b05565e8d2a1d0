# Generated from ggml's headers by `python -m codegen`. Do not edit.
"""ggml's operators, by their C names less the prefix. ggml.h documents them."""

from collections.abc import Sequence

from ggml_py.core.builder import Builder, TensorT, optional
from ggml_py.core.enums import (
    GluOp,
    Hint,
    Pool,
    Prec,
    RopeMode,
    ScaleMode,
    SortOrder,
    TriType,
    Type,
    UnaryOp,
)


class Operators(Builder[TensorT]):
    def new_tensor_1d(self, type: Type, ne0: int) -> TensorT:
        return self._build("new_tensor_1d", (), type, ne0)

    def new_tensor_2d(self, type: Type, ne0: int, ne1: int) -> TensorT:
        return self._build("new_tensor_2d", (), type, ne0, ne1)

    def new_tensor_3d(self, type: Type, ne0: int, ne1: int, ne2: int) -> TensorT:
        return self._build("new_tensor_3d", (), type, ne0, ne1, ne2)

    def new_tensor_4d(self, type: Type, ne0: int, ne1: int, ne2: int, ne3: int) -> TensorT:
        return self._build("new_tensor_4d", (), type, ne0, ne1, ne2, ne3)

    def dup_tensor(self, src: TensorT) -> TensorT:
        return self._build("dup_tensor", (src,))

    def view_tensor(self, src: TensorT) -> TensorT:
        return self._build("view_tensor", (src,))

    def dup(self, a: TensorT) -> TensorT:
        return self._build("dup", (a,))

    def dup_inplace(self, a: TensorT) -> TensorT:
        return self._build("dup_inplace", (a,))

    def add(self, a: TensorT, b: TensorT) -> TensorT:
        return self._build("add", (a, b))

    def add_inplace(self, a: TensorT, b: TensorT) -> TensorT:
        return self._build("add_inplace", (a, b))

    def add_cast(self, a: TensorT, b: TensorT, type: Type) -> TensorT:
        return self._build("add_cast", (a, b), type)

    def add_id(self, a: TensorT, b: TensorT, ids: TensorT) -> TensorT:
        return self._build("add_id", (a, b, ids))

    def acc(self, a: TensorT, b: TensorT, nb1: int, nb2: int, nb3: int, offset: int) -> TensorT:
        return self._build("acc", (a, b), nb1, nb2, nb3, offset)

    def acc_inplace(self, a: TensorT, b: TensorT, nb1: int, nb2: int, nb3: int, offset: int) -> TensorT:
        return self._build("acc_inplace", (a, b), nb1, nb2, nb3, offset)

    def sub(self, a: TensorT, b: TensorT) -> TensorT:
        return self._build("sub", (a, b))

    def sub_inplace(self, a: TensorT, b: TensorT) -> TensorT:
        return self._build("sub_inplace", (a, b))

    def mul(self, a: TensorT, b: TensorT) -> TensorT:
        return self._build("mul", (a, b))

    def mul_inplace(self, a: TensorT, b: TensorT) -> TensorT:
        return self._build("mul_inplace", (a, b))

    def div(self, a: TensorT, b: TensorT) -> TensorT:
        return self._build("div", (a, b))

    def div_inplace(self, a: TensorT, b: TensorT) -> TensorT:
        return self._build("div_inplace", (a, b))

    def sqr(self, a: TensorT) -> TensorT:
        return self._build("sqr", (a,))

    def sqr_inplace(self, a: TensorT) -> TensorT:
        return self._build("sqr_inplace", (a,))

    def sqrt(self, a: TensorT) -> TensorT:
        return self._build("sqrt", (a,))

    def sqrt_inplace(self, a: TensorT) -> TensorT:
        return self._build("sqrt_inplace", (a,))

    def log(self, a: TensorT) -> TensorT:
        return self._build("log", (a,))

    def log_inplace(self, a: TensorT) -> TensorT:
        return self._build("log_inplace", (a,))

    def expm1(self, a: TensorT) -> TensorT:
        return self._build("expm1", (a,))

    def expm1_inplace(self, a: TensorT) -> TensorT:
        return self._build("expm1_inplace", (a,))

    def softplus(self, a: TensorT) -> TensorT:
        return self._build("softplus", (a,))

    def softplus_inplace(self, a: TensorT) -> TensorT:
        return self._build("softplus_inplace", (a,))

    def sin(self, a: TensorT) -> TensorT:
        return self._build("sin", (a,))

    def sin_inplace(self, a: TensorT) -> TensorT:
        return self._build("sin_inplace", (a,))

    def cos(self, a: TensorT) -> TensorT:
        return self._build("cos", (a,))

    def cos_inplace(self, a: TensorT) -> TensorT:
        return self._build("cos_inplace", (a,))

    def sum(self, a: TensorT) -> TensorT:
        return self._build("sum", (a,))

    def sum_rows(self, a: TensorT) -> TensorT:
        return self._build("sum_rows", (a,))

    def cumsum(self, a: TensorT) -> TensorT:
        return self._build("cumsum", (a,))

    def mean(self, a: TensorT) -> TensorT:
        return self._build("mean", (a,))

    def argmax(self, a: TensorT) -> TensorT:
        return self._build("argmax", (a,))

    def count_equal(self, a: TensorT, b: TensorT) -> TensorT:
        return self._build("count_equal", (a, b))

    def repeat(self, a: TensorT, b: TensorT) -> TensorT:
        return self._build("repeat", (a, b))

    def repeat_4d(self, a: TensorT, ne0: int, ne1: int, ne2: int, ne3: int) -> TensorT:
        return self._build("repeat_4d", (a,), ne0, ne1, ne2, ne3)

    def repeat_back(self, a: TensorT, b: TensorT) -> TensorT:
        return self._build("repeat_back", (a, b))

    def concat(self, a: TensorT, b: TensorT, dim: int) -> TensorT:
        return self._build("concat", (a, b), dim)

    def abs(self, a: TensorT) -> TensorT:
        return self._build("abs", (a,))

    def abs_inplace(self, a: TensorT) -> TensorT:
        return self._build("abs_inplace", (a,))

    def sgn(self, a: TensorT) -> TensorT:
        return self._build("sgn", (a,))

    def sgn_inplace(self, a: TensorT) -> TensorT:
        return self._build("sgn_inplace", (a,))

    def neg(self, a: TensorT) -> TensorT:
        return self._build("neg", (a,))

    def neg_inplace(self, a: TensorT) -> TensorT:
        return self._build("neg_inplace", (a,))

    def step(self, a: TensorT) -> TensorT:
        return self._build("step", (a,))

    def step_inplace(self, a: TensorT) -> TensorT:
        return self._build("step_inplace", (a,))

    def tanh(self, a: TensorT) -> TensorT:
        return self._build("tanh", (a,))

    def tanh_inplace(self, a: TensorT) -> TensorT:
        return self._build("tanh_inplace", (a,))

    def elu(self, a: TensorT) -> TensorT:
        return self._build("elu", (a,))

    def elu_inplace(self, a: TensorT) -> TensorT:
        return self._build("elu_inplace", (a,))

    def relu(self, a: TensorT) -> TensorT:
        return self._build("relu", (a,))

    def leaky_relu(self, a: TensorT, negative_slope: float, inplace: bool) -> TensorT:
        return self._build("leaky_relu", (a,), negative_slope, inplace)

    def relu_inplace(self, a: TensorT) -> TensorT:
        return self._build("relu_inplace", (a,))

    def sigmoid(self, a: TensorT) -> TensorT:
        return self._build("sigmoid", (a,))

    def sigmoid_inplace(self, a: TensorT) -> TensorT:
        return self._build("sigmoid_inplace", (a,))

    def gelu(self, a: TensorT) -> TensorT:
        return self._build("gelu", (a,))

    def gelu_inplace(self, a: TensorT) -> TensorT:
        return self._build("gelu_inplace", (a,))

    def gelu_erf(self, a: TensorT) -> TensorT:
        return self._build("gelu_erf", (a,))

    def gelu_erf_inplace(self, a: TensorT) -> TensorT:
        return self._build("gelu_erf_inplace", (a,))

    def gelu_quick(self, a: TensorT) -> TensorT:
        return self._build("gelu_quick", (a,))

    def gelu_quick_inplace(self, a: TensorT) -> TensorT:
        return self._build("gelu_quick_inplace", (a,))

    def silu(self, a: TensorT) -> TensorT:
        return self._build("silu", (a,))

    def silu_inplace(self, a: TensorT) -> TensorT:
        return self._build("silu_inplace", (a,))

    def silu_back(self, a: TensorT, b: TensorT) -> TensorT:
        return self._build("silu_back", (a, b))

    def sigmoid_back(self, a: TensorT, b: TensorT) -> TensorT:
        return self._build("sigmoid_back", (a, b))

    def hardswish(self, a: TensorT) -> TensorT:
        return self._build("hardswish", (a,))

    def hardsigmoid(self, a: TensorT) -> TensorT:
        return self._build("hardsigmoid", (a,))

    def exp(self, a: TensorT) -> TensorT:
        return self._build("exp", (a,))

    def exp_inplace(self, a: TensorT) -> TensorT:
        return self._build("exp_inplace", (a,))

    def floor(self, a: TensorT) -> TensorT:
        return self._build("floor", (a,))

    def floor_inplace(self, a: TensorT) -> TensorT:
        return self._build("floor_inplace", (a,))

    def ceil(self, a: TensorT) -> TensorT:
        return self._build("ceil", (a,))

    def ceil_inplace(self, a: TensorT) -> TensorT:
        return self._build("ceil_inplace", (a,))

    def round(self, a: TensorT) -> TensorT:
        return self._build("round", (a,))

    def round_inplace(self, a: TensorT) -> TensorT:
        return self._build("round_inplace", (a,))

    def trunc(self, a: TensorT) -> TensorT:
        return self._build("trunc", (a,))

    def trunc_inplace(self, a: TensorT) -> TensorT:
        return self._build("trunc_inplace", (a,))

    def xielu(self, a: TensorT, alpha_n: float, alpha_p: float, beta: float, eps: float) -> TensorT:
        return self._build("xielu", (a,), alpha_n, alpha_p, beta, eps)

    def glu(self, a: TensorT, op: GluOp, swapped: bool) -> TensorT:
        return self._build("glu", (a,), op, swapped)

    def reglu(self, a: TensorT) -> TensorT:
        return self._build("reglu", (a,))

    def reglu_swapped(self, a: TensorT) -> TensorT:
        return self._build("reglu_swapped", (a,))

    def geglu(self, a: TensorT) -> TensorT:
        return self._build("geglu", (a,))

    def geglu_swapped(self, a: TensorT) -> TensorT:
        return self._build("geglu_swapped", (a,))

    def swiglu(self, a: TensorT) -> TensorT:
        return self._build("swiglu", (a,))

    def swiglu_swapped(self, a: TensorT) -> TensorT:
        return self._build("swiglu_swapped", (a,))

    def geglu_erf(self, a: TensorT) -> TensorT:
        return self._build("geglu_erf", (a,))

    def geglu_erf_swapped(self, a: TensorT) -> TensorT:
        return self._build("geglu_erf_swapped", (a,))

    def geglu_quick(self, a: TensorT) -> TensorT:
        return self._build("geglu_quick", (a,))

    def geglu_quick_swapped(self, a: TensorT) -> TensorT:
        return self._build("geglu_quick_swapped", (a,))

    def glu_split(self, a: TensorT, b: TensorT, op: GluOp) -> TensorT:
        return self._build("glu_split", (a, b), op)

    def reglu_split(self, a: TensorT, b: TensorT) -> TensorT:
        return self._build("reglu_split", (a, b))

    def geglu_split(self, a: TensorT, b: TensorT) -> TensorT:
        return self._build("geglu_split", (a, b))

    def swiglu_split(self, a: TensorT, b: TensorT) -> TensorT:
        return self._build("swiglu_split", (a, b))

    def geglu_erf_split(self, a: TensorT, b: TensorT) -> TensorT:
        return self._build("geglu_erf_split", (a, b))

    def geglu_quick_split(self, a: TensorT, b: TensorT) -> TensorT:
        return self._build("geglu_quick_split", (a, b))

    def swiglu_oai(self, a: TensorT, b: TensorT, alpha: float, limit: float) -> TensorT:
        return self._build("swiglu_oai", (a, b), alpha, limit)

    def swiglu_clamp(self, a: TensorT, b: TensorT, limit: float) -> TensorT:
        return self._build("swiglu_clamp", (a, b), limit)

    def norm(self, a: TensorT, eps: float) -> TensorT:
        return self._build("norm", (a,), eps)

    def norm_inplace(self, a: TensorT, eps: float) -> TensorT:
        return self._build("norm_inplace", (a,), eps)

    def rms_norm(self, a: TensorT, eps: float) -> TensorT:
        return self._build("rms_norm", (a,), eps)

    def rms_norm_inplace(self, a: TensorT, eps: float) -> TensorT:
        return self._build("rms_norm_inplace", (a,), eps)

    def group_norm(self, a: TensorT, n_groups: int, eps: float) -> TensorT:
        return self._build("group_norm", (a,), n_groups, eps)

    def group_norm_inplace(self, a: TensorT, n_groups: int, eps: float) -> TensorT:
        return self._build("group_norm_inplace", (a,), n_groups, eps)

    def l2_norm(self, a: TensorT, eps: float) -> TensorT:
        return self._build("l2_norm", (a,), eps)

    def l2_norm_inplace(self, a: TensorT, eps: float) -> TensorT:
        return self._build("l2_norm_inplace", (a,), eps)

    def rms_norm_back(self, a: TensorT, b: TensorT, eps: float) -> TensorT:
        return self._build("rms_norm_back", (a, b), eps)

    def prec_set_acc(self, a: TensorT, prec: Prec) -> TensorT:
        return self._adjust("prec_set_acc", (a,), prec)

    def prec_set_src(self, a: TensorT, prec: Prec, idx: int) -> TensorT:
        return self._adjust("prec_set_src", (a,), prec, idx)

    def mul_mat(self, a: TensorT, b: TensorT) -> TensorT:
        return self._build("mul_mat", (a, b))

    def mul_mat_set_hint(self, a: TensorT, hint: Hint) -> TensorT:
        return self._adjust("mul_mat_set_hint", (a,), hint)

    def mul_mat_id(self, as_: TensorT, b: TensorT, ids: TensorT) -> TensorT:
        return self._build("mul_mat_id", (as_, b, ids))

    def out_prod(self, a: TensorT, b: TensorT) -> TensorT:
        return self._build("out_prod", (a, b))

    def scale(self, a: TensorT, s: float) -> TensorT:
        return self._build("scale", (a,), s)

    def scale_inplace(self, a: TensorT, s: float) -> TensorT:
        return self._build("scale_inplace", (a,), s)

    def scale_bias(self, a: TensorT, s: float, b: float) -> TensorT:
        return self._build("scale_bias", (a,), s, b)

    def scale_bias_inplace(self, a: TensorT, s: float, b: float) -> TensorT:
        return self._build("scale_bias_inplace", (a,), s, b)

    def set(self, a: TensorT, b: TensorT, nb1: int, nb2: int, nb3: int, offset: int) -> TensorT:
        return self._build("set", (a, b), nb1, nb2, nb3, offset)

    def set_inplace(self, a: TensorT, b: TensorT, nb1: int, nb2: int, nb3: int, offset: int) -> TensorT:
        return self._build("set_inplace", (a, b), nb1, nb2, nb3, offset)

    def set_1d(self, a: TensorT, b: TensorT, offset: int) -> TensorT:
        return self._build("set_1d", (a, b), offset)

    def set_1d_inplace(self, a: TensorT, b: TensorT, offset: int) -> TensorT:
        return self._build("set_1d_inplace", (a, b), offset)

    def set_2d(self, a: TensorT, b: TensorT, nb1: int, offset: int) -> TensorT:
        return self._build("set_2d", (a, b), nb1, offset)

    def set_2d_inplace(self, a: TensorT, b: TensorT, nb1: int, offset: int) -> TensorT:
        return self._build("set_2d_inplace", (a, b), nb1, offset)

    def cpy(self, a: TensorT, b: TensorT) -> TensorT:
        return self._build("cpy", (a, b))

    def cast(self, a: TensorT, type: Type) -> TensorT:
        return self._build("cast", (a,), type)

    def cont(self, a: TensorT) -> TensorT:
        return self._build("cont", (a,))

    def cont_1d(self, a: TensorT, ne0: int) -> TensorT:
        return self._build("cont_1d", (a,), ne0)

    def cont_2d(self, a: TensorT, ne0: int, ne1: int) -> TensorT:
        return self._build("cont_2d", (a,), ne0, ne1)

    def cont_3d(self, a: TensorT, ne0: int, ne1: int, ne2: int) -> TensorT:
        return self._build("cont_3d", (a,), ne0, ne1, ne2)

    def cont_4d(self, a: TensorT, ne0: int, ne1: int, ne2: int, ne3: int) -> TensorT:
        return self._build("cont_4d", (a,), ne0, ne1, ne2, ne3)

    def reshape(self, a: TensorT, b: TensorT) -> TensorT:
        return self._build("reshape", (a, b))

    def reshape_1d(self, a: TensorT, ne0: int) -> TensorT:
        return self._build("reshape_1d", (a,), ne0)

    def reshape_2d(self, a: TensorT, ne0: int, ne1: int) -> TensorT:
        return self._build("reshape_2d", (a,), ne0, ne1)

    def reshape_3d(self, a: TensorT, ne0: int, ne1: int, ne2: int) -> TensorT:
        return self._build("reshape_3d", (a,), ne0, ne1, ne2)

    def reshape_4d(self, a: TensorT, ne0: int, ne1: int, ne2: int, ne3: int) -> TensorT:
        return self._build("reshape_4d", (a,), ne0, ne1, ne2, ne3)

    def view_1d(self, a: TensorT, ne0: int, offset: int) -> TensorT:
        return self._build("view_1d", (a,), ne0, offset)

    def view_2d(self, a: TensorT, ne0: int, ne1: int, nb1: int, offset: int) -> TensorT:
        return self._build("view_2d", (a,), ne0, ne1, nb1, offset)

    def view_3d(self, a: TensorT, ne0: int, ne1: int, ne2: int, nb1: int, nb2: int, offset: int) -> TensorT:
        return self._build("view_3d", (a,), ne0, ne1, ne2, nb1, nb2, offset)

    def view_4d(
        self, a: TensorT, ne0: int, ne1: int, ne2: int, ne3: int, nb1: int, nb2: int, nb3: int, offset: int
    ) -> TensorT:
        return self._build("view_4d", (a,), ne0, ne1, ne2, ne3, nb1, nb2, nb3, offset)

    def permute(self, a: TensorT, axis0: int, axis1: int, axis2: int, axis3: int) -> TensorT:
        return self._build("permute", (a,), axis0, axis1, axis2, axis3)

    def transpose(self, a: TensorT) -> TensorT:
        return self._build("transpose", (a,))

    def get_rows(self, a: TensorT, b: TensorT) -> TensorT:
        return self._build("get_rows", (a, b))

    def get_rows_back(self, a: TensorT, b: TensorT, c: TensorT) -> TensorT:
        return self._build("get_rows_back", (a, b, c))

    def set_rows(self, a: TensorT, b: TensorT, c: TensorT) -> TensorT:
        return self._build("set_rows", (a, b, c))

    def diag(self, a: TensorT) -> TensorT:
        return self._build("diag", (a,))

    def clamp(self, a: TensorT, min: float, max: float) -> TensorT:
        return self._build("clamp", (a,), min, max)

    def clamp_inplace(self, a: TensorT, min: float, max: float) -> TensorT:
        return self._build("clamp_inplace", (a,), min, max)

    def soft_max(self, a: TensorT) -> TensorT:
        return self._build("soft_max", (a,))

    def soft_max_inplace(self, a: TensorT) -> TensorT:
        return self._build("soft_max_inplace", (a,))

    def soft_max_ext(self, a: TensorT, mask: TensorT | None, scale: float, max_bias: float) -> TensorT:
        return self._build("soft_max_ext", (a, optional(mask)), scale, max_bias)

    def soft_max_ext_inplace(self, a: TensorT, mask: TensorT | None, scale: float, max_bias: float) -> TensorT:
        return self._build("soft_max_ext_inplace", (a, optional(mask)), scale, max_bias)

    def soft_max_add_sinks(self, a: TensorT, sinks: TensorT) -> TensorT:
        return self._adjust("soft_max_add_sinks", (a, sinks))

    def soft_max_ext_back(self, a: TensorT, b: TensorT, scale: float, max_bias: float) -> TensorT:
        return self._build("soft_max_ext_back", (a, b), scale, max_bias)

    def soft_max_ext_back_inplace(self, a: TensorT, b: TensorT, scale: float, max_bias: float) -> TensorT:
        return self._build("soft_max_ext_back_inplace", (a, b), scale, max_bias)

    def rope(self, a: TensorT, b: TensorT, n_dims: int, mode: RopeMode) -> TensorT:
        return self._build("rope", (a, b), n_dims, mode)

    def rope_inplace(self, a: TensorT, b: TensorT, n_dims: int, mode: RopeMode) -> TensorT:
        return self._build("rope_inplace", (a, b), n_dims, mode)

    def rope_ext(
        self,
        a: TensorT,
        b: TensorT,
        c: TensorT | None,
        n_dims: int,
        mode: RopeMode,
        n_ctx_orig: int,
        freq_base: float,
        freq_scale: float,
        ext_factor: float,
        attn_factor: float,
        beta_fast: float,
        beta_slow: float,
    ) -> TensorT:
        return self._build(
            "rope_ext",
            (a, b, optional(c)),
            n_dims,
            mode,
            n_ctx_orig,
            freq_base,
            freq_scale,
            ext_factor,
            attn_factor,
            beta_fast,
            beta_slow,
        )

    def rope_multi(
        self,
        a: TensorT,
        b: TensorT,
        c: TensorT | None,
        n_dims: int,
        sections: Sequence[int],
        mode: RopeMode,
        n_ctx_orig: int,
        freq_base: float,
        freq_scale: float,
        ext_factor: float,
        attn_factor: float,
        beta_fast: float,
        beta_slow: float,
    ) -> TensorT:
        return self._build(
            "rope_multi",
            (a, b, optional(c)),
            n_dims,
            sections,
            mode,
            n_ctx_orig,
            freq_base,
            freq_scale,
            ext_factor,
            attn_factor,
            beta_fast,
            beta_slow,
        )

    def rope_ext_inplace(
        self,
        a: TensorT,
        b: TensorT,
        c: TensorT | None,
        n_dims: int,
        mode: RopeMode,
        n_ctx_orig: int,
        freq_base: float,
        freq_scale: float,
        ext_factor: float,
        attn_factor: float,
        beta_fast: float,
        beta_slow: float,
    ) -> TensorT:
        return self._build(
            "rope_ext_inplace",
            (a, b, optional(c)),
            n_dims,
            mode,
            n_ctx_orig,
            freq_base,
            freq_scale,
            ext_factor,
            attn_factor,
            beta_fast,
            beta_slow,
        )

    def rope_multi_inplace(
        self,
        a: TensorT,
        b: TensorT,
        c: TensorT | None,
        n_dims: int,
        sections: Sequence[int],
        mode: RopeMode,
        n_ctx_orig: int,
        freq_base: float,
        freq_scale: float,
        ext_factor: float,
        attn_factor: float,
        beta_fast: float,
        beta_slow: float,
    ) -> TensorT:
        return self._build(
            "rope_multi_inplace",
            (a, b, optional(c)),
            n_dims,
            sections,
            mode,
            n_ctx_orig,
            freq_base,
            freq_scale,
            ext_factor,
            attn_factor,
            beta_fast,
            beta_slow,
        )

    def rope_ext_back(
        self,
        a: TensorT,
        b: TensorT,
        c: TensorT | None,
        n_dims: int,
        mode: RopeMode,
        n_ctx_orig: int,
        freq_base: float,
        freq_scale: float,
        ext_factor: float,
        attn_factor: float,
        beta_fast: float,
        beta_slow: float,
    ) -> TensorT:
        return self._build(
            "rope_ext_back",
            (a, b, optional(c)),
            n_dims,
            mode,
            n_ctx_orig,
            freq_base,
            freq_scale,
            ext_factor,
            attn_factor,
            beta_fast,
            beta_slow,
        )

    def rope_multi_back(
        self,
        a: TensorT,
        b: TensorT,
        c: TensorT | None,
        n_dims: int,
        sections: Sequence[int],
        mode: RopeMode,
        n_ctx_orig: int,
        freq_base: float,
        freq_scale: float,
        ext_factor: float,
        attn_factor: float,
        beta_fast: float,
        beta_slow: float,
    ) -> TensorT:
        return self._build(
            "rope_multi_back",
            (a, b, optional(c)),
            n_dims,
            sections,
            mode,
            n_ctx_orig,
            freq_base,
            freq_scale,
            ext_factor,
            attn_factor,
            beta_fast,
            beta_slow,
        )

    def rope_set_offset(self, a: TensorT, n_offs: int) -> TensorT:
        return self._adjust("rope_set_offset", (a,), n_offs)

    def rope_set_truncate(self, a: TensorT, truncate: bool) -> TensorT:
        return self._adjust("rope_set_truncate", (a,), truncate)

    def im2col(
        self, a: TensorT, b: TensorT, s0: int, s1: int, p0: int, p1: int, d0: int, d1: int, is_2D: bool, dst_type: Type
    ) -> TensorT:
        return self._build("im2col", (a, b), s0, s1, p0, p1, d0, d1, is_2D, dst_type)

    def im2col_back(
        self,
        a: TensorT,
        b: TensorT,
        ne: Sequence[int],
        s0: int,
        s1: int,
        p0: int,
        p1: int,
        d0: int,
        d1: int,
        is_2D: bool,
    ) -> TensorT:
        return self._build("im2col_back", (a, b), ne, s0, s1, p0, p1, d0, d1, is_2D)

    def col2im_1d(self, a: TensorT, s0: int, oc: int, p0: int) -> TensorT:
        return self._build("col2im_1d", (a,), s0, oc, p0)

    def conv_1d(self, a: TensorT, b: TensorT, s0: int, p0: int, d0: int) -> TensorT:
        return self._build("conv_1d", (a, b), s0, p0, d0)

    def conv_1d_ph(self, a: TensorT, b: TensorT, s: int, d: int) -> TensorT:
        return self._build("conv_1d_ph", (a, b), s, d)

    def conv_1d_dw(self, a: TensorT, b: TensorT, s0: int, p0: int, d0: int) -> TensorT:
        return self._build("conv_1d_dw", (a, b), s0, p0, d0)

    def conv_1d_dw_ph(self, a: TensorT, b: TensorT, s0: int, d0: int) -> TensorT:
        return self._build("conv_1d_dw_ph", (a, b), s0, d0)

    def conv_transpose_1d(self, a: TensorT, b: TensorT, s0: int, p0: int, d0: int) -> TensorT:
        return self._build("conv_transpose_1d", (a, b), s0, p0, d0)

    def conv_2d(self, a: TensorT, b: TensorT, s0: int, s1: int, p0: int, p1: int, d0: int, d1: int) -> TensorT:
        return self._build("conv_2d", (a, b), s0, s1, p0, p1, d0, d1)

    def im2col_3d(
        self,
        a: TensorT,
        b: TensorT,
        IC: int,
        s0: int,
        s1: int,
        s2: int,
        p0: int,
        p1: int,
        p2: int,
        d0: int,
        d1: int,
        d2: int,
        dst_type: Type,
    ) -> TensorT:
        return self._build("im2col_3d", (a, b), IC, s0, s1, s2, p0, p1, p2, d0, d1, d2, dst_type)

    def conv_3d(
        self,
        a: TensorT,
        b: TensorT,
        IC: int,
        s0: int,
        s1: int,
        s2: int,
        p0: int,
        p1: int,
        p2: int,
        d0: int,
        d1: int,
        d2: int,
    ) -> TensorT:
        return self._build("conv_3d", (a, b), IC, s0, s1, s2, p0, p1, p2, d0, d1, d2)

    def conv_2d_sk_p0(self, a: TensorT, b: TensorT) -> TensorT:
        return self._build("conv_2d_sk_p0", (a, b))

    def conv_2d_s1_ph(self, a: TensorT, b: TensorT) -> TensorT:
        return self._build("conv_2d_s1_ph", (a, b))

    def conv_2d_dw(self, a: TensorT, b: TensorT, s0: int, s1: int, p0: int, p1: int, d0: int, d1: int) -> TensorT:
        return self._build("conv_2d_dw", (a, b), s0, s1, p0, p1, d0, d1)

    def conv_2d_dw_direct(
        self, a: TensorT, b: TensorT, stride0: int, stride1: int, pad0: int, pad1: int, dilation0: int, dilation1: int
    ) -> TensorT:
        return self._build("conv_2d_dw_direct", (a, b), stride0, stride1, pad0, pad1, dilation0, dilation1)

    def conv_transpose_2d_p0(self, a: TensorT, b: TensorT, stride: int) -> TensorT:
        return self._build("conv_transpose_2d_p0", (a, b), stride)

    def conv_2d_direct(self, a: TensorT, b: TensorT, s0: int, s1: int, p0: int, p1: int, d0: int, d1: int) -> TensorT:
        return self._build("conv_2d_direct", (a, b), s0, s1, p0, p1, d0, d1)

    def conv_3d_direct(
        self,
        a: TensorT,
        b: TensorT,
        s0: int,
        s1: int,
        s2: int,
        p0: int,
        p1: int,
        p2: int,
        d0: int,
        d1: int,
        d2: int,
        n_channels: int,
        n_batch: int,
        n_channels_out: int,
    ) -> TensorT:
        return self._build(
            "conv_3d_direct", (a, b), s0, s1, s2, p0, p1, p2, d0, d1, d2, n_channels, n_batch, n_channels_out
        )

    def pool_1d(self, a: TensorT, op: Pool, k0: int, s0: int, p0: int) -> TensorT:
        return self._build("pool_1d", (a,), op, k0, s0, p0)

    def pool_2d(self, a: TensorT, op: Pool, k0: int, k1: int, s0: int, s1: int, p0: int, p1: int) -> TensorT:
        return self._build("pool_2d", (a,), op, k0, k1, s0, s1, p0, p1)

    def pool_2d_back(
        self, a: TensorT, af: TensorT, op: Pool, k0: int, k1: int, s0: int, s1: int, p0: int, p1: int
    ) -> TensorT:
        return self._build("pool_2d_back", (a, af), op, k0, k1, s0, s1, p0, p1)

    def upscale(self, a: TensorT, scale_factor: int, mode: ScaleMode) -> TensorT:
        return self._build("upscale", (a,), scale_factor, mode)

    def interpolate(self, a: TensorT, ne0: int, ne1: int, ne2: int, ne3: int, mode: int) -> TensorT:
        return self._build("interpolate", (a,), ne0, ne1, ne2, ne3, mode)

    def pad(self, a: TensorT, p0: int, p1: int, p2: int, p3: int) -> TensorT:
        return self._build("pad", (a,), p0, p1, p2, p3)

    def pad_circular(self, a: TensorT, p0: int, p1: int, p2: int, p3: int) -> TensorT:
        return self._build("pad_circular", (a,), p0, p1, p2, p3)

    def pad_ext(
        self, a: TensorT, lp0: int, rp0: int, lp1: int, rp1: int, lp2: int, rp2: int, lp3: int, rp3: int
    ) -> TensorT:
        return self._build("pad_ext", (a,), lp0, rp0, lp1, rp1, lp2, rp2, lp3, rp3)

    def pad_ext_circular(
        self, a: TensorT, lp0: int, rp0: int, lp1: int, rp1: int, lp2: int, rp2: int, lp3: int, rp3: int
    ) -> TensorT:
        return self._build("pad_ext_circular", (a,), lp0, rp0, lp1, rp1, lp2, rp2, lp3, rp3)

    def pad_reflect_1d(self, a: TensorT, p0: int, p1: int) -> TensorT:
        return self._build("pad_reflect_1d", (a,), p0, p1)

    def roll(self, a: TensorT, shift0: int, shift1: int, shift2: int, shift3: int) -> TensorT:
        return self._build("roll", (a,), shift0, shift1, shift2, shift3)

    def tri(self, a: TensorT, type: TriType) -> TensorT:
        return self._build("tri", (a,), type)

    def fill(self, a: TensorT, c: float) -> TensorT:
        return self._build("fill", (a,), c)

    def fill_inplace(self, a: TensorT, c: float) -> TensorT:
        return self._build("fill_inplace", (a,), c)

    def timestep_embedding(self, timesteps: TensorT, dim: int, max_period: int) -> TensorT:
        return self._build("timestep_embedding", (timesteps,), dim, max_period)

    def argsort(self, a: TensorT, order: SortOrder) -> TensorT:
        return self._build("argsort", (a,), order)

    def argsort_top_k(self, a: TensorT, k: int) -> TensorT:
        return self._build("argsort_top_k", (a,), k)

    def top_k(self, a: TensorT, k: int) -> TensorT:
        return self._build("top_k", (a,), k)

    def arange(self, start: float, stop: float, step: float) -> TensorT:
        return self._build("arange", (), start, stop, step)

    def flash_attn_ext(
        self,
        q: TensorT,
        k: TensorT,
        v: TensorT,
        mask: TensorT | None,
        scale: float,
        max_bias: float,
        logit_softcap: float,
    ) -> TensorT:
        return self._build("flash_attn_ext", (q, k, v, optional(mask)), scale, max_bias, logit_softcap)

    def flash_attn_ext_rows(
        self,
        q: TensorT,
        k: TensorT,
        v: TensorT,
        mask: TensorT,
        kv_rows: TensorT,
        scale: float,
        max_bias: float,
        logit_softcap: float,
    ) -> TensorT:
        return self._build("flash_attn_ext_rows", (q, k, v, mask, kv_rows), scale, max_bias, logit_softcap)

    def flash_attn_ext_set_n_kv_max(self, a: TensorT, n_kv_max: int) -> TensorT:
        return self._adjust("flash_attn_ext_set_n_kv_max", (a,), n_kv_max)

    def flash_attn_ext_add_sinks(self, a: TensorT, sinks: TensorT) -> TensorT:
        return self._adjust("flash_attn_ext_add_sinks", (a, sinks))

    def flash_attn_ext_add_indexed_bias(self, a: TensorT, table: TensorT, indices: TensorT) -> TensorT:
        return self._adjust("flash_attn_ext_add_indexed_bias", (a, table, indices))

    def flash_attn_back(self, q: TensorT, k: TensorT, v: TensorT, d: TensorT, masked: bool) -> TensorT:
        return self._build("flash_attn_back", (q, k, v, d), masked)

    def ssm_conv(self, sx: TensorT, c: TensorT) -> TensorT:
        return self._build("ssm_conv", (sx, c))

    def ssm_scan(
        self, s: TensorT, x: TensorT, dt: TensorT, A: TensorT, B: TensorT, C: TensorT, ids: TensorT, K: int
    ) -> TensorT:
        return self._build("ssm_scan", (s, x, dt, A, B, C, ids), K)

    def win_part(self, a: TensorT, w: int) -> TensorT:
        return self._build("win_part", (a,), w)

    def win_unpart(self, a: TensorT, w0: int, h0: int, w: int) -> TensorT:
        return self._build("win_unpart", (a,), w0, h0, w)

    def unary(self, a: TensorT, op: UnaryOp) -> TensorT:
        return self._build("unary", (a,), op)

    def unary_inplace(self, a: TensorT, op: UnaryOp) -> TensorT:
        return self._build("unary_inplace", (a,), op)

    def get_rel_pos(self, a: TensorT, qh: int, kh: int) -> TensorT:
        return self._build("get_rel_pos", (a,), qh, kh)

    def add_rel_pos(self, a: TensorT, pw: TensorT, ph: TensorT) -> TensorT:
        return self._build("add_rel_pos", (a, pw, ph))

    def add_rel_pos_inplace(self, a: TensorT, pw: TensorT, ph: TensorT) -> TensorT:
        return self._build("add_rel_pos_inplace", (a, pw, ph))

    def rwkv_wkv6(self, k: TensorT, v: TensorT, r: TensorT, tf: TensorT, td: TensorT, state: TensorT) -> TensorT:
        return self._build("rwkv_wkv6", (k, v, r, tf, td, state))

    def gated_linear_attn(
        self, k: TensorT, v: TensorT, q: TensorT, g: TensorT, state: TensorT, scale: float
    ) -> TensorT:
        return self._build("gated_linear_attn", (k, v, q, g, state), scale)

    def rwkv_wkv7(
        self, r: TensorT, w: TensorT, k: TensorT, v: TensorT, a: TensorT, b: TensorT, state: TensorT
    ) -> TensorT:
        return self._build("rwkv_wkv7", (r, w, k, v, a, b, state))

    def solve_tri(self, a: TensorT, b: TensorT, left: bool, lower: bool, uni: bool) -> TensorT:
        return self._build("solve_tri", (a, b), left, lower, uni)

    def gated_delta_net_ext(
        self,
        q: TensorT,
        k: TensorT,
        v: TensorT,
        g: TensorT,
        beta: TensorT,
        state: TensorT,
        pend_k: TensorT | None,
        pend_v: TensorT | None,
        pend_gb: TensorT | None,
        n_rep: TensorT | None,
        keep: bool,
    ) -> TensorT:
        return self._build(
            "gated_delta_net_ext",
            (q, k, v, g, beta, state, optional(pend_k), optional(pend_v), optional(pend_gb), optional(n_rep)),
            keep,
        )

    def gated_delta_net(
        self, q: TensorT, k: TensorT, v: TensorT, g: TensorT, beta: TensorT, state: TensorT, K: int
    ) -> TensorT:
        return self._build("gated_delta_net", (q, k, v, g, beta, state), K)

    def lightning_indexer(self, q: TensorT, k: TensorT, weights: TensorT, mask: TensorT) -> TensorT:
        return self._build("lightning_indexer", (q, k, weights, mask))

    def dsv4_hc_comb(self, mixes: TensorT, scale: TensorT, base: TensorT, eps: float, n_iter: int) -> TensorT:
        return self._build("dsv4_hc_comb", (mixes, scale, base), eps, n_iter)

    def dsv4_hc_pre(self, x: TensorT, weights: TensorT) -> TensorT:
        return self._build("dsv4_hc_pre", (x, weights))

    def dsv4_hc_pre_gated(self, x: TensorT, gate: TensorT, scale: float) -> TensorT:
        return self._build("dsv4_hc_pre_gated", (x, gate), scale)

    def dsv4_hc_post(self, x: TensorT, residual: TensorT, post: TensorT, comb: TensorT | None) -> TensorT:
        return self._build("dsv4_hc_post", (x, residual, post, optional(comb)))

    def top_k_mask(
        self, mask: TensorT, top_k: TensorT, score: TensorT | None, blocks: TensorT | None, extra: TensorT | None
    ) -> TensorT:
        return self._build("top_k_mask", (mask, top_k, optional(score), optional(blocks), optional(extra)))

    def sleep(self, a: TensorT, us: int) -> TensorT:
        return self._build("sleep", (a,), us)

    def cross_entropy_loss(self, a: TensorT, b: TensorT) -> TensorT:
        return self._build("cross_entropy_loss", (a, b))

    def cross_entropy_loss_back(self, a: TensorT, b: TensorT, c: TensorT) -> TensorT:
        return self._build("cross_entropy_loss_back", (a, b, c))

    def opt_step_adamw(self, a: TensorT, grad: TensorT, m: TensorT, v: TensorT, adamw_params: TensorT) -> TensorT:
        return self._build("opt_step_adamw", (a, grad, m, v, adamw_params))

    def opt_step_sgd(self, a: TensorT, grad: TensorT, sgd_params: TensorT) -> TensorT:
        return self._build("opt_step_sgd", (a, grad, sgd_params))
