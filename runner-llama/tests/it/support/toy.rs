//! A chat model that needs no backend: a table gives each token's successor.
//!
//! Its tokens are the 256 bytes and two special ones. After a line end, and so after its chat
//! template, it says [`ANSWER`] and stops. After a digit it counts for ever.

use std::path::{Path, PathBuf};

use ptero_runner_llama::{ChatConfig, Manifest, MethodRoles, Role};
use ptero_runtime::Program;
use ptero_runtime::schema::{
    ExecutionPlan, Instruction, Operator, ProgramBuilder, ScalarType, Storage, Tensor,
};
use serde_json::json;

/// No byte comes twice, and the last letter takes two tokens.
pub const ANSWER: &str = "Ok, café";
pub const START: u32 = 256;
pub const END: u32 = 257;
const VOCAB: usize = 258;
const TEMPLATE: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n\
    {% endfor %}<|im_start|>assistant\n{% if enable_thinking %}{{ '?\n' }}{% endif %}";

pub struct Toy {
    pub context: usize,
    /// Answers by counting, and never stops.
    pub endless: bool,
    /// Whether the file holds its manifest and tokenizer, as ptero's files do.
    pub described: bool,
    /// What it says in place of [`ANSWER`]. Each piece is one more token, and is special if it
    /// starts with `<|`.
    pub script: &'static [&'static str],
    /// Further tokens after those, which it never says.
    pub spare_tokens: usize,
    /// Text for the chat template to hold in a comment, as the marks of a family do.
    pub family: &'static str,
}

impl Default for Toy {
    fn default() -> Self {
        Self::DEFAULT
    }
}

impl Toy {
    pub const DEFAULT: Self = Self {
        context: 256,
        endless: false,
        described: true,
        script: &[],
        spare_tokens: 0,
        family: "",
    };

    pub fn successors(&self) -> Vec<usize> {
        let mut next = vec![END as usize; VOCAB + self.script.len() + self.spare_tokens];
        let answer = format!("\n{}", if self.endless { "0" } else { ANSWER });
        for chain in [answer.as_str(), "01234567890"] {
            for pair in chain.as_bytes().windows(2) {
                next[usize::from(pair[0])] = pair[1].into();
            }
        }
        let mut last = usize::from(b'\n');
        for piece in VOCAB..VOCAB + self.script.len() {
            (next[last], last) = (piece, piece);
        }
        next
    }

    pub fn manifest() -> Manifest {
        let mut manifest = Manifest::new("toy", VOCAB as u32);
        manifest.chat_template = Some(ChatConfig::new(TEMPLATE));
        manifest.stop_ids = vec![END];
        manifest
    }

    pub fn builder(&self) -> ProgramBuilder {
        let vocab = VOCAB + self.script.len() + self.spare_tokens;
        let mut table = vec![0_f32; vocab * vocab];
        for (token, next) in self.successors().into_iter().enumerate() {
            table[token * vocab + next] = 8.0;
        }
        let mut builder = ProgramBuilder::new();
        let table: Vec<u8> = table.into_iter().flat_map(f32::to_le_bytes).collect();
        let table = Storage::Constant(builder.add_data(table));

        let mut plan = ExecutionPlan::new("forward");
        let table = plan.add_value(Tensor::new(ScalarType::F32, [vocab, vocab], table));
        let token = plan.add_value(Tensor::new(ScalarType::I64, [1, 1], Storage::Unplanned));
        let position = plan.add_value(Tensor::new(ScalarType::I64, [1], Storage::Unplanned));
        let logits = plan.add_value(Tensor::new(
            ScalarType::F32,
            [1, 1, vocab],
            Storage::Unplanned,
        ));
        let (padding, no) = (plan.add_value(-1_i64), plan.add_value(false));
        (plan.inputs, plan.outputs) = (vec![token, position], vec![logits]);
        plan.operators.push(Operator::new("aten::embedding", "out"));
        let args = vec![table, token, padding, no, no, logits, logits];
        plan.instructions
            .push(Instruction::KernelCall { operator: 0, args });

        builder.add_method(plan);
        builder.add_metadata("get_max_seq_len", [self.context as i64]);
        if self.described {
            let mut manifest = Self::manifest();
            manifest.vocab_size = vocab as u32;
            let template = format!("{{# {} #}}{TEMPLATE}", self.family);
            manifest.chat_template = Some(ChatConfig::new(template));
            let tokenizer = match self.script {
                [] => Self::tokenizer(),
                script => byte_tokenizer(&[&["<|im_start|>", "<|im_end|>"], script].concat()),
            };
            builder.add_named_data(Manifest::KEY, manifest.to_bytes());
            builder.add_named_data(Manifest::TOKENIZER_KEY, tokenizer);
        }
        builder
    }

    /// The toy with a prefill method and a cache that the runner keeps. The cache holds each
    /// token's logits.
    pub fn cached_builder(&self) -> ProgramBuilder {
        let program = Program::from_bytes(self.builder().to_vec().unwrap()).unwrap();
        let mut builder = ProgramBuilder::from_program(&program);
        let mut manifest = Manifest::of(&program).unwrap().unwrap();
        let vocab = manifest.vocab_size as usize;
        for (name, width) in [("forward", 1), ("prefill_forward", 4)] {
            let mut plan = program.method("forward").unwrap().clone();
            let Instruction::KernelCall { operator, args } = plan.instructions.remove(0) else {
                unreachable!()
            };
            let mut add = |scalar, shape: &[usize]| {
                plan.add_value(Tensor::new(scalar, shape, Storage::Unplanned))
            };
            let tokens = add(ScalarType::I64, &[1, width]);
            let mask = add(ScalarType::F32, &[1, 1, width, self.context]);
            let cache = add(ScalarType::F32, &[1, self.context - width, vocab]);
            let outputs = [0, 1].map(|_| add(ScalarType::F32, &[1, width, vocab]));
            for output in outputs {
                let args = [&[args[0], tokens], &args[2..5], &[output; 2]].concat();
                (plan.instructions).push(Instruction::KernelCall { operator, args });
            }
            plan.name = name.into();
            plan.inputs = vec![tokens, mask, cache];
            plan.outputs = outputs.into();
            builder.add_method(plan);
            let values = Role::Values {
                layer: 0,
                window: None,
            };
            let inputs = vec![Role::Tokens, Role::Mask { window: None }, values];
            (manifest.methods).push(MethodRoles::new(name, inputs, vec![Role::Logits, values]));
        }
        builder.add_named_data(Manifest::KEY, manifest.to_bytes());
        builder
    }

    /// Writes `toy.pte` into `folder`.
    pub fn write(&self, folder: &Path) -> PathBuf {
        let path = folder.join("toy.pte");
        std::fs::write(&path, self.builder().to_vec().unwrap()).unwrap();
        path
    }

    pub fn tokenizer() -> String {
        byte_tokenizer(&["<|im_start|>", "<|im_end|>"])
    }
}

/// A `tokenizer.json` in which each byte is its own id, and `added` follow from 256 on.
pub fn byte_tokenizer(added: &[&str]) -> String {
    let mut substitutes = '\u{100}'..;
    let symbol = |byte: u8| match byte {
        b'!'..=b'~' | 0xA1..=0xAC | 0xAE.. => char::from(byte),
        _ => substitutes.next().unwrap(),
    };
    let vocab: serde_json::Map<_, _> = ((0..=255).map(symbol).enumerate())
        .map(|(id, symbol)| (symbol.into(), id.into()))
        .collect();
    let added: Vec<_> = (added.iter().zip(START..))
        .map(|(text, id)| json!({"id": id, "content": text, "special": text.starts_with("<|")}))
        .collect();
    json!({
        "added_tokens": added,
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
        "decoder": {"type": "ByteLevel"},
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    })
    .to_string()
}
