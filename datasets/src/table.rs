//! Reads CSV and TSV files, as programs and spreadsheets write them.

use std::io::Read;

use csv::{ReaderBuilder, StringRecord};
use ptero_problem::problem;
use serde_json::{Map, Value};

use crate::reader::{Fault, Place, Row, Sink};
use crate::shapes;

const DELIMITERS: [u8; 4] = *b",;\t|";
/// The header may lie under a title, or under Excel's `sep=` line.
const ROWS_BEFORE_HEADER: usize = 10;

fn rows(input: impl Read, delimiter: u8) -> impl Iterator<Item = csv::Result<StringRecord>> {
    let mut builder = ReaderBuilder::new();
    builder
        .delimiter(delimiter)
        .has_headers(false)
        .flexible(true);
    builder.from_reader(input).into_records()
}

/// `input` begins with `head`. Rows above the header go to `note`.
pub(crate) fn read(
    head: &[u8],
    input: impl Read,
    sink: Sink,
    note: &mut dyn FnMut(String),
) -> Result<(), Fault> {
    let Some((delimiter, before)) = find_header(head)? else {
        return Ok(());
    };
    let mut rows = rows(input, delimiter).skip(before);
    let header = rows.next().transpose()?.unwrap_or_default();
    let line_of = |row: &StringRecord| row.position().map_or(1, |it| it.line() as usize);
    if before > 0 && !head.starts_with(b"sep=") {
        note(format!(
            "the header is on line {}, and what is above it is not used",
            line_of(&header)
        ));
    }
    let names: Vec<_> = header
        .iter()
        .map(|name| name.trim().to_lowercase())
        .collect();
    let is_repeated = |at: &usize| names[..*at].contains(&names[*at]);
    let mut repeated = (0..names.len()).filter(is_repeated).map(|at| &names[at]);
    if let Some(name) = repeated.find(|name| shapes::is_known_column(name)) {
        let reason = problem!("two columns are called \"{name}\""; "rename one");
        return Err(Fault::Sample(Place::Line(line_of(&header)), reason));
    }
    for row in rows {
        let row = row?;
        let place = Place::Line(line_of(&row));
        if row
            .iter()
            .skip(names.len())
            .any(|cell| !cell.trim().is_empty())
        {
            let cells = row.len();
            let columns = names.len();
            let delimiter = char::from(delimiter);
            let reason = problem!(
                "the row has {cells} cells and the header {columns}";
                "put a text with {delimiter:?} in double quotes"
            );
            return Err(Fault::Sample(place, reason));
        }
        // Files that were joined repeat their header.
        if row
            .iter()
            .map(|it| it.trim_start_matches('\u{FEFF}'))
            .eq(&header)
        {
            continue;
        }
        // A table that was copied from Markdown ends in the fence of its code block.
        if before > 0 && row.iter().eq(["```"]) {
            continue;
        }
        let cells = row
            .iter()
            .map(|it| (!it.trim().is_empty()).then_some(it).into());
        let cells = cells.chain(std::iter::repeat(Value::Null));
        let value = names
            .iter()
            .cloned()
            .zip(cells)
            .collect::<Map<_, _>>()
            .into();
        if sink(Row { place, value })?.is_break() {
            break;
        }
    }
    Ok(())
}

/// The delimiter that gives a row with the column of a sample, and the number of rows above it.
fn find_header(head: &[u8]) -> Result<Option<(u8, usize)>, Fault> {
    let mut candidates = Vec::new();
    for delimiter in DELIMITERS {
        let first = rows(head, delimiter).take(ROWS_BEFORE_HEADER + 1).flatten();
        candidates.extend(
            first
                .enumerate()
                .map(|(before, row)| (before, delimiter, row)),
        );
    }
    candidates.sort_by_key(|(before, _, row)| (*before, std::cmp::Reverse(row.len())));
    let mut headers = candidates
        .iter()
        .filter(|it| it.2.iter().any(shapes::is_main_column));
    match (headers.next(), candidates.first()) {
        (Some(&(before, delimiter, _)), _) => Ok(Some((delimiter, before))),
        (None, Some((_, _, first))) => {
            let reason = shapes::unknown_shape("columns", first);
            Err(Fault::Sample(Place::Line(1), reason))
        }
        (None, None) => Ok(None),
    }
}

impl From<csv::Error> for Fault {
    fn from(error: csv::Error) -> Self {
        let reason = error.to_string();
        match error.into_kind() {
            csv::ErrorKind::Io(error) => Self::Io(error),
            _ => Self::Format("CSV", reason),
        }
    }
}
