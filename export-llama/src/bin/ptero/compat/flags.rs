//! Parses an exporter's flags as Python's `argparse` does.

use std::path::PathBuf;

use clap::parser::ValueSource;
use clap::{Arg, ArgAction, Args, Command, FromArgMatches};
use ptero_runner_llama::cli::Failure;

use super::Native;
use super::translation::Translation;

/// One of ExecuTorch's exporters. Its fields are the flags that ptero honours.
pub(super) trait Upstream: Args {
    const NAME: &str;
    /// Flags that change nothing here, and why.
    const WITHOUT_EFFECT: Table;
    /// Flags that ask for what ptero cannot do, and what to do about it.
    const REFUSED: Table;

    /// Adds the arguments of `ptero export`, and returns the path that the exporter would write.
    fn translate(self, translation: &mut Translation) -> anyhow::Result<PathBuf>;
}

/// Groups of flags with a remark on each group. Spaces separate the flags, and a slash comes
/// before a flag's short form.
pub(super) type Table = &'static [(&'static str, &'static str)];

/// Short forms of honoured flags that have more than the one letter that clap allows.
const SHORT_FORMS: [(&str, &str); 4] = [
    ("-kv", "--use_kv_cache"),
    ("-qat", "--use_qat"),
    ("-qmode", "--quantization_mode"),
    ("-sq", "--use_spin_quant"),
];

struct Listed {
    long: &'static str,
    short: Option<&'static str>,
    remark: &'static str,
}

fn listed(table: Table) -> impl Iterator<Item = Listed> {
    table.iter().flat_map(|&(flags, remark)| {
        flags.split_whitespace().map(move |flag| {
            let (long, short) = flag.split_once('/').unzip();
            let long = long.unwrap_or(flag);
            Listed {
                long,
                short,
                remark,
            }
        })
    })
}

pub(super) fn parse<U: Upstream>(
    words: Vec<String>,
    translation: &mut Translation,
) -> anyhow::Result<(U, Native)> {
    let others = || listed(U::WITHOUT_EFFECT).chain(listed(U::REFUSED));
    // Neither exporter has a positional argument, so any words after a flag are its values.
    let hidden = others().map(|Listed { long, .. }| {
        let arg = Arg::new(long).long(&long[2..]).action(ArgAction::Append);
        arg.num_args(0..).allow_negative_numbers(true).hide(true)
    });
    let command = Native::augment_args(Command::new(U::NAME)).next_help_heading(None);
    let command = U::augment_args(command)
        .args(hidden)
        .no_binary_name(true)
        .args_override_self(true)
        .infer_long_args(true);

    let lengthen = |word: String| {
        let (flag, value) = word.split_at(word.find('=').unwrap_or(word.len()));
        match others().find(|it| it.short == Some(flag)) {
            Some(found) => format!("{}{value}", found.long),
            None => match SHORT_FORMS.iter().find(|(short, _)| *short == flag) {
                Some((_, long)) => format!("{long}{value}"),
                None => word,
            },
        }
    };
    let matches = command.try_get_matches_from(words.into_iter().map(lengthen))?;
    let is_given =
        |flag: &Listed| matches.value_source(flag.long) == Some(ValueSource::CommandLine);
    if let Some(Listed { long, remark, .. }) = listed(U::REFUSED).find(is_given) {
        return Err(Failure::usage(format!("{long} is not supported: {remark}")).into());
    }
    let given: Vec<_> = listed(U::WITHOUT_EFFECT).filter(is_given).collect();
    for group in given.chunk_by(|a, b| a.remark == b.remark) {
        let names: Vec<_> = group.iter().map(|flag| flag.long).collect();
        translation.without_effect(&names, group[0].remark);
    }
    let flags = U::from_arg_matches(&matches)?;
    Ok((flags, Native::from_arg_matches(&matches)?))
}
