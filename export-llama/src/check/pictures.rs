//! The check of answers about pictures, which pass through both networks.

use ptero_pipeline::{Case, Check, Context, Measure, Report, Rows, SampleReport, Tally, Twin};
use ptero_runner_llama::Decoder;
use ptero_vision::Vision;

use super::cases::Plan;
use super::{load, visit};
use crate::error::Error;
use crate::float::FloatModel;
use crate::model::Model;
use crate::pictures::{ANSWER_STEPS, Conversation, Conversations, PictureRows};

/// Model-written, and none of them is calibrated on. There is one for each held-out picture.
const QUESTIONS: [&str; 4] = [
    "What is in this picture? Describe it.",
    "Read the text in this picture.",
    "Write a detailed description of this view.",
    "Explain what this screen is for.",
];
const MOST_STEPS: usize = 32;

/// Adds the KL over the float model's answers to `check`, and a call with a picture's rows to the
/// emulator's cases.
pub(crate) fn add<'a>(
    model: &'a Model,
    vision: &Vision,
    context: Context,
    twin: Option<&Twin>,
    check: &mut Check<'a>,
    report: &mut Report,
) -> Result<(), Error> {
    let mut conversations = Conversations::ask(model, &vision.held_out()?, QUESTIONS.into_iter())?;
    let steps = context.plan.size().affordable(ANSWER_STEPS, MOST_STEPS);
    let mut expected = vec![Rows::new(); conversations.all.len()];
    conversations.answer(model, steps, |index, row| expected[index].push(row))?;

    let first = &conversations.all[0];
    let mut twin = twin.map(load).transpose()?;
    if let Some((twin, pictures)) = twin.as_mut().zip(vision.held_out_on_twin()) {
        let rows = Conversations::ask(model, &pictures, [].into_iter())?.rows;
        let mut tally = Tally::new(Measure::Kl);
        for (conversation, expected) in conversations.all.iter().zip(&expected) {
            let tokens = rows.lend(twin, &conversation.tokens)?;
            let start = conversation.answer_start - 1;
            twin.reset();
            visit(
                twin,
                &tokens,
                start..tokens.len() - 1,
                |position, actual| {
                    tally.add(&expected[position - start], &actual, None);
                },
            )?;
        }
        report.kl_by_text.insert("pictures".into(), tally.mean());
        report.checked.push(format!(
            "Both twins together against the original, over its answers about {} held-out pictures",
            pictures.len()
        ));
        report.add_sample(sample(model, twin, &rows, first, steps)?);
    }
    if context.plan.npu().is_some() {
        let case = case(model, context, twin.as_mut(), &conversations.rows, first)?;
        check.cases.push(case);
    }
    Ok(())
}

/// The twin's own answer to the question of `float`.
fn sample(
    model: &Model,
    twin: &mut Decoder,
    rows: &PictureRows,
    float: &Conversation,
    steps: usize,
) -> Result<SampleReport, Error> {
    let language = &model.language;
    let (prompt, float_answer) = float.tokens.split_at(float.answer_start);
    let mut unread = rows.lend(twin, prompt)?;
    twin.reset();
    let mut answer = Vec::new();
    let mut is_stopped = false;
    while !is_stopped && answer.len() < steps.min(model.lengths.context - prompt.len()) {
        let token = twin.feed(&unread)?.argmax();
        is_stopped = language.stop_ids.contains(&token);
        answer.push(token);
        unread = vec![token];
    }
    let words = |tokens: &[u32], is_stopped: bool| {
        let end = tokens.len() - usize::from(is_stopped);
        language.tokenizer.decode(&tokens[..end])
    };
    Ok(SampleReport {
        prompt: format!("[a drawn still life] {}", float.question),
        answer: words(&answer, is_stopped),
        is_cut: !is_stopped,
        float_answer: words(float_answer, float.is_stopped),
        float_is_cut: !float.is_stopped,
        loops: false,
    })
}

/// A call takes seconds on the emulator, so it gets only as many of the picture's last rows as
/// leave a third of its tokens to the text after them. The logits of those are compared.
fn case<'a>(
    model: &'a Model,
    context: Context,
    twin: Option<&mut Decoder>,
    rows: &PictureRows,
    conversation: &Conversation,
) -> Result<Case<'a>, Error> {
    let whole = &conversation.tokens;
    let last_row = whole.iter().rposition(|&id| rows.has(id));
    let picture_end = last_row.expect("a picture has rows") + 1;
    let plan = Plan::with_picture(model, context, rows, |length| {
        let start = picture_end.saturating_sub(2 * length / 3).max(1);
        let text = whole[picture_end..].iter().cycle();
        let tokens = whole[..1]
            .iter()
            .chain(&whole[start..picture_end])
            .chain(text);
        tokens.take(length).copied().collect()
    })?;
    let checkpoint = model.checkpoint.with_picture_rows(rows.values.clone())?;
    let float = FloatModel::new(&checkpoint);
    let (states, _) = float.run(&plan.tokens)?;
    let expected = float.head()?.rows(&states, plan.compared()).collect();
    let mut actual = Rows::new();
    if let Some(twin) = twin {
        let tokens = rows.lend(twin, &plan.tokens)?;
        twin.reset();
        visit(twin, &tokens, plan.compared(), |_, row| actual.push(row))?;
    }
    Ok(plan.into_case(expected, actual))
}
