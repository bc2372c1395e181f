//! The report in words: the closing summary, and why an export is rejected.

use std::fmt;

use ptero_backend_qnn::{SdkVersion, Soc};
use ptero_problem::{Problem, Text, option, option_set, problem, text};

use super::Report;
use crate::choices::Backend;
use crate::event::size_text;
use crate::measure::Measure;

/// Rounding alone leaves the layers' outputs closer than this share of their size.
const LEAST_DIFFERENCE: f64 = 0.005;

impl Report {
    /// Why the export failed the quality check, where, and what to try.
    pub fn rejection(&self) -> Problem {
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
                match self.first_at_fault().measure {
                    Measure::Kl => " with text like the model's own",
                    Measure::Cosine => " with more samples",
                }
            ],
        };
        problem!(cause; "try ", remedies, "; ", limits, " accepts it as it is")
    }

    /// The first network that exceeded a limit.
    fn first_at_fault(&self) -> &Self {
        let mut networks = self.each_network();
        networks
            .find(|it| !it.needed_limits.is_empty())
            .unwrap_or(self)
    }

    pub(super) fn is_emulator_at_fault(&self) -> bool {
        !self.first_at_fault().layer_differences.is_empty()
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
        let network = self.first_at_fault();
        if self.is_emulator_at_fault() {
            let differences = || network.layer_differences.iter();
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
        let errors = network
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
        let mut limits = Vec::new();
        for network in self.each_network() {
            for (name, &found) in &network.needed_limits {
                let value = match network.measure {
                    Measure::Kl => format!("{:.2}", (found * 1e2).floor() / 1e2 + 0.01),
                    Measure::Cosine => format!("{:.4}", (found * 1e4).floor() / 1e4),
                };
                limits.push((name.as_str(), found, network.measure, value));
            }
        }
        // Of the networks that share an option, the worst decides.
        limits.sort_by(|a, b| {
            a.0.cmp(b.0)
                .then(b.2.convert(b.1).total_cmp(&a.2.convert(a.1)))
        });
        limits.dedup_by_key(|it| it.0);
        limits.into_iter().map(|it| (it.0, it.3)).collect()
    }

    /// A chip that is newer than the compiler needs later libraries than the file does.
    pub(super) fn oldest_runtime(&self) -> Option<SdkVersion> {
        let compiler = SdkVersion::parse(self.sdk_version.as_deref()?)?;
        let soc = Soc::named(self.soc.as_deref()?).ok()?;
        Some(SdkVersion::for_device(soc.arch, Some(compiler)))
    }

    /// What was held against the float network: the twin, or with fp16 the emulator.
    pub(super) fn measured_form(&self) -> &'static str {
        let has_twin = self.emulator_kl.or(self.emulator_cosine).is_some();
        match has_twin || self.emulator_ran.is_none() {
            true => "twin",
            false => "emulator",
        }
    }

    fn cosine_facts(&self) -> Vec<(&'static str, String)> {
        let mut facts = Vec::new();
        if let Some((mean, lowest)) = self.cosine.zip(self.lowest_cosine) {
            let fact =
                format!("cosine {mean:.4} with the float model, and {lowest:.4} at the lowest");
            facts.push((self.measured_form(), fact));
        }
        if let Some((twin, float)) = self.emulator_cosine.zip(self.emulator_float_cosine) {
            let fact =
                format!("cosine {twin:.4} with the twin, and {float:.4} with the float model");
            facts.push(("emulator", fact));
        }
        facts
    }

    /// The main figures, each with its label.
    pub(super) fn facts(&self) -> Vec<(&'static str, String)> {
        let mut facts = Vec::new();
        let mut add = |label, fact: String| facts.push((label, fact));
        let soc = self.soc.as_deref().filter(|_| self.backend == Backend::Qnn);
        let model = format!("{} for {}", self.model, soc.unwrap_or("the CPU"));
        match self.measure {
            Measure::Kl => add("model", format!("{model}, context {}", self.context)),
            Measure::Cosine => add("model", model),
        }
        if let [shorter @ .., _] = &self.contexts[..]
            && !shorter.is_empty()
        {
            add(
                "lengths",
                format!("also {shorter:?}, for as long as the text fits"),
            );
        }
        for (label, fact) in self.encoder.iter().flat_map(|it| it.facts()) {
            add(label, fact);
        }
        if let Some(dialect) = &self.dialect {
            add(
                "tools",
                dialect.to_string().replace(char::is_control, "\u{FFFD}"),
            );
        }
        let recipe = &self.recipe;
        let bits = self.bits_per_weight;
        add("recipe", format!("{recipe}, {bits:.2} bits a weight"));
        if let Some((bits, bytes)) = self.file_bits_per_weight.zip(self.weight_bytes) {
            let read = size_text(bytes);
            let fact = match self.measure {
                Measure::Kl => {
                    format!("{bits:.2} bits with the head and the table; a token reads {read}")
                }
                Measure::Cosine => format!("{bits:.2} bits in all; a call reads {read}"),
            };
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
        for network in self.each_network() {
            if !self.other_networks.is_empty() {
                add("network", network.network.clone());
            }
            let (name, losses) = match network.measure {
                Measure::Kl => ("KL", network.kl_facts()),
                Measure::Cosine => ("cosine", network.cosine_facts()),
            };
            network
                .call_facts()
                .chain(losses)
                .for_each(|(label, fact)| add(label, fact));
            let methods = network.checked_methods.iter();
            let methods = methods.map(|(method, figure)| format!("{method} {figure:.4}"));
            if let Some(methods) = list(methods.collect()) {
                add("methods", format!("{name} {methods}"));
            }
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
        for (method, &bytes) in self.each_network().flat_map(|it| &it.ddr_read_bytes) {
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
        if self.measure != Measure::Kl {
            return Ok(());
        }
        // Quoted, so that a model cannot send control codes to the terminal.
        writeln!(f, "{:9} {}", "question", self.sample_prompt)?;
        writeln!(f, "{:9} {:?}", "answer", self.sample)?;
        writeln!(f, "{:9} {:?}", "float", self.float_sample)
    }
}
