//! A tiny model of the Idefics3 family. Its weights are random.

use std::fs;
use std::path::Path;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use super::{Dtype, Family, TinyModel, Weight, Weights, tokenizers, write_safetensors};

const DIM: usize = 32;
const HIDDEN_DIM: usize = 96;
const LAYERS: usize = 2;
/// As in the real models, a picture's rows are dozens of times as large as a token's.
const ROW_GAIN: f32 = 40.0;
const SPECIAL_TOKENS: [&str; 7] = [
    "<image>",
    "<fake_token_around_image>",
    "<global-img>",
    "<row_1_col_1>",
    "<row_1_col_2>",
    "<row_2_col_1>",
    "<row_2_col_2>",
];
const TEMPLATE: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n\
    {% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}\
    {{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}<|im_end|>\n\
    {% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// An image encoder of two layers before a [`TinyModel`]. A picture gets up to two tiles a side.
#[derive(Clone, Copy, Debug)]
pub struct TinyVision {
    /// `idefics3` or `smolvlm`.
    pub model_type: &'static str,
    /// The pixels on each side of a tile.
    pub tile: usize,
    /// The same for the tiles that the table of positions is made for.
    pub image_size: usize,
    /// The pixels on each side of a patch.
    pub patch: usize,
    /// The patches on each side of a square that becomes one row.
    pub scale_factor: usize,
    /// Whether the head is the embedding table.
    pub is_tied: bool,
}

impl Default for TinyVision {
    /// A tile of 32 pixels gives 4 rows.
    fn default() -> Self {
        Self {
            model_type: "idefics3",
            tile: 32,
            image_size: 32,
            patch: 4,
            scale_factor: 4,
            is_tied: false,
        }
    }
}

impl TinyVision {
    /// Writes the folder that Hugging Face would publish.
    pub fn write(&self, folder: &Path) {
        let text = decoder();
        text.write_hugging_face(folder);
        let mut tokenizer = tokenizers::json(Family::SmolLm2);
        for (id, name) in (text.vocab_size()..).zip(SPECIAL_TOKENS) {
            let mut token = tokenizer["added_tokens"][0].clone();
            token["id"] = id.into();
            token["content"] = name.into();
            let added = tokenizer["added_tokens"].as_array_mut().unwrap();
            added.push(token);
        }
        let class = match self.model_type {
            "smolvlm" => "SmolVLM",
            _ => "Idefics3",
        };
        let processor = json!({
            "processor_class": format!("{class}Processor"),
            "image_seq_len": (self.tile / self.patch / self.scale_factor).pow(2),
        });
        let preprocessor = json!({
            "image_processor_type": format!("{class}ImageProcessor"),
            "max_image_size": {"longest_edge": self.tile},
            "size": {"longest_edge": 2 * self.tile},
            "image_mean": [0.5, 0.45, 0.4], "image_std": [0.5, 0.55, 0.6], "resample": 1,
        });
        for (name, json) in [
            ("config.json", self.config_json(class)),
            ("tokenizer.json", tokenizer),
            ("processor_config.json", processor),
            ("preprocessor_config.json", preprocessor),
            ("chat_template.json", json!({"chat_template": TEMPLATE})),
        ] {
            fs::write(folder.join(name), json.to_string()).unwrap();
        }
        let named = json!({"processor_class": format!("{class}Processor")});
        crate::edit_json(&folder.join("tokenizer_config.json"), &named);
        let weights = folder.join("model.safetensors");
        write_safetensors(&weights, &self.weights(), Dtype::F32);
    }

    fn config_json(&self, class: &str) -> Value {
        let text = decoder();
        let mut text_config = text.config_json();
        text_config["architectures"] = json!(["VLlama3ForCausalLM"]);
        text_config["vocab_size"] = (text.vocab_size() + SPECIAL_TOKENS.len()).into();
        text_config["tie_word_embeddings"] = self.is_tied.into();
        json!({
            "architectures": [format!("{class}ForConditionalGeneration")],
            "model_type": self.model_type,
            "image_token_id": text.vocab_size(),
            "pad_token_id": 0,
            "scale_factor": self.scale_factor,
            "tie_word_embeddings": self.is_tied,
            "text_config": text_config,
            "vision_config": {
                "hidden_size": DIM, "intermediate_size": HIDDEN_DIM, "num_hidden_layers": LAYERS,
                "num_attention_heads": 2, "image_size": self.image_size, "patch_size": self.patch,
            },
        })
    }

    fn weights(&self) -> Weights {
        let text = decoder();
        let rename = |name: String| name.replacen("model.", "model.text_model.", 1);
        let renamed = text.weights().into_iter().map(|it| (rename(it.0), it.1));
        let mut weights = Weights::from_iter(renamed);
        let table = weights
            .get_mut("model.text_model.embed_tokens.weight")
            .unwrap();
        table.shape[0] += SPECIAL_TOKENS.len();
        table
            .values
            .extend_from_within(..SPECIAL_TOKENS.len() * text.dim);
        table.values[text.vocab_size() * text.dim..].reverse();
        let mut head = table.clone();
        let token_size = head.values.iter().fold(0.0, |most, it| it.abs().max(most));
        head.values.reverse();
        weights.extend((!self.is_tied).then(|| ("lm_head.weight".into(), head)));

        let mut random = ChaCha8Rng::seed_from_u64(0);
        let mut add = |name: String, shape: &[usize], centre: f32, spread: f32| {
            let count = shape.iter().product();
            let values = (0..count).map(|_| centre + random.random_range(-spread..spread));
            let weight = Weight {
                shape: shape.into(),
                values: values.collect(),
            };
            weights.insert(format!("model.{name}"), weight);
        };
        let patch = self.patch;
        let mut modules = vec![
            (
                "embeddings.patch_embedding".into(),
                vec![DIM, 3, patch, patch],
            ),
            ("post_layernorm".into(), vec![DIM]),
        ];
        for layer in 0..LAYERS {
            let mut push = |name: &str, shape: &[usize]| {
                modules.push((format!("encoder.layers.{layer}.{name}"), shape.into()));
            };
            for name in ["q", "k", "v", "out"] {
                push(&format!("self_attn.{name}_proj"), &[DIM, DIM]);
            }
            push("layer_norm1", &[DIM]);
            push("layer_norm2", &[DIM]);
            push("mlp.fc1", &[HIDDEN_DIM, DIM]);
            push("mlp.fc2", &[DIM, HIDDEN_DIM]);
        }
        for (name, shape) in modules {
            let (centre, spread) = match shape[1..].iter().product::<usize>() {
                1 => (1.0, 0.3),
                inputs => (0.0, (3.0 / inputs as f32).sqrt()),
            };
            add(
                format!("vision_model.{name}.weight"),
                &shape,
                centre,
                spread,
            );
            add(format!("vision_model.{name}.bias"), &shape[..1], 0.0, 0.2);
        }
        let positions = [(self.image_size / patch).pow(2), DIM];
        let table = "vision_model.embeddings.position_embedding.weight";
        add(table.into(), &positions, 0.0, 0.5);
        let inputs = DIM * self.scale_factor.pow(2);
        let spread = ROW_GAIN * token_size / (inputs as f32).sqrt();
        let connector = "connector.modality_projection.proj.weight";
        add(connector.into(), &[text.dim, inputs], 0.0, spread);
        weights
    }
}

fn decoder() -> TinyModel {
    TinyModel::new(Family::SmolLm2).random()
}
