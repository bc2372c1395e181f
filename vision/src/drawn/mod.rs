//! The built-in pictures. Code draws them, so they belong to nobody and need no download.

mod canvas;
mod font;
mod noise;
mod photographs;
mod screens;

use ptero_picture::{Picture, PixelFormat};
use rand::SeedableRng;

use self::canvas::Canvas;
use self::photographs::{bricks, clutter, landscape, night, portrait, still_life};
use self::screens::{app, chart, page, sign};

type Random = rand_chacha::ChaCha8Rng;
type Scene = fn(&mut Canvas, &mut Random);

/// Any first few differ much from each other.
const SCENES: [Scene; 10] = [
    still_life, page, landscape, app, portrait, clutter, night, sign, chart, bricks,
];

/// The picture `number`, of `width` by `height` pixels and at least as wide as high. Each number
/// gives another, and every tenth shows the same kind of scene.
pub fn drawn_picture(
    number: usize,
    width: u32,
    height: u32,
) -> Result<Picture, ptero_picture::Error> {
    let mut canvas = Canvas::new(width.max(height) as usize, height as usize);
    let mut random = Random::seed_from_u64(number as u64);
    SCENES[number % SCENES.len()](&mut canvas, &mut random);
    Picture::from_pixels(
        width.max(height),
        height,
        PixelFormat::Rgb,
        &canvas.to_rgb(),
    )
}
