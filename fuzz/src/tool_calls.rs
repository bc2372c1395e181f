//! A chat template, a zero byte, and an answer in the form that the template teaches.

use ptero_dialect::{Dialect, Phase, Reply, Tool, Toolbox};
use ptero_tokenizer::{ChatConfig, ChatOptions, ChatTemplate, Message};
use serde_json::json;

use crate::accepted;

/// Whether the answer holds a call.
pub fn run(input: &[u8]) -> bool {
    let input = String::from_utf8_lossy(input);
    let (source, answer) = input.split_once('\0').unwrap_or(("", &input));
    let Some(template) = accepted(ChatTemplate::new(ChatConfig::new(source))) else {
        return false;
    };
    let dialect = Dialect::learn(&template, None, &[]);
    let properties = json!({"a": {"type": "string"}, "b": {"type": "array"}});
    let definition = json!({"name": "f", "parameters": {"properties": properties}});
    let toolbox = Toolbox::new(&dialect, vec![Tool::new(&definition).unwrap()]);
    let read = |pieces: &mut dyn Iterator<Item = &str>| {
        let markers = dialect.markers().clone();
        let mut reply = Reply::new(markers, Phase::Opening, &[], Some(&toolbox));
        pieces.for_each(|piece| reply.push(piece));
        (reply.finish(true).calls, reply.text, reply.reasoning)
    };
    let whole = read(&mut [answer].into_iter());
    assert_eq!(whole, read(&mut answer.split_inclusive(|_| true)));

    let (calls, text, _) = whole;
    let mut message = Message::assistant(text);
    for call in &calls {
        assert!(call.arguments.is_object());
        message = message.with_tool_call("1", &call.name, call.arguments_json.clone().into());
    }
    let options = ChatOptions::default().with_tools(vec![definition]);
    accepted(dialect.fit(&template, &[message, Message::tool("1", "r")], &options));
    !calls.is_empty()
}

/// Forms that any model may write, and some that are learned.
pub fn seeds() -> Vec<Vec<u8>> {
    let template = |call: &str| {
        let each = "{% for m in messages %}{{ m.content }}{% for c in m.tool_calls %}";
        format!("{each}{{% set f = c.function %}}{call}{{% endfor %}}{{% endfor %}}\0")
    };
    let fields = "<f {{ f.name }}>{% for k, v in f.arguments.items() %}<{{ k }}>{{ v }}</{{ k }}>\
        {% endfor %}</f>";
    let seeds = [
        r#"So <tool_call>{"name": "f", "arguments": {"a": "\u00e9", "b": [1e999]}}</tool_call>"#
            .into(),
        "```python\n[f(a='x\\n', b=(True, {'c': None})), f()]\n```".into(),
        "{# </think> #}\0<think>a <function=f>\n<parameter=b>\n[1]\n</parameter></function>".into(),
        template(fields) + "<f f><a>1</a><b><item>2</item></b></f>",
        template("[RUN]{{ f.name }}:{{ c.id }}{{ f.arguments | tojson }}") + "[RUN]f:7{}",
    ];
    seeds.map(String::into_bytes).into()
}
