//! Weight solvers and mixed precision, judged on inputs that they did not see.

use ptero_exir::{Builder, Constant, Data, Element, Graph, Lattice, Op, Tensor, WeightFormat};
use ptero_quantizer::decoder::split_head;
use ptero_quantizer::{Config, Error, GenericRules, Measure, Override, Sensitivity, Solver, Width};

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

/// `measures` name outputs by their number.
fn measure(
    graph: &Graph,
    config: &Config,
    batches: &[Vec<Tensor>],
    measures: &[(usize, Measure)],
) -> Result<Sensitivity, Error> {
    let of_output = |&(output, measure): &(usize, Measure)| (graph.outputs()[output], measure);
    let measures: Vec<_> = measures.iter().map(of_output).collect();
    Sensitivity::measure(graph, &GenericRules, config, batches, &measures, &mut ())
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
        // The best uniform quantizers of 5 and 6 bits have 0.059 and 0.032.
        (WeightFormat::Lattice(Lattice::Eights), 0.079),
        (WeightFormat::Lattice(Lattice::Fours), 0.059),
        (WeightFormat::Lattice(Lattice::Pairs), 0.032),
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
    let lattice = WeightFormat::Lattice(Lattice::Fours);
    for format in [INT4, WeightFormat::Block { size: 16 }, lattice] {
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
    let sensitivity = measure(&graph, &config, &calibration, &[(0, Measure::Kl)]).unwrap();
    let size = |name: &str| {
        graph[graph[graph.find(name).unwrap()].inputs[1]]
            .ty
            .element_count()
    };
    let count: u64 = sensitivity
        .choose(0.0)
        .iter()
        .map(|it| size(&it.node))
        .sum();
    let choose = |bits: f64| sensitivity.choose(bits * count as f64 / 8.0);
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

    let chosen = choose(6.0).into_iter();
    let (bits, chosen_error) = with(
        chosen
            .map(|it| Override::weights(&it.node, it.format))
            .collect(),
    );
    assert!((5.6..=6.0).contains(&bits), "{bits}");

    let mut smallest = choose(4.0);
    assert!(smallest.len() == 14 && smallest.iter().all(|choice| choice.format == INT4));
    smallest.sort_by(|a, b| a.expected_loss.total_cmp(&b.expected_loss));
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
fn the_expected_loss_is_that_of_the_callers_measure_on_the_callers_output() {
    let mut random = Random::new(10);
    let mut g = Builder::new("forward");
    let x = g.input("x", Element::F32, &[64, 32]).unwrap();
    let state = g.linear("state", x, random.weight(&[96, 32])).unwrap();
    let y = g.linear("y", x, random.weight(&[96, 32])).unwrap();
    let graph = g.finish(&[state, y]).unwrap();
    let batches = Vec::from_iter((0..16).map(|_| vec![random.tensor(&[64, 32], 1.0)]));
    let mut config = Config::new(Width::U16, INT4);
    config.weights.push(INT8);

    let exact = constant(&graph, "y.weight").into_real();
    let rounded = constant(&quantize(&graph, &config, &batches), "y.weight").into_real();
    let squared_error: f32 = exact
        .iter()
        .zip(rounded)
        .map(|(a, b)| (a - b).powi(2))
        .sum();
    // For a small error in many dimensions, both losses are half the relative squared error.
    let actual = 0.5 * squared_error / exact.iter().map(|it| it * it).sum::<f32>();
    for kind in [Measure::Cosine, Measure::SquaredError] {
        let choices = measure(&graph, &config, &batches, &[(1, kind)])
            .unwrap()
            .choose(0.0);
        assert!(choices.len() == 1 && choices[0].node == "y", "{choices:?}");
        let ratio = choices[0].expected_loss / f64::from(actual);
        assert!((0.8..1.3).contains(&ratio), "{kind:?}: {ratio}");
    }
    let unmeasured = measure(&graph, &config, &batches, &[]).unwrap_err();
    assert!(unmeasured.to_string().contains("no output is measured"));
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
    let sensitivity = measure(&graph, &config, &calibration, &[(0, Measure::Kl)]).unwrap();
    let mut prepared = sensitivity.prepare(&sensitivity.choose(0.0)).unwrap();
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

        let (split, head) = split_head(&graph, logits, &[16, 40], true, &mut ()).unwrap();
        assert_eq!(head.is_tied(), table_factor.is_some());
        assert!(error(&graph, &split, &batches) < 1e-4);

        let mut config = Config::new(Width::U16, INT8);
        config.overrides = head.overrides();
        config.overrides.push(Override::width("table", Width::U8));
        config.overrides.push(Override::weights("head.2", INT4));
        let quantized = quantize(&split, &config, &batches);
        assert!(error(&graph, &quantized, &batches) < 0.15);
        let Data::U8(codes) = constant(&quantized, "table").into_data() else {
            panic!("a table of bytes");
        };
        let is_narrow = codes[40 * 24..].iter().all(|code| code % 16 == 0);
        assert_eq!(is_narrow, table_factor.is_some());
    }
}
