//! A model's whole folder gives the tokenizer of `AutoTokenizer.from_pretrained`.

use std::fs;
use std::path::{Path, PathBuf};

use ptero_tokenizer::{
    ChatOptions, ChatTemplate, Message, Pretrained, SpecialTokens, TokenizerSettings,
};
use rand::Rng;
use serde_json::{Value, json};

use crate::fixtures;
use crate::support::{SPECIAL_TEXT, assert_fails, env_path, oracle, rng, text};

#[derive(serde::Deserialize)]
struct Expected {
    folder: PathBuf,
    bos: Option<u32>,
    texts: Vec<Vec<u32>>,
    chats: Vec<Option<Vec<u32>>>,
}

/// Conversations with and without a system prompt, tools, documents and reasoning.
fn chats() -> Vec<(Vec<Message>, ChatOptions)> {
    let mut rng = rng(3);
    let chat = |_| {
        let mut words = || text(&mut rng, 6, &[]);
        let [system, question, thought, answer, result, more] = [(); 6].map(|()| words());
        let arguments = json!({"city": result, "days": [1, 0.5], "exact": true});
        let about = "It's \"é\"\n\u{A0}👨\u{200D}👩\u{E0001}";
        let parameters = json!({"type": "object", "properties": {"city": {"type": "string"}}});
        let tool = json!({"name": "weather", "description": about, "parameters": parameters});
        let mut options = ChatOptions::default().with_generation_prompt(rng.random());
        options.enable_thinking = rng.random_bool(0.6).then(|| rng.random());
        let mut messages = Vec::from_iter(rng.random_bool(0.5).then(|| Message::system(system)));
        messages.push(Message::user(question));
        if rng.random() {
            options.tools = vec![json!({"type": "function", "function": tool})];
            messages.push(Message::assistant("").with_tool_call("call12345", "weather", arguments));
            messages.push(Message::tool("call12345", result));
        } else if rng.random() {
            options.documents = vec![json!({"doc_id": 1, "title": "t", "text": result})];
        }
        if rng.random() {
            messages.push(Message::assistant(answer).with_reasoning(thought));
            messages.push(Message::user(more));
        }
        (messages, options)
    };
    (0..40).map(chat).collect()
}

fn check(suite: &str, path: &Path, expected_folders: usize) {
    let mut rng = rng(1);
    let corpus: Vec<_> = (0..600).map(|_| text(&mut rng, 20, &[])).collect();
    let texts: Vec<_> = (0..200).map(|_| text(&mut rng, 16, SPECIAL_TEXT)).collect();
    let chats = chats();
    let arguments = chats.iter().map(|(messages, options)| {
        let listed = |items: &[Value]| (!items.is_empty()).then(|| items.to_vec());
        let mut arguments = json!({
            "conversation": messages,
            "tools": listed(&options.tools),
            "documents": listed(&options.documents),
            "add_generation_prompt": options.add_generation_prompt,
        });
        if let Some(thinking) = options.enable_thinking {
            arguments["enable_thinking"] = thinking.into();
        }
        arguments
    });
    let root = tempfile::tempdir().unwrap();
    let request = json!({
        "suite": suite, "path": path, "folder": root.path(),
        "corpus": corpus, "texts": texts, "chats": arguments.collect::<Value>(),
    });
    // Some templates print the date, which may change while the oracle runs.
    let start = std::time::SystemTime::now();
    let runs: Vec<Expected> = oracle("pretrained.py", &request);
    assert_eq!(runs.len(), expected_folders);

    for expected in runs {
        let name = expected.folder.file_name().unwrap().display();
        let found = Pretrained::find(&expected.folder, None).unwrap();
        assert_eq!(found.bos_id, expected.bos, "{name}");
        assert_eq!(found.notes, [""; 0], "{name}");
        // This is the way that the runner gets its tokenizer.
        let stored = json!(found.settings.unwrap_or_default());
        let settings: TokenizerSettings = serde_json::from_value(stored).unwrap();
        let tokenizer = settings.load_bytes(&found.file).unwrap();
        for (text, ids) in texts.iter().zip(&expected.texts) {
            let ours = tokenizer.encode(text, SpecialTokens::Recognize).unwrap();
            assert_eq!(&ours, ids, "{name}: {text:?}");
        }
        let template = ChatTemplate::new(found.chat.unwrap()).unwrap();
        assert!(expected.chats.iter().any(Option::is_some), "{name}");
        for ((messages, options), ids) in chats.iter().zip(&expected.chats) {
            let ours = |options| tokenizer.encode_chat(&template, messages, &options).ok();
            if ours(options.clone().with_time(start)) != *ids {
                assert_eq!(
                    &ours(options.clone()),
                    ids,
                    "{name}: {messages:?} {options:?}"
                );
            }
        }
    }
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn every_class_and_every_place_of_declaration_match() {
    check("trained", Path::new(""), 33);
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON and the Hugging Face hub"]
fn granite_and_smollm3_match() {
    check("published", Path::new(""), 3);
}

/// Opens the byte-level fixture, of 263 tokens, with these files beside it.
fn open(files: &[(&str, &str)], rows: usize) -> ptero_tokenizer::Result<Pretrained> {
    let folder = tempfile::tempdir().unwrap();
    let tokenizer = folder.path().join("tokenizer.json");
    fs::write(&tokenizer, fixtures::byte_level_json().to_string()).unwrap();
    for (name, content) in files {
        fs::write(folder.path().join(name), content).unwrap();
    }
    Pretrained::find(&tokenizer, Some(rows))
}

const CONFIG: &str = "tokenizer_config.json";

#[test]
fn a_folder_that_repeats_its_tokenizer_file_needs_no_settings() {
    let listed = json!({"261": {"content": "<|im_end|>", "special": true}});
    let config = json!({"eos_token": "<|im_end|>", "added_tokens_decoder": listed});
    let found = open(&[(CONFIG, &config.to_string())], 263).unwrap();
    assert_eq!((found.settings, found.notes), (None, vec![]));
}

#[test]
fn an_added_token_without_an_embedding_is_text_unless_the_template_needs_it() {
    for (config, rows, token) in [
        (r#"{"pad_token": "<pad>"}"#, 263, "<pad>"),
        ("{}", 262, "<think>"),
    ] {
        let found = open(&[(CONFIG, config)], rows).unwrap();
        assert!(found.notes[0].contains(&format!("{token} ({rows}) has no row")));
        let stored = found.settings.unwrap_or_default().load_bytes(&found.file);
        for tokenizer in [found.tokenizer, stored.unwrap()] {
            let ids = tokenizer.encode(token, SpecialTokens::Recognize).unwrap();
            assert_eq!((ids.len(), tokenizer.vocab_size()), (token.len(), rows));
        }
    }
    let template = [("chat_template.jinja", "<think>")];
    assert_fails(open(&template, 262), "uses the token <think> (262)");
    assert_fails(open(&[], 259), "the tokenizer has 263 tokens");
}

#[test]
fn an_id_that_does_not_follow_from_the_file_draws_a_note() {
    let found = open(&[("added_tokens.json", r#"{"<new>": 270}"#)], 280).unwrap();
    assert_eq!(found.tokenizer.token_to_id("<new>"), Some(263));
    assert!(found.notes[0].contains("<new> as 270"));
}

#[test]
fn an_ordinary_token_ends_no_answer_unless_the_model_says_so() {
    let tokens = json!({
        "261": {"content": "<|im_end|>", "special": true},
        "263": {"content": "</s>", "special": false},
        "264": {"content": "<end_of_turn>", "special": false},
    });
    for (eos, template, expected) in [
        ("<|im_end|>", "x", &[261][..]),
        ("<|im_end|>", "<end_of_turn>", &[261, 264]),
        ("</s>", "x", &[261, 263]),
    ] {
        let config =
            json!({"added_tokens_decoder": tokens, "eos_token": eos, "chat_template": template});
        let found = open(&[(CONFIG, &config.to_string())], 265).unwrap();
        assert_eq!(found.stop_ids, expected);
        assert_eq!(found.tokenizer.stop_ids(), [261]);
    }
}

#[test]
fn chat_template_json_serves_where_there_is_no_other() {
    let processor = ("chat_template.json", r#"{"chat_template": "processor"}"#);
    for (other, expected, notes) in [
        ((CONFIG, "{}"), "processor", 0),
        ((CONFIG, processor.1), "processor", 0),
        ((CONFIG, r#"{"chat_template": "config"}"#), "config", 1),
        (("chat_template.jinja", "jinja"), "jinja", 0),
    ] {
        let found = open(&[processor, other], 263).unwrap();
        assert_eq!(found.chat.unwrap().template, expected);
        assert_eq!(found.notes.len(), notes);
    }
}

#[test]
fn a_chat_format_that_is_guessed_draws_a_note() {
    let found = open(&[], 263).unwrap();
    assert!(found.chat.unwrap().template.contains("<|im_start|>"));
    assert!(
        found.notes[0].contains("no tokenizer_config.json") && found.notes[0].contains("ChatML")
    );
    assert_eq!(open(&[(CONFIG, "{}")], 263).unwrap().chat, None);
}

#[test]
fn a_bad_companion_is_named() {
    for (name, content, expected) in [
        ("chat_template.jinja", " \n", "the chat template is empty"),
        (
            CONFIG,
            r#"{"chat_template": ""}"#,
            "the chat template is empty",
        ),
        (CONFIG, r#"{"added_tokens_decoder": {"x": 1}}"#, "invalid"),
        ("added_tokens.json", "[]", "invalid"),
        ("chat_template.json", "{}", "invalid"),
        ("special_tokens_map.json", "<html>", "this is an HTML page"),
    ] {
        assert_fails(
            open(&[(name, content)], 263),
            &format!("{name}: {expected}"),
        );
    }
}

mod shared_data {
    use super::*;

    #[test]
    #[ignore = "needs PTERO_TEST_PYTHON and PTERO_TEST_DATA"]
    fn llama_2_with_added_tokens_matches() {
        check(
            "llama_2",
            &env_path("PTERO_TEST_DATA").join("tokenizers"),
            2,
        );
    }
}
