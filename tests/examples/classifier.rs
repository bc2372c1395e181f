//! Takes a small convolutional network from the graph builder through the quantizer to the NPU, and
//! runs it on Qualcomm's emulator and on the twin. It tells which way an image's stripes run.
//!
//! `cargo run -p ptero-tests --example classifier`, after `ptero sdk install --accept-qnn-license`.

use ptero_backend_cpu::{CpuBackend, CpuTarget};
use ptero_backend_qnn::export::{Compiler, Options, rules};
use ptero_backend_qnn::{QnnBackend, Sdk, Soc};
use ptero_exir::{
    Builder, Constant, Data, Element, Graph, Op, PoolKind, Target, Tensor, UnaryOp, WeightFormat,
};
use ptero_quantizer::{Config, Width};
use ptero_runtime::{Backend, Method, OwnedTensor, Program};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Each class, with the step from one stripe to the next as `(down, right)`.
const CLASSES: [(&str, (f32, f32)); 4] = [
    ("horizontal", (1.0, 0.0)),
    ("vertical", (0.0, 1.0)),
    ("rising", (1.0, 1.0)),
    ("falling", (1.0, -1.0)),
];
const IMAGE: [usize; 4] = [1, 16, 16, 1];

/// A square of `side` pixels with stripes that repeat every four.
fn stripes(class: usize, side: usize, phase: f32) -> impl Iterator<Item = f32> {
    let (down, right) = CLASSES[class].1;
    (0..side * side).map(move |pixel| {
        let (row, column) = ((pixel / side) as f32, (pixel % side) as f32);
        ((row * down + column * right + phase) * std::f32::consts::FRAC_PI_2).sin()
    })
}

fn noisy_image(class: usize, rng: &mut impl Rng) -> Result<Tensor> {
    let clean = stripes(class, IMAGE[1], rng.random_range(0.0..4.0));
    let pixels = clean.map(|pixel| pixel + rng.random_range(-1.0..1.0));
    Ok(Tensor::from_f32(IMAGE, pixels.collect())?)
}

/// One filter matches each class, so the weights need no training.
fn network() -> Result<Graph> {
    let constant = |shape: &[usize], values| Tensor::from_f32(shape, values).map(Constant::new);
    let filters = (0..4).flat_map(|class| stripes(class, 4, 0.5)).collect();
    // Each channel counts for its own class and against the others.
    let contrast = || {
        (0..16)
            .map(|n| if n % 5 == 0 { 1.0 } else { -0.25 })
            .collect()
    };
    let convolution = |padding| Op::Conv2d {
        stride: [1, 1],
        padding: [padding; 2],
    };
    let pool = |kind, side| Op::Pool {
        kind,
        window: [side; 2],
        stride: [side; 2],
    };

    let mut g = Builder::new("forward");
    let image = g.input("image", Element::F32, &IMAGE)?;
    let filters = g.constant("filters", constant(&[4, 4, 4, 1], filters)?)?;
    let x = g.apply("matches", convolution(2), &[image, filters])?;
    let x = g.apply("rectified", Op::Unary(UnaryOp::Relu), &[x])?;
    let x = g.apply("strongest", pool(PoolKind::Max, 4), &[x])?;
    let mixer = g.constant("mixer", constant(&[4, 1, 1, 4], contrast())?)?;
    let x = g.apply("mixed", convolution(0), &[x, mixer])?;
    let x = g.apply("mean", pool(PoolKind::Average, 4), &[x])?;
    let x = g.reshape("features", x, &[1, 4])?;
    let scores = g.linear("scores", x, constant(&[4, 4], contrast())?)?;
    Ok(g.finish(&[scores])?)
}

/// Compiles the graph with `target`, and loads the program on `backend`.
fn load(graph: &Graph, target: &dyn Target, backend: &dyn Backend) -> Result<Method> {
    let work_dir = tempfile::tempdir()?;
    let program = ptero_exir::lower(std::slice::from_ref(graph), &[target], work_dir.path())?;
    Ok(Method::load(
        &Program::from_bytes(program.to_vec()?)?,
        "forward",
        &[backend],
    )?)
}

fn best_class<T: Copy + Into<f32>>(scores: &[T]) -> &'static str {
    let score = |class: &usize| scores[*class].into();
    let best = (0..CLASSES.len()).max_by(|a, b| f32::total_cmp(&score(a), &score(b)));
    CLASSES[best.unwrap_or(0)].0
}

/// What one image shows, and what each way of running the network takes it for.
#[derive(Debug)]
#[allow(missing_docs)]
pub struct Answer {
    pub drawn: &'static str,
    pub float: &'static str,
    pub emulator: &'static str,
    pub twin: &'static str,
}

/// Quantizes and compiles the network, and shows it twelve new images.
pub fn classify(sdk: &Sdk) -> Result<Vec<Answer>> {
    let (soc, rng) = (Soc::named("SM8650")?, &mut ChaCha8Rng::seed_from_u64(1));
    let float = network()?;

    let config = Config::new(Width::U8, WeightFormat::PerChannel { bits: 8 });
    let samples = (0..32).map(|n| Ok(vec![noisy_image(n % 4, rng)?]));
    let mut prepared = ptero_quantizer::prepare(&float, &rules(soc), &config)?;
    prepared.calibrate(&samples.collect::<Result<Vec<_>>>()?, &mut ())?;
    let quantized = prepared.convert()?;

    let compiler = Compiler::new(sdk, Options::new(soc))?;
    let mut emulator = load(
        &quantized,
        &compiler,
        &QnnBackend::new().with_sdk(sdk.root()),
    )?;
    let mut twin = load(
        &quantized,
        &CpuTarget::new(),
        &CpuBackend::new(Default::default())?,
    )?;

    let answer = |class| {
        let image = noisy_image(class, rng)?;
        // A quantized graph takes and gives codes.
        let input_type = quantized[quantized.inputs()[0]].ty.clone();
        let Data::U8(codes) = Tensor::from_real(input_type, image.to_real().into())?.into_data()
        else {
            return Err("8-bit activations give an 8-bit input".into());
        };
        let inputs = [OwnedTensor::new(IMAGE, &codes)?];
        Ok(Answer {
            drawn: CLASSES[class].0,
            float: best_class(&ptero_exir::execute(&float, vec![image])?[0].to_real()),
            emulator: best_class(emulator.run(&inputs)?[0].as_slice::<u8>()?),
            twin: best_class(twin.run(&inputs)?[0].as_slice::<u8>()?),
        })
    };
    (0..CLASSES.len()).cycle().take(12).map(answer).collect()
}

fn main() -> std::process::ExitCode {
    match Sdk::find(None)
        .map_err(Into::into)
        .and_then(|sdk| classify(&sdk))
    {
        Ok(answers) => {
            println!("{:12}{:12}{:12}twin", "drawn", "float", "emulator");
            for Answer {
                drawn,
                float,
                emulator,
                twin,
            } in answers
            {
                println!("{drawn:12}{float:12}{emulator:12}{twin}");
            }
            std::process::ExitCode::SUCCESS
        }
        Err(error) => {
            eprintln!("error: {error}");
            std::process::ExitCode::FAILURE
        }
    }
}
