//! Tells a file's format from its first bytes, whatever its name.

use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Format {
    Jpeg,
    Png,
    WebP,
    /// Holds the pixels that a caller gives, so that every picture is the bytes of a file.
    Ppm,
}

/// The first bytes of what people give in place of a picture that can be read.
const OTHERS: [(&[u8], &str); 14] = [
    (b"GIF8", "a GIF picture"),
    (b"BM", "a BMP picture"),
    (b"II*\0", "a TIFF picture or a camera's raw file (DNG)"),
    (b"MM\0*", "a TIFF picture or a camera's raw file (DNG)"),
    (b"\xff\x0a", "a JPEG XL picture"),
    (b"\0\0\0\x0cJXL ", "a JPEG XL picture"),
    (b"\0\0\0\x0cjP  ", "a JPEG 2000 picture"),
    (b"8BPS", "a Photoshop file"),
    (b"\0\0\x01\0", "an icon file"),
    (b"%PDF", "a PDF document"),
    (b"<svg", "an SVG drawing"),
    (b"<?xml", "an SVG drawing or other XML"),
    (b"<", "a web page"),
    (b"version https://git-lfs", "a Git LFS pointer"),
];

impl Format {
    pub fn of(bytes: &[u8]) -> Result<Self, Error> {
        match bytes {
            [] => Err(Error::Empty),
            [0xff, 0xd8, 0xff, ..] => Ok(Self::Jpeg),
            [0x89, b'P', b'N', b'G', ..] => Ok(Self::Png),
            [b'P', b'6', b'\n', ..] => Ok(Self::Ppm),
            _ if bytes.starts_with(b"RIFF") && bytes.get(8..12) == Some(b"WEBP") => Ok(Self::WebP),
            _ if bytes.get(4..8) == Some(b"ftyp") => Err(refusal_of_media_file(bytes)),
            _ => match OTHERS.iter().find(|(start, _)| bytes.starts_with(start)) {
                Some(&(_, kind)) => Err(Error::Unsupported { kind }),
                None => Err(Error::Unknown),
            },
        }
    }

    pub fn damaged(self, reason: impl ToString) -> Error {
        let format = match self {
            Self::Jpeg => "JPEG",
            Self::Png => "PNG",
            Self::WebP => "WebP",
            Self::Ppm => "PPM",
        };
        let reason = reason.to_string().trim().to_owned();
        Error::Damaged { format, reason }
    }

    pub fn cut_short(self) -> Error {
        self.damaged("it is cut short")
    }
}

/// HEIC, AVIF and videos share a container, whose first box lists brands of four bytes.
fn refusal_of_media_file(bytes: &[u8]) -> Error {
    let words = bytes.as_chunks::<4>().0;
    let box_words = u32::from_be_bytes(words[0]).min(256) as usize / 4;
    let has_any = |brands: &[&[u8; 4]]| words.iter().take(box_words).any(|it| brands.contains(&it));
    if has_any(&[b"avif", b"avis"]) {
        let kind = "an AVIF picture";
        Error::Unsupported { kind }
    } else if has_any(&[b"heic", b"heix", b"hevc", b"mif1", b"msf1"]) {
        Error::Heic
    } else {
        Error::Unsupported { kind: "a video" }
    }
}
