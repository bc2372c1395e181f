//! Gemma 4's reasoning and tool calls, on a toy that has its markers as special tokens.

use std::ops::ControlFlow;

use ptero_runner_llama::{Answer, ChatConfig, Generation, Manifest, Message, Model, Prompt, Stop};
use serde_json::{Value, json};

use crate::support::toy::{END, Toy, byte_tokenizer};

/// The layout of Gemma 4's template. A tool's result stays inside the model's turn.
const TEMPLATE: &str = "{{ bos_token }}{% macro show(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>\
    {% elif v is mapping %}{{ '{' }}{% for k, x in v | dictsort %}{{ k }}:{{ show(x) }}\
    {{ '' if loop.last else ',' }}{% endfor %}}{% else %}{{ v | tojson }}{% endif %}{% endmacro %}\
    {% if tools or enable_thinking %}<|turn>system\n{{ '<|think|>' if enable_thinking }}\
    {% for t in tools or [] %}<|tool>{{ show(t.function) }}<tool|>{% endfor %}<turn|>\n{% endif %}\
    {% for m in messages %}{% if m.role == 'tool' %}<|tool_response>{{ m.content }}<tool_response|>\
    {% else %}<|turn>{{ 'model' if m.role == 'assistant' else m.role }}\n\
    {% if m.reasoning_content and m.tool_calls %}<|channel>thought\n{{ m.reasoning_content }}\n<channel|>\
    {% endif %}{% for c in m.tool_calls or [] %}<|tool_call>call:{{ c.function.name }}\
    {{ show(c.function.arguments) }}<tool_call|>{% endfor %}{{ m.content or '' }}\
    {% if not m.tool_calls %}<turn|>\n{% elif loop.last %}<|tool_response>{% endif %}{% endif %}{% endfor %}\
    {% if add_generation_prompt and messages[-1].role != 'tool' %}<|turn>model\n{% endif %}";

const MARKERS: [&str; 7] = [
    "<bos>",
    "<|think|>",
    "<|tool>",
    "<tool|>",
    "<tool_response|>",
    "<|tool_response>",
    "<|\"|>",
];
/// What the toy says. Each piece is a token, which it can say only once.
const CALL: &[&str] = &[
    "<|channel>",
    "thought\nAsk the tool.\n",
    "<channel|>",
    "<|tool_call>",
    "call:tide{days:2,port:",
    "<|\"|>",
    "Cork, \"IE\"<|\"|>}",
    "<tool_call|>",
    "<|tool_response>",
];
const TEXT: &[&str] = &[
    "<|channel>",
    "thought\nEasy.\n",
    "<channel|>",
    "High at six.",
];

/// Ours, and Google's and vLLM's if `PTERO_TEST_TEMPLATES` names a folder with them.
fn templates() -> Vec<String> {
    let folder = std::env::var_os("PTERO_TEST_TEMPLATES");
    let entries = folder
        .into_iter()
        .flat_map(|it| std::fs::read_dir(it).unwrap());
    let paths = entries.map(|entry| entry.unwrap().path());
    let is_gemma4 = |name: &str| name.contains("gemma-4-") || name.contains("gemma4.");
    let real = paths.filter(|path| is_gemma4(&path.file_name().unwrap().to_string_lossy()));
    let real = real.map(|path| std::fs::read_to_string(path).unwrap());
    real.chain([TEMPLATE.into()]).collect()
}

fn open(template: &str, script: &'static [&'static str]) -> Model {
    let others = MARKERS.into_iter().filter(|it| !script.contains(it));
    let added = [&["<|turn>", "<turn|>"], script, &Vec::from_iter(others)].concat();
    let mut tokenizer: Value = serde_json::from_str(&byte_tokenizer(&added)).unwrap();
    for token in tokenizer["added_tokens"].as_array_mut().unwrap() {
        token["special"] = token["content"].as_str().unwrap().starts_with('<').into();
    }
    let id = |text| 256 + added.iter().position(|it| *it == text).unwrap() as u32;
    let toy = Toy {
        context: 2048,
        script,
        spare_tokens: added.len() - 2 - script.len(),
        ..Toy::default()
    };
    let mut manifest = Manifest::new("toy", 256 + added.len() as u32);
    let mut chat = ChatConfig::new(template);
    chat.bos_token = Some("<bos>".into());
    manifest.chat_template = Some(chat);
    manifest.stop_ids = vec![END, id("<|tool_response>")];
    let mut program = toy.builder();
    program.add_named_data(Manifest::KEY, manifest.to_bytes());
    program.add_named_data(Manifest::TOKENIZER_KEY, tokenizer.to_string());
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("toy.pte");
    program.write_to_path(&path).unwrap();
    Model::open(path).unwrap()
}

fn ask(model: &mut Model, messages: &[Message]) -> Answer {
    let port = json!({"type": "string", "description": "A town"});
    let days = json!({"type": "integer", "description": "How many"});
    let parameters = json!({"type": "object", "properties": {"port": port, "days": days}});
    let tool = json!({"name": "tide", "description": "Tides", "parameters": parameters});
    let settings = json!({
        "tools": [{"type": "function", "function": tool}],
        "chat_template_kwargs": {"enable_thinking": true},
    });
    let mut generation = Generation::default();
    generation.separate_reasoning = true;
    generation.update(settings.as_object().unwrap()).unwrap();
    let prompt = Prompt::Messages(messages);
    (model.generate(prompt, &generation, |_| ControlFlow::Continue(()))).unwrap()
}

#[test]
fn reasoning_and_calls_come_apart_and_a_result_goes_back() {
    for template in templates() {
        let mut messages = vec![Message::user("Tide at Cork?")];
        let answer = ask(&mut open(&template, TEXT), &messages);
        assert_eq!(
            (answer.reasoning.trim(), &*answer.text),
            ("Easy.", "High at six.")
        );
        assert_eq!(answer.stop, Stop::StopToken);

        let mut model = open(&template, CALL);
        let answer = ask(&mut model, &messages);
        assert_eq!(
            (answer.reasoning.trim(), &*answer.text),
            ("Ask the tool.", "")
        );
        let [call] = &answer.tool_calls[..] else {
            panic!("{answer:?}");
        };
        let arguments = json!({"days": 2, "port": "Cork, \"IE\""});
        assert_eq!((&*call.name, &call.arguments), ("tide", &arguments));

        messages.extend([answer.to_message(), Message::tool(&call.id, "six")]);
        ask(&mut model, &messages);
        let fed = model.tokenizer().unwrap().decode(model.decoder().tokens());
        let (_, turn) = fed.rsplit_once("<|turn>model\n").unwrap();
        let (own, result) = turn.split_once("<|tool_response>").unwrap();
        assert!(
            own.contains("Ask the tool.") && own.ends_with("}<tool_call|>"),
            "{fed}"
        );
        let (result, _) = result.split_once("<tool_response|>").unwrap();
        assert!(result.contains("six"), "{fed}");
    }
}
