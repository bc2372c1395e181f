//! Damaged files, wrong options and graphs that the backend cannot take.

use std::error::Error;
use std::ops::Range;

use ptero_backend_cpu::{CpuBackend, CpuTarget, Isa, Options};
use ptero_exir::{Builder, Element, Op, Tensor, WeightFormat, lower};
use ptero_runtime::{Hints, Method, Program};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use xxhash_rust::xxh3::xxh3_64;

use crate::models::{Decoder, RECIPES, classifier};
use crate::sketch::{Case, Sketch};
use crate::twin::{Twin, backend, bytes, export};

/// An exported case, and where the parts of its blob lie in the file.
struct Specimen {
    case: Case,
    file: Vec<u8>,
    header: usize,
    graphs: Range<usize>,
}

impl Specimen {
    fn new(case: Case) -> Self {
        let file = export(std::slice::from_ref(&case.graph));
        let header = file.windows(8).position(|w| w == b"PTEROCPU").unwrap();
        let len = u32::from_le_bytes(file[header + 12..][..4].try_into().unwrap());
        let graphs = header + 24..header + 24 + len as usize;
        Self {
            case,
            file,
            header,
            graphs,
        }
    }

    fn decoder(tokens: usize, weights: WeightFormat) -> Self {
        let decoder = Decoder {
            tokens,
            weights,
            heads: 2,
            groups: 1,
            ..Decoder::default()
        };
        Self::new(decoder.build(0))
    }

    fn run(&self, file: Vec<u8>, isa: Isa) -> Result<(), Box<dyn Error>> {
        let mut method = Method::load(
            &Program::from_bytes_unverified(file)?,
            "forward",
            &[&backend(isa, 1)],
        )?;
        let outputs = method.meta().outputs.iter();
        let mut outputs: Vec<_> = outputs.map(|it| vec![0; it.byte_len()]).collect();
        let outputs = outputs.iter_mut().map(|output| &mut output[..]);
        Ok(method.execute(
            self.case.inputs.iter().map(bytes),
            outputs,
            &Hints::default(),
        )?)
    }
}

#[test]
fn any_changed_bit_in_the_header_or_the_graphs_is_refused() {
    let (specimen, mut rng) = (
        Specimen::decoder(1, RECIPES[0].0),
        ChaCha8Rng::seed_from_u64(0),
    );
    specimen.run(specimen.file.clone(), Isa::best()).unwrap();
    let graphs = specimen.graphs.clone().step_by(17);
    for at in (specimen.header..specimen.graphs.start).chain(graphs) {
        let mut file = specimen.file.clone();
        file[at] ^= 1 << rng.random_range(0..8);
        let error = specimen.run(file, Isa::best()).unwrap_err().to_string();
        assert!(error.contains("export it again"), "{error}");
    }
}

#[test]
fn another_format_version_is_named() {
    let specimen = Specimen::decoder(1, RECIPES[0].0);
    let mut file = specimen.file.clone();
    file[specimen.header + 8] = 200;
    let error = specimen.run(file, Isa::best()).unwrap_err().to_string();
    assert!(error.contains("CPU format 200"), "{error}");
}

#[test]
fn a_changed_graph_with_a_right_checksum_is_refused_or_runs() {
    let specimens = [
        Specimen::decoder(1, RECIPES[0].0),
        Specimen::decoder(4, RECIPES[3].0),
        Specimen::new(classifier(RECIPES[4].0, 8)),
    ];
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    for specimen in specimens {
        let mut outcomes = [0, 0];
        for _ in 0..700 {
            let mut file = specimen.file.clone();
            let at = rng.random_range(specimen.graphs.clone());
            let old = file[at];
            let choices = [0, 1, old.wrapping_add(1), old.wrapping_sub(1), rng.random()];
            file[at] = choices[rng.random_range(0..choices.len())];
            let hash = xxh3_64(&file[specimen.graphs.clone()]);
            file[specimen.header + 16..][..8].copy_from_slice(&hash.to_le_bytes());
            outcomes[usize::from(specimen.run(file, Isa::best()).is_ok())] += 1;
        }
        assert!(outcomes.iter().all(|&count| count > 50), "{outcomes:?}");
    }
}

/// The file can be overwritten in the middle of a call, which must come to its end.
#[test]
fn any_bytes_in_place_of_the_weights_run() {
    let mut rng = ChaCha8Rng::seed_from_u64(0);
    for ((weights, _), tokens) in RECIPES.into_iter().zip([1, 4, 1, 4, 1]) {
        let specimen = Specimen::decoder(tokens, weights);
        let mut file = specimen.file.clone();
        rng.fill(&mut file[specimen.graphs.end..]);
        Isa::available().for_each(|isa| specimen.run(file.clone(), isa).unwrap());
    }
}

#[test]
fn an_index_outside_the_table_is_an_error() {
    for index in [-1, 10] {
        let mut specimen = Specimen::decoder(1, RECIPES[0].0);
        specimen.case.inputs[0] = Tensor::from_i32([1, 1], vec![index]).unwrap();
        let error = specimen.run(specimen.file.clone(), Isa::best());
        let expected = format!("index {index} is outside a table of 10 rows");
        assert!(error.unwrap_err().to_string().contains(&expected));
    }
}

#[test]
fn a_short_buffer_is_an_error() {
    let case = Decoder::default().build(0);
    let twin = Twin::new(&case.graph);
    let (mut method, mut buffers) = (twin.load(&backend(Isa::best(), 1)), twin.buffers());
    let outputs = buffers.iter_mut().map(|buffer| &mut buffer[..2]);
    let result = method.execute(case.inputs.iter().map(bytes), outputs, &Hints::default());
    let error = result.unwrap_err().to_string();
    assert!(error.contains("needs 32 bytes"), "{error}");
}

#[test]
fn a_graph_that_needs_too_much_memory_is_refused_at_load() {
    let (mut builder, codes) = (Builder::new("forward"), Sketch::new(0).codes(16));
    let column = builder.input("column", codes, &[1 << 16, 1]).unwrap();
    let row = builder.input("row", codes, &[1, 1 << 16]).unwrap();
    let sums = builder.add("sums", column, row).unwrap();
    let y = builder.slice("y", sums, 0, 0..1).unwrap();
    let program = Program::from_bytes(export(&[builder.finish(&[y]).unwrap()])).unwrap();
    let error = Method::load(&program, "forward", &[&backend(Isa::best(), 1)]).unwrap_err();
    assert!(error.to_string().contains("working memory"), "{error}");
}

#[test]
fn float_arithmetic_is_refused_at_export() {
    let mut builder = Builder::new("forward");
    let x = builder.input("x", Element::F32, &[4]).unwrap();
    let y = builder.apply("y", Op::Softmax, &[x]).unwrap();
    let (graphs, folder) = (
        [builder.finish(&[y]).unwrap()],
        tempfile::tempdir().unwrap(),
    );
    let error = lower(&graphs, &[&CpuTarget::new()], folder.path())
        .err()
        .unwrap();
    assert!(
        error.to_string().contains("8-bit and 16-bit codes"),
        "{error}"
    );
}

#[test]
fn impossible_options_are_refused() {
    let refusal = |options| CpuBackend::new(options).unwrap_err().to_string();
    for threads in [0, usize::MAX] {
        assert!(refusal(Options::default().with_threads(threads)).contains("choose 1 to"));
    }
    let foreign = match cfg!(target_arch = "x86_64") {
        true => Isa::Neon,
        false => Isa::Avx2,
    };
    assert!(refusal(Options::default().with_isa(foreign)).contains("this CPU has no"));
}
