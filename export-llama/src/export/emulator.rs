//! Runs every method on Qualcomm's emulator, which keeps the twin honest.
//!
//! A call takes seconds, so the twin fills the cache and the emulator makes only the last calls.

use std::ops::Range;
use std::path::{Path, PathBuf};

use ptero_exir::Graph;
use ptero_runner_llama::Manifest;

use super::npu::{Lowered, Npu};
use super::samples::{self, Answer};
use super::size::Budget;
use super::worker::{Emulation, PROGRAM_FILE};
use super::{Model, Target, layer_outputs, quality, recompile};
use crate::decoder::{self, Shape};
use crate::divergence::Tally;
use crate::report::Failure;
use crate::scratch::Scratch;
use crate::{Error, Report};

const CALLS: Budget = Budget {
    weight_reads: 1e8,
    least: 1,
};
/// Whoever asks for a file for the emulator is prepared to wait this many times as long.
const PATIENCE: f64 = 6.0;
const MOST_WIDE_CALLS: usize = 4;
/// One position can be far off by chance, so no method fails on fewer than these.
const LEAST_POSITIONS: usize = 16;
/// The logits that one check keeps of each model, unless that is under twice the least positions.
const KEPT_LOGITS: usize = 1 << 23;

/// Calls of one method, with what they should give.
pub(super) struct Check {
    pub method: String,
    pub shape: Shape,
    /// The first `cached` of them are in the file `cache`, and the method gets the rest.
    pub tokens: Vec<u32>,
    pub cached: usize,
    pub cache: PathBuf,
    /// The method gets only these, if they leave no doubt.
    first_look: usize,
    /// The number of last positions whose logits are compared.
    kept: usize,
    pub float: Vec<Vec<f32>>,
    /// Empty if there is no twin.
    pub twin: Vec<Vec<f32>>,
}

impl Check {
    pub fn compared(&self) -> Range<usize> {
        self.tokens.len() - self.kept..self.tokens.len()
    }
}

/// Each method at the end of its context, which `text` fills. The method that reads a prompt also
/// starts one, where most of the cache is masked: `text`, or with no twin the sample `answer`.
pub(super) fn plan(
    model: &Model,
    target: &Target,
    text: &[u32],
    answer: Option<&Answer>,
    scratch: &Scratch,
) -> Vec<Check> {
    let patience = if target.options.emulator {
        PATIENCE
    } else {
        1.0
    };
    let affordable = |most| target.size.affordable(CALLS.times(patience), most);
    let most_kept = (KEPT_LOGITS / model.checkpoint.config.vocab_size).max(2 * LEAST_POSITIONS);
    let mut checks: Vec<Check> = Vec::new();
    let mut add = |method: &str, shape, tokens: &[u32], cached, first_look, kept: usize| {
        checks.push(Check {
            method: method.into(),
            shape,
            tokens: tokens.to_vec(),
            cached,
            cache: scratch.path().join(format!("cache{}", checks.len())),
            first_look,
            kept: kept.min(tokens.len() - cached),
            float: Vec::new(),
            twin: Vec::new(),
        });
    };
    let methods = target.lengths.methods();
    let calls = |Shape {
                     tokens: width,
                     past,
                 }| {
        let (enough, room) = (
            LEAST_POSITIONS.div_ceil(width),
            ((past + width) / 4 / width).max(1),
        );
        let first = affordable(enough.max(MOST_WIDE_CALLS)).min(room);
        [first, first.max(enough).min(room)].map(|calls| calls * width)
    };
    for (method, shape) in &methods {
        let (context, [first, all]) = (shape.past + shape.tokens, calls(*shape));
        add(
            method,
            *shape,
            &text[..context],
            context - all,
            first,
            most_kept,
        );
    }
    let widest_shortest = methods
        .iter()
        .min_by_key(|(_, it)| (usize::MAX - it.tokens, it.past));
    let (method, shape) = widest_shortest.expect("a file has a method");
    match answer {
        Some(Answer { tokens, .. }) => add(method, *shape, tokens, 0, tokens.len(), usize::MAX),
        None => {
            let all = LEAST_POSITIONS
                .next_multiple_of(shape.tokens)
                .min(calls(*shape)[1]);
            add(
                method,
                *shape,
                &text[..all],
                0,
                all.min(calls(*shape)[0]),
                most_kept,
            );
        }
    }
    checks.retain(|_| target.npu.is_some());
    checks
}

/// What the emulator's logits are held against.
#[derive(Clone, Default)]
struct Comparison {
    from_twin: Tally,
    from_float: Tally,
    twin_from_float: Tally,
}

impl Comparison {
    fn add(&mut self, check: &Check, rows: &[Vec<f32>]) {
        for ((index, row), position) in rows.iter().enumerate().zip(check.compared()) {
            let (float, next) = (&check.float[index], check.tokens.get(position + 1).copied());
            self.from_float.add(float, row, next);
            if let Some(twin) = check.twin.get(index) {
                self.from_twin.add(twin, row, next);
                self.twin_from_float.add(float, twin, next);
            }
        }
    }

    /// Why `rows` fail the quality check, if they do.
    fn failures(
        check: &Check,
        rows: &[Vec<f32>],
        target: &Target,
        report: &Report,
    ) -> Vec<Failure> {
        let mut found = Self::default();
        found.add(check, rows);
        let [from_twin, from_float, twin_from_float] =
            [found.from_twin, found.from_float, found.twin_from_float].map(|it| it.evaluation().kl);
        let (limit, max_kl) = (target.options.emulator_limit(), target.options.max_kl);
        let place = format!("in {} from position {}", check.method, check.cached);
        let mut failures = Vec::new();
        if from_twin > limit {
            let sentence = format!(
                "{place}, the twin and Qualcomm's emulator are KL {from_twin:.3} apart, above {limit}, \
                 so the twin does not show what the phone will say"
            );
            failures.push(Failure {
                option: "max_emulator_kl",
                kl: from_twin,
                sentence,
            });
        }
        // These few positions may be hard ones, which the twin's KL on them shows.
        let kl = from_float.min(report.kl + from_float - twin_from_float);
        if kl > max_kl && !check.twin.is_empty() {
            let sentence = format!(
                "{place}, the emulator's KL from the float model is {from_float:.3}, above the limit of {max_kl}"
            );
            failures.push(Failure {
                option: "max_kl",
                kl,
                sentence,
            });
        }
        failures
    }
}

/// The methods of an export, and what compiles them.
pub(super) struct Subject<'a> {
    pub model: &'a Model,
    pub target: &'a Target,
    pub npu: &'a Npu,
    pub methods: &'a [Graph],
    pub scratch: &'a Scratch,
}

/// Runs `checks` on the `exported` program, or else on a second compile, and puts the figures and
/// any failure into the report. `goes_on` hears the share that is done, and can end the work.
pub(super) fn judge(
    subject: &Subject,
    exported: Option<&Lowered>,
    checks: &[Check],
    answer: Option<&Answer>,
    report: &mut Report,
    goes_on: impl Fn(f64) -> bool,
) -> Result<(), Error> {
    let (target, folder) = (subject.target, subject.scratch.folder("emulator")?);
    let program = folder.join(PROGRAM_FILE);
    let (mut all, mut by_position, mut suspect) = (Comparison::default(), Vec::new(), None);
    if let Some(exported) = exported {
        // Only a manifest names the methods beyond ExecuTorch's two.
        let mut manifest = Manifest::new("", subject.model.checkpoint.config.vocab_size as u32);
        manifest.methods = subject.methods.iter().map(decoder::roles).collect();
        let mut exported = exported.program.clone();
        exported.add_named_data(Manifest::KEY, manifest.to_bytes());
        exported.write_to_path(&program)?;
        report.emulator_ran = Some("the exported binaries".into());
    } else {
        report.emulator_ran =
            Some("a second compile of each method, without shared weights".into());
    }
    for (index, method) in subject.methods.iter().enumerate() {
        let (name, part) = match exported {
            None => recompile::share_of(subject, index, &program)?,
            Some(_) => (method.name(), String::new()),
        };
        let (mut own, mut caches) = (Comparison::default(), Vec::new());
        for check in checks.iter().filter(|it| it.method == method.name()) {
            let mut rows = run(subject, check, check.first_look, name, &folder)?;
            let whole = check.tokens.len() - check.cached;
            if check.first_look < whole
                && !Comparison::failures(check, &rows, target, report).is_empty()
            {
                rows = run(subject, check, whole, name, &folder)?;
            }
            let failures = Comparison::failures(check, &rows, target, report);
            suspect = suspect.or((!failures.is_empty()).then_some((method, check)));
            failures.into_iter().for_each(|it| report.fail(it));
            caches.push(check.cached.to_string());
            if let Some(answer) = answer.filter(|_| check.cached == 0) {
                report.add_sample(samples::from_rows(&subject.model.language, answer, &rows));
            }
            let mut alone = Comparison::default();
            [&mut all, &mut own, &mut alone]
                .iter_mut()
                .for_each(|it| it.add(check, &rows));
            by_position.push((check.cached, alone.from_float));
        }
        let (name, caches) = (method.name(), caches.join(" and "));
        report.checked.push(format!(
            "{name} on Qualcomm's emulator, after {caches} cached tokens{part}"
        ));
        let own = if answer.is_some() {
            own.from_float
        } else {
            own.from_twin
        };
        report
            .checked_methods
            .insert(method.name().into(), own.evaluation().kl);
        if !goes_on((index + 1) as f64 / subject.methods.len() as f64) {
            return Ok(());
        }
    }
    std::fs::remove_file(&program).map_err(Error::io("remove", &program))?;

    let (from_twin, from_float) = (all.from_twin.evaluation(), all.from_float.evaluation());
    (report.emulator_float_kl, report.emulator_tokens) = (Some(from_float.kl), from_float.tokens);
    if answer.is_some() {
        report.emulator_top1 = Some(from_float.top1);
        quality::record(by_position, target.options.max_kl, report);
        return Ok(());
    }
    (report.emulator_kl, report.emulator_top1) = (Some(from_twin.kl), Some(from_twin.top1));
    report.max_emulator_kl = Some(target.options.emulator_limit()).filter(|it| it.is_finite());
    let asked = target
        .options
        .dump_layers
        .as_ref()
        .map(|_| (&subject.methods[0], &checks[0]));
    if let Some((method, check)) = suspect.or(asked) {
        report.layer_differences = layer_outputs::compare(subject, method, check)?;
    }
    Ok(())
}

/// The logits of the compared positions among the first `count` that `check` feeds.
fn run(
    subject: &Subject,
    check: &Check,
    count: usize,
    method: &str,
    folder: &Path,
) -> Result<Vec<Vec<f32>>, Error> {
    let emulation = Emulation {
        method: method.into(),
        width: check.shape.tokens,
        tokens: check.tokens[..check.cached + count].to_vec(),
        cached: check.cached,
        cache: check.cache.clone(),
        first_kept: check.compared().start,
    };
    let logits = subject.npu.worker.emulate(folder, emulation)?;
    let rows = logits.chunks_exact(subject.model.checkpoint.config.vocab_size);
    Ok(rows.map(<[f32]>::to_vec).collect())
}
