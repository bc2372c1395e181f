//! What the user asks of the quantizer.

use ptero_exir::{Encoding, WeightFormat};
use serde::{Deserialize, Serialize};

use crate::Width;

/// How weights are rounded.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub enum Solver {
    /// Each weight to its nearest code, after a search for the best scales.
    Nearest,
    /// GPTQ: the error of each rounding is taken up by the weights not yet rounded.
    Gptq,
    /// GPTQ, with each layer also correcting the error of the layers before it. It runs the float
    /// graph beside the quantized one, so it takes twice as long.
    Corrective,
}

/// Widths, formats and exceptions for one graph.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Config {
    /// The width of activations.
    pub activations: Width,
    /// The formats that a weight may take. With several, a [`Sensitivity`](crate::Sensitivity)
    /// picks one for each weight; otherwise the first that fits is used.
    pub weights: Vec<WeightFormat>,
    /// How weights are rounded.
    pub solver: Solver,
    /// Observed 16-bit ranges are widened by this factor, for inputs that calibration did not see.
    pub headroom: f32,
    /// Exceptions. Where several match a node, the later one wins.
    pub overrides: Vec<Override>,
}

impl Config {
    /// Activations of `width` and weights in `format`, solved with GPTQ.
    pub fn new(activations: Width, format: WeightFormat) -> Self {
        Self {
            activations,
            weights: vec![format],
            solver: Solver::Gptq,
            headroom: 1.25,
            overrides: Vec::new(),
        }
    }

    /// The formats that the weight of the node `name` may take. The first is its default.
    pub fn formats_of(&self, name: &str) -> &[WeightFormat] {
        let mut matching = self.overrides.iter().rev().filter(|it| it.matches(name));
        let forced = matching.find_map(|it| it.weights.as_deref());
        forced.unwrap_or(&self.weights)
    }
}

/// An exception for the nodes whose names match a pattern.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Override {
    /// A node's name, in which `*` stands for any text.
    pub pattern: String,
    /// The formats that the node's weight may take, in place of [`Config::weights`].
    pub weights: Option<Vec<WeightFormat>>,
    /// The width of the node's output, and of all values that share its encoding.
    pub width: Option<Width>,
    /// An encoding to use in place of an observed one.
    pub encoding: Option<Encoding>,
}

impl Override {
    /// Gives matching `Linear` and `Conv2d` nodes weights in `format`.
    pub fn weights(pattern: &str, format: WeightFormat) -> Self {
        Self::weights_among(pattern, &[format])
    }

    /// Lets the weights of matching nodes take any of `formats`.
    pub fn weights_among(pattern: &str, formats: &[WeightFormat]) -> Self {
        Self {
            pattern: pattern.to_owned(),
            weights: Some(formats.to_vec()),
            ..Self::default()
        }
    }

    /// Gives matching values codes of `width`.
    pub fn width(pattern: &str, width: Width) -> Self {
        Self {
            pattern: pattern.to_owned(),
            width: Some(width),
            ..Self::default()
        }
    }

    /// Gives matching values exactly this encoding.
    pub fn encoding(pattern: &str, width: Width, encoding: Encoding) -> Self {
        Self {
            encoding: Some(encoding),
            ..Self::width(pattern, width)
        }
    }

    pub(crate) fn matches(&self, name: &str) -> bool {
        let mut pieces = self.pattern.split('*');
        let Some(mut rest) = pieces.next().and_then(|first| name.strip_prefix(first)) else {
            return false;
        };
        let Some(last) = pieces.next_back() else {
            return rest.is_empty();
        };
        for piece in pieces {
            match rest.split_once(piece) {
                Some((_, after)) => rest = after,
                None => return false,
            }
        }
        rest.ends_with(last)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patterns_match_whole_names() {
        let matches = |pattern, name| Override::width(pattern, Width::U8).matches(name);
        assert!(matches("layers.1.up", "layers.1.up"));
        assert!(matches("layers.*.up", "layers.12.mlp.up"));
        assert!(matches("*", "head"));
        assert!(matches("*.1.*", "layers.1.up"));
        assert!(!matches("layers.1", "layers.12"));
        assert!(!matches("layers.*.up", "layers.1.up.weight"));
        assert!(!matches("ab*ba", "aba"));
    }
}
