//! Turns a request into tokens, and refuses all that is wrong with it before the model runs.

use ptero_problem::{option, problem};
use ptero_tokenizer::Tokenizer;

use super::{EmbedInput, EmbedOptions, EmbedRequest, EncoderConfig, EncoderInput, RerankRequest};
use crate::Error;
use crate::model::field;

/// A prompt and a query are tokenized again with each text.
const MAX_REPEATED_BYTES: usize = 64 << 10;

#[derive(Debug)]
pub(super) struct Preparer {
    pub config: EncoderConfig,
    pub tokenizer: Tokenizer,
    pub vocab: usize,
}

impl Preparer {
    /// The inputs, and notes about them.
    pub fn embed(&self, request: &EmbedRequest) -> Result<(Vec<EncoderInput>, Vec<String>), Error> {
        let options = &request.options;
        let full = self.config.full_dimensions();
        if options.dimensions.is_some_and(|it| it.get() > full) {
            return Err(Error::Option {
                name: "dimensions",
                problem: problem!(
                    "the model's embeddings have {full} numbers";
                    "set ", option("dimensions"), " to at most that"
                ),
            });
        }
        let prompt = self.prompt(options)?;
        let special_ids = self.tokenizer.encode_input("", None, None)?.ids;
        let mut inputs = Vec::new();
        let mut lacks_special = false;
        for (index, input) in request.inputs.iter().enumerate() {
            let input = match input {
                EmbedInput::Text(text) => self.text(prompt, text, None)?,
                EmbedInput::Ids(ids) => {
                    lacks_special |= !special_ids.iter().all(|id| ids.contains(id));
                    self.ids(ids, options)?
                }
            };
            inputs.push(self.checked(input, index, options)?);
        }
        let mut notes = Vec::new();
        if lacks_special {
            notes.push(format!(
                "token ids are used as they are, and some lack the special tokens {special_ids:?} \
                 that the model expects; if they are from another tokenizer, send texts"
            ));
        }
        if options.normalize == Some(false) && self.config.normalizes() {
            notes.push("`normalize` has no effect, as the model itself normalizes".into());
        }
        Ok((inputs, notes))
    }

    pub fn rerank(&self, request: &RerankRequest) -> Result<Vec<EncoderInput>, Error> {
        let options = &request.options;
        let for_embeddings = [
            ("dimensions", options.dimensions.is_some()),
            ("normalize", options.normalize.is_some()),
        ];
        if let Some((name, _)) = for_embeddings.into_iter().find(|&(_, is_given)| is_given) {
            return Err(field(name, "it is only for embeddings; leave it out"));
        }
        let prompt = self.prompt(options)?;
        let query = repeated("query", &request.query)?;
        let pair = |(index, document): (usize, &String)| {
            self.checked(self.text(prompt, query, Some(document))?, index, options)
        };
        request.documents.iter().enumerate().map(pair).collect()
    }

    fn prompt<'a>(&'a self, options: &'a EmbedOptions) -> Result<&'a str, Error> {
        let prompts = &self.config.prompts;
        let name = match (&options.prompt, &options.prompt_name) {
            (Some(_), Some(_)) => {
                return Err(field("prompt", "it cannot be combined with `prompt_name`"));
            }
            (Some(prompt), None) => return repeated("prompt", prompt),
            (None, name) => name.as_ref().or(self.config.default_prompt_name.as_ref()),
        };
        let Some(name) = name else {
            return Ok("");
        };
        let unknown = || {
            let names = Vec::from_iter(prompts.keys().map(String::as_str)).join(", ");
            let problem = match prompts.is_empty() {
                true => problem!(
                    "the model states no prompts, so it has none named `{name:.60}`";
                    "if its page names a prefix, give that with ", option("prompt")
                ),
                false => problem!(
                    "the model has no prompt named `{name:.60}`";
                    "set ", option("prompt_name"), " to one of {names}"
                ),
            };
            let name = "prompt_name";
            Error::Option { name, problem }
        };
        prompts.get(name).map(String::as_str).ok_or_else(unknown)
    }

    fn text(&self, prompt: &str, text: &str, second: Option<&str>) -> Result<EncoderInput, Error> {
        EncoderInput::from_text(&self.config, &self.tokenizer, prompt, text, second)
    }

    /// A cut keeps the special token at the end, as it does in a text.
    fn ids(&self, ids: &[u32], options: &EmbedOptions) -> Result<EncoderInput, Error> {
        if options.prompt.is_some() || options.prompt_name.is_some() {
            let problem = "token ids are used as they are, so they take no prompt; send texts";
            return Err(field("input", problem));
        }
        let vocab = self.vocab;
        if let Some(&id) = ids.iter().find(|&&id| id as usize >= vocab) {
            return Err(Error::UnknownToken { id, vocab });
        }
        let truncated = ids.len().saturating_sub(self.config.max_tokens);
        let is_closed = ids.last().is_some_and(|&id| self.tokenizer.is_special(id));
        let end = ids.len() - usize::from(is_closed);
        let mut input = EncoderInput::from_ids([&ids[..end - truncated], &ids[end..]].concat());
        input.truncated = truncated;
        Ok(input)
    }

    fn checked(
        &self,
        input: EncoderInput,
        index: usize,
        options: &EmbedOptions,
    ) -> Result<EncoderInput, Error> {
        if input.ids.is_empty() {
            let problem = format!("the text at index {index} has no tokens; leave it out");
            return Err(field("input", problem));
        }
        if input.truncated > 0 && !options.truncate {
            return Err(Error::TextTooLong {
                index,
                tokens: input.ids.len() + input.truncated,
                max_tokens: self.config.max_tokens,
            });
        }
        Ok(input)
    }
}

fn repeated<'a>(name: &str, text: &'a str) -> Result<&'a str, Error> {
    match text.len() <= MAX_REPEATED_BYTES {
        true => Ok(text),
        false => Err(field(name, "it is over 64 KiB; shorten it")),
    }
}
