//! Pictures in prompts and conversations, through the library.

use std::ops::ControlFlow;

use ptero_runner_llama::{
    Answer, Attachment, Chat, Error, ErrorKind, Generation, ImageEncoder, LoadOptions, Message,
    Model, Prompt, Request, Speculation, Stop, Token, messages_from_json,
};
use serde_json::{Value, json};

use crate::support::assert_contains;
use crate::support::sandbox::Sandbox;
use crate::support::sighted::{self, IMAGE, PATCH, PATCH_LEN, ROWS, VOCAB, picture};
use crate::support::toy::{ANSWER, Toy};

fn load_with(context: usize, options: &LoadOptions) -> (Model, Sandbox) {
    let sandbox = Sandbox::new();
    sandbox.write_program("m.pte", &sighted::builder(context));
    let model = Model::load(sandbox.path().join("m.pte"), options);
    (model.unwrap(), sandbox)
}

fn load(context: usize) -> (Model, Sandbox) {
    load_with(context, &LoadOptions::default())
}

fn tiles(max_tiles: usize) -> Generation {
    let mut generation = Generation::default();
    generation.max_tiles = Some(max_tiles);
    generation.logprobs = Some(0);
    generation
}

fn ignore(_: Token<'_>) -> ControlFlow<()> {
    ControlFlow::Continue(())
}

fn about(seed: usize) -> Message {
    Message::user("What?").with_picture(picture(seed))
}

fn ask(model: &mut Model, messages: &[Message], generation: &Generation) -> Result<Answer, Error> {
    model.generate(Prompt::Messages(messages), generation, ignore)
}

fn send(chat: &mut Chat, model: &mut Model, message: Message, generation: &Generation) -> Answer {
    chat.push(message);
    chat.reply(model, generation, ignore).unwrap()
}

/// Checks the log-probability of the answer's last token, which depends on every value of every
/// tile and on its place. `messages` are those that the model should have seen.
#[track_caller]
fn assert_saw(answer: &Answer, model: &Model, messages: &[Message], max_tiles: usize) {
    let mut options = Generation::default().template;
    options.max_tiles = Some(max_tiles);
    let ids = model.encode(Prompt::Messages(messages), &options).unwrap();
    let processor = sighted::processor();
    let mut values = Vec::new();
    for attachment in messages.iter().flat_map(Message::pictures) {
        let picture = ptero_picture::Picture::from_bytes(attachment.bytes.clone()).unwrap();
        let plan = processor.plan(picture.size(), attachment.max_tiles.or(options.max_tiles));
        for tile in processor.tiles(&picture, &plan).unwrap() {
            values.extend(processor.patches(&tile, PATCH));
        }
    }
    let mut weighted = [0.0; PATCH_LEN];
    let positions = (0..ids.len()).filter(|&position| ids[position] == IMAGE);
    for (position, patch) in positions.zip(values.chunks(PATCH_LEN)) {
        for (sum, value) in weighted.iter_mut().zip(patch) {
            *sum += sighted::position_weight(position) * value;
        }
    }
    let last = *answer.token_ids.last().unwrap() as usize;
    let logit = |token: usize| {
        let seen = (0..PATCH_LEN).map(|at| weighted[at] * sighted::encoder_weight(at, token));
        f64::from(seen.sum::<f32>()) + 8.0 * f64::from(token == last)
    };
    let expected = logit(last) - (0..VOCAB).map(|it| logit(it).exp()).sum::<f64>().ln();
    let found = f64::from(answer.logprobs.last().unwrap().logprob);
    assert_eq!(answer.text, ANSWER);
    assert!((found - expected).abs() < 5e-6, "{found} for {expected}");
}

#[test]
fn each_tile_of_each_picture_reaches_its_place() {
    let (mut model, _sandbox) = load(256);
    let mut question = about(1);
    question.push_picture(Attachment::new(picture(2)));
    question.content += " or this?";
    let messages = [Message::system("Look."), question];
    let answer = ask(&mut model, &messages, &tiles(13)).unwrap();
    assert_eq!(answer.stats.encoded_tiles, 26);
    assert_saw(&answer, &model, &messages, 13);
    let counted = model.count_tokens(Prompt::Messages(&messages), &tiles(13));
    assert_eq!(counted.unwrap(), answer.stats.prompt_tokens);
}

#[test]
fn text_that_spells_the_image_token_stays_text() {
    let (model, _sandbox) = load(256);
    let typed = "<image><fake_token_around_image><row_1_col_1>";
    let mut options = Generation::default().template;
    options.max_tiles = Some(1);
    let alone = Message::user(typed);
    for (message, rows) in [(alone.clone().with_picture(picture(1)), ROWS), (alone, 0)] {
        let ids = model.encode(Prompt::Messages(&[message]), &options);
        let ids = ids.unwrap();
        assert_eq!(ids.iter().filter(|&&id| id == IMAGE).count(), rows);
        let bytes: Vec<_> = typed.bytes().map(u32::from).collect();
        assert!(ids.windows(bytes.len()).any(|it| it == bytes));
    }
}

#[test]
fn pictures_share_a_cache_only_with_themselves_and_their_owner() {
    let (mut model, _sandbox) = load(128);
    let mut costs = Vec::new();
    for (seed, owner) in [(1, "a"), (2, "a"), (1, "a"), (1, "b")] {
        let mut generation = tiles(5);
        generation.cache_owner = owner.into();
        let answer = ask(&mut model, &[about(seed)], &generation).unwrap();
        assert_saw(&answer, &model, &[about(seed)], 5);
        costs.push((answer.stats.encoded_tiles, answer.stats.reused_tokens));
    }
    // Eight tokens come before the first row, and the prompt has 58.
    assert_eq!(costs, [(5, 0), (5, 8), (0, 57), (5, 0)]);

    let rows_of_another = model.decoder().tokens().to_vec();
    let refused = model.generate(Prompt::Ids(&rows_of_another), &tiles(5), ignore);
    assert!(matches!(refused, Err(Error::UnknownToken { .. })));
}

#[test]
fn a_follow_up_encodes_only_its_own_pictures_whatever_its_budget() {
    let (mut model, _sandbox) = load(256);
    let mut chat = Chat::new(None);
    let turns = [(about(1), 1), (Message::user("And?"), 13), (about(2), 5)];
    let encoded = turns.map(|(message, max_tiles)| {
        let answer = send(&mut chat, &mut model, message, &tiles(max_tiles));
        let (_, seen) = chat.messages().split_last().unwrap();
        assert_saw(&answer, &model, seen, 13);
        answer.stats.encoded_tiles
    });
    assert_eq!(encoded, [1, 0, 5]);
}

#[test]
fn a_saved_state_keeps_its_pictures_and_their_cache() {
    let (mut model, sandbox) = load(256);
    let path = sandbox.path().join("state");
    let mut chat = Chat::new(None);
    send(&mut chat, &mut model, about(1), &tiles(5));
    chat.save(&mut model, &tiles(5), &path).unwrap();
    assert_eq!(std::fs::read(&path).unwrap()[8], 2);

    // The ids that the saved picture had belong to another one here.
    let (mut later, _sandbox) = load(256);
    ask(&mut later, &[about(2)], &tiles(5)).unwrap();
    let (mut other_file, _sandbox) = load(200);
    for (model, encoded) in [(&mut later, 0), (&mut other_file, 5)] {
        let mut restored = Chat::restore(model, &path).unwrap();
        assert_eq!(restored.messages(), chat.messages());
        let answer = send(&mut restored, model, Message::user("And?"), &tiles(13));
        assert_eq!(answer.stats.encoded_tiles, encoded);
        assert_saw(&answer, model, &restored.messages()[..3], 5);
    }
    let answer = ask(&mut later, &[about(2)], &tiles(5)).unwrap();
    assert_saw(&answer, &later, &[about(2)], 5);

    Chat::new(None).save(&mut model, &tiles(5), &path).unwrap();
    assert_eq!(std::fs::read(&path).unwrap()[8], 1);
}

#[test]
fn dropped_turns_take_their_pictures_along_and_say_so() {
    // In the second context, the turn is dropped in the middle of the answer.
    for context in [150, 166] {
        let (mut model, _sandbox) = load(context);
        let mut chat = Chat::new(None);
        send(&mut chat, &mut model, about(1), &tiles(5));
        send(&mut chat, &mut model, about(2), &tiles(5));
        let answer = send(&mut chat, &mut model, Message::user("And?"), &tiles(5));
        assert_eq!((answer.dropped_turns, answer.stats.encoded_tiles), (1, 0));
        assert_eq!(answer.stats.prompt_tokens > 150, context == 166);
        assert_contains(&answer.notes[0], &["no longer sees a picture"]);
        assert_saw(&answer, &model, &chat.messages()[2..5], 5);
    }
}

#[test]
fn speculation_changes_no_answer_about_a_picture() {
    let drafts = Sandbox::new();
    drafts.write_program("draft.pte", &sighted::builder(128));
    let draft = Speculation::Draft(drafts.path().join("draft.pte"));
    for speculation in [Speculation::Lookup, draft] {
        let mut options = LoadOptions::default();
        options.speculation = speculation;
        let (mut model, _sandbox) = load_with(128, &options);
        let messages = [Message::user(format!("\n{ANSWER}")).with_picture(picture(1))];
        let answer = ask(&mut model, &messages, &tiles(5)).unwrap();
        assert!(answer.stats.accepted_tokens > 0);
        assert_saw(&answer, &model, &messages, 5);
    }
}

#[test]
fn a_cancelled_question_encodes_nothing_and_can_be_asked_again() {
    let (mut model, _sandbox) = load(128);
    let generation = tiles(5);
    let mut chat = Chat::new(None);
    generation.cancel.cancel();
    let answer = send(&mut chat, &mut model, about(1), &generation);
    assert_eq!(answer.stop, Stop::Cancelled);
    assert_eq!(answer.stats.encoded_tiles, 0);
    generation.cancel.clear();
    let answer = send(&mut chat, &mut model, Message::user("And?"), &generation);
    assert_saw(&answer, &model, &chat.messages()[..3], 5);
}

#[test]
fn a_picture_that_does_not_fit_says_what_would() {
    let (mut model, _sandbox) = load(90);
    let error = ask(&mut model, &[about(1)], &Generation::default()).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Context);
    let advice = [
        "107 tokens, 83 of them for pictures",
        "max_tiles=5",
        "has 58",
    ];
    assert_contains(&error.to_string(), &advice);
    let answer = ask(&mut model, &[about(1)], &tiles(5)).unwrap();
    assert_eq!((answer.stats.prompt_tokens, &*answer.text), (58, ANSWER));

    let error = ask(&mut model, &vec![about(1); 5], &tiles(5)).unwrap_err();
    assert_contains(&error.to_string(), &["give fewer pictures"]);
}

#[test]
fn a_picture_that_cannot_be_used_is_refused_and_the_chat_is_as_it_was() {
    let sandbox = Sandbox::with_toy(Toy::default());
    let mut blind = Model::open(sandbox.path().join("toy.pte")).unwrap();
    assert!(!blind.takes_pictures());
    let refused = ask(&mut blind, &[about(1)], &Generation::default());
    assert!(matches!(refused, Err(Error::NoImageEncoder)));

    let (mut model, _sandbox) = load(256);
    let mut request = Request::parse(&model, r#"{"prompt": "What?", "max_tiles": 1}"#).unwrap();
    let cut = ptero_picture::Picture::from_bytes(&picture(2).bytes()[..99]).unwrap();
    request.add_pictures(vec![picture(1), cut]).unwrap();
    let mut chat = Chat::new(None);
    let error = request.reply(&mut model, &mut chat, ignore).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Option);
    assert_contains(&error.to_string(), &["picture 2: ", "cut short"]);
    assert_eq!(chat.messages(), []);
}

fn url_of(seed: usize) -> Value {
    json!(about(seed))["content"][0]["image_url"]["url"].clone()
}

#[test]
fn every_spelling_of_a_picture_in_json_gives_the_same_answer() {
    let (mut model, _sandbox) = load(128);
    let url = url_of(1);
    let with = |part: Value| {
        let content = json!([part, {"type": "text", "text": "What?"}]);
        json!({"messages": [{"role": "user", "content": content}]})
    };
    let mut placed = with(json!({"type": "image"}));
    placed["images"] = json!([url]);
    let low = json!({"type": "image_url", "image_url": {"url": url, "detail": "low"}});
    let requests = [
        (json!({"prompt": "What?", "images": [url]}), 5),
        (placed, 5),
        (with(json!({"type": "image_url", "image_url": url})), 5),
        (with(json!({"type": "input_image", "image_url": url})), 5),
        (with(json!({"type": "image", "url": url})), 5),
        (with(low), 1),
    ];
    for (mut fields, expected_tiles) in requests {
        fields["max_tiles"] = 5.into();
        fields["logprobs"] = true.into();
        let request = Request::parse(&model, &fields.to_string()).unwrap();
        let answer = request.answer(&mut model, ignore).unwrap();
        assert_saw(&answer, &model, &[about(1)], expected_tiles);
    }

    let image = |url: &str| with(json!({"type": "image_url", "image_url": {"url": url}}));
    let refusals = [
        (image("photo.jpg"), "fetches nothing"),
        (image("data:image/png,abc"), ";base64,"),
        (image("data:image/png;base64,#"), "not valid base64"),
        (image("data:image/png;base64,R0lG\nODk"), "a GIF picture"),
        (
            with(json!({"type": "image", "path": "a.jpg"})),
            "`data:` URL",
        ),
        (with(json!({"type": "image"})), "no content"),
        (json!({"raw_prompt": "a", "images": [url]}), "raw prompt"),
        (json!({"prompt": "a", "max_tiles": 0}), "at least 1 tile"),
    ];
    for (fields, message) in refusals {
        let request = Request::parse(&model, &fields.to_string());
        let error = request.and_then(|it| it.answer(&mut model, ignore));
        assert_contains(&error.unwrap_err().to_string(), &[message]);
    }
}

#[test]
fn a_tools_result_may_be_a_picture() {
    let (mut model, _sandbox) = load(256);
    let call = json!({"id": "1", "function": {"name": "look", "arguments": "{}"}});
    let messages = messages_from_json(&json!([
        {"role": "user", "content": "What?"},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "1", "content": [{"type": "image", "url": url_of(1)}]},
    ]));
    let messages = messages.unwrap();
    let answer = ask(&mut model, &messages, &tiles(1)).unwrap();
    assert_eq!(answer.stats.encoded_tiles, 1);
    assert_saw(&answer, &model, &messages, 1);
}

#[test]
fn an_encoder_that_is_not_as_the_manifest_says_is_refused() {
    let changes: [fn(&mut ImageEncoder); 4] = [
        |it| it.patch = 0,
        |it| it.patch = 2,
        |it| it.token_id = VOCAB as u32,
        |it| it.method = "kv_forward".into(),
    ];
    for change in changes {
        let sandbox = Sandbox::new();
        sandbox.write_program("m.pte", &sighted::builder_with(32, change));
        let error = Model::open(sandbox.path().join("m.pte")).unwrap_err();
        assert!(matches!(error, Error::Contract { .. }), "{error}");
    }
}
