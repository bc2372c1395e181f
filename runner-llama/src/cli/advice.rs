//! Spells the options that a library's message names as flags.

use ptero_problem::{Explain, Text};

/// The words of `text`, with each option as the flag that sets it.
pub fn with_flags(text: &Text) -> String {
    text.spell(|name, value| {
        let flag = match name {
            "config" => "--params".to_owned(),
            "output" => "-o".to_owned(),
            name => format!("--{}", name.replace('_', "-")),
        };
        match value {
            Some(value) => format!("{flag} {value}"),
            None => flag,
        }
    })
}

/// An error's cause and fix, for the command line.
pub fn explained(error: &impl Explain) -> String {
    with_flags(&error.problem().message())
}
