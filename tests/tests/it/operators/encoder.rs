//! A float network that is no decoder, through the quantizer to the twin and the emulator.

use ptero_backend_qnn::Soc;
use ptero_backend_qnn::export::rules;
use ptero_exir::{Constant, Graph, Tensor, TensorType, WeightFormat, execute, text};
use ptero_quantizer::{Config, Measure, Sensitivity, Width};
use ptero_tests::graphs::Case;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{CHIPS, Gap, compiler, on_twin, options, run_on};

/// A convolutional block, then a mean of the rows that is weighted by their largest channel.
const SOURCE: &str = "graph forward {
  x = input : f32[1, 1, 24, 32]
  first.weight = constant : f32[32, 32]
  first = linear(x, first.weight) : f32[1, 1, 24, 32]
  padded = pad_zero(first) widths=[[0, 0], [0, 0], [3, 0], [0, 0]] : f32[1, 1, 27, 32]
  taps = constant : f32[32, 1, 4, 1]
  depthwise = conv2d(padded, taps) stride=[1, 1] padding=[0, 0] : f32[1, 1, 24, 32]
  norm.weight = constant : f32[32]
  norm.bias = constant : f32[32]
  norm = layer_norm(depthwise, norm.weight, norm.bias) epsilon=1e-5 : f32[1, 1, 24, 32]
  active = gelu(norm) : f32[1, 1, 24, 32]
  filters = constant : f32[64, 1, 3, 8]
  grouped = conv2d(active, filters) stride=[1, 1] padding=[0, 1] : f32[1, 1, 24, 64]
  scores = reduce_max(grouped) axes=[3] : f32[1, 1, 24, 1]
  mean = reduce_mean(scores) axes=[2] : f32[1, 1, 1, 1]
  centred = sub(scores, mean) : f32[1, 1, 24, 1]
  shares = exp(centred) : f32[1, 1, 24, 1]
  weighted = mul(grouped, shares) : f32[1, 1, 24, 64]
  sum = reduce_sum(weighted) axes=[2] : f32[1, 1, 1, 64]
  total = reduce_sum(shares) axes=[2] : f32[1, 1, 1, 1]
  pooled = div(sum, total) : f32[1, 1, 1, 64]
  embedding = l2_norm(pooled) epsilon=1e-12 : f32[1, 1, 1, 64]
  return embedding
}";

/// The float graph, and batches to calibrate it on.
fn network() -> (Graph, Vec<Vec<Tensor>>) {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let mut noise = |ty: &TensorType, bound: f32| {
        let values = (0..ty.element_count()).map(|_| random.random_range(-bound..bound));
        Tensor::from_real(ty.clone(), values.collect()).unwrap()
    };
    let graphs = text::parse(SOURCE, &mut |_, ty| Ok(Constant::new(noise(ty, 0.5))));
    let graph = graphs.unwrap().remove(0);
    let input = &graph[graph.inputs()[0]].ty;
    let batches = (0..16).map(|_| vec![noise(input, 1.0)]).collect();
    (graph, batches)
}

/// The quantized network on its first batch, and the float network's result in output codes.
fn quantized(soc: &str, width: Width) -> (Case, Vec<f32>) {
    let (float, batches) = network();
    let rules = rules(Soc::named(soc).unwrap());
    let mut config = Config::new(width, WeightFormat::PerChannel { bits: 8 });
    config.weights.push(WeightFormat::PerChannel { bits: 4 });
    let measures = [(float.outputs()[0], Measure::Cosine)];
    let found = Sensitivity::measure(&float, &rules, &config, &batches, &measures, &mut ());
    let sensitivity = found.unwrap();
    let choices = sensitivity.choose(f64::INFINITY);
    assert!(matches!(&choices[..], [first] if first.expected_loss > 0.0));
    let mut prepared = sensitivity.prepare(&choices).unwrap();
    prepared.calibrate(&batches, &mut ()).unwrap();
    let graph = prepared.convert().unwrap();

    let input = graph[graph.inputs()[0]].ty.clone();
    let inputs = vec![Tensor::from_real(input, batches[0][0].to_real().into()).unwrap()];
    let encoding = graph[graph.outputs()[0]].ty.element.encoding().unwrap();
    let exact = execute(&float, batches[0].clone()).unwrap().remove(0);
    let code = |real| encoding.quantize(real, width.max_code()) as f32;
    (
        Case { graph, inputs },
        exact.into_real().into_iter().map(code).collect(),
    )
}

#[test]
fn the_twin_follows_the_float_network() {
    for (width, most_codes) in [(Width::U16, 100.0), (Width::U8, 3.0)] {
        let (case, exact) = quantized(CHIPS[0], width);
        let gap = Gap::between(&on_twin(&case)[0], &exact);
        assert!(gap.rms < most_codes, "{width:?}: {gap:?}");
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn the_emulator_follows_the_twin_on_every_generation() {
    for chips in Soc::all().chunk_by(|a, b| a.arch == b.arch) {
        let soc = chips[0].name;
        for (width, most_codes) in [(Width::U16, 32.0), (Width::U8, 2.0)] {
            let (case, _) = quantized(soc, width);
            let npu = run_on(&compiler(options(soc)), &case);
            let gap = Gap::between(&npu[0], &on_twin(&case)[0]);
            assert!(gap.rms < most_codes, "{soc}, {width:?}: {gap:?}");
        }
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn the_emulator_follows_the_float_network_in_fp16() {
    let (graph, mut batches) = network();
    let inputs = batches.remove(0);
    let exact = execute(&graph, inputs.clone()).unwrap().remove(0);
    let case = Case { graph, inputs };
    for soc in CHIPS {
        let gap = Gap::between(&run_on(&compiler(options(soc)), &case)[0], &exact.to_real());
        assert!(gap.largest < 1e-3, "{soc}: {gap:?}");
    }
}
