//! A model with every kind of state: a full cache, a window's ring and a fixed tensor.
//!
//! Its logits are a digest of all that a token sees, and [`Hybrid::expected`] computes the same
//! from the tokens alone. Like the NPU, it runs its padding too.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytemuck::{cast_slice, cast_slice_mut};
use ptero_runner_llama::{Cancel, Decoder, Error, Manifest, MethodRoles, Role, ShortRope};
use ptero_runtime::ScalarType::{I32, U16};
use ptero_runtime::schema::{
    BackendDelegate, ExecutionPlan, Instruction, ProgramBuilder, Storage, Tensor,
};
use ptero_runtime::{
    Backend, BackendError, Call, Delegate, DelegateRequest, Program, Quantization,
};

pub const VOCAB: usize = 4;
const ID: &str = "HybridBackend";
const FIXED: Role = Role::State { layer: 2, index: 0 };
const FIXED_ZERO: [u16; 2] = [0x1234; 2];

#[derive(Clone, Copy, Debug)]
pub struct Hybrid {
    pub has_full: bool,
    pub window: Option<usize>,
    pub has_fixed: bool,
    pub short_rope: Option<ShortRope>,
    /// The name, context and width of each method. The first has the longest context.
    pub methods: &'static [(&'static str, usize, usize)],
}

/// What the backend does besides computing.
#[derive(Default)]
pub struct Controls {
    pub calls: AtomicUsize,
    /// The number of the call that fails, and of the one that cancels.
    pub failing_call: AtomicUsize,
    pub cancelling_call: AtomicUsize,
    pub cancel: Cancel,
}

/// A token's key, which is its row of positions and its id, and then its value. None is zero.
type Entry = [u16; 4];

fn hash(value: impl Hash) -> [u16; 4] {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    bytemuck::cast(hasher.finish())
}

impl Hybrid {
    pub fn context(&self) -> usize {
        self.methods[0].1
    }

    /// Moves `fixed` on by one token, and gives that token's entry.
    fn step(&self, fixed: &mut [u16; 2], row: u32, token: u32) -> Entry {
        let [a, b, c, d] = hash((*fixed, row, token));
        if self.has_fixed {
            *fixed = [a, b];
        }
        [row as u16 + 1, token as u16 + 1, c | 1, d | 1]
    }

    /// The window of each cache.
    fn caches(&self) -> Vec<Option<usize>> {
        let full = self.has_full.then_some(None);
        full.into_iter().chain(self.window.map(Some)).collect()
    }

    /// The logits after `tokens`.
    pub fn expected(&self, tokens: &[u32]) -> Vec<f32> {
        let rope = self.short_rope.filter(|it| it.covers(tokens.len()));
        let mut fixed = FIXED_ZERO;
        let entries: Vec<_> = (tokens.iter().zip(0..))
            .map(|(&token, at)| self.step(&mut fixed, rope.map_or(at, |it| it.row(at)), token))
            .collect();
        let seen = self.caches().into_iter().map(|window| {
            entries[entries.len().saturating_sub(window.unwrap_or(usize::MAX))..].to_vec()
        });
        hash((seen.collect::<Vec<_>>(), fixed))
            .map(f32::from)
            .into()
    }

    fn slots(window: Option<usize>, context: usize, width: usize) -> usize {
        // A ring may have more slots than it needs, and not the same number in each method.
        (context - width).min(window.map_or(usize::MAX, |window| window + width % 3))
    }

    pub fn roles(&self, name: &str) -> MethodRoles {
        let mut inputs = vec![Role::Tokens, Role::Positions, Role::Valid];
        let mut outputs = vec![Role::Logits];
        if self.has_fixed {
            outputs.push(FIXED);
        }
        for (layer, window) in self.caches().into_iter().enumerate() {
            let cache = [Role::Keys { layer, window }, Role::Values { layer, window }];
            inputs.push(Role::Mask { window });
            inputs.extend(cache);
            outputs.extend(cache);
        }
        if self.has_fixed {
            inputs.push(FIXED);
        }
        let mut roles = MethodRoles::new(name, inputs, outputs);
        roles.short_rope = self.short_rope;
        roles
    }

    pub fn load(&self) -> (Decoder, Arc<Controls>) {
        self.load_with(|_| {}).unwrap()
    }

    /// Loads the model after `change` has had its way with the roles of each method.
    pub fn load_with(
        &self,
        change: fn(&mut MethodRoles),
    ) -> Result<(Decoder, Arc<Controls>), Error> {
        let mut builder = ProgramBuilder::new();
        let mut manifest = Manifest::new("hybrid", VOCAB as u32);
        let blob = builder.add_data(vec![0]);
        for &(name, context, width) in self.methods {
            let mut roles = self.roles(name);
            let mut plan = ExecutionPlan::new(name);
            let mut add = |role: Role, is_input: bool| {
                let slots = |window| Self::slots(window, context, width);
                let tokens = |window| if is_input { slots(window) } else { width };
                let (scalar, shape) = match role {
                    Role::Mask { window } => (U16, vec![1, 1, width, slots(window) + width]),
                    Role::Keys { window, .. } => (U16, vec![1, 1, 2, tokens(window)]),
                    Role::Values { window, .. } => (U16, vec![1, 1, tokens(window), 2]),
                    Role::State { .. } => (U16, vec![1, 2]),
                    Role::Logits => (U16, vec![1, width, VOCAB]),
                    _ => (I32, vec![1, width]),
                };
                plan.add_value(Tensor::new(scalar, shape, Storage::Unplanned))
            };
            let inputs: Vec<_> = roles.inputs.iter().map(|&it| add(it, true)).collect();
            let outputs: Vec<_> = roles.outputs.iter().map(|&it| add(it, false)).collect();
            let args = [&inputs[..], &outputs].concat();
            plan.inputs = inputs;
            plan.outputs = outputs;
            plan.delegates.push(BackendDelegate {
                id: ID.into(),
                blob,
                compile_specs: Vec::new(),
            });
            (plan.instructions).push(Instruction::DelegateCall { delegate: 0, args });
            builder.add_method(plan);
            change(&mut roles);
            manifest.methods.push(roles);
        }
        builder.add_named_data(Manifest::KEY, manifest.to_bytes());
        builder.add_metadata("get_logits_scale", [1.0]);
        builder.add_metadata("get_max_context_len", [self.context() as i64]);
        let program = Program::from_bytes(builder.to_vec().unwrap()).unwrap();
        let backend = Runner {
            model: *self,
            controls: Arc::default(),
        };
        Ok((Decoder::load(&program, &[&backend])?, backend.controls))
    }
}

#[derive(Clone)]
struct Runner {
    model: Hybrid,
    controls: Arc<Controls>,
}

impl Backend for Runner {
    fn id(&self) -> &str {
        ID
    }

    fn init(&self, _: &DelegateRequest<'_>) -> Result<Box<dyn Delegate>, BackendError> {
        Ok(Box::new(self.clone()))
    }
}

impl Delegate for Runner {
    fn quantization(&self, argument: usize) -> Option<Quantization> {
        (self.model.roles("").inputs.get(argument) == Some(&FIXED)).then_some(Quantization {
            scale: 1.0,
            zero_point: FIXED_ZERO[0].into(),
        })
    }

    fn execute(&mut self, call: Call<'_>) -> Result<(), BackendError> {
        let model = self.model;
        let (inputs, mut outputs) = call.arguments.split(model.roles("").inputs.len())?;
        outputs.iter_mut().for_each(|output| output.fill(0xEE));
        let number = self.controls.calls.fetch_add(1, Ordering::Relaxed) + 1;
        if number == self.controls.failing_call.load(Ordering::Relaxed) {
            return Err("the call fails".into());
        }
        if number == self.controls.cancelling_call.load(Ordering::Relaxed) {
            self.controls.cancel.cancel();
        }
        let inputs: Vec<_> = inputs.iter().collect();
        let [tokens, rows, valid] = [0, 1, 2].map(|index| cast_slice::<_, u32>(inputs[index]));
        let width = tokens.len();
        let mut fixed = match model.has_fixed {
            true => bytemuck::pod_read_unaligned(inputs[inputs.len() - 1]),
            false => FIXED_ZERO,
        };
        let mut new = Vec::new();
        let mut fixed_after = Vec::new();
        for row in 0..width {
            let mut next = fixed;
            new.push(model.step(&mut next, rows[row], tokens[row]));
            if valid[row] == 1 {
                fixed = next;
            }
            fixed_after.push(fixed);
        }

        let first_cache = 1 + usize::from(model.has_fixed);
        let mut seen = vec![Vec::new(); width];
        for cache in 0..model.caches().len() {
            let [mask, keys, values] =
                [3, 4, 5].map(|at| cast_slice::<_, u16>(inputs[at + 3 * cache]));
            let slots = keys.len() / 2;
            let cached = |it: usize| {
                [
                    keys[it],
                    keys[slots + it],
                    values[2 * it],
                    values[2 * it + 1],
                ]
            };
            let columns: Vec<Entry> = (0..slots).map(cached).chain(new.clone()).collect();
            for (row, mask) in mask.chunks(columns.len()).enumerate() {
                let open = columns
                    .iter()
                    .zip(mask)
                    .filter(|(_, code)| **code == u16::MAX);
                let mut entries: Vec<_> = open.map(|(&entry, _)| entry).collect();
                entries.sort();
                seen[row].push(entries);
            }
            // A quantized softmax can round differently on what hidden slots hold.
            let is_clean = |(entry, &code): (&Entry, &u16)| code == u16::MAX || *entry == [0; 4];
            assert!(
                columns[..slots].iter().zip(mask).all(is_clean),
                "a free slot is not zero"
            );

            let keys = [0, 1].map(|channel| new.iter().map(move |entry| entry[channel]));
            let keys: Vec<_> = keys.into_iter().flatten().collect();
            let values: Vec<_> = new.iter().flat_map(|entry| [entry[2], entry[3]]).collect();
            for (offset, codes) in [keys, values].iter().enumerate() {
                let output = outputs.get_mut(first_cache + 2 * cache + offset).unwrap();
                output.copy_from_slice(cast_slice(codes));
            }
        }
        if model.has_fixed {
            outputs
                .get_mut(1)
                .unwrap()
                .copy_from_slice(cast_slice(&fixed));
        }
        let logits: &mut [[u16; VOCAB]] = cast_slice_mut(outputs.get_mut(0).unwrap());
        for row in call.hints.wanted_rows.clone().unwrap() {
            logits[row] = hash((&seen[row], fixed_after[row]));
        }
        Ok(())
    }
}
