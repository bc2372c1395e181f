//! A compiler works for its own chip, whatever else the process opens or runs.

use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use ptero_backend_qnn::export::Compiler;
use ptero_exir::{Constant, Graph, Partitioner, Support};
use ptero_runtime::Program;
use ptero_tests::graphs::Codes::{F32, U8, U16};
use ptero_tests::graphs::Decoder;

use super::compiler::{LPBQ, wide_product};
use super::decoders::{decoder, methods};
use super::{CHIPS, compiler, lower, options, run};

/// It has 2 MB of VTCM, and no fp16.
const SMALL_CHIP: &str = "SSG2115P";

/// The graph with weights that call `visit` as they load, which is between the compiler's calls.
fn with_visits(graph: &Graph, visit: impl Fn() + Clone + Send + Sync + 'static) -> Graph {
    let rewritten = graph.rewrite(|builder, id, inputs| {
        let node = &graph[id];
        let Some(constant) = node.constant().cloned() else {
            return builder.copy(node, inputs);
        };
        let visit = visit.clone();
        let lazy = Constant::lazy(constant.ty().clone(), move || {
            visit();
            constant.load().map(Arc::unwrap_or_clone)
        });
        builder.constant(&node.name, lazy)
    });
    rewritten.unwrap()
}

#[track_caller]
fn assert_visits_change_nothing(model: Decoder, visit: impl Fn() + Send + Sync + 'static) {
    let visits = Arc::new(AtomicUsize::new(0));
    let (counter, visit) = (visits.clone(), Arc::new(visit));
    let counted = move || {
        visit();
        counter.fetch_add(1, Ordering::Relaxed);
    };
    let cases = methods(model);
    let graphs = cases.each_ref().map(|case| case.graph.clone());
    let interrupted = graphs
        .each_ref()
        .map(|graph| with_visits(graph, counted.clone()));
    let [alone, visited] = [graphs, interrupted]
        .map(|graphs| lower(&graphs, &[&compiler(options("SM8650"))]).unwrap());
    assert!(visits.load(Ordering::Relaxed) > 2);
    for case in &cases {
        assert_eq!(run(&visited, case), run(&alone, case));
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn each_of_several_compilers_answers_for_its_own_chip() {
    let graph = wide_product().graph;
    let product = graph.find("matmul3").unwrap();
    let takes_it =
        |compiler: &Compiler| matches!(compiler.supports(&graph, product), Ok(Support::Yes));
    let [new, old] = CHIPS.map(|soc| compiler(options(soc)));
    for _ in 0..2 {
        assert!(takes_it(&new));
        assert!(!takes_it(&old));
    }
    drop(compiler(options(CHIPS[0])));
    assert!(!takes_it(&old));
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn a_compile_outlives_calls_for_a_chip_with_less_vtcm() {
    let visitor = wide_product();
    let graphs = std::slice::from_ref(&visitor.graph);
    let program = lower(graphs, &[&compiler(options(SMALL_CHIP))]).unwrap();
    let expected = run(&program, &visitor);
    assert_visits_change_nothing(decoder(LPBQ, U16, U8), move || {
        assert_eq!(run(&program, &visitor), expected);
    });
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn a_float_compile_outlives_opening_a_chip_without_fp16() {
    assert_visits_change_nothing(decoder(None, F32, F32), || {
        drop(compiler(options(SMALL_CHIP)));
    });
}

/// Only a new process is sure to have its log at the emulator's level, so this test starts itself.
#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn traffic_is_counted_in_a_process_that_began_with_the_emulator() {
    const PROGRAM: &str = "PTERO_TEST_COMPILED";
    let (case, work) = (wide_product(), tempfile::tempdir().unwrap());
    let graphs = std::slice::from_ref(&case.graph);
    if let Some(path) = std::env::var_os(PROGRAM) {
        run(&Program::open(path).unwrap(), &case);
        let compiled = compiler(options("SM8650")).compile(graphs, work.path());
        return assert_eq!(compiled.unwrap().methods[0].spill_bytes, Some(0));
    }
    let program = ptero_exir::lower(graphs, &[&compiler(options("SM8650"))], work.path());
    let path = work.path().join("x.pte");
    std::fs::write(&path, program.unwrap().to_vec().unwrap()).unwrap();
    let mut child = Command::new(std::env::current_exe().unwrap());
    child.args(["--ignored", "a_process_that_began_with_the_emulator"]);
    let output = child.env(PROGRAM, path).output().unwrap();
    let printed = String::from_utf8_lossy(&output.stdout);
    assert!(printed.contains("1 passed"), "{printed}");
}

/// The library counts traffic in its log, which all threads share.
#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn traffic_is_counted_while_another_thread_closes_sessions() {
    let graphs = [wide_product().graph];
    let work = tempfile::tempdir().unwrap();
    let compile = |_| compiler(options("SM8650")).compile(&graphs, work.path());
    std::thread::scope(|scope| {
        let compiles = scope.spawn(|| Vec::from_iter((0..30).map(compile)));
        while !compiles.is_finished() {
            drop(compiler(options("SM8650")));
        }
        for compiled in compiles.join().unwrap() {
            assert_eq!(compiled.unwrap().methods[0].spill_bytes, Some(0));
        }
    });
}
