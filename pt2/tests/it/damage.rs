//! Archives that are cut, changed or newer.

use std::io::{Cursor, Read, Write};

use ptero_pt2::{Archive, Error, Options, import};
use ptero_tests::{Sandbox, assert_fails};
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::{PROGRAMS, exported};

const ROUNDS: usize = 3;

type Entries = Vec<(String, Vec<u8>)>;

/// The program, without what only describes its nodes, and the other entries.
fn unpack(program: &str) -> (Value, Entries) {
    let bytes = std::fs::read(exported(&format!("{program}.pt2"))).unwrap();
    let mut zip = ZipArchive::new(Cursor::new(bytes)).unwrap();
    let mut entries = Entries::new();
    for index in 0..zip.len() {
        let mut entry = zip.by_index(index).unwrap();
        let mut bytes = Vec::new();
        entry.read_to_end(&mut bytes).unwrap();
        entries.push((entry.name().split_once('/').unwrap().1.into(), bytes));
    }
    let index = entries
        .iter()
        .position(|(name, _)| name == "models/model.json");
    let mut model: Value = serde_json::from_slice(&entries.remove(index.unwrap()).1).unwrap();
    for node in model["graph_module"]["graph"]["nodes"]
        .as_array_mut()
        .unwrap()
    {
        node["metadata"] = json!({});
    }
    (model, entries)
}

fn pack(model: &Value, entries: &Entries) -> Vec<u8> {
    let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
    let stored = SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
    let program = (
        "models/model.json".to_owned(),
        model.to_string().into_bytes(),
    );
    for (name, bytes) in entries.iter().chain([&program]) {
        zip.start_file(format!("m/{name}"), stored).unwrap();
        zip.write_all(bytes).unwrap();
    }
    zip.finish().unwrap().into_inner()
}

fn read(sandbox: &Sandbox, bytes: &[u8]) -> Result<(), Error> {
    sandbox.write("m.pt2", bytes);
    import(&Archive::open(sandbox.path("m.pt2"))?, &Options::default()).map(drop)
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn each_kind_of_damage_is_named() {
    let sandbox = Sandbox::new();
    let (mut model, mut entries) = unpack("classifier");
    let whole = pack(&model, &entries);
    read(&sandbox, &whole).unwrap();
    assert_fails(read(&sandbox, b""), &["no archive", "torch.export.save"]);
    assert_fails(read(&sandbox, &whole[..whole.len() / 2]), &["cut short"]);
    let mut flipped = whole.clone();
    flipped[200] ^= 1;
    assert_fails(read(&sandbox, &flipped), &["damaged", "weight_0"]);
    entries[0].1.truncate(100);
    assert_fails(
        read(&sandbox, &pack(&model, &entries)),
        &["reaches beyond its data"],
    );
    model["schema_version"]["major"] = 9.into();
    model["graph_module"] = "of another form".into();
    assert_fails(
        read(&sandbox, &pack(&model, &entries)),
        &["version 9", "update ptero"],
    );
}

/// Gives about one number in `rarity` another value, or leaves it out of its list.
fn garble(value: &mut Value, rarity: u32, random: &mut impl Rng) {
    const NUMBERS: [i64; 9] = [0, 1, 2, 3, 7, -1, -5, i64::MAX, i64::MIN];
    match value {
        Value::Number(_) if random.random_ratio(1, rarity) => {
            *value = json!(NUMBERS.choose(random))
        }
        Value::Array(items) => {
            items.pop_if(|it| {
                (it.is_number() || it.get("as_int").is_some()) && random.random_ratio(1, rarity)
            });
            items.iter_mut().for_each(|it| garble(it, rarity, random));
        }
        Value::Object(fields) => {
            let read = fields.iter_mut().filter(|(key, _)| *key != "dtype");
            read.for_each(|(_, it)| garble(it, rarity, random));
        }
        _ => {}
    }
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON"]
fn a_program_with_wrong_numbers_is_imported_or_refused() {
    let sandbox = Sandbox::new();
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut refused = 0;
    for program in PROGRAMS {
        let (model, entries) = unpack(program);
        for _ in 0..ROUNDS {
            let mut model = model.clone();
            garble(&mut model["graph_module"]["graph"], 25, &mut random);
            let outcome = read(&sandbox, &pack(&model, &entries));
            refused += usize::from(matches!(outcome, Err(Error::Unsupported(_))));
        }
    }
    assert!(refused > ROUNDS * PROGRAMS.len() / 2, "{refused}");
}
