//! Products and factors, against ndarray's.

use ndarray::{Array2, ArrayView2, s};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use ptero_linalg::{self as linalg, Precision, Update};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

/// A random matrix in one of several memory layouts.
fn matrix(random: &mut ChaCha8Rng, rows: usize, columns: usize) -> Array2<f32> {
    let layout = random.random_range(0..4);
    let mut dense = |rows, columns| {
        Array2::from_shape_simple_fn((rows, columns), || random.random_range(-2.0..2.0))
    };
    match layout {
        0 => dense(rows, columns),
        1 => dense(columns, rows).reversed_axes(),
        2 => dense(rows, 2 * columns).slice_move(s![.., ..;2]),
        _ => dense(rows, columns).slice_move(s![..;-1, ..;-1]),
    }
}

fn assert_close(actual: ArrayView2<f32>, expected: ArrayView2<f32>) {
    let tolerance = 2e-5 * expected.fold(1.0, |largest, x| x.abs().max(largest));
    assert_eq!(actual.dim(), expected.dim());
    for (actual, expected) in actual.iter().zip(expected) {
        assert!(
            (actual - expected).abs() <= tolerance,
            "{actual} should be {expected}"
        );
    }
}

fn size() -> impl Strategy<Value = usize> {
    prop_oneof![0..4_usize, 0..40_usize, 70..100_usize, 70..100_usize]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 150,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    })]

    #[test]
    fn gemm_matches_ndarray(seed: u64, m in size(), k in size(), n in size(), accumulate: bool) {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let (a, b, mut out) = (matrix(&mut random, m, k), matrix(&mut random, k, n), matrix(&mut random, m, n));
        let (update, kept) = if accumulate { (Update::Accumulate, 1.0) } else { (Update::Overwrite, 0.0) };
        let expected = a.dot(&b) * -0.5 + &out * kept;
        Precision::Full.gemm(out.view_mut(), a.view(), b.view(), -0.5, update);
        assert_close(out.view(), expected.view());
    }

    #[test]
    fn estimates_keep_their_bound(seed: u64, m in size(), k in size(), n in size()) {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let (a, b, mut out) = (matrix(&mut random, m, k), matrix(&mut random, k, n), matrix(&mut random, m, n));
        let expected = a.dot(&b) * -0.5 + &out;
        Precision::Estimate.gemm(out.view_mut(), a.view(), b.view(), -0.5, Update::Accumulate);
        for ((i, j), actual) in out.indexed_iter() {
            let lengths = (a.row(i).dot(&a.row(i)) * b.column(j).dot(&b.column(j))).sqrt();
            prop_assert!((actual - expected[[i, j]]).abs() <= 0.5e-3 * lengths + 1e-6);
        }
    }

    #[test]
    fn gram_updates_the_lower_triangle(seed: u64, rows in size(), n in size(), accumulate: bool) {
        let mut random = ChaCha8Rng::seed_from_u64(seed);
        let (x, mut out) = (matrix(&mut random, rows, n), matrix(&mut random, n, n));
        let (update, kept) = if accumulate { (Update::Accumulate, 1.0) } else { (Update::Overwrite, 0.0) };
        let full = x.t().dot(&x) * 2.0 + &out * kept;
        Precision::Full.gram_lower(out.view_mut(), x.view(), 2.0, update);
        let expected = Array2::from_shape_fn((n, n), |(i, j)| if j <= i { full[[i, j]] } else { out[[i, j]] });
        assert_close(out.view(), expected.view());
    }
}

#[test]
fn products_larger_than_a_cache_block_are_right() {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    for (m, k, n) in [(19, 1031, 50), (3, 5, 1003), (3203, 7, 2)].repeat(6) {
        let (a, b) = (matrix(&mut random, m, k), matrix(&mut random, k, n));
        assert_close(linalg::product(a.view(), b.view()).view(), a.dot(&b).view());
    }
}

#[test]
fn a_gram_larger_than_a_band_of_rows_is_right_on_one_thread() {
    let x = matrix(&mut ChaCha8Rng::seed_from_u64(2), 3, 1700);
    let mut out = Array2::from_elem((1700, 1700), f32::NAN);
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(1)
        .build()
        .unwrap();
    pool.install(|| Precision::Full.gram_lower(out.view_mut(), x.view(), 1.0, Update::Overwrite));
    let expected = x.t().dot(&x);
    for (index, row) in out.rows().into_iter().enumerate() {
        let errors = &row.slice(s![..=index]) - &expected.slice(s![index, ..=index]);
        assert!(errors.iter().all(|it| it.abs() < 1e-4), "row {index}");
    }
}

#[test]
fn a_factor_gives_the_matrix_back_and_inverts() {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    for n in [0, 1, 7, 128, 131, 270] {
        let x = matrix(&mut random, n, n);
        let symmetric = x.t().dot(&x) / n as f32 + Array2::<f32>::eye(n);
        let mut lower = matrix(&mut random, n, n);
        lower
            .indexed_iter_mut()
            .for_each(|((i, j), value)| *value = if j <= i { symmetric[[i, j]] } else { f32::NAN });
        linalg::cholesky(lower.view_mut()).unwrap();
        assert_close(lower.dot(&lower.t()).view(), symmetric.view());

        let mut inverse = Array2::eye(n);
        linalg::solve_lower(lower.view(), inverse.view_mut());
        assert_close(inverse.dot(&lower).view(), Array2::eye(n).view());
    }
}

#[test]
fn a_bad_pivot_is_named() {
    for (pivot, value) in [(0, 0.0), (200, -1.0), (3, f32::NAN), (150, f32::INFINITY)] {
        let mut matrix = Array2::eye(260);
        matrix[[pivot, pivot]] = value;
        assert_eq!(
            linalg::cholesky(matrix.view_mut()).unwrap_err().pivot,
            pivot
        );
    }
}
