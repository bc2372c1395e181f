//! `--image` and `/image`.

use crate::support::assert_contains;
use crate::support::sandbox::Sandbox;
use crate::support::sighted::{self, picture};
use crate::support::toy::{ANSWER, Toy};

/// Holds `m.pte`, the toy without an encoder, and three pictures.
fn sandbox(context: usize) -> Sandbox {
    let sandbox = Sandbox::with_toy(Toy::default());
    sandbox.write_program("m.pte", &sighted::builder(context));
    for (seed, name) in ["a", "b", "it's mine"].into_iter().enumerate() {
        sandbox.write(name, picture(seed).bytes());
    }
    sandbox
}

#[test]
fn run_takes_several_pictures_and_a_budget() {
    let sandbox = sandbox(256);
    let two = sandbox.run("run m.pte -p Hi --image a --image b --max-tiles 5 --json");
    assert_eq!(two.json()["encoded_tiles"], 10);
    let alone = sandbox.run("run m.pte --image a").succeeds();
    assert_eq!(alone.stdout, format!("{ANSWER}\n"));
    assert_contains(&alone.stderr, &["13 tiles in"]);

    let places = r#"[{"role": "user", "content": ["This:", {"type": "image"}]}]"#;
    sandbox.write("m.json", places);
    let placed = sandbox.run("run m.pte --messages m.json --image a --max-tiles 1 --json");
    assert_eq!(placed.json()["prompt_tokens"], 31);
    let surplus = sandbox.run("run m.pte --messages m.json --image a --image b");
    surplus.fails(1, &["1 places for a picture, and 2"]);
}

#[test]
fn run_names_what_is_wrong_with_a_picture() {
    let sandbox = sandbox(90);
    sandbox.write("photo.jpg", b"\0\0\0\x10ftypheic\0\0\0\0");
    let cases = [
        ("m.pte --image photo.jpg", 1, "photo.jpg: this is a HEIC"),
        ("m.pte --image none", 1, "cannot read the picture none"),
        ("m.pte --image a", 1, "give --max-tiles 5"),
        ("toy.pte --image a", 1, "no image encoder"),
        ("m.pte --image a --raw", 2, "--raw"),
        ("m.pte --image a --max-tiles 0", 2, "--max-tiles"),
    ];
    for (arguments, status, message) in cases {
        (sandbox.run(&format!("run -p Hi {arguments}"))).fails(status, &[message]);
    }
    let unused = sandbox.run("run toy.pte -p Hi --max-tiles 2").succeeds();
    assert_contains(&unused.stderr, &["--max-tiles has no effect"]);
}

#[test]
fn a_state_carries_a_picture_to_the_next_command() {
    let sandbox = sandbox(256);
    let first = sandbox.run("run m.pte -p Hi --image a --max-tiles 5 --state s --json");
    let first = first.json();
    std::fs::remove_file(sandbox.path().join("a")).unwrap();
    let second = sandbox.run("run m.pte -p And --state s --json").json();
    assert_eq!(second["encoded_tiles"], 0);
    assert!(second["reused_tokens"].as_u64() > first["prompt_tokens"].as_u64());
}

#[test]
fn a_chat_sends_pictures_with_the_next_message() {
    let sandbox = sandbox(256);
    let input = "Hi\nAnd\n/image \"it's mine\"\n/image b\nThese\n/image it\\'s\\ mine\n";
    let outcome = sandbox.run_with_input("chat m.pte --image a --max-tiles 1", input);
    let outcome = outcome.succeeds();
    assert_eq!(outcome.stdout, format!("{ANSWER}\n").repeat(3));
    let speeds = outcome.stderr.lines().filter(|it| it.starts_with("[cpu:"));
    let encoded = speeds.map(|line| Some(line.split_once(" in ")?.0));
    let expected = [Some("[cpu: 1 tile"), None, Some("[cpu: 2 tiles")];
    assert_eq!(Vec::from_iter(encoded), expected);
    assert_contains(&outcome.stderr, &["40 by 30", "has not seen it"]);

    let missing = sandbox.run_with_input("chat m.pte", "/image none\nHi\n");
    missing.fails(1, &["cannot read the picture none"]);
    let blind = sandbox.run_with_input("chat toy.pte", "/image a\nHi\n");
    blind.fails(1, &["no image encoder"]);
}
