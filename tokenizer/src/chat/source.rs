//! Checks a template's text, and readies it for the compiler.
//!
//! The compiler recurses over expressions and folds constants with no limits of its own, so these
//! have to be enforced on the tokens.

use minijinja::machinery::{Token, WhitespaceConfig, tokenize};

use crate::{Error, Result, limits};

/// As `transformers` configures Jinja.
pub(super) const WHITESPACE: WhitespaceConfig = WhitespaceConfig {
    keep_trailing_newline: false,
    lstrip_blocks: true,
    trim_blocks: true,
};

/// A variable that holds 1. As a factor it keeps `"x" * 10**9` from being folded while compiling.
pub(super) const ONE: &str = "_ptero_one";

pub(super) fn prepare(source: &str) -> Result<String> {
    limits::check(
        "the chat template's size in bytes",
        source.len(),
        limits::TEMPLATE_BYTES,
    )?;
    // Jinja reads every line ending as a newline.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let (mut prepared, mut copied) = (String::new(), 0);
    let mut blocks = Blocks::default();
    let (mut tag_tokens, mut brackets, mut opens_statement) = (0, 0_usize, false);
    for token in tokenize(&source, false, Default::default(), WHITESPACE) {
        let (token, span) = token?;
        let mut replacement = None;
        tag_tokens += 1;
        match token {
            Token::BlockStart | Token::VariableStart | Token::TemplateData(_) => tag_tokens = 0,
            Token::ParenOpen | Token::BracketOpen | Token::BraceOpen => brackets += 1,
            Token::ParenClose | Token::BracketClose | Token::BraceClose => {
                brackets = brackets.saturating_sub(1)
            }
            Token::Assign if brackets == 0 => blocks.assignment(),
            Token::Mul => replacement = Some(format!("* {ONE} *")),
            Token::Ident(word) if opens_statement => {
                blocks.statement(word)?;
                // `transformers` has this block to mark training targets. It renders as its body.
                replacement = match word {
                    "generation" => Some("if true".into()),
                    "endgeneration" => Some("endif".into()),
                    _ => None,
                };
            }
            _ => {}
        }
        opens_statement = matches!(token, Token::BlockStart);
        limits::check(
            "the length of a tag in the chat template",
            tag_tokens,
            limits::TEMPLATE_TAG_TOKENS,
        )?;
        limits::check(
            "the depth of brackets in the chat template",
            brackets,
            limits::TEMPLATE_NESTING,
        )?;
        if let Some(replacement) = replacement {
            prepared.push_str(&source[copied..span.start_offset as usize]);
            prepared.push_str(&replacement);
            copied = span.end_offset as usize;
        }
    }
    Ok(prepared + &source[copied..])
}

/// The statements that are open, outermost first. Mismatches are left for the parser to report.
#[derive(Default)]
struct Blocks<'a> {
    open: Vec<&'a str>,
    /// The current tag is a `set` with no `=` so far, which would make it a block.
    in_set: bool,
}

impl<'a> Blocks<'a> {
    fn statement(&mut self, word: &'a str) -> Result<()> {
        self.in_set = word == "set";
        match word {
            "if" | "elif" | "for" | "set" | "with" | "filter" | "macro" | "call" | "generation" => {
                self.open.push(word);
            }
            "else" if self.open.last() == Some(&"for") => {
                self.open.pop();
                self.open.push("else");
            }
            // The engine would jump out of the block and leave its frame behind.
            "break" | "continue" => {
                let mut around = self.open.iter().rev();
                if around.find(|block| !matches!(**block, "if" | "elif" | "generation"))
                    != Some(&"for")
                {
                    return Err(Error::unsupported(format!(
                        "`{word}` other than directly in a chat template's loop"
                    )));
                }
            }
            "include" | "import" | "from" | "extends" | "block" | "autoescape" => {
                return Err(Error::unsupported(format!(
                    "the statement `{word}` in a chat template"
                )));
            }
            _ if word.starts_with("end") => while self.open.pop() == Some("elif") {},
            _ => {}
        }
        limits::check(
            "the depth of blocks in the chat template",
            self.open.len(),
            limits::TEMPLATE_BLOCK_NESTING,
        )
    }

    fn assignment(&mut self) {
        if std::mem::take(&mut self.in_set) {
            self.open.pop();
        }
    }
}
