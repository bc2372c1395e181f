//! What each input and output of a method is for.

use serde::{Deserialize, Serialize};

/// The meaning of one input or output of a method. A decoder's method takes `n` tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(tag = "role", rename_all = "snake_case")]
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
    /// 1 for each token and 0 for padding, `[1, n]`. A method with [`Self::State`] needs it or
    /// [`Self::LastToken`], unless it takes one token.
    Valid,
    /// The index of the last token that is no padding, `[1, 1, 1]`.
    LastToken,
    /// What is added to each token's embedding, `[1, n, width]`: a row of the
    /// [image encoder](crate::ImageEncoder) for a picture's token, and zeros for any other. A
    /// method without [`Self::Tokens`] takes the whole embedding here.
    PictureRows,
    /// A layer's keys, `[1, heads, head size, slots]`: its cache as an input, and the new entries
    /// as an output.
    Keys {
        /// The layer, counted from 0.
        layer: usize,
        /// With it, the cache is a ring, with position `p` in slot `p % (window - 1)`. The mask of
        /// this window then has a column for each of those slots.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        window: Option<usize>,
    },
    /// A layer's values, `[1, heads, slots, head size]`, in and out as the keys are.
    Values {
        /// The layer, counted from 0.
        layer: usize,
        /// As for the keys.
        #[serde(default, skip_serializing_if = "Option::is_none")]
        window: Option<usize>,
    },
    /// State of one size however long the text is, such as a recurrent layer's. The input is the
    /// state before the call, which starts as real zeros, and the output is the state after the last
    /// token that is no padding.
    State {
        /// The layer, counted from 0.
        layer: usize,
        /// Which of the layer's fixed tensors this is, counted from 0.
        index: usize,
    },
    /// The logits after each token, `[1, n, vocabulary]`.
    Logits,
    /// In an encoder, which text of a pair each token is from, `[1, n]`.
    TokenTypes,
    /// What an encoder makes of each token, `[1, n, size]`.
    Hidden,
    /// A tensor that only the caller gives a meaning to, such as an image or a class's score.
    Data,
    /// A role that a later ptero defined. A method with one cannot be called.
    #[serde(other)]
    Unknown,
}

/// How a piece of state grows, which decides how far it can be rewound.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum StateKind {
    /// An entry for each token, or with a window for each of the latest.
    Cache {
        /// The most tokens that one sees, its own included.
        window: Option<usize>,
    },
    /// One tensor, which each call replaces.
    Fixed,
}

impl Role {
    /// Whether this is a layer's keys or values.
    pub fn is_cache(self) -> bool {
        matches!(self.state(), Some(StateKind::Cache { .. }))
    }

    /// The kind of state, if this is carried from one call to the next.
    pub fn state(self) -> Option<StateKind> {
        match self {
            Self::Keys { window, .. } | Self::Values { window, .. } => {
                Some(StateKind::Cache { window })
            }
            Self::State { .. } => Some(StateKind::Fixed),
            Self::Tokens
            | Self::Mask { .. }
            | Self::Positions
            | Self::Valid
            | Self::LastToken
            | Self::PictureRows
            | Self::Logits
            | Self::TokenTypes
            | Self::Hidden
            | Self::Data
            | Self::Unknown => None,
        }
    }
}

/// LongRoPE turns a short text by other frequencies than a long one, at every position. A file
/// whose context holds both has the short text's rows after the others in its tables of positions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ShortRope {
    /// The most tokens of a short text.
    pub tokens: u32,
    /// What is added to a position in a short text.
    pub offset: u32,
}

impl ShortRope {
    /// Whether a text of `len` tokens is short.
    pub fn covers(self, len: usize) -> bool {
        len <= self.tokens as usize
    }

    /// The value of [`Role::Positions`] for `position` in a short text. Position 0 is not turned,
    /// so it has one row for all texts. Padding may lie past the short rows.
    pub fn row(self, position: u32) -> u32 {
        match (1..self.tokens).contains(&position) {
            true => position.saturating_add(self.offset),
            false => position,
        }
    }
}

/// How one method is called.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct MethodRoles {
    /// The method's name.
    pub name: String,
    /// The name of the network that it is a shape of.
    #[serde(default = "decoder", skip_serializing_if = "is_decoder")]
    pub network: String,
    /// The role of each input, in calling order.
    pub inputs: Vec<Role>,
    /// The role of each output, in calling order.
    pub outputs: Vec<Role>,
    /// The positions of a short text, if they differ from a long one's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub short_rope: Option<ShortRope>,
}

impl MethodRoles {
    /// The name of the network that writes text. Files that name no network hold only this one.
    pub const DECODER: &str = "decoder";

    /// The name of the method that ptero calls in place of `method`, where that takes whole caches
    /// for ExecuTorch's runners and reads only a window of them. It takes rings.
    pub fn ring_name(method: &str) -> String {
        format!("{method}_ring")
    }

    /// The roles of the decoder's method `name`.
    pub fn new(name: impl Into<String>, inputs: Vec<Role>, outputs: Vec<Role>) -> Self {
        Self {
            name: name.into(),
            network: decoder(),
            inputs,
            outputs,
            short_rope: None,
        }
    }
}

fn decoder() -> String {
    MethodRoles::DECODER.into()
}

fn is_decoder(network: &str) -> bool {
    network == MethodRoles::DECODER
}
