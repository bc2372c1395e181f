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
