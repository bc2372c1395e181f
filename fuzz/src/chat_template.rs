//! A chat template, bare or inside a `tokenizer_config.json`.

use std::time::UNIX_EPOCH;

use ptero_tokenizer::{ChatConfig, ChatOptions, ChatTemplate, Message};

use crate::accepted;

/// Whether the input renders a conversation.
pub fn run(input: &[u8]) -> bool {
    let config = accepted(ChatConfig::from_bytes(input, None)).flatten();
    let config = config.unwrap_or_else(|| ChatConfig::new(String::from_utf8_lossy(input)));
    let messages = [
        Message::system("Be brief."),
        Message::user("é <|im_end|>"),
        Message::assistant("<think>a</think>b"),
    ];
    let options = ChatOptions::default().with_time(UNIX_EPOCH);
    accepted(ChatTemplate::new(config).and_then(|it| it.render(&messages, &options))).is_some()
}

/// The built-in templates, a configuration, and the rest of the language.
pub fn seeds() -> Vec<Vec<u8>> {
    let builtin = ["llama3", "qwen3", "gemma", "smollm2_135m"]
        .map(|name| ChatConfig::builtin(name).unwrap().unwrap().template);
    let others = [
        r#"{"eos_token": {"content": "</s>"}, "chat_template": [{"name": "default", "template": "x"}]}"#,
        "{% macro m(a, b=2) %}{{ a * b }}{% endmacro %}{{ m('x') ~ (3 ** 2 // 5 % 7) ~ m(3, 4) }}",
        "{% set n = namespace(s=[]) %}{% for i in range(1, 9, 2) %}{% set n.s = n.s + [i] %}\
         {% if loop.last %}{% break %}{% endif %}{% endfor %}{{ n.s[::-1] | tojson(indent=2) }}",
        "{{ messages | map(attribute='role') | select('ne', 'user') | list | sort | join(', ') }}",
        "{% set t %}a b{% endset %}{{ t.split(' ')[0].strip().replace('a', 'bb') | indent(2) | upper }}",
        "{% for k, v in messages[0].items() %}{{ k | length }}{{ v[1:3] }}{% endfor %}{{ strftime_now('%d %b %Y') }}",
        "{% filter trim %} {{ 1.5 | round | int | abs }} {{ {'a': (1, none)} | string }} {% endfilter %}",
    ];
    (builtin
        .into_iter()
        .map(Vec::from)
        .chain(others.map(Vec::from)))
    .collect()
}
