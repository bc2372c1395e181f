//! Applies each node's rule. After a node that fails, it goes on, to find all that is missing.

use std::collections::HashMap;

use super::call::{Call, Expected, Value};
use super::masks;
use super::memory::{Memory, Owner, ValueId};
use crate::archive::schema::{Argument, Graph, Lifted, Node, TensorMeta};
use crate::archive::sizes::Symbols;
use crate::archive::{Archive, Input, Kind};
use crate::emit::{Emitter, Tensor, matching_runs};
use crate::error::{Error, MISFIT, Refusal, Result, Unsupported, require};
use crate::operators::{self, Operator, Rule, View};

/// These only set how PyTorch runs the graph that they hold.
const WRAPPERS: [&str; 2] = [
    "higher_order.wrap_with_set_grad_enabled",
    "higher_order.wrap_with_autocast",
];
const MAX_LISTED: usize = 200;

/// What a name of the program stands for.
#[derive(Clone, Copy)]
pub enum Slot<'a> {
    Value(ValueId),
    /// A node failed, and that has been noted.
    Failed,
    /// A further result of this node, such as a max pool's indices, that ptero does not compute.
    NotComputed(&'a Node),
}

type Names<'a> = HashMap<&'a str, Slot<'a>>;

pub struct Walk<'a> {
    pub emitter: Emitter,
    pub symbols: Symbols,
    pub changes_an_input: bool,
    memory: Memory,
    /// The module of each origin that the emitter was given.
    modules: Vec<&'a str>,
    problems: Vec<Unsupported>,
    /// Whether a problem counts even if no output depends on its node.
    has_failed: bool,
}

impl<'a> Walk<'a> {
    pub fn new(symbols: Symbols, mask_depth: f32) -> Self {
        Self {
            emitter: Emitter::new("forward", mask_depth),
            symbols,
            changes_an_input: false,
            memory: Memory::default(),
            modules: vec![""],
            problems: Vec::new(),
            has_failed: false,
        }
    }

    pub fn input(&mut self, input: &Input, graph: &Graph, rows: Option<usize>) -> Result<Slot<'a>> {
        let shape = self.expected(graph, &input.name)?.shape;
        require(!shape.contains(&0), "an input is empty")?;
        let is_table = |&rows: &usize| input.kind == Kind::Integer && (1..1 << 24).contains(&rows);
        self.emitter.enter(&input.name, 0);
        let tensor = self.emitter.input(&shape, rows.filter(is_table))?;
        Ok(Slot::Value(
            self.memory.add(tensor.typed_as(input.kind), Owner::Caller),
        ))
    }

    pub fn stored(&mut self, archive: &Archive, graph: &Graph, lifted: &Lifted) -> Slot<'a> {
        let name = &lifted.stored_name;
        self.emitter.enter(name, 0);
        let mut load = || {
            let tensor = self.emitter.stored(archive.constant(name)?)?;
            fitted(tensor, &self.expected(graph, &lifted.arg.name)?)
        };
        match load() {
            Ok(tensor) => Slot::Value(self.memory.add(tensor, Owner::Model(name.clone()))),
            Err(Refusal(reason)) => {
                self.note(&format!("the tensor `{name}`"), reason, None);
                Slot::Failed
            }
        }
    }

    /// Imports a graph whose inputs are among `names`. An output that is no tensor is `None`.
    pub fn graph(&mut self, graph: &'a Graph, mut names: Names<'a>) -> Vec<Option<Slot<'a>>> {
        for (node, masking) in graph.nodes.iter().zip(masks::of_nodes(graph)) {
            let results = Vec::from_iter(node.output_tensors());
            // It computes a size, which the archive also has as a formula, or asserts something.
            if results.is_empty() {
                self.check_idle(node);
                continue;
            }
            let module = node.module();
            let scope = format!("{module}.{}", results[0]);
            self.emitter
                .enter(scope.trim_start_matches('.'), self.modules.len());
            self.emitter.masking = masking;
            self.modules.push(module);
            let (slots, rest) = match self.node(graph, node, &names) {
                Ok(Some(slots)) => (slots, Slot::NotComputed(node)),
                Ok(None) => (Vec::new(), Slot::Failed),
                Err(Refusal(reason)) => {
                    self.note(node.operator(), reason, Some(node));
                    (Vec::new(), Slot::Failed)
                }
            };
            if slots.is_empty()
                && node.aten_name().is_none_or(|name| name.ends_with('_'))
                && let Some(&Slot::Value(changed)) =
                    node.input_tensors().find_map(|it| names.get(it))
            {
                self.memory.lose(changed);
            }
            names.extend(
                results
                    .into_iter()
                    .zip(slots.into_iter().chain(std::iter::repeat(rest))),
            );
        }
        let slot = |output: &Argument| {
            let name = *output.tensors().first()?;
            Some(names.get(name).copied().unwrap_or(Slot::Failed))
        };
        graph.outputs.iter().map(slot).collect()
    }

    /// An operator from outside PyTorch that gives nothing must be there to change something.
    fn check_idle(&mut self, node: &Node) {
        if node.aten_name().is_none() && node.input_tensors().next().is_some() {
            self.note(
                node.operator(),
                "ptero lacks this operator".into(),
                Some(node),
            );
            self.has_failed = true;
        }
    }

    pub fn refuse_state(&mut self, name: &str) {
        self.note("the program", keeps_state(name).0, None);
        self.has_failed = true;
    }

    /// The graph, and the module of each of its nodes.
    pub fn finish(
        mut self,
        results: &[Slot],
    ) -> Result<(ptero_exir::Graph, HashMap<String, &'a str>), Error> {
        self.emitter.enter("output", 0);
        let ids = Vec::from_iter(results.iter().map(|&slot| self.usable(slot)));
        let ids = ids.into_iter().collect::<Option<Vec<_>>>();
        let Some(ids) = ids.filter(|_| !self.has_failed) else {
            if self.problems.is_empty() {
                self.note("an output", MISFIT.into(), None);
            }
            return Err(Error::Unsupported(self.problems));
        };
        let mut emitter = self.emitter;
        let tensors = ids.into_iter().map(|id| self.memory.read(&mut emitter, id));
        let finished = tensors
            .collect::<Result<Vec<_>>>()
            .and_then(|it| emitter.finish(&it));
        let (graph, origins) = finished.map_err(|Refusal(reason)| {
            Error::Unsupported(vec![problem("an output", reason, None)])
        })?;
        let names = graph.nodes().map(|(_, node)| node.name.clone());
        let modules = names
            .zip(origins.into_iter().map(|it| self.modules[it]))
            .collect();
        Ok((graph, modules))
    }

    fn note(&mut self, operator: &str, reason: String, node: Option<&Node>) {
        let count = self.problems.len();
        let mut known = self.problems.iter_mut();
        match known.find(|it| it.operator == operator && it.reason == reason) {
            Some(same) => same.uses += 1,
            None if count < MAX_LISTED => self.problems.push(problem(operator, reason, node)),
            None => {}
        }
    }

    fn usable(&mut self, slot: Slot) -> Option<ValueId> {
        match slot {
            Slot::Value(id) => Some(id).filter(|&id| !self.memory.is_lost(id)),
            Slot::Failed => None,
            Slot::NotComputed(node) => {
                self.note(
                    node.operator(),
                    "ptero computes only its first result".into(),
                    Some(node),
                );
                None
            }
        }
    }

    /// The node's results, or `None` if one of its operands has failed.
    fn node(
        &mut self,
        graph: &'a Graph,
        node: &'a Node,
        names: &Names<'a>,
    ) -> Result<Option<Vec<Slot<'a>>>> {
        let slots = node.input_tensors().map(|name| names.get(name).copied());
        let slots = slots
            .collect::<Option<Vec<_>>>()
            .ok_or("it reads a value that nothing defines")?;
        if WRAPPERS.contains(&node.operator()) {
            return self.inner_graph(node, slots).map(Some);
        }
        let operator = node.aten_name().and_then(operators::find);
        let operator = operator.ok_or("ptero lacks this operator")?;
        let ids = Vec::from_iter(slots.into_iter().map(|slot| self.usable(slot)));
        let Some(ids) = ids.into_iter().collect::<Option<Vec<_>>>() else {
            return Ok(None);
        };
        let mut operands = ids.iter().copied();
        let mut arguments = Vec::new();
        for input in &node.inputs {
            require(input.name != "out", "ptero lacks the form with `out=`")?;
            arguments.push((
                input.name.as_str(),
                self.value(graph, &input.arg, &mut operands)?,
            ));
        }
        let results = node.output_tensors().map(|name| self.expected(graph, name));
        let call = Call {
            name: operator.name,
            arguments,
            results: results.collect::<Result<_>>()?,
        };
        let shares_memory = self.shares_memory(graph, node, operator, &call);
        let ids = self.apply(operator, &call, ids.first().copied(), shares_memory)?;
        Ok(Some(ids.into_iter().map(Slot::Value).collect()))
    }

    fn inner_graph(&mut self, node: &'a Node, operands: Vec<Slot<'a>>) -> Result<Vec<Slot<'a>>> {
        let inner = node.inputs.iter().find_map(|input| match &input.arg {
            Argument::Graph { graph } => Some(graph),
            _ => None,
        });
        let inner = inner.ok_or(MISFIT)?;
        let names = inner
            .inputs
            .iter()
            .flat_map(Argument::tensors)
            .zip(operands);
        Ok(self
            .graph(inner, names.collect())
            .into_iter()
            .flatten()
            .collect())
    }

    fn apply(
        &mut self,
        operator: Operator,
        call: &Call,
        first: Option<ValueId>,
        shares_memory: bool,
    ) -> Result<Vec<ValueId>> {
        let g = &mut self.emitter;
        let tensors = match operator.rule {
            Rule::One(rule) => vec![rule(g, call)?],
            Rule::Several(rule) => rule(g, call)?,
            Rule::Convert(_) if shares_memory => return Ok(vec![first.ok_or(MISFIT)?]),
            Rule::Convert(rule) => vec![rule(g, call)?],
            Rule::Reshape => {
                require(!call.has("dtype"), "ptero cannot read bits as another type")?;
                let steps = vec![View::Reshape(call.shape().to_vec())];
                return self.views(call, vec![steps], first.filter(|_| shares_memory));
            }
            Rule::View(rule) => {
                return self.views(call, rule(call)?, first.filter(|_| shares_memory));
            }
        };
        if operator.is_in_place {
            let changed = first.ok_or(MISFIT)?;
            let tensor = tensors.into_iter().next().ok_or(MISFIT)?;
            self.change(changed, fitted(tensor, &call.results[0])?)?;
            return Ok(vec![changed]);
        }
        let results = tensors.into_iter().zip(&call.results);
        let add =
            |(tensor, expected)| Ok(self.memory.add(fitted(tensor, expected)?, Owner::Program));
        results.map(add).collect()
    }

    fn views(
        &mut self,
        call: &Call,
        all: Vec<Vec<View>>,
        base: Option<ValueId>,
    ) -> Result<Vec<ValueId>> {
        let mut ids = Vec::new();
        for (steps, expected) in all.into_iter().zip(&call.results) {
            let tensor = View::apply_all(&mut self.emitter, &steps, call.input()?)?;
            let tensor = fitted(tensor, expected)?;
            ids.push(match base {
                Some(base) => self.memory.add_view(tensor, base, steps),
                None => self.memory.add(tensor, Owner::Program),
            });
        }
        Ok(ids)
    }

    fn change(&mut self, id: ValueId, tensor: Tensor) -> Result<()> {
        match self.memory.owner(id) {
            Owner::Program => {}
            Owner::Caller => self.changes_an_input = true,
            Owner::Model(name) => {
                self.has_failed = true;
                return Err(keeps_state(name));
            }
        }
        self.memory.write(&mut self.emitter, id, tensor)
    }

    /// Whether PyTorch gives a view of the first operand. Some operators do so only if they can.
    fn shares_memory(&self, graph: &Graph, node: &Node, operator: Operator, call: &Call) -> bool {
        let meta = |name: Option<&str>| graph.tensor_values.get(name?);
        let (Some(from), Some(to)) = (
            meta(node.input_tensors().next()),
            meta(node.output_tensors().next()),
        ) else {
            return false;
        };
        let strides = |meta: &TensorMeta| self.symbols.sizes(&meta.strides).unwrap_or_default();
        let is_copy = operator.is_copy || call.flag("copy", false).unwrap_or(true);
        match (operator.rule, call.input()) {
            (Rule::One(_) | Rule::Several(_), _) | (_, Err(_)) => false,
            _ if is_copy => false,
            (Rule::View(_), _) => true,
            (Rule::Convert(_), _) => {
                let is_training = call.flag("train", false).unwrap_or(true);
                from.dtype == to.dtype && strides(from) == strides(to) && !is_training
            }
            (Rule::Reshape, Ok(x)) => is_viewable(&x.shape, &strides(from), call.shape()),
        }
    }

    fn expected(&self, graph: &Graph, name: &str) -> Result<Expected> {
        let meta = graph
            .tensor_values
            .get(name)
            .ok_or("the archive does not describe its result")?;
        Ok(Expected {
            shape: self.symbols.shape(meta)?,
            kind: Kind::of(meta.dtype)?,
        })
    }

    /// `operands` has the values of the node's tensors, in order.
    fn value(
        &mut self,
        graph: &Graph,
        argument: &Argument,
        operands: &mut dyn Iterator<Item = ValueId>,
    ) -> Result<Value> {
        let mut tensor = || {
            let id = operands.next().ok_or(MISFIT)?;
            self.memory.read(&mut self.emitter, id).map(Value::Tensor)
        };
        Ok(match argument {
            Argument::None(_) => Value::None,
            Argument::Tensor(_) => tensor()?,
            Argument::Tensors(all) => {
                Value::List(all.iter().map(|_| tensor()).collect::<Result<_>>()?)
            }
            Argument::Number(number) => Value::Number(number.value()),
            Argument::Numbers(all) => {
                Value::List(all.iter().map(|it| Value::Number(it.value())).collect())
            }
            Argument::Bool(flag) => Value::Number(f64::from(*flag)),
            Argument::Text(text) => Value::Text(text.clone()),
            Argument::Symbol(name) => {
                let symbolic = graph
                    .sym_int_values
                    .get(name)
                    .or(graph.sym_float_values.get(name));
                Value::Number(self.symbols.value(symbolic.ok_or(MISFIT)?)?)
            }
            Argument::Either(inner) => self.value(graph, inner, operands)?,
            Argument::List(all) => {
                let items = all.iter().map(|item| self.value(graph, item, operands));
                Value::List(items.collect::<Result<_>>()?)
            }
            Argument::Graph { .. } | Argument::Other(_) => Value::Other,
        })
    }
}

/// Holds a result against what the archive says of it, which shows most wrong readings of a node.
fn fitted(tensor: Tensor, expected: &Expected) -> Result<Tensor> {
    if tensor.shape != expected.shape {
        return Err(Refusal(format!(
            "ptero lacks this form of it, which gives the shape {:?} and not {:?}",
            expected.shape, tensor.shape
        )));
    }
    Ok(tensor.typed_as(expected.kind))
}

fn is_viewable(shape: &[usize], strides: &[usize], new_shape: &[usize]) -> bool {
    let count = |shape: &[usize]| shape.iter().product::<usize>();
    let follow =
        |pair: &[usize]| strides[pair[1]].checked_mul(shape[pair[1]]) == Some(strides[pair[0]]);
    strides.len() == shape.len()
        && count(shape) == count(new_shape)
        && count(shape) > 0
        && (matching_runs(shape, new_shape).iter()).all(|[old, _]| old.windows(2).all(follow))
}

fn keeps_state(name: &str) -> Refusal {
    Refusal(format!(
        "it changes `{name}`, and a file keeps nothing from one call to the next; call \
         `model.eval()` before exporting, or make that state an input and an output"
    ))
}

fn problem(operator: &str, reason: String, node: Option<&Node>) -> Unsupported {
    Unsupported {
        operator: operator.into(),
        reason,
        module: node.map(Node::module).unwrap_or_default().into(),
        source: node.and_then(Node::source),
        uses: 1,
    }
}
