//! Shows what `--profile` recorded.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;
use std::time::Duration;

use ptero_runtime::{Event, EventKind};
use serde_json::json;

use super::{Failure, console, output};

/// The table lists this many of a method's parts. The trace has them all.
const SLOWEST_PARTS: usize = 20;

pub(super) fn report(events: &[Event], trace_path: &Path) -> Result<(), Failure> {
    console::say(console::printable(&table(events)));
    let spans: Vec<_> = events.iter().map(span).collect();
    let trace = json!({"displayTimeUnit": "ms", "traceEvents": spans});
    output::write(trace_path, trace.to_string().as_bytes())?;
    console::say(format_args!(
        "wrote {}; open it in Perfetto or chrome://tracing",
        trace_path.display()
    ));
    Ok(())
}

fn label(event: &Event) -> String {
    match (event.kind, event.instruction) {
        (EventKind::Load, _) => format!("loading {}", event.name),
        (EventKind::Delegate, Some(position)) => format!("{} at {position}", event.name),
        _ => event.name.clone(),
    }
}

fn span(event: &Event) -> serde_json::Value {
    let micros = |time: Duration| time.as_nanos() as f64 / 1e3;
    json!({
        "name": label(event), "cat": event.method, "ph": "X", "pid": 1, "tid": 1,
        "ts": micros(event.start), "dur": micros(event.duration),
    })
}

fn table(events: &[Event]) -> String {
    let mut methods: BTreeMap<&str, BTreeMap<_, (u32, Duration)>> = BTreeMap::new();
    for event in events {
        let rows = methods.entry(&event.method).or_default();
        let (calls, time) = rows.entry((event.kind, label(event))).or_default();
        (*calls, *time) = (*calls + 1, time.saturating_add(event.duration));
    }
    let mut table = format!("{:>8} {:>12} {:>12}", "calls", "total ms", "mean ms");
    for rows in methods.into_values() {
        let is_part = |kind: EventKind| kind > EventKind::Method;
        let (mut parts, whole): (Vec<_>, Vec<_>) = rows.into_iter().partition(|it| is_part(it.0.0));
        parts.sort_by_key(|&(_, (_, time))| std::cmp::Reverse(time));
        for ((kind, name), (calls, time)) in whole.iter().chain(parts.iter().take(SLOWEST_PARTS)) {
            let indent = match kind {
                EventKind::Load | EventKind::Method => "",
                EventKind::Operator => "    ",
                _ => "  ",
            };
            let total = time.as_secs_f64() * 1e3;
            let mean = total / f64::from(*calls);
            let _ = write!(
                table,
                "\n{calls:>8} {total:>12.3} {mean:>12.3}  {indent}{name}"
            );
        }
    }
    table
}
