//! Decodes pictures and prepares them for an image encoder, as `transformers` does.
//!
//! A [`Picture`] is a file whose header was checked. A [`Processor`] makes a [`Plan`] from its size
//! alone, so a prompt can be counted before any pixel is decoded.
//!
//! ```
//! use ptero_picture::{Idefics3, Picture, PixelFormat, Processor};
//!
//! let picture = Picture::from_pixels(4, 3, PixelFormat::Grey, &[128; 12])?;
//! let processor = Processor::Idefics3(Idefics3::new(32, 128, 4));
//! let plan = processor.plan(picture.size(), None);
//! assert_eq!(plan.tiles(), 13);
//!
//! let tiles = processor.tiles(&picture, &plan)?;
//! assert_eq!(processor.patches(&tiles[0], 16).len(), 32 * 32 * 3);
//! # Ok::<(), ptero_picture::Error>(())
//! ```

mod bitmap;
mod decode;
mod error;
mod format;
mod idefics3;
mod orientation;
mod picture;
mod processor;
mod resize;

pub use bitmap::{Bitmap, PixelFormat, Size};
pub use error::Error;
pub use idefics3::Idefics3;
pub use picture::Picture;
pub use processor::{Plan, Processor};
pub use resize::Filter;
