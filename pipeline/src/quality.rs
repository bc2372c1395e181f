//! Holds the measured figures against the limits, and puts both into the report.

use crate::kind::{Case, Rows};
use crate::measure::{Limit, Measure, Tally};
use crate::options::Options;
use crate::report::{Failure, Report};

/// Records how far the quantized network is from the float one. The limit applies to the worst of
/// the `ranges` of positions, and to the worst of the kinds of text that `report` has.
pub(crate) fn record(ranges: &[(usize, Tally)], options: &Options, report: &mut Report) {
    let limit = options.float_limit(report.measure);
    let mut all = Tally::new(report.measure);
    ranges.iter().for_each(|(_, tally)| all.merge(tally));
    match report.measure {
        Measure::Kl => {
            let found = all.evaluation();
            report.kl = found.kl;
            report.top1 = found.top1;
            report.tokens = found.tokens;
            report.perplexity = found.perplexity;
            report.float_perplexity = found.float_perplexity;
            let by_position = ranges.iter().map(|(start, tally)| (*start, tally.mean()));
            report.kl_by_position = by_position.collect();
        }
        Measure::Cosine => {
            report.cosine = Some(all.mean());
            report.lowest_cosine = Some(all.worst());
        }
    }
    let distances = ranges.iter().map(|(start, it)| (start, it.distance()));
    let worst = distances.max_by(|a, b| a.1.total_cmp(&b.1));
    if let Some((start, distance)) = worst.filter(|it| limit.is_exceeded_by(it.1)) {
        let place = match ranges.len() {
            1 => String::new(),
            _ => format!(" in the range from position {start}"),
        };
        let excess = excess(limit, "the float model", distance, &place);
        report.fail(Failure::new(limit, distance, format!("its {excess}")));
    }
    if let Some(&(name, kl)) = report.texts_by_kl().first() {
        let name = name.to_owned();
        // The first range's text is one of the kinds, and is not blamed twice.
        let is_news = worst.is_none_or(|(_, distance)| kl > distance || kl.is_nan());
        if is_news && limit.is_exceeded_by(kl) {
            let excess = excess(limit, "the float model", kl, &format!(" on {name} text"));
            report.fail(Failure::new(limit, kl, format!("its {excess}")));
        }
        report.worst_text = Some(name);
    }
}

/// As in "KL from the float model is 0.300, above the limit of 0.25".
fn excess(limit: Limit, reference: &str, distance: f64, place: &str) -> String {
    let found = limit.measure.convert(distance);
    let allowed = limit.figure;
    match limit.measure {
        Measure::Kl => {
            format!("KL from {reference} is {found:.3}{place}, above the limit of {allowed}")
        }
        Measure::Cosine => {
            format!("cosine with {reference} is {found:.4}{place}, below the limit of {allowed}")
        }
    }
}

/// What the emulator's results are held against.
pub(crate) struct Comparison {
    pub from_twin: Tally,
    pub from_float: Tally,
    twin_from_float: Tally,
}

impl Comparison {
    pub fn new(measure: Measure) -> Self {
        Self {
            from_twin: Tally::new(measure),
            from_float: Tally::new(measure),
            twin_from_float: Tally::new(measure),
        }
    }

    /// `rows` are the emulator's first results for `case`.
    pub fn of(measure: Measure, case: &Case, rows: &Rows) -> Self {
        let mut found = Self::new(measure);
        for (index, (row, float)) in rows.iter().zip(&case.float).enumerate() {
            let label = case.labels.get(index).copied();
            found.from_float.add(float, row, label);
            if let Some(twin) = case.twin.get(index) {
                found.from_twin.add(twin, row, label);
                found.twin_from_float.add(float, twin, label);
            }
        }
        found
    }

    pub fn merge(&mut self, other: &Self) {
        self.from_twin.merge(&other.from_twin);
        self.from_float.merge(&other.from_float);
        self.twin_from_float.merge(&other.twin_from_float);
    }

    /// Why this comparison on `case` fails the quality check, if it does.
    pub fn failures(&self, case: &Case, options: &Options, report: &Report) -> Vec<Failure> {
        let place = match case.position {
            Some(position) => format!("in {} from position {position}", case.method),
            None => format!("in {}", case.method),
        };
        let mut failures = Vec::new();
        let limit = options.emulator_limit(report.measure);
        let apart = self.from_twin.distance();
        if limit.is_exceeded_by(apart) {
            let allowed = limit.figure;
            let finding = match limit.measure {
                Measure::Kl => format!(
                    "the twin and Qualcomm's emulator are KL {apart:.3} apart, above {allowed}"
                ),
                Measure::Cosine => {
                    format!("the emulator's {}", excess(limit, "the twin", apart, ""))
                }
            };
            let sentence =
                format!("{place}, {finding}, so the twin does not show what the phone will say");
            failures.push(Failure::new(limit, apart, sentence));
        }
        // These few rows may be hard ones, which the twin's distance on them shows.
        let limit = options.float_limit(report.measure);
        let measured = self.from_float.distance();
        let adjusted = measured.min(report.distance() + measured - self.twin_from_float.distance());
        if limit.is_exceeded_by(adjusted) && !case.twin.is_empty() {
            let excess = excess(limit, "the float model", measured, "");
            let sentence = format!("{place}, the emulator's {excess}");
            failures.push(Failure::new(limit, adjusted, sentence));
        }
        failures
    }

    /// Records the figures of all cases together.
    pub fn record(&self, has_twin: bool, options: &Options, report: &mut Report) {
        let limit = options.emulator_limit(report.measure).figure;
        let limit = Some(limit).filter(|it| has_twin && it.is_finite());
        let from_twin = has_twin.then(|| self.from_twin.mean());
        match report.measure {
            Measure::Kl => {
                report.emulator_kl = from_twin;
                report.emulator_float_kl = Some(self.from_float.mean());
                report.emulator_top1 = Some(self.nearest(has_twin).evaluation().top1);
                report.emulator_tokens = self.from_float.rows();
                report.max_emulator_kl = limit;
            }
            Measure::Cosine => {
                report.emulator_cosine = from_twin;
                report.emulator_float_cosine = Some(self.from_float.mean());
                report.min_emulator_cosine = limit;
            }
        }
    }

    /// The tally against the twin, or against the float network where there is no twin.
    pub fn nearest(&self, has_twin: bool) -> &Tally {
        match has_twin {
            true => &self.from_twin,
            false => &self.from_float,
        }
    }
}
