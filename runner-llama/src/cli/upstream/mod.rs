//! Runs a command that was written for ExecuTorch's `llama_main` or `qnn_llama_runner`.

mod flags;
mod observer;
mod transcript;

use std::num::NonZeroUsize;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::time::SystemTime;

use ptero_tokenizer::ChatConfig;

use super::args::BackendArgs;
use super::console::{self, Stream};
use super::output::{self, Kind};
use super::{Failure, conclude};
use crate::{Generation, LoadOptions, Logits, Model, Prompt, Sampler, Stop};
pub use flags::UpstreamFlags;
use observer::Observation;
use transcript::{Transcript, Turn};

const DEFAULT_SEQ_LEN: i64 = 128;

impl UpstreamFlags {
    /// Runs the command and prints its failure, if any. Call it within
    /// [`supervise`](super::supervisor::supervise).
    pub fn run(self) -> ExitCode {
        conclude(self.execute())
    }

    fn execute(&self) -> Result<(), Failure> {
        self.check()?;
        let qnn = self.is_qnn_runner();
        let or = |path: &Option<PathBuf>, default: &str| path.clone().unwrap_or(default.into());
        let model_path = or(
            &self.model_path,
            if qnn {
                "kv_llama_qnn.pte"
            } else {
                "llama2.pte"
            },
        );
        let text_path = or(&self.output_path, "outputs.txt");
        let speed_path = or(&self.performance_output_path, "inference_speed.txt");
        let options = self.load_options(&model_path)?;
        if qnn {
            let inputs = [
                Some(&model_path),
                options.tokenizer.as_ref(),
                self.prompt_file.as_ref(),
                self.tokenized_prompt.as_ref(),
            ];
            let inputs = inputs.into_iter().flatten().map(PathBuf::as_path);
            self.check_outputs(inputs.collect(), &text_path, &speed_path)?;
        }
        let generation = self.generation()?;
        let turns = Turn::all(self)?;
        let threads = self.cpu_threads.and_then(|it| usize::try_from(it).ok());
        let backend = BackendArgs {
            threads: threads.and_then(NonZeroUsize::new),
            data: self.data_paths(),
            verbose: self.verbose,
            ..BackendArgs::default()
        };

        let load_start = SystemTime::now();
        backend.with_model(&model_path, options, |model| {
            let loading = (load_start, SystemTime::now());
            (model.decoder_mut()).set_decode_only(self.eval_mode == Some(0));
            let blank = Transcript::new(self, model, &turns)?;
            if self.warmup == Some(true) {
                let ids = blank.clone().ask(model, &turns[0])?;
                let generation = self.limited(&generation, ids.len())?;
                model.generate(
                    Prompt::Ids(&ids),
                    &generation,
                    |_| ControlFlow::Continue(()),
                )?;
            }
            let (mut text, mut speed) = (String::new(), 0.0);
            for _ in 0..self.num_iters.unwrap_or(1) {
                model.decoder_mut().reset();
                let mut transcript = blank.clone();
                for turn in &turns {
                    speed = self.answer(model, &mut transcript, turn, &generation, loading)?;
                }
                text += &transcript.text(model);
            }
            if qnn {
                output::write(&text_path, text.as_bytes())?;
                output::write(&speed_path, speed.to_string().as_bytes())?;
            }
            (self.dump_logits_path.as_ref()).map_or(Ok(()), |path| dump_logits(model, path))
        })
    }

    /// Refuses outputs that would replace one of the files in `used`, each other, or a file that no
    /// run wrote.
    fn check_outputs<'a>(
        &'a self,
        mut used: Vec<&'a Path>,
        text_path: &'a Path,
        speed_path: &'a Path,
    ) -> Result<(), Failure> {
        let outputs = [
            ("--output_path", Some(text_path), Kind::Transcript),
            ("--performance_output_path", Some(speed_path), Kind::Speed),
            (
                "--dump_logits_path",
                self.dump_logits_path.as_deref(),
                Kind::Logits,
            ),
        ];
        for (flag, path, kind) in outputs {
            if let Some(path) = path {
                output::check(flag, path, kind, used.iter().copied())?;
                used.push(path);
            }
        }
        // Any text could be a transcript, but a run leaves its speed too.
        let has_text = text_path.metadata().is_ok_and(|it| it.len() > 0);
        if self.output_path.is_none() && has_text && !Kind::Speed.describes(speed_path) {
            return Err(Failure::usage(format!(
                "{} does not seem to be from an earlier run; name it, or another file, with \
                 --output_path",
                text_path.display()
            )));
        }
        Ok(())
    }

    /// Prints one turn's answer and statistics, and returns its tokens per second.
    fn answer(
        &self,
        model: &mut Model,
        transcript: &mut Transcript,
        turn: &Turn,
        generation: &Generation,
        (load_start, load_end): (SystemTime, SystemTime),
    ) -> Result<f64, Failure> {
        let start = SystemTime::now();
        let ids = transcript.ask(model, turn)?;
        let generation = self.limited(generation, ids.len())?;
        let mut stream = Stream::new(model.tokenizer().is_none());
        if let Some(echo) = transcript.echo(turn) {
            let _ = stream.push(crate::Token {
                id: 0,
                text: echo,
                reasoning: "",
                logprobs: None,
            });
        }
        let answer = model.generate(Prompt::Ids(&ids), &generation, |token| stream.push(token));
        let end = SystemTime::now();
        stream.finish()?;
        let answer = answer?;
        let chose_limit = self.seq_len.is_some() || self.max_new_tokens > Some(0);
        match answer.stop {
            Stop::ContextFull => console::note("the answer ends here because the context is full"),
            Stop::MaxNewTokens if !chose_limit => console::note(format_args!(
                "the answer was cut at the default --seq_len of {DEFAULT_SEQ_LEN}"
            )),
            _ => {}
        }
        transcript.record(&answer);
        let observation = Observation {
            load_start,
            load_end,
            start,
            end,
            generated_tokens: if self.is_qnn_runner() {
                answer.stats.decode_steps
            } else {
                answer.token_ids.len()
            },
            stats: answer.stats,
        };
        console::print(observation.line())?;
        Ok(observation.tokens_per_s())
    }

    fn load_options(&self, model_path: &Path) -> Result<LoadOptions, Failure> {
        let template = self
            .decoder_model_version
            .as_deref()
            .map(ChatConfig::builtin);
        let default_tokenizer = || {
            let program = crate::inspect::open(model_path).ok()?;
            let lacks_one = program.named_data(crate::Manifest::TOKENIZER_KEY).is_none();
            Some(PathBuf::from("tokenizer.bin")).filter(|path| lacks_one && path.is_file())
        };
        Ok(LoadOptions {
            tokenizer: self.tokenizer_path.clone().or_else(default_tokenizer),
            chat_template: template.transpose().map_err(Failure::usage)?.flatten(),
            cache_bytes: Some(0),
            shared_buffers: self.shared_buffer.unwrap_or(true),
            ..LoadOptions::default()
        })
    }

    fn generation(&self) -> Result<Generation, Failure> {
        let mut generation = Generation {
            ignore_stop: self.ignore_eos == Some(true),
            ..Generation::default()
        };
        let default = if self.is_qnn_runner() { 0.0 } else { 0.8 };
        generation.sampling.temperature = self.temperature.unwrap_or(default);
        generation.sampling.top_p = 0.9;
        Sampler::new(generation.sampling)?;
        Ok(generation)
    }

    /// Applies `--max_new_tokens`, else `--seq_len`. A value below 1 sets no limit.
    fn limited(&self, generation: &Generation, prompt: usize) -> Result<Generation, Failure> {
        let positive = |value: i64| usize::try_from(value).ok().filter(|&value| value > 0);
        let seq_len = positive(self.seq_len.unwrap_or(DEFAULT_SEQ_LEN));
        let max_new_tokens = match (self.max_new_tokens.and_then(positive), seq_len) {
            (None, Some(seq_len)) if prompt >= seq_len => {
                return Err(Failure::failed(format!(
                    "the prompt has {prompt} tokens, and --seq_len {seq_len} counts them; raise it"
                )));
            }
            (None, Some(seq_len)) => Some(seq_len - prompt),
            (limit, _) => limit,
        };
        Ok(Generation {
            max_new_tokens,
            ..generation.clone()
        })
    }
}

/// Runs the model's tokens again, and writes the logits that follow each.
fn dump_logits(model: &mut Model, path: &Path) -> Result<(), Failure> {
    let decoder = model.decoder_mut();
    let (tokens, mut bytes) = (decoder.tokens().to_vec(), Vec::new());
    decoder.reset();
    decoder.feed_each(&tokens, |_, logits| {
        bytes.extend_from_slice(match logits {
            Logits::Codes { codes, .. } => bytemuck::cast_slice(codes),
            Logits::Float(values) => bytemuck::cast_slice(values),
        });
    })?;
    output::write(path, &bytes)
}
