//! Prepare, calibrate and convert.

use ptero_exir::{
    Builder, Composite, Element, Encoding, Op, PoolKind, Tensor, UnaryOp, WeightFormat,
};
use ptero_quantizer::{
    Config, Error, GenericRules, Override, Rules, Width, error_by_part, prepare,
};

use crate::models::*;

const INT8: WeightFormat = WeightFormat::PerChannel { bits: 8 };

#[test]
fn encodings_follow_the_rules_and_are_shared_across_data_movement() {
    let graph = transformer(32, 12).unwrap();
    let mut config = Config::new(Width::U16, INT8);
    config
        .overrides
        .push(Override::width("*.key.stored", Width::U8));
    let quantized = quantize(&graph, &config, &Random::new(12).batches(4));

    let of = |name| element(&quantized, name);
    assert_eq!(of("tokens"), Element::I32);
    assert_eq!(of("table"), of("embedding"));
    assert_eq!(of("layer0.mixed"), of("layer0.joined"));
    assert_eq!(of("layer0.gate.weight"), Element::Weight(INT8));
    assert_eq!(
        of("layer0.sigmoid"),
        Element::U16(Encoding {
            scale: 1.0 / 65536.0,
            zero_point: 0
        })
    );
    assert!(matches!(
        of("layer0.key.columns"),
        Element::U8(Encoding {
            zero_point: 128,
            ..
        })
    ));
    assert!(matches!(
        of("layer0.value.heads"),
        Element::U16(Encoding {
            zero_point: 32768,
            ..
        })
    ));
}

#[test]
fn a_composite_is_rounded_once_or_step_by_step_as_the_backend_takes_it() {
    struct KnowsNone;
    impl Rules for KnowsNone {}

    let mut random = Random::new(11);
    let mut g = Builder::new("forward");
    let x = g.input("x", Element::F32, &[64, 8]).unwrap();
    let y = g.composite("y", Composite::GeluTanh, x, Element::F32);
    let graph = g.finish(&[y.unwrap()]).unwrap();
    let batches = vec![vec![random.tensor(&[64, 8], 1.0)]];
    for (rules, is_whole) in [(&GenericRules as &dyn Rules, true), (&KnowsNone, false)] {
        let mut prepared = prepare(&graph, rules, &Config::new(Width::U16, INT8)).unwrap();
        prepared.calibrate(&batches, &mut ()).unwrap();
        let quantized = prepared.convert().unwrap();
        assert!(quantized.nodes().all(|it| it.1.ty.element != Element::F32));
        let output = &quantized[quantized.outputs()[0]];
        assert_eq!(output.name, "y");
        assert_eq!(matches!(output.op, Op::Composite(_)), is_whole);
        assert!(error(&graph, &quantized, &batches) < 2e-3);
    }
}

#[test]
fn codes_end_where_gelu_is_zero_unless_something_else_reads_them() {
    let batches = vec![vec![Random::new(11).tensor(&[64, 8], 20.0)]];
    for is_shared in [false, true] {
        let mut g = Builder::new("forward");
        let x = g.input("x", Element::F32, &[64, 8]).unwrap();
        let flat = g.reshape("flat", x, &[512]).unwrap();
        let y = g.composite("y", Composite::Gelu, flat, Element::F32);
        let mut outputs = vec![y.unwrap()];
        outputs.extend(is_shared.then(|| g.add("twice", x, x).unwrap()));
        let graph = g.finish(&outputs).unwrap();
        let quantized = quantize(&graph, &Config::new(Width::U16, INT8), &batches);
        let Element::U16(encoding) = element(&quantized, "x") else {
            panic!("{quantized}");
        };
        let lowest = encoding.dequantize(0);
        match is_shared {
            true => assert!(lowest < -20.0, "{lowest}"),
            false => assert!((lowest + 4.25).abs() < 0.01, "{lowest}"),
        }
        assert!(error(&graph, &quantized, &batches) < 2e-4);
    }
}

#[test]
fn operands_of_another_width_are_converted() {
    let graph = transformer(32, 13).unwrap();
    let mut config = Config::new(Width::U16, INT8);
    config
        .overrides
        .push(Override::width("layer1.hidden", Width::U8));
    let batches = Random::new(13).batches(4);
    let quantized = quantize(&graph, &config, &batches);
    assert!(matches!(
        element(&quantized, "layer1.hidden.operand1"),
        Element::U8(_)
    ));
    assert!(matches!(
        element(&quantized, "layer1.down.operand0"),
        Element::U16(_)
    ));
    assert!(error(&graph, &quantized, &batches) < 0.05);
}

#[test]
fn a_convolutional_network_is_quantized_at_both_widths() {
    let mut random = Random::new(14);
    let mut g = Builder::new("forward");
    let image = g.input("image", Element::F32, &[1, 8, 8, 3]).unwrap();
    let kernel = g.constant("kernel", random.weight(&[6, 3, 3, 3])).unwrap();
    let x = g
        .apply(
            "conv",
            Op::Conv2d {
                stride: [1, 1],
                padding: [1, 1],
            },
            &[image, kernel],
        )
        .unwrap();
    let x = g.apply("relu", Op::Unary(UnaryOp::Relu), &[x]).unwrap();
    let x = g
        .apply(
            "pool",
            Op::Pool {
                kind: PoolKind::Max,
                window: [2, 2],
                stride: [2, 2],
            },
            &[x],
        )
        .unwrap();
    let x = g.reshape("flat", x, &[1, 96]).unwrap();
    let classes = g.linear("classes", x, random.weight(&[10, 96])).unwrap();
    let graph = g.finish(&[classes]).unwrap();
    let batches: Vec<_> = (0..32)
        .map(|_| vec![random.tensor(&[1, 8, 8, 3], 1.0)])
        .collect();
    for (width, limit) in [(Width::U16, 0.01), (Width::U8, 0.03)] {
        let error = error(
            &graph,
            &quantize(&graph, &Config::new(width, INT8), &batches),
            &batches,
        );
        assert!(error < limit, "{width:?}: {error}");
    }
}

#[test]
fn the_part_that_loses_precision_is_found() {
    let graph = transformer(32, 15).unwrap();
    let mut config = Config::new(Width::U16, WeightFormat::PerChannel { bits: 16 });
    config.overrides.push(Override::weights(
        "layer0.down",
        WeightFormat::PerChannel { bits: 4 },
    ));
    let batches = Random::new(15).batches(4);
    let probes = [
        "embedding",
        "layer0.output",
        "nowhere",
        "layer1.output",
        "head",
    ]
    .map(String::from);
    let errors = error_by_part(
        &graph,
        &quantize(&graph, &config, &batches),
        &batches[0],
        &probes,
    )
    .unwrap();
    let [Some(embedding), Some(coarse), None, Some(after), Some(head)] = errors[..] else {
        panic!("{errors:?}")
    };
    assert!(coarse > 10.0 * embedding.max(after).max(head), "{errors:?}");
}

#[test]
fn mistakes_are_named() {
    struct NoBlocks;
    impl Rules for NoBlocks {
        fn supports_weights(&self, format: WeightFormat, _: usize, _: Width) -> bool {
            matches!(format, WeightFormat::PerChannel { .. })
        }
    }
    let graph = transformer(24, 16).unwrap();
    let plain = Config::new(Width::U16, INT8);
    let refusal =
        |rules: &dyn Rules, config: &Config| prepare(&graph, rules, config).err().unwrap();

    let blocks = Config::new(Width::U16, WeightFormat::Block { size: 16 });
    assert!(matches!(
        refusal(&GenericRules, &blocks),
        Error::NoWeightFormat { columns: 24, .. }
    ));
    let mut config = plain.clone();
    config.overrides = vec![Override::weights(
        "*.down",
        WeightFormat::Block { size: 16 },
    )];
    assert!(
        matches!(refusal(&NoBlocks, &config), Error::NoWeightFormat { node, .. } if node == "layer0.down")
    );
    config.overrides = vec![Override::weights("layer9.*", INT8)];
    assert!(matches!(
        refusal(&GenericRules, &config),
        Error::UnusedOverride { .. }
    ));

    let mut prepared = prepare(&graph, &GenericRules, &plain).unwrap();
    assert!(matches!(
        prepared.convert(),
        Err(Error::NotCalibrated { .. })
    ));
    let wrong = vec![Tensor::from_i32([1, 2], vec![0, 0]).unwrap()];
    assert!(matches!(
        prepared.calibrate(&[wrong], &mut ()),
        Err(Error::BadBatch { .. })
    ));

    let quantized = quantize(&graph, &plain, &Random::new(16).batches(1));
    assert!(matches!(
        prepare(&quantized, &GenericRules, &plain).err(),
        Some(Error::NotFloat { .. })
    ));
}

#[test]
fn an_overflow_is_named() {
    let mut g = Builder::new("forward");
    let x = g.input("x", Element::F32, &[1]).unwrap();
    let square = g.mul("square", x, x).unwrap();
    let graph = g.finish(&[square]).unwrap();
    let mut prepared = prepare(&graph, &GenericRules, &Config::new(Width::U16, INT8)).unwrap();
    let result = prepared.calibrate(&[vec![Tensor::from_f32([1], vec![1e30]).unwrap()]], &mut ());
    assert!(matches!(result, Err(Error::NotFinite { node }) if node == "square"));
}
