//! Tests of decoding and preparing pictures.

mod files;
mod oracle;
mod plans;
