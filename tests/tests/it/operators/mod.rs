//! Graphs compiled by Qualcomm's library and run on its emulator, beside the twin.

#[path = "../../../examples/classifier.rs"]
#[allow(dead_code)] // Its `main`.
mod classifier;
mod coarse_sums;
mod compiler;
mod composites;
mod decoders;
mod degenerate;
mod encoder;
mod lattices;
mod pytorch;
mod several_chips;
mod tolerances;

use ptero_backend_cpu::{CpuBackend, CpuTarget};
use ptero_backend_qnn::export::{Compiler, Options};
use ptero_backend_qnn::{QnnBackend, Sdk, Soc};
use ptero_exir::{Data, Graph, Target, Tensor};
use ptero_runtime::{Hints, Method, Program};
use ptero_tests::graphs::Case;
use ptero_tests::inputs;

/// A chip with a v75 NPU, and one with a v68.
const CHIPS: [&str; 2] = ["SM8650", "SA8295"];

/// Options whose binaries the emulator can load.
fn options(soc: &str) -> Options {
    let mut options = Options::new(Soc::named(soc).unwrap());
    options.share_weights = false;
    options
}

fn compiler(options: Options) -> Compiler {
    Compiler::new(&Sdk::find(Some(&inputs::sdk())).unwrap(), options).unwrap()
}

fn lower(graphs: &[Graph], targets: &[&dyn Target]) -> Result<Program, ptero_exir::Error> {
    let work = tempfile::tempdir().unwrap();
    let program = ptero_exir::lower(graphs, targets, work.path())?;
    Ok(Program::from_bytes(program.to_vec().unwrap()).unwrap())
}

fn bytes(tensor: &Tensor) -> &[u8] {
    match tensor.data() {
        Data::U8(codes) => codes,
        Data::U16(codes) => bytemuck::cast_slice(codes),
        Data::I32(values) => bytemuck::cast_slice(values),
        Data::F32(values) => bytemuck::cast_slice(values),
        Data::Weight(_) => panic!("a weight is no argument"),
    }
}

/// Each output's codes, or for a float tensor its values.
type Outputs = Vec<Vec<f32>>;

fn numbers(bytes: &[u8], width: u64) -> Vec<f32> {
    let number = |bytes: &[u8]| match *bytes {
        [code] => code.into(),
        [low, high] => u16::from_le_bytes([low, high]).into(),
        _ => bytemuck::pod_read_unaligned::<f32>(bytes),
    };
    bytes.chunks(width as usize).map(number).collect()
}

fn run(program: &Program, case: &Case) -> Outputs {
    let emulator = QnnBackend::new().with_sdk(inputs::sdk());
    let twin = CpuBackend::new(ptero_backend_cpu::Options::default().with_threads(1)).unwrap();
    let mut method = Method::load(program, case.graph.name(), &[&emulator, &twin]).unwrap();
    let sizes = method.meta().outputs.iter().map(|info| info.byte_len());
    let mut outputs: Vec<_> = sizes.map(|size| vec![0; size]).collect();
    let buffers = outputs.iter_mut().map(|output| &mut output[..]);
    method
        .execute(case.inputs.iter().map(bytes), buffers, &Hints::default())
        .unwrap();
    let widths = case
        .graph
        .outputs()
        .iter()
        .map(|id| case.graph[*id].ty.element.byte_size());
    outputs
        .iter()
        .zip(widths)
        .map(|(output, width)| numbers(output, width))
        .collect()
}

fn run_on(target: &dyn Target, case: &Case) -> Outputs {
    run(
        &lower(std::slice::from_ref(&case.graph), &[target]).unwrap(),
        case,
    )
}

fn on_twin(case: &Case) -> Outputs {
    run_on(&CpuTarget::new(), case)
}

/// How far two results are apart.
#[derive(Debug)]
struct Gap {
    largest: f32,
    rms: f32,
}

impl Gap {
    fn between(a: &[f32], b: &[f32]) -> Self {
        assert_eq!(a.len(), b.len());
        assert!(
            a.iter().any(|value| *value != a[0]),
            "a constant result proves nothing"
        );
        let gaps = || a.iter().zip(b).map(|(a, b)| (a - b).abs());
        Self {
            largest: gaps().max_by(f32::total_cmp).unwrap(),
            rms: (gaps().map(|gap| gap * gap).sum::<f32>() / a.len() as f32).sqrt(),
        }
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn the_classifier_example_agrees_everywhere() {
    let folder = tempfile::tempdir().unwrap();
    let (report, answers) = classifier::classify(&inputs::sdk(), folder.path()).unwrap();
    assert!(report.cosine > Some(0.99) && report.emulator_cosine > Some(0.999));
    assert_eq!(report.checked.len(), 2, "{:?}", report.checked);
    assert_eq!(answers.len(), 12);
    for answer in answers {
        assert_eq!(
            [answer.float, answer.emulator, answer.twin],
            [answer.drawn; 3]
        );
    }
}
