//! The choices for loading a model, which every interface shares.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use ptero_backend_qnn::Performance;
use ptero_runtime::Profiler;
use ptero_tokenizer::ChatConfig;
use serde_json::{Map, Value};

use super::Speculation;
use super::json::{field, read};
use crate::{Diagnosis, Error, Severity};

/// Choices for [`Model::load`](crate::Model::load). A file that ptero exported needs none of them.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LoadOptions {
    /// A tokenizer file, in place of the one in the model's file.
    pub tokenizer: Option<PathBuf>,
    /// The chat template for a file that holds none. Without it, a file with no manifest gets the
    /// template beside its tokenizer, or else the one that its special tokens imply.
    pub chat_template: Option<ChatConfig>,
    /// The `.ptd` files that hold the weights, if ExecuTorch left them out of the `.pte` file. The
    /// default for `X.pte` is `X.ptd`.
    pub data: Vec<PathBuf>,
    /// The threads of the CPU backend. The default is all cores.
    pub threads: Option<NonZeroUsize>,
    /// Where Qualcomm's libraries are, if not in the usual places.
    pub qnn_sdk: Option<PathBuf>,
    /// The NPU's clocks. The default is burst.
    pub performance: Option<Performance>,
    /// Whether the cache, inputs and outputs are in memory that the NPU shares. On by default.
    pub shared_buffers: bool,
    /// Records the time of every call.
    pub profiler: Option<Profiler>,
    /// Where draft tokens come from. They save calls, and change no answer.
    pub speculation: Speculation,
    /// Makes a CPU file draft as many tokens as the NPU would, so that it counts the NPU's calls.
    pub draft_as_npu: bool,
    /// The most memory for the caches of earlier prompts, which let conversations take turns on
    /// one model. The default is 256 MiB, or a full context's cache if that is more.
    pub cache_bytes: Option<usize>,
}

impl Default for LoadOptions {
    fn default() -> Self {
        Self {
            tokenizer: None,
            chat_template: None,
            data: Vec::new(),
            threads: None,
            qnn_sdk: None,
            performance: None,
            shared_buffers: true,
            profiler: None,
            speculation: Speculation::Auto,
            draft_as_npu: false,
            cache_bytes: None,
        }
    }
}

impl LoadOptions {
    /// Sets the options that `options` names, as the command line's flags are named. A null leaves
    /// its option as it is.
    ///
    /// An unknown name or a wrong value gives [`Error::Field`], and changes nothing.
    ///
    /// ```
    /// use ptero_runner_llama::{LoadOptions, Speculation};
    ///
    /// let given = serde_json::json!({"threads": 2, "speculate": "lookup"});
    /// let mut options = LoadOptions::default();
    /// options.update(given.as_object().unwrap())?;
    /// assert_eq!(options.speculation, Speculation::Lookup);
    /// # Ok::<(), ptero_runner_llama::Error>(())
    /// ```
    pub fn update(&mut self, options: &Map<String, Value>) -> Result<(), Error> {
        let is_given = |name| options.get(name).is_some_and(|it| !it.is_null());
        if is_given("speculate") && is_given("draft") {
            return Err(field("draft", "it cannot be combined with `speculate`"));
        }
        let mut updated = self.clone();
        for (name, value) in options.iter().filter(|(_, value)| !value.is_null()) {
            updated.set(name, value).map_err(|why| field(name, why))?;
        }
        *self = updated;
        Ok(())
    }

    /// Warns of the options that only a language model has a use for, which `work` needs none of.
    pub(crate) fn report_decoder_options(&self, diagnosis: &mut Diagnosis, work: &str) {
        let unused = [
            ("the tokenizer", self.tokenizer.is_some()),
            ("the chat template", self.chat_template.is_some()),
            ("speculation", self.speculation.is_asked_for()),
            (
                "the size of the cache of prompts",
                self.cache_bytes.is_some(),
            ),
        ];
        for (option, _) in unused.into_iter().filter(|&(_, is_given)| is_given) {
            let cause = format!("{option} has no effect on {work}");
            diagnosis.report(Severity::Warning, "options", cause, "leave it out");
        }
    }

    fn set(&mut self, name: &str, value: &Value) -> Result<(), String> {
        match name {
            "tokenizer" => self.tokenizer = Some(read(value)?),
            "data" if value.is_string() => self.data = vec![read(value)?],
            "data" => self.data = read(value)?,
            "threads" => self.threads = Some(read(value)?),
            "qnn_sdk" => self.qnn_sdk = Some(read(value)?),
            "performance" => self.performance = Some(read::<&str>(value)?.parse()?),
            "speculate" if value == "auto" => self.speculation = Speculation::Auto,
            "speculate" if value == "off" => self.speculation = Speculation::Off,
            "speculate" if value == "lookup" => self.speculation = Speculation::Lookup,
            "speculate" => return Err("expected `auto`, `off` or `lookup`".into()),
            "draft" => self.speculation = Speculation::Draft(read(value)?),
            "cache_bytes" => self.cache_bytes = Some(read(value)?),
            _ => return Err("ptero has no such option; leave it out".into()),
        }
        Ok(())
    }
}
