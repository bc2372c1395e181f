//! Any valid conversation arrives whole, whatever the template refuses or skips.

use ptero_dialect::RESPONSE_SCHEMA;
use ptero_tokenizer::{ChatConfig, ChatOptions, Message};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::json;

use crate::support::{learn, own_template, own_templates, real_templates, templates_in, tools};

const TURN: &str = "<{{ m.role }}>{{ m.content }}";
const CALLS: &str = "{% for c in m.tool_calls %}<call>{{ c.function | tojson }}</call>{% endfor %}";

/// Templates that each have one whim.
fn fussy() -> Vec<(String, String)> {
    let refuse = |when: &str| format!("{{{{ raise_exception('no') if {when} }}}}{TURN}{CALLS}");
    let bodies = [
        format!("{{% if m.role != 'system' %}}{TURN}{{% endif %}}"),
        format!("{{% if m.role in ['user', 'assistant'] %}}{TURN}{CALLS}{{% endif %}}"),
        format!("{{% if m.tool_calls %}}{CALLS}{{% else %}}{TURN}{{% endif %}}"),
        "{{ m.content if loop.last }}".into(),
        "<{{ m.role }}>{% for part in m.content %}{{ part.text }}{% endfor %}".into(),
        refuse("m.role != ['user', 'assistant'][loop.index0 % 2]"),
        refuse("m.role == 'system' and not loop.first"),
        refuse("m.tool_calls | length > 1"),
        refuse("m.role == 'tool' and m.tool_call_id | length != 9"),
        refuse("tools"),
    ];
    let whole = |body| format!("{{% for m in messages %}}{body}<eos>{{% endfor %}}");
    let builtin = ChatConfig::builtin_names().filter_map(|it| ChatConfig::builtin(it).unwrap());
    let sources = bodies
        .map(whole)
        .into_iter()
        .chain(builtin.map(|it| it.template));
    sources.map(|source| (source.clone(), source)).collect()
}

/// A conversation that OpenAI's interface accepts, and the texts that must arrive.
fn conversation(rng: &mut impl Rng) -> (Vec<Message>, Vec<String>) {
    let mut texts = Vec::new();
    let mut text = || {
        texts.push(format!("text{}x", texts.len()));
        texts[texts.len() - 1].clone()
    };
    let mut messages = Vec::new();
    for _ in 0..rng.random_range(1..6) {
        let roles = ["system", "developer", "user", "user", "assistant", "", ""];
        let role = roles[rng.random_range(0..roles.len())];
        if !role.is_empty() {
            messages.push(Message::new(role, text()));
            continue;
        }
        let mut caller = Message::assistant(if rng.random_bool(0.3) {
            text()
        } else {
            String::new()
        });
        let mut results = Vec::new();
        for _ in 0..rng.random_range(1..3) {
            let id = format!("call_{:016x}", rng.random::<u64>());
            let arguments = match rng.random_range(0..6) {
                0 => format!("{{broken {}", text()),
                1 => json!({"city": text(), "days": 2}).to_string(),
                _ => json!({"city": text()}).to_string(),
            };
            caller = caller.with_tool_call(&id, "get_tide", arguments.into());
            results.insert(0, Message::tool(id, text()));
        }
        messages.push(caller);
        messages.extend(results);
    }
    (messages, texts)
}

fn prompt(source: &str, messages: &[Message], options: &ChatOptions) -> String {
    let (template, dialect) = learn(source).unwrap();
    let (messages, options) = dialect.fit(&template, messages, options).unwrap();
    template.render(&messages, &options).unwrap()
}

fn check(templates: Vec<(String, String)>, rounds: usize) {
    let mut failures = Vec::new();
    for (name, source) in templates {
        let Ok((template, dialect)) = learn(&source) else {
            continue;
        };
        let rng = &mut ChaCha8Rng::seed_from_u64(3);
        failures.extend((0..rounds).find_map(|round| {
            let (messages, mut texts) = conversation(rng);
            let mut options = ChatOptions::default();
            if round % 3 > 0 {
                options.tools = tools();
                options
                    .tools
                    .push(json!({"type": "function", "function": {"name": "bare_tool"}}));
                texts.extend(["web-search", "bare_tool"].map(String::from));
            }
            let (fitted, options) = dialect.fit(&template, &messages, &options).unwrap();
            let lost = match template.render(&fitted, &options) {
                Ok(prompt) => texts.into_iter().find(|it| !prompt.contains(it))?,
                Err(error) => error.to_string(),
            };
            Some(format!("{name}: {lost} in {}", json!(messages)))
        }));
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
}

#[test]
fn every_conversation_arrives_whole() {
    check(fussy(), 18);
    check(own_templates(), 6);
}

#[test]
#[ignore = "needs PTERO_TEST_DATA"]
fn shared_data_templates_take_every_conversation() {
    check(templates_in("PTERO_TEST_DATA", "cases"), 12);
}

#[test]
#[ignore = "needs PTERO_TEST_TEMPLATES or PTERO_TEST_TOOL_MODEL"]
fn real_templates_take_every_conversation() {
    check(real_templates(), 6);
}

#[test]
fn a_conversation_that_shows_whole_is_rendered_as_it_is() {
    let source = own_template("tagged JSON");
    let caller = Message::assistant("a").with_tool_call("1", "get_tide", json!({"days": 1}));
    let messages = [
        Message::user("b"),
        Message::system("c"),
        caller,
        Message::tool("1", "d"),
    ];
    let options = ChatOptions::default().with_tools(tools());
    let unfitted = learn(&source).unwrap().0.render(&messages, &options);
    assert_eq!(prompt(&source, &messages, &options), unfitted.unwrap());
}

#[test]
fn each_result_follows_its_own_call_where_a_turn_holds_one() {
    let caller = Message::assistant("").with_tool_call("1", "f", json!({}));
    let caller = caller.with_tool_call("2", "g", json!({}));
    let messages = [caller, Message::tool("2", "G"), Message::tool("1", "F")];
    let call =
        |name| format!(r#"<assistant><call>{{"name": "{name}", "arguments": {{}}}}</call><eos>"#);
    let expected = format!("{}<tool>F<eos>{}<tool>G<eos>", call("f"), call("g"));
    assert_eq!(
        prompt(&fussy()[7].1, &messages, &ChatOptions::default()),
        expected
    );
}

#[test]
fn a_template_that_skips_the_system_role_still_shows_prompt_tools_and_schema() {
    let mut options = ChatOptions::default().with_tools(vec![json!({"name": "f"})]);
    options
        .variables
        .insert(RESPONSE_SCHEMA.into(), json!({"type": "array"}));
    let messages = [Message::system("Rhyme."), Message::user("Hi")];
    let prompt = prompt(&fussy()[0].1, &messages, &options);
    assert!(
        prompt.starts_with("<user>Rhyme.\n\n") && prompt.ends_with("\n\nHi<eos>"),
        "{prompt}"
    );
    assert!(prompt.contains(r#"{"type":"array"}"#) && prompt.contains(r#"{"name":"f"}"#));
}

/// It would take minutes if fitting were quadratic in either.
#[test]
fn many_keys_and_many_turns_are_fitted() {
    let mut first = Message::user("Hi");
    first
        .extra
        .extend((0..4000).map(|index| (format!("k{index}"), json!(1))));
    let turns = (0..1000).map(|index| Message::new(["assistant", "user"][index % 2], "x"));
    let messages: Vec<_> = [first].into_iter().chain(turns).collect();
    let options = ChatOptions::default().with_tools(tools());
    assert!(prompt(&fussy()[0].1, &messages, &options).contains("web-search"));
}
