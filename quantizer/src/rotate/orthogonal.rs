//! Random orthogonal matrices of any size that are cheap to apply.
//!
//! A matrix is a diagonal of random signs times the Kronecker product of two small factors. The
//! factors are Hadamard matrices wherever Sylvester's or Paley's constructions reach, because flat
//! entries spread an outlier channel evenly over all channels.

use ndarray::{Array2, ArrayView2, linalg::kron};
use rand::Rng;
use rayon::prelude::*;

use crate::matrix::{product, rows_of_mut};

#[derive(Debug)]
pub(crate) struct Orthogonal {
    signs: Vec<f32>,
    outer: Array2<f32>,
    inner: Array2<f32>,
}

impl Orthogonal {
    pub fn random(size: usize, random: &mut impl Rng) -> Self {
        let odd = size >> size.trailing_zeros();
        let base_sizes = (0..=size.trailing_zeros().min(4)).map(|shift| odd << shift);
        let mut outer = base_sizes
            .filter_map(hadamard)
            .next()
            .unwrap_or_else(|| cosine_transform(odd));
        let mut inner = Array2::ones((1, 1));
        let doubling = ndarray::array![[1.0, 1.0], [1.0, -1.0]] * std::f32::consts::FRAC_1_SQRT_2;
        while outer.nrows() * inner.nrows() < size {
            // Equal factors cost least, but tiny products are slow.
            let factor = if inner.nrows() <= outer.nrows().max(32) {
                &mut inner
            } else {
                &mut outer
            };
            *factor = kron(factor, &doubling);
        }
        let signs = (0..size)
            .map(|_| if random.random() { 1.0 } else { -1.0 })
            .collect();
        Self {
            signs,
            outer,
            inner,
        }
    }

    /// Rotates every consecutive run of `size` values.
    pub fn rotate_rows(&self, values: &mut [f32]) {
        const ROWS_AT_ONCE: usize = 64;
        let (size, width) = (self.signs.len(), self.inner.nrows());
        values.par_chunks_mut(ROWS_AT_ONCE * size).for_each(|rows| {
            for row in rows.chunks_exact_mut(size) {
                row.iter_mut()
                    .zip(&self.signs)
                    .for_each(|(value, sign)| *value *= sign);
            }
            let mixed = product(rows_of_mut(rows, width).view(), self.inner.t());
            rows_of_mut(rows, width).assign(&mixed);
            multiply_chunks(self.outer.view(), rows, width);
        });
    }

    /// Rotates the columns of every consecutive `size` rows of `width` values.
    pub fn rotate_columns(&self, values: &mut [f32], width: usize) {
        for (row, sign) in values
            .chunks_exact_mut(width)
            .zip(self.signs.iter().cycle())
        {
            row.iter_mut().for_each(|value| *value *= sign);
        }
        multiply_chunks(self.inner.view(), values, width);
        multiply_chunks(self.outer.view(), values, self.inner.nrows() * width);
    }
}

/// Multiplies each consecutive `[factor.nrows(), width]` matrix by `factor` from the left.
fn multiply_chunks(factor: ArrayView2<f32>, values: &mut [f32], width: usize) {
    if factor.nrows() == 1 {
        return;
    }
    for chunk in values.chunks_exact_mut(factor.nrows() * width) {
        let mixed = product(factor, rows_of_mut(chunk, width).view());
        rows_of_mut(chunk, width).assign(&mixed);
    }
}

/// A normalized Hadamard matrix from Paley's constructions over a prime field.
fn hadamard(size: usize) -> Option<Array2<f32>> {
    let is_prime = |n: usize| {
        n >= 2
            && (2..)
                .take_while(|d| d * d <= n)
                .all(|d| !n.is_multiple_of(d))
    };
    let signs = if size == 1 {
        Array2::ones((1, 1))
    } else if size.is_multiple_of(4) && is_prime(size - 1) {
        conference(size - 1, -1.0) + Array2::<f32>::eye(size)
    } else if size % 8 == 4 && is_prime(size / 2 - 1) {
        let off_diagonal = kron(
            &conference(size / 2 - 1, 1.0),
            &ndarray::array![[1.0, 1.0], [1.0, -1.0]],
        );
        off_diagonal
            + kron(
                &Array2::eye(size / 2),
                &ndarray::array![[1.0, -1.0], [-1.0, -1.0]],
            )
    } else {
        return None;
    };
    Some(signs / (size as f32).sqrt())
}

/// The quadratic characters of differences modulo `prime`, bordered by ones and by `border`.
fn conference(prime: usize, border: f32) -> Array2<f32> {
    let mut character = vec![-1.0; prime];
    (1..prime).for_each(|x| character[x * x % prime] = 1.0);
    Array2::from_shape_fn((prime + 1, prime + 1), |(i, j)| match (i, j) {
        _ if i == j => 0.0,
        (0, _) => 1.0,
        (_, 0) => border,
        _ => character[(prime + i - j) % prime],
    })
}

/// The DCT-IV matrix: orthogonal at any size, with entries at most √2 times a flat one's.
fn cosine_transform(size: usize) -> Array2<f32> {
    let angle = |i: usize, j: usize| {
        std::f64::consts::PI * (i as f64 + 0.5) * (j as f64 + 0.5) / size as f64
    };
    Array2::from_shape_fn((size, size), |(i, j)| {
        (angle(i, j).cos() * (2.0 / size as f64).sqrt()) as f32
    })
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;

    fn dense(size: usize) -> (Orthogonal, Array2<f32>) {
        let rotation = Orthogonal::random(size, &mut rand_chacha::ChaCha8Rng::seed_from_u64(1));
        let mut rows = Array2::eye(size);
        rotation.rotate_rows(rows.as_slice_mut().unwrap());
        (rotation, rows)
    }

    #[test]
    fn every_size_is_orthogonal_and_the_same_on_rows_and_columns() {
        for size in (1..=40).chain([64, 92, 104, 576]) {
            let (rotation, rows) = dense(size);
            let gram = product(rows.view(), rows.t()) - Array2::<f32>::eye(size);
            assert!(gram.iter().all(|x| x.abs() < 1e-5), "size {size}");
            let mut columns = Array2::eye(size);
            rotation.rotate_columns(columns.as_slice_mut().unwrap(), size);
            assert!(
                (columns - rows.t()).iter().all(|x| x.abs() < 1e-6),
                "size {size}"
            );
        }
    }

    #[test]
    fn the_sizes_of_real_models_spread_a_channel_evenly_and_keep_angles() {
        for size in [
            576, 896, 960, 1024, 1536, 2048, 2560, 3072, 3584, 4096, 5120,
        ] {
            let rotation = Orthogonal::random(size, &mut rand_chacha::ChaCha8Rng::seed_from_u64(1));
            let mut pair = vec![0.0; 2 * size];
            (pair[3], pair[2 * size - 70]) = (1.0, 1.0);
            rotation.rotate_rows(&mut pair);
            assert!(
                pair.iter()
                    .all(|x| (x.abs() * (size as f32).sqrt() - 1.0).abs() < 1e-4),
                "size {size}"
            );
            let dot: f32 = pair[..size]
                .iter()
                .zip(&pair[size..])
                .map(|(a, b)| a * b)
                .sum();
            assert!(dot.abs() < 1e-4, "size {size}");
        }
    }
}
