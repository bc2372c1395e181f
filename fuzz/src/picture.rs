//! A picture's file.

use ptero_picture::{Idefics3, Picture, PixelFormat, Processor};

use crate::accepted;

/// A larger picture is only more of the same, and would slow the search.
const MAX_PIXELS: u64 = 1 << 18;

/// Whether the input could be cut into tiles.
pub fn run(input: &[u8]) -> bool {
    let picture = accepted(Picture::from_bytes(input));
    let Some(picture) = picture.filter(|it| it.size().pixels() <= MAX_PIXELS) else {
        return false;
    };
    let processor = Processor::Idefics3(Idefics3::new(8, 16, 1));
    let plan = processor.plan(picture.size(), None);
    let tiles = accepted(processor.tiles(&picture, &plan));
    tiles
        .inspect(|it| assert_eq!(it.len(), plan.tiles()))
        .is_some()
}

/// The files in `pictures`, which are colour ramps of 19 by 11 pixels, and one from pixels.
pub fn seeds() -> Vec<Vec<u8>> {
    let folder = std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("pictures");
    let mut files = crate::files_in(&folder);
    files.sort();
    let raw = Picture::from_pixels(2, 3, PixelFormat::Grey, b"pixels").expect("six pixels");
    let read = |path| std::fs::read(path).expect("a readable seed");
    files.iter().map(read).chain([raw.bytes().into()]).collect()
}
