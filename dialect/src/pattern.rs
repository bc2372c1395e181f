//! Patterns: a template's fixed text, with control characters where it varies from call to call.

/// The name of the tool that is called.
pub(crate) const NAME: char = '\u{1}';
/// A call's id.
pub(crate) const ID: char = '\u{2}';
/// A call's position among those of its turn.
pub(crate) const NUMBER: char = '\u{3}';
/// The last name or key once more, as in a closing tag.
pub(crate) const ECHO: char = '\u{4}';
pub(crate) const PLACEHOLDERS: [char; 4] = [NAME, ID, NUMBER, ECHO];

pub(crate) fn is_word(character: char) -> bool {
    character.is_alphanumeric() || character == '_'
}

/// The pattern up to its first placeholder.
pub(crate) fn lead(pattern: &str) -> &str {
    &pattern[..pattern.find(PLACEHOLDERS).unwrap_or(pattern.len())]
}

/// The tag that `text` starts with: `<a>`, `[A]`, or as much of `<a` as precedes a blank.
pub(crate) fn leading_tag(text: &str) -> Option<&str> {
    let rest = text.get(1..)?;
    let len = match text.as_bytes()[0] {
        b'<' => {
            let ends_tag = |it: char| "<>".contains(it) || it.is_whitespace() || it.is_control();
            let end = rest.find(ends_tag).unwrap_or(rest.len());
            end + usize::from(rest[end..].starts_with('>'))
        }
        b'[' => {
            let end = rest.find(|it: char| !it.is_ascii_uppercase() && !"_/ ".contains(it))?;
            (end > 1 && rest[end..].starts_with(']')).then_some(end + 1)?
        }
        _ => return None,
    };
    (len > 1).then(|| &text[..=len])
}

/// Cuts `text` into tags, words and single characters, so that comparisons split none of them.
pub(crate) fn atoms(mut text: &str) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let first = text.chars().next()?;
        let word = text.find(|it| !is_word(it)).unwrap_or(text.len());
        let len = leading_tag(text).map_or(word.max(first.len_utf8()), str::len);
        let atom;
        (atom, text) = text.split_at(len);
        Some(atom)
    })
}

/// The atoms with which both texts start.
pub(crate) fn common_prefix<'t>(text: &'t str, other: &str) -> &'t str {
    let shared = atoms(text).zip(atoms(other)).take_while(|(a, b)| a == b);
    &text[..shared.map(|(atom, _)| atom.len()).sum()]
}

/// The atoms with which both texts end.
pub(crate) fn common_suffix<'t>(text: &'t str, other: &str) -> &'t str {
    let backwards = |text| atoms(text).collect::<Vec<_>>().into_iter().rev();
    let shared = backwards(text)
        .zip(backwards(other))
        .take_while(|(a, b)| a == b);
    &text[text.len() - shared.map(|(atom, _)| atom.len()).sum::<usize>()..]
}

/// What is left of each text after the atoms with which both start, white space aside.
pub(crate) fn diverge<'a, 'b>(mut text: &'a str, mut other: &'b str) -> (&'a str, &'b str) {
    loop {
        let atom = atoms(text.trim_start()).next();
        match atom.filter(|_| atom == atoms(other.trim_start()).next()) {
            Some(atom) => {
                text = &text.trim_start()[atom.len()..];
                other = &other.trim_start()[atom.len()..];
            }
            None => return (text, other),
        }
    }
}
