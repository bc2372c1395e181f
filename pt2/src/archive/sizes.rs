//! Dynamic sizes, which an archive writes as SymPy's text, such as `Mul(Integer(2), Symbol('s7'))`.

use std::collections::HashMap;

use super::schema::{Symbolic, TensorMeta};
use crate::error::{MISFIT, Refusal, Result};
use crate::limits::checked_count;

const MAX_DEPTH: usize = 64;

/// The value of each dynamic size, by its name.
#[derive(Clone, Debug, Default)]
pub struct Symbols(pub HashMap<String, f64>);

impl Symbols {
    pub fn value(&self, symbolic: &Symbolic) -> Result<f64> {
        let text = match symbolic {
            Symbolic::Number(number) => return Ok(number.value()),
            Symbolic::Expression { expr_str, .. } => expr_str,
        };
        if symbols_in(text).any(|name| !self.0.contains_key(name)) {
            return Err(
                "a size or a number depends on the data, and the NPU needs it fixed".into(),
            );
        }
        let value = self.term(&mut text.as_str(), 0).filter(|it| it.is_finite());
        value.ok_or_else(|| Refusal(format!("ptero cannot compute the size `{text:.200}`")))
    }

    pub fn size(&self, symbolic: &Symbolic) -> Result<usize> {
        let value = self.value(symbolic)?;
        let is_size = value >= 0.0 && value.fract() == 0.0;
        Ok(is_size.then_some(value as usize).ok_or(MISFIT)?)
    }

    pub fn sizes(&self, all: &[Symbolic]) -> Result<Vec<usize>> {
        all.iter().map(|size| self.size(size)).collect()
    }

    pub fn shape(&self, meta: &TensorMeta) -> Result<Vec<usize>> {
        let shape = self.sizes(&meta.sizes)?;
        checked_count(&shape).ok_or("a tensor has more than 8 axes or 2^28 elements")?;
        Ok(shape)
    }

    /// Reads a number, a quoted name or a call from the start of `text`.
    fn term(&self, text: &mut &str, depth: usize) -> Option<f64> {
        let end = text.find(['(', ',', ')']).unwrap_or(text.len());
        let (word, rest) = text.split_at(end);
        let word = word.trim().trim_matches('\'');
        let Some(rest) = rest.strip_prefix('(').filter(|_| depth < MAX_DEPTH) else {
            *text = rest;
            // Such as `positive=True`.
            let of_keyword = word.contains('=').then_some(0.0);
            let named = self.0.get(word).copied();
            return named.or(word.parse().ok()).or(of_keyword);
        };
        *text = rest;
        let mut operands = vec![self.term(text, depth + 1)?];
        while let Some(rest) = text.strip_prefix(',') {
            *text = rest;
            operands.push(self.term(text, depth + 1)?);
        }
        *text = text.strip_prefix(')')?;
        apply(word, &operands)
    }
}

fn apply(function: &str, operands: &[f64]) -> Option<f64> {
    let all = operands.iter().copied();
    Some(match (function, operands) {
        ("Symbol" | "Integer" | "Float" | "ToFloat" | "Identity", &[x, ..]) => x,
        ("Add", _) => all.sum(),
        ("Mul", _) => all.product(),
        ("Max", _) => all.reduce(f64::max)?,
        ("Min", _) => all.reduce(f64::min)?,
        ("Pow" | "PowByNatural" | "FloatPow", &[a, b]) => a.powf(b),
        ("Rational" | "IntTrueDiv" | "FloatTrueDiv", &[a, b]) => a / b,
        ("FloorDiv" | "CleanDiv", &[a, b]) => (a / b).floor(),
        ("CeilDiv", &[a, b]) => (a / b).ceil(),
        ("Mod" | "PythonMod", &[a, b]) => a - b * (a / b).floor(),
        ("floor" | "FloorToInt", &[x]) => x.floor(),
        ("ceiling" | "CeilToInt", &[x]) => x.ceil(),
        ("TruncToInt" | "TruncToFloat", &[x]) => x.trunc(),
        ("RoundToInt", &[x]) => x.round_ties_even(),
        ("OpaqueUnaryFn_sqrt", &[x]) => x.sqrt(),
        ("Abs", &[x]) => x.abs(),
        _ => return None,
    })
}

/// The names of the dynamic sizes in an expression.
pub fn symbols_in(text: &str) -> impl Iterator<Item = &str> {
    let after = text.split("Symbol('").skip(1);
    after.filter_map(|rest| rest.split('\'').next())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn value(text: &str) -> Result<f64> {
        let symbolic = Symbolic::Expression {
            expr_str: text.into(),
            hint: None,
        };
        Symbols([("s7".into(), 9.0)].into()).value(&symbolic)
    }

    #[test]
    fn an_expression_has_its_value_or_is_refused() {
        let size = "Symbol('s7', positive=True, integer=True)";
        let text = format!("Add(FloorDiv(Add({size}, Integer(-2)), Integer(2)), Integer(1))");
        assert_eq!(value(&text).unwrap(), 4.0);
        assert!((0..text.len()).all(|len| value(&text[..len]).is_err()));
        assert!(value("Symbol('u0')").unwrap_err().0.contains("on the data"));
        assert!(value(&"Add(".repeat(100_000)).is_err());
    }
}
