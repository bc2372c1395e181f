//! Gives the bytes of a picture's file, which the package puts in a request.

use std::path::PathBuf;

use ptero_runner_llama::{Picture, picture_from_pixels};
use pyo3::prelude::*;
use pyo3::types::PyBytes;

use crate::raise;

#[pyfunction]
pub fn read_picture(py: Python<'_>, path: PathBuf) -> PyResult<Bound<'_, PyBytes>> {
    let picture = py.detach(|| Picture::open(path).map_err(|error| raise(error.into())))?;
    Ok(PyBytes::new(py, picture.bytes()))
}

#[pyfunction]
pub fn picture_of_pixels<'py>(
    py: Python<'py>,
    width: u32,
    height: u32,
    channels: u32,
    pixels: &[u8],
) -> PyResult<Bound<'py, PyBytes>> {
    let picture = picture_from_pixels(width, height, channels, pixels).map_err(raise)?;
    Ok(PyBytes::new(py, picture.bytes()))
}
