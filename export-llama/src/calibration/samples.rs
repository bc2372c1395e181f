//! Turns the calibration tokens into the network's inputs.

use ptero_pipeline::{Budget, Context, Effort, Plan, Recipe, Samples, Stage};

use super::continuation::{Continuations, continue_texts};
use super::{Batches, Calibration};
use crate::decoder::{self, Positions, Shape};
use crate::error::Error;
use crate::float::{Batch, HIDDEN_IN_CODES, set_positions};
use crate::model::Model;

const CALIBRATION_TOKENS: Budget = Budget {
    weight_reads: 1.3e13,
    least: 6144,
};
const CONTINUATION_STEPS: Budget = Budget {
    weight_reads: 1e10,
    least: 8,
};

/// Large models get fewer tokens than a built-in recipe names, and a recipe file's own number is
/// taken at its word.
pub(crate) fn calibration_tokens(plan: &Plan, effort: Effort) -> usize {
    let tokens = |recipe: &Recipe| {
        recipe
            .quantization()
            .map_or(0, |it| it.calibration_tokens())
    };
    let asked = tokens(plan.recipe());
    match Recipe::named(plan.recipe().name()) {
        Ok(usual) if tokens(&usual) == asked => {
            let normal = plan.size().affordable(CALIBRATION_TOKENS, asked);
            (normal as f64 * effort.factor()) as usize
        }
        _ => asked,
    }
}

/// The tokens that the backward pass takes. It keeps the residual stream of every layer.
pub(crate) fn gradient_tokens(plan: &Plan, effort: Effort) -> usize {
    const ROOM_BYTES: f64 = 1.3e9;
    const LEAST: usize = 1024;
    const USUAL: usize = 1536;
    const AT_HIGH_EFFORT: usize = 6144;
    let with_room = (ROOM_BYTES / (4.0 * plan.size().residuals())) as usize;
    match effort {
        Effort::Quick => LEAST,
        Effort::High => with_room.clamp(LEAST, AT_HIGH_EFFORT),
        _ => with_room.clamp(LEAST, USUAL),
    }
}

impl Calibration {
    pub(crate) fn samples(&self, model: &Model, context: Context) -> Result<Samples, Error> {
        let positions = model.lengths.context;
        let generated = self.continuations(model, context)?;
        let Batches {
            mut mixed,
            cover,
            summary,
        } = self.batches(&generated, positions, model.language.bos_id);
        let length = mixed[0].len();
        let network = model.network(length)?;
        let batches_for = |tokens: usize| tokens.div_ceil(length).min(mixed.len());
        let for_gradients = batches_for(gradient_tokens(context.plan, context.options.effort));
        // The cover would skew the gradients, but a channel must not be scaled without it.
        let for_statistics = for_gradients + cover.len();
        mixed.splice(for_gradients..for_gradients, cover);
        let mut all = Vec::new();
        for (rank, batch) in mixed.iter().enumerate() {
            let mut inputs = batch.inputs(&network, HIDDEN_IN_CODES)?;
            set_positions(&network, &mut inputs, &leaping(batch, rank, positions))?;
            all.push(inputs);
        }
        Ok(Samples {
            network: decoder::fit_gains(network, &all[..for_statistics], positions)?,
            batches: all,
            for_statistics,
            for_gradients,
            summary,
        })
    }

    /// The model's own text, as much as its size and the recipe allow.
    fn continuations(&self, model: &Model, context: Context) -> Result<Continuations, Error> {
        const CACHE_BYTES: usize = 300_000_000;
        const MOST_STEPS: usize = 32;
        let Context {
            options, plan, log, ..
        } = context;
        // It is worse text than the built-in one, which only a high effort uses up.
        if options.effort != Effort::High {
            return Ok(Continuations::default());
        }
        // The texts would advance side by side in one call, and fixed state holds a single one.
        if model.checkpoint.config.has_fixed_state() {
            log.note("a model with fixed state writes no calibration text of its own");
            return Ok(Continuations::default());
        }
        let with_room = CACHE_BYTES / (4 * plan.size().cache_entries()).max(1);
        let tokens = (calibration_tokens(plan, options.effort) / 8).min(with_room);
        let steps = plan
            .size()
            .affordable(CONTINUATION_STEPS, MOST_STEPS.min(tokens / 48));
        let beginnings = self.beginnings(tokens, steps);
        if beginnings.is_empty() || steps == 0 {
            return Ok(Continuations::default());
        }
        let float = decoder::build(
            &model.checkpoint,
            Positions::of_text(tokens),
            Shape::whole(1),
        )?;
        let stop_ids = &model.language.stop_ids;
        let progress = |done| log.progress(done);
        let write = || continue_texts(&float, beginnings, steps, stop_ids, options.seed, progress);
        Ok(log.run(Stage::Continue, write)?)
    }
}

/// The positions of each text. Every text starts at 0, where a model may keep massive activations.
/// In every third batch it then leaps ahead a few times, up to the end of the context: RoPE turns
/// slow channels by position, and scores must be seen at every distance that attention will meet.
pub(super) fn leaping(batch: &Batch, rank: usize, context: usize) -> Vec<Vec<usize>> {
    const LEAPING_EVERY: usize = 3;
    const LEAPS: usize = 4;
    /// Tokens without neighbours would take themselves for first ones.
    const OPENING: usize = 16;
    const GOLDEN_RATIO: f64 = 0.618;
    let tokens = batch.len();
    let phase = ((rank / LEAPING_EVERY) as f64 * GOLDEN_RATIO).fract();
    let opening = OPENING.min(tokens.div_ceil(2 * LEAPS));
    let position = |(in_text, in_batch): (usize, usize)| {
        if !rank.is_multiple_of(LEAPING_EVERY) || in_text < opening {
            return in_text;
        }
        let share = (((in_batch + 1) * LEAPS).div_ceil(tokens) as f64 - phase) / LEAPS as f64;
        in_batch + ((context - tokens) as f64 * share) as usize
    };
    let mut in_batch = 0..;
    let of_text = |text: &Vec<u32>| (0..text.len()).zip(&mut in_batch).map(position).collect();
    batch.texts.iter().map(of_text).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn texts_start_at_zero_keep_their_order_and_reach_the_end_of_the_context() {
        for (context, tokens) in [(4096, 512), (513, 512), (512, 512), (64, 3), (1000, 7)] {
            let batch = Batch::of(&vec![0; tokens]);
            for rank in 0..9 {
                let found = leaping(&batch, rank, context).concat();
                assert!(found[0] == 0 && found.is_sorted_by(|a, b| a < b));
                let last = found[tokens - 1];
                assert!(last < context && (rank > 0 || last == context - 1));
            }
        }
        let mut batch = Batch::of(&[0; 40]);
        batch.texts.push(vec![0; 200]);
        assert_eq!(leaping(&batch, 0, 4096).concat()[39..42], [1003, 0, 1]);
    }
}
