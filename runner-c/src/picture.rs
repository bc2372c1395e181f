//! Pictures, as files or as pixels.

use std::ffi::c_void;

use ptero_runner_llama::{Error, Picture, picture_from_pixels};

use crate::model::PteroModel;
use crate::options::list;
use crate::status::Failure;

/// The bytes of a JPEG, PNG or WebP file, with the other fields 0; or else upright pixels.
#[repr(C)]
#[derive(Clone, Copy, Debug)]
pub struct PteroPicture {
    /// The file, or the pixels row by row from the top, with no gap between the rows.
    pub data: *const c_void,
    /// Their size in bytes.
    pub bytes: usize,
    /// The pixels in a row.
    pub width: u32,
    /// The rows.
    pub height: u32,
    /// The bytes of a pixel: 1 for grey, 2 for grey and alpha, 3 for RGB, or 4 for RGBA.
    pub channels: u32,
}

impl PteroPicture {
    /// # Safety
    ///
    /// `data` is null or points to `bytes` bytes.
    pub(crate) unsafe fn copy(&self) -> Result<Picture, Failure> {
        // SAFETY: the caller's promise.
        let bytes: &[u8] = unsafe { list(self.data.cast(), self.bytes, "a picture's data") }?;
        Ok(match [self.width, self.height, self.channels] {
            [0, 0, 0] => Picture::from_bytes(bytes).map_err(Error::from)?,
            [width, height, channels] => picture_from_pixels(width, height, channels, bytes)?,
        })
    }
}

/// Whether the model can see pictures.
///
/// # Safety
///
/// `model` is from `ptero_load`, or null, which gives false.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ptero_takes_pictures(model: *const PteroModel) -> bool {
    // SAFETY: the caller's promise.
    unsafe { model.as_ref() }.is_some_and(|handle| handle.takes_pictures)
}
