//! Keeps special-token text in a message from becoming that token.
//!
//! Encoding the messages apart from the template would change the merges at their edges. So the
//! first character of each special token in a message is swapped for a stand-in, the whole prompt
//! is rendered and searched for special tokens, and the characters return before merging.

use std::borrow::Cow;
use std::ops::RangeInclusive;

use foldhash::{HashMap, HashSet};
use serde_json::{Map, Value};

use crate::added::Matcher;
use crate::{Error, Result};

/// Private-use characters, which no normalizer or template gives a meaning.
const STAND_INS: RangeInclusive<char> = '\u{F0000}'..='\u{10FFFD}';

/// The character behind each stand-in.
#[derive(Default)]
pub(crate) struct Shield(HashMap<char, char>);

impl Shield {
    /// Hides each special token in the strings of `conversation`.
    pub fn cover(conversation: &mut Map<String, Value>, special: &Matcher) -> Result<Self> {
        let mut taken = HashSet::default();
        for value in conversation.values_mut() {
            visit_strings(value, &mut |text| {
                taken.extend(
                    text.chars()
                        .filter(|character| STAND_INS.contains(character)),
                );
                Ok(())
            })?;
        }
        let mut unused = STAND_INS.filter(|character| !taken.contains(character));
        let mut stand_ins = HashMap::default();
        let mut hide = |text: &mut String| {
            let (mut covered, mut done) = (String::new(), 0);
            while let Some(start) = special.find(text, done)
                && let Some(first) = text[start..].chars().next()
            {
                let stand_in = stand_ins.get(&first).copied().or_else(|| unused.next());
                let stand_in = stand_in.ok_or_else(|| {
                    Error::unsupported("a conversation that uses every private-use character")
                })?;
                stand_ins.insert(first, stand_in);
                covered.push_str(&text[done..start]);
                covered.push(stand_in);
                done = start + first.len_utf8();
            }
            text.replace_range(..done, &covered);
            Ok(())
        };
        for value in conversation.values_mut() {
            visit_strings(value, &mut hide)?;
        }
        Ok(Self(
            stand_ins
                .into_iter()
                .map(|(hidden, stand_in)| (stand_in, hidden))
                .collect(),
        ))
    }

    /// Puts the hidden characters back.
    pub fn lift<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if self.0.is_empty() {
            return Cow::Borrowed(text);
        }
        text.chars()
            .map(|character| self.0.get(&character).copied().unwrap_or(character))
            .collect()
    }
}

/// Visits every string in `value`, the keys of objects included.
fn visit_strings(
    value: &mut Value,
    visit: &mut impl FnMut(&mut String) -> Result<()>,
) -> Result<()> {
    match value {
        Value::String(text) => visit(text),
        Value::Array(items) => items
            .iter_mut()
            .try_for_each(|item| visit_strings(item, visit)),
        Value::Object(fields) => {
            for (mut key, mut field) in std::mem::take(fields) {
                visit(&mut key)?;
                visit_strings(&mut field, visit)?;
                fields.insert(key, field);
            }
            Ok(())
        }
        _ => Ok(()),
    }
}
