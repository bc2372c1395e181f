//! Turns the compiler's counts of bytes into figures and warnings.

use ptero_backend_qnn::Soc;
use ptero_backend_qnn::export::Compiled;
use ptero_problem::{option, option_set, text};

use super::Subject;
use crate::event::size_text;
use crate::kind::{Traffic, size_options};
use crate::report::Report;

/// The share of a call's traffic above which spills are worth a warning.
const TOLERABLE_SPILLS: f64 = 0.1;

pub(super) fn record(subject: Subject, shards: &[Compiled], report: &mut Report) {
    let moved = |shards: &[Compiled], method: usize| {
        let methods = shards.iter().map(|shard| &shard.methods[method]);
        let bytes = methods.map(|it| Some(it.ddr_read_bytes? + it.ddr_write_bytes?));
        bytes.sum::<Option<u64>>()
    };
    let only_for_results = subject.npu.shards.only_for_results;
    let body = &shards[..shards.len() - only_for_results];
    let traffic = (0..subject.methods.len()).map(|method| {
        Some(Traffic {
            whole: moved(shards, method)?,
            headless: moved(body, method)?,
        })
    });
    if let Some(traffic) = traffic.collect::<Option<Vec<_>>>() {
        if only_for_results > 0 {
            let names = subject.methods.iter().map(|it| it.graph().name().into());
            let bytes = traffic.iter().map(|it| it.whole - it.headless);
            report.head_bytes = names.zip(bytes).collect();
        }
        subject
            .kind
            .estimate_speed(subject.context, &traffic, report);
    }
    warn_of_large_shards(subject, shards);
    warn_of_spills(subject, report);
}

fn warn_of_large_shards(subject: Subject, shards: &[Compiled]) {
    let largest = shards.iter().map(|shard| shard.blob_bytes).max();
    if let Some(largest) = largest.filter(|&bytes| bytes > Soc::RISKY_MAPPING_BYTES) {
        let largest = size_text(largest);
        let risky = size_text(Soc::RISKY_MAPPING_BYTES);
        subject.context.log.warn(text![
            "the largest shard has {largest}, and some devices fail to map more than {risky} at \
             once; if it does not load, export again with more shards (",
            option("shards"),
            ")"
        ]);
    }
}

/// Warns of the method that spends the largest share of its traffic on spills, if that is much.
fn warn_of_spills(subject: Subject, report: &Report) {
    let shares = report.spill_bytes.iter().filter_map(|(name, &spilled)| {
        let moved = report.ddr_read_bytes.get(name)? + report.ddr_write_bytes.get(name)?;
        // What is spilled is written, and read again.
        Some((2.0 * spilled as f64 / moved.max(1) as f64, name, spilled))
    });
    let worst = shares.max_by(|a, b| a.0.total_cmp(&b.0));
    if let Some((share, name, spilled)) = worst.filter(|it| it.0 > TOLERABLE_SPILLS) {
        let soc = subject.npu.options.soc;
        let cause = format!(
            "{name} does not fit the {} MB of on-chip memory of {soc}: it spills {} a call, which is \
             {:.0}% of its traffic",
            soc.vtcm_mb,
            size_text(spilled),
            100.0 * share.min(1.0)
        );
        let smaller = size_options(subject.kind).map(|options| text!["lower ", options, ", or "]);
        subject.context.log.warn(text![
            "{cause}; ",
            smaller.unwrap_or_default(),
            "try ",
            option_set("optimization_level", 3)
        ]);
    }
}
