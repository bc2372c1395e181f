//! What an XNNPACK delegate is, read from its blob alone.

use std::collections::BTreeSet;
use std::fmt;

use crate::graph::{Bits, Data, Home, Kind, Op, Scales};
use crate::{Error, blob};

/// What an XNNPACK delegate holds and needs.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Description {
    /// The nodes and types that it needs and this backend lacks, sorted.
    pub missing_operators: Vec<String>,
    /// The keys of its constants that are named data, in the program or in a `.ptd` file.
    pub data_keys: BTreeSet<String>,
    /// The format and the number of the weights of each linear layer.
    pub weights: Vec<(WeightFormat, u64)>,
}

/// How a linear layer stores its weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum WeightFormat {
    /// 4 bits, with a scale for each group of this many.
    Groups(usize),
    /// This many bits, with a scale for each output channel.
    Channels(u8),
    /// 32-bit floats.
    Float,
}

impl fmt::Display for WeightFormat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Groups(group) => write!(f, "int4 in groups of {group}"),
            Self::Channels(bits) => write!(f, "int{bits} per channel"),
            Self::Float => f.write_str("f32"),
        }
    }
}

/// Describes a delegate. This reads its graph, and none of its weights.
pub fn describe(blob: &[u8]) -> Result<Description, Error> {
    let graph = blob::decode(blob)?;
    let mut data_keys = BTreeSet::new();
    for value in &graph.values {
        if let Home::Constant(Data::Named(key)) = value.home {
            data_keys.insert(key);
        }
        if let Kind::Weights {
            scales: Scales::Stored(Data::Named(key)),
            ..
        } = value.kind
        {
            data_keys.insert(key);
        }
    }
    let layers = graph
        .nodes
        .iter()
        .filter(|node| matches!(node.op, Op::Linear { .. }));
    let weights = layers.map(|node| {
        let value = &graph.values[node.inputs[1]];
        let format = match value.kind {
            Kind::Weights {
                group: Some(group), ..
            } => WeightFormat::Groups(group),
            Kind::Weights {
                bits: Bits::Four, ..
            } => WeightFormat::Channels(4),
            Kind::Weights {
                bits: Bits::Eight, ..
            } => WeightFormat::Channels(8),
            Kind::Float | Kind::Rounded => WeightFormat::Float,
        };
        (format, value.shape.count() as u64)
    });
    Ok(Description {
        data_keys: data_keys.into_iter().map(Into::into).collect(),
        // A type that is missing would pass for floats.
        weights: weights.filter(|_| graph.missing.is_empty()).collect(),
        missing_operators: graph.missing,
    })
}
