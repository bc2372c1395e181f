//! The quantizer makes up for the constant part of what the NPU's sums lose.

use ptero_backend_qnn::{Arch, Soc};
use ptero_exir::{Builder, Constant, Element, Lattice, Tensor, WeightFormat, execute};
use ptero_quantizer::{Config, GenericRules, Rules, Width, prepare};
use ptero_tests::graphs::Case;
use rand::{Rng, SeedableRng};

use super::{bytes, compiler, numbers, on_twin, options, run_on};

const ROWS: usize = 256;
const CHANNELS: usize = 64;

/// A linear layer whose input has one value of the size `outlier`, which no weight reads.
fn quantized(rules: &dyn Rules, format: WeightFormat, outlier: f32) -> Case {
    const WIDTH: usize = 128;
    let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(1);
    let mut noise = |count| Vec::from_iter((0..count).map(|_| random.random_range(-1.0..1.0_f32)));
    let (mut weight, mut x) = (noise(CHANNELS * WIDTH), noise(ROWS * WIDTH));
    weight.iter_mut().step_by(WIDTH).for_each(|it| *it = 0.0);
    [x[0], x[WIDTH]] = [outlier, -0.7 * outlier];
    let weight = Constant::new(Tensor::from_f32([CHANNELS, WIDTH], weight).unwrap());
    let mut g = Builder::new("forward");
    let input = g.input("x", Element::F32, &[1, ROWS, WIDTH]).unwrap();
    let y = g.linear("y", input, weight).unwrap();
    let flat = g.reshape("flat", y, &[ROWS * CHANNELS]).unwrap();
    let config = Config::new(Width::U16, format);
    let mut prepared = prepare(&g.finish(&[flat]).unwrap(), rules, &config).unwrap();
    let batch = vec![Tensor::from_f32([1, ROWS, WIDTH], x.clone()).unwrap()];
    prepared.calibrate(&[batch], &mut ()).unwrap();
    let graph = prepared.convert().unwrap();
    let inputs = vec![Tensor::from_real(graph[graph.inputs()[0]].ty.clone(), x).unwrap()];
    Case { graph, inputs }
}

/// The root mean square of the channels' mean errors, in output codes.
fn bias(found: &[f32], exact: &[f32]) -> f32 {
    let errors = Vec::from_iter(found.iter().zip(exact).map(|(a, b)| a - b));
    let mean = |channel| errors[channel..].iter().step_by(CHANNELS).sum::<f32>() / ROWS as f32;
    ((0..CHANNELS).map(|it| mean(it).powi(2)).sum::<f32>() / CHANNELS as f32).sqrt()
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn an_outlier_in_the_input_leaves_no_bias_in_the_output() {
    let formats = [
        (WeightFormat::PerChannel { bits: 4 }, 100.0),
        (WeightFormat::Lattice(Lattice::Fours), 100.0),
        (WeightFormat::Block { size: 32 }, 1000.0),
        (WeightFormat::PerChannel { bits: 8 }, 1000.0),
    ];
    let generations = Soc::all().chunk_by(|a, b| a.arch == b.arch).map(|it| it[0]);
    for (chip, (format, outlier)) in generations.flat_map(|it| formats.map(|f| (it, f))) {
        let rules = ptero_backend_qnn::export::rules(chip);
        if !rules.supports_weights(format, 128, Width::U16) {
            continue;
        }
        assert!(
            quantized(&rules, format, 1.0)
                .graph
                .find("y.unbiased")
                .is_none()
        );
        let [plain, fixed] =
            [&GenericRules as &dyn Rules, &rules].map(|it| quantized(it, format, outlier));
        let exact = numbers(
            bytes(&execute(&plain.graph, plain.inputs.clone()).unwrap()[0]),
            2,
        );
        let npu = compiler(options(chip.name));
        let [before, after] = [&plain, &fixed].map(|it| bias(&run_on(&npu, it)[0], &exact));
        let twin = bias(&on_twin(&fixed)[0], &exact);
        // These generations lose a further constant, which stays. On v85, 4-bit sums lose nothing.
        let most = match chip.arch < Arch::V73 || chip.arch >= Arch::V85 {
            true => (0.7 * before).max(16.0),
            false => before / 8.0,
        };
        assert!(
            twin < 5.0 && after < most,
            "{chip} {format}: {before}, {after}, {twin}"
        );
    }
}
