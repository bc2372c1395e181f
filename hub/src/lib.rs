//! Fetches files from the Hugging Face hub into the cache that its Python client uses.
//!
//! ```no_run
//! use ptero_hub::{Hub, Repo, RepoId};
//!
//! let id = RepoId::parse("HuggingFaceTB/SmolLM2-135M-Instruct").expect("a valid id");
//! let repo = Repo::open(&Hub::from_env(), id)?;
//! let progress = |name: &str, done, total| eprintln!("{name}: {done} of {total} bytes");
//! if let Some(path) = repo.file("config.json", &progress)? {
//!     println!("{}", path.display());
//! }
//! # Ok::<(), ptero_hub::Error>(())
//! ```
//!
//! A download resumes where it stopped, and a file is held to the hub's hash at each use. When the
//! hub is out of reach, the cache serves. A [`DataSet`] finds the files of one split.
//!
//! Without the default feature `download`, the crate has no TLS and reads only the cache.

#![cfg_attr(
    not(feature = "download"),
    allow(unused, reason = "only the cache is read")
)]

mod cache;
#[cfg(feature = "download")]
mod client;
mod data_set;
#[cfg(feature = "download")]
mod download;
mod error;
mod hash;
#[cfg(feature = "download")]
mod http;
mod login;
mod repo;
#[cfg(feature = "download")]
mod retry;
#[cfg(feature = "download")]
mod server;
mod settings;

pub use data_set::{DataSet, DataSetId};
pub use error::Error;
pub use hash::{Checksum, verify_cached};
pub use login::Login;
pub use repo::{Repo, RepoId};
#[cfg(feature = "download")]
pub use server::Server;
pub use settings::Hub;

/// Hears of a download: the file's name, the bytes done, and the bytes in all.
pub type Progress<'a> = &'a dyn Fn(&str, u64, u64);
