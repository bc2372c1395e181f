//! Pixels and prompts against those of Pillow and `transformers`.

use std::path::Path;
use std::process::{Command, Stdio};

use ptero_picture::{Filter, Idefics3, Picture, Processor, Size};
use ptero_tokenizer::{ChatOptions, ChatTemplate, Message, Pretrained};
use serde::Deserialize;

#[derive(Deserialize)]
struct Oracle {
    folder: String,
    pixels: Vec<Pixels>,
    prompts: Vec<Prompt>,
    /// A width, a height and the number of tiles.
    grids: Vec<(u32, u32, usize)>,
}

#[derive(Deserialize)]
struct Pixels {
    name: String,
    tile: u32,
    longest_edge: Option<u32>,
    split: bool,
    resample: u64,
    first_values: [f32; 3],
}

#[derive(Deserialize)]
struct Prompt {
    messages: Vec<Message>,
    sizes: Vec<(u32, u32)>,
    max_tiles: Option<usize>,
    ids: Vec<u32>,
}

/// What is wrong with the tiles of a case, if anything.
fn compare(case: &Pixels, files: &Path) -> Result<(), String> {
    let processor = Processor::Idefics3(Idefics3 {
        longest_edge: case.longest_edge,
        split: case.split,
        filter: Filter::from_pillow(case.resample).unwrap(),
        ..Idefics3::new(case.tile, 1, 1)
    });
    let picture = Picture::open(files.with_extension("picture")).map_err(|it| it.to_string())?;
    let tiles = processor.tiles(&picture, &processor.plan(picture.size(), None));
    let tiles = tiles.map_err(|it| it.to_string())?;
    let ours = Vec::from_iter(tiles.iter().map(|tile| tile.rgb())).concat();
    let theirs = std::fs::read(files.with_extension("tiles")).unwrap();
    if ours.len() != theirs.len() {
        return Err(format!("{} values for {}", ours.len(), theirs.len()));
    }
    let differences = ours.iter().zip(&theirs).map(|(a, b)| a.abs_diff(*b));
    if let Some(worst @ 1..) = differences.max() {
        return Err(format!("values differ by up to {worst}"));
    }
    assert_eq!(processor.patches(&tiles[0], 16)[..3], case.first_values);
    Ok(())
}

fn check_prompts(oracle: &Oracle) {
    let tokenizer_file = Path::new(&oracle.folder).join("tokenizer.json");
    let model = Pretrained::find(&tokenizer_file, None).unwrap();
    let template = ChatTemplate::new(model.chat.unwrap()).unwrap();
    let mut options = ChatOptions::default();
    options.style.content_as_parts = true;
    let processor = Processor::Idefics3(Idefics3::new(8, 32, 4));
    for prompt in &oracle.prompts {
        let text = |&(width, height)| {
            processor.text(&processor.plan(Size::new(width, height), prompt.max_tiles))
        };
        let texts: Vec<_> = prompt.sizes.iter().map(text).collect();
        let ids = model.tokenizer.encode_chat_with_pictures(
            &template,
            &prompt.messages,
            &options,
            processor.marker(),
            &texts,
        );
        assert_eq!(ids.unwrap(), prompt.ids, "{:?}", prompt.sizes);
    }
}

#[test]
#[ignore = "needs PTERO_TEST_PYTHON and the Hugging Face hub"]
fn pictures_are_prepared_as_in_transformers() {
    let folder = tempfile::tempdir().unwrap();
    let script = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/oracle/idefics3_processor.py");
    let python = std::env::var_os("PTERO_TEST_PYTHON").expect("set PTERO_TEST_PYTHON");
    let mut command = Command::new(python);
    command.arg(script).arg(folder.path());
    let output = command.stderr(Stdio::inherit()).output().unwrap();
    let oracle: Oracle = serde_json::from_slice(&output.stdout).unwrap();

    let failures = oracle
        .pixels
        .iter()
        .enumerate()
        .filter_map(|(index, case)| {
            let why = compare(case, &folder.path().join(index.to_string())).err()?;
            Some(format!("{}: {why}", case.name))
        });
    assert_eq!(failures.collect::<Vec<_>>(), [""; 0]);
    check_prompts(&oracle);
    let processor = Processor::Idefics3(Idefics3::new(512, 2048, 64));
    for &(width, height, tiles) in &oracle.grids {
        let size = Size::new(width, height);
        assert_eq!(processor.plan(size, None).tiles(), tiles, "{size}");
    }
}
