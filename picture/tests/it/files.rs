//! Files and pixels that cannot be used, and what is said of them.

use png::{BitDepth, ColorType, Encoder};
use ptero_picture::{Error, Filter, Picture, PixelFormat, Size};
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

fn refusal(file: &[u8]) -> String {
    Picture::from_bytes(file).unwrap_err().to_string()
}

fn pixels_of(picture: &Picture) -> Result<Vec<u8>, Error> {
    let bitmap = picture.resized(picture.size(), Filter::Lanczos)?;
    Ok(bitmap.rgb().to_vec())
}

/// A JPEG's headers, with no scan after them.
fn jpeg_header(width: u16, height: u16) -> Vec<u8> {
    let frame = [height.to_be_bytes(), width.to_be_bytes()].concat();
    let scan = b"\x01\x01\x11\0\xff\xda\0\x08\x01\x01\0\0\x3f\0";
    [&b"\xff\xd8\xff\xc0\0\x0b\x08"[..], &frame, scan].concat()
}

#[test]
fn other_formats_are_refused_by_name() {
    let cases: [(&[u8], &str); 10] = [
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "HEIC picture"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1heic", "convert it to JPEG"),
        (b"\0\0\0\x18ftypmif1\0\0\0\0mif1avif", "an AVIF picture"),
        (b"\0\0\0\x14ftypqt  \0\0\0\0qt  heic", "a video"),
        (b"GIF89a", "a GIF picture"),
        (b"II*\0\x08\0\0\0", "DNG"),
        (b"<!DOCTYPE html>", "a web page"),
        (b"P6\n# GIMP\n1 1\n255\nabc", "PPM"),
        (b"Hello", "no picture in a known format"),
        (b"", "empty"),
    ];
    for (file, name) in cases {
        assert!(refusal(file).contains(name), "{}", refusal(file));
    }
}

#[test]
fn a_size_past_the_limit_is_refused_from_the_header() {
    let largest = Picture::from_bytes(jpeg_header(16_384, 12_288)).unwrap();
    assert_eq!(largest.size(), Size::new(16_384, 12_288));
    let hollow = largest.resized(Size::new(8, 8), Filter::Lanczos);
    assert!(hollow.unwrap_err().to_string().contains("cut short"));
    let message = refusal(&jpeg_header(20_000, 11_000));
    assert!(message.contains("20000 by 11000") && message.contains("210 megapixels"));

    let mut png = Vec::new();
    drop(Encoder::new(&mut png, 70_000, 1).write_header().unwrap());
    assert!(refusal(&png).contains("65535 on a side"));
}

#[test]
fn a_file_that_is_cut_short_gives_no_pixels() {
    let mut grain = vec![0; 64 * 64];
    ChaCha8Rng::seed_from_u64(0).fill(&mut grain[..]);
    let mut png = Vec::new();
    let mut writer = Encoder::new(&mut png, 64, 64).write_header().unwrap();
    writer.write_image_data(&grain).unwrap();
    drop(writer);
    let mut webp = Vec::new();
    let encoder = image_webp::WebPEncoder::new(&mut webp);
    (encoder.encode(&grain, 64, 64, image_webp::ColorType::L8)).unwrap();
    let raw = Picture::from_pixels(64, 64, PixelFormat::Grey, &grain).unwrap();
    for file in [&png[..], &webp, raw.bytes()] {
        let whole = Picture::from_bytes(file).unwrap();
        assert_eq!(pixels_of(&whole).unwrap(), pixels_of(&raw).unwrap());
        let half = Picture::from_bytes(&file[..file.len() / 2]).and_then(|it| pixels_of(&it));
        assert!(half.unwrap_err().to_string().contains("cut short"));
    }
}

#[test]
fn grey_of_16_bits_keeps_its_shades() {
    let mut png = Vec::new();
    let mut encoder = Encoder::new(&mut png, 2, 1);
    encoder.set_color(ColorType::Grayscale);
    encoder.set_depth(BitDepth::Sixteen);
    let mut writer = encoder.write_header().unwrap();
    writer.write_image_data(&[0x10, 0x10, 0xc0, 0xc0]).unwrap();
    drop(writer);
    let pixels = pixels_of(&Picture::from_bytes(png).unwrap()).unwrap();
    assert_eq!(pixels, [0x10, 0x10, 0x10, 0xc0, 0xc0, 0xc0]);
}

#[test]
fn pixels_are_counted_and_laid_on_white() {
    let rgba = [0, 0, 0, 0, 10, 20, 30, 255, 0, 255, 0, 128];
    let picture = Picture::from_pixels(3, 1, PixelFormat::Rgba, &rgba).unwrap();
    let on_white = [255, 255, 255, 10, 20, 30, 127, 255, 127];
    assert_eq!(pixels_of(&picture).unwrap(), on_white);

    let short = Picture::from_pixels(3, 2, PixelFormat::Rgba, &rgba).unwrap_err();
    assert!(short.to_string().contains("take 24 bytes, and 12 were"));
    let none = Picture::from_pixels(0, 2, PixelFormat::Rgb, &[]);
    assert!(matches!(none, Err(Error::Empty)));
    let huge = Picture::from_pixels(u32::MAX, u32::MAX, PixelFormat::Rgba, &[]);
    assert!(matches!(huge, Err(Error::TooLarge { .. })));
}
