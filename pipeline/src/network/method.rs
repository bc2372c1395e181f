//! The shapes in which a file holds a network.

use std::collections::BTreeMap;

use ptero_problem::problem;

use crate::error::Error;

/// The sizes in which a network's methods differ, by the names that its builder gave them.
pub type Sizes = BTreeMap<&'static str, usize>;

/// The size of an axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dim {
    /// The same in every method.
    Fixed(usize),
    /// The sum of these of a method's [`Sizes`].
    Sum(&'static [&'static str]),
    /// One of a method's [`Sizes`] up to a limit, and then the sum of some others.
    AtMost {
        /// The size that is limited.
        size: &'static str,
        /// Its limit.
        most: usize,
        /// The sizes that are added.
        plus: &'static [&'static str],
    },
}

/// One shape of a network.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Method {
    /// Its name in the file.
    pub name: String,
    /// Its sizes.
    pub sizes: Sizes,
    /// How many samples or tokens one call takes.
    pub rows: usize,
    /// The name under which its runner finds it in a program that has no other method.
    pub name_alone: String,
}

/// The methods of a network in each program.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Methods {
    /// On the NPU.
    pub npu: Vec<Method>,
    /// In the twin that is written.
    pub twin: Vec<Method>,
    /// In the twin that the quality check runs, which may take more rows in a call.
    pub checked: Vec<Method>,
}

impl Dim {
    pub(super) fn shape(dims: &[Self], sizes: &Sizes) -> Result<Vec<usize>, Error> {
        let named = |name: &&str| {
            let missing = || Error::Mismatch(problem!("a method does not give the size `{name}`"));
            sizes.get(name).copied().ok_or_else(missing)
        };
        let size = |dim: &Self| match dim {
            Self::Fixed(size) => Ok(*size),
            Self::Sum(names) => names.iter().map(named).sum(),
            Self::AtMost { size, most, plus } => {
                let added: usize = plus.iter().map(named).sum::<Result<_, _>>()?;
                Ok(named(size)?.min(*most) + added)
            }
        };
        dims.iter().map(size).collect()
    }
}

impl Method {
    /// A method whose calls take so many `rows`.
    pub fn new(name: &str, sizes: Sizes, rows: usize) -> Self {
        Self {
            name: name.into(),
            sizes,
            rows,
            name_alone: name.into(),
        }
    }
}

impl Methods {
    /// The same methods in every program.
    pub fn everywhere(methods: Vec<Method>) -> Self {
        Self {
            npu: methods.clone(),
            twin: methods.clone(),
            checked: methods,
        }
    }
}
