//! Finds the code blocks of the README and the docs.

use std::process::Command;

use ptero_tests::Run;
use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TagEnd};

pub const ROOT: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/..");
/// Programs that follow the docs of these commits keep working.
const RELEASES: [&str; 1] = ["e48dd65"];

pub struct Page {
    pub name: String,
    pub text: String,
}

pub struct Snippet {
    pub page: String,
    pub code: String,
}

fn git(arguments: &[&str]) -> String {
    let mut git = Command::new("git");
    git.current_dir(ROOT).args(arguments).succeeds().stdout
}

/// The name and the text of each file of the checkout that matches one of `patterns`.
pub fn files(patterns: &[&str]) -> Vec<Page> {
    let names = git(&[
        &["ls-files", "--cached", "--others", "--exclude-standard"],
        patterns,
    ]
    .concat());
    let read = |name: &str| {
        let text = std::fs::read_to_string(format!("{ROOT}/{name}")).ok()?;
        Some(Page {
            name: name.into(),
            text,
        })
    };
    names.lines().filter_map(read).collect()
}

pub fn pages() -> Vec<Page> {
    files(&["README.md", "ARCHITECTURE.md", "docs/*.md"])
}

fn released_pages(commit: &str) -> Vec<Page> {
    let names = git(&["ls-tree", "-r", "--name-only", commit, "README.md", "docs"]);
    let read = |name: &str| {
        let name = format!("{commit}:{name}");
        let text = git(&["show", &name]);
        Page { name, text }
    };
    names
        .lines()
        .filter(|name| name.ends_with(".md"))
        .map(read)
        .collect()
}

/// The blocks of today's pages, and those of the releases that today's no longer have.
pub fn with_released(language: &str) -> Vec<Snippet> {
    let mut snippets = of(&pages(), language);
    for released in RELEASES
        .iter()
        .flat_map(|commit| of(&released_pages(commit), language))
    {
        if snippets.iter().all(|it| it.code != released.code) {
            snippets.push(released);
        }
    }
    snippets
}

pub fn of(pages: &[Page], language: &str) -> Vec<Snippet> {
    let mut snippets = Vec::new();
    for page in pages {
        let mut open = None;
        for event in Parser::new(&page.text) {
            match event {
                Event::Start(Tag::CodeBlock(CodeBlockKind::Fenced(tag))) if &*tag == language => {
                    open = Some(String::new());
                }
                Event::Text(text) => open.iter_mut().for_each(|code| *code += &text),
                Event::End(TagEnd::CodeBlock) => snippets.extend(open.take().map(|code| Snippet {
                    page: page.name.clone(),
                    code,
                })),
                _ => {}
            }
        }
    }
    assert!(!snippets.is_empty(), "the docs have no {language}");
    snippets
}
