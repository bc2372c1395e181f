//! Observers watch a value during calibration and say which range its codes should cover.

use ptero_exir::Encoding;

use crate::Width;

/// Collects statistics of one value, or of several that share an encoding.
pub trait Observer: Send {
    /// Takes in some of the value's elements. All are finite.
    fn observe(&mut self, values: &[f32]);

    /// The lowest and highest number that codes of `width` should reach, or `None` if nothing was
    /// observed. A `symmetric` encoding will cover the larger magnitude on both sides.
    fn range(&self, width: Width, symmetric: bool) -> Option<(f32, f32)>;
}

/// Covers everything that was seen. The default for 16 bits, where steps are fine anyway.
#[derive(Clone, Debug, Default)]
pub struct MinMaxObserver {
    extremes: Option<(f32, f32)>,
}

impl Observer for MinMaxObserver {
    fn observe(&mut self, values: &[f32]) {
        let Some(&first) = values.first() else { return };
        self.extremes = Some(extremes(values, self.extremes.unwrap_or((first, first))));
    }

    fn range(&self, _: Width, _: bool) -> Option<(f32, f32)> {
        self.extremes
    }
}

/// The range `(low, high)`, widened to cover `values`.
#[inline(always)]
pub(crate) fn extremes(values: &[f32], (low, high): (f32, f32)) -> (f32, f32) {
    // Independent lanes, so that the loop vectorizes.
    let (mut lows, mut highs) = ([low; 32], [high; 32]);
    let (chunks, rest) = values.as_chunks::<32>();
    for chunk in chunks {
        for ((low, high), &value) in lows.iter_mut().zip(&mut highs).zip(chunk) {
            *low = if value < *low { value } else { *low };
            *high = if value > *high { value } else { *high };
        }
    }
    (
        lows.iter().chain(rest).copied().fold(low, f32::min),
        highs.iter().chain(rest).copied().fold(high, f32::max),
    )
}

/// Clips rare outliers where that lowers the mean squared error. The default for 8 bits.
///
/// A bin is the top 16 bits of a float, so bins never move and the order of batches has no effect.
#[derive(Clone, Debug, Default)]
pub struct HistogramObserver {
    extremes: MinMaxObserver,
    counts: Vec<u64>,
}

impl HistogramObserver {
    const CANDIDATES: u16 = 24;
    const SHRINK: f32 = 0.93;
}

impl Observer for HistogramObserver {
    fn observe(&mut self, values: &[f32]) {
        self.extremes.observe(values);
        self.counts.resize(1 << 16, 0);
        for value in values {
            self.counts[(value.to_bits() >> 16) as usize] += 1;
        }
    }

    fn range(&self, width: Width, symmetric: bool) -> Option<(f32, f32)> {
        let (low, high) = self.extremes.extremes?;
        let centre = |bin: u32| f32::from_bits(bin << 16 | 0x8000).clamp(low, high);
        let bins: Vec<(f32, f64)> = (0..)
            .zip(&self.counts)
            .filter(|(_, count)| **count > 0)
            .map(|(bin, &count)| (centre(bin), count as f64))
            .collect();
        let error = |&(low, high): &(f32, f32)| -> f64 {
            let encoding = encoding_for((low, high), width, symmetric);
            let (low, high) = (
                encoding.dequantize(0),
                encoding.dequantize(width.max_code()),
            );
            let rounding = f64::from(encoding.scale).powi(2) / 12.0;
            let clipping = |value: f32| f64::from(value - value.clamp(low, high)).powi(2);
            bins.iter()
                .map(|&(value, count)| count * (rounding + clipping(value)))
                .sum()
        };
        let factors = || (0..Self::CANDIDATES).map(|step| Self::SHRINK.powi(step.into()));
        factors()
            .flat_map(|a| factors().map(move |b| (a, b)))
            .filter(|(a, b)| !symmetric || a == b)
            .map(|(a, b)| (low.min(0.0) * a, high.max(0.0) * b))
            .map(|range| (error(&range), range))
            .min_by(|a, b| a.0.total_cmp(&b.0))
            .map(|(_, range)| range)
    }
}

/// The finest encoding of `width` that covers `range` and holds zero exactly.
pub(crate) fn encoding_for((low, high): (f32, f32), width: Width, symmetric: bool) -> Encoding {
    // Backends build multipliers from ratios of scales, so a value that is always zero must not
    // get a vanishing one.
    const NARROWEST_RANGE: f32 = 1e-4;
    let (low, high) = (low.min(0.0), high.max(0.0));
    let max_code = width.max_code();
    if symmetric {
        let scale = high.max(-low).max(NARROWEST_RANGE) / (max_code / 2) as f32;
        return Encoding {
            scale,
            zero_point: max_code / 2 + 1,
        };
    }
    let scale =
        (high / max_code as f32 - low / max_code as f32).max(NARROWEST_RANGE / max_code as f32);
    Encoding {
        scale,
        zero_point: ((-low / scale).round() as i32).min(max_code),
    }
}
