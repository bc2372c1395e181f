//! The statistics that ExecuTorch's runners report, in their form.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde_json::{Map, Value};

use crate::Stats;

/// The figures of one answer.
pub(super) struct Observation {
    pub load_start: SystemTime,
    pub load_end: SystemTime,
    /// Before the prompt was tokenized.
    pub start: SystemTime,
    pub end: SystemTime,
    pub generated_tokens: usize,
    pub stats: Stats,
}

impl Observation {
    /// The line that scripts look for on stdout.
    pub fn line(&self) -> String {
        let stats = &self.stats;
        let unix = |time: SystemTime| millis(time.duration_since(UNIX_EPOCH).unwrap_or_default());
        let prompt_end = self.end - stats.decode;
        let prefill = prompt_end.duration_since(self.start).unwrap_or_default();
        let mut fields = Map::new();
        for (key, tokens, time) in [
            ("prefill_token_per_sec", self.prompt_tokens(), prefill),
            ("decode_token_per_sec", stats.decode_steps, stats.decode),
        ] {
            if !time.is_zero() {
                fields.insert(key.into(), (tokens as f64 / time.as_secs_f64()).into());
            }
        }
        let in_model = (stats.prefill + stats.decode).saturating_sub(stats.sampling);
        let counts = [
            ("prompt_tokens", self.prompt_tokens() as u64),
            ("generated_tokens", self.generated_tokens as u64),
            ("model_load_start_ms", unix(self.load_start)),
            ("model_load_end_ms", unix(self.load_end)),
            ("inference_start_ms", unix(self.start)),
            ("inference_end_ms", unix(self.end)),
            ("model_execution_start_ms", unix(prompt_end - stats.prefill)),
            ("model_execution_end_ms", unix(self.end)),
            ("prompt_eval_end_ms", unix(prompt_end)),
            ("first_token_ms", unix(prompt_end)),
            ("aggregate_sampling_time_ms", millis(stats.sampling)),
            ("aggregate_model_execution_time_ms", millis(in_model)),
            ("SCALING_FACTOR_UNITS_PER_SECOND", 1000),
        ];
        fields.extend(counts.map(|(key, count)| (key.into(), count.into())));
        format!("PyTorchObserver {}\n", Value::Object(fields))
    }

    /// The figure for `--performance_output_path`, which counts the prompt's time too.
    pub fn tokens_per_s(&self) -> f64 {
        let tokens = match self.generated_tokens {
            0 => self.prompt_tokens(),
            generated => generated,
        };
        let time = self.end.duration_since(self.start).unwrap_or_default();
        tokens as f64 / time.as_secs_f64().max(1e-6)
    }

    fn prompt_tokens(&self) -> usize {
        self.stats.prompt_tokens - self.stats.reused_tokens
    }
}

fn millis(time: Duration) -> u64 {
    time.as_millis() as u64
}
