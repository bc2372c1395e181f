//! Fetches files from the Hugging Face hub into the cache that its Python client uses.

#![cfg_attr(not(feature = "hub"), allow(unused, reason = "only the cache is read"))]

mod cache;
#[cfg(feature = "hub")]
mod client;
mod data_set;
#[cfg(feature = "hub")]
mod download;
mod error;
mod hash;
mod repo;
#[cfg(feature = "hub")]
mod retry;
mod settings;

// For the `ptero` binary's other downloads.
#[cfg(feature = "cli")]
#[doc(hidden)]
pub use client::system_tls;
pub(crate) use data_set::{DataSet, DataSetId};
pub use error::Error;
pub use repo::{Repo, RepoId};
pub use settings::Hub;

/// Hears of a download: the file's name, the bytes done, and the bytes in all.
pub type Progress<'a> = &'a dyn Fn(&str, u64, u64);
