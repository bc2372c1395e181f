//! The bytes that the NPU moves for each token of an answer, with speculation and without.
//!
//! The twin gives the NPU's tokens, so it counts the calls. The compiler counts the bytes of a call.

use std::path::Path;

use anyhow::{Result, ensure};
use xshell::cmd;

use super::export::{Export, Exporter};
use super::rows::print;
use super::traffic::moved;
use super::{json, number};
use crate::inputs::{self, GRANITE, LARGE_MODEL, SMALL_MODEL};

const PROMPTS: &str = include_str!("prompts.md");
/// The method of a default file that takes every token of these answers, with a draft or without.
const METHOD: &str = "verify_forward_512";
/// A file whose prefill has that method's shape has two methods to compile, not seven.
const ONLY_THAT_SHAPE: &str = "--soc SM8650 --prefill 8";

/// An answer that ended by itself.
struct Counts {
    tokens: f64,
    calls: f64,
    draft_calls: f64,
}

/// The bytes of a call that checks a draft, of one that takes a single token, and of a draft model's.
struct Calls {
    checking: f64,
    plain: f64,
    drafting: f64,
}

/// Default settings on every kind of work.
pub fn lookup(exporter: &Exporter) -> Result<()> {
    let options = format!("{ONLY_THAT_SHAPE} --context 1024");
    let export = exporter.export(&inputs::model(GRANITE)?, &options)?;
    let (twin, calls) = (export.file.with_extension("cpu.pte"), Calls::of(&export)?);
    let mut all = Vec::new();
    for (kind, prompts) in kinds_of_work() {
        let answers = count(exporter, &twin, &prompts, &[])?;
        calls.print(kind, &answers);
        all.extend(answers);
    }
    calls.print("All kinds of work", &all);
    Ok(())
}

/// A small model that drafts for a large one, in open chat.
pub fn draft_model(exporter: &Exporter) -> Result<()> {
    let options = format!("{ONLY_THAT_SHAPE} --context 512 --effort quick");
    let large = exporter.export(&inputs::model(LARGE_MODEL)?, &options)?;
    let (draft, report) = exporter.default_files(&inputs::model(SMALL_MODEL)?)?;
    let calls = Calls {
        drafting: moved(&report, METHOD)?,
        ..Calls::of(&large)?
    };
    let (kind, prompts) = kinds_of_work().last().unwrap_or_default();
    let twin = large.file.with_extension("cpu.pte");
    let options = ["--draft", &draft.to_string_lossy()];
    calls.print(kind, &count(exporter, &twin, &prompts, &options)?);
    Ok(())
}

/// A heading of the first level names a kind, and one of the second begins a prompt.
fn kinds_of_work() -> impl Iterator<Item = (&'static str, Vec<&'static str>)> {
    PROMPTS.split("\n# ").skip(1).map(|section| {
        let mut parts = section.split("\n## ");
        let kind = parts.next().unwrap_or_default().trim();
        let prompts = parts.filter_map(|it| Some(it.split_once('\n')?.1.trim()));
        (kind, prompts.collect())
    })
}

impl Calls {
    fn of(export: &Export) -> Result<Self> {
        Ok(Self {
            checking: moved(&export.report, "prefill_forward")?,
            plain: moved(&export.report, "kv_forward")?,
            drafting: 0.0,
        })
    }

    fn print(&self, kind: &str, answers: &[Counts]) {
        let bytes = |it: &Counts| it.calls * self.checking + it.draft_calls * self.drafting;
        let gains = answers.iter().map(|it| it.tokens * self.plain / bytes(it));
        let least = gains.clone().fold(f64::MAX, f64::min);
        let most = gains.fold(f64::MIN, f64::max);
        let tokens: f64 = answers.iter().map(|it| it.tokens).sum();
        let what = format!(
            "{kind}: a token of {tokens} in {} answers, which gain {least:.2} to {most:.2} times",
            answers.len()
        );
        let ours = answers.iter().map(bytes).sum::<f64>() / tokens;
        print(&what, "MB", ours, Some(("no speculation", self.plain)));
    }
}

fn count(
    exporter: &Exporter,
    twin: &Path,
    prompts: &[&str],
    options: &[&str],
) -> Result<Vec<Counts>> {
    let (Exporter { sh, ptero, .. }, mut answers) = (exporter, Vec::new());
    for prompt in prompts {
        let run = cmd!(
            sh,
            "{ptero} run {twin} --prompt {prompt} --max-new-tokens 350 --json {options...}"
        );
        let answer = json(run.env("PTERO_DRAFT_AS_NPU", "1"))?;
        // An answer that loops would flatter every draft.
        if answer["stop"] == "stop_token" {
            answers.push(Counts {
                tokens: answer["token_ids"].as_array().map_or(0, Vec::len) as f64,
                calls: number(&answer, "/decode_calls")?,
                draft_calls: number(&answer, "/draft_calls")?,
            });
        } else {
            eprintln!("left out an answer that did not end");
        }
    }
    ensure!(!answers.is_empty(), "no answer ended by itself");
    Ok(answers)
}
