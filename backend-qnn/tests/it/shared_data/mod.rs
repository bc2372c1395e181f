//! Files that ExecuTorch wrote.

mod prepared;

use ptero_backend_qnn::{Description, SpecLayout, Wrapper, describe};
use ptero_runtime::schema::ProgramBuilder;
use ptero_runtime::{Hints, LoadOptions, Method, OwnedTensor, Profiler, Program, ScalarType};

use crate::formats::{self, WRAPPERS};
use crate::{emulator, required};

fn open(name: &str) -> Program {
    Program::open(required("PTERO_TEST_DATA").join("pte").join(name)).unwrap()
}

fn floats(name: &str) -> Vec<f32> {
    let bytes = std::fs::read(
        required("PTERO_TEST_DATA")
            .join("pte/linear-add")
            .join(name),
    )
    .unwrap();
    bytes
        .as_chunks()
        .0
        .iter()
        .map(|bytes| f32::from_le_bytes(*bytes))
        .collect()
}

fn linear_add_inputs() -> [OwnedTensor; 2] {
    [([4, 64], "x_f32_4x64.raw"), ([4, 32], "y_f32_4x32.raw")]
        .map(|(shape, file)| OwnedTensor::new(shape, &floats(file)).unwrap())
}

fn description(program: &Program) -> Description {
    let delegate = program
        .methods()
        .iter()
        .find_map(|method| method.delegates.first())
        .unwrap();
    describe(&program.data(delegate.blob), &delegate.compile_specs).unwrap()
}

#[test]
#[ignore = "needs PTERO_TEST_DATA"]
fn every_generation_is_described() {
    for (date, layout, wrapper, releases, sdk) in [
        (
            "2025-07",
            SpecLayout::GraphNames,
            Wrapper::ShortHeader,
            "0.7 to 1.0",
            "2.28.0",
        ),
        (
            "2025-12",
            SpecLayout::Current,
            Wrapper::ShortHeader,
            "1.1",
            "2.37.0",
        ),
        (
            "2026-03",
            SpecLayout::Current,
            Wrapper::PaddedHeader,
            "1.2 and later",
            "2.37.0",
        ),
        (
            "2026-07",
            SpecLayout::Current,
            Wrapper::PaddedHeader,
            "1.2 and later",
            "2.37.0",
        ),
    ] {
        let found = description(&open(&format!("stories260k-{date}.pte")));
        assert_eq!(
            (
                found.spec.layout,
                found.wrapper,
                found.executorch_releases()
            ),
            (layout, wrapper, releases)
        );
        assert_eq!(found.sdk_version.unwrap().to_string(), sdk);
        assert_eq!(
            (
                found.spec.soc.name,
                found.spec.soc.arch.0,
                found.spec.soc.vtcm_mb
            ),
            ("SM8650", 75, 8)
        );
        assert!(!found.spec.weight_sharing, "{date}");
    }
    assert!(
        description(&open("linear-add/qnn_shared_weights.pte"))
            .spec
            .weight_sharing
    );
}

#[test]
#[ignore = "needs PTERO_TEST_DATA and QNN_SDK_ROOT"]
fn linear_add_gives_executorchs_outputs() {
    // One backend serves both files, whose blobs have the same position and size.
    let backend = emulator();
    let recipes = ["16a4w", "8a8w"];
    let methods = recipes.map(|recipe| {
        Method::load(
            &open(&format!("linear-add/qnn_{recipe}.pte")),
            "forward",
            &[&backend],
        )
        .unwrap()
    });
    for (recipe, mut method) in recipes.into_iter().zip(methods) {
        let outputs = method.run(&linear_add_inputs()).unwrap();
        assert_eq!(
            outputs[0].as_slice::<f32>().unwrap(),
            floats(&format!("out_runtime_qnn_{recipe}.raw"))
        );
    }
}

#[test]
#[ignore = "needs PTERO_TEST_DATA and QNN_SDK_ROOT"]
fn shared_weights_are_refused_on_the_emulator() {
    let program = open("linear-add/qnn_shared_weights.pte");
    let error = Method::load(&program, &program.methods()[0].name, &[&emulator()])
        .err()
        .unwrap()
        .to_string();
    assert!(
        error.contains("share their weights") && error.contains("`emulator`"),
        "{error}"
    );
}

#[test]
#[ignore = "needs PTERO_TEST_DATA and QNN_SDK_ROOT"]
fn every_story_file_predicts_its_first_token() {
    for date in ["2025-07", "2025-12", "2026-03", "2026-07"] {
        let (program, backend) = (open(&format!("stories260k-{date}.pte")), emulator());
        let _prefill = Method::load(&program, "prefill_forward", &[&backend]).unwrap();
        let mut decode = Method::load(&program, "kv_forward", &[&backend]).unwrap();
        assert_eq!(decode.output_type(0), Some(ScalarType::U16));
        assert_eq!(decode.input_quantization(1).unwrap().zero_point, 65535);

        let buffers = |tensors: &[ptero_runtime::TensorInfo]| -> Vec<_> {
            tensors
                .iter()
                .map(|info| vec![0; info.byte_len()])
                .collect()
        };
        let (mut inputs, mut outputs) = (
            buffers(&decode.meta().inputs),
            buffers(&decode.meta().outputs),
        );
        let context = decode.meta().inputs[1].element_count();
        inputs[0][0] = 1;
        inputs[1][2 * context - 2..2 * context].fill(0xff);
        decode
            .execute(
                inputs.iter().map(|v| &v[..]),
                outputs.iter_mut().map(|v| &mut v[..]),
                &Hints::default(),
            )
            .unwrap();
        let logits = &outputs[0].as_chunks().0[..decode.meta().outputs[0].element_count()];
        assert_eq!(
            (0..logits.len()).max_by_key(|&token| u16::from_le_bytes(logits[token])),
            Some(403),
            "{date}"
        );

        inputs[1].truncate(context);
        let short = decode.execute(
            inputs.iter().map(|v| &v[..]),
            outputs.iter_mut().map(|v| &mut v[..]),
            &Hints::default(),
        );
        assert!(short.unwrap_err().to_string().contains("bytes"));
    }
}

#[test]
#[ignore = "needs PTERO_TEST_DATA and QNN_SDK_ROOT"]
fn profiling_changes_no_result() {
    let options = LoadOptions::default().with_profiler(Profiler::new());
    let mut method = Method::load_with(
        &open("linear-add/qnn_8a8w.pte"),
        "forward",
        &[&emulator()],
        &options,
    )
    .unwrap();
    let outputs = method.run(&linear_add_inputs()).unwrap();
    assert_eq!(
        outputs[0].as_slice::<f32>().unwrap(),
        floats("out_runtime_qnn_8a8w.raw")
    );
}

/// `qnn_8a8w.pte`, with another blob and compile spec made from its context binary.
fn repacked(repack: impl Fn(Vec<u8>) -> Vec<u8>, layout: SpecLayout) -> Program {
    let original = open("linear-add/qnn_8a8w.pte");
    let (mut plan, mut builder) = (
        original.method("forward").unwrap().clone(),
        ProgramBuilder::new(),
    );
    let delegate = &mut plan.delegates[0];
    delegate.blob = builder.add_data(repack(original.data(delegate.blob)[256..].to_vec()));
    delegate.compile_specs = formats::specs(layout, 1);
    Program::from_bytes(builder.add_method(plan).to_vec().unwrap()).unwrap()
}

#[test]
#[ignore = "needs PTERO_TEST_DATA and QNN_SDK_ROOT"]
fn every_wrapper_runs_with_every_spec() {
    for wrapper in WRAPPERS {
        for layout in formats::LAYOUTS {
            let program = repacked(|binary| formats::wrap(&binary, wrapper), layout);
            let mut method = Method::load(&program, "forward", &[&emulator()]).unwrap();
            let outputs = method.run(&linear_add_inputs()).unwrap();
            assert_eq!(
                outputs[0].as_slice::<f32>().unwrap(),
                floats("out_runtime_qnn_8a8w.raw")
            );
        }
    }
}

fn refusal(damage: impl Fn(&mut Vec<u8>)) -> String {
    let repack = |mut binary| {
        damage(&mut binary);
        binary
    };
    let program = repacked(repack, SpecLayout::Current);
    Method::load(&program, "forward", &[&emulator()])
        .err()
        .unwrap()
        .to_string()
}

#[test]
#[ignore = "needs PTERO_TEST_DATA and QNN_SDK_ROOT"]
fn the_librarys_error_names_the_call_and_its_meaning() {
    let error = refusal(|binary| binary[40..200].fill(0xff));
    for part in [
        "QnnSystemContext_getBinaryInfo",
        "error 300",
        "no context binary",
    ] {
        assert!(error.contains(part), "{error}");
    }
}

#[test]
#[ignore = "needs PTERO_TEST_DATA and QNN_SDK_ROOT"]
fn a_binary_from_a_later_sdk_is_refused_by_its_version() {
    let error = refusal(|binary| {
        let at = memchr::memmem::find(binary, b"v2.51.").unwrap();
        binary[at..at + 5].copy_from_slice(b"v2.99");
    });
    assert!(error.contains("compiled with QNN SDK 2.99.0"), "{error}");
}
