//! Spends the budget of bytes, which a recipe sets, or the size or the KL that the user asked for.

use ptero_exir::{Graph, Op, WeightFormat};
use ptero_problem::{Text, option, problem, text};
use ptero_quantizer::decoder::Head;
use ptero_quantizer::{Choice, Config, Sensitivity};

use super::{Goal, Model, Target};
use crate::Error;
use crate::decoder::names;
use crate::recipe::Quantize;

/// Formats for every weight that has a choice.
pub(super) struct Formats<'a> {
    pub graph: &'a Graph,
    pub config: &'a Config,
    pub head: Option<&'a Head>,
    pub sensitivity: &'a Sensitivity,
}

/// The formats of one attempt.
pub(super) struct Plan {
    pub choices: Vec<Choice>,
    pub expected_kl: f64,
}

impl Formats<'_> {
    /// `kl_factor` is what the measured KL is thought to be, over the expected one.
    pub fn plan(&self, model: &Model, target: &Target, recipe: &Quantize, kl_factor: f64) -> Plan {
        let choices = match target.options.goal {
            None => self.by_recipe(recipe),
            Some(Goal::ReadBytes(most)) => {
                self.around(|it| self.bytes(it, &mut read_bytes) <= most as f64)
                    .0
            }
            Some(Goal::FileBytes(most)) => {
                self.around(|it| self.file_bytes(it, model, target) <= most as f64)
                    .0
            }
            Some(Goal::Kl(most)) => self.around(|it| kl_factor * expected_kl(it) > most).1,
        };
        Plan {
            expected_kl: expected_kl(&choices),
            choices,
        }
    }

    /// The projections and a mixed head each bring their bits into one pool.
    fn by_recipe(&self, recipe: &Quantize) -> Vec<Choice> {
        let brought = |choice: &Choice| {
            let bits = match self.is_head(&choice.node) {
                true => recipe.expected_bits()[1],
                false => recipe.bits_per_weight,
            };
            bits * self.shape(&choice.node).iter().product::<usize>() as f64 / 8.0
        };
        let pool = self.sensitivity.choose(0.0).iter().map(brought).sum();
        self.sensitivity.choose(pool)
    }

    /// The largest choices that `is_small` accepts and the smallest that it does not, as far as
    /// there are such.
    fn around(&self, is_small: impl Fn(&[Choice]) -> bool) -> (Vec<Choice>, Vec<Choice>) {
        const HALVINGS: usize = 16;
        let widest = |[rows, columns]: [usize; 2], _| (rows * columns * 3) as f64;
        let (mut low, mut high) = (0.0, self.bytes(&[], &mut { widest }));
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

    fn is_head(&self, node: &str) -> bool {
        let pieces = self.head.iter().flat_map(|head| &head.pieces);
        pieces.into_iter().any(|piece| piece == node)
    }

    fn shape(&self, linear: &str) -> [usize; 2] {
        let id = self.graph.find(linear).expect("a node of this graph");
        let shape = &self.graph[self.graph[id].inputs[1]].ty.shape;
        [shape[0], shape[1]]
    }

    /// Each weight's node and format.
    fn formats<'a>(
        &'a self,
        choices: &'a [Choice],
    ) -> impl Iterator<Item = (&'a str, WeightFormat)> {
        let linears = self.graph.nodes().filter(|(_, node)| node.op == Op::Linear);
        linears.map(|(_, node)| {
            let chosen = choices.iter().find(|it| it.node == node.name);
            let format =
                chosen.map_or_else(|| self.config.formats_of(&node.name)[0], |it| it.format);
            (&node.name[..], format)
        })
    }

    fn bytes(
        &self,
        choices: &[Choice],
        of: &mut dyn FnMut([usize; 2], WeightFormat) -> f64,
    ) -> f64 {
        let each = self.formats(choices);
        each.map(|(node, format)| of(self.shape(node), format))
            .sum()
    }

    /// An estimate from above, as only the compiler knows.
    fn file_bytes(&self, choices: &[Choice], model: &Model, target: &Target) -> f64 {
        // A scale, and on the NPU the way to a packed row.
        let bytes_per_table_row = if target.npu.is_some() { 20.0 } else { 2.0 };
        let table = &self.graph[self.graph.find(names::TABLE).expect("a decoder has one")].ty;
        let is_shared = self.head.is_some_and(Head::is_tied);
        let head = self.formats(choices).filter(|(node, _)| self.is_head(node));
        let table_bytes = match (is_shared, &target.npu) {
            (true, None) => 0.0,
            (true, Some(_)) => head
                .map(|(it, format)| read_bytes(self.shape(it), format))
                .sum(),
            (false, _) => target.size.table_bytes() as f64,
        };
        let rest = table_bytes
            + bytes_per_table_row * table.shape[0] as f64
            + model.language.tokenizer_file.len() as f64
            + super::size::graph_bytes(&model.checkpoint.config, target);
        let Some(npu) = &target.npu else {
            return rest + self.bytes(choices, &mut twin_bytes);
        };
        let copies = match npu.options.share_weights {
            true => 1,
            false => target.lengths.methods().len(),
        };
        rest + copies as f64 * self.bytes(choices, &mut compiled_bytes)
    }
}

fn expected_kl(choices: &[Choice]) -> f64 {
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
pub(super) fn check_goal(target: &Target) -> Result<(), Error> {
    let Some(goal) = target.options.goal else {
        return Ok(());
    };
    let has_choice = (target.recipe.quantize()).is_some_and(|it| it.config().weights.len() > 1);
    let option = option(goal.option());
    let least = target.size.weights() / 2.0;
    Err(Error::Option(match goal {
        _ if !has_choice => problem!(
            option,
            " needs a recipe with several formats to choose from, such as 16a4w"
        ),
        Goal::Kl(most) if most.is_nan() || most <= 0.0 => {
            problem!(option, " must be above zero")
        }
        Goal::FileBytes(most) | Goal::ReadBytes(most) if (most as f64) < least => problem!(
            option,
            " is ",
            crate::size_text(most),
            ", but this model's weights alone take ",
            crate::size_text(least as u64),
            " at 4 bits"
        ),
        Goal::Kl(_) | Goal::FileBytes(_) | Goal::ReadBytes(_) => return Ok(()),
    }))
}

/// Says so if the finished export missed the user's goal.
pub(super) fn missed_goal(goal: Goal, report: &crate::Report) -> Option<Text> {
    let file = report.program.as_ref().and_then(|it| report.files.get(it));
    let found = match goal {
        Goal::Kl(most) => {
            let first = report.kl_by_position.values().next();
            first
                .filter(|&&kl| kl > most)
                .map(|kl| format!("KL {kl:.4}"))
        }
        Goal::ReadBytes(most) => {
            (report.weight_bytes.filter(|&it| it > most)).map(crate::size_text)
        }
        Goal::FileBytes(most) => file.copied().filter(|&it| it > most).map(crate::size_text),
    };
    Some(text!(
        option(goal.option()),
        " was not met: the nearest that this recipe came is ",
        found?
    ))
}
