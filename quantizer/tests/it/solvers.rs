//! Weight solvers and mixed precision, judged on inputs that they did not see.

use ptero_exir::{Builder, Constant, Data, Element, Graph, Op, Tensor, WeightFormat};
use ptero_quantizer::{
    Config, GenericRules, Override, Sensitivity, Solver, Width, choose_formats, prepare, split_head,
};

use crate::models::*;

const INT4: WeightFormat = WeightFormat::PerChannel { bits: 4 };
const INT8: WeightFormat = WeightFormat::PerChannel { bits: 8 };

fn one_linear(weight: Constant) -> Graph {
    let mut g = Builder::new("forward");
    let x = g
        .input("x", Element::F32, &[64, weight.ty().shape[1]])
        .unwrap();
    let y = g.linear("layer", x, weight).unwrap();
    g.finish(&[y]).unwrap()
}

#[test]
fn each_format_reaches_the_error_that_its_bits_allow() {
    let mut random = Random::new(4);
    let graph = one_linear(random.weight(&[70, 384]));
    let batches: Vec<_> = (0..16)
        .map(|_| vec![random.tensor(&[64, 384], 1.0)])
        .collect();
    // The best uniform 4-bit quantizer of a normal distribution has an error of 0.107.
    let limits = [
        (INT4, 0.112),
        (WeightFormat::Block { size: 128 }, 0.11),
        (WeightFormat::Block { size: 32 }, 0.097),
        (WeightFormat::Block { size: 16 }, 0.088),
        (INT8, 0.008),
        (WeightFormat::PerChannel { bits: 16 }, 0.0001),
    ];
    for (format, limit) in limits {
        let mut config = Config::new(Width::U16, format);
        config.solver = Solver::Nearest;
        let error = error(&graph, &quantize(&graph, &config, &batches), &batches);
        assert!(error < limit, "{format}: {error}");
    }
}

#[test]
fn each_solver_beats_the_one_before_it() {
    let graph = transformer(64, 5).unwrap();
    let mut random = Random::new(5);
    let (calibration, unseen) = (random.batches(48), random.batches(16));
    for format in [INT4, WeightFormat::Block { size: 16 }] {
        let errors = [Solver::Nearest, Solver::Gptq, Solver::Corrective].map(|solver| {
            let mut config = Config::new(Width::U16, format);
            config.solver = solver;
            error(&graph, &quantize(&graph, &config, &calibration), &unseen)
        });
        assert!(
            errors[1] < 0.95 * errors[0] && errors[2] < 0.95 * errors[1],
            "{format}: {errors:?}"
        );
    }
}

#[test]
fn zero_rows_and_silent_inputs_are_solved() {
    let mut weight = Random::new(6).values(8 * 32, 1.0);
    weight[..32].fill(0.0);
    let graph = one_linear(Constant::new(
        Tensor::from_f32([8, 32], weight.clone()).unwrap(),
    ));
    let silence = [vec![
        Tensor::from_f32([64, 32], vec![0.0; 64 * 32]).unwrap(),
    ]];
    let mut config = Config::new(Width::U16, WeightFormat::Block { size: 16 });
    config.solver = Solver::Corrective;
    let solved = constant(&quantize(&graph, &config, &silence), "layer.weight");
    assert!(matches!(solved.data(), Data::Weight(_)));
    assert_eq!(solved.to_real()[..32], [0.0; 32]);
    assert!(
        solved
            .to_real()
            .iter()
            .zip(weight)
            .all(|(a, b)| (a - b).abs() < 0.4)
    );
}

#[test]
fn the_same_inputs_give_the_same_weights_on_any_number_of_threads() {
    let graph = transformer(64, 7).unwrap();
    let batches = Random::new(7).batches(8);
    let mut config = Config::new(Width::U16, WeightFormat::Block { size: 32 });
    config.solver = Solver::Corrective;
    let [one, three] = [1, 3].map(|threads| {
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(threads)
            .build()
            .unwrap();
        pool.install(|| quantize(&graph, &config, &batches))
    });
    assert_eq!(
        constant(&one, "head.weight"),
        constant(&three, "head.weight")
    );
    assert_eq!(element(&one, "head"), element(&three, "head"));
}

#[test]
fn a_budget_is_kept_and_spent_better_than_on_the_least_sensitive_weights() {
    let graph = transformer(64, 8).unwrap();
    let mut random = Random::new(8);
    let (calibration, unseen) = (random.batches(32), random.batches(16));
    let mut config = Config::new(Width::U16, INT4);
    config.weights.push(INT8);
    config.overrides.push(Override::weights("head", INT8));
    let choose =
        |bits| choose_formats(&graph, &GenericRules, &config, bits, &calibration, &mut ()).unwrap();
    let with = |overrides: Vec<Override>| {
        let mut config = config.clone();
        config.overrides.extend(overrides);
        let quantized = quantize(&graph, &config, &calibration);
        let weights = quantized
            .nodes()
            .filter(|(_, node)| node.name.starts_with("layer"));
        let (bits, count) = weights.fold((0.0, 0.0), |(bits, count), (_, node)| {
            match node.ty.element {
                Element::Weight(format) => {
                    let elements = node.ty.element_count() as f64;
                    (
                        bits + elements * format.bits_per_weight(node.ty.shape[1]),
                        count + elements,
                    )
                }
                _ => (bits, count),
            }
        });
        (bits / count, error(&graph, &quantized, &unseen))
    };

    let (bits, chosen_error) = with(choose(6.0).iter().map(Override::from).collect());
    assert!((5.6..=6.0).contains(&bits), "{bits}");

    let mut smallest = choose(4.0);
    assert!(smallest.len() == 14 && smallest.iter().all(|choice| choice.format == INT4));
    smallest.sort_by(|a, b| a.expected_kl.total_cmp(&b.expected_kl));
    let (wasted_bits, wasted_error) = with(
        smallest[..7]
            .iter()
            .map(|choice| Override::weights(&choice.node, INT8))
            .collect(),
    );
    assert!(
        wasted_bits > 6.0 && chosen_error < 0.8 * wasted_error,
        "{chosen_error} against {wasted_error}"
    );
}

#[test]
fn a_guide_lowers_the_error_that_reaches_the_output() {
    // Only a few directions of the wide layer's output matter, and its inputs say nothing of which.
    let (mut random, mut g) = (Random::new(9), Builder::new("forward"));
    let x = g.input("x", Element::F32, &[64, 384]).unwrap();
    let wide = g.linear("wide", x, random.weight(&[330, 384])).unwrap();
    let logits = g.linear("head", wide, random.weight(&[8, 330])).unwrap();
    let graph = g.finish(&[logits]).unwrap();
    let mut batches = || Vec::from_iter((0..32).map(|_| vec![random.tensor(&[64, 384], 1.0)]));
    let (calibration, unseen) = (batches(), batches());

    let mut config = Config::new(Width::U16, INT4);
    config.weights.push(INT8);
    config.overrides.push(Override::weights("head", INT8));
    let sensitivity = Sensitivity::measure(&graph, &GenericRules, &config, &calibration, &mut ());
    let mut prepared = prepare(&graph, &GenericRules, &config).unwrap();
    prepared.guide(&sensitivity.unwrap());
    prepared.calibrate(&calibration, &mut ()).unwrap();
    let guided = error(&graph, &prepared.convert().unwrap(), &unseen);
    let plain = error(&graph, &quantize(&graph, &config, &calibration), &unseen);
    assert!(guided < 0.7 * plain, "{guided} against {plain}");
}

#[test]
fn a_head_in_pieces_keeps_its_function_and_lends_its_codes_to_an_equal_table() {
    for (seed, table_factor) in [(1, Some(1.0)), (2, Some(-12.0)), (3, None)] {
        let (mut random, mut g) = (Random::new(seed), Builder::new("forward"));
        let head = random.weight(&[96, 24]);
        let scaled = |factor: f32| {
            head.load_real()
                .unwrap()
                .iter()
                .map(|it| it * factor)
                .collect()
        };
        let table = table_factor.map_or_else(|| random.values(96 * 24, 1.0), scaled);
        let table = Constant::new(Tensor::from_f32([96, 24], table).unwrap());
        let tokens = g.input("tokens", Element::I32, &[1, TOKENS]).unwrap();
        let table = g.constant("table", table).unwrap();
        let rows = g.apply("look_up", Op::Gather, &[table, tokens]).unwrap();
        let x = g.apply("x", Op::Convert, &[rows]).unwrap();
        let logits = g.linear("head", x, head).unwrap();
        let (graph, batches) = (g.finish(&[logits]).unwrap(), random.batches(16));

        let (split, head) = split_head(&graph, "head", &[16, 40], true, &mut ()).unwrap();
        assert_eq!(head.look_up.is_some(), table_factor.is_some());
        assert!(error(&graph, &split, &batches) < 1e-4);

        let mut config = Config::new(Width::U16, INT8);
        config.overrides = vec![
            Override::width("table", Width::U8),
            Override::weights("head.2", INT4),
        ];
        config.head = Some(head);
        let quantized = quantize(&split, &config, &batches);
        assert!(error(&graph, &quantized, &batches) < 0.15);
        let Data::U8(codes) = constant(&quantized, "table").into_data() else {
            panic!("a table of bytes");
        };
        let is_narrow = codes[40 * 24..].iter().all(|code| code % 16 == 0);
        assert_eq!(is_narrow, table_factor.is_some());
    }
}
