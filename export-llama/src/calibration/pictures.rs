//! Conversations about pictures, for the decoder's calibration.
//!
//! A picture's rows are dozens of times as large as a token's, so text alone would set ranges that
//! clip them.

use ptero_pipeline::{Context, Samples, Stage};
use ptero_vision::Vision;

use super::samples::leaping;
use crate::error::Error;
use crate::float::{Batch, HIDDEN_IN_CODES, set_positions};
use crate::model::Model;
use crate::pictures::{ANSWER_STEPS, Conversation, Conversations};

/// Model-written. Most ask for a long answer, as the answer's tokens are what must stay right.
const QUESTIONS: [&str; 11] = [
    "Describe this image in detail.",
    "What does the text say?",
    "Explain what is going on in this photo.",
    "Please describe the screenshot.",
    "Describe the picture for someone who cannot see it.",
    "Tell me about the colors and shapes in the image.",
    "Where and when could this have been taken, and why?",
    "Give a detailed description of the scene.",
    "Summarize the content of this image.",
    "List everything that you see.",
    "Describe the image.",
];
const MOST_STEPS: usize = 44;

/// Adds conversations about pictures to `samples`. They are half of what the backward pass takes.
pub(crate) fn mix_in(
    model: &Model,
    vision: &Vision,
    context: Context,
    samples: &mut Samples,
) -> Result<(), Error> {
    let write = || converse(model, vision, context);
    let conversations = context.log.time(Stage::Continue, write)?;
    let network = &samples.network;
    let length = samples.batches[0][0].shape()[1];
    for (rank, batch) in pack(&conversations.all, length).iter().enumerate() {
        let mut inputs = batch.inputs(network, HIDDEN_IN_CODES)?;
        // The first two keep their own positions.
        let positions = leaping(batch, rank + 1, model.lengths.context);
        set_positions(network, &mut inputs, &positions)?;
        let tokens = batch.texts.concat();
        conversations.rows.put_into(network, &mut inputs, &tokens)?;
        if 2 * rank < samples.for_gradients.min(samples.batches.len()) {
            samples.batches.insert(2 * rank, inputs);
            samples.for_statistics += 1;
        } else {
            samples.batches.push(inputs);
        }
        samples.summary.tokens += length;
    }
    let written = |it: &Conversation| it.tokens.len() - it.answer_start;
    samples.summary.generated += conversations.all.iter().map(written).sum::<usize>();
    Ok(())
}

/// A second question about a picture costs no tile, and is asked if the float cache has room.
fn converse(model: &Model, vision: &Vision, context: Context) -> Result<Conversations, Error> {
    const CACHE_BYTES: usize = 300_000_000;
    let pictures = vision.calibration()?;
    let size = context.plan.size();
    let steps = size.affordable(ANSWER_STEPS, MOST_STEPS);
    let rows = pictures
        .iter()
        .map(|it| it.rows.len() / model.checkpoint.config.dim);
    let round_bytes = 4 * size.cache_entries() * rows.map(|it| it + steps).sum::<usize>();
    let rounds = (CACHE_BYTES / round_bytes.max(1)).clamp(1, 2);
    let questions = QUESTIONS.into_iter().cycle().take(rounds * pictures.len());
    let mut conversations = Conversations::ask(model, &pictures, questions)?;
    conversations.answer(model, steps, |_, _| {})?;
    Ok(conversations)
}

/// Batches of `length` tokens. What does not fit is cut off. A conversation that loses its whole
/// answer so comes again at the start of the next batch.
fn pack(conversations: &[Conversation], length: usize) -> Vec<Batch> {
    let mut batches = Vec::new();
    let mut next = 0;
    while next < conversations.len() {
        let mut batch = Batch::default();
        while batch.len() < length {
            let conversation = &conversations[next % conversations.len()];
            let taken = conversation.tokens.len().min(length - batch.len());
            let is_whole = taken == conversation.tokens.len();
            next += usize::from(is_whole || taken > conversation.answer_start || taken == length);
            batch.texts.push(conversation.tokens[..taken].to_vec());
        }
        batches.push(batch);
    }
    batches
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_are_full_and_each_answer_that_can_fit_is_begun() {
        let conversation = |(id, prompt, answer)| Conversation {
            question: "",
            tokens: vec![id; prompt + answer],
            answer_start: prompt,
            is_stopped: false,
        };
        let all = [(1, 2, 1), (2, 4, 1), (3, 9, 0), (4, 1, 1)].map(conversation);
        let runs = |batch: &Batch| Vec::from_iter(batch.texts.iter().map(|it| (it[0], it.len())));
        let packed = Vec::from_iter(pack(&all, 6).iter().map(runs));
        let expected: [&[_]; 4] = [
            &[(1, 3), (2, 3)],
            &[(2, 5), (3, 1)],
            &[(3, 6)],
            &[(4, 2), (1, 3), (2, 1)],
        ];
        assert_eq!(packed, expected);
    }
}
