//! The model's scores for the next token.

/// One position's score for every token, as the model wrote them.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Logits<'a> {
    /// Quantized scores: a token's logit is `(code - zero_point) * scale`.
    Codes {
        /// One code for each token.
        codes: &'a [u16],
        /// The positive step between codes.
        scale: f32,
        /// The code of zero.
        zero_point: i32,
    },
    /// Scores of a model with float outputs.
    Float(&'a [f32]),
}

impl Logits<'_> {
    /// The number of tokens.
    pub fn len(&self) -> usize {
        match self {
            Self::Codes { codes, .. } => codes.len(),
            Self::Float(values) => values.len(),
        }
    }

    /// Whether there is no token.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Appends the logits to `out` as floats.
    pub fn append_to(&self, out: &mut Vec<f32>) {
        match *self {
            Self::Codes {
                codes,
                scale,
                zero_point,
            } => {
                let zero = zero_point as f32;
                out.extend(codes.iter().map(|&code| (f32::from(code) - zero) * scale));
            }
            Self::Float(values) => out.extend_from_slice(values),
        }
    }

    /// The logits as floats.
    pub fn to_vec(&self) -> Vec<f32> {
        let mut out = Vec::with_capacity(self.len());
        self.append_to(&mut out);
        out
    }

    /// The token with the highest score, and the first of several that tie.
    pub fn argmax(&self) -> u32 {
        let index = match *self {
            Self::Codes { codes, .. } => {
                // Two passes that vectorize beat one that tracks an index.
                let top = codes.iter().copied().fold(0, u16::max);
                let has_top = |block: &[u16]| block.iter().fold(false, |any, &c| any | (c == top));
                let start = codes.chunks(256).position(has_top).unwrap_or(0) * 256;
                let within = codes[start..].iter().position(|&code| code == top);
                within.map(|offset| start + offset)
            }
            Self::Float(values) => {
                let top = values.iter().copied().fold(f32::NEG_INFINITY, f32::max);
                values.iter().position(|&value| value == top)
            }
        };
        index.unwrap_or(0) as u32
    }
}
