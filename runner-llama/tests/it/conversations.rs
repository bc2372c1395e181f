//! Conversations that share a model or a file, or that outgrow the context.

use std::io::{BufRead, BufReader, Read, Write};
use std::ops::ControlFlow;

use ptero_runner_llama::{
    Answer, Chat, Generation, LoadOptions, Message, Model, Prompt, Speculation, Stop,
};
use serde_json::json;

use crate::support::assert_contains;
use crate::support::sandbox::{Outcome, Sandbox};
use crate::support::toy::{ANSWER, Toy};

fn cached_toy() -> Sandbox {
    Sandbox::with_cached_toy(Toy::default())
}

fn open(sandbox: &Sandbox) -> Model {
    Model::open(sandbox.path().join("toy.pte")).unwrap()
}

fn send(chat: &mut Chat, model: &mut Model, text: &str) -> Answer {
    (chat.send(model, text, &Generation::default(), |_| {
        ControlFlow::Continue(())
    }))
    .unwrap()
}

/// The contents of the saved messages, but for the answers.
fn asked(sandbox: &Sandbox) -> Vec<String> {
    let chat = Chat::restore(&mut open(sandbox), sandbox.path().join("s")).unwrap();
    let asked = chat.messages().iter().filter(|it| it.role != "assistant");
    asked.map(|it| it.content.clone()).collect()
}

#[test]
fn conversations_take_turns_on_one_model_and_each_keeps_its_cache() {
    let sandbox = cached_toy();
    let mut model = open(&sandbox);
    let mut chats = ["One", "Two", "Three"].map(|system| Chat::new(Some(system)));
    let firsts = chats
        .each_mut()
        .map(|chat| send(chat, &mut model, "Hi").stats.prompt_tokens);
    for (chat, first) in chats.iter_mut().zip(firsts) {
        assert_eq!(
            send(chat, &mut model, "Again").stats.reused_tokens,
            first + ANSWER.len()
        );
    }
}

#[test]
fn owners_share_no_token_whether_the_runner_or_the_program_keeps_the_cache() {
    for (sandbox, keeps_prefixes) in [
        (cached_toy(), true),
        (Sandbox::with_toy(Toy::default()), false),
    ] {
        let mut model = open(&sandbox);
        let reused = ["a", "a", "b", "", "a"].map(|owner| {
            let mut generation = Generation::default();
            generation.cache_owner = owner.into();
            let answer = model.generate(Prompt::User("Hi"), &generation, |_| {
                ControlFlow::Continue(())
            });
            answer.unwrap().stats.reused_tokens
        });
        assert_eq!(reused, [0, 20, 0, 0, if keeps_prefixes { 20 } else { 0 }]);
    }
}

#[test]
fn a_conversation_keeps_no_outdated_cache_and_a_budget_of_zero_keeps_none() {
    let sandbox = cached_toy();
    let mut model = open(&sandbox);
    let mut chat = Chat::new(None);
    for _ in 0..12 {
        send(&mut chat, &mut model, "Hi");
    }
    assert!(chat.dropped_turns() > 0);
    assert_eq!(model.decoder().prefix_bytes(), 0);

    let mut options = LoadOptions::default();
    options.cache_bytes = Some(0);
    let mut model = Model::load(sandbox.path().join("toy.pte"), &options).unwrap();
    let reused = ["One", "Two", "One"].map(|system| {
        send(&mut Chat::new(Some(system)), &mut model, "Hi")
            .stats
            .reused_tokens
    });
    assert_eq!(reused, [0, 8, 8]);
}

#[test]
fn speculation_does_the_same_for_one_owner_whatever_another_has_sent() {
    let sandbox = cached_toy();
    let path = sandbox.path().join("toy.pte");
    for speculation in [Speculation::Lookup, Speculation::Draft(path.clone())] {
        let mut options = LoadOptions::default();
        options.speculation = speculation;
        // The first of these makes a look-up fail.
        let [one, other] = ["-Ok!", "-Ok, café"].map(|others| {
            let mut model = Model::load(&path, &options).unwrap();
            let mut ask = |owner: &str, text| {
                let mut generation = Generation::default();
                generation.cache_owner = owner.into();
                let answer = model.generate(Prompt::User(text), &generation, |_| {
                    ControlFlow::Continue(())
                });
                answer.unwrap().stats
            };
            ask("a", others);
            let stats = ask("b", "-Ok, café");
            assert!(stats.accepted_tokens > 0);
            (
                stats.reused_tokens,
                stats.drafted_tokens,
                stats.decode_steps,
            )
        });
        assert_eq!(one, other);
    }
}

#[test]
fn a_state_gives_its_cache_to_its_own_model_and_its_messages_to_any() {
    let sandbox = cached_toy();
    let run = || sandbox.run("run toy.pte -p Hi --state s --json");
    run().succeeds();
    assert!(run().json()["reused_tokens"].as_u64() > Some(30));
    Toy::default().write(sandbox.path());
    let outcome = run();
    assert_contains(&outcome.stderr, &["another model file", "computed again"]);
    assert_eq!(outcome.json()["reused_tokens"], 0);
    assert_eq!(asked(&sandbox), ["Hi"; 3]);
}

#[test]
fn system_and_messages_go_on_with_the_saved_turns_or_are_refused() {
    let sandbox = Sandbox::with_toy(Toy::default());
    let run = |flags: &str| sandbox.run(&format!("run toy.pte --state s {flags}"));
    let write = |messages: &[Message]| sandbox.write("m.json", json!(messages).to_string());
    run("--system S -p 1").succeeds();
    run("--system S -p 2").succeeds();
    run("--system other -p x").fails(1, &["another beginning"]);

    let mut messages = vec![Message::system("S"), Message::user("1")];
    write(&messages);
    run("--messages m.json").fails(1, &["already"]);
    let answer = || Message::assistant(ANSWER);
    messages.extend([answer(), Message::user("2"), answer(), Message::user("3")]);
    write(&messages);
    run("--messages m.json").succeeds();

    messages.extend([answer(), Message::user("!".repeat(150))]);
    write(&messages);
    run("--messages m.json").fails(1, &["the prompt has"]);
    sandbox
        .run("chat toy.pte --messages m.json")
        .fails(1, &["the prompt has"]);
    write(&[Message::user("x")]);
    run("--messages m.json").fails(1, &["another beginning"]);
    assert_eq!(asked(&sandbox), ["S", "1", "2", "3"]);
}

#[test]
fn turns_that_are_dropped_from_the_prompt_stay_in_the_state() {
    let sandbox = Sandbox::with_toy(Toy::default());
    let long = "!".repeat(170);
    let questions = ["1", "2", "3", &long, "5", "6"];
    let dropped = questions.map(|question| {
        let run = sandbox.run(&format!(
            "run toy.pte --state s --system S --json -p {question}"
        ));
        run.json()["dropped_turns"].take()
    });
    assert_eq!(dropped, [0, 0, 0, 3, 0, 1]);
    assert_eq!(asked(&sandbox), [&["S"][..], &questions].concat());
}

#[test]
fn processes_that_share_a_state_keep_each_others_turns() {
    let sandbox = Sandbox::with_toy(Toy::default());
    let mut chat = sandbox.spawn("chat toy.pte --state s");
    let mut stdin = chat.stdin.take().unwrap();
    stdin.write_all(b"0\n").unwrap();
    chat.stdout
        .as_mut()
        .unwrap()
        .read_exact(&mut [0; 2])
        .unwrap();
    let runs = [1, 2, 3, 4].map(|it| sandbox.spawn(&format!("run toy.pte --state s -p {it}")));
    runs.into_iter()
        .for_each(|run| drop(Outcome::of(run).succeeds()));
    stdin.write_all(b"5\n").unwrap();
    drop(stdin);
    assert_contains(&Outcome::of(chat).succeeds().stderr, &["another process"]);
    let mut asked = asked(&sandbox);
    asked.sort();
    assert_eq!(asked, ["0", "1", "2", "3", "4", "5"]);
    assert_eq!(sandbox.files(), ["s", "toy.pte"]);
}

#[test]
fn a_conversation_whose_state_another_took_over_is_saved_beside_it() {
    let sandbox = Sandbox::with_toy(Toy::default());
    let mut chat = sandbox.spawn("chat toy.pte --state s");
    let mut stdin = chat.stdin.take().unwrap();
    stdin.write_all(b"mine\n").unwrap();
    // The context is reported after the turn is saved.
    let mut stderr = BufReader::new(chat.stderr.take().unwrap())
        .lines()
        .map(Result::unwrap);
    stderr.find(|line| line.starts_with("[context")).unwrap();
    sandbox
        .run_with_input("chat toy.pte --state s", "/reset\ntheirs\n")
        .succeeds();
    stdin.write_all(b"more\n").unwrap();
    assert!(stderr.any(|line| line.contains("a different conversation")));
    assert_eq!(chat.wait().unwrap().code(), Some(1));
    assert_eq!(asked(&sandbox), ["theirs"]);
    let beside = sandbox.path().join(&sandbox.files()[1]);
    std::fs::rename(beside, sandbox.path().join("s")).unwrap();
    assert_eq!(asked(&sandbox), ["mine", "more"]);
}

#[test]
fn a_save_keeps_anothers_turns_and_replaces_what_the_caller_gave_up() {
    let sandbox = Sandbox::with_toy(Toy::default());
    let mut model = open(&sandbox);
    let path = sandbox.path().join("s");
    let say = |chat: &mut Chat, model: &mut Model, text| {
        send(chat, model, text);
        chat.save(model, &Generation::default(), &path).unwrap();
    };
    let mut one = Chat::new(None);
    say(&mut one, &mut model, "1");
    let mut earlier = one.clone();
    say(&mut one, &mut model, "undone");
    say(&mut earlier, &mut model, "2");
    assert_eq!(asked(&sandbox), ["1", "2"]);

    let mut other = Chat::restore(&mut model, &path).unwrap();
    say(&mut other, &mut model, "3");
    say(&mut earlier, &mut model, "4");
    say(&mut other, &mut model, "5");
    assert_eq!(asked(&sandbox), ["1", "2", "3", "4", "5"]);

    other.reset();
    say(&mut other, &mut model, "new");
    assert_eq!(asked(&sandbox), ["new"]);
}

#[test]
fn a_reset_conversation_has_a_new_date() {
    let sandbox = Sandbox::with_toy(Toy::default());
    sandbox.run("run toy.pte --state s -p Hi").succeeds();
    let path = sandbox.path().join("s");
    let date_at = |bytes: &[u8]| {
        bytes
            .windows(10)
            .position(|it| it == br#""started":"#)
            .unwrap()
            + 10
    };
    let mut bytes = std::fs::read(&path).unwrap();
    let at = date_at(&bytes);
    bytes[at..at + 10].copy_from_slice(b"1000000000");
    let (hashed, hash) = bytes.split_last_chunk_mut().unwrap();
    *hash = xxhash_rust::xxh3::xxh3_64(hashed).to_le_bytes();
    sandbox.write("s", bytes);
    for (input, is_old) in [("Hi\n", true), ("/reset\n", false)] {
        sandbox
            .run_with_input("chat toy.pte --state s", input)
            .succeeds();
        let bytes = std::fs::read(&path).unwrap();
        assert_eq!(bytes[date_at(&bytes)..].starts_with(b"1000000000"), is_old);
    }
}

fn long_chat(turns: usize) -> Chat {
    let turn = |index| {
        [
            Message::user(format!("{index:05}")),
            Message::assistant("Yes"),
        ]
    };
    Chat::from_messages((0..turns).flat_map(turn).collect())
}

#[test]
fn dropping_turns_takes_no_more_work_for_a_longer_conversation() {
    let sandbox = Sandbox::with_toy(Toy::default());
    let mut model = open(&sandbox);
    let [short, long] = [250, 4000].map(|turns| {
        let mut chat = long_chat(turns);
        let used = allocation_counter::measure(|| {
            // The last question takes 21 tokens and each earlier turn 29, of the 192 to be filled.
            assert_eq!(send(&mut chat, &mut model, "Hi").dropped_turns, turns - 5);
        });
        assert_eq!(chat.messages().len(), 2 * turns + 2);
        used.count_total
    });
    assert!(long < 2 * short, "{short}, {long}");
}

#[test]
fn a_continued_message_stays_one_message() {
    let sandbox = cached_toy();
    let mut model = open(&sandbox);
    let mut chat = Chat::from_messages(vec![Message::user("Hi"), Message::assistant("Ok,")]);
    let mut generation = Generation::default();
    generation.template.continue_final_message = true;
    (chat.reply(&mut model, &generation, |_| ControlFlow::Continue(()))).unwrap();
    assert_eq!(chat.messages()[1..], [Message::assistant(ANSWER)]);
    chat.save(&mut model, &generation, sandbox.path().join("s"))
        .unwrap();
}

#[test]
fn a_cancelled_save_keeps_the_messages_and_computes_nothing() {
    let sandbox = cached_toy();
    let mut model = open(&sandbox);
    let generation = Generation::default();
    generation.cancel.cancel();
    long_chat(2)
        .save(&mut model, &generation, sandbox.path().join("s"))
        .unwrap();
    assert_eq!(model.decoder().last_method(), None);
    assert_eq!(asked(&sandbox), ["00000", "00001"]);
}

#[test]
fn a_cancelled_answer_drops_no_turn() {
    let sandbox = Sandbox::with_toy(Toy::default());
    let mut chat = long_chat(100);
    let generation = Generation::default();
    generation.cancel.cancel();
    let answer = chat.send(&mut open(&sandbox), "Hi", &generation, |_| {
        ControlFlow::Continue(())
    });
    assert_eq!(
        (answer.unwrap().stop, chat.dropped_turns()),
        (Stop::Cancelled, 0)
    );
}
