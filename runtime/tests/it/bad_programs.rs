//! No program causes a panic, a hang or an allocation out of proportion.

use ptero_runtime::ScalarType::{Bool, F16, F32, I8, I32, I64, QU8, U8};
use ptero_runtime::schema::{ExecutionPlan, ProgramBuilder, Storage, Tensor, Value};
use ptero_runtime::{LoadOptions, Method, OwnedTensor, Program, supported_operators};
use rand::seq::{IndexedRandom, SliceRandom};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::assert_fails;
use crate::delegates::{Increment, sharded};
use crate::plans::{kernel, planned, program, unplanned};

const MEMORY_LIMIT: u64 = 1 << 16;

/// Whether the method loads and runs on zeros.
fn runs(program: &Program) -> bool {
    let options = LoadOptions::default().with_memory_limit(MEMORY_LIMIT);
    let Ok(mut method) = Method::load_with(program, "forward", &[&Increment::default()], &options)
    else {
        return false;
    };
    let mut infos = method.meta().inputs.clone();
    for (index, info) in infos.iter_mut().enumerate() {
        info.scalar_type = method.input_type(index).unwrap_or(info.scalar_type);
    }
    let inputs: Vec<_> = infos
        .into_iter()
        .map(|info| OwnedTensor::zeroed(info).unwrap())
        .collect();
    method.run(&inputs).is_ok()
}

/// Runs seeded mutants of a file.
pub fn try_mutants(original: &[u8], count: usize) {
    let mut random = ChaCha8Rng::seed_from_u64(1);
    let mut ran = 0;
    for _ in 0..count {
        let mut bytes = original.to_vec();
        for _ in 0..random.random_range(1..3) {
            let at = random.random_range(0..bytes.len());
            match random.random_range(0..3) {
                0 => bytes[at] = random.random(),
                1 => bytes[at] ^= 1 << random.random_range(0..8),
                _ => bytes[at & !3] = random.random_range(0..8),
            }
        }
        let used = allocation_counter::measure(|| {
            ran += usize::from(
                Program::from_bytes_unverified(&bytes).is_ok_and(|program| runs(&program)),
            );
        });
        let allowed = 2 * MEMORY_LIMIT + 64 * bytes.len() as u64;
        assert!(
            used.bytes_max < allowed,
            "{} bytes were allocated",
            used.bytes_max
        );
    }
    assert!(0 < ran && ran < count, "{ran} of {count} mutants ran");
}

#[test]
fn mutants_of_a_delegated_program_run_or_are_refused() {
    try_mutants(
        &ProgramBuilder::from_program(&sharded()).to_vec().unwrap(),
        2000,
    );
}

#[test]
fn a_claim_to_vast_memory_is_refused_or_ignored() {
    let vast_tensor = program(|plan, _| _ = planned(plan, U8, &[1 << 20, 1 << 19], 0));
    let vast_output =
        program(|plan, _| plan.outputs = vec![unplanned(plan, U8, &[1 << 20, 1 << 19])]);
    let vast_arena = program(|plan, _| plan.arena_sizes = vec![1 << 60]);
    let used = allocation_counter::measure(|| {
        assert_fails(
            Method::load(&vast_tensor, "forward", &[]),
            "over the limit of 8589934592",
        );
        assert_fails(Method::load(&vast_output, "forward", &[]), "over the limit");
        assert!(runs(&vast_arena));
    });
    assert!(
        used.bytes_max < 10_000,
        "{} bytes were allocated",
        used.bytes_max
    );
}

/// The arguments before the output: tensor, number, integer, list of integers, List of tensors.
const SIGNATURES: [&str; 18] = [
    "t", "n", "tt", "tn", "tl", "Li", "ttn", "ttt", "nnn", "tii", "tit", "ttii", "tLtn", "tttnn",
    "tiiii", "ttiiii", "tttiit", "tnnii",
];

struct Generator {
    random: ChaCha8Rng,
    builder: ProgramBuilder,
    plan: ExecutionPlan,
    /// Most tensors of a call share this shape, so that many calls get past the first checks.
    shape: Vec<usize>,
}

impl Generator {
    fn any_shape(&mut self) -> Vec<usize> {
        (0..self.random.random_range(0..4))
            .map(|_| self.random.random_range(0..4))
            .collect()
    }

    fn tensor(&mut self, is_output: bool) -> usize {
        let shape = if self.random.random_ratio(2, 3) {
            self.shape.clone()
        } else {
            self.any_shape()
        };
        let ty = *[F32, F32, F16, I64, I64, I64, I32, U8, I8, Bool, QU8]
            .choose(&mut self.random)
            .unwrap();
        let mut tensor = Tensor::new(ty, shape, Storage::Unplanned);
        tensor.dim_order.shuffle(&mut self.random);
        if !is_output {
            let elements = (0..tensor.element_count()).map(|_| self.int().to_le_bytes());
            let bytes: Vec<u8> = elements
                .flat_map(|bytes| bytes.into_iter().take(ty.size()))
                .collect();
            tensor.storage = Storage::Constant(self.builder.add_data(bytes));
        }
        self.plan.add_value(tensor)
    }

    fn int(&mut self) -> i64 {
        *[0, 0, 0, 0, 1, 1, 1, 2, -1, -1, -3, i64::MAX, i64::MIN]
            .choose(&mut self.random)
            .unwrap()
    }

    fn argument(&mut self, kind: char) -> usize {
        let len = self.random.random_range(0..4);
        let value = match kind {
            _ if self.random.random_ratio(1, 30) => Value::Null,
            't' => return self.tensor(false),
            'l' => Value::IntList(
                (0..len)
                    .map(|_| {
                        let int = self.int();
                        self.plan.add_value(int)
                    })
                    .collect(),
            ),
            'L' => Value::OptionalTensorList(
                (0..len)
                    .map(|_| self.random.random_ratio(2, 3).then(|| self.tensor(false)))
                    .collect(),
            ),
            'n' if len == 0 => {
                Value::Double(*[0.5, -1e300, f64::NAN].choose(&mut self.random).unwrap())
            }
            _ => Value::Int(self.int()),
        };
        self.plan.add_value(value)
    }
}

#[test]
fn operators_given_arbitrary_arguments_run_or_refuse() {
    let mut random = ChaCha8Rng::seed_from_u64(2);
    let mut ran = 0;
    for name in supported_operators() {
        for signature in SIGNATURES.iter().cycle().take(180) {
            let random = ChaCha8Rng::from_rng(&mut random);
            let (builder, plan) = (ProgramBuilder::new(), ExecutionPlan::new("forward"));
            let mut generator = Generator {
                random,
                builder,
                plan,
                shape: Vec::new(),
            };
            generator.shape = generator.any_shape();
            let mut args: Vec<_> = signature
                .chars()
                .map(|kind| generator.argument(kind))
                .collect();
            args.extend([generator.tensor(true); 2]);
            let Generator {
                mut builder,
                mut plan,
                ..
            } = generator;
            kernel(&mut plan, name, &args);
            ran += usize::from(runs(
                &Program::from_bytes(builder.add_method(plan).to_vec().unwrap()).unwrap(),
            ));
        }
    }
    assert!(ran > 1000, "only {ran} calls got past the checks");
}
