//! Small templates for many forms, and a way to read an answer in any split.

use ptero_dialect::{Dialect, Phase, Reply, Tool, Toolbox};
use ptero_tokenizer::{ChatConfig, ChatTemplate};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

/// The tokens that end a turn in the templates that are tested.
pub const STOPS: [&str; 31] = [
    "<eos>",
    "</s>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|call|>",
    "<|calls|>",
    "<|return|>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    "<|END_OF_TURN_TOKEN|>",
    "<seed:eos>",
    "[e~[",
    "<end_of_sentence>",
    "<SPECIAL_12>",
    "<sep>",
    "<|role_end|>",
    "<|end_of_msg|>",
    "<|EOT|>",
    "<|ifm|im_end|>",
    "<｜hy_eos:opensource｜>",
    "<|content_model_end_sampling|>",
    "<|eos|>",
    "<|assistant_end|>",
    "<|observation|>",
    "<|stop|>",
];

/// For each form: its name, and how it renders `calls`.
const FORMS: [(&str, &str); 21] = [
    (
        "tagged JSON",
        "{% for c in calls %}<call>\n{{ c.function | tojson }}\n</call>{% endfor %}",
    ),
    (
        "bare JSON",
        "{% for c in calls %}{{ {'name': c.function.name, 'parameters': c.function.arguments} | tojson }}{% endfor %}",
    ),
    (
        "sorted keys",
        "<do>{{ calls | map(attribute='function') | list | tojson(sort_keys=true) }}</do>",
    ),
    ("whole calls", "[CALLS]{{ calls | tojson(indent=2) }}"),
    (
        "numbered list",
        "<|act|>[{% for c in calls %}{{ {'tool_call_id': loop.index0 | string, 'tool_name': c.function.name, 'parameters': c.function.arguments} | tojson }}{{ '' if loop.last else ',' }}{% endfor %}]<|/act|>",
    ),
    (
        "name as key",
        "<t>{% for c in calls %}{{ {c.function.name: c.function.arguments} | tojson }}{% endfor %}</t>",
    ),
    (
        "name and id",
        "{% for c in calls %}[RUN]{{ c.function.name }}[ID]{{ c.id }}[WITH]{{ c.function.arguments | tojson }}{% endfor %}",
    ),
    (
        "name in id",
        "<|all|>{% for c in calls %}<|one|>{{ c.id }}<|with|>{{ c.function.arguments | tojson }}<|done|>{% endfor %}<|/all|>",
    ),
    (
        "fenced text",
        "<｜a▁b｜>{% for c in calls %}<｜c｜>function<｜d｜>{{ c.function.name + '\n```json\n' + c.function.arguments + '\n```' }}<｜e｜>{% endfor %}",
    ),
    (
        "prose",
        "{% for c in calls %}{{ '\n' }}Action: {{ c.function.name }}\nInput: {{ c.function.arguments | tojson }}{% endfor %}",
    ),
    (
        "Python dict",
        "{% for c in calls %}<py>{{ c.function.name }} {{ c.function.arguments }}</py>{% endfor %}",
    ),
    (
        "Python call",
        "[{% for c in calls %}{{ c.function.name }}({% for k, v in c.function.arguments.items() %}{{ k }}={{ ([v] | string)[1:-1] }}{{ '' if loop.last else ', ' }}{% endfor %}){{ '' if loop.last else ', ' }}{% endfor %}]",
    ),
    (
        "parameter tags",
        "{% for c in calls %}<call>\n<f={{ c.function.name }}>\n{% for k, v in c.function.arguments.items() %}<p={{ k }}>\n{{ v }}\n</p>\n{% endfor %}</f>\n</call>{% endfor %}",
    ),
    (
        "key and value tags",
        "{% for c in calls %}<call>{{ c.function.name }}{% for k, v in c.function.arguments.items() %}<k>{{ k }}</k><v>{{ v if v is string else v | tojson }}</v>{% endfor %}</call>{% endfor %}",
    ),
    (
        "keys as tags",
        "{% for c in calls %}<use><{{ c.function.name }}>{% for k, v in c.function.arguments.items() %}<{{ k }}>{{ v }}</{{ k }}>{% endfor %}</{{ c.function.name }}></use>{% endfor %}",
    ),
    (
        "escaped tags",
        "{% for c in calls %}<f n={{ c.function.name }}>{% for k, v in c.function.arguments.items() %}<p n={{ k }}>{{ v | string | e }}</p>{% endfor %}</f>{% endfor %}",
    ),
    (
        "stated types",
        "<all>{% for c in calls %}<f n=\"{{ c.function.name }}\">{% for k, v in c.function.arguments.items() %}<p n=\"{{ k }}\" text=\"{{ 'yes' if v is string else 'no' }}\">{{ v if v is string else v | tojson }}</p>{% endfor %}</f>{% endfor %}</all>",
    ),
    (
        "JSON in tags",
        "{% for c in calls %}<f n='{{ c.function.name }}'>{% for k, v in c.function.arguments.items() %}<p n='{{ k }}'>{{ v | tojson }}</p>{% endfor %}</f>{% endfor %}",
    ),
    (
        "lines",
        "{% for c in calls %}@call {{ c.function.name }}\n{% for k, v in c.function.arguments.items() %}{{ k }}: {{ v | tojson }}\n{% endfor %}@end\n{% endfor %}",
    ),
    (
        "token as quote",
        "{% for c in calls %}<|call>run:{{ c.function.name }}{{ show(c.function.arguments) }}<call|>{% endfor %}",
    ),
    (
        "attributes",
        "{% for c in calls %}<tool name=\"{{ c.function.name }}\"{% for k, v in c.function.arguments.items() %} {{ k }}={{ v | tojson }}{% endfor %} />{% endfor %}",
    ),
];

const FRAME: &str = "{% macro show(v) %}{% if v is string %}<|q|>{{ v }}<|q|>\
    {% elif v is mapping %}{{ '{' }}{% for k, x in v.items() %}{{ k }}:{{ show(x) }}{{ '' if loop.last else ',' }}{% endfor %}}\
    {% else %}{{ v | tojson }}{% endif %}{% endmacro %}\
    {{ tools | tojson if tools }}{% for m in messages %}<|{{ m.role }}|>\
    {% if m.reasoning_content %}<ponder>{{ m.reasoning_content }}</ponder>{% endif %}{{ m.content }}\
    {% if m.tool_calls %}{% set calls = m.tool_calls %}CALLS{% endif %}<eos>{% endfor %}\
    {% if add_generation_prompt %}<|assistant|>{% endif %}";

/// Each part of an answer is a message of its own, on a channel.
pub const CHANNELS: &str = "{{ tools | tojson if tools }}{% for m in messages %}<|start|>{{ m.role }}\
    {% if m.thinking %}<|channel|>analysis<|message|>{{ m.thinking }}<|end|><|start|>assistant{% endif %}\
    {% if m.tool_calls %}{% set f = m.tool_calls[0].function %} to=functions.{{ f.name }}\
    <|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>\
    {% elif m.role == 'assistant' %}<|channel|>final<|message|>{{ m.content }}<|return|>\
    {% else %}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}\
    {% if add_generation_prompt %}<|start|>assistant{% endif %}";

pub fn own_templates() -> Vec<(String, String)> {
    let framed = FORMS.map(|(name, calls)| {
        (
            name.into(),
            FRAME.replacen("%}CALLS", &format!("%}}{calls}"), 1),
        )
    });
    let channels = ("channels".into(), CHANNELS.into());
    framed.into_iter().chain([channels]).collect()
}

pub fn own_template(name: &str) -> String {
    own_templates()
        .into_iter()
        .find(|it| it.0 == name)
        .unwrap()
        .1
}

pub fn learn(source: &str) -> Result<(ChatTemplate, Dialect), ptero_tokenizer::Error> {
    let mut config = ChatConfig::new(source);
    config.bos_token = Some("<bos>".into());
    config.eos_token = Some("<eos>".into());
    let template = ChatTemplate::new(config)?;
    let dialect = Dialect::learn(&template, None, &STOPS.map(String::from));
    Ok((template, dialect))
}

pub fn tools() -> Vec<Value> {
    let property = |kind| json!({"type": kind, "description": "A value"});
    let mut options = property("object");
    options["properties"] = json!({"depth": property("object"), "limit": property("integer")});
    options["properties"]["depth"]["properties"] = json!({"in": property("string")});
    let properties = json!({
        "city": property("string"), "note": property("string"), "days": property("integer"),
        "ratio": property("number"), "exact": property("boolean"), "options": options,
        "tags": {"type": "array", "items": {"type": "string"}, "description": "Words"},
    });
    let tool = |name| {
        let parameters = json!({"type": "object", "properties": properties, "required": []});
        let function = json!({"name": name, "description": "Does it", "parameters": parameters});
        json!({"type": "function", "function": function})
    };
    ["get_tide", "get_tide_table", "web-search"]
        .map(tool)
        .into()
}

pub fn toolbox(dialect: &Dialect) -> Toolbox {
    Toolbox::new(
        dialect,
        tools().iter().map(|it| Tool::new(it).unwrap()).collect(),
    )
}

#[derive(Debug, Default, PartialEq)]
pub struct Sorted {
    pub reasoning: String,
    pub text: String,
    /// Each call's name, a space, and its arguments.
    pub calls: Vec<String>,
    pub notes: Vec<String>,
}

/// Reads `written` whole, by characters and in seeded pieces, which must all give the same.
pub fn sort<'a>(written: &str, new_reply: impl Fn() -> Reply<'a>) -> Sorted {
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    let mut results = [usize::MAX, 1, 3, 9, 40].into_iter().map(|longest| {
        let mut reply = new_reply();
        let mut rest = written;
        while !rest.is_empty() && reply.phase() != Phase::Stopped {
            let len = rest.ceil_char_boundary(rng.random_range(1..=longest));
            reply.push(&rest[..len]);
            rest = &rest[len..];
        }
        let ending = reply.finish(true);
        let calls = ending.calls.iter();
        Sorted {
            calls: calls
                .map(|it| format!("{} {}", it.name, it.arguments_json))
                .collect(),
            reasoning: reply.reasoning,
            text: reply.text,
            notes: ending.notes,
        }
    });
    let first = results.next().unwrap();
    results.for_each(|other| assert_eq!(other, first, "{written:?}"));
    first
}

/// The name and the source of each template in the folder that `variable` names, or below it.
pub fn templates_in(variable: &str, below: &str) -> Vec<(String, String)> {
    let folder = std::env::var_os(variable).unwrap_or_else(|| panic!("set {variable}"));
    let entries = std::fs::read_dir(std::path::Path::new(&folder).join(below)).unwrap();
    let mut templates: Vec<_> = (entries.map(Result::unwrap))
        .filter_map(|entry| {
            let paths = [entry.path(), entry.path().join("model/chat_template.jinja")];
            let source = paths
                .iter()
                .find_map(|it| std::fs::read_to_string(it).ok())?;
            Some((entry.file_name().into_string().unwrap(), source))
        })
        .collect();
    templates.sort();
    assert!(!templates.is_empty());
    templates
}

pub fn real_templates() -> Vec<(String, String)> {
    if std::env::var_os("PTERO_TEST_TEMPLATES").is_some() {
        return templates_in("PTERO_TEST_TEMPLATES", "");
    }
    let model = std::env::var_os("PTERO_TEST_TOOL_MODEL").expect("set PTERO_TEST_TOOL_MODEL");
    let config = ChatConfig::from_dir(model).unwrap().unwrap();
    vec![("the tool model".into(), config.template)]
}
