//! `ptero recipe`

use std::path::Path;
use std::process::ExitCode;

use ptero_export_llama::{Error, Recipe, Soc};
use ptero_runner_llama::cli::{console, example};

const HOW_TO_EDIT: &str = "\
# Pass this file to `ptero export --recipe`. To treat single layers apart, append entries like:
#
#   [[quantize.layers]]
#   name = \"layers.0.mlp.*\"   # `*` stands for any text; the report lists the names
#   weights = \"int8\"          # int4, lpbq128, lpbq32, lpbq16, lattice8, lattice4, lattice2, int8 or int16

";

/// Print a quantization recipe as TOML, to edit and pass to `export --recipe`
#[derive(clap::Args)]
#[command(after_help = example("recipe 16a4w --soc SM8650 > mine.toml"))]
pub struct Args {
    /// 16a4w, 16a8w, 16a16w, 8a8w, fp16, or a file to check
    #[arg(default_value = Recipe::NAMES[0])]
    recipe: String,
    /// Leave out what this chip lacks
    #[arg(long, value_parser = Soc::named)]
    soc: Option<Soc>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let mut recipe = find(&args.recipe)?;
    if let Some((fitted, changes)) = args.soc.map(|soc| recipe.fitted_to(soc)) {
        changes.iter().for_each(console::note);
        recipe = fitted;
    }
    console::print(format_args!("{HOW_TO_EDIT}{}", recipe.to_toml()))?;
    Ok(ExitCode::SUCCESS)
}

/// A built-in recipe, or else a file.
pub fn find(name: &str) -> Result<Recipe, Error> {
    let path = Path::new(name);
    Recipe::named(name).or_else(|unknown| {
        let is_meant_as_file = path.exists() || name.contains(['/', '.']);
        match is_meant_as_file {
            true => Ok(Recipe::from_file(path)?),
            false => Err(unknown.into()),
        }
    })
}
