//! The [`Toy`] with an image encoder. It gives the toy's answer to any picture, and each row of a
//! picture in its cache moves the logits a little, by an amount that depends on the row's position.

use std::path::Path;

use ptero_picture::{Idefics3, Picture, PixelFormat, Processor};
use ptero_runner_llama::{ChatConfig, ImageEncoder, Manifest, MethodRoles, Role};
use ptero_runtime::ScalarType::{F32, I64};
use ptero_runtime::schema::{
    Allocation, ExecutionPlan, Instruction, Operator, ProgramBuilder, Storage, Tensor,
};

use super::toy::{END, Toy, byte_tokenizer};

pub const IMAGE: u32 = END + 1;
pub const VOCAB: usize = IMAGE as usize + 3 + 16;
pub const PATCH: u32 = 4;
/// The rows of a tile, each of which comes from one patch.
pub const ROWS: usize = 4;
pub const PATCH_LEN: usize = 48;
const TEMPLATE: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{% for part in m.content %}\
    {% if part.type == 'image' %}<image>{% else %}{{ part.text + '' }}{% endif %}{% endfor %}\
    <|im_end|>\n{% endfor %}<|im_start|>assistant{{ '\n' }}";

/// Up to 4 by 4 tiles, as in SmolVLM.
pub fn processor() -> Processor {
    Processor::Idefics3(Idefics3::new(8, 32, ROWS as u32))
}

/// A picture that takes 13 tiles.
pub fn picture(seed: usize) -> Picture {
    let levels = (0..40 * 30 * 3).map(|at| (at * (2 * seed + 1) / 7 + 40 * seed) as u8);
    Picture::from_pixels(40, 30, PixelFormat::Rgb, &Vec::from_iter(levels)).unwrap()
}

/// What a patch's value adds to a token's place in its row.
pub fn encoder_weight(value: usize, token: usize) -> f32 {
    ((value * 31 + token * 17) % 23) as f32 * 2e-4 - 22e-4
}

/// What the row at this position counts in the logits.
pub fn position_weight(position: usize) -> f32 {
    0.5 + (position % 13) as f32 / 13.0
}

fn tokenizer() -> String {
    let fixed = "<|im_start|> <|im_end|> <image> <fake_token_around_image> <global-img>";
    let tiles: Vec<_> = (0..16)
        .map(|it| format!("<row_{}_col_{}>", it / 4 + 1, it % 4 + 1))
        .collect();
    let added = fixed.split(' ').chain(tiles.iter().map(String::as_str));
    byte_tokenizer(&Vec::from_iter(added)).replace(r#""special":false"#, r#""special":true"#)
}

struct Method<'a> {
    builder: &'a mut ProgramBuilder,
    plan: ExecutionPlan,
}

impl Method<'_> {
    fn floats(&mut self, shape: &[usize]) -> usize {
        (self.plan).add_value(Tensor::new(F32, shape, Storage::Unplanned))
    }

    /// A matrix, with a batch axis if `shape` has one.
    fn constant(&mut self, shape: &[usize], cell: impl Fn(usize, usize) -> f32) -> usize {
        let columns = shape[shape.len() - 1];
        let cells = (0..shape.iter().product()).map(|at: usize| cell(at / columns, at % columns));
        let bytes: Vec<u8> = cells.flat_map(f32::to_le_bytes).collect();
        let storage = Storage::Constant(self.builder.add_data(bytes));
        self.plan.add_value(Tensor::new(F32, shape, storage))
    }

    fn ids(&mut self, count: usize) -> usize {
        (self.plan).add_value(Tensor::new(I64, [1, count], Storage::Unplanned))
    }

    /// An output that is always zeros.
    fn zeros(&mut self, shape: &[usize]) -> usize {
        let constant = self.constant(shape, |_, _| 0.0);
        let output = self.floats(shape);
        self.call("aten::alias_copy", &[constant], output);
        output
    }

    /// Writes the toy's own logits after each token.
    fn look_up_successors(&mut self, tokens: usize, output: usize) {
        let successors = Toy::DEFAULT.successors();
        let table = self.constant(&[VOCAB, VOCAB], |token, next| {
            8.0 * f32::from(successors.get(token) == Some(&next))
        });
        let padding = self.plan.add_value(-1_i64);
        let no = self.plan.add_value(false);
        self.call("aten::embedding", &[table, tokens, padding, no, no], output);
    }

    fn call(&mut self, name: &str, inputs: &[usize], output: usize) {
        let operator = self.plan.operators.len();
        self.plan.operators.push(Operator::new(name, "out"));
        let args = [inputs, &[output; 2]].concat();
        (self.plan.instructions).push(Instruction::KernelCall { operator, args });
    }
}

fn add_encoder(builder: &mut ProgramBuilder) {
    let plan = ExecutionPlan::new("image_forward");
    let mut method = Method { builder, plan };
    let patches = method.floats(&[1, ROWS, PATCH_LEN]);
    let weights = method.constant(&[1, PATCH_LEN, VOCAB], encoder_weight);
    let rows = method.floats(&[1, ROWS, VOCAB]);
    method.call("aten::bmm", &[patches, weights], rows);
    method.plan.inputs = vec![patches];
    method.plan.outputs = vec![rows];
    method.builder.add_method(method.plan);
}

fn add_decoder(builder: &mut ProgramBuilder, name: &str, width: usize, context: usize) {
    let plan = ExecutionPlan::new(name);
    let mut method = Method { builder, plan };
    let slots = context - width;
    let weights = method.constant(&[1, width, slots], |_, slot| position_weight(slot));
    let tokens = method.ids(width);
    let mask = method.floats(&[1, 1, width, context]);
    let cache = method.floats(&[1, slots, VOCAB]);
    let [rows, logits, entries] = [0; 3].map(|_| method.floats(&[1, width, VOCAB]));
    method.plan.arena_sizes = vec![4 * (width * VOCAB) as u64];
    let planned = Storage::Planned(Allocation {
        arena: 0,
        offset: 0,
    });
    let own = (method.plan).add_value(Tensor::new(F32, [1, width, VOCAB], planned));
    let one = method.plan.add_value(1_i64);
    method.look_up_successors(tokens, own);
    // The output of the new entries holds the sum for a moment.
    method.call("aten::bmm", &[weights, cache], entries);
    method.call("aten::add", &[own, entries, one], logits);
    method.call("aten::alias_copy", &[rows], entries);
    method.plan.inputs = vec![tokens, mask, rows, cache];
    method.plan.outputs = vec![logits, entries];
    method.builder.add_method(method.plan);
}

/// The program, after `change` has had its way with the description of the encoder.
pub fn builder_with(context: usize, change: fn(&mut ImageEncoder)) -> ProgramBuilder {
    let mut builder = ProgramBuilder::new();
    let mut manifest = Manifest::new("sighted", VOCAB as u32);
    manifest.chat_template = Some(ChatConfig::new(TEMPLATE));
    manifest.stop_ids = vec![END];
    for (name, width) in [("kv_forward", 1), ("prefill_forward", 8)] {
        add_decoder(&mut builder, name, width, context);
        let values = Role::Values {
            layer: 0,
            window: None,
        };
        let mask = Role::Mask { window: None };
        let inputs = vec![Role::Tokens, mask, Role::PictureRows, values];
        (manifest.methods).push(MethodRoles::new(name, inputs, vec![Role::Logits, values]));
    }
    add_encoder(&mut builder);
    let mut encoder = ImageEncoder::new("image_forward", PATCH, IMAGE, processor());
    change(&mut encoder);
    manifest.set_image_encoder(encoder);
    builder.add_named_data(Manifest::KEY, manifest.to_bytes());
    builder.add_named_data(Manifest::TOKENIZER_KEY, tokenizer());
    builder
}

pub fn builder(context: usize) -> ProgramBuilder {
    builder_with(context, |_| {})
}

/// The toy as ExecuTorch lays out a multimodal model, with a tokenizer beside the three files. The
/// decoder's logits are its embeddings, and the encoder's rows are zeros.
pub fn write_three_files(folder: &Path) {
    const SLOTS: usize = 99;
    let write = |file: &str, name: &str, fill: &dyn Fn(&mut Method<'_>)| {
        let builder = &mut ProgramBuilder::new();
        let plan = ExecutionPlan::new(name);
        let mut method = Method { builder, plan };
        fill(&mut method);
        method.builder.add_method(method.plan);
        std::fs::write(folder.join(file), builder.to_vec().unwrap()).unwrap();
    };
    write("kv_llama_qnn.pte", "kv_forward", &|method| {
        let row = method.floats(&[1, 1, VOCAB]);
        let mask = method.floats(&[1, 1, 1, SLOTS + 1]);
        let position = method.ids(1);
        let keys = method.floats(&[1, 1, 1, SLOTS]);
        let values = method.floats(&[1, 1, SLOTS, 1]);
        let logits = method.floats(&[1, 1, VOCAB]);
        method.call("aten::alias_copy", &[row], logits);
        method.plan.inputs = vec![row, mask, position, keys, values];
        method.plan.outputs = vec![logits, method.zeros(&[1; 4]), method.zeros(&[1; 4])];
    });
    write(
        "tok_embedding_qnn.pte",
        "tok_embedding_kv_forward",
        &|method| {
            let token = method.ids(1);
            let row = method.floats(&[1, 1, VOCAB]);
            method.look_up_successors(token, row);
            method.plan.inputs = vec![token];
            method.plan.outputs = vec![row];
        },
    );
    write("vision_encoder_qnn.pte", "forward", &|method| {
        method.plan.inputs = vec![method.floats(&[1, 3, 8, 8])];
        method.plan.outputs = vec![method.zeros(&[1, ROWS, VOCAB])];
    });
    std::fs::write(folder.join("tokenizer.json"), tokenizer()).unwrap();
    std::fs::write(folder.join("chat_template.jinja"), TEMPLATE).unwrap();
}
