//! The configuration and the tensor names of BERT and its relatives.

use crate::config::{
    self, MAX_DIM, MAX_HEADS, MAX_HIDDEN_DIM, MAX_LAYERS, MAX_POSITIONS, MAX_VOCAB_SIZE,
};
use crate::json::JsonObject;
use crate::names::{self, Naming};
use crate::{Activation, Error};

/// An encoder with learned positions, and a layer norm after each residual sum.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct BertConfig {
    /// The width of the residual stream.
    pub dim: usize,
    /// The number of layers.
    pub layers: usize,
    /// The number of heads, which divides `dim`.
    pub heads: usize,
    /// The inner width of the MLP.
    pub hidden_dim: usize,
    /// The number of rows in the table of tokens.
    pub vocab_size: usize,
    /// The number of rows in the table of positions.
    pub position_rows: usize,
    /// The row of a text's first token. RoBERTa keeps the earlier ones for padding.
    pub first_position: usize,
    /// The number of rows in the table of token types, which DistilBERT lacks.
    pub token_types: usize,
    /// What the norms add to the variance.
    pub norm_epsilon: f32,
    /// What follows the MLP's first projection.
    pub activation: Activation,
}

/// One `model_type` of `config.json`.
#[derive(Debug)]
pub(super) struct Relative {
    pub model_type: &'static str,
    /// What stands in place of parts of BERT's keys and tensor names.
    pub naming: Naming,
    /// Whether positions are counted from after the padding token's id.
    skips_positions: bool,
    /// The two projections of its classifier, and the class of the function between them.
    pub classifier: [&'static str; 3],
}

const BERT: Relative = Relative {
    model_type: "bert",
    naming: &[],
    skips_positions: false,
    classifier: ["pooler.dense", "classifier", "Tanh"],
};
const ROBERTA: Relative = Relative {
    model_type: "roberta",
    naming: &[],
    skips_positions: true,
    classifier: ["classifier.dense", "classifier.out_proj", "Tanh"],
};
const DISTILBERT: Relative = Relative {
    model_type: "distilbert",
    naming: &[
        ("hidden_size", "dim"),
        ("num_hidden_layers", "n_layers"),
        ("num_attention_heads", "n_heads"),
        ("intermediate_size", "hidden_dim"),
        ("hidden_act", "activation"),
        ("encoder.layer", "transformer.layer"),
        ("self.query", "q_lin"),
        ("self.key", "k_lin"),
        ("self.value", "v_lin"),
        ("attention.output.dense", "attention.out_lin"),
        ("attention.output.LayerNorm", "sa_layer_norm"),
        ("intermediate.dense", "ffn.lin1"),
        ("output.dense", "ffn.lin2"),
        ("output.LayerNorm", "output_layer_norm"),
    ],
    skips_positions: false,
    classifier: ["pre_classifier", "classifier", "ReLU"],
};
pub(super) const RELATIVES: &[Relative] = &[
    BERT,
    ROBERTA,
    Relative {
        model_type: "xlm-roberta",
        ..ROBERTA
    },
    Relative {
        model_type: "camembert",
        ..ROBERTA
    },
    DISTILBERT,
    Relative {
        model_type: "electra",
        classifier: ["classifier.dense", "classifier.out_proj", "GELU"],
        ..BERT
    },
];

/// The outermost modules of a body, and then those of the heads that a checkpoint may have.
const BODY_ROOTS: [&str; 3] = ["embeddings", "encoder", "transformer"];
const HEAD_ROOTS: [&str; 12] = [
    "pooler",
    "classifier",
    "pre_classifier",
    "cls",
    "lm_head",
    "qa_outputs",
    "vocab_transform",
    "vocab_layer_norm",
    "vocab_projector",
    "discriminator_predictions",
    "generator_predictions",
    "generator_lm_head",
];

impl Relative {
    pub fn of(json: &JsonObject) -> Option<&'static Self> {
        let model_type = json.value("model_type")?;
        RELATIVES.iter().find(|it| model_type == it.model_type)
    }

    pub fn parse(&self, json: &JsonObject) -> Result<BertConfig, Error> {
        let key = |name| names::spell(self.naming, name);
        let size = |name, max| json.require_size(&key(name), max);
        let dim = size("hidden_size", MAX_DIM)?;
        refuse_other_features(json, dim)?;
        let padding = json.get::<u32>("pad_token_id")?.unwrap_or(1) as usize;
        let config = BertConfig {
            dim,
            layers: size("num_hidden_layers", MAX_LAYERS)?,
            heads: size("num_attention_heads", MAX_HEADS)?,
            hidden_dim: size("intermediate_size", MAX_HIDDEN_DIM)?,
            vocab_size: size("vocab_size", MAX_VOCAB_SIZE)?,
            position_rows: json
                .size("max_position_embeddings", MAX_POSITIONS)?
                .unwrap_or(512),
            first_position: if self.skips_positions { padding + 1 } else { 0 },
            token_types: match self.model_type == DISTILBERT.model_type {
                true => 0,
                false => json.size("type_vocab_size", MAX_DIM)?.unwrap_or(2),
            },
            norm_epsilon: json.get("layer_norm_eps")?.unwrap_or(1e-12),
            activation: match json.value(&key("hidden_act")) {
                Some(_) => config::activation(json, &key("hidden_act"))?,
                None => Activation::Gelu,
            },
        };
        config.check().map_err(|reason| json.invalid(reason))?;
        Ok(config)
    }
}

impl BertConfig {
    /// The most tokens of a text that it has positions for.
    pub fn max_positions(&self) -> usize {
        self.position_rows.saturating_sub(self.first_position)
    }

    fn check(&self) -> Result<(), String> {
        let Self {
            dim,
            heads,
            norm_epsilon,
            ..
        } = *self;
        if !dim.is_multiple_of(heads) {
            Err(format!(
                "{heads} attention heads cannot divide a width of {dim} evenly"
            ))
        } else if !(norm_epsilon > 0.0 && norm_epsilon < 1.0) {
            Err(format!(
                "`layer_norm_eps` is {norm_epsilon}, but must lie between 0 and 1"
            ))
        } else if self.max_positions() == 0 {
            Err("`max_position_embeddings` leaves no position after `pad_token_id`".into())
        } else {
            Ok(())
        }
    }
}

fn refuse_other_features(json: &JsonObject, dim: usize) -> Result<(), Error> {
    config::refuse_quantized(json)?;
    let positions = json.get::<String>("position_embedding_type")?;
    let feature = if let Some(kind) = positions.filter(|it| it != "absolute") {
        format!("positions of the type `{kind}` (`position_embedding_type`)")
    } else if json.flag("is_decoder")? {
        "BERT as a decoder (`is_decoder`)".into()
    } else if json
        .get("embedding_size")?
        .is_some_and(|it: usize| it != dim)
    {
        "embeddings that are narrower than the layers (`embedding_size`)".into()
    } else {
        return Ok(());
    };
    Err(json.unsupported(feature))
}

/// A name without whatever wrapped the model, and with today's words for a norm's tensors.
pub(super) fn bare(name: &str) -> String {
    let mut parts = Vec::from_iter(name.split('.').map(|part| match part {
        "gamma" => "weight",
        "beta" => "bias",
        other => other,
    }));
    let is_root = |part: &&str| BODY_ROOTS.contains(part) || HEAD_ROOTS.contains(part);
    parts.drain(..parts.iter().position(is_root).unwrap_or(0));
    parts.join(".")
}

/// Whether a tensor may be left unread: a head for another task, or a table of counting numbers.
pub(super) fn is_spare(name: &str) -> bool {
    let root = name.split('.').next().unwrap_or_default();
    HEAD_ROOTS.contains(&root) || name.ends_with("_ids")
}
