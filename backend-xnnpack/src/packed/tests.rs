use ptero_cpu::{Isa, Options};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

struct Case {
    bits: Bits,
    depth: usize,
    group: Option<usize>,
    weights: Vec<i8>,
    /// Exact as `bf16`.
    scales: Vec<f32>,
    bias: Vec<f32>,
    input: Vec<f32>,
}

impl Case {
    /// An extreme case has the weights and codes that bring the sums closest to overflowing.
    fn new(
        random: &mut impl Rng,
        bits: Bits,
        depth: usize,
        group: Option<usize>,
        extreme: bool,
    ) -> Self {
        let rows = random.random_range(1..=7);
        let columns = random.random_range(1..=40);
        let top: i8 = if bits == Bits::Four { 7 } else { 127 };
        let mut weight = |at: usize| match extreme {
            true if (at / depth).is_multiple_of(2) => top,
            true => -top - 1,
            false => random.random_range(-top - 1..=top),
        };
        let weights = (0..columns * depth).map(&mut weight).collect();
        let mut floats = |count: usize| -> Vec<f32> {
            (0..count)
                .map(|_| random.random_range(-100..100) as f32 / 64.0)
                .collect()
        };
        let mut input = floats(rows * depth);
        if extreme {
            for (row, value) in input.chunks_mut(depth).zip([-1.0, 1.0, 0.0]) {
                row.fill(value);
            }
        }
        let scales = floats(columns * depth / group.unwrap_or(depth));
        Self {
            bits,
            depth,
            group,
            weights,
            scales,
            bias: floats(columns),
            input,
        }
    }

    fn run(&self, isa: Isa, threads: usize) -> Vec<f32> {
        let processor =
            Processor::new(Options::default().with_isa(isa).with_threads(threads)).unwrap();
        let nibbles = |pair: &[i8]| (pair[0] + 8) as u8 | ((pair[pair.len() - 1] + 8) as u8) << 4;
        let codes: Vec<u8> = match self.bits {
            Bits::Four => (self
                .weights
                .chunks(self.depth)
                .flat_map(|row| row.chunks(2).map(nibbles)))
            .collect(),
            Bits::Eight => bytemuck::cast_slice(&self.weights).into(),
        };
        let source = Source {
            bits: self.bits,
            columns: self.bias.len(),
            depth: self.depth,
            group: self.group,
            codes: codes.into(),
            scales: (self.scales.iter().flat_map(|scale| match self.group {
                Some(_) => scale.to_le_bytes()[2..].to_vec(),
                None => scale.to_le_bytes().to_vec(),
            }))
            .collect::<Vec<_>>()
            .into(),
            is_bf16: self.group.is_some(),
        };
        let matrix = Packer::new(processor.clone()).pack(source).unwrap();
        let rows = self.input.len() / self.depth;
        let mut staged = bytemuck::zeroed_vec(matrix.staged_len(self.input.len()));
        let mut output = vec![f32::NAN; rows * self.bias.len()];
        matrix.stage(&processor, &self.input, 0..rows, &mut staged);
        matrix.multiply(&processor, &staged, Some(&self.bias), 0..rows, &mut output);
        output
    }

    /// Each result without the rounding of the input, and how far that rounding can move it.
    fn expected(&self) -> impl Iterator<Item = (f64, f64)> {
        self.input.chunks(self.depth).flat_map(move |row| {
            let (low, high) = row
                .iter()
                .fold((0.0, 0.0), |(low, high), x| (x.min(low), x.max(high)));
            let step = f64::from(high - low) / 255.0;
            self.bias.iter().enumerate().map(move |(column, &bias)| {
                let weight = |at: usize| {
                    let index = column * self.depth + at;
                    f64::from(self.weights[index])
                        * f64::from(self.scales[index / self.group.unwrap_or(self.depth)])
                };
                let sum: f64 = (0..self.depth)
                    .map(|at| weight(at) * f64::from(row[at]))
                    .sum();
                let norm = (0..self.depth)
                    .map(|at| weight(at).powi(2))
                    .sum::<f64>()
                    .sqrt();
                (sum + f64::from(bias), 2.0 * step * norm + 1e-5)
            })
        })
    }
}

#[test]
fn every_instruction_set_gives_the_scalar_bits_which_are_right() {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let forms = [
        (Bits::Four, 96, Some(32)),
        (Bits::Four, 256, Some(128)),
        (Bits::Four, 45, None),
        (Bits::Eight, 64, None),
        (Bits::Eight, 7, None),
    ];
    for (round, &(bits, depth, group)) in forms.iter().cycle().take(30).enumerate() {
        let case = Case::new(&mut random, bits, depth, group, round % 2 == 1);
        let scalar = case.run(Isa::Scalar, 1);
        for (&found, (expected, error)) in scalar.iter().zip(case.expected()) {
            assert!(
                (f64::from(found) - expected).abs() <= error,
                "round {round}: {found}, not {expected}"
            );
        }
        for isa in Isa::available() {
            assert_eq!(
                case.run(isa, 1 + round % 3),
                scalar,
                "round {round} on {isa}"
            );
        }
    }
}
