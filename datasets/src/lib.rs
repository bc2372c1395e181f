//! Reads texts and conversations from files as people save them, and from data sets on the Hugging
//! Face hub.
//!
//! ```
//! use ptero_datasets::{Sample, read_samples};
//!
//! # let folder = tempfile::tempdir()?;
//! # let path = folder.path().join("questions.csv");
//! std::fs::write(&path, "question;answer\nWhy?;Because.")?;
//! let [Sample::Chat(chat)] = &read_samples(&path)?[..] else {
//!     panic!("the table has one conversation");
//! };
//! assert_eq!(chat.messages[1].content, "Because.");
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! The formats are plain text, JSON, JSON Lines, CSV and Parquet, gzipped or not. A [`Source`]
//! also takes a data set's id, and reads and downloads no further than its caller asks. The default
//! features `download` and `parquet` can be left out.

mod error;
mod json;
#[cfg(feature = "parquet")]
mod parquet;
mod reader;
mod sample;
mod shapes;
mod source;
mod stream;
mod table;

pub use error::Error;
pub use reader::read_samples;
pub use sample::{Chat, Sample};
pub use source::{Event, Listener, Purpose, Source, bytes_for, check_source};
