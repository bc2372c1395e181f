//! Work that the backend skips changes no result.

use ptero_backend_cpu::Isa;
use ptero_exir::{BinaryOp, Data, Op, Tensor, TensorType, WeightFormat};
use ptero_runtime::Hints;

use crate::models::{Decoder, RECIPES};
use crate::sketch::{Sketch, spanning};
use crate::twin::{Twin, backend, bytes, check};

/// The values whose index along `axis` is in `rows`.
fn rows(tensor: &Tensor, axis: usize, rows: std::ops::Range<usize>) -> Vec<f32> {
    let (size, inner) = (tensor.shape()[axis], &tensor.shape()[axis + 1..]);
    let values = tensor.to_real();
    let runs = values.chunks(inner.iter().product()).enumerate();
    let kept = runs.filter(|(index, _)| rows.contains(&(index % size)));
    kept.flat_map(|(_, run)| run.to_vec()).collect()
}

#[test]
fn hints_keep_every_row_that_is_asked_for() {
    for (seed, (weights, bits)) in (0..).zip(RECIPES) {
        let decoder = Decoder {
            weights,
            bits,
            tokens: 16,
            cache: 30 * (seed as usize % 3),
            visible: 0..7 * (seed as usize % 3),
            ..Decoder::default()
        };
        let (case, backend) = (decoder.build(seed), backend(Isa::best(), 2));
        let twin = Twin::new(&case.graph);
        let whole = twin.run(&backend, &case.inputs);
        for (valid, wanted) in [(16, 15..16), (16, 0..0), (9, 2..9), (1, 0..1), (14, 3..4)] {
            let hints = Hints::default()
                .with_valid_rows(valid)
                .with_wanted_rows(wanted.clone());
            // Newly loaded, so that its memory holds no right answers from before.
            let hinted = twin.call(&mut twin.load(&backend), &case.inputs, &hints);
            for (index, (hinted, whole)) in hinted.iter().zip(&whole).enumerate() {
                let (axis, range) = match index {
                    0 => (1, wanted.clone()),
                    _ => (2 + index % 2, 0..valid),
                };
                assert!(
                    rows(hinted, axis, range.clone()) == rows(whole, axis, range),
                    "output {index} with {hints:?} in {decoder:?}"
                );
            }
        }
    }
}

#[test]
fn logits_that_are_not_wanted_are_not_computed() {
    let decoder = Decoder {
        tokens: 4,
        ..Decoder::default()
    };
    let (case, hints) = (decoder.build(0), Hints::default().with_wanted_rows(3..4));
    let twin = Twin::new(&case.graph);
    let outputs = twin.call(
        &mut twin.load(&backend(Isa::best(), 1)),
        &case.inputs,
        &hints,
    );
    let logits = bytes(&outputs[0]);
    let written = logits.chunks(logits.len() / 4);
    let written: Vec<_> = written.map(|row| row.iter().any(|&b| b != 0)).collect();
    assert_eq!(written, [false, false, false, true]);
}

#[test]
fn hints_beyond_the_tensor_are_clamped() {
    let decoder = Decoder {
        tokens: 4,
        ..Decoder::default()
    };
    let (case, backend) = (decoder.build(0), backend(Isa::best(), 1));
    let twin = Twin::new(&case.graph);
    let hints = Hints::default()
        .with_valid_rows(usize::MAX)
        .with_wanted_rows(0..usize::MAX);
    let outputs = twin.call(&mut twin.load(&backend), &case.inputs, &hints);
    assert!(outputs == twin.run(&backend, &case.inputs));
}

/// `check` compares with separate operators, which compute every slot. Where the mask adds little,
/// hidden slots do count, and skipping them would show.
#[test]
fn skipping_hidden_slots_keeps_every_code() {
    for seed in 0..30 {
        let s = &mut Sketch::new(seed);
        let (cache, groups) = (s.up_to(300), s.up_to(3));
        let end = s.up_to(cache + 1) - 1;
        let start = s.up_to(end + 1) - 1;
        let decoder = Decoder {
            cache,
            visible: s.pick(&[0, 0, start])..end,
            hidden: s.pick(&[-255.0, -255.0, -30.0, -15.0, -2.0]),
            cache_bits: s.bits(),
            centered: s.pick(&[true, true, false]),
            tokens: s.pick(&[1, 1, 2, 7, 29]),
            heads: groups * s.up_to(4),
            groups,
            head_width: s.pick(&[16, 16, 48, 64, 80]),
            ..Decoder::default()
        };
        check(&decoder.build(seed), &format!("{decoder:?}"));
    }
}

#[test]
fn texts_that_share_a_call_keep_every_code() {
    for seed in 0..20 {
        let mut s = Sketch::new(seed);
        let lengths = Vec::from_iter((0..s.up_to(4)).map(|_| s.up_to(40)));
        let texts = lengths.iter().enumerate();
        let text_of = Vec::from_iter(texts.flat_map(|(text, &len)| vec![text; len]));
        let (tokens, heads, width) = (text_of.len(), s.up_to(3), s.pick(&[8, 20, 32]));
        let is_causal = s.pick(&[false, true]);
        let sees = |cell: usize| {
            let (row, column) = (cell / tokens, cell % tokens);
            text_of[row] == text_of[column] && (column <= row || !is_causal)
        };
        let cells = (0..tokens * tokens).map(|cell| u16::MAX * u16::from(sees(cell)));
        let ty = TensorType::new(spanning(16, s.pick(&[-255.0, -2.0]), 0.0), [tokens, tokens]);
        let mask = s.given(Tensor::new(ty, Data::U16(cells.collect())).unwrap());

        let queries = s.input(spanning(16, -0.3, 0.4), &[1, heads, tokens, width]);
        let keys = s.any_input(&[1, heads, width, tokens]);
        let values = s.any_input(&[1, heads, tokens, width]);
        let scores = s.apply(Op::MatMul, &[queries, keys], 16);
        let masked = s.apply(Op::Binary(BinaryOp::Add), &[scores, mask], 16);
        let weights = s.apply(Op::Softmax, &[masked], 16);
        let mixed = s.apply(Op::MatMul, &[weights, values], 16);
        check(&s.finish(&[mixed]), &format!("texts of {lengths:?}"));
    }
}

#[test]
fn a_bias_in_its_products_step_keeps_every_code() {
    for seed in 0..20 {
        let mut s = Sketch::new(seed);
        let rows = 1 + s.up_to(70);
        let x = s.any_input(&[1, rows, 32]);
        let mut outputs = Vec::new();
        for _ in 0..s.up_to(4) {
            let format = WeightFormat::PerChannel {
                bits: s.pick(&[4, 8, 16]),
            };
            let (channels, bits) = (s.up_to(150), s.bits());
            let mut y = s.linear(x, channels, format, bits);
            if s.pick(&[true, true, false]) {
                let (element, bits) = (s.any_codes(), s.bits());
                let bias = s.constant(element, &[channels]);
                y = s.apply(Op::Binary(BinaryOp::Add), &[y, bias], bits);
            }
            outputs.push(y);
        }
        let case = s.finish(&outputs);
        check(&case, &format!("seed {seed}"));

        let (twin, backend) = (Twin::new(&case.graph), backend(Isa::best(), 2));
        let hints = Hints::default().with_valid_rows(1);
        let hinted = twin.call(&mut twin.load(&backend), &case.inputs, &hints);
        for (hinted, whole) in hinted.iter().zip(twin.run(&backend, &case.inputs)) {
            assert!(self::rows(hinted, 1, 0..1) == self::rows(&whole, 1, 0..1));
        }
    }
}
