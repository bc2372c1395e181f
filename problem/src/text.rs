//! Words that know where they name an option.

use std::fmt;
use std::ops::{Deref, Range};

/// Words for a user. As a `str` they read "the option `max_kl`", and [`spell`](Self::spell) names
/// options in any other way. Nothing is searched for, so a user's own words never change.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Text {
    words: String,
    mentions: Vec<Mention>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
struct Mention {
    place: Range<usize>,
    name: String,
    value: Option<String>,
}

/// Names an option, as the library's own field is named.
pub fn option(name: &str) -> Text {
    Text::mention(format!("the option `{name}`"), name, None)
}

/// Names an option with a value.
pub fn option_set(name: &str, value: impl fmt::Display) -> Text {
    let words = format!("the option `{name}={value}`");
    Text::mention(words, name, Some(value.to_string()))
}

impl Text {
    fn mention(words: String, name: &str, value: Option<String>) -> Self {
        let place = 0..words.len();
        let name = name.to_owned();
        let mentions = vec![Mention { place, name, value }];
        Self { words, mentions }
    }

    /// Appends more words.
    pub fn push(&mut self, more: impl Into<Self>) {
        let more = more.into();
        let start = self.words.len();
        self.words += &more.words;
        for mut mention in more.mentions {
            mention.place = start + mention.place.start..start + mention.place.end;
            self.mentions.push(mention);
        }
    }

    /// The parts, with `separator` between each two.
    pub fn join(parts: impl IntoIterator<Item = Self>, separator: &str) -> Self {
        let mut text = Self::default();
        for (index, part) in parts.into_iter().enumerate() {
            if index > 0 {
                text.push(separator);
            }
            text.push(part);
        }
        text
    }

    /// The words, with each option as `spelling` writes it from its name and its value.
    pub fn spell(&self, spelling: impl Fn(&str, Option<&str>) -> String) -> String {
        let mut spelled = String::new();
        let mut done = 0;
        for mention in &self.mentions {
            spelled += &self.words[done..mention.place.start];
            spelled += &spelling(&mention.name, mention.value.as_deref());
            done = mention.place.end;
        }
        spelled + &self.words[done..]
    }
}

impl Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        &self.words
    }
}

impl fmt::Display for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&self.words)
    }
}

impl From<String> for Text {
    fn from(words: String) -> Self {
        let mentions = Vec::new();
        Self { words, mentions }
    }
}

impl From<&str> for Text {
    fn from(words: &str) -> Self {
        words.to_owned().into()
    }
}

impl From<&String> for Text {
    fn from(words: &String) -> Self {
        words.clone().into()
    }
}

impl From<std::path::Display<'_>> for Text {
    fn from(path: std::path::Display<'_>) -> Self {
        path.to_string().into()
    }
}

impl From<&Text> for Text {
    fn from(text: &Text) -> Self {
        text.clone()
    }
}

/// Joins parts into a [`Text`]. A string literal is formatted as by `format!`, with the variables
/// that it names. Any other part is a `Text`, a string or a path's `display()`.
#[macro_export]
macro_rules! text {
    (@part $words:literal) => {
        ::std::fmt::format(::std::format_args!($words))
    };
    (@part $part:expr) => {
        $part
    };
    ($($part:expr),+ $(,)?) => {{
        let mut text = $crate::Text::default();
        $(text.push($crate::text!(@part $part));)+
        text
    }};
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_real_mentions_are_spelled() {
        let typed = "the option `seed`; é";
        let inner = text![option("a_b"), " or ", option_set("c", "x=`y`")];
        let text = text!["{typed}: give ", inner, "."];
        let spelled = text.spell(|name, value| format!("<{name} {value:?}>"));
        assert_eq!(
            spelled,
            "the option `seed`; é: give <a_b None> or <c Some(\"x=`y`\")>."
        );
    }
}
