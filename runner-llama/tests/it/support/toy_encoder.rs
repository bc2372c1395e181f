//! An encoder that needs no backend, and whose results a test can count by hand.
//!
//! Its tokens are the bytes, between two special ones. Each row of its output is a sum over the
//! tokens that the mask shows: how often each of `a` to `z` comes, the positions, and the types.

use std::path::{Path, PathBuf};

use ptero_runner_llama::{
    DenseActivation, EncoderConfig, EncoderStep, EncoderTask, Manifest, MethodRoles, Pooling, Role,
};
use ptero_runtime::schema::{
    Allocation, ExecutionPlan, Instruction, Operator, ProgramBuilder, ScalarType, Storage, Tensor,
};
use serde_json::{Value, json};

use super::toy::{END, START, byte_tokenizer};

pub const SIZE: usize = 28;
pub const POSITIONS: usize = 26;
pub const TYPES: usize = 27;
pub const MAX_TOKENS: usize = 48;
const LENGTHS: [usize; 3] = [64, 8, 24];
const VOCAB: usize = 258;

pub struct ToyEncoder(pub Manifest);

impl ToyEncoder {
    /// Gives the sums as they are.
    pub fn embedder() -> Self {
        let mut config =
            EncoderConfig::new(EncoderTask::Embed, MAX_TOKENS, SIZE, vec![Pooling::Mean]);
        config.prompts.insert("query".into(), "q: ".into());
        let mut manifest = Manifest::new("letters", VOCAB as u32);
        manifest.encoder = Some(config);
        for len in LENGTHS {
            let mask = Role::Mask { window: None };
            let inputs = vec![Role::Tokens, Role::Positions, Role::TokenTypes, mask];
            let mut roles = MethodRoles::new(format!("encode_{len}"), inputs, vec![Role::Hidden]);
            roles.network = EncoderConfig::NETWORK.into();
            manifest.methods.push(roles);
        }
        Self(manifest)
    }

    /// Scores 100 for each `a`, and -1 for each token of the document and the one that ends it.
    pub fn reranker() -> Self {
        let mut toy = Self::embedder().with(|config| {
            config.task = EncoderTask::Rerank;
            config.pooling = vec![Pooling::Cls];
            config.steps.push(EncoderStep::Dense {
                inputs: SIZE,
                outputs: 1,
                bias: false,
                activation: DenseActivation::Identity,
            });
        });
        toy.0.model = "scorer".into();
        toy
    }

    pub fn with(mut self, change: impl FnOnce(&mut EncoderConfig)) -> Self {
        change(self.0.encoder.as_mut().unwrap());
        self
    }

    /// Writes `MODEL.pte` into `folder`.
    pub fn write(&self, folder: &Path) -> PathBuf {
        let mut builder = ProgramBuilder::new();
        for len in LENGTHS {
            let plan = method(&mut builder, len);
            builder.add_method(plan);
        }
        let mut weights = [0.0; SIZE];
        weights[0] = 100.0;
        weights[TYPES] = -1.0;
        builder.add_named_data(EncoderConfig::weights_key(0), bytes(&weights));
        builder.add_named_data(Manifest::KEY, self.0.to_bytes());
        builder.add_named_data(Manifest::TOKENIZER_KEY, tokenizer());
        let path = folder.join(format!("{}.pte", self.0.model));
        builder.write_to_path(&path).unwrap();
        path
    }
}

fn bytes(values: &[f32]) -> Vec<u8> {
    values.iter().flat_map(|it| it.to_le_bytes()).collect()
}

/// `sigmoid(mask)` is a half where a token may attend, so the tables hold twice their values.
fn method(builder: &mut ProgramBuilder, len: usize) -> ExecutionPlan {
    let mut plan = ExecutionPlan::new(format!("encode_{len}"));
    let mut tables = [VOCAB, MAX_TOKENS, 2].map(|rows| vec![0.0; rows * SIZE]);
    for (column, letter) in (b'a'..=b'z').enumerate() {
        tables[0][usize::from(letter) * SIZE + column] = 2.0;
    }
    for position in 0..MAX_TOKENS {
        tables[1][position * SIZE + POSITIONS] = 2.0 * position as f32;
    }
    tables[2][SIZE + TYPES] = 2.0;
    let padding = plan.add_value(-1_i64);
    let no = plan.add_value(false);
    let one = plan.add_value(1_i64);
    let mut sum = None;
    for table in tables {
        let storage = Storage::Constant(builder.add_data(bytes(&table)));
        let shape = [table.len() / SIZE, SIZE];
        let table = plan.add_value(Tensor::new(ScalarType::F32, shape, storage));
        let indices = plan.add_value(Tensor::new(ScalarType::I32, [len], Storage::Unplanned));
        plan.inputs.push(indices);
        let arguments = [table, indices, padding, no, no];
        let rows = apply(&mut plan, "aten::embedding", &arguments, [len, SIZE]);
        sum = Some(match sum {
            Some(sum) => apply(&mut plan, "aten::add", &[sum, rows, one], [len, SIZE]),
            None => rows,
        });
    }
    let mask = plan.add_value(Tensor::new(ScalarType::F32, [len, len], Storage::Unplanned));
    plan.inputs.push(mask);
    let seen = apply(&mut plan, "aten::sigmoid", &[mask], [len, len]);
    let hidden = apply(&mut plan, "aten::mm", &[seen, sum.unwrap()], [len, SIZE]);
    plan.outputs.push(hidden);
    plan
}

fn apply(plan: &mut ExecutionPlan, name: &str, arguments: &[usize], shape: [usize; 2]) -> usize {
    let place = Allocation {
        arena: plan.arena_sizes.len(),
        offset: 0,
    };
    plan.arena_sizes.push(4 * (shape[0] * shape[1]) as u64);
    let result = plan.add_value(Tensor::new(ScalarType::F32, shape, Storage::Planned(place)));
    plan.instructions.push(Instruction::KernelCall {
        operator: plan.operators.len(),
        args: [arguments, &[result; 2]].concat(),
    });
    plan.operators.push(Operator::new(name, "out"));
    result
}

fn tokenizer() -> String {
    let names = ["<|start|>", "<|end|>"];
    let mut tokenizer: Value = serde_json::from_str(&byte_tokenizer(&names)).unwrap();
    tokenizer["post_processor"] =
        json!({"type": "BertProcessing", "cls": [names[0], START], "sep": [names[1], END]});
    tokenizer.to_string()
}
