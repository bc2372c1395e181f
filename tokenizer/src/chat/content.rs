//! A message's content in JSON, where it may be a list of texts and pictures.

use std::fmt;
use std::sync::Arc;

use base64::Engine;
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use serde::de::Error as _;
use serde::ser::SerializeMap;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::{Map, Value, json};

use super::Message;
use super::message::Part;
use crate::{Error, Result};

const BASE64: GeneralPurpose = GeneralPurpose::new(
    &base64::alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// A picture in a message. This crate only places it in the prompt, and never reads it.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Attachment {
    /// The picture's file. It is empty for a part `{"type": "image"}`, which only marks a place.
    pub bytes: Arc<[u8]>,
    /// The most tiles that it is cut into, whatever a request says for its other pictures.
    pub max_tiles: Option<usize>,
}

impl Attachment {
    /// Takes the bytes of a picture's file.
    pub fn new(bytes: impl Into<Arc<[u8]>>) -> Self {
        Self {
            bytes: bytes.into(),
            max_tiles: None,
        }
    }

    /// Reads a `data:` URL in base64. Any other URL is refused, and nothing is fetched.
    pub fn from_url(url: &str) -> Result<Self> {
        let refused = |reason| Error::PictureUrl { reason };
        let is_data = url
            .get(..5)
            .is_some_and(|it| it.eq_ignore_ascii_case("data:"));
        if !is_data {
            return Err(refused("is no `data:` URL, and ptero fetches nothing"));
        }
        let (_, data) = (url.split_once(','))
            .filter(|(header, _)| header.to_ascii_lowercase().ends_with(";base64"))
            .ok_or_else(|| refused("lacks `;base64,`"))?;
        // The command `base64` breaks its lines.
        let data: String = data.split_ascii_whitespace().collect();
        match BASE64.decode(data) {
            Ok(bytes) if bytes.is_empty() => Err(refused("holds no bytes")),
            Ok(bytes) => Ok(Self::new(bytes)),
            Err(_) => Err(refused("is not valid base64")),
        }
    }

    /// Reads a part of OpenAI's two interfaces or of `transformers`.
    fn from_part(kind: &str, part: &Value) -> Result<Self, String> {
        let field = |name: &str| {
            let places = [&part["image_url"][name], &part[name]];
            places.into_iter().find(|it| !it.is_null())
        };
        let others = [&part["image_url"], &part["image"]];
        let url = field("url").or(others.into_iter().find(|it| !it.is_null()));
        let is_only_a_place = kind == "image" && field("path").or(field("base64")).is_none();
        let mut picture = match url.map(Value::as_str) {
            Some(Some(url)) => Self::from_url(url).map_err(|error| error.to_string())?,
            None if is_only_a_place => Self::new([]),
            _ => return Err(format!("a part of type `{kind}` needs a `data:` URL")),
        };
        picture.max_tiles = match field("detail").map(Value::as_str) {
            Some(Some("low")) => Some(1),
            None | Some(Some("auto" | "high" | "original")) => None,
            Some(_) => return Err("a picture's `detail` must be low, high or auto".into()),
        };
        if let Some(tiles) = field("max_tiles") {
            let tiles = usize::deserialize(tiles).ok().filter(|&tiles| tiles > 0);
            picture.max_tiles = Some(tiles.ok_or("a picture's `max_tiles` must be 1 or more")?);
        }
        Ok(picture)
    }

    fn to_part(&self) -> Value {
        let mut part = json!({"type": "image"});
        if !self.bytes.is_empty() {
            let media_type = match *self.bytes {
                [0xff, 0xd8, ..] => "image/jpeg",
                [0x89, b'P', ..] => "image/png",
                [b'R', b'I', ..] => "image/webp",
                _ => "application/octet-stream",
            };
            let mut url = format!("data:{media_type};base64,");
            BASE64.encode_string(&self.bytes, &mut url);
            part = json!({"type": "image_url", "image_url": {"url": url}});
        }
        if let Some(tiles) = self.max_tiles {
            part["max_tiles"] = tiles.into();
        }
        part
    }
}

impl fmt::Debug for Attachment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Attachment");
        fields.field("bytes", &self.bytes.len());
        fields.field("max_tiles", &self.max_tiles).finish()
    }
}

impl Serialize for Message {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        let mut map = serializer.serialize_map(None)?;
        map.serialize_entry("role", &self.role)?;
        match self.pictures().next() {
            None => map.serialize_entry("content", &self.content)?,
            Some(_) => map.serialize_entry("content", &parts_in_json(self))?,
        }
        for (name, value) in &self.extra {
            map.serialize_entry(name, value)?;
        }
        map.end()
    }
}

fn parts_in_json(message: &Message) -> Vec<Value> {
    let parts = message.parts();
    let both_text = |a: &Part, b: &Part| a.text().and(b.text()).is_some();
    let in_json = |run: &[Part]| match run {
        [Part::Picture(picture)] => picture.to_part(),
        texts => {
            let text: String = texts.iter().filter_map(Part::text).collect();
            json!({"type": "text", "text": text})
        }
    };
    parts.chunk_by(both_text).map(in_json).collect()
}

impl<'de> Deserialize<'de> for Message {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        #[derive(Deserialize)]
        #[serde(expecting = "a message")]
        struct Fields {
            role: String,
            #[serde(default)]
            content: Value,
            #[serde(flatten)]
            extra: Map<String, Value>,
        }
        let fields = Fields::deserialize(deserializer)?;
        let mut message = Self::new(fields.role, "");
        message.extra = fields.extra;
        match fields.content {
            Value::Null => {}
            Value::String(text) => message.content = text,
            Value::Array(parts) => push_parts(&mut message, &parts).map_err(D::Error::custom)?,
            _ => return Err(D::Error::custom("`content` is neither text nor a list")),
        }
        Ok(message)
    }
}

/// Texts in a row become lines.
fn push_parts(message: &mut Message, parts: &[Value]) -> Result<(), String> {
    let mut follows_text = false;
    for part in parts {
        let kind = part["type"].as_str().unwrap_or("unknown");
        if matches!(kind, "image" | "image_url" | "input_image") {
            message.push_picture(Attachment::from_part(kind, part)?);
            follows_text = false;
            continue;
        }
        let mut texts = [part, &part["text"], &part["refusal"]].into_iter();
        let text = texts.find_map(Value::as_str);
        let text =
            text.ok_or_else(|| format!("a part of type `{kind}` in `content` has no `text`"))?;
        if follows_text {
            message.content.push('\n');
        }
        message.content.push_str(text);
        follows_text = true;
    }
    Ok(())
}
