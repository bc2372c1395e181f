//! Compiles a network for the NPU, and has Qualcomm's emulator check it.

mod emulator;
mod fallback;
mod layer_outputs;
mod lower;
mod recompile;
mod traffic;

use std::panic::resume_unwind;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use crate::error::Error;
use crate::kind::{Case, Context, Kind};
use crate::log::Stage;
use crate::network::Network;
use crate::plan::Npu;
use crate::report::{CpuNode, Report};
use crate::twin::Lowered;
pub(crate) use recompile::portions;

/// The methods of a network, and what compiles them.
#[derive(Clone, Copy)]
struct Subject<'a> {
    kind: &'a dyn Kind,
    context: Context<'a>,
    npu: &'a Npu,
    methods: &'a [Network],
    on_cpu: &'a [CpuNode],
}

/// Compiles `network`, and runs `cases` on the emulator: afterwards, or on another core meanwhile.
/// The compiler's counts and the emulator's figures go into the report.
pub(crate) fn compile_and_check(
    kind: &dyn Kind,
    context: Context,
    npu: &Npu,
    network: &Network,
    cases: &[Case],
    report: &mut Report,
) -> Result<Lowered, Error> {
    let log = context.log;
    let methods = network.shaped_as(&context.plan.methods.npu)?;
    log.methods("npu", &methods)?;
    let on_cpu = log.time(Stage::Compile, || {
        fallback::refused_nodes(kind, context, npu, &methods)
    })?;
    report.cpu_nodes.clone_from(&on_cpu);
    let subject = Subject {
        kind,
        context,
        npu,
        methods: &methods,
        on_cpu: &on_cpu,
    };
    let compile = || log.run(Stage::Compile, || lower::compile(subject));
    let compiled = if npu.checks_meanwhile {
        let has_failed = AtomicBool::new(false);
        thread::scope(|scope| {
            let goes_on = |_| !has_failed.load(Ordering::Relaxed);
            let report = &mut *report;
            let checking =
                scope.spawn(move || emulator::check(subject, None, cases, report, goes_on));
            let compiled = compile().inspect_err(|_| has_failed.store(true, Ordering::Relaxed))?;
            let wait = || checking.join().unwrap_or_else(|it| resume_unwind(it));
            log.run(Stage::Emulate, wait).map(|()| compiled)
        })?
    } else {
        let compiled = compile()?;
        let exported = Some(&compiled.lowered).filter(|_| !npu.options.share_weights);
        let goes_on = |done| {
            log.progress(done);
            true
        };
        let check = || emulator::check(subject, exported, cases, report, goes_on);
        log.run(Stage::Emulate, check)?;
        compiled
    };
    report.add_npu(&compiled.shards, compiled.peak_memory);
    traffic::record(subject, &compiled.shards, report);
    Ok(compiled.lowered)
}

/// Compiles `network` only for the compiler's counts, which go into the report.
pub(crate) fn count_traffic(
    kind: &dyn Kind,
    context: Context,
    npu: &Npu,
    network: &Network,
    report: &mut Report,
) -> Result<(), Error> {
    let methods = &network.shaped_as(&context.plan.methods.npu)?;
    let subject = Subject {
        kind,
        context,
        npu,
        methods,
        on_cpu: &[],
    };
    let compiled = lower::compile(subject)?;
    report.add_npu(&compiled.shards, compiled.peak_memory);
    traffic::record(subject, &compiled.shards, report);
    Ok(())
}
