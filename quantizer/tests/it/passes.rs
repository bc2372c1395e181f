//! Rotation and equalization change weights, never the function.

use ptero_exir::{Builder, Element, WeightFormat};
use ptero_quantizer::{Config, Override, Width, equalize, rotate};

use crate::models::*;

#[test]
fn rotation_keeps_the_function_at_any_width() {
    for (seed, dim) in (0..).zip([7, 24, 32, 46, 576, 3072]) {
        let graph = transformer(dim, seed).unwrap();
        let rotated = rotate(&graph, seed, &mut ()).unwrap();
        let error = error(&graph, &rotated, &Random::new(seed).batches(1));
        assert!(error < 1e-4, "width {dim}: {error}");
        for name in [
            "table",
            "head.weight",
            "layer1.down.bias",
            "layer1.value.bias",
            "layer0.out.weight",
        ] {
            assert_ne!(constant(&graph, name), constant(&rotated, name), "{name}");
        }
        assert!(
            constant(&rotated, "layer1.norm.weight")
                .to_real()
                .iter()
                .all(|&norm_weight| norm_weight == 1.0)
        );
    }
}

#[test]
fn rotation_spreads_an_outlier_channel() {
    let graph = transformer(576, 1).unwrap();
    let peak = |graph| {
        constant(graph, "table")
            .to_real()
            .iter()
            .fold(0.0_f32, |peak, x| peak.max(x.abs()))
    };
    assert!(peak(&rotate(&graph, 0, &mut ()).unwrap()) < 0.4 * peak(&graph));
}

#[test]
fn a_stream_that_the_caller_sees_is_not_rotated() {
    let mut random = Random::new(2);
    let mut g = Builder::new("forward");
    let x = g.input("x", Element::F32, &[4, 8]).unwrap();
    let stream = g.linear("in", x, random.weight(&[8, 8])).unwrap();
    let norm_weight = ptero_exir::Constant::new(random.tensor(&[8], 1.0));
    let normed = g.rms_norm("norm", stream, norm_weight, 1e-5).unwrap();
    let y = g.linear("out", normed, random.weight(&[8, 8])).unwrap();
    let graph = g.finish(&[stream, y]).unwrap();
    assert_eq!(
        constant(&rotate(&graph, 0, &mut ()).unwrap(), "in.weight"),
        constant(&graph, "in.weight")
    );
}

#[test]
fn equalization_keeps_the_function_and_makes_8_bit_keys_precise() {
    let graph = transformer(32, 3).unwrap();
    let mut random = Random::new(3);
    let (calibration, unseen) = (random.batches(8), random.batches(4));
    let equalized = equalize(&graph, &calibration, None, &mut ()).unwrap();
    assert!(error(&graph, &equalized, &unseen) < 1e-4);
    assert_ne!(
        constant(&graph, "layer0.up.weight"),
        constant(&equalized, "layer0.up.weight")
    );

    let mut config = Config::new(Width::U16, WeightFormat::PerChannel { bits: 16 });
    config
        .overrides
        .push(Override::width("*.key.stored", Width::U8));
    let plain = error(&graph, &quantize(&graph, &config, &calibration), &unseen);
    let even = error(
        &graph,
        &quantize(&equalized, &config, &calibration),
        &unseen,
    );
    assert!(even < 0.25 * plain, "{even} against {plain}");
}
