//! Compiles a template, and weaves in the calls that charge its work to a [`Budget`].
//!
//! minijinja has no hook on its operators, so the hooks go into its instructions, as filters.
//! Its fuel and a cap on the output would not do: a string that is added to itself in a loop
//! takes all memory within a few hundred instructions, and writes nothing.

use std::collections::BTreeMap;

use minijinja::machinery::{self, CodeGenerator, Instruction, Instructions, Vm};
use minijinja::value::Rest;
use minijinja::{AutoEscape, Environment, Value};

use super::budget::{Budget, failure, text_len};
use super::namespace::Namespace;
use super::{python, source};
use crate::{Error, Result};

const NAME: &str = "template";
const RECURSIVE_LOOP: u8 = 2;

// A hook named `…s` takes the operands of the next instruction as a list, and returns them.
const READS: &str = "<reads>";
const ADDS: &str = "<adds>";
const MULTIPLIES: &str = "<multiplies>";
const INDEXES: &str = "<indexes>";
const SCAN: &str = "<scan>";
const HOLD: &str = "<hold>";
const SETTLE: &str = "<settle>";
const SHOW: &str = "<show>";
const CONCAT: &str = "<concat>";
const SLICE: &str = "<slice>";
const ASSIGN: &str = "<assign>";

pub(super) struct Program<'a>(Instructions<'a>);

impl<'a> Program<'a> {
    /// `source` comes from [`source::prepare`].
    pub fn compile(source: &'a str) -> Result<Self> {
        let mut generator = CodeGenerator::new(NAME, source);
        generator.compile_stmt(&machinery::parse(
            source,
            NAME,
            Default::default(),
            source::WHITESPACE,
        )?);
        let (plain, _) = generator.finish();

        let groups = (0..)
            .map_while(|at| plain.get(at))
            .map(with_hooks)
            .collect::<Result<Vec<_>>>()?;
        let mut starts = vec![0];
        for group in &groups {
            starts.push(starts[starts.len() - 1] + group.len() as u32);
        }
        let mut woven = Instructions::new(NAME, source);
        for (at, group) in (0..).zip(groups) {
            for mut instruction in group {
                if let Some(target) = jump_target(&mut instruction) {
                    *target = starts[(*target as usize).min(starts.len() - 1)];
                }
                woven.add_with_line(instruction, plain.get_line(at).unwrap_or(1) as u16);
            }
        }
        Ok(Self(woven))
    }

    pub fn run(
        &self,
        mut environment: Environment<'a>,
        variables: Value,
        budget: &Budget,
    ) -> Result<String> {
        add_hooks(&mut environment, budget);
        let mut text = String::new();
        let mut output = machinery::make_string_output(&mut text);
        Vm::new(&environment).eval(
            &self.0,
            variables,
            &BTreeMap::new(),
            &mut output,
            AutoEscape::None,
        )?;
        Ok(text)
    }
}

fn jump_target<'a>(instruction: &'a mut Instruction) -> Option<&'a mut u32> {
    use Instruction::*;
    match instruction {
        Iterate(target)
        | Jump(target)
        | JumpIfFalse(target)
        | JumpIfFalseOrPop(target)
        | JumpIfTrueOrPop(target)
        | BuildMacro(_, target, _) => Some(target),
        _ => None,
    }
}

/// What stands in for `instruction`. Filters and methods pay for themselves: see `library`.
fn with_hooks<'a>(instruction: &Instruction<'a>) -> Result<Vec<Instruction<'a>>> {
    use Instruction::*;
    let hook = |name, operands| ApplyFilter(name, Some(operands), u8::MAX);
    let after = |name, operands: u16| {
        let operands = usize::from(operands);
        vec![
            BuildList(Some(operands)),
            hook(name, 1),
            UnpackList(operands),
            instruction.clone(),
        ]
    };
    let refuse = |feature: &str| Err(Error::unsupported(format!("{feature} in a chat template")));
    Ok(match *instruction {
        EmitRaw(text) => vec![LoadConst(text.into()), hook(SHOW, 1), Emit],
        Emit => vec![hook(SHOW, 1), Emit],
        StringConcat => vec![hook(CONCAT, 2)],
        Slice => vec![hook(SLICE, 4)],
        SetAttr(name) => vec![LoadConst(name.into()), hook(ASSIGN, 3), DiscardTop],
        Add => [after(ADDS, 2), vec![hook(SETTLE, 1)]].concat(),
        Mul => [after(MULTIPLIES, 2), vec![hook(SETTLE, 1)]].concat(),
        GetItem => after(INDEXES, 2),
        Eq | Ne | Gt | Gte | Lt | Lte | In | CompareAndPreserve(_) => after(READS, 2),
        PerformTest(_, Some(operands @ 2..), _) | CallMethod("changed", Some(operands)) => {
            after(READS, operands)
        }
        PerformTest("lower" | "upper" | "iterable", Some(1), _) => {
            vec![hook(SCAN, 1), instruction.clone()]
        }
        PushLoop(flags) if flags & RECURSIVE_LOOP != 0 => return refuse("a recursive loop"),
        PushLoop(_) => vec![hook(SCAN, 1), instruction.clone()],
        BuildList(_) | BuildMap(_) | BuildKwargs(_) => vec![instruction.clone(), hook(HOLD, 1)],
        UnpackList(_) => vec![hook(SETTLE, 1), instruction.clone()],
        UnpackLists(_) | MergeKwargs(_) => return refuse("a call with `*` or `**`"),
        CallMethod("cycle", Some(1)) => return refuse("`cycle` without arguments"),
        _ => vec![instruction.clone()],
    })
}

type Outcome<T> = Result<T, minijinja::Error>;

fn add_hooks(environment: &mut Environment, budget: &Budget) {
    environment.add_global(source::ONE, 1);

    let mut before = |name, pay: fn(&Budget, &[Value]) -> Outcome<()>| {
        let budget = budget.clone();
        environment.add_filter(name, move |list: Value| {
            let mut operands: Vec<_> = list.try_iter()?.collect();
            pay(&budget, &operands)?;
            // Unpacking leaves the first item on top of the stack.
            operands.reverse();
            Outcome::Ok(operands)
        });
    };
    before(READS, |budget, operands| {
        budget.read_all(operands).map(drop)
    });
    before(ADDS, |budget, operands| {
        operands
            .iter()
            .try_for_each(|operand| budget.hold(operand).map(drop))
    });
    before(INDEXES, |budget, operands| match operands {
        [container, key] => budget
            .read(key)
            .and_then(|_| budget.pay(text_len(container))),
        _ => Ok(()),
    });
    before(MULTIPLIES, |budget, operands| match operands {
        [repeated, count] | [count, repeated] if repeated.len().is_some() => {
            let size = repeated
                .as_str()
                .map_or_else(|| budget.hold(repeated), |text| Ok(text.len()))?;
            budget.pay_each(count.as_usize().unwrap_or(0), size)
        }
        _ => Ok(()),
    });

    let budget = budget.clone();
    let mut hook = |name, run: fn(&Budget, &[Value]) -> Outcome<Value>, operands: usize| {
        let budget = budget.clone();
        environment.add_filter(name, move |values: Rest<Value>| {
            match values.len() == operands {
                true => run(&budget, &values),
                false => Err(failure(format!("{name} is not a filter"))),
            }
        });
    };
    hook(
        SCAN,
        |budget, values| budget.pay(text_len(&values[0])).map(|()| values[0].clone()),
        1,
    );
    hook(
        HOLD,
        |budget, values| budget.hold(&values[0]).map(|_| values[0].clone()),
        1,
    );
    hook(SETTLE, |budget, values| budget.settle(values[0].clone()), 1);
    hook(SHOW, python::show, 1);
    hook(CONCAT, python::show, 2);
    hook(SLICE, python::slice, 4);
    hook(
        ASSIGN,
        |budget, values| Namespace::assign(budget, &values[1], &values[2], &values[0]),
        3,
    );
}
