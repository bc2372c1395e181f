//! Pictures cross as byte arrays, apart from the messages, in which a part marks each one's place.

use std::sync::Arc;

use ptero_runner_llama::{self as runner, Error, Message, messages_from_json, picture_from_pixels};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::failure::Failure;
use crate::handles::{self, Handle, with};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Picture {
    bytes: Handle,
    /// The width, the height and the channels of pixels. Without it, the bytes are a file.
    shape: Option<[u32; 3]>,
}

pub fn read(pictures: &[Picture]) -> Result<Vec<runner::Picture>, Failure> {
    let convert = |picture: &Picture| {
        with(picture.bytes, |bytes: &mut Vec<u8>| {
            Ok(match picture.shape {
                Some([width, height, channels]) => {
                    picture_from_pixels(width, height, channels, bytes)?
                }
                None => runner::Picture::from_bytes(&bytes[..]).map_err(Error::from)?,
            })
        })
    };
    pictures.iter().map(convert).collect()
}

/// Kotlin gives a picture for each place in the messages.
pub fn read_messages(messages: &Value, pictures: &[Picture]) -> Result<Vec<Message>, Failure> {
    let mut messages = messages_from_json(messages)?;
    let places = messages.iter_mut().flat_map(Message::pictures_mut);
    for (place, picture) in places.zip(read(pictures)?) {
        place.bytes = picture.into();
    }
    Ok(messages)
}

/// The message with only the places of its pictures, and a handle for the bytes of each.
pub fn write_message(message: &Message) -> Value {
    let mut message = message.clone();
    let mut files = Vec::new();
    for picture in message.pictures_mut() {
        let bytes = std::mem::replace(&mut picture.bytes, Arc::new([]));
        files.push(handles::insert(bytes.to_vec()));
    }
    json!({"message": message, "pictures": files})
}
