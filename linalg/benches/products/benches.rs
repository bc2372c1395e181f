//! The measurements. An element is one floating-point operation.

use criterion::{BatchSize, Criterion, Throughput};
use ndarray::Array2;
use ptero_linalg::{self as linalg, Precision, Update};

pub fn run() {
    const N: usize = 2048;
    let mut criterion = Criterion::default().sample_size(10).configure_from_args();
    let noise = |(row, column): (usize, usize)| ((row * N + column).pow(2) % 10_007) as f32;
    let x = Array2::from_shape_fn((N, N), noise) / 1e5 - 0.05;
    let mut out = Array2::zeros((N, N));
    let symmetric = linalg::product(x.t(), x.view()) + Array2::<f32>::eye(N);

    let mut group = criterion.benchmark_group("linalg");
    let cube = N.pow(3) as u64;
    group.throughput(Throughput::Elements(2 * cube));
    for (name, precision) in [
        ("gemm", Precision::Full),
        ("gemm_estimate", Precision::Estimate),
    ] {
        group.bench_function(name, |bencher| {
            bencher.iter(|| precision.gemm(out.view_mut(), x.view(), x.t(), 1.0, Update::Overwrite))
        });
    }
    group.bench_function("gemm_ndarray", |bencher| bencher.iter(|| x.dot(&x.t())));
    group.throughput(Throughput::Elements(cube));
    group.bench_function("gram", |bencher| {
        bencher
            .iter(|| Precision::Full.gram_lower(out.view_mut(), x.view(), 1.0, Update::Overwrite))
    });
    group.throughput(Throughput::Elements(cube / 3));
    group.bench_function("cholesky", |bencher| {
        bencher.iter_batched_ref(
            || symmetric.clone(),
            |matrix| linalg::cholesky(matrix.view_mut()).unwrap(),
            BatchSize::PerIteration,
        )
    });
    group.finish();
    criterion.final_summary();
}
