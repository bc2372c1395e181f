//! Spends a budget of bits on the upgrades that remove the most error for each bit.

use ptero_exir::WeightFormat;

use super::Choice;

#[derive(Clone, Copy, Debug)]
pub(super) struct Candidate {
    pub format: WeightFormat,
    /// For each element.
    pub bits: f64,
    pub loss: f64,
}

#[derive(Clone, Debug)]
pub(super) struct Weight {
    pub node: String,
    pub count: u64,
    /// Never empty.
    pub candidates: Vec<Candidate>,
}

pub(super) fn spend(weights: &[Weight], bits: f64) -> Vec<Choice> {
    let cheapest = |weight: &Weight| {
        weight
            .candidates
            .iter()
            .copied()
            .min_by(|a, b| a.bits.total_cmp(&b.bits))
    };
    let mut chosen: Vec<Candidate> = weights.iter().filter_map(cheapest).collect();
    let spent: f64 = weights
        .iter()
        .zip(&chosen)
        .map(|(weight, choice)| weight.count as f64 * choice.bits)
        .sum();
    let mut left = bits - spent;
    loop {
        let upgrades =
            weights
                .iter()
                .zip(&chosen)
                .enumerate()
                .flat_map(|(index, (weight, current))| {
                    weight.candidates.iter().map(move |&candidate| {
                        (
                            index,
                            candidate,
                            (candidate.bits - current.bits) * weight.count as f64,
                            current.loss - candidate.loss,
                        )
                    })
                });
        let affordable =
            upgrades.filter(|&(_, _, cost, gain)| cost > 0.0 && cost <= left && gain > 0.0);
        let Some((index, candidate, cost, _)) =
            affordable.max_by(|a, b| (a.3 / a.2).total_cmp(&(b.3 / b.2)))
        else {
            break;
        };
        chosen[index] = candidate;
        left -= cost;
    }
    let choice = |(weight, chosen): (&Weight, Candidate)| Choice {
        node: weight.node.clone(),
        format: chosen.format,
        expected_loss: chosen.loss,
    };
    weights.iter().zip(chosen).map(choice).collect()
}
