//! Runs every kernel that the CPU has, as the public functions reach only the best one.

use ndarray::{Array2, s};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

/// The form and `a · b` of each kernel that runs here, written over NaN.
fn products(a: &Array2<f32>, b: &Array2<f32>) -> Vec<(Form, Array2<f32>)> {
    let mut results = Vec::new();
    for gemm in [avx2::gemm, avx512::gemm] {
        for form in [Form::Float, Form::Int16] {
            let mut out = Array2::from_elem((a.nrows(), b.ncols()), f32::NAN);
            let job = Job::new(out.view_mut(), a.view(), b.view(), 1.0, Update::Overwrite);
            if gemm(form, &mut job.unwrap()) {
                results.push((form, out));
            }
        }
    }
    assert!(results.len() >= 2, "these tests need a CPU with AVX2");
    results
}

/// Checks each result against `f64`, as a share of the lengths of its row and its column.
fn check(a: &Array2<f32>, b: &Array2<f32>, int16_share: f64) {
    let (wide_a, wide_b) = (a.mapv(f64::from), b.mapv(f64::from));
    let expected = wide_a.dot(&wide_b);
    let rows = wide_a.map_axis(ndarray::Axis(1), |row| row.dot(&row).sqrt());
    let columns = wide_b.map_axis(ndarray::Axis(0), |column| column.dot(&column).sqrt());
    for (form, out) in products(a, b) {
        let share = match form {
            Form::Float => 2e-5,
            Form::Int16 => int16_share,
        };
        for ((i, j), &actual) in out.indexed_iter() {
            let error = (f64::from(actual) - expected[[i, j]]).abs();
            assert!(
                error <= share * rows[i] * columns[j],
                "{form:?} at {i}, {j}: {actual} should be {}",
                expected[[i, j]]
            );
        }
    }
}

fn matrix(random: &mut ChaCha8Rng, rows: usize, columns: usize) -> Array2<f32> {
    let layout = random.random_range(0..4);
    let mut dense = |shape| Array2::from_shape_simple_fn(shape, || random.random_range(-1.0..1.0));
    match layout {
        0 => dense((rows, columns)),
        1 => dense((columns, rows)).reversed_axes(),
        2 => dense((rows, 2 * columns)).slice_move(s![.., ..;2]),
        _ => dense((rows, columns)).slice_move(s![..;-1, ..]),
    }
}

#[test]
fn every_size_and_layout_is_right() {
    let random = &mut ChaCha8Rng::seed_from_u64(0);
    let mut sizes = [(25, 1031, 50), (3, 5, 1003), (1003, 7, 2), (1, 1, 1)].repeat(8);
    sizes.extend((0..100).map(|_| <(_, _, _)>::from([60; 3].map(|it| random.random_range(1..it)))));
    for (m, k, n) in sizes {
        check(&matrix(random, m, k), &matrix(random, k, n), 2e-4);
    }
}

#[test]
fn rows_of_any_scale_are_equally_precise() {
    let random = &mut ChaCha8Rng::seed_from_u64(1);
    let (mut a, b) = (matrix(random, 7, 601), matrix(random, 601, 20));
    let scales = [0.0, 1e-30, 1e-10, 1.0, 1e10, 1e25, 1e30];
    for (mut row, scale) in a.rows_mut().into_iter().zip(scales) {
        row *= scale;
    }
    check(&a, &b, 2e-4);
    check(&b.reversed_axes(), &a.reversed_axes(), 2e-4);
}

#[test]
fn equal_rows_do_not_overflow_the_integers() {
    for depth in [1, 2, 3, 64, 511, 512, 513] {
        let a = Array2::from_shape_fn((3, depth), |(row, at)| match row {
            0 => 1.0,
            1 => -1.0,
            _ => [1e4, 1.0][at.min(1)],
        });
        check(&a, &a.t().to_owned(), 1e-3);
    }
}

#[test]
fn a_value_that_is_not_finite_spoils_its_row_alone() {
    let random = &mut ChaCha8Rng::seed_from_u64(2);
    for bad in [f32::NAN, f32::from_bits(u32::MAX), f32::NEG_INFINITY] {
        let (mut a, b) = (matrix(random, 9, 33), matrix(random, 33, 9));
        a[[4, 32]] = bad;
        let by_column = products(&b.t().to_owned(), &a.t().to_owned());
        let by_column = by_column
            .into_iter()
            .map(|(form, out)| (form, out.reversed_axes()));
        for (form, out) in products(&a, &b).into_iter().chain(by_column) {
            for ((row, _), value) in out.indexed_iter() {
                assert_eq!(value.is_finite(), row != 4, "{form:?} with {bad}");
            }
        }
    }
}
