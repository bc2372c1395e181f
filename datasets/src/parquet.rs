//! Reads the rows of a Parquet file, page by page and only in the columns that hold samples.

use std::cell::Cell;
use std::fs::File;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Once;

use parquet::errors::ParquetError;
use parquet::file::reader::{FileReader, SerializedFileReader};
use parquet::record::Field;
use parquet::schema::types::Type;
use serde_json::Value;

use crate::reader::{Fault, Place, Row, Sink};
use crate::shapes;

/// The values that are decoded ahead in each column.
const BATCH_VALUES: usize = 64;

pub(crate) fn read(file: File, sink: Sink) -> Result<(), Fault> {
    let reader = guarded(|| SerializedFileReader::new(file))?;
    let schema = reader.metadata().file_metadata().schema();
    let columns = schema.get_fields().iter().cloned();
    let (used, others): (Vec<_>, Vec<_>) =
        columns.partition(|it| shapes::is_known_column(it.name()));
    if !used
        .iter()
        .any(|column| shapes::is_main_column(column.name()))
    {
        let names = schema.get_fields().iter().map(|column| column.name());
        return Err(Fault::Sample(
            Place::Row(1),
            shapes::unknown_shape("columns", names),
        ));
    }
    let mut rows = guarded(|| {
        let projection = Type::group_type_builder(schema.name()).with_fields(used);
        Ok((reader.get_row_iter(Some(projection.build()?))?).with_batch_size(BATCH_VALUES))
    })?;
    for number in 1.. {
        let Some(row) = guarded(|| rows.next().transpose())? else {
            break;
        };
        let cells = (row.get_column_iter()).map(|(name, field)| (name.clone(), to_json(field)));
        // The unread columns are named, so that the user hears of them as of any unused key.
        let unread = others.iter().map(|it| (it.name().to_owned(), true.into()));
        let (place, value) = (Place::Row(number), cells.chain(unread).collect());
        if sink(Row { place, value })?.is_break() {
            break;
        }
    }
    Ok(())
}

/// The `parquet` crate panics on some damage that it does not check for.
fn guarded<T>(work: impl FnOnce() -> Result<T, ParquetError>) -> Result<T, Fault> {
    let reason = match catch_quietly(work) {
        Ok(Ok(value)) => return Ok(value),
        Ok(Err(ParquetError::General(reason))) => reason,
        Ok(Err(error)) => error.to_string(),
        Err(_) => "its structure is inconsistent".into(),
    };
    Err(Fault::Format("Parquet", reason))
}

/// Keeps the panic's message and backtrace off stderr. Other panics go to the hook that was there.
fn catch_quietly<T>(work: impl FnOnce() -> T) -> std::thread::Result<T> {
    thread_local!(static IS_QUIET: Cell<bool> = const { Cell::new(false) });
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            if !IS_QUIET.get() {
                report(info);
            }
        }));
    });
    IS_QUIET.set(true);
    let outcome = panic::catch_unwind(AssertUnwindSafe(work));
    IS_QUIET.set(false);
    outcome
}

fn to_json(field: &Field) -> Value {
    match field {
        // All of a column's objects have the same keys, with null for those that one lacked.
        Field::Group(row) => (row.get_column_iter())
            .filter(|(_, field)| **field != Field::Null)
            .map(|(name, field)| (name.clone(), to_json(field)))
            .collect(),
        Field::ListInternal(list) => list.elements().iter().map(to_json).collect(),
        // Some writers do not mark text as such.
        Field::Bytes(bytes) => String::from_utf8_lossy(bytes.data()).into(),
        other => other.to_json_value(),
    }
}
