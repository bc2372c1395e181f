//! Reads a prompt as people save it.

use std::io::Read;
use std::path::Path;

use super::Failure;

const MAX_BYTES: u64 = 16 << 20;

/// The bytes of a file, or of stdin for `-`.
pub(super) fn read_bytes(path: &Path) -> Result<Vec<u8>, Failure> {
    let mut bytes = Vec::new();
    let mut read = |source: &mut dyn Read| source.take(MAX_BYTES + 1).read_to_end(&mut bytes);
    let len = if path == Path::new("-") {
        read(&mut std::io::stdin())
    } else {
        std::fs::File::open(path).and_then(|mut file| read(&mut file))
    };
    match len.map_err(|error| unreadable(path, error))? as u64 {
        0..=MAX_BYTES => Ok(bytes),
        _ => Err(unreadable(
            path,
            "it is over 16 MiB, which no context holds",
        )),
    }
}

/// The text, with Unix line ends and without the one that editors put last.
pub(super) fn read_text(path: &Path) -> Result<String, Failure> {
    let not_text = || unreadable(path, "it is not UTF-8 or UTF-16 text; save it as UTF-8");
    let mut text = decode(&read_bytes(path)?)
        .ok_or_else(not_text)?
        .replace("\r\n", "\n");
    if text.ends_with('\n') {
        text.pop();
    }
    Ok(text)
}

fn unreadable(path: &Path, cause: impl std::fmt::Display) -> Failure {
    let path = path.display();
    Failure::failed(format!("cannot read the prompt from {path}: {cause}"))
}

fn decode(bytes: &[u8]) -> Option<String> {
    let utf16 = |bytes: &[u8], unit: fn([u8; 2]) -> u16| {
        let (pairs, odd) = bytes.as_chunks();
        let text = char::decode_utf16(pairs.iter().copied().map(unit)).collect::<Result<_, _>>();
        text.ok().filter(|_| odd.is_empty())
    };
    let text: String = match bytes {
        [0xFF, 0xFE, rest @ ..] => utf16(rest, u16::from_le_bytes),
        [0xFE, 0xFF, rest @ ..] => utf16(rest, u16::from_be_bytes),
        [_, 0, ..] => utf16(bytes, u16::from_le_bytes),
        [0, _, ..] => utf16(bytes, u16::from_be_bytes),
        [0xEF, 0xBB, 0xBF, rest @ ..] | rest => str::from_utf8(rest).ok().map(String::from),
    }?;
    Some(text).filter(|text| !text.contains('\0'))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_encoding_gives_the_same_text() {
        let text = "café 😀";
        for bom in ["", "\u{FEFF}"] {
            let saved = format!("{bom}{text}");
            let little: Vec<_> = saved.encode_utf16().flat_map(u16::to_le_bytes).collect();
            let big: Vec<_> = saved.encode_utf16().flat_map(u16::to_be_bytes).collect();
            for bytes in [saved.as_bytes(), &little, &big] {
                assert_eq!(decode(bytes).as_deref(), Some(text));
            }
        }
    }

    #[test]
    fn other_bytes_are_refused() {
        for bytes in [&b"caf\xE9"[..], b"\xFF\xFEa", b"\xFF\xFE\0\0a\0\0\0"] {
            assert_eq!(decode(bytes), None);
        }
    }
}
