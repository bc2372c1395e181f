//! Reads a pickle into inert data. Nothing is imported or called: a call is only recorded.
//!
//! Objects live in one list and refer to each other by index, so shared and cyclic references
//! cost nothing, memory grows only with the input, and no depth of nesting causes recursion.
//! General pickle crates build a tree of owned values, which gives none of these bounds.

use std::collections::HashMap;

/// An object's place in its [`Pickle`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Id(u32);

#[derive(Debug, PartialEq)]
pub(crate) enum Object<'a> {
    Int(i64),
    Text(&'a str),
    /// A tuple, a list or a set.
    Sequence(Vec<Id>),
    /// Keys and values by turns.
    Dict(Vec<Id>),
    Global {
        module: &'a str,
        name: &'a str,
    },
    /// What `callee(*arguments)` would give.
    Call {
        callee: Id,
        arguments: Id,
    },
    /// A reference to something outside the pickle.
    Persistent(Id),
    /// A value that no tensor depends on, such as a float or bytes.
    Other,
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error("{problem} at byte {offset} of its pickle")]
pub(crate) struct PickleError {
    problem: String,
    offset: usize,
}

pub(crate) struct Pickle<'a> {
    objects: Vec<Object<'a>>,
    pub root: Id,
}

impl<'a> Pickle<'a> {
    /// `bytes` is shorter than 4 GiB.
    pub fn parse(bytes: &'a [u8]) -> Result<Self, PickleError> {
        let mut machine = Machine {
            input: bytes,
            ..Machine::default()
        };
        loop {
            let offset = bytes.len() - machine.input.len();
            let step = machine
                .step()
                .map_err(|problem| PickleError { problem, offset })?;
            if let Some(root) = step {
                return Ok(Self {
                    objects: machine.objects,
                    root,
                });
            }
        }
    }

    pub fn get(&self, id: Id) -> &Object<'a> {
        &self.objects[id.0 as usize]
    }

    pub fn text(&self, id: Id) -> Option<&'a str> {
        match *self.get(id) {
            Object::Text(text) => Some(text),
            _ => None,
        }
    }

    pub fn size(&self, id: Id) -> Option<usize> {
        match *self.get(id) {
            Object::Int(value) => value.try_into().ok(),
            _ => None,
        }
    }

    pub fn sequence(&self, id: Id) -> Option<&[Id]> {
        match self.get(id) {
            Object::Sequence(items) => Some(items),
            _ => None,
        }
    }

    /// A dictionary's entries whose keys are text.
    pub fn entries(&self, id: Id) -> Option<impl Iterator<Item = (&'a str, Id)>> {
        let Object::Dict(items) = self.get(id) else {
            return None;
        };
        let (pairs, _) = items.as_chunks();
        Some(
            pairs
                .iter()
                .filter_map(|&[key, value]| Some((self.text(key)?, value))),
        )
    }

    /// The module and the name.
    pub fn global(&self, id: Id) -> Option<(&'a str, &'a str)> {
        match *self.get(id) {
            Object::Global { module, name } => Some((module, name)),
            _ => None,
        }
    }
}

/// The opcodes of protocols 2 to 5, under Python's names.
mod opcode {
    pub const MARK: u8 = b'(';
    pub const EMPTY_TUPLE: u8 = b')';
    pub const STOP: u8 = b'.';
    pub const POP: u8 = b'0';
    pub const POP_MARK: u8 = b'1';
    pub const BINBYTES: u8 = b'B';
    pub const SHORT_BINBYTES: u8 = b'C';
    pub const BINFLOAT: u8 = b'G';
    pub const BININT: u8 = b'J';
    pub const BININT1: u8 = b'K';
    pub const BININT2: u8 = b'M';
    pub const NONE: u8 = b'N';
    pub const BINPERSID: u8 = b'Q';
    pub const REDUCE: u8 = b'R';
    pub const BINUNICODE: u8 = b'X';
    pub const EMPTY_LIST: u8 = b']';
    pub const APPEND: u8 = b'a';
    pub const BUILD: u8 = b'b';
    pub const GLOBAL: u8 = b'c';
    pub const APPENDS: u8 = b'e';
    pub const BINGET: u8 = b'h';
    pub const LONG_BINGET: u8 = b'j';
    pub const BINPUT: u8 = b'q';
    pub const LONG_BINPUT: u8 = b'r';
    pub const SETITEM: u8 = b's';
    pub const TUPLE: u8 = b't';
    pub const SETITEMS: u8 = b'u';
    pub const EMPTY_DICT: u8 = b'}';
    pub const PROTO: u8 = 0x80;
    pub const NEWOBJ: u8 = 0x81;
    pub const TUPLE1: u8 = 0x85;
    pub const TUPLE3: u8 = 0x87;
    pub const NEWTRUE: u8 = 0x88;
    pub const NEWFALSE: u8 = 0x89;
    pub const LONG1: u8 = 0x8A;
    pub const SHORT_BINUNICODE: u8 = 0x8C;
    pub const EMPTY_SET: u8 = 0x8F;
    pub const ADDITEMS: u8 = 0x90;
    pub const FROZENSET: u8 = 0x91;
    pub const STACK_GLOBAL: u8 = 0x93;
    pub const MEMOIZE: u8 = 0x94;
    pub const FRAME: u8 = 0x95;
}

const MAX_OBJECTS: usize = 1 << 20;

#[derive(Default)]
struct Machine<'a> {
    input: &'a [u8],
    objects: Vec<Object<'a>>,
    stack: Vec<Id>,
    marks: Vec<u32>,
    memo: HashMap<u32, Id>,
}

impl<'a> Machine<'a> {
    /// Runs one opcode, and gives the root if it was the last.
    fn step(&mut self) -> Result<Option<Id>, String> {
        use opcode::*;
        let [code] = self.array()?;
        match code {
            STOP => return self.pop().map(Some),
            PROTO => _ = self.bytes(1)?,
            FRAME => _ = self.bytes(8)?,
            MARK => self.marks.push(self.stack.len() as u32),
            // BUILD sets attributes, and no tensor depends on one.
            POP | BUILD => _ = self.pop()?,
            POP_MARK => _ = self.pop_to_mark()?,
            BINPUT | LONG_BINPUT | MEMOIZE => {
                let key = match code {
                    MEMOIZE => self.memo.len() as u32,
                    _ => self.unsigned(if code == BINPUT { 1 } else { 4 })?,
                };
                self.memo.insert(key, self.top()?);
            }
            BINGET | LONG_BINGET => {
                let key = self.unsigned(if code == BINGET { 1 } else { 4 })?;
                self.stack
                    .push(*self.memo.get(&key).ok_or("a reference to nothing")?);
            }
            APPEND | SETITEM => {
                let items = self.pop_many(if code == APPEND { 1 } else { 2 })?;
                self.extend_top(items)?;
            }
            APPENDS | SETITEMS | ADDITEMS => {
                let items = self.pop_to_mark()?;
                self.extend_top(items)?;
            }
            _ => {
                let object = self.object(code)?;
                self.stack.push(Id(self.objects.len() as u32));
                self.objects.push(object);
            }
        }
        if self.objects.len().max(self.memo.len()) > MAX_OBJECTS {
            return Err(format!("more than {MAX_OBJECTS} objects"));
        }
        Ok(None)
    }

    fn object(&mut self, code: u8) -> Result<Object<'a>, String> {
        use opcode::*;
        Ok(match code {
            NONE | NEWTRUE | NEWFALSE => Object::Other,
            BINFLOAT => self.bytes(8).map(|_| Object::Other)?,
            SHORT_BINBYTES => self.counted(1).map(|_| Object::Other)?,
            BINBYTES => self.counted(4).map(|_| Object::Other)?,
            BININT1 => Object::Int(self.unsigned(1)?.into()),
            BININT2 => Object::Int(self.unsigned(2)?.into()),
            BININT => Object::Int(i32::from_le_bytes(self.array()?).into()),
            LONG1 => long(self.counted(1)?),
            SHORT_BINUNICODE => Object::Text(utf8(self.counted(1)?)?),
            BINUNICODE => Object::Text(utf8(self.counted(4)?)?),
            EMPTY_TUPLE | EMPTY_LIST | EMPTY_SET => Object::Sequence(Vec::new()),
            TUPLE1..=TUPLE3 => Object::Sequence(self.pop_many(usize::from(code - TUPLE1) + 1)?),
            TUPLE | FROZENSET => Object::Sequence(self.pop_to_mark()?),
            EMPTY_DICT => Object::Dict(Vec::new()),
            GLOBAL => Object::Global {
                module: self.line()?,
                name: self.line()?,
            },
            STACK_GLOBAL => {
                let (name, module) = (self.pop()?, self.pop()?);
                match (self.get(module), self.get(name)) {
                    (&Object::Text(module), &Object::Text(name)) => Object::Global { module, name },
                    _ => return Err("a class whose name is not text".into()),
                }
            }
            REDUCE | NEWOBJ => {
                let (arguments, callee) = (self.pop()?, self.pop()?);
                match self.get(callee) {
                    Object::Global {
                        module: "collections",
                        name: "OrderedDict",
                    } => Object::Dict(Vec::new()),
                    _ => Object::Call { callee, arguments },
                }
            }
            BINPERSID => Object::Persistent(self.pop()?),
            _ => return Err(format!("the unknown opcode {code:#04x}")),
        })
    }

    fn get(&self, id: Id) -> &Object<'a> {
        &self.objects[id.0 as usize]
    }

    fn extend_top(&mut self, items: Vec<Id>) -> Result<(), String> {
        let top = self.top()?;
        match &mut self.objects[top.0 as usize] {
            Object::Dict(_) if !items.len().is_multiple_of(2) => {
                return Err("a key with no value".into());
            }
            Object::Dict(existing) | Object::Sequence(existing) => existing.extend(items),
            Object::Call { .. } => {}
            _ => return Err("items for something that is no container".into()),
        }
        Ok(())
    }

    fn top(&self) -> Result<Id, String> {
        self.stack
            .last()
            .copied()
            .ok_or_else(|| "an empty stack".into())
    }

    fn pop(&mut self) -> Result<Id, String> {
        self.stack.pop().ok_or_else(|| "an empty stack".into())
    }

    fn pop_many(&mut self, count: usize) -> Result<Vec<Id>, String> {
        let start = self
            .stack
            .len()
            .checked_sub(count)
            .ok_or("an empty stack")?;
        Ok(self.stack.drain(start..).collect())
    }

    fn pop_to_mark(&mut self) -> Result<Vec<Id>, String> {
        let count = self
            .marks
            .pop()
            .and_then(|mark| self.stack.len().checked_sub(mark as usize));
        self.pop_many(count.ok_or("a missing mark")?)
    }

    fn bytes(&mut self, count: usize) -> Result<&'a [u8], String> {
        self.input
            .split_off(..count)
            .ok_or_else(|| "an early end".into())
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], String> {
        let (array, rest) = self.input.split_first_chunk().ok_or("an early end")?;
        self.input = rest;
        Ok(*array)
    }

    fn unsigned(&mut self, width: usize) -> Result<u32, String> {
        Ok(self
            .bytes(width)?
            .iter()
            .rfold(0, |value, &byte| value << 8 | u32::from(byte)))
    }

    /// Bytes that follow their count, itself `width` bytes wide.
    fn counted(&mut self, width: usize) -> Result<&'a [u8], String> {
        let count = self.unsigned(width)?;
        self.bytes(count as usize)
    }

    fn line(&mut self) -> Result<&'a str, String> {
        let length = self
            .input
            .iter()
            .position(|&byte| byte == b'\n')
            .ok_or("an early end")?;
        utf8(&self.bytes(length + 1)?[..length])
    }
}

fn utf8(bytes: &[u8]) -> Result<&str, String> {
    str::from_utf8(bytes).map_err(|_| "text that is not UTF-8".into())
}

/// A two's complement integer of any width.
fn long(bytes: &[u8]) -> Object<'static> {
    if bytes.len() > 8 {
        return Object::Other;
    }
    let sign = bytes.last().map_or(0, |&top| -i64::from(top >> 7));
    Object::Int(
        bytes
            .iter()
            .rfold(sign, |value, &byte| value << 8 | i64::from(byte)),
    )
}
