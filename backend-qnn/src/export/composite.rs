//! The composites that QNN has an operator for.

use std::ffi::CStr;

use ptero_exir::{Composite, Element, Encoding, NodeId};
use ptero_quantizer::Width;

use super::lower::{Call, Lowering, refusal};
use crate::Result;
use crate::api::builder::Param;

/// The composite as `stretch · operator(x / stretch)`, where a stretched operator stays within ±1.
pub(super) fn spelling(composite: Composite) -> Option<(&'static CStr, Option<f32>)> {
    match composite {
        // The two are at most 0.0005 apart, and QNN has one operator for both.
        Composite::Gelu | Composite::GeluTanh => Some((c"Gelu", None)),
        Composite::SoftCap { cap } => Some((c"Tanh", Some(cap))),
        Composite::Clip { .. } => Some((c"ReluMinMax", None)),
        Composite::HardSwish => Some((c"HardSwish", None)),
        Composite::L2Norm { .. } => None,
    }
}

/// QNN's clip on codes ignores its upper bound, so the codes must end there.
pub(super) fn clip_encoding(top: f32, width: Width) -> Encoding {
    Encoding {
        scale: top / width.max_code() as f32,
        zero_point: 0,
    }
}

/// The only 16-bit encoding in which QNN gives a value within ±1.
const UNIT: Element = Element::U16(Encoding {
    scale: 1.0 / 32768.0,
    zero_point: 32768,
});

impl Lowering<'_, '_> {
    /// The last operator of node `id`, which applies `composite`.
    pub(super) fn composite(&mut self, id: NodeId, composite: Composite) -> Result<Call> {
        let graph = self.graph;
        let (operator, stretch) = spelling(composite)
            .ok_or_else(|| refusal(graph, id, "QNN has no operator for it".into()))?;
        let input = graph[id].inputs[0];
        let output = &graph[id].ty;
        let mut x = self.value(input)?;
        if let Composite::Clip { top } = composite {
            let call = Call::new(operator, &[x])
                .with(c"min_value", Param::F32(0.0))
                .with(c"max_value", Param::F32(top));
            let bounded = match output.element {
                Element::U8(_) => Element::U8(clip_encoding(top, Width::U8)),
                Element::U16(_) => Element::U16(clip_encoding(top, Width::U16)),
                float => float,
            };
            if bounded == output.element {
                return Ok(call);
            }
            let clipped = self.step(id, "clipped", call, bounded, &output.shape)?;
            return Ok(Call::new(c"Convert", &[clipped]));
        }
        let Some(stretch) = stretch else {
            return Ok(Call::new(operator, &[x]));
        };
        // The steps in between have 16 bits, so that only the last one rounds much.
        let wide = |element, factor: f32| match element {
            Element::U8(Encoding { scale, zero_point }) => Element::U16(Encoding {
                scale: scale * factor / 256.0,
                zero_point: zero_point * 256,
            }),
            Element::U16(Encoding { scale, zero_point }) => Element::U16(Encoding {
                scale: scale * factor,
                zero_point,
            }),
            Element::F32 | Element::I32 | Element::Weight(_) => element,
        };
        let from = graph[input].ty.element;
        let shape = &output.shape;
        if let Element::U8(_) = from {
            x = self.step(
                id,
                "wide",
                Call::new(c"Convert", &[x]),
                wide(from, 1.0),
                shape,
            )?;
        }
        let or_float = |element| if from == Element::F32 { from } else { element };
        let times = |this: &mut Self, label, x, factor: f32| -> Result<Call> {
            let exact = Element::U16(Encoding {
                scale: factor / 32768.0,
                zero_point: 0,
            });
            let factor = this.scalar(id, label, factor, or_float(exact))?;
            Ok(Call::new(c"ElementWiseMultiply", &[x, factor]))
        };
        let shrunk = times(self, "inverse", x, stretch.recip())?;
        x = self.step(id, "shrunk", shrunk, wide(from, stretch.recip()), shape)?;
        x = self.step(id, "unit", Call::new(operator, &[x]), or_float(UNIT), shape)?;
        let stretched = times(self, "stretch", x, stretch)?;
        let Element::U8(_) = output.element else {
            return Ok(stretched);
        };
        x = self.step(id, "stretched", stretched, wide(output.element, 1.0), shape)?;
        Ok(Call::new(c"Convert", &[x]))
    }
}
