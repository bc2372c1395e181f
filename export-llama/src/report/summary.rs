//! The report in words: the closing summary, and why an export is rejected.

use std::fmt;

use ptero_backend_qnn::{SdkVersion, Soc};
use ptero_problem::{Problem, Text, option, option_set, problem, text};

use super::Report;
use crate::{Backend, size_text};

/// Rounding alone leaves the layers' outputs closer than this share of their size.
const LEAST_DIFFERENCE: f64 = 0.005;

impl Report {
    /// Why the export failed the quality check, where, and what to try.
    pub(crate) fn rejection(&self) -> Problem {
        let mut cause = format!("the export is rejected: {}", self.failures.join("; "));
        cause.extend(self.culprit().map(|sentence| format!(".\n{sentence}")));
        let limits = self.limits_that_accept().into_iter();
        let limits = Text::join(
            limits.map(|(name, value)| option_set(name, value)),
            " with ",
        );
        let remedies = match self.is_emulator_at_fault() {
            true => text![
                option_set("optimization_level", 1),
                " if it was higher, or another SDK"
            ],
            false => text![
                option_set("recipe", self.wider_recipe()),
                ", more bits for single layers (`ptero recipe` prints a file to edit), or ",
                option("calibration"),
                " with text like the model's own"
            ],
        };
        problem!(cause; "try ", remedies, "; ", limits, " accepts it as it is")
    }

    pub(super) fn is_emulator_at_fault(&self) -> bool {
        !self.layer_differences.is_empty()
    }

    pub(super) fn wider_recipe(&self) -> &'static str {
        if self.recipe == "16a8w" {
            "16a16w"
        } else {
            "16a8w"
        }
    }

    /// The sentence that names the layers to blame.
    pub(super) fn culprit(&self) -> Option<String> {
        if self.is_emulator_at_fault() {
            let differences = || self.layer_differences.iter();
            // A fault lasts through the later layers, while rounding only adds up slowly.
            let largest = differences().map(|it| it.error).fold(0.0, f64::max);
            let first = differences().find(|it| it.error >= LEAST_DIFFERENCE.max(largest / 4.0));
            return Some(match first {
                Some(it) => format!(
                    "The first layer in which the emulator differs from the twin is {}, by {:.1}%.",
                    it.name,
                    100.0 * it.error
                ),
                None => format!(
                    "With the layers' outputs exposed, no layer differs by more than {:.2}%.",
                    100.0 * largest
                ),
            });
        }
        let errors = self
            .layers
            .iter()
            .filter_map(|it| Some((it.error?, &it.name)));
        let mut errors: Vec<_> = errors.collect();
        errors.sort_by(|a, b| b.0.total_cmp(&a.0));
        let worst = errors
            .iter()
            .take(3)
            .map(|(error, name)| format!("{name} ({:.1}%)", 100.0 * error));
        let worst = worst.collect::<Vec<_>>().join(", ");
        (!worst.is_empty()).then(|| format!("The layers that lose the most are {worst}."))
    }

    /// Each option whose limit is exceeded, with a value that is not.
    pub(super) fn limits_that_accept(&self) -> Vec<(&str, String)> {
        let above = |kl: f64| format!("{:.2}", (kl * 100.0).floor() / 100.0 + 0.01);
        let needed = self.needed_limits.iter();
        needed
            .map(|(name, &kl)| (name.as_str(), above(kl)))
            .collect()
    }

    /// A chip that is newer than the compiler needs later libraries than the file does.
    pub(super) fn oldest_runtime(&self) -> Option<SdkVersion> {
        let compiler = SdkVersion::parse(self.sdk_version.as_deref()?)?;
        let soc = Soc::named(self.soc.as_deref()?).ok()?;
        Some(SdkVersion::for_device(soc.arch, Some(compiler)))
    }

    /// The main figures, each with its label.
    pub(super) fn facts(&self) -> Vec<(&'static str, String)> {
        let mut facts = Vec::new();
        let mut add = |label, fact: String| facts.push((label, fact));
        let soc = self.soc.as_deref().filter(|_| self.backend == Backend::Qnn);
        let (model, target, context) = (&self.model, soc.unwrap_or("the CPU"), self.context);
        add("model", format!("{model} for {target}, context {context}"));
        if let [shorter @ .., _] = &self.contexts[..]
            && !shorter.is_empty()
        {
            add(
                "lengths",
                format!("also {shorter:?}, for as long as the text fits"),
            );
        }
        let (recipe, bits) = (&self.recipe, self.bits_per_weight);
        add("recipe", format!("{recipe}, {bits:.2} bits a weight"));
        if let Some((bits, bytes)) = self.file_bits_per_weight.zip(self.weight_bytes) {
            let read = size_text(bytes);
            let fact = format!("{bits:.2} bits with the head and the table; a token reads {read}");
            add("weights", fact);
        }
        for change in &self.recipe_changes {
            add("chip", change.clone());
        }
        let list = |items: Vec<String>| (!items.is_empty()).then(|| items.join(", "));
        let passes = self
            .pass_matches
            .iter()
            .map(|(pass, count)| format!("{pass} {count}"));
        if let Some(passes) = list(passes.collect()) {
            add("matched", passes);
        }
        let has_twin = self.emulator_kl.is_some() || self.emulator_ran.is_none();
        let (kl, top1, tokens) = (self.kl, 100.0 * self.top1, self.tokens);
        let fact = format!(
            "KL {kl:.4} from the float model, top-1 {top1:.1}%, on {tokens} held-out tokens"
        );
        add(if has_twin { "twin" } else { "emulator" }, fact);
        let ranges = self
            .kl_by_position
            .iter()
            .map(|(start, kl)| format!("{kl:.4} from {start}"));
        if let Some(ranges) = list(ranges.collect()) {
            add("position", format!("KL {ranges}"));
        }
        if let (Some(kl), Some(top1), Some(float_kl)) =
            (self.emulator_kl, self.emulator_top1, self.emulator_float_kl)
        {
            let (top1, tokens) = (100.0 * top1, self.emulator_tokens);
            let fact = format!(
                "KL {kl:.4} from the twin, top-1 {top1:.1}%, KL {float_kl:.4} from the float model, on {tokens} tokens"
            );
            add("emulator", fact);
        }
        let methods = self
            .checked_methods
            .iter()
            .map(|(name, kl)| format!("{name} {kl:.4}"));
        if let Some(methods) = list(methods.collect()) {
            add("methods", format!("KL {methods}"));
        }
        if let Some(bytes) = &self.emulator_ran {
            add("it ran", bytes.clone());
        }
        if let Some(version) = self.oldest_runtime() {
            add("runtime", format!("a device needs QNN {version} or later"));
        }
        if let Some(bytes) = self.device_memory_bytes {
            add(
                "memory",
                format!("a device needs about {}", size_text(bytes)),
            );
        }
        if let Some(speed) = &self.estimated_speed {
            add("speed", speed.to_string());
        }
        for (method, &bytes) in &self.ddr_read_bytes {
            let size = size_text(bytes);
            add("traffic", format!("{method} reads {size} a call"));
        }
        for (name, &bytes) in &self.files {
            add("wrote", format!("{name}, {}", size_text(bytes)));
        }
        facts
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (label, fact) in self.facts() {
            writeln!(f, "{label:9} {fact}")?;
        }
        // Quoted, so that a model cannot send control codes to the terminal.
        writeln!(f, "{:9} {}", "question", self.sample_prompt)?;
        writeln!(f, "{:9} {:?}", "answer", self.sample)?;
        writeln!(f, "{:9} {:?}", "float", self.float_sample)
    }
}
