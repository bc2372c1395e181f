//! The report as one page that loads nothing and runs no script.

use minijinja::{Environment, Value, context};
use ptero_backend_qnn::Soc;
use ptero_runner_llama::EncoderTask;

use super::Report;
use crate::choices::Backend;
use crate::event::size_text;
use crate::measure::{DEFAULT_MAX_KL, Measure};

/// Words for a KL from the float model, each with the nats up to which it holds. They are a rule of
/// thumb: 8-bit exports lie in the first band, and 4-bit ones mostly in the second.
const BANDS: [(f64, &str); 4] = [
    (0.02, "almost no loss"),
    (0.15, "small loss"),
    (DEFAULT_MAX_KL, "clear loss"),
    (1.0, "damaged"),
];

/// Whether `text` is a page that [`Report::to_html`] gave, in any release.
pub(crate) fn is_report_page(text: &str) -> bool {
    text.contains(": export report</title>") && text.contains("ptero ")
}

impl Report {
    /// The text of `X.report.html`.
    pub fn to_html(&self) -> String {
        let worst = self.worst_kl();
        let band = BANDS
            .iter()
            .position(|band| worst <= band.0)
            .unwrap_or(BANDS.len() - 1);
        let low = band.checked_sub(1).map_or(0.0, |it| BANDS[it].0);
        let within = ((worst - low) / (BANDS[band].0 - low)).min(1.0);
        let program = self
            .program
            .as_ref()
            .and_then(|it| self.files.get_key_value(it));
        let starts = || self.kl_by_position.keys().copied();
        let ends = starts().skip(1).chain([self.context]);
        let ranges = self.kl_by_position.iter().zip(ends);
        let chips = self.loads_on.iter().filter_map(|it| Soc::named(it).ok());
        let page = context! {
            chips => Vec::from_iter(chips.map(|it| it.with_marketing_name())),
            report => self,
            facts => self.facts(),
            has_text => self.measure == Measure::Kl,
            worst,
            texts => self.texts_by_kl(),
            band,
            bands => BANDS,
            marker_percent => 100.0 * (band as f64 + within) / BANDS.len() as f64,
            size => program.map(|(_, &bytes)| size_text(bytes)),
            memory => self.device_memory_bytes.map(size_text),
            runtime => self.oldest_runtime().map(|version| version.to_string()),
            culprit => self.culprit(),
            limits => self.limits_that_accept(),
            wider_recipe => (!self.is_emulator_at_fault()).then(|| self.wider_recipe()),
            command => program.map(|(name, _)| self.next_command(name)),
            ranges => ranges.map(|((start, kl), end)| context! { start, end, kl }).collect::<Value>(),
        };
        let mut pages = Environment::new();
        pages.add_filter("fixed", |value: f64, digits: usize| {
            format!("{value:.digits$}")
        });
        // The name's ending has every value escaped.
        let rendered = pages.render_named_str("report.html", include_str!("page.html"), page);
        rendered.expect("the template is ours and the values are plain")
    }

    fn next_command(&self, file: &str) -> String {
        let is_plain = |it: char| it.is_ascii_alphanumeric() || "._-".contains(it);
        let file = match file.chars().all(is_plain) && !file.starts_with('-') {
            true => file.to_owned(),
            false => format!("'./{}'", file.replace('\'', r"'\''")),
        };
        let task = self.encoder.as_ref().map(|it| it.config.task);
        match self.backend {
            Backend::Cpu if task == Some(EncoderTask::Embed) => {
                format!("ptero embed {file} --text Hello")
            }
            Backend::Cpu if task == Some(EncoderTask::Rerank) => {
                format!("ptero rerank {file} --query Hello --text Hi")
            }
            _ if task.is_none() && self.measure != Measure::Kl => {
                format!("ptero call {file} --input x.npy --output results")
            }
            Backend::Qnn => format!("ptero deploy {file} --runner ptero-run"),
            Backend::Cpu => format!("ptero run {file} --prompt Hello"),
        }
    }
}
