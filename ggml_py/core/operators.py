# Generated from ggml's headers by `python -m codegen`. Do not edit.
"""ggml's operators, by their C names less the prefix. ggml.h documents them."""

from collections.abc import Sequence

from ggml_py.core.builder import Builder, optional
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
from ggml_py.core.tensor import Tensor


class Operators(Builder):
    def new_tensor_1d(self, type: Type, ne0: int) -> Tensor:
        return self._build("new_tensor_1d", (), type, ne0)

    def new_tensor_2d(self, type: Type, ne0: int, ne1: int) -> Tensor:
        return self._build("new_tensor_2d", (), type, ne0, ne1)

    def new_tensor_3d(self, type: Type, ne0: int, ne1: int, ne2: int) -> Tensor:
        return self._build("new_tensor_3d", (), type, ne0, ne1, ne2)

    def new_tensor_4d(self, type: Type, ne0: int, ne1: int, ne2: int, ne3: int) -> Tensor:
        return self._build("new_tensor_4d", (), type, ne0, ne1, ne2, ne3)

    def dup_tensor(self, src: Tensor) -> Tensor:
        return self._build("dup_tensor", (src,))

    def view_tensor(self, src: Tensor) -> Tensor:
        return self._build("view_tensor", (src,))

    def dup(self, a: Tensor) -> Tensor:
        return self._build("dup", (a,))

    def dup_inplace(self, a: Tensor) -> Tensor:
        return self._build("dup_inplace", (a,))

    def add(self, a: Tensor, b: Tensor) -> Tensor:
        return self._build("add", (a, b))

    def add_inplace(self, a: Tensor, b: Tensor) -> Tensor:
        return self._build("add_inplace", (a, b))

    def add_cast(self, a: Tensor, b: Tensor, type: Type) -> Tensor:
        return self._build("add_cast", (a, b), type)

    def add_id(self, a: Tensor, b: Tensor, ids: Tensor) -> Tensor:
        return self._build("add_id", (a, b, ids))

    def acc(self, a: Tensor, b: Tensor, nb1: int, nb2: int, nb3: int, offset: int) -> Tensor:
        return self._build("acc", (a, b), nb1, nb2, nb3, offset)

    def acc_inplace(self, a: Tensor, b: Tensor, nb1: int, nb2: int, nb3: int, offset: int) -> Tensor:
        return self._build("acc_inplace", (a, b), nb1, nb2, nb3, offset)

    def sub(self, a: Tensor, b: Tensor) -> Tensor:
        return self._build("sub", (a, b))

    def sub_inplace(self, a: Tensor, b: Tensor) -> Tensor:
        return self._build("sub_inplace", (a, b))

    def mul(self, a: Tensor, b: Tensor) -> Tensor:
        return self._build("mul", (a, b))

    def mul_inplace(self, a: Tensor, b: Tensor) -> Tensor:
        return self._build("mul_inplace", (a, b))

    def div(self, a: Tensor, b: Tensor) -> Tensor:
        return self._build("div", (a, b))

    def div_inplace(self, a: Tensor, b: Tensor) -> Tensor:
        return self._build("div_inplace", (a, b))

    def sqr(self, a: Tensor) -> Tensor:
        return self._build("sqr", (a,))

    def sqr_inplace(self, a: Tensor) -> Tensor:
        return self._build("sqr_inplace", (a,))

    def sqrt(self, a: Tensor) -> Tensor:
        return self._build("sqrt", (a,))

    def sqrt_inplace(self, a: Tensor) -> Tensor:
        return self._build("sqrt_inplace", (a,))

    def log(self, a: Tensor) -> Tensor:
        return self._build("log", (a,))

    def log_inplace(self, a: Tensor) -> Tensor:
        return self._build("log_inplace", (a,))

    def expm1(self, a: Tensor) -> Tensor:
        return self._build("expm1", (a,))

    def expm1_inplace(self, a: Tensor) -> Tensor:
        return self._build("expm1_inplace", (a,))

    def softplus(self, a: Tensor) -> Tensor:
        return self._build("softplus", (a,))

    def softplus_inplace(self, a: Tensor) -> Tensor:
        return self._build("softplus_inplace", (a,))

    def sin(self, a: Tensor) -> Tensor:
        return self._build("sin", (a,))

    def sin_inplace(self, a: Tensor) -> Tensor:
        return self._build("sin_inplace", (a,))

    def cos(self, a: Tensor) -> Tensor:
        return self._build("cos", (a,))

    def cos_inplace(self, a: Tensor) -> Tensor:
        return self._build("cos_inplace", (a,))

    def sum(self, a: Tensor) -> Tensor:
        return self._build("sum", (a,))

    def sum_rows(self, a: Tensor) -> Tensor:
        return self._build("sum_rows", (a,))

    def cumsum(self, a: Tensor) -> Tensor:
        return self._build("cumsum", (a,))

    def mean(self, a: Tensor) -> Tensor:
        return self._build("mean", (a,))

    def argmax(self, a: Tensor) -> Tensor:
        return self._build("argmax", (a,))

    def count_equal(self, a: Tensor, b: Tensor) -> Tensor:
        return self._build("count_equal", (a, b))

    def repeat(self, a: Tensor, b: Tensor) -> Tensor:
        return self._build("repeat", (a, b))

    def repeat_4d(self, a: Tensor, ne0: int, ne1: int, ne2: int, ne3: int) -> Tensor:
        return self._build("repeat_4d", (a,), ne0, ne1, ne2, ne3)

    def repeat_back(self, a: Tensor, b: Tensor) -> Tensor:
        return self._build("repeat_back", (a, b))

    def concat(self, a: Tensor, b: Tensor, dim: int) -> Tensor:
        return self._build("concat", (a, b), dim)

    def abs(self, a: Tensor) -> Tensor:
        return self._build("abs", (a,))

    def abs_inplace(self, a: Tensor) -> Tensor:
        return self._build("abs_inplace", (a,))

    def sgn(self, a: Tensor) -> Tensor:
        return self._build("sgn", (a,))

    def sgn_inplace(self, a: Tensor) -> Tensor:
        return self._build("sgn_inplace", (a,))

    def neg(self, a: Tensor) -> Tensor:
        return self._build("neg", (a,))

    def neg_inplace(self, a: Tensor) -> Tensor:
        return self._build("neg_inplace", (a,))

    def step(self, a: Tensor) -> Tensor:
        return self._build("step", (a,))

    def step_inplace(self, a: Tensor) -> Tensor:
        return self._build("step_inplace", (a,))

    def tanh(self, a: Tensor) -> Tensor:
        return self._build("tanh", (a,))

    def tanh_inplace(self, a: Tensor) -> Tensor:
        return self._build("tanh_inplace", (a,))

    def elu(self, a: Tensor) -> Tensor:
        return self._build("elu", (a,))

    def elu_inplace(self, a: Tensor) -> Tensor:
        return self._build("elu_inplace", (a,))

    def relu(self, a: Tensor) -> Tensor:
        return self._build("relu", (a,))

    def leaky_relu(self, a: Tensor, negative_slope: float, inplace: bool) -> Tensor:
        return self._build("leaky_relu", (a,), negative_slope, inplace)

    def relu_inplace(self, a: Tensor) -> Tensor:
        return self._build("relu_inplace", (a,))

    def sigmoid(self, a: Tensor) -> Tensor:
        return self._build("sigmoid", (a,))

    def sigmoid_inplace(self, a: Tensor) -> Tensor:
        return self._build("sigmoid_inplace", (a,))

    def gelu(self, a: Tensor) -> Tensor:
        return self._build("gelu", (a,))

    def gelu_inplace(self, a: Tensor) -> Tensor:
        return self._build("gelu_inplace", (a,))

    def gelu_erf(self, a: Tensor) -> Tensor:
        return self._build("gelu_erf", (a,))

    def gelu_erf_inplace(self, a: Tensor) -> Tensor:
        return self._build("gelu_erf_inplace", (a,))

    def gelu_quick(self, a: Tensor) -> Tensor:
        return self._build("gelu_quick", (a,))

    def gelu_quick_inplace(self, a: Tensor) -> Tensor:
        return self._build("gelu_quick_inplace", (a,))

    def silu(self, a: Tensor) -> Tensor:
        return self._build("silu", (a,))

    def silu_inplace(self, a: Tensor) -> Tensor:
        return self._build("silu_inplace", (a,))

    def silu_back(self, a: Tensor, b: Tensor) -> Tensor:
        return self._build("silu_back", (a, b))

    def sigmoid_back(self, a: Tensor, b: Tensor) -> Tensor:
        return self._build("sigmoid_back", (a, b))

    def hardswish(self, a: Tensor) -> Tensor:
        return self._build("hardswish", (a,))

    def hardsigmoid(self, a: Tensor) -> Tensor:
        return self._build("hardsigmoid", (a,))

    def exp(self, a: Tensor) -> Tensor:
        return self._build("exp", (a,))

    def exp_inplace(self, a: Tensor) -> Tensor:
        return self._build("exp_inplace", (a,))

    def floor(self, a: Tensor) -> Tensor:
        return self._build("floor", (a,))

    def floor_inplace(self, a: Tensor) -> Tensor:
        return self._build("floor_inplace", (a,))

    def ceil(self, a: Tensor) -> Tensor:
        return self._build("ceil", (a,))

    def ceil_inplace(self, a: Tensor) -> Tensor:
        return self._build("ceil_inplace", (a,))

    def round(self, a: Tensor) -> Tensor:
        return self._build("round", (a,))

    def round_inplace(self, a: Tensor) -> Tensor:
        return self._build("round_inplace", (a,))

    def trunc(self, a: Tensor) -> Tensor:
        return self._build("trunc", (a,))

    def trunc_inplace(self, a: Tensor) -> Tensor:
        return self._build("trunc_inplace", (a,))

    def xielu(self, a: Tensor, alpha_n: float, alpha_p: float, beta: float, eps: float) -> Tensor:
        return self._build("xielu", (a,), alpha_n, alpha_p, beta, eps)

    def glu(self, a: Tensor, op: GluOp, swapped: bool) -> Tensor:
        return self._build("glu", (a,), op, swapped)

    def reglu(self, a: Tensor) -> Tensor:
        return self._build("reglu", (a,))

    def reglu_swapped(self, a: Tensor) -> Tensor:
        return self._build("reglu_swapped", (a,))

    def geglu(self, a: Tensor) -> Tensor:
        return self._build("geglu", (a,))

    def geglu_swapped(self, a: Tensor) -> Tensor:
        return self._build("geglu_swapped", (a,))

    def swiglu(self, a: Tensor) -> Tensor:
        return self._build("swiglu", (a,))

    def swiglu_swapped(self, a: Tensor) -> Tensor:
        return self._build("swiglu_swapped", (a,))

    def geglu_erf(self, a: Tensor) -> Tensor:
        return self._build("geglu_erf", (a,))

    def geglu_erf_swapped(self, a: Tensor) -> Tensor:
        return self._build("geglu_erf_swapped", (a,))

    def geglu_quick(self, a: Tensor) -> Tensor:
        return self._build("geglu_quick", (a,))

    def geglu_quick_swapped(self, a: Tensor) -> Tensor:
        return self._build("geglu_quick_swapped", (a,))

    def glu_split(self, a: Tensor, b: Tensor, op: GluOp) -> Tensor:
        return self._build("glu_split", (a, b), op)

    def reglu_split(self, a: Tensor, b: Tensor) -> Tensor:
        return self._build("reglu_split", (a, b))

    def geglu_split(self, a: Tensor, b: Tensor) -> Tensor:
        return self._build("geglu_split", (a, b))

    def swiglu_split(self, a: Tensor, b: Tensor) -> Tensor:
        return self._build("swiglu_split", (a, b))

    def geglu_erf_split(self, a: Tensor, b: Tensor) -> Tensor:
        return self._build("geglu_erf_split", (a, b))

    def geglu_quick_split(self, a: Tensor, b: Tensor) -> Tensor:
        return self._build("geglu_quick_split", (a, b))

    def swiglu_oai(self, a: Tensor, b: Tensor, alpha: float, limit: float) -> Tensor:
        return self._build("swiglu_oai", (a, b), alpha, limit)

    def swiglu_clamp(self, a: Tensor, b: Tensor, limit: float) -> Tensor:
        return self._build("swiglu_clamp", (a, b), limit)

    def norm(self, a: Tensor, eps: float) -> Tensor:
        return self._build("norm", (a,), eps)

    def norm_inplace(self, a: Tensor, eps: float) -> Tensor:
        return self._build("norm_inplace", (a,), eps)

    def rms_norm(self, a: Tensor, eps: float) -> Tensor:
        return self._build("rms_norm", (a,), eps)

    def rms_norm_inplace(self, a: Tensor, eps: float) -> Tensor:
        return self._build("rms_norm_inplace", (a,), eps)

    def group_norm(self, a: Tensor, n_groups: int, eps: float) -> Tensor:
        return self._build("group_norm", (a,), n_groups, eps)

    def group_norm_inplace(self, a: Tensor, n_groups: int, eps: float) -> Tensor:
        return self._build("group_norm_inplace", (a,), n_groups, eps)

    def l2_norm(self, a: Tensor, eps: float) -> Tensor:
        return self._build("l2_norm", (a,), eps)

    def l2_norm_inplace(self, a: Tensor, eps: float) -> Tensor:
        return self._build("l2_norm_inplace", (a,), eps)

    def rms_norm_back(self, a: Tensor, b: Tensor, eps: float) -> Tensor:
        return self._build("rms_norm_back", (a, b), eps)

    def prec_set_acc(self, a: Tensor, prec: Prec) -> Tensor:
        return self._adjust("prec_set_acc", (a,), prec)

    def prec_set_src(self, a: Tensor, prec: Prec, idx: int) -> Tensor:
        return self._adjust("prec_set_src", (a,), prec, idx)

    def mul_mat(self, a: Tensor, b: Tensor) -> Tensor:
        return self._build("mul_mat", (a, b))

    def mul_mat_set_hint(self, a: Tensor, hint: Hint) -> Tensor:
        return self._adjust("mul_mat_set_hint", (a,), hint)

    def mul_mat_id(self, as_: Tensor, b: Tensor, ids: Tensor) -> Tensor:
        return self._build("mul_mat_id", (as_, b, ids))

    def out_prod(self, a: Tensor, b: Tensor) -> Tensor:
        return self._build("out_prod", (a, b))

    def scale(self, a: Tensor, s: float) -> Tensor:
        return self._build("scale", (a,), s)

    def scale_inplace(self, a: Tensor, s: float) -> Tensor:
        return self._build("scale_inplace", (a,), s)

    def scale_bias(self, a: Tensor, s: float, b: float) -> Tensor:
        return self._build("scale_bias", (a,), s, b)

    def scale_bias_inplace(self, a: Tensor, s: float, b: float) -> Tensor:
        return self._build("scale_bias_inplace", (a,), s, b)

    def set(self, a: Tensor, b: Tensor, nb1: int, nb2: int, nb3: int, offset: int) -> Tensor:
        return self._build("set", (a, b), nb1, nb2, nb3, offset)

    def set_inplace(self, a: Tensor, b: Tensor, nb1: int, nb2: int, nb3: int, offset: int) -> Tensor:
        return self._build("set_inplace", (a, b), nb1, nb2, nb3, offset)

    def set_1d(self, a: Tensor, b: Tensor, offset: int) -> Tensor:
        return self._build("set_1d", (a, b), offset)

    def set_1d_inplace(self, a: Tensor, b: Tensor, offset: int) -> Tensor:
        return self._build("set_1d_inplace", (a, b), offset)

    def set_2d(self, a: Tensor, b: Tensor, nb1: int, offset: int) -> Tensor:
        return self._build("set_2d", (a, b), nb1, offset)

    def set_2d_inplace(self, a: Tensor, b: Tensor, nb1: int, offset: int) -> Tensor:
        return self._build("set_2d_inplace", (a, b), nb1, offset)

    def cpy(self, a: Tensor, b: Tensor) -> Tensor:
        return self._build("cpy", (a, b))

    def cast(self, a: Tensor, type: Type) -> Tensor:
        return self._build("cast", (a,), type)

    def cont(self, a: Tensor) -> Tensor:
        return self._build("cont", (a,))

    def cont_1d(self, a: Tensor, ne0: int) -> Tensor:
        return self._build("cont_1d", (a,), ne0)

    def cont_2d(self, a: Tensor, ne0: int, ne1: int) -> Tensor:
        return self._build("cont_2d", (a,), ne0, ne1)

    def cont_3d(self, a: Tensor, ne0: int, ne1: int, ne2: int) -> Tensor:
        return self._build("cont_3d", (a,), ne0, ne1, ne2)

    def cont_4d(self, a: Tensor, ne0: int, ne1: int, ne2: int, ne3: int) -> Tensor:
        return self._build("cont_4d", (a,), ne0, ne1, ne2, ne3)

    def reshape(self, a: Tensor, b: Tensor) -> Tensor:
        return self._build("reshape", (a, b))

    def reshape_1d(self, a: Tensor, ne0: int) -> Tensor:
        return self._build("reshape_1d", (a,), ne0)

    def reshape_2d(self, a: Tensor, ne0: int, ne1: int) -> Tensor:
        return self._build("reshape_2d", (a,), ne0, ne1)

    def reshape_3d(self, a: Tensor, ne0: int, ne1: int, ne2: int) -> Tensor:
        return self._build("reshape_3d", (a,), ne0, ne1, ne2)

    def reshape_4d(self, a: Tensor, ne0: int, ne1: int, ne2: int, ne3: int) -> Tensor:
        return self._build("reshape_4d", (a,), ne0, ne1, ne2, ne3)

    def view_1d(self, a: Tensor, ne0: int, offset: int) -> Tensor:
        return self._build("view_1d", (a,), ne0, offset)

    def view_2d(self, a: Tensor, ne0: int, ne1: int, nb1: int, offset: int) -> Tensor:
        return self._build("view_2d", (a,), ne0, ne1, nb1, offset)

    def view_3d(self, a: Tensor, ne0: int, ne1: int, ne2: int, nb1: int, nb2: int, offset: int) -> Tensor:
        return self._build("view_3d", (a,), ne0, ne1, ne2, nb1, nb2, offset)

    def view_4d(
        self, a: Tensor, ne0: int, ne1: int, ne2: int, ne3: int, nb1: int, nb2: int, nb3: int, offset: int
    ) -> Tensor:
        return self._build("view_4d", (a,), ne0, ne1, ne2, ne3, nb1, nb2, nb3, offset)

    def permute(self, a: Tensor, axis0: int, axis1: int, axis2: int, axis3: int) -> Tensor:
        return self._build("permute", (a,), axis0, axis1, axis2, axis3)

    def transpose(self, a: Tensor) -> Tensor:
        return self._build("transpose", (a,))

    def get_rows(self, a: Tensor, b: Tensor) -> Tensor:
        return self._build("get_rows", (a, b))

    def get_rows_back(self, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        return self._build("get_rows_back", (a, b, c))

    def set_rows(self, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        return self._build("set_rows", (a, b, c))

    def diag(self, a: Tensor) -> Tensor:
        return self._build("diag", (a,))

    def clamp(self, a: Tensor, min: float, max: float) -> Tensor:
        return self._build("clamp", (a,), min, max)

    def clamp_inplace(self, a: Tensor, min: float, max: float) -> Tensor:
        return self._build("clamp_inplace", (a,), min, max)

    def soft_max(self, a: Tensor) -> Tensor:
        return self._build("soft_max", (a,))

    def soft_max_inplace(self, a: Tensor) -> Tensor:
        return self._build("soft_max_inplace", (a,))

    def soft_max_ext(self, a: Tensor, mask: Tensor | None, scale: float, max_bias: float) -> Tensor:
        return self._build("soft_max_ext", (a, optional(mask)), scale, max_bias)

    def soft_max_ext_inplace(self, a: Tensor, mask: Tensor | None, scale: float, max_bias: float) -> Tensor:
        return self._build("soft_max_ext_inplace", (a, optional(mask)), scale, max_bias)

    def soft_max_add_sinks(self, a: Tensor, sinks: Tensor) -> Tensor:
        return self._adjust("soft_max_add_sinks", (a, sinks))

    def soft_max_ext_back(self, a: Tensor, b: Tensor, scale: float, max_bias: float) -> Tensor:
        return self._build("soft_max_ext_back", (a, b), scale, max_bias)

    def soft_max_ext_back_inplace(self, a: Tensor, b: Tensor, scale: float, max_bias: float) -> Tensor:
        return self._build("soft_max_ext_back_inplace", (a, b), scale, max_bias)

    def rope(self, a: Tensor, b: Tensor, n_dims: int, mode: RopeMode) -> Tensor:
        return self._build("rope", (a, b), n_dims, mode)

    def rope_inplace(self, a: Tensor, b: Tensor, n_dims: int, mode: RopeMode) -> Tensor:
        return self._build("rope_inplace", (a, b), n_dims, mode)

    def rope_ext(
        self,
        a: Tensor,
        b: Tensor,
        c: Tensor | None,
        n_dims: int,
        mode: RopeMode,
        n_ctx_orig: int,
        freq_base: float,
        freq_scale: float,
        ext_factor: float,
        attn_factor: float,
        beta_fast: float,
        beta_slow: float,
    ) -> Tensor:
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
        a: Tensor,
        b: Tensor,
        c: Tensor | None,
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
    ) -> Tensor:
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
        a: Tensor,
        b: Tensor,
        c: Tensor | None,
        n_dims: int,
        mode: RopeMode,
        n_ctx_orig: int,
        freq_base: float,
        freq_scale: float,
        ext_factor: float,
        attn_factor: float,
        beta_fast: float,
        beta_slow: float,
    ) -> Tensor:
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
        a: Tensor,
        b: Tensor,
        c: Tensor | None,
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
    ) -> Tensor:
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
        a: Tensor,
        b: Tensor,
        c: Tensor | None,
        n_dims: int,
        mode: RopeMode,
        n_ctx_orig: int,
        freq_base: float,
        freq_scale: float,
        ext_factor: float,
        attn_factor: float,
        beta_fast: float,
        beta_slow: float,
    ) -> Tensor:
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
        a: Tensor,
        b: Tensor,
        c: Tensor | None,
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
    ) -> Tensor:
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

    def rope_set_offset(self, a: Tensor, n_offs: int) -> Tensor:
        return self._adjust("rope_set_offset", (a,), n_offs)

    def rope_set_truncate(self, a: Tensor, truncate: bool) -> Tensor:
        return self._adjust("rope_set_truncate", (a,), truncate)

    def im2col(
        self, a: Tensor, b: Tensor, s0: int, s1: int, p0: int, p1: int, d0: int, d1: int, is_2D: bool, dst_type: Type
    ) -> Tensor:
        return self._build("im2col", (a, b), s0, s1, p0, p1, d0, d1, is_2D, dst_type)

    def im2col_back(
        self, a: Tensor, b: Tensor, ne: Sequence[int], s0: int, s1: int, p0: int, p1: int, d0: int, d1: int, is_2D: bool
    ) -> Tensor:
        return self._build("im2col_back", (a, b), ne, s0, s1, p0, p1, d0, d1, is_2D)

    def col2im_1d(self, a: Tensor, s0: int, oc: int, p0: int) -> Tensor:
        return self._build("col2im_1d", (a,), s0, oc, p0)

    def conv_1d(self, a: Tensor, b: Tensor, s0: int, p0: int, d0: int) -> Tensor:
        return self._build("conv_1d", (a, b), s0, p0, d0)

    def conv_1d_ph(self, a: Tensor, b: Tensor, s: int, d: int) -> Tensor:
        return self._build("conv_1d_ph", (a, b), s, d)

    def conv_1d_dw(self, a: Tensor, b: Tensor, s0: int, p0: int, d0: int) -> Tensor:
        return self._build("conv_1d_dw", (a, b), s0, p0, d0)

    def conv_1d_dw_ph(self, a: Tensor, b: Tensor, s0: int, d0: int) -> Tensor:
        return self._build("conv_1d_dw_ph", (a, b), s0, d0)

    def conv_transpose_1d(self, a: Tensor, b: Tensor, s0: int, p0: int, d0: int) -> Tensor:
        return self._build("conv_transpose_1d", (a, b), s0, p0, d0)

    def conv_2d(self, a: Tensor, b: Tensor, s0: int, s1: int, p0: int, p1: int, d0: int, d1: int) -> Tensor:
        return self._build("conv_2d", (a, b), s0, s1, p0, p1, d0, d1)

    def im2col_3d(
        self,
        a: Tensor,
        b: Tensor,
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
    ) -> Tensor:
        return self._build("im2col_3d", (a, b), IC, s0, s1, s2, p0, p1, p2, d0, d1, d2, dst_type)

    def conv_3d(
        self,
        a: Tensor,
        b: Tensor,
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
    ) -> Tensor:
        return self._build("conv_3d", (a, b), IC, s0, s1, s2, p0, p1, p2, d0, d1, d2)

    def conv_2d_sk_p0(self, a: Tensor, b: Tensor) -> Tensor:
        return self._build("conv_2d_sk_p0", (a, b))

    def conv_2d_s1_ph(self, a: Tensor, b: Tensor) -> Tensor:
        return self._build("conv_2d_s1_ph", (a, b))

    def conv_2d_dw(self, a: Tensor, b: Tensor, s0: int, s1: int, p0: int, p1: int, d0: int, d1: int) -> Tensor:
        return self._build("conv_2d_dw", (a, b), s0, s1, p0, p1, d0, d1)

    def conv_2d_dw_direct(
        self, a: Tensor, b: Tensor, stride0: int, stride1: int, pad0: int, pad1: int, dilation0: int, dilation1: int
    ) -> Tensor:
        return self._build("conv_2d_dw_direct", (a, b), stride0, stride1, pad0, pad1, dilation0, dilation1)

    def conv_transpose_2d_p0(self, a: Tensor, b: Tensor, stride: int) -> Tensor:
        return self._build("conv_transpose_2d_p0", (a, b), stride)

    def conv_2d_direct(self, a: Tensor, b: Tensor, s0: int, s1: int, p0: int, p1: int, d0: int, d1: int) -> Tensor:
        return self._build("conv_2d_direct", (a, b), s0, s1, p0, p1, d0, d1)

    def conv_3d_direct(
        self,
        a: Tensor,
        b: Tensor,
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
    ) -> Tensor:
        return self._build(
            "conv_3d_direct", (a, b), s0, s1, s2, p0, p1, p2, d0, d1, d2, n_channels, n_batch, n_channels_out
        )

    def pool_1d(self, a: Tensor, op: Pool, k0: int, s0: int, p0: int) -> Tensor:
        return self._build("pool_1d", (a,), op, k0, s0, p0)

    def pool_2d(self, a: Tensor, op: Pool, k0: int, k1: int, s0: int, s1: int, p0: int, p1: int) -> Tensor:
        return self._build("pool_2d", (a,), op, k0, k1, s0, s1, p0, p1)

    def pool_2d_back(
        self, a: Tensor, af: Tensor, op: Pool, k0: int, k1: int, s0: int, s1: int, p0: int, p1: int
    ) -> Tensor:
        return self._build("pool_2d_back", (a, af), op, k0, k1, s0, s1, p0, p1)

    def upscale(self, a: Tensor, scale_factor: int, mode: ScaleMode) -> Tensor:
        return self._build("upscale", (a,), scale_factor, mode)

    def interpolate(self, a: Tensor, ne0: int, ne1: int, ne2: int, ne3: int, mode: int) -> Tensor:
        return self._build("interpolate", (a,), ne0, ne1, ne2, ne3, mode)

    def pad(self, a: Tensor, p0: int, p1: int, p2: int, p3: int) -> Tensor:
        return self._build("pad", (a,), p0, p1, p2, p3)

    def pad_circular(self, a: Tensor, p0: int, p1: int, p2: int, p3: int) -> Tensor:
        return self._build("pad_circular", (a,), p0, p1, p2, p3)

    def pad_ext(
        self, a: Tensor, lp0: int, rp0: int, lp1: int, rp1: int, lp2: int, rp2: int, lp3: int, rp3: int
    ) -> Tensor:
        return self._build("pad_ext", (a,), lp0, rp0, lp1, rp1, lp2, rp2, lp3, rp3)

    def pad_ext_circular(
        self, a: Tensor, lp0: int, rp0: int, lp1: int, rp1: int, lp2: int, rp2: int, lp3: int, rp3: int
    ) -> Tensor:
        return self._build("pad_ext_circular", (a,), lp0, rp0, lp1, rp1, lp2, rp2, lp3, rp3)

    def pad_reflect_1d(self, a: Tensor, p0: int, p1: int) -> Tensor:
        return self._build("pad_reflect_1d", (a,), p0, p1)

    def roll(self, a: Tensor, shift0: int, shift1: int, shift2: int, shift3: int) -> Tensor:
        return self._build("roll", (a,), shift0, shift1, shift2, shift3)

    def tri(self, a: Tensor, type: TriType) -> Tensor:
        return self._build("tri", (a,), type)

    def fill(self, a: Tensor, c: float) -> Tensor:
        return self._build("fill", (a,), c)

    def fill_inplace(self, a: Tensor, c: float) -> Tensor:
        return self._build("fill_inplace", (a,), c)

    def timestep_embedding(self, timesteps: Tensor, dim: int, max_period: int) -> Tensor:
        return self._build("timestep_embedding", (timesteps,), dim, max_period)

    def argsort(self, a: Tensor, order: SortOrder) -> Tensor:
        return self._build("argsort", (a,), order)

    def argsort_top_k(self, a: Tensor, k: int) -> Tensor:
        return self._build("argsort_top_k", (a,), k)

    def top_k(self, a: Tensor, k: int) -> Tensor:
        return self._build("top_k", (a,), k)

    def arange(self, start: float, stop: float, step: float) -> Tensor:
        return self._build("arange", (), start, stop, step)

    def flash_attn_ext(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, scale: float, max_bias: float, logit_softcap: float
    ) -> Tensor:
        return self._build("flash_attn_ext", (q, k, v, optional(mask)), scale, max_bias, logit_softcap)

    def flash_attn_ext_rows(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor,
        kv_rows: Tensor,
        scale: float,
        max_bias: float,
        logit_softcap: float,
    ) -> Tensor:
        return self._build("flash_attn_ext_rows", (q, k, v, mask, kv_rows), scale, max_bias, logit_softcap)

    def flash_attn_ext_set_n_kv_max(self, a: Tensor, n_kv_max: int) -> Tensor:
        return self._adjust("flash_attn_ext_set_n_kv_max", (a,), n_kv_max)

    def flash_attn_ext_add_sinks(self, a: Tensor, sinks: Tensor) -> Tensor:
        return self._adjust("flash_attn_ext_add_sinks", (a, sinks))

    def flash_attn_ext_add_indexed_bias(self, a: Tensor, table: Tensor, indices: Tensor) -> Tensor:
        return self._adjust("flash_attn_ext_add_indexed_bias", (a, table, indices))

    def flash_attn_back(self, q: Tensor, k: Tensor, v: Tensor, d: Tensor, masked: bool) -> Tensor:
        return self._build("flash_attn_back", (q, k, v, d), masked)

    def ssm_conv(self, sx: Tensor, c: Tensor) -> Tensor:
        return self._build("ssm_conv", (sx, c))

    def ssm_scan(
        self, s: Tensor, x: Tensor, dt: Tensor, A: Tensor, B: Tensor, C: Tensor, ids: Tensor, K: int
    ) -> Tensor:
        return self._build("ssm_scan", (s, x, dt, A, B, C, ids), K)

    def win_part(self, a: Tensor, w: int) -> Tensor:
        return self._build("win_part", (a,), w)

    def win_unpart(self, a: Tensor, w0: int, h0: int, w: int) -> Tensor:
        return self._build("win_unpart", (a,), w0, h0, w)

    def unary(self, a: Tensor, op: UnaryOp) -> Tensor:
        return self._build("unary", (a,), op)

    def unary_inplace(self, a: Tensor, op: UnaryOp) -> Tensor:
        return self._build("unary_inplace", (a,), op)

    def get_rel_pos(self, a: Tensor, qh: int, kh: int) -> Tensor:
        return self._build("get_rel_pos", (a,), qh, kh)

    def add_rel_pos(self, a: Tensor, pw: Tensor, ph: Tensor) -> Tensor:
        return self._build("add_rel_pos", (a, pw, ph))

    def add_rel_pos_inplace(self, a: Tensor, pw: Tensor, ph: Tensor) -> Tensor:
        return self._build("add_rel_pos_inplace", (a, pw, ph))

    def rwkv_wkv6(self, k: Tensor, v: Tensor, r: Tensor, tf: Tensor, td: Tensor, state: Tensor) -> Tensor:
        return self._build("rwkv_wkv6", (k, v, r, tf, td, state))

    def gated_linear_attn(self, k: Tensor, v: Tensor, q: Tensor, g: Tensor, state: Tensor, scale: float) -> Tensor:
        return self._build("gated_linear_attn", (k, v, q, g, state), scale)

    def rwkv_wkv7(self, r: Tensor, w: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, state: Tensor) -> Tensor:
        return self._build("rwkv_wkv7", (r, w, k, v, a, b, state))

    def solve_tri(self, a: Tensor, b: Tensor, left: bool, lower: bool, uni: bool) -> Tensor:
        return self._build("solve_tri", (a, b), left, lower, uni)

    def gated_delta_net_ext(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        g: Tensor,
        beta: Tensor,
        state: Tensor,
        pend_k: Tensor | None,
        pend_v: Tensor | None,
        pend_gb: Tensor | None,
        n_rep: Tensor | None,
        keep: bool,
    ) -> Tensor:
        return self._build(
            "gated_delta_net_ext",
            (q, k, v, g, beta, state, optional(pend_k), optional(pend_v), optional(pend_gb), optional(n_rep)),
            keep,
        )

    def gated_delta_net(
        self, q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, state: Tensor, K: int
    ) -> Tensor:
        return self._build("gated_delta_net", (q, k, v, g, beta, state), K)

    def lightning_indexer(self, q: Tensor, k: Tensor, weights: Tensor, mask: Tensor) -> Tensor:
        return self._build("lightning_indexer", (q, k, weights, mask))

    def dsv4_hc_comb(self, mixes: Tensor, scale: Tensor, base: Tensor, eps: float, n_iter: int) -> Tensor:
        return self._build("dsv4_hc_comb", (mixes, scale, base), eps, n_iter)

    def dsv4_hc_pre(self, x: Tensor, weights: Tensor) -> Tensor:
        return self._build("dsv4_hc_pre", (x, weights))

    def dsv4_hc_pre_gated(self, x: Tensor, gate: Tensor, scale: float) -> Tensor:
        return self._build("dsv4_hc_pre_gated", (x, gate), scale)

    def dsv4_hc_post(self, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor | None) -> Tensor:
        return self._build("dsv4_hc_post", (x, residual, post, optional(comb)))

    def top_k_mask(
        self, mask: Tensor, top_k: Tensor, score: Tensor | None, blocks: Tensor | None, extra: Tensor | None
    ) -> Tensor:
        return self._build("top_k_mask", (mask, top_k, optional(score), optional(blocks), optional(extra)))

    def sleep(self, a: Tensor, us: int) -> Tensor:
        return self._build("sleep", (a,), us)

    def cross_entropy_loss(self, a: Tensor, b: Tensor) -> Tensor:
        return self._build("cross_entropy_loss", (a, b))

    def cross_entropy_loss_back(self, a: Tensor, b: Tensor, c: Tensor) -> Tensor:
        return self._build("cross_entropy_loss_back", (a, b, c))

    def opt_step_adamw(self, a: Tensor, grad: Tensor, m: Tensor, v: Tensor, adamw_params: Tensor) -> Tensor:
        return self._build("opt_step_adamw", (a, grad, m, v, adamw_params))

    def opt_step_sgd(self, a: Tensor, grad: Tensor, sgd_params: Tensor) -> Tensor:
        return self._build("opt_step_sgd", (a, grad, sgd_params))
