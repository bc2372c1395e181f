//! Files of samples, as people save them.

use std::fs;
use std::io::Write;

use ptero_datasets::{Error, Sample, read_samples};
use ptero_tests::{as_people_save, assert_fails};
use ptero_tokenizer::Message;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

const CHAT: &str =
    r#"{"messages":[{"role":"user","content":"Hé?"},{"role":"assistant","content":"是 😀"}]}"#;

fn read(name: &str, content: impl AsRef<[u8]>) -> Result<Vec<Sample>, Error> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(name), content).unwrap();
    read_samples(&folder.path().join(name))
}

fn chat() -> Sample {
    let turns = [("user", "Hé?"), ("assistant", "是 😀")];
    Sample::chat(turns.map(|(role, text)| Message::new(role, text)).into())
}

#[test]
fn files_are_read_as_people_save_them() {
    for prose in [
        "Café 😀\n\nsecond line\n",
        "全是中文的一行字\n第二行\n",
        "Только кириллица\n",
    ] {
        for saved in as_people_save(prose) {
            assert_eq!(read("a.txt", saved).unwrap(), [Sample::Text(prose.into())]);
        }
    }
    for saved in as_people_save(&format!("\n{CHAT}\n \n\u{FEFF}{CHAT}\n\n")) {
        for name in ["a.jsonl", "A.JSON", "a.txt"] {
            assert_eq!(read(name, &saved).unwrap(), [chat(), chat()]);
        }
    }
    assert_eq!(read("a.txt", " \n\n").unwrap(), []);
}

#[test]
fn the_usual_forms_of_a_conversation_agree() {
    for form in [
        &format!("[\n{CHAT}\n]"),
        r#"[{"role":"user","content":"Hé?"},{"role":"assistant","content":"是 😀"}]"#,
        r#"{"conversations":[{"from":"human","value":"Hé?"},{"from":"gpt","value":"是 😀"}]}"#,
        r#"{"prompt":"Hé?","completion":"是 😀"}"#,
        r#"{"id":3,"Question":"Hé?","Answer":"是 😀"}"#,
        r#"{"input":"Hé?","output":"是 😀"}"#,
        r#"{"query":"Hé?","answers":{"text":["是 😀"]}}"#,
        r#"{"prompt":"Hé?","chosen":[{"role":"user","content":"Hé?"},{"role":"assistant","content":"是 😀"}]}"#,
        r#"[{"role":"user","content":[{"type":"text","value":"Hé?"}]},{"role":"assistant","content":"是 😀"}]"#,
        r#"{"instruction":"Hé?","input":"","output":"是 😀"}"#,
        r#"{"messages":[{"role":"User","content":[{"type":"text","text":"Hé?"}]},{"role":"model","content":"是 😀"}]}"#,
    ] {
        assert_eq!(read("a.json", form).unwrap(), [chat()], "{form}");
    }
    let texts = ["a", "b"].map(|it| Sample::Text(it.into()));
    assert_eq!(read("a.jsonl", "\"a\"\n{\"text\":\"b\"}").unwrap(), texts);
}

fn gzip(content: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(content).unwrap();
    encoder.finish().unwrap()
}

#[test]
fn tables_are_read_as_spreadsheets_save_them() {
    let messages =
        r#""[{""role"":""user"",""content"":""Hé?""},{""from"":""gpt"",""value"":""是 😀""}]""#;
    for table in [
        "id,question,answer\n1,Hé?,\"是 😀\"\n",
        "sep=;\n Prompt ;RESPONSE;;\nHé?;是 😀;;\n;;;\n\n",
        "My questions, 2024\n\nquestion\tanswer\tsystem\nHé?\t是 😀\n",
        "```csv\nquestion,answer\nHé?,是 😀\n```\n",
        "input|output\nHé?|是 😀\ninput|output",
        &format!("messages\n{messages}"),
    ] {
        for saved in as_people_save(table) {
            assert_eq!(read("a.csv", saved).unwrap(), [chat()], "{table}");
        }
    }
    let quoted = read("a.tsv", "text\n\"a, \"\"b\"\"\nc\"\n").unwrap();
    assert_eq!(quoted, [Sample::Text("a, \"b\"\nc".into())]);
    for (table, expected) in [
        (
            "id;title\n1;a",
            r#"line 1: the columns are ["id", "title"]"#,
        ),
        ("id,text\n1,a\n2,b,c", "line 3: the row has 3 cells"),
        ("text,Text\na,b", "two columns are called"),
    ] {
        assert_fails(read("a.csv", table), &["a.csv", expected]);
    }
}

#[test]
fn gzip_is_unpacked_whatever_it_holds() {
    let twice = gzip(format!("{CHAT}\n").as_bytes()).repeat(2);
    for name in ["a.jsonl.gz", "a.bin"] {
        assert_eq!(read(name, &twice).unwrap(), [chat(), chat()]);
    }
    let table = gzip("prompt,completion\nHé?,是 😀".as_bytes());
    assert_eq!(read("a.CSV.gz", &table).unwrap(), [chat()]);
    assert_fails(read("a.csv.gz", &table[..30]), &["a.csv.gz", "as gzip"]);
}

#[test]
fn characters_and_line_ends_survive_the_edges_of_buffers() {
    let prose = "é😀\n".repeat(40_000);
    for saved in as_people_save(&prose) {
        assert!(read("a.txt", saved).unwrap() == [Sample::Text(prose.clone())]);
    }
}

#[test]
fn prose_that_begins_like_json_stays_prose() {
    for prose in [
        "\"Hello,\" she said.",
        "1984 is a novel.",
        "[1] A note.",
        "{x} is a set.",
    ] {
        assert_eq!(read("a.txt", prose).unwrap(), [Sample::Text(prose.into())]);
    }
}

#[test]
fn a_bad_sample_is_named_by_its_line() {
    for (line, expected) in [
        (r#"{"text": "open""#, "not valid JSON"),
        (r#"{'text': 'a'}"#, "not valid JSON"),
        (r#"{"title": "a", "id": 1}"#, r#"["title", "id"]"#),
        (
            r#"[{"role":"user","content":[{"type":"image_url"}]}]"#,
            "`image_url`",
        ),
        (
            r#"{"messages":[{"role":"narrator","content":"a"}]}"#,
            "narrator",
        ),
        (
            r#"{"messages":[{"role":"user"}]}"#,
            r#"message 1: "content""#,
        ),
    ] {
        let file = format!("{CHAT}\n\n{line}\n{CHAT}\n");
        assert_fails(read("a.jsonl", file), &["a.jsonl, line 3", expected]);
    }
}

#[test]
fn other_encodings_are_refused() {
    for (bytes, expected) in [
        (&b"one\ncaf\xE9"[..], "line 2"),
        (b"\xFF\xFE\0\0a\0\0\0", "line 1"),
        (b"\xFF\xFEa\0b", "line 1"),
        (b"a\0b\0", "byte order mark"),
        (b"PK\x03\x04 and more", "ZIP"),
    ] {
        assert_fails(
            read("a.txt", bytes),
            &["a.txt", expected, "save it as UTF-8"],
        );
    }
}

#[test]
fn a_mutated_file_gives_samples_or_an_error_that_names_it() {
    let mut rng = ChaCha8Rng::seed_from_u64(7);
    let files = as_people_save(&format!("{CHAT}\n[{CHAT}]\n\"a\"\n"));
    let mut refused = 0;
    for mut bytes in files.iter().cycle().take(1500).cloned() {
        let at = rng.random_range(0..bytes.len());
        match rng.random_range(0..3) {
            0 => bytes.truncate(at),
            1 => bytes[at] = rng.random(),
            _ => bytes.insert(at, b"{}[]\",:\n\\\0"[rng.random_range(0..10)]),
        }
        if let Err(error) = read("a.jsonl", bytes) {
            assert!(error.to_string().contains("a.jsonl"), "{error}");
            refused += 1;
        }
    }
    assert!(refused > 750, "{refused}");
}

#[test]
fn only_a_file_without_samples_is_joined_as_plain_text() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("a.jsonl");
    let joined = |content: &str| {
        fs::write(&path, content).unwrap();
        ptero_datasets::Source::File(path.clone()).joined_text(100, &|_| {})
    };
    assert_eq!(joined(r#"{"id": 1}"#).unwrap(), r#"{"id": 1}"#);
    assert_fails(joined(&format!("{CHAT}\n{{\"text\": ")), &["line 2"]);
}
