//! The emulator has one VTCM for a process, whatever chips its methods are for.

use ptero_backend_qnn::{QnnBackend, Soc};
use ptero_runtime::schema::ProgramBuilder;
use ptero_runtime::{Method, Program};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::emulator;
use crate::layer::Layer;

/// With 8, 8, 2, 4 and 16 MB.
const CHIPS: [&str; 5] = ["SM8650", "SA8295", "SSG2115P", "SW6100", "SA8797"];

fn compile(chip: &str) -> Layer {
    Layer::compile(Soc::named(chip).unwrap())
}

fn compile_load_run_and_drop_at_random(layers: &[Layer], backend: &QnnBackend, seed: u64) {
    let mut random = ChaCha8Rng::seed_from_u64(seed);
    let mut methods: Vec<(&Layer, Method)> = Vec::new();
    for _ in 0..40 {
        let chip = random.random_range(0..CHIPS.len());
        let method = random.random_range(0..methods.len().max(1));
        match random.random_range(0..8) {
            0 => drop(compile(CHIPS[chip])),
            1 | 2 if !methods.is_empty() => drop(methods.swap_remove(method)),
            3..=5 if !methods.is_empty() => {
                let (layer, method) = &mut methods[method];
                layer.check(method);
            }
            _ => methods.push((&layers[chip], layers[chip].load(backend))),
        }
    }
    for (layer, method) in &mut methods {
        layer.check(method);
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn a_method_outlives_work_for_other_chips() {
    let (layers, backend) = (CHIPS.map(compile), emulator());
    for seed in 0..3 {
        compile_load_run_and_drop_at_random(&layers, &backend, seed);
    }
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn threads_work_for_different_chips() {
    let layers = &CHIPS.map(compile);
    let (shared, frugal) = (emulator(), emulator().with_one_context_at_a_time(true));
    std::thread::scope(|scope| {
        for (seed, backend) in (10..).zip([&shared, &shared, &frugal]) {
            scope.spawn(move || compile_load_run_and_drop_at_random(layers, backend, seed));
        }
    });
}

#[test]
#[ignore = "needs QNN_SDK_ROOT"]
fn the_binary_decides_the_size_and_not_its_compile_spec() {
    let (large, mut small) = (compile("SM8550"), compile("SSG2115P"));
    let (mut plan, mut builder) = (large.program.methods()[0].clone(), ProgramBuilder::new());
    let blob = small.program.methods()[0].delegates[0].blob;
    plan.delegates[0].blob = builder.add_data(small.program.data(blob).to_vec());
    small.program = Program::from_bytes(builder.add_method(plan).to_vec().unwrap()).unwrap();

    let backend = emulator();
    let mut methods = [&large, &small].map(|layer| (layer, layer.load(&backend)));
    for (layer, method) in &mut methods {
        layer.check(method);
    }
}
