//! All of an embedding model or a reranker: its tokenizer, its body, and what follows the body.

use ptero_checkpoint::{EncoderSource, Linear, Module};
use ptero_pipeline::Error;
use ptero_problem::problem;
use ptero_runner_llama::{
    DenseActivation, EncoderConfig, EncoderHead, EncoderStep, EncoderTask, Manifest, Pooling,
};
use ptero_runtime::schema::ProgramBuilder;
use ptero_tokenizer::Pretrained;

use crate::body::Body;

/// An embedding model or a reranker.
pub struct Model {
    pub(crate) config: EncoderConfig,
    pub(crate) body: Box<dyn Body>,
    pub(crate) language: Pretrained,
    vocab_size: usize,
    /// The weights and then the bias of each step, of which some have none.
    weights: Vec<Vec<f32>>,
}

/// What a file will say of the model in `source`, if it takes texts of up to `max_tokens`. It
/// refuses each step that the runner lacks.
pub fn describe(source: &EncoderSource, max_tokens: usize) -> Result<EncoderConfig, Error> {
    let sentence = source.sentence();
    let task = match sentence.reranks {
        true => EncoderTask::Rerank,
        false => EncoderTask::Embed,
    };
    let modes = sentence.pooling.iter().map(|name| pooling(name));
    let modes = modes.collect::<Result<_, _>>()?;
    let mut config = EncoderConfig::new(task, max_tokens, source.dim(), modes);
    config.causal = source.is_causal();
    config.default_dimensions = sentence.truncate_dim;
    config.prompts.clone_from(&sentence.prompts);
    config
        .default_prompt_name
        .clone_from(&sentence.default_prompt_name);
    config.excludes_prompt = sentence.excludes_prompt;
    config.lowercases = sentence.lowercases;
    for module in &sentence.modules {
        let Module::Dense(dense) = module else {
            config.steps.push(EncoderStep::Normalize);
            continue;
        };
        let [outputs, inputs] = dense.shape;
        let given = config.full_dimensions();
        if inputs != given {
            return Err(Error::Mismatch(problem!(
                "a Dense module of the model takes {inputs} numbers, but the module before it gives {given}";
                "check that its modules.json and its folders belong together"
            )));
        }
        let activation = activation(&dense.activation)?;
        config.steps.push(EncoderStep::Dense {
            inputs,
            outputs,
            bias: dense.bias,
            activation,
        });
    }
    Ok(config)
}

fn pooling(name: &str) -> Result<Pooling, Error> {
    Ok(match name {
        "cls" => Pooling::Cls,
        "max" => Pooling::Max,
        "mean" => Pooling::Mean,
        "mean_sqrt_len_tokens" => Pooling::MeanSqrtLen,
        "weightedmean" => Pooling::WeightedMean,
        "lasttoken" => Pooling::LastToken,
        _ => {
            return Err(Error::Mismatch(problem!(
                "ptero does not support the pooling mode `{name}`"
            )));
        }
    })
}

fn activation(class: &str) -> Result<DenseActivation, Error> {
    Ok(match class {
        "Identity" => DenseActivation::Identity,
        "Tanh" => DenseActivation::Tanh,
        "ReLU" => DenseActivation::Relu,
        "GELU" => DenseActivation::Gelu,
        "Sigmoid" => DenseActivation::Sigmoid,
        _ => {
            return Err(Error::Mismatch(problem!(
                "ptero does not support `{class}` after a Dense module, only Identity, Tanh, ReLU, GELU and Sigmoid"
            )));
        }
    })
}

impl Model {
    /// `dense` has the weights of each linear layer among the steps of `config`. They are read here.
    pub fn new(
        config: EncoderConfig,
        language: Pretrained,
        vocab_size: usize,
        body: Box<dyn Body>,
        dense: &[Linear],
    ) -> Result<Self, Error> {
        let mut dense = dense.iter();
        let mut weights = Vec::new();
        for step in &config.steps {
            let mut values = Vec::new();
            if matches!(step, EncoderStep::Dense { .. })
                && let Some(linear) = dense.next()
            {
                for part in [&linear.weight].into_iter().chain(&linear.bias) {
                    values.extend(part.load_real()?);
                }
            }
            weights.push(values);
        }
        Ok(Self {
            config,
            body,
            language,
            vocab_size,
            weights,
        })
    }

    /// What a file will say of it.
    pub fn config(&self) -> &EncoderConfig {
        &self.config
    }

    /// The pooling and every step after it.
    pub(crate) fn head(&self) -> Result<EncoderHead, Error> {
        Ok(EncoderHead::new(&self.config, |step| {
            self.weights[step].clone()
        })?)
    }

    /// What the check compares by its cosine. A score is one number, so a reranker's head stops at
    /// the row from which the score is made.
    pub(crate) fn compared_head(&self) -> Result<EncoderHead, Error> {
        let mut config = self.config.clone();
        if config.task == EncoderTask::Rerank {
            config.steps.pop();
        }
        Ok(EncoderHead::new(&config, |step| {
            self.weights[step].clone()
        })?)
    }

    /// The bytes that a file holds besides the body.
    pub(crate) fn other_bytes(&self) -> usize {
        let weights = self.weights.iter().map(|it| size_of_val(&it[..]));
        self.language.file.len() + weights.sum::<usize>()
    }

    /// Adds all that a runner needs besides the methods.
    pub(crate) fn store(&self, manifest: &mut Manifest, program: &mut ProgramBuilder) {
        manifest.set_language(None, self.language.settings.clone());
        manifest.vocab_size = self.vocab_size as u32;
        manifest.encoder = Some(self.config.clone());
        program.add_named_data(Manifest::TOKENIZER_KEY, &self.language.file[..]);
        for (step, values) in self
            .weights
            .iter()
            .enumerate()
            .filter(|it| !it.1.is_empty())
        {
            let bytes = Vec::from_iter(values.iter().flat_map(|it| it.to_le_bytes()));
            program.add_named_data(EncoderConfig::weights_key(step), bytes);
        }
    }
}
