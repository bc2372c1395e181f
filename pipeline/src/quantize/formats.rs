//! Spends the budget of bytes, which a recipe sets, or the size or the KL that the user asked for.

use ptero_exir::WeightFormat;
use ptero_problem::{Text, option, problem, text};
use ptero_quantizer::{Choice, Config, Sensitivity};

use crate::choices::Goal;
use crate::error::Error;
use crate::event::size_text;
use crate::kind::{Context, Tailored};
use crate::measure::Measure;
use crate::network::Weight;
use crate::recipe::Quantization;
use crate::report::Report;
use crate::size::elements;

/// Chooses formats for every weight that has a choice.
pub(super) struct Formats<'a> {
    pub tailored: &'a Tailored,
    pub config: &'a Config,
    pub sensitivity: &'a Sensitivity,
    pub recipe: &'a Quantization,
    pub context: Context<'a>,
    /// What a file holds besides weights.
    pub other_bytes: f64,
}

/// The formats of one attempt.
pub(super) struct Attempt {
    pub choices: Vec<Choice>,
    pub expected_loss: f64,
}

/// The bytes of a matrix of this shape in this format.
type Bytes = fn([usize; 2], WeightFormat) -> f64;

impl Formats<'_> {
    /// `kl_factor` is what the measured KL is thought to be, over the expected one.
    pub fn choose(&self, kl_factor: f64) -> Attempt {
        let choices = match self.context.options.goal {
            None => self.by_recipe(),
            Some(Goal::ReadBytes(most)) => {
                self.around(|it| self.bytes(it, read_bytes) <= most as f64)
                    .0
            }
            Some(Goal::FileBytes(most)) => self.around(|it| self.file_bytes(it) <= most as f64).0,
            Some(Goal::Kl(most)) => self.around(|it| kl_factor * expected_loss(it) > most).1,
        };
        Attempt {
            expected_loss: expected_loss(&choices),
            choices,
        }
    }

    /// The body and a head in pieces each bring their bits into one pool.
    fn by_recipe(&self) -> Vec<Choice> {
        let graph = self.tailored.network.graph();
        let brought = |choice: &Choice| {
            let bits = match self.tailored.head_pieces.contains(&choice.node) {
                true => self.recipe.expected_bits()[1],
                false => self.recipe.bits_per_weight,
            };
            let id = graph.find(&choice.node).expect("a node of this graph");
            bits * graph[graph[id].inputs[1]].ty.element_count() as f64 / 8.0
        };
        let pool = self.sensitivity.choose(0.0).iter().map(brought).sum();
        self.sensitivity.choose(pool)
    }

    /// The largest choices that `is_small` accepts and the smallest that it does not, as far as
    /// there are such.
    fn around(&self, is_small: impl Fn(&[Choice]) -> bool) -> (Vec<Choice>, Vec<Choice>) {
        const HALVINGS: usize = 16;
        let mut low = 0.0;
        let mut high = self.bytes(&[], |[rows, columns], _| (rows * columns * 3) as f64);
        if !is_small(&self.sensitivity.choose(low)) {
            high = low;
        }
        for _ in 0..HALVINGS {
            let middle = f64::midpoint(low, high);
            match is_small(&self.sensitivity.choose(middle)) {
                true => low = middle,
                false => high = middle,
            }
        }
        (self.sensitivity.choose(low), self.sensitivity.choose(high))
    }

    fn bytes_of(&self, weight: &Weight, choices: &[Choice], bytes: Bytes) -> f64 {
        let name = &weight.user.name;
        let chosen = choices.iter().find(|it| it.node == *name);
        let format = chosen.map_or_else(|| self.config.formats_of(name)[0], |it| it.format);
        bytes(weight.matrix(), format)
    }

    /// The sum over all weights but the embedding tables.
    fn bytes(&self, choices: &[Choice], bytes: Bytes) -> f64 {
        let weights = self.tailored.network.all_weights();
        let weights = weights.filter(|it| !it.is_table);
        weights.map(|it| self.bytes_of(&it, choices, bytes)).sum()
    }

    /// An estimate from above, as only the compiler knows.
    fn file_bytes(&self, choices: &[Choice]) -> f64 {
        let plan = self.context.plan;
        let weights = || self.tailored.network.all_weights();
        let head = weights().filter(|it| self.tailored.head_pieces.contains(&it.user.name));
        let outside = self.tailored.network.outside_gathers();
        let (further, tables): (Vec<_>, Vec<_>) = weights()
            .filter(|it| it.is_table)
            .partition(|it| outside.contains(&it.user.name));
        let bytes = |table| elements(table) * self.recipe.expected_bits()[2] / 8.0;
        let further_bytes: f64 = further.iter().map(bytes).sum();
        let table_bytes = match (self.tailored.is_tied, &plan.npu) {
            (true, None) => further_bytes,
            (true, Some(_)) => {
                let head = head.map(|it| self.bytes_of(&it, choices, read_bytes));
                further_bytes + head.sum::<f64>()
            }
            (false, _) => plan.size.table_bytes() as f64,
        };
        let table_rows: usize = tables.iter().map(|it| it.matrix()[0]).sum();
        // A scale, and on the NPU the way to a packed row.
        let bytes_per_table_row = if plan.npu.is_some() { 20.0 } else { 2.0 };
        let rest = table_bytes + bytes_per_table_row * table_rows as f64 + self.other_bytes;
        match plan.npu {
            Some(_) => rest + plan.copies() as f64 * self.bytes(choices, compiled_bytes),
            None => rest + self.bytes(choices, twin_bytes),
        }
    }
}

fn expected_loss(choices: &[Choice]) -> f64 {
    choices.iter().map(|it| it.expected_loss).sum()
}

fn read_bytes([rows, columns]: [usize; 2], format: WeightFormat) -> f64 {
    (rows * columns) as f64 * format.bits_per_weight(columns) / 8.0
}

/// The twin also stores a sum for each row, and pads its multipliers.
fn twin_bytes(shape: [usize; 2], format: WeightFormat) -> f64 {
    read_bytes(shape, format) + 8.0 * shape[0] as f64
}

/// Qualcomm's compiler stores more for each row.
fn compiled_bytes(shape: [usize; 2], format: WeightFormat) -> f64 {
    read_bytes(shape, format) + 24.0 * shape[0] as f64
}

/// Refuses a goal that the recipe leaves no way to, or that is no number.
pub(crate) fn check_goal(context: Context, measure: Measure) -> Result<(), Error> {
    let Some(goal) = context.options.goal else {
        return Ok(());
    };
    let recipe = context.plan.recipe.quantization();
    let option = option(goal.option());
    let least = context.plan.size.weights() / 2.0;
    Err(Error::Option(match goal {
        _ if !recipe.is_some_and(Quantization::has_choice) => problem!(
            option,
            " needs a recipe with several formats to choose from, such as 16a4w"
        ),
        Goal::Kl(_) if measure != Measure::Kl => {
            problem!(option, " needs a network that gives logits")
        }
        Goal::Kl(most) if most.is_nan() || most <= 0.0 => problem!(option, " must be above zero"),
        Goal::FileBytes(most) | Goal::ReadBytes(most) if (most as f64) < least => {
            let most = size_text(most);
            let least = size_text(least as u64);
            problem!(
                option,
                " is {most}, but this model's weights alone take {least} at 4 bits"
            )
        }
        Goal::Kl(_) | Goal::FileBytes(_) | Goal::ReadBytes(_) => return Ok(()),
    }))
}

/// Says so if the finished export missed the user's goal.
pub(crate) fn missed_goal(goal: Goal, report: &Report) -> Option<Text> {
    let file = report.program.as_ref().and_then(|it| report.files.get(it));
    let found = match goal {
        Goal::Kl(most) => {
            let first = report.kl_by_position.values().next();
            format!("KL {:.4}", first.filter(|&&kl| kl > most)?)
        }
        Goal::ReadBytes(most) => size_text(report.weight_bytes.filter(|&it| it > most)?),
        Goal::FileBytes(most) => size_text(file.copied().filter(|&it| it > most)?),
    };
    Some(text![
        option(goal.option()),
        " was not met: the nearest that this recipe came is {found}"
    ])
}
