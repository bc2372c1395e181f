//! Passes on what the hub and the data sets have to say.

use ptero_pipeline::{Event, Listener};

pub(crate) fn downloads(listener: Listener<'_>) -> impl Fn(&str, u64, u64) {
    move |file, done, total| listener(Event::Download { file, done, total })
}

pub(crate) fn data_set_events(listener: Listener<'_>) -> impl Fn(ptero_datasets::Event<'_>) {
    use ptero_datasets::Event::{Download, Note, Warning};
    move |event| match event {
        Download { file, done, total } => listener(Event::Download { file, done, total }),
        Note(text) => listener(Event::Note(&text.into())),
        Warning(text) => listener(Event::Warning(&text.into())),
    }
}
