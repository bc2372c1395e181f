//! What a template renders of seeded calls is read back, whole and in any split.

use std::time::UNIX_EPOCH;

use ptero_dialect::{Dialect, Origin, Phase, Reply};
use ptero_tokenizer::{ChatOptions, ChatTemplate, Message};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Map, Value, json};

use crate::support::{STOPS, Sorted, learn, own_templates, sort, templates_in, toolbox, tools};

const PLAIN: [&str; 5] = ["Cork", "Köln am Rhein 🌊", "42", "true", "a-b_c.d"];
const AWKWARD: [&str; 7] = [
    "",
    "say \"hi\", it's {a: [1]}",
    "  indented\n\tlines\n",
    "C:\\new\\table",
    "</call> </tool_call> <b>bold</b>",
    "f(x=1), g()]",
    "null",
];
const TEXT: &str = "Let me look.";
const THOUGHT: &str = "It needs a tool.";

fn arguments(rng: &mut impl Rng, strings: &[&str]) -> Value {
    let word = *PLAIN.choose(rng).unwrap();
    let all = [
        ("city", json!(strings.choose(rng))),
        ("days", json!(rng.random_range(-9..1000))),
        ("exact", json!(rng.random_bool(0.5))),
        ("note", json!(strings.choose(rng))),
        ("options", json!({"depth": {"in": word}, "limit": 3})),
        ("ratio", json!(2.5)),
        ("tags", json!([word, "b"])),
    ];
    let chosen = all.into_iter().filter(|_| rng.random_bool(0.4));
    Map::from_iter(chosen.map(|(key, value)| (key.into(), value))).into()
}

/// The prompt, and what a model writes after it to give this answer, as far as the template shows
/// it. Nothing here comes from the dialect.
pub fn written(
    template: &ChatTemplate,
    calls: &[(&str, Value)],
    answer: &Message,
) -> Option<(String, String)> {
    (0..12).find_map(|variant| {
        let mut options = ChatOptions::default()
            .with_tools(tools())
            .with_time(UNIX_EPOCH);
        options.enable_thinking = answer
            .extra
            .contains_key("reasoning_content")
            .then_some(true);
        options.style.null_beside_calls = variant % 2 == 1;
        options.style.parses_arguments = variant % 4 < 2;
        let mut answer = answer.clone();
        if variant / 4 == 2 && answer.extra.is_empty() {
            answer = answer.with_reasoning("");
        }
        for (index, (name, arguments)) in calls.iter().enumerate() {
            let id = match variant / 4 {
                1 => format!("functions.{name}:{index}"),
                _ => format!("abcdefgh{index}"),
            };
            answer = answer.with_tool_call(&id, name, arguments.to_string().into());
        }
        let question = Message::user("Tide?");
        let prompt = template
            .render(std::slice::from_ref(&question), &options)
            .ok()?;
        options.add_generation_prompt = false;
        let whole = template.render(&[question, answer], &options).ok()?;
        let (_, prompt) = prompt.rsplit_once("Tide?")?;
        let (_, whole) = whole.rsplit_once("Tide?")?;

        let mut shared = 0;
        let mut expected = prompt.chars().filter(|it| !it.is_whitespace());
        for (at, found) in whole.char_indices().filter(|(_, it)| !it.is_whitespace()) {
            if expected.next() != Some(found) {
                break;
            }
            shared = at + found.len_utf8();
        }
        let open_tag = whole[..shared]
            .rfind('<')
            .filter(|&at| !whole[at..shared].contains('>'));
        let (shared, written) = whole.split_at(open_tag.unwrap_or(shared));
        // A prompt may open the reasoning in a way that past turns do not show.
        let opens_reasoning =
            written.trim_start().starts_with(THOUGHT) && !prompt.trim_end().ends_with('>');
        let prompt = if opens_reasoning { prompt } else { shared };
        let end = STOPS.iter().filter_map(|stop| written.find(stop)).min();
        let written = &written[..end.unwrap_or(written.len())];
        let shows_all = calls.iter().all(|(name, _)| written.contains(name));
        shows_all.then(|| (prompt.into(), written.into()))
    })
}

/// Gives the number of answers with calls that the template could render, or the first misreading.
fn round_trips(
    template: &ChatTemplate,
    dialect: &Dialect,
    strings: &[&str],
    rounds: usize,
) -> Result<usize, String> {
    let toolbox = toolbox(dialect);
    let rng = &mut ChaCha8Rng::seed_from_u64(7);
    let mut with_calls = 0;
    for round in 0..rounds {
        let names = [["get_tide_table", "web-search"], ["web-search", "get_tide"]][round % 2];
        let count = [1, 2, 0, 1][round % 4];
        let calls: Vec<_> = names[..count]
            .iter()
            .map(|&it| (it, arguments(rng, strings)))
            .collect();
        let has_text = count == 0 || rng.random_bool(0.3);
        let mut answer = Message::assistant(if has_text { TEXT } else { "" });
        if rng.random_bool(0.4) {
            answer = answer.with_reasoning(THOUGHT);
        }
        let Some((prompt, written)) = written(template, &calls, &answer) else {
            continue;
        };
        let markers = dialect.markers();
        let phase = markers.phase_after(&prompt, false);
        let found = sort(&written, || {
            Reply::new(markers.clone(), phase, &[], Some(&toolbox))
        });
        let shown = |text: &str| String::from(if written.contains(text) { text } else { "" });
        let mut expected = Sorted {
            reasoning: shown(THOUGHT),
            text: shown(TEXT),
            calls: calls
                .iter()
                .map(|(name, it)| format!("{name} {it}"))
                .collect(),
            notes: Vec::new(),
        };
        // Some templates render text as reasoning: before a call, or in the last message.
        if (count > 0 || phase == Phase::Reasoning) && found.reasoning == TEXT {
            std::mem::swap(&mut expected.text, &mut expected.reasoning);
        }
        let text = found.text.trim().into();
        let found = Sorted { text, ..found };
        if found != expected {
            return Err(format!("{written:?}\n  gave {found:?}"));
        }
        with_calls += usize::from(count > 0);
    }
    Ok(with_calls)
}

#[test]
fn forms_of_every_kind_are_learned() {
    let failures = own_templates().into_iter().filter_map(|(name, source)| {
        let (template, dialect) = learn(&source).unwrap();
        let outcome = round_trips(&template, &dialect, &[&PLAIN[..], &AWKWARD].concat(), 24);
        let summary = dialect.summary();
        let is_right = matches!(outcome, Ok(12..)) && summary.origin == Origin::Template;
        (!is_right || summary.reasoning.is_none())
            .then(|| format!("{name}: {outcome:?} {dialect:?}"))
    });
    let failures: Vec<_> = failures.collect();
    assert!(failures.is_empty(), "{}", failures.join("\n\n"));
}

/// Prints a line for each template, and gives the names of those that fail with plain strings.
fn survey(templates: Vec<(String, String)>) -> Vec<String> {
    let mut failed = Vec::new();
    for (name, source) in templates {
        let (template, dialect) = match learn(&source) {
            Ok(learned) => learned,
            Err(error) => {
                println!("{name}: does not compile: {error}");
                continue;
            }
        };
        let summary = dialect.summary();
        // A template that escapes nothing cannot render every string so that it can be read.
        let verdict = match round_trips(&template, &dialect, &PLAIN, 12) {
            Ok(0) => "renders no call".into(),
            Ok(_) => match round_trips(&template, &dialect, &AWKWARD, 12) {
                Ok(_) => "passes".into(),
                Err(error) => format!("passes with plain strings only: {error}"),
            },
            Err(error) => {
                failed.push(name.clone());
                format!("FAILS: {error}")
            }
        };
        println!(
            "{name}: {verdict}\n  {:?} {} {:?}",
            summary.origin, summary.call, summary.reasoning
        );
    }
    failed
}

#[test]
#[ignore = "needs PTERO_TEST_DATA"]
fn shared_data_templates_round_trip() {
    assert_eq!(survey(templates_in("PTERO_TEST_DATA", "cases")), [""; 0]);
}

/// `PTERO_TEST_TEMPLATES` is a folder of templates. Without it, the tool model's own is tried.
#[test]
#[ignore = "needs PTERO_TEST_TEMPLATES or PTERO_TEST_TOOL_MODEL"]
fn real_templates_round_trip() {
    assert_eq!(survey(crate::support::real_templates()), [""; 0]);
}
