//! What the backend allocates and stores.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use ptero_backend_cpu::Isa;
use ptero_exir::{Builder, WeightFormat};
use ptero_runtime::{Hints, Method, Program};

use crate::models::Decoder;
use crate::sketch::{Case, Sketch};
use crate::twin::{Twin, backend, bytes, export};

thread_local! {
    static ALLOCATED: Cell<usize> = const { Cell::new(0) };
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call is passed on to the system's allocator.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: the caller's promise.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// The bytes that this thread allocates during `work`.
fn allocated(work: impl FnOnce()) -> usize {
    let before = ALLOCATED.get();
    work();
    ALLOCATED.get() - before
}

/// One product with a million 4-bit weights.
fn large_weight() -> Case {
    let mut s = Sketch::new(0);
    let x = s.any_input(&[1, 1024]);
    let y = s.linear(x, 1024, WeightFormat::Block { size: 32 }, 16);
    s.finish(&[y])
}

#[test]
fn a_step_allocates_nothing() {
    for (tokens, threads) in [(1, 1), (1, 2), (20, 2)] {
        let decoder = Decoder {
            tokens,
            ..Decoder::default()
        };
        let case = decoder.build(0);
        let twin = Twin::new(&case.graph);
        let (mut method, mut buffers) = (twin.load(&backend(Isa::best(), threads)), twin.buffers());
        let outputs = buffers.iter_mut().map(|buffer| &mut buffer[..]);
        let (inputs, hints) = (case.inputs.iter().map(bytes), Hints::default());
        let step = || method.execute(inputs, outputs, &hints).unwrap();
        assert_eq!(allocated(step), 0);
    }
}

#[test]
fn loading_leaves_the_weights_in_the_file() {
    let (file, folder) = (
        export(&[large_weight().graph]),
        tempfile::tempdir().unwrap(),
    );
    let path = folder.path().join("model.pte");
    std::fs::write(&path, &file).unwrap();
    let backend = backend(Isa::best(), 1);
    let load =
        || drop(Method::load(&Program::open(&path).unwrap(), "forward", &[&backend]).unwrap());
    assert!(allocated(load) < file.len() / 4);
}

#[test]
fn methods_share_their_weights_at_under_five_bits_each() {
    let graph = large_weight().graph;
    let mut other = Builder::new("other");
    for (_, node) in graph.nodes() {
        other.copy(node, &node.inputs).unwrap();
    }
    let other = other.finish(graph.outputs()).unwrap();
    assert!(export(&[graph, other]).len() < 1024 * 1024 * 9 / 16);
}
