//! The bytes that the NPU moves for each token of an answer, with speculation and without.
//!
//! The twin gives the NPU's tokens, so it counts the calls. The compiler counts the bytes of a call.

use std::path::Path;

use anyhow::{Result, ensure};
use xshell::cmd;

use super::export::Exporter;
use super::rows::print;
use super::traffic::moved;
use super::{json, number};
use crate::inputs::{self, LARGE_MODEL, SMALL_MODEL};

const LETTER: &str = "Dear Ms. Okafor, thank you for you're letter of 3 March. We has looked into the late delivery \
    of the twelve oak chairs, and we are sorry that they arrived two weeks after the agreed date. The delay was \
    caused by a flood at our warehouse in the north, which closed the only road for nine days. We would like to \
    offer you a refund of the delivery fee, and a discount of ten percent on you're next order. Please let us know \
    wether this is acceptable to you.";
const CODE: &str = "def summarize(orders):\n    total = 0\n    count = 0\n    largest = None\n    for o in orders:\n        \
    if o[\"status\"] != \"paid\":\n            continue\n        total += o[\"amount\"]\n        count += 1\n        \
    if largest is None or o[\"amount\"] > largest[\"amount\"]:\n            largest = o\n    \
    return {\"total\": total, \"count\": count, \"largest\": largest}";
const RULES: &str = "The library is open from nine in the morning to eight in the evening on weekdays. Members may \
    borrow up to twelve books at a time for three weeks. A book that is returned late costs twenty cents for each \
    day, up to a maximum of five dollars. If a book is lost or damaged, the member pays the price of a new copy \
    and a handling fee of three dollars. Meeting rooms can be reserved at the front desk up to one month ahead.";
const MANUAL: &str = "To descale the kettle, fill it to the upper mark with equal parts of water and white vinegar. \
    Bring the mixture to the boil, switch the kettle off, and leave it to stand for one hour. Pour the mixture away \
    and rinse the kettle three times with cold water. The filter behind the spout can be pulled out and cleaned with \
    a soft brush under running water. Never put the kettle or its base in a dishwasher. The warranty lasts for two \
    years from the date of purchase, and does not cover damage that is caused by limescale.";
const QUESTIONS: [(&str, &str); 4] = [
    (RULES, "What happens if a book is late, lost or damaged?"),
    (
        RULES,
        "When is the library open, and how many books may I borrow?",
    ),
    (MANUAL, "How do I descale the kettle?"),
    (
        MANUAL,
        "What does the manual say about the filter and the warranty?",
    ),
];
const OPEN: [&str; 4] = [
    "Give me three tips for sleeping better.",
    "Why is the sky blue?",
    "Suggest a name for a small bakery, and say why it fits.",
    "What should I pack for a weekend of hiking?",
];
/// The method of a default file that takes every token of these answers.
const METHOD: &str = "verify_forward_512";
/// A file whose prefill has that method's shape has two methods to compile, not seven.
const ONLY_THAT_SHAPE: &str = "--soc SM8650 --context 512 --prefill 8 --effort quick";

/// Sums over the answers that ended by themselves.
#[derive(Default)]
struct Counts {
    plain_calls: f64,
    calls: f64,
    draft_calls: f64,
}

pub fn bytes_a_token(exporter: &Exporter) -> Result<()> {
    let large = exporter.export(&inputs::model(LARGE_MODEL)?, ONLY_THAT_SHAPE)?;
    let twin = large.file.with_extension("cpu.pte");
    let (draft, draft_report) = exporter.default_files(&inputs::model(SMALL_MODEL)?)?;
    let bytes = moved(&large.report, "prefill_forward")?;
    let plain_bytes = moved(&large.report, "kv_forward")?;
    let draft_bytes = moved(&draft_report, METHOD)?;
    let (lookup, draft) = (
        ["--speculate", "lookup"],
        ["--draft", &draft.to_string_lossy()],
    );
    let open = OPEN.map(String::from).to_vec();
    for (what, prompts, options) in [
        (
            "Lookup, rewriting",
            vec![format!(
                "Correct the spelling and grammar, and change nothing else:\n\n{LETTER}"
            )],
            lookup,
        ),
        (
            "Lookup, editing code",
            vec![format!(
                "Rename the variable o to order in this function:\n\n{CODE}"
            )],
            lookup,
        ),
        (
            "Lookup, answering from a document",
            QUESTIONS
                .map(|(document, question)| format!("{document}\n\n{question}"))
                .to_vec(),
            lookup,
        ),
        ("Lookup, open chat", open.clone(), lookup),
        ("The 135M as a draft, open chat", open, draft),
    ] {
        let counts = count(exporter, &twin, &prompts, options)?;
        let ours = (counts.calls * bytes + counts.draft_calls * draft_bytes) / counts.plain_calls;
        print(
            &format!("{what}: a token"),
            "MB",
            ours,
            Some(("no speculation", plain_bytes)),
        );
    }
    Ok(())
}

fn count(
    exporter: &Exporter,
    twin: &Path,
    prompts: &[String],
    options: [&str; 2],
) -> Result<Counts> {
    let (Exporter { sh, ptero, .. }, mut counts) = (exporter, Counts::default());
    for prompt in prompts {
        let run = cmd!(
            sh,
            "{ptero} run {twin} --prompt {prompt} --max-new-tokens 300 --json {options...}"
        );
        let answer = json(run.env("PTERO_DRAFT_AS_NPU", "1"))?;
        // An answer that loops would flatter every draft.
        if answer["stop"] == "stop_token" {
            let tokens = answer["token_ids"].as_array().map_or(0, Vec::len);
            let calls = number(&answer, "/decode_calls")?;
            eprintln!("{tokens} tokens in {calls} calls");
            counts.plain_calls += tokens as f64;
            counts.calls += calls;
            counts.draft_calls += number(&answer, "/draft_calls")?;
        } else {
            eprintln!("left out an answer that did not end");
        }
    }
    ensure!(counts.plain_calls > 0.0, "no answer ended by itself");
    Ok(counts)
}
