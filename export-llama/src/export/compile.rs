//! Compiles the methods, and has the emulator check them: afterwards, or on another core meanwhile.

use std::panic::resume_unwind;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use ptero_exir::Graph;

use super::emulator::{self, Check, Subject};
use super::journal::{Journal, Stage};
use super::npu::{self, Lowered};
use super::samples::Answer;
use super::{program, speed};
use crate::{Error, Report};

/// Gives the program of `subject`, whose methods are shapes of `graph`. The compiler's counts and
/// the emulator's verdict go into the report.
pub(super) fn and_check(
    subject: &Subject,
    graph: &Graph,
    checks: &[Check],
    answer: Option<&Answer>,
    report: &mut Report,
    journal: &Journal,
) -> Result<Lowered, Error> {
    let (npu, lengths) = (subject.npu, subject.target.lengths);
    let compile = || {
        journal.run(Stage::Compile, || {
            let progress = |done| journal.progress(done);
            let mut lowered = npu.lower(subject.methods, "shard", subject.scratch, progress)?;
            program::add_metadata(&mut lowered.program, subject.model, lengths, graph);
            Ok::<_, Error>(lowered)
        })
    };
    let lowered = if npu.checks_meanwhile {
        let has_failed = AtomicBool::new(false);
        thread::scope(|scope| {
            let goes_on = |_| !has_failed.load(Ordering::Relaxed);
            let report = &mut *report;
            let checking = scope
                .spawn(move || emulator::judge(subject, None, checks, answer, report, goes_on));
            let lowered = compile().inspect_err(|_| has_failed.store(true, Ordering::Relaxed))?;
            let wait = || checking.join().unwrap_or_else(|it| resume_unwind(it));
            journal.run(Stage::Emulate, wait).map(|()| lowered)
        })?
    } else {
        let lowered = compile()?;
        let exported = Some(&lowered).filter(|_| !npu.options.share_weights);
        journal.run(Stage::Emulate, || {
            emulator::judge(subject, exported, checks, answer, report, |done| {
                journal.progress(done);
                true
            })
        })?;
        lowered
    };
    npu::warn_of_large_shards(&lowered, journal);
    report.add_npu(&lowered.shards, lowered.peak_memory);
    speed::add_estimate(report, npu, lengths, &lowered.shards);
    speed::warn_of_spills(report, npu.options.soc, journal);
    Ok(lowered)
}
