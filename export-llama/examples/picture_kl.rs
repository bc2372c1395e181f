//! Prints the KL of an exported file from `transformers`, over answers about pictures.
//!
//! `picture_kl FILE FOLDER`, where `xtask/peers/picture_answers.py` wrote the folder.

use std::error::Error;
use std::fs;
use std::path::{Path, PathBuf};

use ptero_pipeline::{Measure, Tally};
use ptero_runner_llama::{ImageEncoder, Model, Module, OwnedTensor, Picture};

#[derive(serde::Deserialize)]
struct Case {
    picture: String,
    tiles: usize,
    prompt: Vec<u32>,
    answer: Vec<u32>,
}

/// The rows of a picture that is cut into at most `tiles`.
fn encode(
    module: &mut Module,
    encoder: &ImageEncoder,
    path: &Path,
    tiles: usize,
) -> Result<Vec<f32>, Box<dyn Error>> {
    let processor = &encoder.processor;
    let picture = Picture::open(path)?;
    let plan = processor.plan(picture.size(), Some(tiles));
    let width = 3 * encoder.patch.pow(2) as usize;
    let mut rows = Vec::new();
    for tile in processor.tiles(&picture, &plan)? {
        let patches = processor.patches(&tile, encoder.patch);
        let input = OwnedTensor::new([1, patches.len() / width, width], &patches)?;
        rows.extend(module.call(&encoder.method, &[input])?[0].as_slice::<f32>()?);
    }
    Ok(rows)
}

fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Vec::from_iter(std::env::args_os().skip(1).map(PathBuf::from));
    let [file, folder] = &arguments[..] else {
        return Err("usage: picture_kl FILE FOLDER".into());
    };
    let mut model = Model::open(file)?;
    let mut module = Module::open(file)?;
    let encoder = model.manifest().and_then(|it| it.image_encoder().cloned());
    let encoder = encoder.ok_or("the file takes no pictures")?;
    let decoder = model.decoder_mut();
    let vocabulary = decoder.vocab_size();

    let cases: Vec<Case> = serde_json::from_slice(&fs::read(folder.join("cases.json"))?)?;
    let mut all = Tally::new(Measure::Kl);
    let mut worst = 0.0_f64;
    for case in &cases {
        let path = folder.join(&case.picture);
        let rows = encode(&mut module, &encoder, &path, case.tiles)?;
        let mut ids = decoder.add_picture_rows(&rows)?;
        let mut tokens = [&case.prompt[..], &case.answer].concat();
        for token in tokens.iter_mut().filter(|it| **it == encoder.token_id) {
            *token = ids.next().ok_or("the picture has too few rows")?;
        }
        let bytes = fs::read(path.with_extension("logits"))?;
        let expected: Vec<f32> = bytemuck::pod_collect_to_vec(&bytes);
        let (prompt, answer) = tokens[..tokens.len() - 1].split_at(case.prompt.len() - 1);
        let mut own = Tally::new(Measure::Kl);
        decoder.reset();
        decoder.feed(prompt)?;
        decoder.feed_each(answer, |index, logits| {
            for tally in [&mut own, &mut all] {
                tally.add(
                    &expected[index * vocabulary..][..vocabulary],
                    &logits.to_vec(),
                    None,
                );
            }
        })?;
        eprintln!("{}: KL {:.4}", case.picture, own.mean());
        worst = worst.max(own.mean());
    }
    let all = all.evaluation();
    let summary = serde_json::json!({
        "pictures": cases.len(), "tokens": all.tokens, "kl": all.kl, "top1": all.top1, "worst": worst,
    });
    println!("{summary}");
    Ok(())
}
