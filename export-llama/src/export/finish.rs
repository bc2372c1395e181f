//! From the quantized graph to the files: lower, judge, gate, write.

use std::fs;
use std::path::{Path, PathBuf};

use ptero_backend_cpu::CpuTarget;
use ptero_backend_qnn::{Arch, Soc};
use ptero_exir::Graph;
use ptero_runner_llama::Manifest;
use ptero_runtime::schema::ProgramBuilder;

use super::journal::Stage;
use super::npu::{Lowered, Npu};
use super::options::Lengths;
use super::verdict::{self, Probe};
use super::{Export, ExportOptions, Quantized, program};
use crate::{Error, Report, size_text};

/// The most that the twin and the emulator may be apart, in nats.
const MAX_EMULATOR_KL: f64 = 0.03;

impl Export<'_> {
    /// Judges `quantized`, compiles it and writes the files.
    ///
    /// # Errors
    /// [`Error::Rejected`] if it fails the gate. Then only `X.rejected.report.*` are written.
    pub fn finish(self, quantized: &Quantized) -> Result<Report, Error> {
        let (mut report, programs) = match &self.npu {
            Some(npu) if self.recipe.quantize().is_none() => self.lower_float(npu, quantized)?,
            _ => self.lower_quantized(quantized)?,
        };
        report.accepted = report.failures.is_empty();
        let mut finished = Vec::new();
        if report.accepted {
            self.journal.run(Stage::Write, || {
                for (mut program, path) in programs {
                    self.add_description(&mut program, &quantized.graph, &report, &path);
                    let aside = self
                        .scratch
                        .path()
                        .join(format!("finished{}.pte", finished.len()));
                    report
                        .files
                        .insert(file_name(&path), program.write_to_path(&aside)?);
                    finished.push((aside, path));
                }
                Ok(())
            })?;
        }
        (report.stages, report.warnings) = (self.journal.seconds(), self.journal.warnings());
        report.peak_memory_bytes = super::size::peak_memory();
        for (path, text) in self
            .paths
            .reports(report.accepted)
            .into_iter()
            .zip([report.to_json(), report.to_html()])
        {
            let aside = self
                .scratch
                .path()
                .join(format!("finished{}", finished.len()));
            fs::write(&aside, text).map_err(Error::io("write", &path))?;
            finished.push((aside, path));
        }
        for (aside, path) in finished.iter().rev() {
            fs::rename(aside, path).map_err(Error::io("write", path))?;
        }
        if report.accepted {
            Ok(report)
        } else {
            Err(Error::Rejected(Box::new(report)))
        }
    }

    /// The report, and each program with its path.
    fn lower_quantized(
        &self,
        quantized: &Quantized,
    ) -> Result<(Report, Vec<(ProgramBuilder, PathBuf)>), Error> {
        let (graph, journal) = (&quantized.graph, &self.journal);
        let (fast, trial_twin) = (self.lengths.for_cpu(), self.scratch.path().join("twin.pte"));
        let mut twin = journal.run(Stage::Twin, || {
            let mut twin = self.lower_for_cpu(graph, fast, "twin")?;
            self.add_metadata(&mut twin, graph);
            twin.write_to_path(&trial_twin)?;
            Ok(twin)
        })?;
        let probe_tokens = self.npu.as_ref().map_or(0, |npu| self.emulator_tokens(npu));
        let (verdict, probe) = journal.run(Stage::Verdict, || {
            self.judge_twin(&trial_twin, probe_tokens)
        })?;
        fs::remove_file(&trial_twin).map_err(Error::io("remove", &trial_twin))?;
        let mut report = self.report(quantized, verdict);
        if !report.failures.is_empty() {
            return Ok((report, Vec::new()));
        }
        let is_asked_for =
            self.lengths.prefill.is_none() || self.npu.is_none() && self.options.prefill.is_some();
        if is_asked_for && self.lengths.prefill != fast.prefill {
            twin = journal.run(Stage::Twin, || {
                self.lower_for_cpu(graph, self.lengths, "twin-as-asked")
            })?;
        } else if self.npu.is_none() {
            report.prefill = fast.prefill;
        }
        let Some(npu) = &self.npu else {
            return Ok((report, vec![(twin, self.paths.program.clone())]));
        };

        let (methods, lowered) = self.lower_for_npu(npu, graph)?;
        let emulated = journal.run(Stage::Emulate, || {
            self.emulate(npu, &methods, &lowered, &probe.tokens)
        })?;
        report.add_npu(&lowered.shards, lowered.peak_memory, emulated.bytes);
        self.hold_against_twin(npu, &probe, &emulated.rows, &mut report);
        let programs = vec![
            (lowered.program, self.paths.program.clone()),
            (twin, self.paths.twin()),
        ];
        Ok((report, programs))
    }

    /// With fp16 there is no twin, and the emulator is what is judged.
    fn lower_float(
        &self,
        npu: &Npu,
        float: &Quantized,
    ) -> Result<(Report, Vec<(ProgramBuilder, PathBuf)>), Error> {
        let (probe, start) = self
            .journal
            .run(Stage::Verdict, || self.probe_from_question())?;
        let (methods, lowered) = self.lower_for_npu(npu, &float.graph)?;
        let emulated = self.journal.run(Stage::Emulate, || {
            self.emulate(npu, &methods, &lowered, &probe.tokens)
        })?;
        let mut report = self.report(float, self.judge_rows(&probe, start, &emulated.rows));
        report.add_npu(&lowered.shards, lowered.peak_memory, emulated.bytes);
        (report.emulator_float_kl, report.emulator_top1) = (Some(report.kl), Some(report.top1));
        report.emulator_tokens = report.tokens;
        Ok((report, vec![(lowered.program, self.paths.program.clone())]))
    }

    fn lower_for_cpu(
        &self,
        graph: &Graph,
        lengths: Lengths,
        label: &str,
    ) -> Result<ProgramBuilder, Error> {
        let methods = program::methods(graph, lengths)?;
        methods
            .iter()
            .try_for_each(|method| self.dump(&format!("{label}.{}", method.name()), method))?;
        Ok(ptero_exir::lower(
            &methods,
            &[&CpuTarget::new()],
            &self.scratch.folder(label)?,
        )?)
    }

    fn lower_for_npu(&self, npu: &Npu, graph: &Graph) -> Result<(Vec<Graph>, Lowered), Error> {
        let methods = program::methods(graph, self.lengths)?;
        methods
            .iter()
            .try_for_each(|method| self.dump(&format!("npu.{}", method.name()), method))?;
        let progress = |done| self.journal.progress(done);
        let lowered = self.journal.run(Stage::Compile, || {
            npu.lower(&methods, "shard", &self.scratch, progress)
        })?;
        let largest = lowered
            .shards
            .iter()
            .map(|shard| shard.blob_bytes)
            .max()
            .unwrap_or(0);
        if largest > Soc::RISKY_MAPPING_BYTES {
            self.journal.warn(format!(
                "the largest shard has {}, and some devices fail to map more than {} at once; if it \
                 does not load, export again with more --shards",
                size_text(largest),
                size_text(Soc::RISKY_MAPPING_BYTES)
            ));
        }
        Ok((methods, lowered))
    }

    fn hold_against_twin(
        &self,
        npu: &Npu,
        probe: &Probe,
        emulated: &[Vec<f32>],
        report: &mut Report,
    ) {
        let apart = verdict::compare(&probe.tokens, &probe.twin, emulated);
        (report.emulator_kl, report.emulator_top1) = (Some(apart.kl), Some(apart.top1));
        report.emulator_float_kl = Some(verdict::compare(&probe.tokens, &probe.float, emulated).kl);
        report.emulator_tokens = apart.tokens;
        if apart.kl <= MAX_EMULATOR_KL {
            return;
        }
        let finding = format!(
            "the twin and Qualcomm's emulator are KL {:.3} apart, above {MAX_EMULATOR_KL}, so the twin \
             does not show what the phone will say",
            apart.kl
        );
        let max_kl = self.options.max_kl;
        let is_accepted = max_kl > ExportOptions::DEFAULT_MAX_KL && apart.kl <= max_kl;
        if npu.options.soc.arch == Arch::V68 || is_accepted {
            self.journal.warn(finding);
        } else {
            report.failures.push(finding);
        }
    }

    /// Makes the program at `path` describe itself.
    fn add_description(
        &self,
        program: &mut ProgramBuilder,
        graph: &Graph,
        report: &Report,
        path: &Path,
    ) {
        let is_for_npu = self.npu.is_some() && path == self.paths.program;
        let mut manifest = Manifest::new(&report.model, self.checkpoint.config.vocab_size as u32);
        manifest.chat_template = self
            .language
            .template
            .as_ref()
            .map(|it| it.config().clone());
        (manifest.bos_id, manifest.stop_ids) =
            (self.language.bos_id, self.language.stop_ids.clone());
        (manifest.soc, manifest.recipe) = (report.soc.clone(), Some(report.recipe.clone()));
        manifest.bits_per_weight = Some(report.bits_per_weight);
        let quality = &mut manifest.quality;
        (quality.kl, quality.top1) = (Some(report.kl), Some(report.top1));
        (quality.emulator_kl, quality.emulator_top1) = (report.emulator_kl, report.emulator_top1);
        if is_for_npu {
            manifest.sdk_version = report.sdk_version.clone();
            manifest.emulator = self
                .npu
                .as_ref()
                .is_some_and(|npu| !npu.options.share_weights);
            manifest.twin = self
                .recipe
                .quantize()
                .map(|_| file_name(&self.paths.twin()));
        }
        self.add_metadata(program, graph);
        program.add_named_data(Manifest::KEY, manifest.to_bytes());
        program.add_named_data(
            Manifest::TOKENIZER_KEY,
            self.language.tokenizer_file.as_slice(),
        );
    }
}

fn file_name(path: &Path) -> String {
    path.file_name()
        .unwrap_or_default()
        .to_string_lossy()
        .into_owned()
}
