//! Prints how far an imported program is from PyTorch, as the largest difference of an element.
//!
//! It takes an archive, and a folder with `input0.npy`, `output0.npy` and so on.

use std::error::Error;
use std::path::Path;

use ptero_pt2::{Archive, Options, import};
use ptero_runner_llama::npy;

fn main() -> Result<(), Box<dyn Error>> {
    let [_, archive, folder] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: float_error X.pt2 FOLDER".into());
    };
    let array = |side: &str, index: usize| {
        let bytes = std::fs::read(Path::new(folder).join(format!("{side}{index}.npy")))?;
        Ok::<_, Box<dyn Error>>(npy::reals(&npy::parse(&bytes)?))
    };
    let archive = Archive::open(archive).map_err(|error| error.to_string())?;
    let imported = import(&archive, &Options::default()).map_err(|error| error.to_string())?;
    let mut inputs = Vec::new();
    for index in 0..imported.inputs.len() {
        inputs.push(imported.input_tensor(index, array("input", index)?)?);
    }
    let mut differences = Vec::new();
    for (index, result) in ptero_exir::execute(&imported.graph, inputs)?
        .into_iter()
        .enumerate()
    {
        let pairs = array("output", index)?.into_iter().zip(result.into_real());
        differences.extend(pairs.map(|(a, b)| (a - b).abs()).max_by(f32::total_cmp));
    }
    let largest = differences.into_iter().max_by(f32::total_cmp);
    println!("{:.1e}", largest.unwrap_or(0.0));
    Ok(())
}
