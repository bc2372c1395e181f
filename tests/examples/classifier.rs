//! Takes a small convolutional network from the graph builder through the pipeline that every
//! network takes, and runs the two files on Qualcomm's emulator and on the twin. It tells which way an image's stripes run.
//!
//! `cargo run -p ptero-tests --example classifier`, after `ptero sdk install --accept-qnn-license`.

use std::path::Path;

use ptero_backend_cpu::CpuBackend;
use ptero_backend_qnn::{QnnBackend, Sdk};
use ptero_exir::{Builder, Constant, Element, Op, PoolKind, Tensor, UnaryOp};
use ptero_pipeline::{Feedforward, Network, Options, Recipe, Report, Soc, export};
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
fn network() -> Result<Network> {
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
    Ok(Network::new("classifier", g.finish(&[scores])?))
}

/// The class that `file` gives each image on `backend`.
fn run(file: &Path, backend: &dyn Backend, images: &[Tensor]) -> Result<Vec<&'static str>> {
    let mut method = Method::load(&Program::open(file)?, "forward", &[backend])?;
    // A quantized method takes and gives codes.
    let encoding = method
        .input_quantization(0)
        .ok_or("the input is not quantized")?;
    let code = |pixel: &f32| (pixel / encoding.scale + encoding.zero_point as f32).round() as u8;
    let classify = |image: &Tensor| {
        let codes = Vec::from_iter(image.to_real().iter().map(code));
        let scores = method.run(&[OwnedTensor::new(IMAGE, &codes)?])?;
        Ok(best_class(scores[0].as_slice::<u8>()?))
    };
    images.iter().map(classify).collect()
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

/// Exports the network into `folder` with the SDK at `sdk`, and shows it twelve new images.
pub fn classify(sdk: &Path, folder: &Path) -> Result<(Report, Vec<Answer>)> {
    let rng = &mut ChaCha8Rng::seed_from_u64(1);
    let float = network()?;
    let samples = (0..48).map(|n| Ok(vec![noisy_image(n % 4, rng)?]));
    let classifier = Feedforward::new(float.clone(), samples.collect::<Result<_>>()?)?;

    let mut options = Options::for_npu(Soc::named("SM8650")?);
    options.recipe = Recipe::named("8a8w")?;
    options.output = Some(folder.join("stripes.pte"));
    options.qnn_sdk = Some(sdk.into());
    options.cache = None;
    let report = export("stripes", &[&classifier], options, &|_| {})?;

    let images = (0..12).map(|n| noisy_image(n % 4, rng));
    let images = images.collect::<Result<Vec<_>>>()?;
    let npu = QnnBackend::new().with_sdk(sdk);
    let emulator = run(&folder.join("stripes.pte"), &npu, &images)?;
    let cpu = CpuBackend::new(Default::default())?;
    let twin = run(&folder.join("stripes.cpu.pte"), &cpu, &images)?;
    let answer = |(n, image): (usize, Tensor)| {
        Ok(Answer {
            drawn: CLASSES[n % 4].0,
            float: best_class(&ptero_exir::execute(float.graph(), vec![image])?[0].to_real()),
            emulator: emulator[n],
            twin: twin[n],
        })
    };
    let answers = images.into_iter().enumerate().map(answer);
    Ok((report, answers.collect::<Result<_>>()?))
}

fn show() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let (report, answers) = classify(Sdk::find(None)?.root(), folder.path())?;
    println!(
        "{report}\n{:12}{:12}{:12}twin",
        "drawn", "float", "emulator"
    );
    for it in answers {
        println!(
            "{:12}{:12}{:12}{}",
            it.drawn, it.float, it.emulator, it.twin
        );
    }
    Ok(())
}

fn main() -> std::process::ExitCode {
    match show() {
        Ok(()) => std::process::ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error}");
            std::process::ExitCode::FAILURE
        }
    }
}
