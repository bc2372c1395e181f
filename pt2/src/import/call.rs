//! One node's arguments, as an operator's rule asks for them.

use crate::archive::Kind;
use crate::emit::{Emitter, Tensor};
use crate::error::{MISFIT, Refusal, Result};

#[derive(Clone, Debug)]
pub enum Value {
    None,
    Tensor(Tensor),
    Number(f64),
    Text(String),
    List(Vec<Value>),
    /// Such as a device or a type.
    Other,
}

/// What the archive says of a result.
#[derive(Clone, Debug)]
pub struct Expected {
    pub shape: Vec<usize>,
    pub kind: Kind,
}

/// An argument that has its default may be absent, so each rule states the default.
pub struct Call<'a> {
    /// The operator without its overload, such as `add`.
    pub name: &'a str,
    pub arguments: Vec<(&'a str, Value)>,
    /// There is at least one.
    pub results: Vec<Expected>,
}

fn unreadable(name: &str) -> Refusal {
    Refusal(format!(
        "its argument `{name}` is absent, or has a form that ptero lacks"
    ))
}

impl Call<'_> {
    fn get(&self, name: &str) -> Option<&Value> {
        let found = self.arguments.iter().find(|(own, _)| *own == name);
        found
            .map(|(_, value)| value)
            .filter(|it| !matches!(it, Value::None))
    }

    pub fn has(&self, name: &str) -> bool {
        self.get(name).is_some()
    }

    /// The shape of the first result.
    pub fn shape(&self) -> &[usize] {
        &self.results[0].shape
    }

    /// The first argument.
    pub fn input(&self) -> Result<&Tensor> {
        match self.arguments.first() {
            Some((_, Value::Tensor(tensor))) => Ok(tensor),
            _ => Err(MISFIT.into()),
        }
    }

    /// The argument at `position`, which overloads name differently. It may be a number.
    pub fn operand(&self, g: &mut Emitter, position: usize) -> Result<Tensor> {
        match self.arguments.get(position) {
            Some((_, Value::Tensor(tensor))) => Ok(tensor.clone()),
            Some(&(_, Value::Number(number))) => g.scalar(number as f32),
            _ => Err(MISFIT.into()),
        }
    }

    /// The argument `name`, if it is given as a tensor or as a number.
    pub fn optional_operand(&self, g: &mut Emitter, name: &str) -> Result<Option<Tensor>> {
        let position = self.arguments.iter().position(|(own, _)| *own == name);
        let position = position.filter(|_| self.has(name));
        position.map(|it| self.operand(g, it)).transpose()
    }

    pub fn tensor(&self, name: &str) -> Result<&Tensor> {
        self.optional_tensor(name).ok_or_else(|| unreadable(name))
    }

    pub fn optional_tensor(&self, name: &str) -> Option<&Tensor> {
        match self.get(name)? {
            Value::Tensor(tensor) => Some(tensor),
            _ => None,
        }
    }

    pub fn optional_tensors(&self, name: &str) -> Result<Vec<Option<Tensor>>> {
        let Some(Value::List(items)) = self.get(name) else {
            return Err(unreadable(name));
        };
        let tensor = |item: &Value| match item {
            Value::Tensor(tensor) => Some(tensor.clone()),
            _ => None,
        };
        Ok(items.iter().map(tensor).collect())
    }

    pub fn tensors(&self, name: &str) -> Result<Vec<Tensor>> {
        let all: Option<Vec<_>> = self.optional_tensors(name)?.into_iter().collect();
        all.filter(|it| !it.is_empty())
            .ok_or_else(|| unreadable(name))
    }

    /// A list of numbers, or one. It is empty if the argument is absent.
    pub fn numbers(&self, name: &str) -> Result<Vec<f64>> {
        let number = |value: &Value| match value {
            Value::Number(number) => Ok(*number),
            _ => Err(unreadable(name)),
        };
        match self.get(name) {
            None => Ok(Vec::new()),
            Some(Value::List(items)) => items.iter().map(number).collect(),
            Some(one) => Ok(vec![number(one)?]),
        }
    }

    pub fn number(&self, name: &str, default: f64) -> Result<f64> {
        Ok(self.numbers(name)?.first().copied().unwrap_or(default))
    }

    pub fn float(&self, name: &str, default: f32) -> Result<f32> {
        Ok(self.number(name, default.into())? as f32)
    }

    /// A slice's end may be the largest integer. No sum or product of two of these overflows.
    pub fn integers(&self, name: &str) -> Result<Vec<i64>> {
        let numbers = self.numbers(name)?.into_iter();
        Ok(numbers.map(|number| i64::from(number as i32)).collect())
    }

    pub fn integer(&self, name: &str, default: i64) -> Result<i64> {
        Ok(self.integers(name)?.first().copied().unwrap_or(default))
    }

    pub fn sizes(&self, name: &str) -> Result<Vec<usize>> {
        let size = |integer| usize::try_from(integer).map_err(|_| unreadable(name));
        self.integers(name)?.into_iter().map(size).collect()
    }

    /// A number of at least 1.
    pub fn count(&self, name: &str, default: usize) -> Result<usize> {
        let count = self.sizes(name)?.first().copied().unwrap_or(default);
        (count > 0).then_some(count).ok_or_else(|| unreadable(name))
    }

    pub fn flag(&self, name: &str, default: bool) -> Result<bool> {
        Ok(self.number(name, f64::from(default))? != 0.0)
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        match self.get(name)? {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }

    /// The argument `name` as an axis of the first argument.
    pub fn axis(&self, name: &str, default: i64) -> Result<usize> {
        self.input()?.axis(self.integer(name, default)?)
    }

    /// The same for a list. If it is absent or empty, all axes are meant.
    pub fn axes(&self, name: &str) -> Result<Vec<usize>> {
        let x = self.input()?;
        match &self.integers(name)?[..] {
            numbers if numbers.is_empty() || x.rank() == 0 => Ok((0..x.rank()).collect()),
            numbers => numbers.iter().map(|&number| x.axis(number)).collect(),
        }
    }
}
