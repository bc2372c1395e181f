//! Writes the tests' tiny models into a folder, to try commands on.
//!
//! `cargo run -p ptero-tests --example tiny_models -- FOLDER [LAYERS]`

use std::path::PathBuf;

use ptero_tests::{Family, Hybrid, TinyModel};

fn main() {
    let mut arguments = std::env::args().skip(1);
    let folder = PathBuf::from(arguments.next().expect("the folder to write to"));
    let layers = arguments
        .next()
        .map_or(2, |it| it.parse().expect("a number of layers"));
    for family in Family::ALL {
        let model = TinyModel::new(family).layers(layers);
        let name = format!("{family:?}").to_lowercase();
        model.write_hugging_face(&folder.join(&name));
        model.write_meta(&folder.join(format!("{name}-meta")));
        println!(
            "{name}: 1,2,3 is followed by {:?}",
            model.continuation(&[1, 2, 3], 16)
        );
    }
    for (name, model) in [("lfm2", Hybrid::lfm2()), ("qwen3.5", Hybrid::qwen3_5())] {
        model.write(&folder.join(name));
        let planted = model.planted();
        planted.write(&folder.join(format!("{name}-planted")));
    }
}
