//! Integer codes, and rounding to them.

/// The storage of a code: `u8` or `u16`.
pub trait Code: bytemuck::Pod + Send + Sync {
    fn widen(self) -> u16;
    fn narrow(code: u16) -> Self;
}

impl Code for u8 {
    #[inline(always)]
    fn widen(self) -> u16 {
        self.into()
    }

    #[inline(always)]
    fn narrow(code: u16) -> u8 {
        code as u8
    }
}

impl Code for u16 {
    #[inline(always)]
    fn widen(self) -> u16 {
        self
    }

    #[inline(always)]
    fn narrow(code: u16) -> u16 {
        code
    }
}

/// `real = (code - zero) * scale`, for codes in `0..=max`.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub struct Encoding {
    pub scale: f32,
    pub zero: u16,
    pub max: u16,
}

impl Encoding {
    /// Whether a code has 16 bits.
    #[inline(always)]
    pub fn is_wide(self) -> bool {
        self.max > u8::MAX.into()
    }

    /// The distance of `code` from the zero point.
    #[inline(always)]
    pub fn steps(self, code: u16) -> f32 {
        i32::from(code).wrapping_sub(self.zero.into()) as f32
    }

    /// The code nearest to `steps` from the zero point.
    #[inline(always)]
    pub fn round(self, steps: f32) -> u16 {
        // Floats near this one are the integers, so the addition rounds, alike on every CPU.
        const INTEGERS: f32 = (3 << 22) as f32;
        let highest = INTEGERS + f32::from(self.max);
        let code = steps + (INTEGERS + f32::from(self.zero));
        let code = if code > INTEGERS { code } else { INTEGERS };
        let code = if code < highest { code } else { highest };
        code.to_bits() as u16
    }

    /// Rounds down for 16-bit codes, as some of the NPU's operators do, and else to the nearest.
    #[inline(always)]
    pub fn round_down_if_wide(self, steps: f32) -> u16 {
        self.round(if self.is_wide() { steps.floor() } else { steps })
    }

    /// Like [`round`](Self::round), in double precision.
    #[inline(always)]
    pub fn round_f64(self, steps: f64) -> u16 {
        const INTEGERS: f64 = (3_u64 << 51) as f64;
        let highest = INTEGERS + f64::from(self.max);
        let code = steps + (INTEGERS + f64::from(self.zero));
        let code = if code > INTEGERS { code } else { INTEGERS };
        let code = if code < highest { code } else { highest };
        code.to_bits() as u16
    }

    /// How many steps of this encoding make `real`.
    pub fn per_step(self, real: impl Into<f64>) -> f64 {
        real.into() / f64::from(self.scale)
    }
}

/// Narrows a factor without making it infinite, as zero times infinity is no number.
pub fn to_f32(factor: f64) -> f32 {
    factor.min(f32::MAX.into()) as f32
}
