//! Sorts what a model writes into reasoning, text and tool calls, and ends it at a stop string.

use std::mem::take;

use crate::parse::Parsed;
use crate::pattern::atoms;
use crate::{Call, Markers, Toolbox};

/// Text is placed in pieces of at most this size, and the start of a part is judged by as much.
const WINDOW: usize = 256;
/// Room for a piece and what is held back before it, so that no token allocates.
const PENDING_BYTES: usize = 2048;

/// Where in an answer the next text falls.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Nothing has begun, and reasoning still may.
    Opening,
    /// Within the reasoning.
    Reasoning,
    /// After the reasoning or a stretch of text.
    Between,
    /// Within the text.
    Text,
    /// All from the first call on is read when the answer ends.
    Calls,
    /// A stop string was met.
    Stopped,
}

/// What is known only when an answer has ended.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Ending {
    /// The calls, in order.
    pub calls: Vec<Call>,
    /// A sentence for each thing that looks like a call and is not among them.
    pub notes: Vec<String>,
}

/// An answer as far as it is written. The result does not depend on how it is cut into pieces.
#[derive(Debug)]
pub struct Reply<'a> {
    /// It only grows, so it can be streamed.
    pub text: String,
    /// It only grows, too.
    pub reasoning: String,
    phase: Phase,
    /// What cannot be placed yet, as it may be the start of a marker or a stop string.
    pending: String,
    /// White space that is placed only if more of the same part follows.
    gap: String,
    /// While `pending` starts with a call within the reasoning: how much of it has been searched
    /// for the reasoning's end.
    searched: Option<usize>,
    /// Whether no more will be pushed, so that nothing needs to be held back.
    has_ended: bool,
    markers: Markers,
    stop_strings: &'a [String],
    toolbox: Option<&'a Toolbox>,
}

impl<'a> Reply<'a> {
    /// An answer that starts in `phase`. Without a toolbox, calls are text.
    pub fn new(
        markers: Markers,
        phase: Phase,
        stop_strings: &'a [String],
        toolbox: Option<&'a Toolbox>,
    ) -> Self {
        Self {
            text: String::new(),
            reasoning: String::new(),
            phase,
            pending: String::with_capacity(PENDING_BYTES),
            gap: String::with_capacity(WINDOW),
            searched: None,
            has_ended: false,
            markers,
            stop_strings,
            toolbox,
        }
    }

    /// Where the next text falls.
    pub fn phase(&self) -> Phase {
        self.phase
    }

    /// Whether a special token of this spelling means something here, and so must be pushed even
    /// though special tokens are no part of the text.
    pub fn awaits(&self, special: &str) -> bool {
        let is_in = |texts: &[String]| texts.iter().any(|text| text.contains(special));
        let is_markup = self.toolbox.is_some_and(|it| it.markup.contains(special));
        let in_text =
            is_in(self.triggers()) || is_in(&self.markers.closers) || is_in(self.stop_strings);
        let pair = self.markers.reasoning.as_ref();
        let closes = pair.is_some_and(|it| it.close.contains(special));
        let opens = pair.is_some_and(|it| it.open.contains(special));
        let is_filler = is_in(&self.markers.fillers);
        let continues_call = is_markup && !self.pending.trim().is_empty();
        match self.phase {
            Phase::Reasoning if self.searched.is_some() => closes || is_markup,
            Phase::Reasoning => closes || is_in(self.triggers()),
            Phase::Opening => opens || is_filler || in_text || continues_call,
            Phase::Between => is_filler || in_text || continues_call,
            Phase::Text => in_text,
            Phase::Calls => is_markup || is_filler,
            Phase::Stopped => false,
        }
    }

    /// Whether the reasoning, though not closed, has just come to the end of calls that fit their
    /// schemas. An answer that must call can stop there.
    pub fn ends_with_call(&self) -> bool {
        let Some(toolbox) = self.toolbox.filter(|_| self.searched.is_some()) else {
            return false;
        };
        let closer = atoms(&toolbox.layout.end).last().unwrap_or("}");
        if !self.pending.trim_end().ends_with(closer) {
            return false;
        }
        let parsed = toolbox.parse(&self.pending);
        let fits = |call: &Call| {
            let tool = toolbox.named(&call.name).zip(toolbox.validate);
            tool.is_none_or(|(tool, validate)| {
                validate(&tool.parameters, &call.arguments_json).is_ok()
            })
        };
        !parsed.calls.is_empty() && parsed.text.is_empty() && parsed.calls.iter().all(fits)
    }

    /// Takes the next piece of the answer.
    pub fn push(&mut self, mut piece: &str) {
        while !piece.is_empty() {
            let now;
            (now, piece) = piece.split_at(piece.floor_char_boundary(WINDOW));
            self.pending.push_str(now);
            self.place();
        }
    }

    /// Places what was held back. `is_whole` says that the model ended the answer itself.
    pub fn finish(&mut self, is_whole: bool) -> Ending {
        self.has_ended = true;
        self.place();
        let toolbox = self.toolbox.take();
        let held = take(&mut self.pending);
        let mut parsed = Parsed::default();
        let mut place = "text";
        match (self.phase, toolbox) {
            (Phase::Calls, Some(toolbox)) => parsed = toolbox.parse(&held),
            // Some models forget to close their reasoning before they call.
            (Phase::Reasoning, Some(toolbox)) if self.searched.is_some() => {
                parsed = toolbox.parse(&held);
                if parsed.calls.is_empty() || !is_whole {
                    settle(&mut self.reasoning, &mut self.gap, &held);
                    parsed.calls.clear();
                    parsed.text.clear();
                    parsed.has_stray_marker = true;
                    place = "reasoning";
                }
                self.gap.clear();
            }
            _ => {}
        }
        if self.phase == Phase::Calls || !parsed.text.is_empty() {
            self.phase = if parsed.calls.is_empty() {
                Phase::Text
            } else {
                Phase::Between
            };
            self.has_ended = false;
            self.push(&parsed.text);
            self.has_ended = true;
            self.place();
        }
        if self.phase == Phase::Stopped || self.phase == Phase::Text && parsed.calls.is_empty() {
            self.text.push_str(&self.gap);
        }

        let mut ending = Ending {
            calls: parsed.calls,
            notes: Vec::new(),
        };
        let Some(toolbox) = toolbox else {
            return ending;
        };
        let is_silent = self.text.is_empty() && ending.calls.is_empty() && is_whole;
        let mut is_call_lost = parsed.has_stray_marker || parsed.rejection.is_some();
        is_call_lost |= toolbox.reads_bare_calls && toolbox.resembles_call(&self.text);
        if is_silent && toolbox.resembles_call(&self.reasoning) {
            is_call_lost = true;
            place = "reasoning";
        }
        if is_call_lost {
            let cause = parsed.rejection.as_deref().unwrap_or(match is_whole {
                true => "it is no whole call of a tool that may be called, in a form that is known",
                false => "the answer was cut short",
            });
            let note = format!("what looks like a tool call is left in the {place}, as {cause}");
            ending.notes.push(note);
        }
        if !toolbox.parallel && ending.calls.len() > 1 {
            let count = ending.calls.len();
            ending.calls.truncate(1);
            let note = format!("the model wrote {count} tool calls, and only one was allowed");
            ending.notes.push(note);
        }
        ending
    }

    fn triggers(&self) -> &'a [String] {
        self.toolbox.map_or(&[], |it| &it.triggers)
    }

    fn place(&mut self) {
        while let Some(next) = match self.phase {
            Phase::Opening | Phase::Between => self.begin_part(),
            Phase::Reasoning => self.place_reasoning(),
            Phase::Text => self.place_text(),
            Phase::Calls | Phase::Stopped => None,
        } {
            self.phase = next;
        }
    }

    /// Finds out what comes next. Like the two below, it gives the next phase once this one is over.
    fn begin_part(&mut self) -> Option<Phase> {
        if self.phase == Phase::Between {
            self.pending
                .drain(..self.pending.len() - self.pending.trim_start().len());
        }
        let window = &self.pending[..self.pending.floor_char_boundary(WINDOW)];
        let may_grow = !self.has_ended && self.pending.len() < WINDOW;
        let visible = window.trim_start();
        let open = (self.markers.reasoning_open()).filter(|_| self.phase == Phase::Opening);
        let markers = self.markers.fillers.iter().map(String::as_str).chain(open);
        let may_come = |marker: &str| marker.len() > visible.len() && marker.starts_with(visible);
        if self.pending.is_empty() || may_grow && markers.clone().any(may_come) {
            return None;
        }
        let found = markers.filter(|marker| visible.starts_with(marker));
        if let Some(marker) = found.max_by_key(|marker| marker.len()) {
            let next = if Some(marker) == open {
                Phase::Reasoning
            } else {
                Phase::Between
            };
            self.pending
                .drain(..window.len() - visible.len() + marker.len());
            return Some(next);
        }
        match self
            .toolbox
            .map_or(Some(false), |it| it.begins_with_call(visible))
        {
            None if may_grow => None,
            Some(true) => Some(Phase::Calls),
            _ => Some(Phase::Text),
        }
    }

    fn place_reasoning(&mut self) -> Option<Phase> {
        let Some(close) = self.markers.reasoning.as_ref().map(|it| &it.close) else {
            return Some(Phase::Text);
        };
        let pending = self.pending.as_str();
        let from = self.searched.unwrap_or(0);
        let end = pending[from..].find(close).map(|at| from + at);
        let mut held = end.unwrap_or(pending.len());
        if end.is_none() {
            let markers = self.triggers().iter().chain([close]);
            let partial = self.partial_match(markers);
            let call = self
                .searched
                .map(|_| 0)
                .or_else(|| find_any(pending, self.triggers()));
            held = call.unwrap_or(partial);
            let unsure = pending.floor_char_boundary(pending.len().saturating_sub(close.len()));
            self.searched = call.map(|call| unsure.saturating_sub(call));
        }
        let settled = match self.reasoning.is_empty() {
            true => pending[..held].trim_start(),
            false => &pending[..held],
        };
        settle(&mut self.reasoning, &mut self.gap, settled);
        self.pending
            .drain(..end.map_or(held, |end| end + close.len()));
        end.map(|_| {
            self.gap.clear();
            self.searched = None;
            Phase::Between
        })
    }

    fn place_text(&mut self) -> Option<Phase> {
        let pending = self.pending.as_str();
        let closers = &self.markers.closers;
        // The stop string that ends first wins, so that the result is the same for any tokens.
        let stops = self.stop_strings.iter();
        let found = stops
            .clone()
            .filter_map(|stop| Some((pending.find(stop)?, stop.len())));
        let stop = found
            .min_by_key(|&(at, len)| (at + len, at))
            .map(|(at, _)| at);
        let call = find_any(pending, self.triggers());
        let closer = find_any(pending, closers);
        let partial_marker = self.partial_match(self.triggers().iter().chain(closers));
        let partial_stop = stop.unwrap_or_else(|| self.partial_match(stops));
        let held = call
            .into_iter()
            .chain(closer)
            .fold(partial_marker.min(partial_stop), usize::min);

        settle(&mut self.text, &mut self.gap, &pending[..held]);
        let mut used = held;
        let next = if call == Some(held) {
            Some(Phase::Calls)
        } else if stop == Some(held) && held < partial_marker {
            Some(Phase::Stopped)
        } else if closer == Some(held) {
            let closer = closers.iter().find(|it| pending[held..].starts_with(*it));
            used += closer.map_or(0, String::len);
            if self.gap.is_empty() && !self.text.is_empty() {
                self.gap.push('\n');
            }
            Some(Phase::Between)
        } else {
            None
        };
        self.pending.drain(..used);
        if self.toolbox.is_none() && closers.is_empty() {
            self.text.push_str(&self.gap);
            self.gap.clear();
        }
        next
    }

    /// Where the longest end of `pending` starts that may grow into one of `markers`.
    fn partial_match<'m>(&self, markers: impl Iterator<Item = &'m String>) -> usize {
        let text = self.pending.as_str();
        let start = |marker: &String| {
            let mut starts = (text.len() + 1).saturating_sub(marker.len())..text.len();
            starts.find(|&at| text.get(at..).is_some_and(|end| marker.starts_with(end)))
        };
        let starts = markers.filter(|_| !self.has_ended).filter_map(start);
        starts.min().unwrap_or(text.len())
    }
}

/// Appends `piece` to `part`, but for the white space at its end, which waits in `gap`.
fn settle(part: &mut String, gap: &mut String, piece: &str) {
    let visible = piece.trim_end();
    if !visible.is_empty() {
        part.push_str(gap);
        part.push_str(visible);
        gap.clear();
    }
    gap.push_str(&piece[visible.len()..]);
}

fn find_any(text: &str, markers: &[String]) -> Option<usize> {
    markers.iter().filter_map(|marker| text.find(marker)).min()
}
