//! Lays out a conversation with pictures, and says what would fit if it is too long.

use ptero_picture::{Picture, Plan, Processor};
use ptero_tokenizer::{Attachment, ChatOptions, Message, SpecialTokens};

use crate::{Error, Generation, Model};

/// No context holds more, and the prompt's text is not built for them.
const MAX_PICTURE_ROWS: usize = 1 << 22;
/// The advice for a prompt that is too long leaves this many tokens for the answer, if it can.
const ROOM_FOR_AN_ANSWER: usize = 128;

/// A prompt's ids, and the pictures whose rows go where it has the image token.
#[derive(Default)]
pub(in crate::model) struct LaidOut {
    pub ids: Vec<u32>,
    pub(super) pictures: Vec<Planned>,
}

pub(super) struct Planned {
    pub picture: Picture,
    pub plan: Plan,
    /// The picture's own budget, which a request's does not change.
    own_max_tiles: Option<usize>,
}

impl Planned {
    fn new(
        index: usize,
        attachment: &Attachment,
        processor: &Processor,
        max_tiles: Option<usize>,
    ) -> Result<Self, Error> {
        if attachment.bytes.is_empty() {
            return Err(Error::Setting(format!(
                "picture {} has a place in the messages but no content; give it a `data:` URL",
                index + 1
            )));
        }
        let picture = Picture::from_bytes(attachment.bytes.clone());
        let picture = picture.map_err(|cause| Error::in_picture(index, cause))?;
        Ok(Self {
            plan: processor.plan(picture.size(), attachment.max_tiles.or(max_tiles)),
            picture,
            own_max_tiles: attachment.max_tiles,
        })
    }
}

impl LaidOut {
    pub fn text(ids: Vec<u32>) -> Self {
        let pictures = Vec::new();
        Self { ids, pictures }
    }

    /// Keeps the first `len` tokens, or fewer so that no tile is cut.
    pub fn truncate(&mut self, mut len: usize, model: &Model) {
        let image_token = model.encoder.as_ref().map(|it| it.token_id());
        while len > 0 && image_token.is_some() && self.ids.get(len).copied() == image_token {
            len -= 1;
        }
        self.ids.truncate(len);
    }
}

impl Model {
    pub(in crate::model) fn lay_out_messages(
        &self,
        messages: &[Message],
        options: &ChatOptions,
    ) -> Result<LaidOut, Error> {
        let has_pictures = messages.iter().flat_map(Message::pictures).next().is_some();
        if has_pictures && !self.takes_pictures() {
            return Err(Error::NoImageEncoder);
        }
        let tokenizer = self.tokenizer.as_ref().ok_or(Error::NoTokenizer)?;
        let template = self.template.as_ref().ok_or(Error::NoChatTemplate)?;
        let (messages, options) = self.dialect()?.fit(template, messages, options)?;
        let Some(encoder) = self.encoder.as_ref().filter(|_| has_pictures) else {
            let ids = tokenizer.encode_chat(template, &messages, &options)?;
            return Ok(LaidOut::text(ids));
        };

        let processor = encoder.processor();
        let attachments = messages.iter().flat_map(Message::pictures).enumerate();
        let pictures = attachments
            .map(|(index, it)| Planned::new(index, it, processor, options.max_tiles))
            .collect::<Result<Vec<_>, _>>()?;
        let tiles: usize = pictures.iter().map(|it| it.plan.tiles()).sum();
        let rows = tiles.saturating_mul(processor.rows_per_tile());
        if rows > MAX_PICTURE_ROWS {
            return Err(Error::ContextExceeded {
                tokens: rows,
                context: self.context_len(),
            });
        }
        let texts: Vec<_> = pictures.iter().map(|it| processor.text(&it.plan)).collect();
        let marker = processor.marker();
        let ids =
            tokenizer.encode_chat_with_pictures(template, &messages, &options, marker, &texts)?;
        let places = ids.iter().filter(|&&id| id == encoder.token_id()).count();
        if places != rows {
            return Err(Error::Setting(format!(
                "the pictures have {rows} rows, and the tokenizer gives {places} places for them; \
                 use the model's own tokenizer"
            )));
        }
        Ok(LaidOut { ids, pictures })
    }

    /// Gives each picture its number of tiles as its own budget, so that a later request's budget
    /// does not change what the model has already seen.
    pub(in crate::model) fn fix_tiles(&self, messages: &mut [Message], max_tiles: Option<usize>) {
        let Some(encoder) = &self.encoder else {
            return;
        };
        let attachments = messages.iter_mut().flat_map(Message::pictures_mut);
        for attachment in attachments.filter(|it| it.max_tiles.is_none()) {
            let planned = Planned::new(0, attachment, encoder.processor(), max_tiles);
            attachment.max_tiles = planned.ok().map(|it| it.plan.tiles());
        }
    }

    pub(in crate::model) fn check_fit(
        &self,
        prompt: &LaidOut,
        generation: &Generation,
    ) -> Result<(), Error> {
        let tokens = prompt.ids.len();
        let context = self.context_len();
        if tokens <= context {
            return Ok(());
        }
        let Some(most_tiles) = prompt.pictures.iter().map(|it| it.plan.tiles()).max() else {
            return Err(Error::ContextExceeded { tokens, context });
        };
        let (picture_tokens, _) =
            self.cost(&prompt.pictures, generation.chat_options().max_tiles)?;
        let text_tokens = tokens.saturating_sub(picture_tokens);
        let room = ROOM_FOR_AN_ANSWER
            .min(context / 4)
            .min(generation.max_new_tokens.unwrap_or(usize::MAX));
        let mut budget = most_tiles;
        loop {
            let (cost, tiles) = self.cost(&prompt.pictures, Some(budget))?;
            let tokens_then = text_tokens + cost;
            if tokens_then + room <= context || tiles == 1 {
                return Err(Error::PictureDoesNotFit {
                    tokens,
                    picture_tokens,
                    context,
                    max_tiles: (tokens_then < context).then_some(tiles),
                    tokens_then,
                });
            }
            budget = tiles - 1;
        }
    }

    /// The pictures' tokens under a budget, and the most tiles of one that the budget applies to.
    fn cost(&self, pictures: &[Planned], budget: Option<usize>) -> Result<(usize, usize), Error> {
        let tokenizer = self.tokenizer.as_ref().ok_or(Error::NoTokenizer)?;
        let encoder = self.encoder.as_ref().ok_or(Error::NoImageEncoder)?;
        let processor = encoder.processor();
        let mut tokens = 0;
        let mut most_tiles = 1;
        for it in pictures {
            let plan = processor.plan(it.picture.size(), it.own_max_tiles.or(budget));
            let text = processor.text(&plan);
            tokens += tokenizer.encode(&text, SpecialTokens::Recognize)?.len();
            if it.own_max_tiles.is_none() {
                most_tiles = most_tiles.max(plan.tiles());
            }
        }
        Ok((tokens, most_tiles))
    }
}
