//! Programs with the signatures of ExecuTorch's static contract, around one delegate.

use ptero_runner_llama::{Manifest, MethodRoles, Role};
use ptero_runtime::schema::{
    BackendDelegate, CompileSpec, ExecutionPlan, Instruction, ProgramBuilder, Storage, Tensor,
};
use ptero_runtime::{Program, ScalarType};

pub const BACKEND_ID: &str = "TestBackend";

/// The traits in which files differ. The types are those of the bytes.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub layers: usize,
    pub heads: usize,
    pub head_size: usize,
    pub vocab: usize,
    pub context: usize,
    pub decode: Option<&'static str>,
    pub prefill: Option<usize>,
    pub tokens: ScalarType,
    pub cache: ScalarType,
    /// The type of masks and logits.
    pub activations: ScalarType,
    pub per_head: bool,
    pub mask_rank: usize,
    pub declares_f32: bool,
    pub window: Option<usize>,
    /// The context and the width of further methods, which a manifest names.
    pub others: &'static [(usize, usize)],
}

impl Layout {
    /// Qwen3-0.6B, as ExecuTorch 1.6 and ptero lay it out.
    pub const QWEN3: Self = Self {
        layers: 28,
        heads: 8,
        head_size: 128,
        vocab: 151_936,
        context: 1024,
        decode: Some("kv_forward"),
        prefill: Some(32),
        tokens: ScalarType::I32,
        cache: ScalarType::U8,
        activations: ScalarType::U16,
        per_head: false,
        mask_rank: 4,
        declares_f32: false,
        window: None,
        others: &[],
    };

    pub fn masks(&self) -> usize {
        1 + usize::from(self.window.is_some())
    }

    /// The shapes of the keys, then of the values.
    pub fn caches(&self, slots: usize) -> Vec<Vec<usize>> {
        let (count, outer) = match self.per_head {
            true => (self.layers * self.heads, vec![1]),
            false => (self.layers, vec![1, self.heads]),
        };
        let shapes = [[self.head_size, slots], [slots, self.head_size]];
        (shapes.iter())
            .flat_map(|inner| vec![[&outer[..], inner].concat(); count])
            .collect()
    }

    pub fn program(&self) -> Program {
        let builder = self.builder(BACKEND_ID, vec![0], Vec::new());
        Program::from_bytes(builder.to_vec().unwrap()).unwrap()
    }

    pub fn builder(
        &self,
        backend: &str,
        blob: Vec<u8>,
        compile_specs: Vec<CompileSpec>,
    ) -> ProgramBuilder {
        let mut builder = ProgramBuilder::new();
        let (id, blob) = (backend.into(), builder.add_data(blob));
        let delegate = BackendDelegate {
            id,
            blob,
            compile_specs,
        };
        let decode = self.decode.map(|name| (name, 1));
        let prefill = self.prefill.map(|width| ("prefill_forward", width));
        for (name, width) in decode.into_iter().chain(prefill) {
            builder.add_method(self.method(name, width, delegate.clone()));
        }
        let mut manifest = Manifest::new("ladder", self.vocab as u32);
        for &(context, width) in self.others {
            let name = format!("forward_{context}_{width}");
            builder.add_method(Self { context, ..*self }.method(&name, width, delegate.clone()));
            manifest.methods.push(self.roles(name));
        }
        if !self.others.is_empty() {
            builder.add_named_data(Manifest::KEY, manifest.to_bytes());
        }
        builder.add_metadata("get_logits_scale", [1.0]);
        if self.cache != ScalarType::U8 || !self.per_head {
            builder.add_metadata("get_kv_io_bit_width", [8 * self.cache.size() as i64]);
        }
        if let Some(window) = self.window {
            builder.add_metadata("get_sliding_window", [window as i64]);
        }
        builder
    }

    fn roles(&self, name: String) -> MethodRoles {
        let keys = (0..self.layers).map(|layer| Role::Keys {
            layer,
            window: None,
        });
        let caches: Vec<_> = keys
            .chain((0..self.layers).map(|layer| Role::Values {
                layer,
                window: None,
            }))
            .collect();
        let masks = [None, self.window].map(|window| Role::Mask { window });
        let inputs = [
            &[Role::Tokens],
            &masks[..self.masks()],
            &[Role::Positions],
            &caches,
        ];
        MethodRoles::new(
            name,
            inputs.concat(),
            [&[Role::Logits], &caches[..]].concat(),
        )
    }

    fn method(&self, name: &str, width: usize, delegate: BackendDelegate) -> ExecutionPlan {
        let declared = |scalar| {
            if self.declares_f32 {
                ScalarType::F32
            } else {
                scalar
            }
        };
        let (activations, cache) = (declared(self.activations), declared(self.cache));
        let caches = |slots| self.caches(slots).into_iter().map(|shape| (cache, shape));
        let mask = [1, 1, width, self.context][4 - self.mask_rank..].to_vec();

        let mut inputs = vec![(self.tokens, vec![1, width])];
        inputs.extend(vec![(activations, mask); self.masks()]);
        if width < self.context {
            inputs.push((ScalarType::I32, vec![1, width]));
            inputs.extend(caches(self.context - width));
        }
        let mut outputs = vec![(activations, vec![1, width, self.vocab])];
        outputs.extend(caches(width));

        let mut plan = ExecutionPlan::new(name);
        let mut add =
            |(scalar, shape)| plan.add_value(Tensor::new(scalar, shape, Storage::Unplanned));
        let inputs: Vec<_> = inputs.into_iter().map(&mut add).collect();
        let outputs: Vec<_> = outputs.into_iter().map(&mut add).collect();
        let args = [&inputs[..], &outputs].concat();
        (plan.inputs, plan.outputs) = (inputs, outputs);
        plan.delegates.push(delegate);
        plan.instructions
            .push(Instruction::DelegateCall { delegate: 0, args });
        plan
    }
}
