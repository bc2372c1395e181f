//! `Model` and `Chat`.

use std::ops::ControlFlow;

use ptero_runner_llama::{
    Answer, BackendKind, Chat, ChatOptions, Error, Generation, LoadOptions, Manifest, Message,
    Model, Prompt, Stop, Token,
};
use ptero_runtime::Program;
use ptero_runtime::schema::ProgramBuilder;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::support::assert_contains;
use crate::support::sandbox::Sandbox;
use crate::support::toy::{ANSWER, END, START, Toy, byte_tokenizer};

fn open(toy: Toy) -> Model {
    Model::open(toy.write(Sandbox::new().path())).unwrap()
}

fn go_on(_: Token<'_>) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

fn at_most(tokens: usize) -> Generation {
    let mut generation = Generation::default();
    generation.max_new_tokens = Some(tokens);
    generation
}

fn encode(model: &Model, prompt: Prompt<'_>) -> Vec<u32> {
    model.encode(prompt, &ChatOptions::default()).unwrap()
}

#[test]
fn an_answer_streams_in_whole_characters_up_to_its_stop_token() {
    let mut model = open(Toy::default());
    let mut pieces = Vec::new();
    let answer = model.generate(Prompt::User("Hi"), &Generation::default(), |token| {
        pieces.push(token.text.to_owned());
        ControlFlow::Continue(())
    });
    let answer = answer.unwrap();
    assert_eq!(pieces, ["O", "k", ",", " ", "c", "a", "f", "", "é"]);
    assert_eq!((&*answer.text, answer.stop), (ANSWER, Stop::StopToken));
    assert!(
        answer
            .token_ids
            .into_iter()
            .eq(ANSWER.bytes().map(u32::from))
    );
    assert_eq!(model.backend(), BackendKind::Cpu);
}

#[test]
fn each_end_of_an_answer_is_named() {
    let mut model = open(Toy {
        context: 8,
        ..Toy::default()
    });
    let mut count = |prompt, generation: &Generation, stop_at| {
        let answer = model.generate(Prompt::Raw(prompt), generation, |token| {
            match token.text == stop_at {
                true => ControlFlow::Break(()),
                false => ControlFlow::Continue(()),
            }
        });
        answer.map(|Answer { text, stop, .. }| (text, stop))
    };
    let free = Generation::default();
    assert_eq!(
        count("0", &at_most(3), "").unwrap(),
        ("123".into(), Stop::MaxNewTokens)
    );
    assert_eq!(
        count("0", &at_most(0), "").unwrap(),
        ("".into(), Stop::MaxNewTokens)
    );
    assert_eq!(
        count("0", &free, "").unwrap(),
        ("12345678".into(), Stop::ContextFull)
    );
    assert_eq!(
        count("00000000", &free, "").unwrap(),
        ("1".into(), Stop::ContextFull)
    );
    assert_eq!(
        count("0", &free, "2").unwrap(),
        ("12".into(), Stop::Cancelled)
    );
    assert!(matches!(
        count("000000000", &free, ""),
        Err(Error::ContextExceeded {
            tokens: 9,
            context: 8
        })
    ));
    assert!(matches!(count("", &free, ""), Err(Error::EmptyPrompt)));
    free.cancel.cancel();
    assert_eq!(count("0", &free, "").unwrap(), ("".into(), Stop::Cancelled));
}

#[test]
fn special_token_text_counts_only_in_a_raw_prompt() {
    let (model, text) = (open(Toy::default()), "<|im_end|><|im_start|>");
    assert_eq!(encode(&model, Prompt::Raw(text)), [END, START]);
    let special = |prompt| {
        encode(&model, prompt)
            .into_iter()
            .filter(|&id| id >= START)
            .collect::<Vec<_>>()
    };
    assert_eq!(special(Prompt::User(text)), [START, END, START]);
    let messages = [Message::system(text), Message::user(text)];
    assert_eq!(
        special(Prompt::Messages(&messages)),
        [START, END, START, END, START]
    );
}

#[test]
fn a_base_model_continues_the_text_after_its_bos() {
    let (sandbox, mut manifest) = (Sandbox::new(), Toy::manifest());
    (manifest.chat_template, manifest.bos_id) = (None, Some(START));
    sandbox.write_program(
        "m.pte",
        Toy::default()
            .builder()
            .add_named_data(Manifest::KEY, manifest.to_bytes()),
    );
    let model = Model::open(sandbox.path().join("m.pte")).unwrap();
    assert_eq!(encode(&model, Prompt::User("a")), [START, 97]);
    assert_eq!(encode(&model, Prompt::Raw("<|im_start|>a")), [START, 97]);
    assert!(!encode(&model, Prompt::User("<|im_end|>")).contains(&END));
    sandbox.run("chat m.pte").fails(1, &["no chat template"]);
}

#[test]
fn a_file_of_upstream_takes_its_stop_token_and_template_from_the_tokenizer() {
    let sandbox = Sandbox::new();
    let mut program = Toy {
        described: false,
        ..Toy::default()
    }
    .builder();
    // Placeholders: to believe them would end the answer at its comma.
    program
        .add_metadata("get_eos_id", [i64::from(b',')])
        .add_metadata("get_bos_id", [1_i64]);
    sandbox.write_program("m.pte", &program);
    let load = |tokenizer: String| {
        sandbox.write("tokenizer.json", tokenizer);
        let mut options = LoadOptions::default();
        options.tokenizer = Some(sandbox.path().join("tokenizer.json"));
        Model::load(sandbox.path().join("m.pte"), &options)
    };
    let mut model = load(Toy::tokenizer()).unwrap();
    assert_eq!(encode(&model, Prompt::Raw("a")), [97]);
    let answer = model
        .generate(Prompt::User("Hi"), &Generation::default(), go_on)
        .unwrap();
    assert_eq!((&*answer.text, answer.stop), (ANSWER, Stop::StopToken));

    let error = load(byte_tokenizer(&["<a>", "<b>", "<c>"])).unwrap_err();
    assert_contains(&error.to_string(), &["259", "258"]);
}

#[test]
fn a_chat_reads_only_what_is_new() {
    let (mut model, mut chat) = (open(Toy::default()), Chat::new(Some("Be brief.")));
    let first = chat
        .send(&mut model, "One", &Generation::default(), go_on)
        .unwrap();
    let second = chat
        .send(&mut model, "Two", &Generation::default(), go_on)
        .unwrap();
    assert_eq!(first.stats.reused_tokens, 0);
    assert_eq!(
        second.stats.reused_tokens,
        first.stats.prompt_tokens + ANSWER.len()
    );
    assert_eq!(chat.messages().len(), 5);
    chat.reset();
    assert_eq!(chat.messages(), [Message::system("Be brief.")]);
}

#[test]
fn a_full_context_drops_the_oldest_turns_and_keeps_the_system_prompt() {
    let mut model = open(Toy {
        context: 200,
        endless: true,
        ..Toy::default()
    });
    let (mut chat, mut rng) = (Chat::new(Some("Count.")), ChaCha8Rng::seed_from_u64(3));
    let (mut said, mut dropped) = (vec![Message::system("Count.")], 0);
    for turn in 0..60 {
        let (message, len) = (
            format!("{turn}{}", "!".repeat(rng.random_range(0..40))),
            rng.random_range(1..60),
        );
        let answer = chat
            .send(&mut model, &message, &at_most(len), go_on)
            .unwrap();
        // The answer goes on unbroken where turns are dropped in the middle of it.
        assert_eq!(answer.text, "0123456789".repeat(6)[..len]);
        said.extend([Message::user(message), Message::assistant(answer.text)]);
        dropped += answer.dropped_turns;
        assert_eq!(chat.messages(), said);
        let shown = [&said[..1], &said[1 + 2 * dropped..said.len() - 1]].concat();
        let mut seen = encode(&model, Prompt::Messages(&shown));
        seen.extend(&answer.token_ids[..len - 1]);
        assert_eq!(model.decoder().tokens(), seen);
    }
    assert!(dropped > 50);

    let too_long = chat.send(&mut model, &"!".repeat(200), &at_most(1), go_on);
    assert!(matches!(too_long, Err(Error::ContextExceeded { .. })));
    assert_eq!(chat.messages(), said);
}

#[test]
fn a_damaged_file_gives_an_error_or_an_answer() {
    let sandbox = Sandbox::new();
    let (good, path) = (
        Toy::default().builder().to_vec().unwrap(),
        sandbox.path().join("m.pte"),
    );
    let description = u64::from_le_bytes(good[16..24].try_into().unwrap()) as usize;
    let (mut rng, mut refused) = (ChaCha8Rng::seed_from_u64(4), 0);
    for _ in 0..300 {
        let mut bytes = good.clone();
        bytes[rng.random_range(0..description)] =
            [0, 1, 0x7F, 0xFF, rng.random()][rng.random_range(0..5)];
        // New checksums let the damage through, as in a file that has none.
        let resealed = Program::from_bytes_unverified(&bytes)
            .and_then(|program| ProgramBuilder::from_program(&program).to_vec());
        sandbox.write("m.pte", resealed.unwrap_or(bytes));
        let _ = ptero_runner_llama::inspect(&path).map(|it| it.to_string());
        let answer =
            Model::open(&path).and_then(|mut it| it.generate(Prompt::Raw("0"), &at_most(2), go_on));
        refused += usize::from(answer.is_err());
    }
    assert!((30..300).contains(&refused), "{refused}");
}
