//! Runs every method on Qualcomm's emulator, which keeps the twin honest.

use ptero_problem::problem;

use super::{Subject, layer_outputs, recompile};
use crate::error::Error;
use crate::kind::{Case, Rows};
use crate::quality::{self, Comparison};
use crate::report::Report;
use crate::twin::Lowered;
use crate::worker::{Emulator, PROGRAM_FILE};

/// Runs `cases` on the `exported` binaries, or else on a second compile, and puts the figures and
/// any failure into the report. `goes_on` hears the share that is done, and can end the work.
pub(super) fn check(
    subject: Subject,
    exported: Option<&Lowered>,
    cases: &[Case],
    report: &mut Report,
    goes_on: impl Fn(f64) -> bool,
) -> Result<(), Error> {
    let Subject { kind, context, .. } = subject;
    let has_twin = context.plan.recipe.quantization().is_some();
    let folder = context.folder("emulator")?;
    let program = folder.join(PROGRAM_FILE);
    if let Some(exported) = exported {
        exported.write_alone(&program, |method, it| kind.add_metadata(method, it))?;
    }
    report.emulator_ran = Some(match exported {
        Some(_) => "the exported binaries".into(),
        None => "a second compile of each method, without shared weights".into(),
    });
    let mut all = Comparison::new(report.measure);
    let mut by_position = Vec::new();
    let mut suspect = None;
    for (index, method) in subject.methods.iter().enumerate() {
        let name = method.graph().name();
        let (name_there, part) = match exported {
            Some(_) => (name, String::new()),
            None => recompile::write_share(subject, index, &program)?,
        };
        let emulator = Emulator {
            worker: &subject.npu.worker,
            folder: &folder,
            graph: method.graph(),
            name: name_there,
        };
        let mut own = Comparison::new(report.measure);
        let mut positions = Vec::new();
        for case in cases.iter().filter(|it| it.method == name) {
            let rows = run(subject, case, &emulator, report)?;
            let found = Comparison::of(report.measure, case, &rows);
            for failure in found.failures(case, context.options, report) {
                suspect.get_or_insert((method, case));
                report.fail(failure);
            }
            case.calls.report(&rows, report);
            own.merge(&found);
            positions.extend(case.position.map(|it| it.to_string()));
            by_position.push((case.position.unwrap_or(0), found.from_float));
        }
        if own.from_float.rows() == 0 {
            return Err(Error::Mismatch(problem!(
                "the quality check has no case for the method `{name}`"
            )));
        }
        let start = match positions.join(" and ") {
            none if none.is_empty() => none,
            positions => format!(", after {positions} cached tokens"),
        };
        let checked = format!("{name} on Qualcomm's emulator{start}{part}");
        report.checked.push(checked);
        let figure = own.nearest(has_twin).mean();
        report.checked_methods.insert(name.into(), figure);
        all.merge(&own);
        if !goes_on((index + 1) as f64 / subject.methods.len() as f64) {
            return Ok(());
        }
    }
    std::fs::remove_file(&program).map_err(Error::io("remove", &program))?;

    all.record(has_twin, context.options, report);
    if !has_twin {
        quality::record(&by_position, context.options, report);
        return Ok(());
    }
    let first = &subject.methods[0];
    let asked = cases.iter().find(|it| it.method == first.graph().name());
    let asked = asked.filter(|_| context.options.dump_layers.is_some());
    if let Some((method, case)) = suspect.or(asked.map(|case| (first, case))) {
        report.layer_differences = layer_outputs::compare(subject, method, case)?;
    }
    Ok(())
}

/// One row can be far off by chance, so a case that seems to fail gets all its calls.
fn run(subject: Subject, case: &Case, emulator: &Emulator, report: &Report) -> Result<Rows, Error> {
    let rows = case.calls.run(emulator)?;
    let found = Comparison::of(report.measure, case, &rows);
    if found
        .failures(case, subject.context.options, report)
        .is_empty()
    {
        return Ok(rows);
    }
    Ok(case.calls.run_all(emulator)?.unwrap_or(rows))
}
