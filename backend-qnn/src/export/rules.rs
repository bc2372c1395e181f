//! What the HTP demands of a quantized graph.

use ptero_exir::{Composite, Element, Encoding, Graph, NodeId, Op, UnaryOp, WeightFormat};
use ptero_quantizer::{GenericRules, OperandRule, Rules, Width};

use super::composite::{clip_encoding, spelling};
use crate::Soc;

/// The quantizer's rules for a chip. They need no SDK.
pub fn rules(soc: Soc) -> impl Rules + Copy + Send + std::fmt::Debug {
    HtpRules(soc)
}

#[derive(Clone, Copy, Debug)]
struct HtpRules(Soc);

impl Rules for HtpRules {
    fn supports_weights(&self, format: WeightFormat, columns: usize, width: Width) -> bool {
        check_weights(self.0, format, columns, width).is_ok()
    }

    // The compiler expands such a weight to 8 bits for a prefill, and spills all of it.
    fn avoids_weights(&self, format: WeightFormat, columns: usize) -> bool {
        const COLUMNS_PER_VTCM_MB: usize = 1536;
        matches!(format, WeightFormat::Block { .. })
            && columns >= COLUMNS_PER_VTCM_MB * self.0.vtcm_mb.max(4) as usize
    }

    // Measured on the emulator.
    fn has_coarse_sums(&self) -> bool {
        true
    }

    fn takes_whole(&self, composite: Composite) -> bool {
        spelling(composite).is_some()
    }

    fn fixed_output(&self, op: &Op, width: Width) -> Option<Encoding> {
        match *op {
            Op::Composite(Composite::Clip { top }) => Some(clip_encoding(top, width)),
            _ => GenericRules.fixed_output(op, width),
        }
    }

    fn operand(&self, op: &Op, index: usize, width: Width) -> OperandRule {
        if index != 1 || !matches!(op, Op::MatMul | Op::LayerNorm { .. }) {
            return GenericRules.operand(op, index, width);
        }
        // A layer norm multiplies with its weight as a matrix product does with its second operand.
        OperandRule {
            narrowest: Width::U8,
            widest: if self.0.supports_16x16() {
                width
            } else {
                Width::U8
            },
            symmetric: true,
        }
    }
}

fn check_weights(
    soc: Soc,
    format: WeightFormat,
    columns: usize,
    width: Width,
) -> Result<(), String> {
    let needs = |what| Err(format!("{format} weights need {what}"));
    match format {
        WeightFormat::PerChannel { bits: 4 | 8 } => Ok(()),
        WeightFormat::PerChannel { bits: 16 } if !soc.supports_16x16() => {
            needs(format!("a v73 NPU, and {soc} has {}", soc.arch))
        }
        WeightFormat::Block { .. } if !soc.supports_lpbq() => {
            needs(format!("a v69 NPU, and {soc} has {}", soc.arch))
        }
        // The compiler accepts these, and the results are wrong.
        WeightFormat::Block { size: 16 } if !columns.is_multiple_of(32) => {
            needs("a multiple of 32 inputs".into())
        }
        WeightFormat::PerChannel { bits: 16 }
        | WeightFormat::Lattice(_)
        | WeightFormat::Block {
            size: 16 | 32 | 128,
        } => match width {
            Width::U16 => Ok(()),
            Width::U8 => needs("16-bit activations".into()),
        },
        WeightFormat::Block { size: 64 } => {
            Err("LPBQ blocks of 64 crash Qualcomm's emulator; use 16, 32 or 128".into())
        }
        WeightFormat::Block { .. } => Err("LPBQ blocks hold 16, 32 or 128 weights".into()),
        WeightFormat::PerChannel { .. } => Err("weights have 4, 8 or 16 bits".into()),
    }
}

/// Refuses what QNN cannot be asked about, and what it would accept and then mishandle.
pub(super) fn check_node(soc: Soc, graph: &Graph, id: NodeId) -> Result<(), String> {
    let node = &graph[id];
    let width = match node.ty.element {
        Element::U8(_) => Some(Width::U8),
        Element::U16(_) => Some(Width::U16),
        _ => None,
    };
    if node.op == Op::Unary(UnaryOp::Log) && width == Some(Width::U16) {
        return Err("its 16-bit logarithm gives zeros for some ranges".into());
    }
    for ty in node
        .inputs
        .iter()
        .map(|input| &graph[*input].ty)
        .chain([&node.ty])
    {
        let mut bytes = ty.byte_size();
        match (ty.element, width) {
            (Element::Weight(format), Some(width)) => {
                check_weights(soc, format, ty.shape[1..].iter().product(), width)?
            }
            (Element::Weight(_), None) => bytes = ty.element_count().saturating_mul(4),
            _ => {}
        }
        if bytes == 0 || bytes > i32::MAX as u64 {
            return Err(format!(
                "a tensor holds from 1 byte to 2 GiB, and {ty} does not"
            ));
        }
    }
    Ok(())
}
