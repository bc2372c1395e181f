//! The XNNPACK backend's blob: reading its graph, planning it, and running its SIMD kernels.
//!
//! An input is a whole program, whose checksums are not looked at.

#[path = "../../backend-xnnpack/tests/it/graphs.rs"]
mod graphs;

use std::sync::LazyLock;

use ptero_backend_xnnpack::{Isa, Options, XnnpackBackend};
use ptero_runtime::Program;

use crate::program::{MEMORY_LIMIT, run_method};
use crate::{accepted, foreign_programs};

static BACKENDS: LazyLock<Vec<XnnpackBackend>> = LazyLock::new(|| {
    let backend = |isa| XnnpackBackend::new(Options::default().with_threads(1).with_isa(isa));
    let backends = Isa::available().map(|isa| backend(isa).unwrap());
    backends
        .map(|it| it.with_memory_limit(MEMORY_LIMIT))
        .collect()
});

/// Whether the input's method runs.
pub fn run(input: &[u8]) -> bool {
    let Some(program) = accepted(Program::from_bytes_unverified(input)) else {
        return false;
    };
    for delegate in program.methods().iter().flat_map(|plan| &plan.delegates) {
        accepted(ptero_backend_xnnpack::describe(
            &program.data(delegate.blob),
        ));
    }
    let outputs = BACKENDS
        .iter()
        .filter_map(|it| run_method(&program, "forward", it));
    outputs.filter(|outputs| !outputs.is_empty()).count() > 0
}

/// A graph with every kind of node, and the foreign programs that run.
pub fn seeds() -> Vec<Vec<u8>> {
    let foreign = foreign_programs().into_iter();
    let foreign = foreign.filter_map(|it| {
        ptero_runtime::schema::ProgramBuilder::from_program(&it)
            .to_vec()
            .ok()
    });
    [graphs::every_node()]
        .into_iter()
        .chain(foreign.filter(|it| run(it)))
        .collect()
}
