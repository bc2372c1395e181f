//! Calls the stages in order. Each has a module of its own.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

use ptero_problem::problem;

use crate::cache::{self, Cache, Quantized};
use crate::error::Error;
use crate::event::Listener;
use crate::kind::{Case, Context, Kind};
use crate::log::{Log, Stage};
use crate::measure::Measure;
use crate::network::{Method, Methods, Network};
use crate::options::Options;
use crate::outputs::{Origin, Outputs};
use crate::plan::Plan;
use crate::recipe::Recipe;
use crate::report::Report;
use crate::scratch::Scratch;
use crate::twin::Twin;
use crate::write::{Answers, Finished, Programs, Writer};
use crate::{figures, needs, npu, probe, quality, quantize};

/// The twin gives the same codes on every CPU, so only the stored answers' rounding is allowed.
const MAX_TWIN_SELFTEST_KL: f64 = 1e-4;
const MIN_TWIN_SELFTEST_COSINE: f64 = 0.999_999;

/// Quantizes, checks and compiles `networks`, and writes them into one program for the model `name`.
///
/// # Errors
/// [`Error::Rejected`] if one fails the quality check. Then only `X.rejected.report.*` are written.
pub fn export(
    name: &str,
    networks: &[&dyn Kind],
    options: Options,
    listener: Listener,
) -> Result<Report, Error> {
    let log = Log::new(listener, options.dump_ir.clone());
    let pipeline = Pipeline::open(Origin::new(name), options, log)?;
    check_names(networks)?;
    let mut plans = Vec::new();
    for &kind in networks {
        let plan = pipeline.plan(&kind.network()?, kind.methods())?;
        pipeline.announce(kind, &plan)?;
        plans.push(plan);
    }
    let planned = || networks.iter().copied().zip(&plans);
    let quantized = planned().map(|(kind, plan)| pipeline.quantize(kind, plan));
    let quantized = quantized.collect::<Result<Vec<_>, _>>()?;
    let parts = planned().zip(&quantized);
    let parts = Vec::from_iter(parts.map(|((kind, plan), quantized)| (kind, plan, quantized)));
    pipeline.finish(&parts)
}

/// The export of one file, stage by stage: [`plan`](Self::plan), [`announce`](Self::announce) and
/// [`quantize`](Self::quantize) each network, and then [`finish`](Self::finish) them together.
pub struct Pipeline<'a> {
    options: Options,
    log: Log<'a>,
    outputs: Outputs,
    cache: Cache,
    scratch: Scratch,
}

/// A network whose twin has been checked.
struct Checked<'a> {
    kind: &'a dyn Kind,
    plan: Plan,
    file_prefix: String,
    network: Network,
    cases: Vec<Case<'a>>,
    npu_answers: Answers,
    report: Report,
}

impl<'a> Pipeline<'a> {
    /// Refuses now what could not be written later.
    pub fn open(origin: Origin, options: Options, log: Log<'a>) -> Result<Self, Error> {
        options.check()?;
        for sentence in options.without_effect() {
            log.warn(sentence);
        }
        let outputs = Outputs::new(origin, &options)?;
        outputs.check()?;
        let scratch = Scratch::beside(&outputs.program, log.listener())?;
        for folder in options.dump_ir.iter().chain(&options.dump_layers) {
            fs::create_dir_all(folder).map_err(Error::io("create", folder))?;
        }
        Ok(Self {
            cache: Cache::open(options.cache.as_deref(), &scratch, &log)?,
            options,
            log,
            outputs,
            scratch,
        })
    }

    /// Tells the user what is going on.
    pub fn log(&self) -> &Log<'a> {
        &self.log
    }

    /// The path that the program will have.
    pub fn output(&self) -> &Path {
        &self.outputs.program
    }

    /// The path that the report's page will have, if the export is `accepted` or if it is not.
    pub fn report_page(&self, accepted: bool) -> PathBuf {
        let [_, page] = self.outputs.reports(accepted);
        page
    }

    /// Fits the recipe and the shards to a network and the chip, and refuses what they rule out.
    /// `outline` is the network for one row. Its weights are not read, and may be stand-ins.
    pub fn plan(&self, outline: &Network, methods: Methods) -> Result<Plan, Error> {
        Plan::new(outline, methods, &self.options, &self.log)
    }

    /// Like [`plan`](Self::plan), for a network with a `recipe` of its own. The export's goal does
    /// not apply to it.
    pub fn plan_with(
        &self,
        outline: &Network,
        methods: Methods,
        recipe: Recipe,
    ) -> Result<Plan, Error> {
        let mut options = self.options.clone();
        options.recipe = recipe;
        options.goal = None;
        Plan::new(outline, methods, &options, &self.log)
    }

    /// Refuses a recipe, a goal or a disk that does not suit, and states what the export will take.
    pub fn announce(&self, kind: &dyn Kind, plan: &Plan) -> Result<(), Error> {
        let context = self.context(plan, "");
        quantize::check_recipe(kind, context)?;
        quantize::check_goal(context, kind.measure())?;
        needs::announce(&self.outputs.origin.name, kind, context)
    }

    /// Quantizes a network, or takes the result of an earlier export from the cache.
    pub fn quantize(&self, kind: &dyn Kind, plan: &Plan) -> Result<Quantized, Error> {
        let context = self.context(plan, "");
        let Some(recipe) = plan.recipe.quantization() else {
            let float = kind.network()?.graph().clone();
            return Ok(Quantized::float(self.log.pass("float", float)?));
        };
        let key = self.log.run(Stage::Read, || cache::key(kind, context))?;
        if let Some(found) = self.cache.find(&key, &self.log) {
            return Ok(found);
        }
        let entry = self.cache.begin(&key, plan.size.stored_bytes())?;
        quantize::compile_trial(kind, context, recipe)?;
        let (graph, summary) = quantize::run(kind, context, recipe, entry.folder())?;
        let quantized = entry.finish(&graph, &summary)?;
        let work = context.folder(quantize::WORK_FOLDER)?;
        fs::remove_dir_all(&work).map_err(Error::io("remove", &work))?;
        Ok(quantized)
    }

    /// Checks each network's twin, compiles it, checks it on the emulator, and writes the files.
    /// The report is that of the first network, and holds those of the others. Its twin is checked
    /// last, so that its check can use what theirs gave.
    ///
    /// # Errors
    /// [`Error::Rejected`] if one fails the quality check. Then only `X.rejected.report.*` are written.
    pub fn finish(&self, networks: &[(&dyn Kind, &Plan, &Quantized)]) -> Result<Report, Error> {
        check_names(&Vec::from_iter(networks.iter().map(|it| it.0)))?;
        let mut programs = Programs::default();
        let mut all = Vec::new();
        for (index, &(kind, plan, quantized)) in networks.iter().enumerate().rev() {
            all.push(self.check_twin(index, kind, plan.clone(), quantized, &mut programs)?);
        }
        all.reverse();
        programs.twin.reverse();
        let has_failed = all.iter().any(|it| !it.report.failures.is_empty());
        let mut npus = all.iter().filter_map(|it| it.plan.npu.as_ref());
        programs.suits_emulator = npus.all(|npu| !npu.options.share_weights);
        let mut reports = Vec::new();
        for checked in all {
            reports.push(self.compile(checked, has_failed, &mut programs)?);
        }

        let mut report = Report::of_file(reports);
        let writer = Writer::new(&self.outputs, &self.scratch, &self.log);
        writer.write(&programs, &self.options, &mut report)?;
        match report.accepted {
            true => Ok(report),
            false => Err(Error::Rejected(Box::new(report))),
        }
    }

    /// Only compiles a network, for the compiler's counts in the report. It checks and writes nothing.
    pub fn count_traffic(
        &self,
        kind: &dyn Kind,
        plan: &Plan,
        quantized: &Quantized,
    ) -> Result<Report, Error> {
        let network = kind.network()?.with_graph(quantized.graph.clone())?;
        let mut plan = plan.clone();
        plan.take_formats(&network)?;
        let Some(npu) = &plan.npu else {
            return Err(Error::Mismatch(problem!(
                "only a file for the NPU has counts of traffic"
            )));
        };
        let context = self.context(&plan, "");
        let name = &self.outputs.origin.name;
        let mut report = figures::report(name, kind.measure(), context, &network, quantized);
        npu::count_traffic(kind, context, npu, &network, &mut report)?;
        Ok(report)
    }

    fn check_twin<'k>(
        &self,
        index: usize,
        kind: &'k dyn Kind,
        mut plan: Plan,
        quantized: &Quantized,
        programs: &mut Programs<'k>,
    ) -> Result<Checked<'k>, Error> {
        let network = kind.network()?.with_graph(quantized.graph.clone())?;
        plan.take_formats(&network)?;
        let file_prefix = match index {
            0 => String::new(),
            _ => format!("network{index}."),
        };
        let context = self.context(&plan, &file_prefix);
        let name = &self.outputs.origin.name;
        let mut report = figures::report(name, kind.measure(), context, &network, quantized);
        quantize::warn_of_idle_passes(context, &network, &quantized.summary);

        let methods = &plan.methods;
        let pack = |methods, label| quantize::pack_twin(kind, context, &network, methods, label);
        let has_twin = plan.recipe.quantization().is_some();
        let twin = has_twin
            .then(|| pack(&methods.checked, "twin"))
            .transpose()?;
        let check = kind.check(context, twin.as_ref(), &mut report)?;
        let keeps_state = network.inputs().any(|(role, _)| role.state().is_some());
        let cases = if keeps_state { &[] } else { &check.cases[..] };
        let answers = |twin: &Twin, methods: &[Method], max_kl, min_cosine| {
            self.log.run(Stage::Probe, || {
                Ok::<_, Error>(Answers {
                    probe: kind.probe(twin, methods, max_kl)?,
                    calls: probe::record(twin, methods, cases, min_cosine)?,
                })
            })
        };
        let mut npu_answers = Answers::default();
        if let Some(mut twin) = twin {
            quality::record(&check.ranges, &self.options, &mut report);
            if plan.npu.is_some() {
                let max_kl = self.options.emulator_limit(Measure::Kl).figure;
                let min_cosine = self.options.emulator_limit(Measure::Cosine).figure;
                // The emulator's limit holds for a mean, and a device is judged by one call.
                let min_cosine = min_cosine.min(self.options.min_cosine);
                npu_answers = answers(&twin, &methods.npu, max_kl, min_cosine)?;
            }
            if methods.twin != methods.checked {
                drop(twin);
                twin = pack(&methods.twin, "twin-as-asked")?;
            }
            programs.twin.push(Finished {
                kind,
                answers: answers(
                    &twin,
                    &methods.twin,
                    MAX_TWIN_SELFTEST_KL,
                    MIN_TWIN_SELFTEST_COSINE,
                )?,
                lowered: twin.into_lowered(),
            });
        }
        Ok(Checked {
            kind,
            plan,
            file_prefix,
            network,
            cases: check.cases,
            npu_answers,
            report,
        })
    }

    fn compile<'k>(
        &self,
        checked: Checked<'k>,
        has_a_twin_failed: bool,
        programs: &mut Programs<'k>,
    ) -> Result<Report, Error> {
        let kind = checked.kind;
        let mut report = checked.report;
        let context = self.context(&checked.plan, &checked.file_prefix);
        match &checked.plan.npu {
            Some(_) if has_a_twin_failed => {
                let gap = "The emulator, as the twin failed first";
                report.not_checked.push(gap.into());
            }
            Some(npu) => {
                let network = &checked.network;
                let cases = &checked.cases;
                programs.npu.push(Finished {
                    kind,
                    lowered: npu::compile_and_check(
                        kind,
                        context,
                        npu,
                        network,
                        cases,
                        &mut report,
                    )?,
                    answers: checked.npu_answers,
                });
            }
            None => {}
        }
        Ok(report)
    }

    fn context<'c>(&'c self, plan: &'c Plan, file_prefix: &'c str) -> Context<'c> {
        Context {
            options: &plan.options,
            plan,
            log: &self.log,
            scratch: &self.scratch,
            file_prefix,
        }
    }
}

/// A file finds its networks and its methods by their names.
fn check_names(networks: &[&dyn Kind]) -> Result<(), Error> {
    if networks.is_empty() {
        return Err(Error::Mismatch(problem!("a file needs a network")));
    }
    let mut taken = HashSet::new();
    for kind in networks {
        let Methods { npu, twin, .. } = kind.methods();
        let methods = npu.into_iter().chain(twin);
        let mut names: HashSet<_> = methods.map(|it| ("method", it.name)).collect();
        names.insert(("network", kind.network()?.name().to_owned()));
        if let Some((what, name)) = names.intersection(&taken).min() {
            return Err(Error::Mismatch(problem!(
                "a file cannot hold more than one {what} called `{name}`"; "rename one"
            )));
        }
        taken.extend(names);
    }
    Ok(())
}
