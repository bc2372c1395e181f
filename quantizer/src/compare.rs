//! Finds where a quantized graph loses precision.

use std::sync::Arc;

use ptero_exir::{Element, Graph, Tensor};
use ptero_linalg::Precision;

use crate::Error;
use crate::sweep::Sweep;

/// The error that each part of `quantized` adds by itself, on one batch for the `float` graph.
///
/// The parts end at the nodes named in `probes`, which are in graph order. Each part starts from the
/// float graph's value at the probe before it. Its error is the root mean square, over rows, of a
/// row's distance from the float row divided by the float row's length. A probe that either graph
/// lacks gives `None`.
pub fn error_by_part(
    float: &Graph,
    quantized: &Graph,
    batch: &[Tensor],
    probes: &[String],
) -> Result<Vec<Option<f64>>, Error> {
    let (exact_sweep, rounded_sweep) = (
        Sweep::new(float, Precision::Full),
        Sweep::new(quantized, Precision::Full),
    );
    let mut exact = exact_sweep.start(&[batch.to_vec()])?;
    let encode = |(tensor, &id): (&Tensor, _)| match (&quantized[id].ty, tensor.ty().element) {
        (_, Element::I32) => Ok(tensor.clone()),
        (ty, _) => Tensor::from_real(
            ptero_exir::TensorType::clone(ty),
            tensor.to_real().into_owned(),
        ),
    };
    let encoded = batch
        .iter()
        .zip(quantized.inputs())
        .map(encode)
        .collect::<Result<Vec<_>, _>>()?;
    let mut rounded = rounded_sweep.start(&[encoded])?;

    let mut reached = (0, 0);
    let mut errors = Vec::new();
    for probe in probes {
        let ids = float.find(probe).zip(quantized.find(probe));
        let Some((exact_id, rounded_id)) =
            ids.filter(|(a, b)| a.index() >= reached.0 && b.index() >= reached.1)
        else {
            errors.push(None);
            continue;
        };
        let mut found = Vec::new();
        for (sweep, values, start, id) in [
            (&exact_sweep, &mut exact, reached.0, exact_id),
            (&rounded_sweep, &mut rounded, reached.1, rounded_id),
        ] {
            sweep.run_all(&(start..id.index() + 1), values, &mut |seen, value| {
                found.extend((seen == id).then(|| value.clone()));
                Ok(())
            })?;
        }
        reached = (exact_id.index() + 1, rounded_id.index() + 1);
        let [expected, actual] = found.as_slice() else {
            errors.push(None);
            continue;
        };
        errors.push(Some(relative_error(expected, actual)));
        if let Some(value) = rounded[0].get_mut(&rounded_id) {
            *value = Arc::new(Tensor::from_real(
                actual.ty().clone(),
                expected.to_real().into_owned(),
            )?);
        }
    }
    Ok(errors)
}

fn relative_error(expected: &Tensor, actual: &Tensor) -> f64 {
    let width = expected.shape().last().map_or(1, |&width| width.max(1));
    let (expected, actual) = (expected.to_real(), actual.to_real());
    let of_row = |(expected, actual): (&[f32], &[f32])| {
        let distance: f32 = expected
            .iter()
            .zip(actual)
            .map(|(e, a)| (e - a) * (e - a))
            .sum();
        f64::from(distance) / f64::from(expected.iter().map(|e| e * e).sum::<f32>()).max(1e-30)
    };
    let total: f64 = expected
        .chunks_exact(width)
        .zip(actual.chunks_exact(width))
        .map(of_row)
        .sum();
    (total / (expected.len() / width).max(1) as f64).sqrt()
}
