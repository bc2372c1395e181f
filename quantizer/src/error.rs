//! The crate's error type.

use ptero_exir::WeightFormat;

/// Why a graph could not be quantized.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The graph could not be run or rebuilt.
    #[error(transparent)]
    Graph(#[from] ptero_exir::Error),
    /// No calibration input reached a value.
    #[error("`{node}` was never observed: calibrate with at least one batch before converting")]
    NotCalibrated {
        /// The value.
        node: String,
    },
    /// A batch does not fit the graph's inputs.
    #[error("a calibration batch does not match the graph's inputs, which are {expected}")]
    BadBatch {
        /// The types that the graph takes.
        expected: String,
    },
    /// The float graph computed infinity or NaN.
    #[error("`{node}` is infinite or NaN on the calibration data: the model's weights are damaged")]
    NotFinite {
        /// The value.
        node: String,
    },
    /// The graph is quantized already.
    #[error("`{node}` is quantized already: start from the float graph")]
    NotFloat {
        /// The first quantized value.
        node: String,
    },
    /// An override names nothing.
    #[error(
        "the override `{pattern}` matches no {wanted}: check it against the names in the graph"
    )]
    UnusedOverride {
        /// The override's pattern.
        pattern: String,
        /// What it could apply to.
        wanted: &'static str,
    },
    /// None of the formats asked for suits a weight.
    #[error(
        "`{node}` has {columns} input channels and cannot take {}: the backend lacks the format, \
         or its block size does not divide them; allow int4 or int8 for it",
        formats.iter().map(ToString::to_string).collect::<Vec<_>>().join(" or ")
    )]
    NoWeightFormat {
        /// The operator that reads the weight.
        node: String,
        /// Its input channels.
        columns: usize,
        /// The formats asked for.
        formats: Vec<WeightFormat>,
    },
    /// A pass was given a node or a setting that it cannot work with.
    #[error("`{node}` {reason}")]
    Unsuitable {
        /// The node.
        node: String,
        /// What is wrong with it.
        reason: &'static str,
    },
    /// Sensitivity cannot be measured through an operator.
    #[error(
        "sensitivity cannot be measured through `{node}` ({op}): give one weight format, not several"
    )]
    NotDifferentiable {
        /// The node.
        node: String,
        /// Its operator.
        op: &'static str,
    },
}
