//! Writes an export's files under temporary names, and then puts them in place together.

use std::fs;
use std::path::{Path, PathBuf};

use ptero_runner_llama::{EstimatedSpeed, Manifest, Probe, ProbeCall};
use ptero_runtime::schema::ProgramBuilder;

use crate::error::Error;
use crate::kind::Kind;
use crate::log::{Log, Stage};
use crate::machine::peak_memory;
use crate::measure::Measure;
use crate::network::{Method, Network, working_bytes};
use crate::options::Options;
use crate::outputs::{Outputs, file_name, remove_stale};
use crate::quantize::missed_goal;
use crate::report::Report;
use crate::scratch::Scratch;
use crate::twin::Lowered;
use crate::whole_caches;

/// One network of a program.
pub(crate) struct Finished<'a> {
    pub kind: &'a dyn Kind,
    pub lowered: Lowered,
    pub answers: Answers,
}

/// What `selftest` holds a network against.
#[derive(Default)]
pub(crate) struct Answers {
    /// For a decoder.
    pub probe: Option<Probe>,
    /// For a network that keeps no state.
    pub calls: Vec<ProbeCall>,
}

/// The networks of both programs. Either may have none.
#[derive(Default)]
pub(crate) struct Programs<'a> {
    pub npu: Vec<Finished<'a>>,
    pub twin: Vec<Finished<'a>>,
    /// Whether the emulator can load the NPU's.
    pub suits_emulator: bool,
}

pub(crate) struct Writer<'a> {
    outputs: &'a Outputs,
    scratch: &'a Scratch,
    log: &'a Log<'a>,
    /// Each temporary file with its target.
    pending: Vec<(PathBuf, PathBuf)>,
}

impl<'a> Writer<'a> {
    pub fn new(outputs: &'a Outputs, scratch: &'a Scratch, log: &'a Log<'a>) -> Self {
        Self {
            outputs,
            scratch,
            log,
            pending: Vec::new(),
        }
    }

    /// Writes the reports and, if the export is accepted, the programs.
    pub fn write(
        mut self,
        programs: &Programs,
        options: &Options,
        report: &mut Report,
    ) -> Result<(), Error> {
        if report.accepted {
            self.programs(programs, report)?;
        }
        if let Some(missed) = options.goal.and_then(|goal| missed_goal(goal, report)) {
            self.log.warn(missed);
        }
        report.source_id = Some(self.outputs.origin.source_id());
        report.stages = self.log.seconds();
        report.warnings = self.log.warnings();
        report.peak_memory_bytes = peak_memory();
        let paths = self.outputs.reports(report.accepted);
        for (path, text) in paths.iter().zip([report.to_json(), report.to_html()]) {
            fs::write(self.temporary_for(path), text).map_err(Error::io("write", path))?;
        }

        // An export takes minutes, in which another may have written the same names.
        self.outputs.check()?;
        let stale = self.outputs.stale();
        for (temporary, path) in self.pending.iter().rev() {
            ptero_files::move_into_place(temporary, path).map_err(Error::io("write", path))?;
        }
        if report.accepted {
            remove_stale(&stale, self.log);
        }
        Ok(())
    }

    fn programs(&mut self, programs: &Programs, report: &mut Report) -> Result<(), Error> {
        let outputs = self.outputs;
        let mut for_twin = manifest(report);
        if programs.npu.is_empty() {
            return self.program(&programs.twin, for_twin, &outputs.program, report);
        }
        let mut for_npu = for_twin.clone();
        for_npu.sdk_version = report.sdk_version.clone();
        for_npu.emulator = programs.suits_emulator;
        for_npu.twin = (!programs.twin.is_empty()).then(|| file_name(&outputs.twin));
        for_npu.estimated_speed = report.estimated_speed.as_ref().map(|it| EstimatedSpeed {
            based_on: it.based_on.clone(),
            lengths: it.lengths.clone(),
        });
        self.program(&programs.npu, for_npu, &outputs.program, report)?;
        if outputs.writes_twin {
            for_twin.twin_of = Some(file_name(&outputs.program));
            self.program(&programs.twin, for_twin, &outputs.twin, report)?;
        }
        Ok(())
    }

    fn program(
        &mut self,
        networks: &[Finished],
        mut manifest: Manifest,
        path: &Path,
        report: &mut Report,
    ) -> Result<(), Error> {
        let mut program = ProgramBuilder::new();
        for Finished {
            kind,
            lowered,
            answers,
        } in networks
        {
            lowered.emit_into(&mut program)?;
            kind.add_metadata(&lowered.methods[0], &mut program);
            kind.describe(&mut manifest, &mut program);
            if let Some(probe) = &answers.probe {
                program.add_named_data(Probe::KEY, probe.to_bytes());
            }
        }
        let calls = Vec::from_iter(networks.iter().flat_map(|it| &it.answers.calls));
        ProbeCall::store(&calls, &mut program);
        let mut all_roles = Vec::new();
        for Finished { kind, lowered, .. } in networks {
            for roles in lowered.methods.iter().map(Network::roles) {
                // ExecuTorch's runners know each method only by the name that it has alone.
                let is_known = |it: &Method| it.name_alone == roles.name;
                match lowered.is_for_npu() && kind.methods().npu.iter().any(is_known) {
                    true => all_roles.extend(whole_caches::accept(&mut program, roles)),
                    false => all_roles.push(roles),
                }
            }
        }
        manifest.set_methods(all_roles);
        program.add_named_data(Manifest::KEY, manifest.to_bytes());
        let temporary = self.temporary_for(path);
        let bytes = self
            .log
            .run(Stage::Write, || program.write_to_path(temporary))?;
        report.files.insert(file_name(path), bytes);
        if path == self.outputs.program {
            let spills = report.each_network().map(|it| {
                let bytes = it.shards.iter().map(|shard| shard.spill_fill_bytes);
                bytes.max().unwrap_or(0)
            });
            let working = networks.iter().map(|it| working_bytes(&it.lowered.methods));
            report.device_memory_bytes = Some(bytes + working.chain(spills).sum::<u64>());
            report.program = Some(file_name(path));
        }
        Ok(())
    }

    fn temporary_for(&mut self, path: &Path) -> PathBuf {
        let name = format!("finished{}", self.pending.len());
        let temporary = self.scratch.path().join(name);
        self.pending.push((temporary.clone(), path.to_owned()));
        temporary
    }
}

/// What both programs say of themselves.
fn manifest(report: &Report) -> Manifest {
    let mut manifest = Manifest::new(&report.model, 0);
    manifest.soc = report.soc.clone();
    manifest.recipe = Some(report.recipe.clone());
    manifest.bits_per_weight = Some(report.bits_per_weight);
    let quality = &mut manifest.quality;
    if report.measure == Measure::Kl {
        quality.kl = Some(report.kl);
        quality.top1 = Some(report.top1);
    }
    quality.emulator_kl = report.emulator_kl;
    quality.emulator_top1 = report.emulator_top1;
    quality.cosine = report.cosine;
    quality.emulator_cosine = report.emulator_cosine;
    manifest
}
