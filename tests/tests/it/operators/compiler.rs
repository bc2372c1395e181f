//! What the compiler takes, leaves and reports.

use std::process::Command;

use ptero_backend_cpu::CpuTarget;
use ptero_backend_qnn::export::{Compiled, Options};
use ptero_backend_qnn::{QnnBackend, Soc, describe};
use ptero_exir::{BinaryOp, Graph, Op, WeightFormat};
use ptero_runtime::Method;
use ptero_tests::graphs::Codes::{U8, U16};
use ptero_tests::graphs::{Case, Decoder, Net};
use ptero_tests::inputs;

use super::decoders::{decoder, methods};
use super::{Gap, compiler, lower, on_twin, options, run};

pub const LPBQ: Option<WeightFormat> = Some(WeightFormat::Block { size: 32 });

fn compile(options: Options, graphs: &[Graph]) -> Compiled {
    compiler(options)
        .compile(graphs, tempfile::tempdir().unwrap().path())
        .unwrap()
}

/// A 16-bit by 16-bit product between two additions. Only the library knows that v68 lacks it.
pub fn wide_product() -> Case {
    let mut net = Net::new("forward");
    let a = net.input(&[1, 2, 8, 32], 1.0, U16.within(4.0));
    let b = net.input(&[1, 2, 32, 8], 1.0, U16.symmetric(4.0));
    let a = net.binary(BinaryOp::Add, a, a, U16.within(8.0));
    let product = net.op(Op::MatMul, &[a, b], U16.within(40.0));
    let sum = net.binary(BinaryOp::Add, product, product, U16.within(80.0));
    net.finish(&[sum])
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn what_the_library_refuses_goes_to_the_next_backend() {
    let (case, npu, cpu) = (
        wide_product(),
        ptero_backend_qnn::BACKEND_ID,
        ptero_backend_cpu::BACKEND_ID,
    );
    for (soc, backends) in [("SM8650", &[npu][..]), ("SA8295", &[npu, cpu, npu])] {
        let targets: [&dyn ptero_exir::Target; 2] = [&compiler(options(soc)), &CpuTarget::new()];
        let program = lower(std::slice::from_ref(&case.graph), &targets).unwrap();
        let delegates = &program.methods()[0].delegates;
        assert!(
            delegates.iter().map(|delegate| &delegate.id).eq(backends),
            "{soc}"
        );
        let gap = Gap::between(&run(&program, &case)[0], &on_twin(&case)[0]);
        assert!(gap.largest <= 4.0, "{soc}: {gap:?}");
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn a_refusal_names_the_node_and_the_reason() {
    let refusal = |soc, case: Case| {
        lower(&[case.graph], &[&compiler(options(soc))])
            .unwrap_err()
            .to_string()
    };
    let error = refusal("SA8295", wide_product());
    for part in [
        "matmul3",
        "3110",
        "QnnBackend_validateOpConfig",
        "need a newer NPU",
        "\n  QNN: ",
    ] {
        assert!(error.contains(part), "{error}");
    }
    for (soc, size, reason) in [
        ("SA8295", 32, "need a v69 NPU"),
        ("SM8650", 64, "use 16, 32 or 128"),
    ] {
        let case = decoder(Some(WeightFormat::Block { size }), U16, U8).build("decode", 1);
        let error = refusal(soc, case);
        assert!(error.contains(reason), "{error}");
    }
    let odd_width = Decoder {
        dim: 80,
        ..decoder(Some(WeightFormat::Block { size: 16 }), U16, U8)
    };
    let error = refusal("SM8650", odd_width.build("decode", 1));
    assert!(error.contains("a multiple of 32 inputs"), "{error}");
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn methods_share_one_copy_of_four_bit_weights() {
    let model = Decoder {
        dim: 512,
        hidden: 2048,
        ..decoder(LPBQ, U16, U8)
    };
    let weight_bytes = (3 * 2048 + 384 + 256) * 512 / 2;
    let graphs = methods(model).map(|case| case.graph);
    let shared = Options::new(Soc::named("SM8650").unwrap());
    let compiled = compile(shared, &graphs);
    let near_the_weights = weight_bytes..weight_bytes * 3 / 2;
    assert!(
        near_the_weights.contains(&compiled.blob_bytes),
        "{compiled:?}"
    );
    assert!(
        near_the_weights.contains(&compiled.methods[1].ddr_read_bytes.unwrap()),
        "{compiled:?}"
    );
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn a_file_with_shared_weights_says_so_and_is_refused_by_the_emulator() {
    let graphs = methods(decoder(LPBQ, U16, U8)).map(|case| case.graph);
    let compiler = compiler(Options::new(Soc::named("SM8750").unwrap()));
    let program = lower(&graphs, &[&compiler]).unwrap();
    let delegate = &program.methods()[0].delegates[0];
    let found = describe(&program.data(delegate.blob), &delegate.compile_specs).unwrap();
    assert_eq!(
        (found.spec.soc.name, found.spec.weight_sharing),
        ("SM8750", true)
    );
    assert_eq!(found.executorch_releases(), "1.2 and later");
    assert!(found.sdk_version.is_some() && found.sdk_version == compiler.sdk_version());

    let emulator = QnnBackend::new().with_sdk(inputs::sdk());
    let error = Method::load(&program, "decode", &[&emulator])
        .err()
        .unwrap();
    assert!(
        error.to_string().contains("the option `emulator`"),
        "{error}"
    );
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn attention_in_pieces_does_not_spill_at_the_highest_level() {
    let model = Decoder {
        heads: 9,
        kv_heads: 3,
        head_size: 64,
        context: 4096,
        ..decoder(LPBQ, U16, U8)
    };
    let graphs = [model.build("prefill", 32).graph];
    let mut split = options("SM8650");
    split.optimization_level = 3;
    let compiled = compile(split, &graphs);
    assert_eq!(compiled.methods[0].spill_bytes, Some(0));
    assert_eq!(compiled.spill_fill_bytes, 0);
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn the_library_prints_nothing() {
    let test = "operators::compiler::what_the_library_refuses_goes_to_the_next_backend";
    let mut child = Command::new(std::env::current_exe().unwrap());
    let output = child
        .args(["--ignored", "--exact", "--quiet", "--no-capture", test])
        .output()
        .unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(
        stdout
            .trim()
            .starts_with("running 1 test\n.\ntest result: ok. 1 passed"),
        "{stdout}"
    );
    assert_eq!((stdout.trim().lines().count(), &*stderr), (3, ""));
}
