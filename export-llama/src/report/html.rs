//! The report as one page that loads nothing and runs no script.

use minijinja::{Environment, context};
use serde::Serialize;

use super::{LayerReport, Report};

/// One bar of a chart.
#[derive(Serialize)]
struct Bar {
    label: String,
    value: String,
    detail: String,
    /// Its length, where the longest has 100.
    percent: f64,
}

impl Report {
    /// The text of `X.report.html`.
    pub fn to_html(&self) -> String {
        let formats = |layer: &LayerReport| {
            let short = |name: &'_ String| name.rsplit('.').next().unwrap_or_default().to_owned();
            let each = layer
                .formats
                .iter()
                .map(|(name, format)| format!("{} {format}", short(name)));
            each.collect::<Vec<_>>().join(", ")
        };
        let errors = self
            .layers
            .iter()
            .filter_map(|it| Some((&it.name, 100.0 * it.error?, String::new())));
        let bits = self
            .layers
            .iter()
            .map(|it| (&it.name, it.bits_per_weight, formats(it)));
        let mut stages: Vec<_> = self
            .stages
            .iter()
            .map(|(name, &seconds)| (name, seconds, String::new()))
            .collect();
        stages.sort_by(|a, b| b.1.total_cmp(&a.1));

        // The name's ending has every value escaped.
        let page = context! {
            report => self,
            facts => self.facts(),
            rejection => (!self.accepted).then(|| self.rejection()),
            errors => bars(errors.collect(), "%"),
            bits => bars(bits.collect(), ""),
            stages => bars(stages, " s"),
        };
        let rendered =
            Environment::new().render_named_str("report.html", include_str!("page.html"), page);
        rendered.expect("the template is ours and the values are plain")
    }
}

fn bars(rows: Vec<(&String, f64, String)>, unit: &str) -> Vec<Bar> {
    let longest = rows
        .iter()
        .map(|row| row.1)
        .fold(f64::MIN_POSITIVE, f64::max);
    let bar = |(label, value, detail): (&String, f64, String)| Bar {
        label: label.clone(),
        value: format!("{value:.2}{unit}"),
        detail,
        percent: (1000.0 * value / longest).round() / 10.0,
    };
    rows.into_iter().map(bar).collect()
}
