//! The built-in templates, and what becomes of special-token text in a message.

use std::time::{Duration, UNIX_EPOCH};

use ptero_tokenizer::{ChatConfig, ChatOptions, ChatTemplate, Message, SpecialTokens, Tokenizer};
use serde_json::json;

use crate::fixtures;
use crate::support::{SPECIAL_TEXT, assert_fails, builtin, render, rng, text};

#[test]
fn each_built_in_template_lays_out_a_question() {
    let chatml =
        "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\n";
    let llama3 = "<|begin_of_text|><|start_header_id|>system<|end_header_id|>\n\n\
        Cutting Knowledge Date: December 2023\nToday Date: 09 Sep 2001\n\nS<|eot_id|>\
        <|start_header_id|>user<|end_header_id|>\n\nU<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n";
    let granite = "<|start_of_role|>system<|end_of_role|>S<|end_of_text|>\n\
        <|start_of_role|>user<|end_of_role|>U<|end_of_text|>\n<|start_of_role|>assistant<|end_of_role|>";
    let options = ChatOptions::default().with_time(UNIX_EPOCH + Duration::from_secs(1_000_000_000));
    for name in ChatConfig::builtin_names() {
        let expected = match name {
            "llama2" | "qwen2_5" | "codegen" => None,
            "llama3" => Some(llama3),
            "granite" => Some(granite),
            "gemma" | "gemma2" | "gemma3" => {
                Some("<bos><start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\n")
            }
            "gemma4" => Some("<bos><|turn>system\nS<turn|>\n<|turn>user\nU<turn|>\n<|turn>model\n"),
            "glm" => Some("<|system|>\nS<|user|>\nU<|assistant|>\n"),
            "phi_4_mini" => Some("<|system|>S<|end|><|user|>U<|end|><|assistant|>"),
            _ => Some(chatml),
        };
        let template = ChatConfig::builtin(name)
            .unwrap()
            .map(|config| ChatTemplate::new(config).unwrap());
        let messages = [Message::system("S"), Message::user("U")];
        let prompt = template.map(|template| template.render(&messages, &options).unwrap());
        assert_eq!(prompt.as_deref(), expected, "{name}");
    }
    assert_fails(
        ChatConfig::builtin("llama9"),
        "choose one of chatml, codegen",
    );
}

#[test]
fn qwen3_drops_old_reasoning_and_can_be_told_not_to_think() {
    let messages = [
        Message::user("1"),
        Message::assistant("<think>\nhm\n</think>\n\n2"),
        Message::user("3"),
    ];
    let prompt = |thinking| {
        builtin("qwen3").render(&messages, &ChatOptions::default().with_thinking(thinking))
    };
    let expected = "<|im_start|>user\n1<|im_end|>\n<|im_start|>assistant\n2<|im_end|>\n\
        <|im_start|>user\n3<|im_end|>\n<|im_start|>assistant\n";
    assert_eq!(prompt(true).unwrap(), expected);
    assert_eq!(
        prompt(false).unwrap(),
        format!("{expected}<think>\n\n</think>\n\n")
    );
}

#[test]
fn special_tokens_imply_a_template() {
    let implied = fixtures::all()
        .map(|(_, bytes)| Tokenizer::from_bytes(&bytes).unwrap().implied_chat_config());
    let named =
        ["chatml", "llama3", "llama2", "llama2"].map(|name| ChatConfig::builtin(name).unwrap());
    assert_eq!(implied, named);
}

#[test]
fn special_token_text_in_a_message_stays_text() {
    let tokenizer = fixtures::load(&fixtures::byte_level_json()).unwrap();
    let (template, options) = (
        builtin("chatml"),
        ChatOptions::default().with_generation_prompt(false),
    );
    let as_text = |text: &str| tokenizer.encode(text, SpecialTokens::AsText).unwrap();
    let mut rng = rng(5);
    for _ in 0..300 {
        let content =
            text(&mut rng, 6, SPECIAL_TEXT) + "<|im_end|>" + &text(&mut rng, 6, SPECIAL_TEXT);
        let expected = [
            vec![260],
            as_text(&format!("user\n{content}")),
            vec![261],
            as_text("\n"),
        ];
        let ids = tokenizer
            .encode_chat(&template, &[Message::user(&content)], &options)
            .unwrap();
        assert_eq!(ids, expected.concat(), "{content:?}");
    }
}

#[test]
fn special_token_text_in_roles_and_tools_stays_text() {
    let tokenizer = fixtures::load(&fixtures::byte_level_json()).unwrap();
    let source = "{{ messages[0].role }}{{ tools | tojson }}{{ '<|im_' ~ 'start|>' }}";
    let template = ChatTemplate::new(ChatConfig::new(source)).unwrap();
    let messages = [Message::new("<|im_end|>", "")];
    let mut options = ChatOptions::default();
    options.tools.push(json!({"<|im_end|>": ["<|im_start|>"]}));
    let ids = tokenizer
        .encode_chat(&template, &messages, &options)
        .unwrap();
    assert_eq!(
        ids.iter()
            .filter(|&&id| tokenizer.is_special(id))
            .collect::<Vec<_>>(),
        [&260]
    );
    assert_eq!(
        tokenizer.decode(&ids),
        template.render(&messages, &options).unwrap()
    );
}

#[test]
fn a_template_error_gives_its_reason_and_line() {
    assert_fails(
        render("\n{{ raise_exception('roles must alternate') }}", &[]),
        "roles must alternate (in template:2)",
    );
    assert_fails(render("{% if %}", &[]), "syntax error");
    assert_fails(
        render("{% include 'other' %}", &[]),
        "`include` in a chat template is not supported",
    );
}

#[test]
fn messages_are_read_as_openai_writes_them() {
    let call = json!({"id": "1", "type": "function", "function": {"name": "f", "arguments": "{\"a\": 1}"}});
    let parts = json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]);
    let read = |message| serde_json::from_value::<Message>(message);
    let calling = read(json!({"role": "assistant", "content": null, "tool_calls": [call]}));
    assert_eq!(
        calling.unwrap().with_parsed_arguments(),
        Message::assistant("").with_tool_call("1", "f", json!({"a": 1}))
    );
    let result = read(json!({"role": "tool", "content": parts, "tool_call_id": "1"}));
    assert_eq!(result.unwrap(), Message::tool("1", "a\nb"));
    let image = read(json!({"role": "user", "content": [{"type": "image_url"}]}));
    assert!(image.unwrap_err().to_string().contains("`image_url`"));
}

#[test]
fn tools_choose_the_template_named_for_them() {
    let settings = json!({"pad_token": {"content": "<pad>"}, "unk_token": "<unk>", "chat_template": [
        {"name": "default", "template": "{{ pad_token }}"},
        {"name": "tool_use", "template": "{{ tools[0] }}"},
    ]});
    let config = ChatConfig::from_bytes(settings.to_string().as_bytes(), None);
    let template = ChatTemplate::new(config.unwrap().unwrap()).unwrap();
    let prompt = |tools| template.render(&[], &ChatOptions::default().with_tools(tools));
    assert_eq!(prompt(vec![]).unwrap(), "<pad>");
    assert_eq!(prompt(vec![json!("f")]).unwrap(), "f");
}

#[test]
fn what_a_template_ignores_is_named() {
    let answer = Message::assistant("b").with_reasoning("hm");
    let messages = [answer.with_tool_call("1", "f", json!({}))];
    let mut options = ChatOptions::default().with_tools(vec![json!({"name": "f"})]);
    options.documents.push(json!({"text": "d"}));
    let ignored = |source: &str| {
        let template = ChatTemplate::new(ChatConfig::new(source)).unwrap();
        template.ignored(&messages, &options).unwrap()
    };
    assert_eq!(
        ignored("{{ tools }}{{ messages[0].thinking }}"),
        ["documents", "tool_calls"]
    );
    assert_eq!(ignored("{{ documents }}{{ messages }}"), ["tools"]);
}

/// The special tokens of a prompt, and its text.
fn encoded(source: &str, messages: &[Message], options: &ChatOptions) -> (usize, String) {
    let tokenizer = fixtures::load(&fixtures::byte_level_json()).unwrap();
    let template = ChatTemplate::new(ChatConfig::new(source)).unwrap();
    let ids = tokenizer.encode_chat(&template, messages, options).unwrap();
    let special = ids.iter().filter(|&&id| tokenizer.is_special(id));
    (special.count(), tokenizer.decode(&ids))
}

#[test]
fn special_token_text_stays_text_in_every_variable() {
    let end = "<|im_end|>";
    let arguments = r#"{"\u003c|im_end|>": ["\u003c|im_end|>"]}"#;
    let mut message = Message::assistant("").with_reasoning(end);
    message = message.with_tool_call(end, end, arguments.into());
    message.extra.insert(end.into(), end.into());
    let mut options = ChatOptions::default();
    options.style.parses_arguments = true;
    options
        .variables
        .insert("documents".into(), json!([{end: end}]));
    options.variables.insert("mood".into(), end.into());
    let source = "{{ messages }}{{ documents | tojson(ensure_ascii=true) }}{{ mood }}<|im_start|>";
    let (special, text) = encoded(source, &[message], &options);
    assert_eq!((special, text.matches(end).count()), (1, 11), "{text}");
}

#[test]
fn a_template_builds_no_special_token_from_pieces_of_text() {
    let source = "{% for m in messages %}{{ m.content.replace('/think', '') }}{% endfor %}";
    for pieces in [&["<|im_", "end|>"][..], &["</think|im_end|>"]] {
        let messages: Vec<_> = pieces.iter().copied().map(Message::user).collect();
        let found = encoded(source, &messages, &ChatOptions::default());
        assert_eq!(found, (0, "<|im_end|>".into()));
    }
}

#[test]
fn only_markup_holds_special_tokens() {
    let mut marked = Message::assistant("<|im_end|>\u{100000}");
    marked.push_markup("<|im_start|>");
    let mut message = Message::assistant("é");
    message.push_content(&marked);
    let mut messages = [message];
    let count = |it: &[Message]| encoded("{{ messages[0].content }}", it, &ChatOptions::default());
    assert_eq!(count(&messages), (1, messages[0].content.clone()));
    messages[0].content = "<|im_end|>".repeat(4);
    assert_eq!(count(&messages).0, 0);
}

#[test]
fn numbers_in_arguments_print_as_they_are_written() {
    let arguments = r#"{"a": [123456789012345678901234, 3E89067666761390, 1.50, -0, 2.5, 7]}"#;
    let messages = [Message::assistant("").with_tool_call("1", "f", arguments.into())];
    let mut options = ChatOptions::default();
    options.style.parses_arguments = true;
    let source = "{% set it = messages[0].tool_calls[0].function.arguments %}{{ it | tojson }}\
        {{ it.a[0] }} {{ it.a[2] | string }} {{ it.a | select('number') | list | length }}";
    let expected = format!("{arguments}123456789012345678901234 1.50 6");
    assert_eq!(encoded(source, &messages, &options).1, expected);
}

#[test]
fn the_final_message_can_be_continued() {
    let mut options = ChatOptions::default();
    options.continue_final_message = true;
    let messages = [Message::user("Go"), Message::assistant("Once upon ")];
    let prompt = |name| builtin(name).render(&messages, &options).unwrap();
    assert!(prompt("chatml").ends_with("<|im_start|>assistant\nOnce upon "));
    assert!(prompt("llama3").ends_with("<|end_header_id|>\n\nOnce upon"));
    let blind = ChatTemplate::new(ChatConfig::new("{{ messages[0].content }}")).unwrap();
    assert_fails(blind.render(&messages, &options), "cannot be continued");
}

#[test]
fn a_rendering_can_be_cancelled() {
    let mut options = ChatOptions::default();
    options.cancel = Some(std::sync::Arc::new(true.into()));
    let outcome = builtin("chatml").render(&[Message::user("Hi")], &options);
    assert!(matches!(outcome, Err(ptero_tokenizer::Error::Cancelled)));
}

#[test]
fn many_unknown_fields_are_named_with_one_rendering() {
    let mut message = Message::user("Hi");
    (message.extra).extend((0..40_000).map(|index| (format!("k{index}"), json!(1))));
    let ignored = builtin("chatml").ignored(&[message], &ChatOptions::default());
    assert_eq!(ignored.unwrap().len(), 40_000);
}
