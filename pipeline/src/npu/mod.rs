//! Compiles a network for the NPU, and has Qualcomm's emulator check it.

mod emulator;
mod fallback;
mod layer_outputs;
mod lower;
mod recompile;
mod traffic;

use std::panic::resume_unwind;
use std::thread;

use crate::error::Error;
use crate::kind::{Case, Context, Kind};
use crate::log::Stage;
use crate::network::Network;
use crate::plan::Npu;
use crate::report::{CpuNode, Report};
use crate::twin::Lowered;
use emulator::Checks;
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

/// Compiles `network`, and runs `cases` on the emulator: afterwards, and perhaps on another core meanwhile.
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
    let check = |checks: &Checks| checks.work("main", |done| log.progress(done));
    let compiled = if npu.checks_meanwhile {
        let checks = Checks::new(subject, None, cases, report);
        let compiled = thread::scope(|scope| {
            let meanwhile = scope.spawn(|| checks.work("meanwhile", |_| {}));
            let compiled = compile().inspect_err(|_| checks.give_up())?;
            let join = || meanwhile.join().unwrap_or_else(|it| resume_unwind(it));
            log.run(Stage::Emulate, || check(&checks).and(join()))
                .map(|()| compiled)
        })?;
        checks.record()?;
        compiled
    } else {
        let compiled = compile()?;
        let exported = Some(&compiled.lowered).filter(|_| !npu.options.share_weights);
        let checks = Checks::new(subject, exported, cases, report);
        log.run(Stage::Emulate, || {
            check(&checks).and_then(|()| checks.record())
        })?;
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
