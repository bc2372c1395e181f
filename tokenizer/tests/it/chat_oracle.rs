//! The same prompts and ids as `apply_chat_template` in `transformers`.

use std::path::Path;

use ptero_tokenizer::{ChatConfig, ChatOptions, ChatTemplate, Message, Tokenizer};
use rand::Rng;
use rand::seq::IndexedRandom;
use serde_json::{Value, json};

use crate::fixtures;
use crate::support::{builtin, env_path, oracle, rng, text};

/// One for each place where Jinja in Python and minijinja differ, or where we step in.
const EXPRESSIONS: &[&str] = &[
    "{{ true }} {{ none }} {{ missing }} {{ 1.0 }} {{ 1e-7 }} {{ 1e21 }} {{ 7 // 2 }} {{ 'a' ~ 1 ~ none }}",
    "{{ [1, 'it\\'s', none, {'a': [true, '\\n\"']}] }} {{ {'a': 1} | string }}",
    "{{ '-' * 3 }} {{ 2 * 'ab' }} {{ [1] * 2 + [3] }} {{ 2 * 3 ** 2 * -1 }} {{ 7 % 4 * 2 }} {{ 1 < 2 < 3 }}",
    "{% set x = [0, 1, 2, 3] %}{{ x[3:0:-1] }} {{ x[-9:9:2] }} {{ x[1:][0] }} {{ x[1:3:-1] }} {{ [][::-1] }}",
    "{{ 'héllo'[1:-1] }} {{ ''[::-1] }} {{ 'héllo'.find('l') }} {{ 'ab'.count('') }} {{ 'é' | length }}",
    "{{ ' \\x1c a\\n' | trim }}|{{ 'xxaxx'.lstrip('x') }}|{{ ' a '.rstrip() }}|{{ 'a,b'.split(',') }}",
    "{% set x = {'b': [1, {}, []], 'a': 'é🙂<\\n', 1: 1.5e-9, 'c': none} %}{{ x | tojson }}{{ x | tojson(indent=2) }}",
    "{{ {'b': 'é🙂', 'a': [true, 2]} | tojson(ensure_ascii=true, sort_keys=true, separators=(',', ':')) }}",
    "{{ none is iterable }} {{ 'a' is iterable }} {{ 'a' is sequence }} {{ missing | length }} {{ tools is none }}",
    "{% set ns = namespace(all=[]) %}{% for m in messages %}{% set ns.all = ns.all + [m] %}{% endfor %}{{ ns.all[0].role }}",
    "{% for i in range(9, 0, -2) if i != 5 %}{% if i == 7 %}{% continue %}{% endif %}{{ i }}{{ loop.cycle('a', 'b') }}{% else %}no{% endfor %}",
    "{% macro down(n, mark='.') %}{{ n }}{{ mark }}{{ down(n - 1) if n }}{% endmacro %}{{ down(3, mark='!') }}",
    "{% set block %} a {{ 1 }} {% endset %}{{ block | trim | upper }}{% filter upper %}b{% endfilter %}{% with c = 2 %}{{ c }}{% endwith %}",
    "{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | map('upper') | join(', ') }}",
    "{% for k, v in dict(b=1, a=2).items() %}{{ k }}{{ v }}{% endfor %}{{ {'b': 1, 'a': 2} | dictsort | first | last }}",
    "{{ 'a\\nb' | indent(2) }} {{ 'aXa' | replace('a', 'bb') }} {{ '+'.join(['a', 'b']) }} {{ '{}!'.format(1) }} {{ '%03d' | format(5) }}",
    "  {% if true %}\r\n a\r\n  {% endif %}\n{% generation %}b{% endgeneration %}\n{% raw %}{{ 2 * 3 }}{% endraw %}\n",
    "{{ strftime_now('%d %b %Y') | length }} {{ strftime_now is defined }}",
    "{{ raise_exception('no') }}",
];

struct Case {
    /// What `transformers` renders.
    reference: ChatConfig,
    ours: ChatTemplate,
    messages: Vec<Message>,
    options: ChatOptions,
}

#[derive(serde::Deserialize)]
struct Expected {
    text: String,
    ids: Vec<u32>,
}

/// Random conversations, with reasoning, tool calls and, if `with_tools`, tool definitions.
fn cases(reference: &ChatConfig, ours: &ChatTemplate, with_tools: bool) -> Vec<Case> {
    let mut rng = rng(2);
    let case = |_| {
        let mut messages = Vec::new();
        for index in 0..rng.random_range(1..6) {
            let roles = [
                if index == 0 { "system" } else { "tool" },
                "user",
                "assistant",
            ];
            let content = text(&mut rng, 8, &["<think>\n", "\n</think>\n\n"]);
            let mut message = Message::new(*roles.choose(&mut rng).unwrap(), content);
            let call = json!({"function": {"name": "f", "arguments": {"z": text(&mut rng, 4, &[]), "a": [1, 0.5]}}});
            let extra = match rng.random_range(0..8) {
                0 => Some(("tool_calls", json!(vec![call; rng.random_range(1..3)]))),
                1 => Some(("reasoning_content", text(&mut rng, 4, &[]).into())),
                2 => Some(("reasoning", text(&mut rng, 4, &[]).into())),
                3 => Some(("tool_calls", Value::Null)),
                _ => None,
            };
            if let Some((name, value)) = extra.filter(|_| message.role == "assistant") {
                message.extra.insert(name.into(), value);
            }
            messages.push(message);
        }
        let mut options = ChatOptions::default().with_generation_prompt(rng.random());
        options.enable_thinking = *[None, Some(true), Some(false)].choose(&mut rng).unwrap();
        options
            .variables
            .insert("date_string".into(), "01 Feb 2025".into());
        if with_tools && rng.random_ratio(1, 3) {
            options.tools.push(
                json!({"name": "f", "description": text(&mut rng, 4, &[]), "parameters": {}}),
            );
        }
        Case {
            reference: reference.clone(),
            ours: ours.clone(),
            messages,
            options,
        }
    };
    (0..150).map(case).collect()
}

fn check(tokenizer_file: &Path, cases: &[Case]) {
    let describe = |Case {
                        reference,
                        messages,
                        options,
                        ..
                    }: &Case| {
        let mut keywords = options.variables.clone();
        keywords.insert(
            "add_generation_prompt".into(),
            options.add_generation_prompt.into(),
        );
        keywords.extend(
            options
                .enable_thinking
                .map(|on| ("enable_thinking".into(), on.into())),
        );
        keywords.extend(
            options
                .tools
                .first()
                .map(|_| ("tools".into(), options.tools.clone().into())),
        );
        json!({"config": reference, "messages": messages, "options": keywords})
    };
    let request = json!({"tokenizer": tokenizer_file, "cases": cases.iter().map(describe).collect::<Value>()});
    let expected: Vec<Option<Expected>> = oracle("chat.py", &request);
    assert_eq!(expected.len(), cases.len());
    assert!(
        expected.iter().flatten().count() > cases.len() * 3 / 4,
        "too many cases raise"
    );

    let tokenizer = Tokenizer::from_file(tokenizer_file).unwrap();
    for (
        Case {
            ours,
            messages,
            options,
            ..
        },
        expected,
    ) in cases.iter().zip(expected)
    {
        let context = format!("{messages:?} in {:.200}", ours.config().template);
        match (ours.render(messages, options), expected) {
            (Ok(text), Some(expected)) => {
                assert_eq!(text, expected.text, "{context}");
                assert_eq!(
                    tokenizer.encode_chat(ours, messages, options).unwrap(),
                    expected.ids,
                    "{context}"
                );
            }
            (ours, expected) => assert!(
                ours.is_err() && expected.is_none(),
                "{ours:?} for {context}"
            ),
        }
    }
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON and PTERO_TEST_MODEL"]
fn smollm2_qwen3_and_single_expressions_match() {
    let model = env_path("PTERO_TEST_MODEL");
    let smollm2 = ChatConfig::from_dir(&model).unwrap().unwrap();
    let qwen3 = builtin("qwen3");
    let mut all = cases(
        &smollm2,
        &ChatTemplate::new(smollm2.clone()).unwrap(),
        false,
    );
    all.extend(cases(&smollm2, &builtin("smollm2_135m"), false));
    all.extend(cases(qwen3.config(), &qwen3, false));
    all.extend(EXPRESSIONS.iter().map(|&source| Case {
        reference: ChatConfig::new(source),
        ours: ChatTemplate::new(ChatConfig::new(source)).unwrap(),
        messages: vec![Message::user("hi")],
        options: ChatOptions::default(),
    }));
    check(&model.join("tokenizer.json"), &all);
}

mod shared_data {
    use super::*;

    #[test]
    #[ignore = "needs PTERO_TEST_PYTHON and PTERO_TEST_DATA"]
    fn llama_3_2_and_its_built_in_form_match() {
        let file = env_path("PTERO_TEST_DATA").join("tokenizers/llama3.2-tokenizer_config.json");
        let llama = ChatConfig::from_bytes(&std::fs::read(file).unwrap(), None)
            .unwrap()
            .unwrap();
        let mut all = cases(&llama, &ChatTemplate::new(llama.clone()).unwrap(), true);
        all.extend(cases(&llama, &builtin("llama3"), false));

        let tokenizer = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&tokenizer, fixtures::byte_level_json().to_string()).unwrap();
        check(tokenizer.path(), &all);
    }
}
