//! Every operator, by name. To add one, add a line here and a case to `tests/oracle/export_cases.py`.

use super::arithmetic::{self as math, EQ, GE, GT, LE, LT, NE, Precision};
use super::quantized::{self, Packing, Parameter};
use super::{
    Body, Kernel, ScalarFn, Target, TensorFn, attention, copy, index, product, rows, scalar,
};

/// An operator whose last arguments are `out` and its result, which is `out` again.
const fn out(name: &'static str, run: TensorFn) -> Kernel {
    Kernel {
        name,
        body: Body::Tensor(Target::BeforeLast, run),
    }
}

/// An operator that changes its first argument.
const fn in_place(name: &'static str, run: TensorFn) -> Kernel {
    Kernel {
        name,
        body: Body::Tensor(Target::At(0), run),
    }
}

/// An operator that writes other arguments, or several.
const fn steps(name: &'static str, steps: &'static [(Target, TensorFn)]) -> Kernel {
    Kernel {
        name,
        body: Body::Steps(steps),
    }
}

/// An operator whose result, its last argument, is a number.
const fn number(name: &'static str, run: ScalarFn) -> Kernel {
    Kernel {
        name,
        body: Body::Scalar(run),
    }
}

#[rustfmt::skip]
pub(super) static KERNELS: &[Kernel] = &[
    out("aten::_to_copy.out", copy::convert),
    out("aten::alias_copy.out", copy::convert),
    out("aten::cat.out", copy::cat),
    out("aten::clone.out", copy::convert),
    out("aten::copy.out", copy::copy),
    in_place("aten::copy_", copy::copy),
    out("aten::expand_copy.out", copy::expand),
    out("aten::permute_copy.out", copy::permute),
    out("aten::select_copy.int_out", copy::select),
    out("aten::select_scatter.out", copy::select_scatter),
    out("aten::slice_copy.Tensor_out", copy::slice),
    out("aten::slice_scatter.out", copy::slice_scatter),
    out("aten::squeeze_copy.dim_out", copy::squeeze_one),
    out("aten::squeeze_copy.dims_out", copy::squeeze),
    out("aten::unsqueeze_copy.out", copy::unsqueeze),
    out("aten::view_copy.out", copy::view),
    out("dim_order_ops::_clone_dim_order.out", copy::convert),
    out("dim_order_ops::_to_dim_order_copy.out", copy::convert),
    in_place("executorch_prim::et_copy_index.tensor", copy::set_row),
    Kernel { name: "executorch_prim::et_view.default", body: Body::View },
    out("llama::fallback.out", copy::convert),

    out("aten::embedding.out", index::embedding),
    out("aten::index.Tensor_out", index::index),
    out("aten::index_put.out", index::index_put),
    in_place("aten::index_put_", index::index_put),
    out("aten::index_select.out", index::index_select),

    out("aten::arange.start_out", math::arange),
    out("aten::full.out", |args, out| math::full(args, out, 1)),
    out("aten::full_like.out", |args, out| math::full(args, out, 1)),
    out("aten::scalar_tensor.out", |args, out| math::full(args, out, 0)),

    out("aten::add.out", math::add),
    out("aten::add.Scalar_out", math::add),
    out("aten::sub.out", math::sub),
    out("aten::sub.Scalar_out", math::sub),
    out("aten::mul.out", math::mul),
    out("aten::mul.Scalar_out", math::mul),
    out("aten::div.out", math::div),
    out("aten::div.Scalar_out", math::div),
    out("aten::neg.out", |args, out| math::unary(args, out, math::negate)),
    out("aten::bitwise_and.Tensor_out", math::bitwise_and),
    out("aten::bitwise_not.out", |args, out| math::unary(args, out, math::bitwise_not)),
    out("aten::logical_not.out", |args, out| math::unary(args, out, math::logical_not)),
    out("aten::where.self_out", math::choose),
    out("aten::logical_and.out", math::logical_and),
    out("aten::remainder.Scalar_out", math::remainder),
    out("aten::remainder.Tensor_out", math::remainder),
    out("aten::pow.Tensor_Scalar_out", math::pow),
    out("aten::rsqrt.out", math::rsqrt),
    out("aten::sigmoid.out", math::sigmoid),
    out("aten::cos.out", |args, out| math::real(args, out, libm::cos)),
    out("aten::sin.out", |args, out| math::real(args, out, libm::sin)),
    out("aten::tanh.out", |args, out| math::real(args, out, libm::tanh)),
    out("aten::relu.out", |args, out| math::real(args, out, |x| if x < 0.0 { 0.0 } else { x })),

    out("aten::mm.out", product::mm),
    out("aten::bmm.out", product::bmm),
    out("aten::addmm.out", product::addmm),
    out("aten::linear.out", product::linear),

    out("aten::any.out", rows::any),
    out("aten::mean.out", rows::mean),
    out("aten::_softmax.out", rows::softmax),
    out("llama::fast_hadamard_transform.out", rows::hadamard),

    out("llama::custom_sdpa.out", attention::attend),
    out("llama::custom_quantized_sdpa.out", attention::attend_quantized),
    steps("llama::update_cache.out", &[(Target::At(1), |args, cache| attention::update_cache(args, cache, 0, 2))]),
    steps("llama::update_cache_with_indices.out", &[(Target::At(1), attention::update_cache_at)]),
    steps("llama::sdpa_with_kv_cache.out", &[
        (Target::At(3), |args, keys| attention::update_cache(args, keys, 1, 5)),
        (Target::At(4), |args, values| attention::update_cache(args, values, 2, 5)),
        (Target::BeforeLast, attention::attend_to_caches),
    ]),

    out("aten::eq.Scalar_out", |args, out| math::compare(args, out, EQ)),
    out("aten::eq.Tensor_out", |args, out| math::compare(args, out, EQ)),
    out("aten::ne.Scalar_out", |args, out| math::compare(args, out, NE)),
    out("aten::ne.Tensor_out", |args, out| math::compare(args, out, NE)),
    out("aten::lt.Scalar_out", |args, out| math::compare(args, out, LT)),
    out("aten::lt.Tensor_out", |args, out| math::compare(args, out, LT)),
    out("aten::le.Scalar_out", |args, out| math::compare(args, out, LE)),
    out("aten::le.Tensor_out", |args, out| math::compare(args, out, LE)),
    out("aten::gt.Scalar_out", |args, out| math::compare(args, out, GT)),
    out("aten::gt.Tensor_out", |args, out| math::compare(args, out, GT)),
    out("aten::ge.Scalar_out", |args, out| math::compare(args, out, GE)),
    out("aten::ge.Tensor_out", |args, out| math::compare(args, out, GE)),

    out("quantized_decomposed::quantize_per_tensor.out", quantized::quantize),
    out("quantized_decomposed::quantize_per_tensor.Tensor_out", quantized::quantize),
    out("quantized_decomposed::dequantize_per_tensor.out", quantized::dequantize),
    out("quantized_decomposed::dequantize_per_tensor.Tensor_out", quantized::dequantize),
    out("quantized_decomposed::quantize_per_token.out", quantized::quantize_per_token),
    out("quantized_decomposed::dequantize_per_token.out", quantized::dequantize_per_token),
    steps("quantized_decomposed::choose_qparams_per_token_asymmetric.out", &[
        (Target::At(2), |args, out| quantized::choose_per_token(args, out, Parameter::Scale)),
        (Target::At(3), |args, out| quantized::choose_per_token(args, out, Parameter::ZeroPoint)),
    ]),
    out("quantized_decomposed::embedding_byte.out", |args, out| quantized::embedding(args, out, Packing::Byte)),
    out("quantized_decomposed::embedding_byte.dtype_out", |args, out| quantized::embedding(args, out, Packing::Byte)),
    out("quantized_decomposed::embedding_4bit.out", |args, out| quantized::embedding(args, out, Packing::Nibble)),
    out("quantized_decomposed::embedding_4bit.dtype_out", |args, out| quantized::embedding(args, out, Packing::Nibble)),

    number("aten::_local_scalar_dense", |args| args.item(0)),
    number("aten::sym_size.int", scalar::size),
    number("executorch_prim::add.Scalar", |args| scalar::binary(args, Precision::add)),
    number("executorch_prim::sub.Scalar", |args| scalar::binary(args, Precision::sub)),
    number("executorch_prim::mul.Scalar", |args| scalar::binary(args, Precision::mul)),
    number("executorch_prim::eq.Scalar", |args| scalar::compare(args, EQ)),
    number("executorch_prim::lt.Scalar", |args| scalar::compare(args, LT)),
    number("executorch_prim::le.Scalar", |args| scalar::compare(args, LE)),
    number("executorch_prim::gt.Scalar", |args| scalar::compare(args, GT)),
    number("executorch_prim::ge.Scalar", |args| scalar::compare(args, GE)),
];
