//! Answers as models write them, which is not always as their templates do.

use ptero_dialect::{Dialect, Markers, Phase, Reply, Tool, Toolbox};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use crate::support::{CHANNELS, Sorted, learn, own_template, sort, toolbox, tools};

const CORK: &str = r#"get_tide {"city":"Cork"}"#;
const OBJECT: &str = r#"{"name": "get_tide", "arguments": {"city": "Cork"}}"#;

/// That of a template that knows reasoning and no tools.
fn plain() -> Dialect {
    learn("{# </think> #}{% for m in messages %}{{ m.content }}{% endfor %}")
        .unwrap()
        .1
}

fn read_with(dialect: &Dialect, toolbox: &Toolbox, written: &str) -> Sorted {
    sort(written, || {
        Reply::new(
            dialect.markers().clone(),
            Phase::Opening,
            &[],
            Some(toolbox),
        )
    })
}

fn read(dialect: &Dialect, written: &str) -> Sorted {
    read_with(dialect, &toolbox(dialect), written)
}

fn calls(reasoning: &str, text: &str, calls: &[&str]) -> Sorted {
    Sorted {
        reasoning: reasoning.into(),
        text: text.into(),
        calls: calls.iter().map(|&it| it.into()).collect(),
        notes: Vec::new(),
    }
}

#[test]
fn common_forms_are_read_from_any_model() {
    let dialect = plain();
    for written in [
        OBJECT,
        "```json\n@\n```",
        " [@]",
        "<tool_call>@",
        "<|tool_call|>[@]<|/tool_call|>",
        "<|python_tag|>@",
        "[TOOL_CALLS] [@]",
        "functools[@]",
        "[get_tide(city='Cork')]",
        "```tool_code\nget_tide(city=\"Cork\",)\n```",
        "<|tool_call_start|>[get_tide(city=\"Cork\")]<|tool_call_end|>",
        "[TOOL_CALLS]get_tide[ARGS]{\"city\": \"Cork\"}",
        "<function=get_tide>{\"city\": \"Cork\"}</function>",
        "<function=get_tide>\n<parameter=city>\nCork\n</parameter>\n</function>\n</tool_call>",
        r#"<tool_call>{"args": {"city": "Cork"}, "name": "get_tide", "id": 1}</tool_call>"#,
        r#"<tool_call>{"name": "get_tide", "city": "Cork"}</tool_call>"#,
        r#"{"type": "function", "function": {"name": "get_tide", "arguments": "{\"city\": \"Cork\"}"}}"#,
    ] {
        let written = written.replace('@', OBJECT);
        assert_eq!(
            read(&dialect, &written),
            calls("", "", &[CORK]),
            "{written}"
        );
    }
    assert_eq!(
        read(&dialect, &format!("{OBJECT}; {OBJECT}")),
        calls("", "", &[CORK, CORK])
    );
    let around = format!("So:\n<tool_call>{OBJECT}</tool_call>\nDone.");
    assert_eq!(read(&dialect, &around), calls("", "So:\nDone.", &[CORK]));
}

#[test]
fn channels_are_read_in_the_order_that_models_write_them() {
    let written = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary\
        <|message|>Wait.<|end|><|start|>assistant<|channel|>commentary to=functions.get_tide \
        <|constrain|>json<|message|>{\"city\":\"Cork\"}";
    assert_eq!(
        read(&learn(CHANNELS).unwrap().1, written),
        calls("Hm.", "Wait.", &[CORK])
    );
}

#[test]
fn numbers_keep_their_digits() {
    let arguments =
        r#"{"days":123456789012345678901234,"ratio":3E89067666761390,"tags":[1.50,-0]}"#;
    let tags = "<call><f=get_tide><p=days>123456789012345678901234</p><p=ratio>3E89067666761390</p>\
        <p=tags>[1.50, -0]</p></f></call>";
    let dialect = learn(&own_template("parameter tags")).unwrap().1;
    let toolbox = toolbox(&dialect);
    for written in [
        tags,
        &format!(r#"{{"name": "get_tide", "args": {arguments}}}"#),
    ] {
        let mut reply = Reply::new(Markers::default(), Phase::Opening, &[], Some(&toolbox));
        reply.push(written);
        let call = reply.finish(true).calls.remove(0);
        assert_eq!(call.arguments_json, arguments);
        assert_eq!(call.arguments["days"], "123456789012345678901234");
    }
}

#[test]
fn a_call_in_unclosed_reasoning_counts_and_one_in_closed_reasoning_does_not() {
    let call = format!("<tool_call>{OBJECT}</tool_call>");
    let unclosed = read(&plain(), &format!("<think>\nI need it.\n{call}"));
    assert_eq!(unclosed, calls("I need it.", "", &[CORK]));
    let closed = read(&plain(), &format!("<think>Say {call}?</think>\n\nNo."));
    assert_eq!(closed, calls(&format!("Say {call}?"), "No.", &[]));
    let silent = read(&plain(), &format!("<think>{call}</think>"));
    assert!(
        silent.notes[0].contains("left in the reasoning"),
        "{silent:?}"
    );
}

#[test]
fn what_looks_like_a_call_and_is_none_stays_text_with_a_note() {
    for written in [
        r#"a <tool_call>{"name": "unknown"}</tool_call> "#,
        r#"<tool_call>{"name": "get_tide", "arguments": {"x"#,
        r#"<tool_call>{"name": "get_tide", "arguments": 3}"#,
        r#"<tool_call>{"name": "get_tide", "arguments": {}, "city": "Cork"}</tool_call>"#,
        r#"{"name": "unknown", "parameters": {}}"#,
        "<function=get_tide>\n<parameter=city>\nCork\n</parameter>\n",
        "[get_tide(\"Cork\")]",
        &format!("You could send {OBJECT}."),
        &format!("{OBJECT} is an example."),
    ] {
        let found = read(&plain(), written);
        assert_eq!(
            (&*found.text, found.calls.len(), found.notes.len()),
            (written, 0, 1)
        );
    }
    for written in [
        r#" {"name": "Ada"}"#,
        "1 <tool ",
        "[1] get_tide is a tool\n",
        "```\nx\n```",
    ] {
        assert_eq!(read(&plain(), written), calls("", written, &[]));
    }
}

#[test]
fn calls_that_are_not_allowed_are_noted() {
    let dialect = plain();
    let mut strict = tools().swap_remove(0);
    strict["function"]["strict"] = json!(true);
    let mut toolbox = Toolbox::new(&dialect, vec![Tool::new(&strict).unwrap()]);
    toolbox.parallel = false;
    let found = read_with(&dialect, &toolbox, &format!("[{OBJECT}, {OBJECT}]"));
    assert!(
        found.calls == [CORK] && found.notes[0].contains("wrote 2"),
        "{found:?}"
    );
    toolbox.validate = Some(|_, _| Err("no such city".into()));
    let found = read_with(&dialect, &toolbox, OBJECT);
    assert!(
        found.text == OBJECT && found.notes[0].ends_with("no such city"),
        "{found:?}"
    );
}

#[test]
fn text_that_is_no_call_streams_at_once() {
    let toolbox = toolbox(&plain());
    for start in ["Hello", "```rust\nfn", "{\"answer\"", "[1]"] {
        let mut reply = Reply::new(Markers::think(), Phase::Opening, &[], Some(&toolbox));
        reply.push(start);
        assert_eq!(reply.text, start);
    }
}

/// Each would take minutes if reading were quadratic.
#[test]
fn long_runs_of_broken_calls_come_back_whole() {
    let dialect = plain();
    let toolbox = toolbox(&dialect);
    for (start, unit) in [
        ("", "<function=get_tide><parameter=city>"),
        ("", "<tool_call>{\"a\": '"),
        ("<tool_call>", "["),
        ("a", " "),
    ] {
        let written = format!("{start}{}.", unit.repeat(100_000 / unit.len()));
        let mut reply = Reply::new(Markers::think(), Phase::Opening, &[], Some(&toolbox));
        reply.push(&written);
        assert!(reply.finish(true).calls.is_empty() && reply.text == written);
    }
}

#[test]
fn text_ends_before_the_first_stop_string_that_is_completed() {
    let mut rng = ChaCha8Rng::seed_from_u64(2);
    let mut word = |lens: std::ops::Range<usize>| -> String {
        let len = rng.random_range(lens);
        (0..len)
            .map(|_| ['a', 'é', ' '][rng.random_range(0..3)])
            .collect()
    };
    let toolbox = toolbox(&plain());
    for round in 0..300 {
        let text = word(0..20);
        let stops = [word(1..5), word(2..6)];
        let prefixes = (0..=text.len()).filter_map(|end| text.get(..end));
        let mut cut = prefixes.filter_map(|prefix| {
            let kept = stops.iter().filter_map(|stop| prefix.strip_suffix(stop));
            kept.min_by_key(|kept| kept.len())
        });
        let toolbox = Some(&toolbox).filter(|_| round % 2 == 0);
        let found = sort(&text, || {
            Reply::new(Markers::think(), Phase::Opening, &stops, toolbox)
        });
        assert_eq!(found.text, cut.next().unwrap_or(&text));
    }
}

#[test]
fn reasoning_is_only_at_the_start_and_holds_no_stop_string() {
    let stops = [".".to_owned()];
    for (written, reasoning, text) in [
        ("<think>\na. b\n</think>\n\nYes. No", "a. b", "Yes"),
        ("\n<think>\n\n</think>\n\nYes", "", "Yes"),
        ("<think>cut </thi", "cut </thi", ""),
        (" <thin", "", " <thin"),
        ("a <think>b</think>", "", "a <think>b</think>"),
    ] {
        let found = sort(written, || {
            Reply::new(Markers::think(), Phase::Opening, &stops, None)
        });
        assert_eq!(found, calls(reasoning, text, &[]));
    }
}
