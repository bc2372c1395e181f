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
    surplus.fails(2, &["1 places for a picture, and 2"]);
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

#[test]
fn inspect_and_doctor_tell_of_the_encoder() {
    let sandbox = sandbox(32);
    let summary = sandbox.run("inspect m.pte").succeeds().stdout;
    assert_contains(&summary, &["tiles of 8 by 8 pixels, with 4 tokens each"]);
    sandbox.run("doctor m.pte").succeeds();
    sandbox.write_program("m.pte", &sighted::builder_with(32, |it| it.patch = 2));
    let doctor = sandbox.run("doctor m.pte --json");
    assert_eq!(doctor.status, 1);
    assert_contains(&doctor.stdout, &["pictures", "it must take [1, 16, 12]"]);
}

#[test]
fn executorchs_three_files_find_each_other_and_say_what_they_are() {
    let sandbox = sandbox(32);
    sighted::write_three_files(sandbox.path());
    let run = "run kv_llama_qnn.pte --tokenizer tokenizer.json -p Hi --json";
    let answer = sandbox.run(&format!("{run} --image a")).json();
    assert_eq!(answer["text"], ANSWER);
    assert_eq!(answer["encoded_tiles"], 1);

    let parts = [
        ("kv_llama_qnn.pte", "the decoder of one of"),
        ("tok_embedding_qnn.pte", "only the tokens' embeddings"),
        ("vision_encoder_qnn.pte", "only the image encoder"),
    ];
    for (file, what) in parts {
        let doctor = sandbox.run(&format!("doctor {file} --json")).succeeds();
        assert_contains(&doctor.stdout, &[what, "ExecuTorch's multimodal models"]);
    }
    (sandbox.run("run tok_embedding_qnn.pte -p Hi")).fails(1, &["kv_llama_qnn.pte"]);
    let theirs = sandbox.run("--decoder_path a --encoder_path b --image_path c --prompt Hi");
    theirs.fails(2, &["qnn_multimodal_runner", "--image PICTURE"]);

    std::fs::remove_file(sandbox.path().join("vision_encoder_qnn.pte")).unwrap();
    assert_contains(&sandbox.run(run).succeeds().stderr, &["takes only text"]);
    std::fs::remove_file(sandbox.path().join("tok_embedding_qnn.pte")).unwrap();
    (sandbox.run(run)).fails(1, &["tok_embedding_qnn.pte", "copy that file"]);
}
