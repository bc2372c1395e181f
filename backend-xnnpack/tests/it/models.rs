//! Holds a language model against the logits that ExecuTorch's runtime gave.

use std::path::Path;

use ptero_backend_xnnpack::{Isa, Options, XnnpackBackend};
use ptero_runtime::{Method, OwnedTensor, Program};

use crate::backend;

pub const TOKENS: [i64; 11] = [1, 17, 230, 45, 511, 99, 3, 404, 77, 256, 8];
/// The tokens so far after each of the calls that ExecuTorch's runtime made.
const RECORDED: [usize; 5] = [5, 6, 9, 10, 11];
const VOCAB: usize = 512;

pub fn open(folder: &Path, name: &str) -> Program {
    let program = Program::open(folder.join(format!("{name}.pte"))).unwrap();
    match name.ends_with("_ptd") {
        true => program
            .with_data_file(folder.join(format!("{name}.ptd")))
            .unwrap(),
        false => program,
    }
}

/// Calls the method so that each call ends at one of `ends`, and gives each call's last logits.
pub fn logits(method: &mut Method, ends: &[usize]) -> Result<Vec<Vec<f32>>, ptero_runtime::Error> {
    let mut start = 0;
    let mut rows = Vec::new();
    for &end in ends {
        let count = if method.is_dynamic_input(1) {
            end - start
        } else {
            1
        };
        let positions: Vec<i64> = (start as i64..).take(count).collect();
        let outputs = method.run(&[
            OwnedTensor::new([1, end - start], &TOKENS[start..end])?,
            OwnedTensor::new([count], &positions)?,
        ])?;
        let all = outputs.first().map_or(Ok(&[][..]), OwnedTensor::as_slice)?;
        rows.push(all[all.len().saturating_sub(VOCAB)..].to_vec());
        start = end;
    }
    Ok(rows)
}

pub fn assert_gives_upstreams_logits(folder: &Path, name: &str) {
    let file = std::fs::read(folder.join(format!("{name}.logits.npy"))).unwrap();
    let expected: Vec<f32> =
        bytemuck::pod_collect_to_vec(&file[file.len() - RECORDED.len() * VOCAB * 4..]);
    let program = open(folder, name);
    let each: Vec<_> = (1..=TOKENS.len()).collect();
    let mut method = Method::load(&program, "forward", &[&backend(2)]).unwrap();
    let by_token = logits(&mut method, &each).unwrap();
    for (end, expected) in RECORDED.into_iter().zip(expected.chunks(VOCAB)) {
        let errors = by_token[end - 1]
            .iter()
            .zip(expected)
            .map(|(a, b)| (a - b).abs());
        let error = errors.max_by(f32::total_cmp).unwrap();
        assert!(error < 2e-5, "{name} is off by {error} after {end} tokens");
    }
    let chunkings: &[&[usize]] = match method.is_dynamic_input(0) {
        true => &[&RECORDED, &[TOKENS.len()], &[2, 4, 11]],
        false => &[&each],
    };
    for (isa, threads) in Isa::available().zip(1..) {
        let backend = XnnpackBackend::new(Options::default().with_isa(isa).with_threads(threads));
        let mut method = Method::load(&program, "forward", &[&backend.unwrap()]).unwrap();
        for &ends in chunkings {
            for (&end, row) in ends.iter().zip(logits(&mut method, ends).unwrap()) {
                assert!(
                    row == by_token[end - 1],
                    "{name} on {isa} in calls up to {ends:?}"
                );
            }
        }
    }
}
