//! What each input and output of a decoder's method is for.

use serde::{Deserialize, Serialize};

/// The meaning of one input or output of a method that takes `n` tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(tag = "role", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Role {
    /// The ids of the tokens, `[1, n]`.
    Tokens,
    /// What each token may attend to, `[1, 1, n, context]`: the cache's slots, then the `n` tokens.
    Mask {
        /// The most tokens that one sees, its own included. Without it, one sees all before it.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        window: Option<usize>,
    },
    /// The position of each token in the text, `[1, n]`.
    Positions,
    /// A layer's keys, `[1, heads, head size, slots]`: its cache as an input, and the new entries
    /// as an output.
    Keys {
        /// The layer, counted from 0.
        layer: usize,
    },
    /// A layer's values, `[1, heads, slots, head size]`, in and out as the keys are.
    Values {
        /// The layer, counted from 0.
        layer: usize,
    },
    /// The logits after each token, `[1, n, vocabulary]`.
    Logits,
    /// A role that a later ptero defined. A method with one cannot be called.
    #[serde(other)]
    Unknown,
}

impl Role {
    /// Whether this is a layer's keys or values.
    pub fn is_cache(self) -> bool {
        matches!(self, Self::Keys { .. } | Self::Values { .. })
    }
}

/// How one method of a decoder is called.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MethodRoles {
    /// The method's name.
    pub name: String,
    /// The role of each input, in calling order.
    pub inputs: Vec<Role>,
    /// The role of each output, in calling order.
    pub outputs: Vec<Role>,
}

impl MethodRoles {
    /// The roles of the method `name`.
    pub fn new(name: impl Into<String>, inputs: Vec<Role>, outputs: Vec<Role>) -> Self {
        Self {
            name: name.into(),
            inputs,
            outputs,
        }
    }
}
