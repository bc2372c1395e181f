//! The statistics that equalizing needs, from one pass of the float graph.

use std::collections::HashMap;

use ptero_exir::{Graph, NodeId, Tensor};
use ptero_linalg::Precision;

use crate::decoder::first_token::Peaks;
use crate::sweep::{Sweep, Values, check_finite};
use crate::{Error, Monitor};

#[derive(Clone, Copy)]
pub(super) struct Channel {
    pub low: f32,
    pub high: f32,
    pub squares: f32,
    pub count: f32,
}

impl Channel {
    const UNSEEN: Self = Self {
        low: f32::INFINITY,
        high: f32::NEG_INFINITY,
        squares: 0.0,
        count: 0.0,
    };

    fn merge(&mut self, other: Self) {
        *self = Self {
            low: self.low.min(other.low),
            high: self.high.max(other.high),
            squares: self.squares + other.squares,
            count: self.count + other.count,
        };
    }
}

/// Its keys say which values to watch.
#[derive(Default)]
pub(super) struct Findings {
    pub channels: HashMap<NodeId, Vec<Channel>>,
    pub peaks: HashMap<NodeId, Peaks>,
}

impl Findings {
    pub fn watch(&mut self, id: NodeId, channels: usize) {
        self.channels.insert(id, vec![Channel::UNSEEN; channels]);
    }

    pub fn gather(
        &mut self,
        graph: &Graph,
        positions: Option<NodeId>,
        batches: &[Vec<Tensor>],
        monitor: &mut dyn Monitor,
    ) -> Result<(), Error> {
        let sweep = Sweep::new(graph, Precision::Estimate);
        let with_first_rows = |values: Values| {
            let positions = positions.map_or_else(Vec::new, |id| values[&id].to_real().into());
            let is_first: Vec<bool> = positions.iter().map(|&it| it == 0.0).collect();
            (values, is_first)
        };
        let mut streams: Vec<_> =
            (sweep.start(batches)?.into_iter().map(with_first_rows)).collect();
        let watched = self.channels.keys().chain(self.peaks.keys());
        let end = watched.map(|id| id.index() + 1).max().unwrap_or(0);
        for stretch in sweep.stretches().iter().take_while(|it| it.start < end) {
            let mut constants = Values::new();
            sweep.load_constants(stretch, &mut constants)?;
            let parts = sweep.for_each(stretch, &mut streams, |(values, is_first)| {
                let mut part = Self::default();
                sweep.run(stretch, &constants, values, &mut |id, value| {
                    if let Some(known) = self.channels.get(&id) {
                        check_finite(&graph[id].name, &value.to_real())?;
                        let is_by_token = positions.is_some_and(|it| {
                            value.shape().split_last().map(|it| it.1) == Some(&graph[it].ty.shape)
                        });
                        // A massive first token is scaled down, and must not decide for the others.
                        let skips = is_by_token && is_first.contains(&false);
                        let skipped = if skips { &is_first[..] } else { &[] };
                        part.channels
                            .insert(id, record(value, known.len(), skipped));
                    }
                    if self.peaks.contains_key(&id) {
                        part.peaks.insert(id, Peaks::of(value, is_first));
                    }
                    Ok(())
                })?;
                Ok(part)
            })?;
            parts.into_iter().for_each(|part| self.merge(part));
            monitor.progress((stretch.end as f64 / end as f64).min(1.0));
        }
        Ok(())
    }

    fn merge(&mut self, part: Self) {
        for (id, channels) in part.channels {
            let known = self.channels.entry(id).or_default().iter_mut();
            known
                .zip(channels)
                .for_each(|(known, new)| known.merge(new));
        }
        for (id, peaks) in part.peaks {
            self.peaks.entry(id).or_default().merge(peaks);
        }
    }
}

/// The `count` channels of `value`, whose shape is `[.., heads, rows, size]` or `[.., size]`.
fn record(value: &Tensor, count: usize, skipped: &[bool]) -> Vec<Channel> {
    let (real, shape) = (value.to_real(), value.shape());
    let size = shape[shape.len() - 1];
    let (heads, rows) = (
        count / size,
        shape.iter().rev().nth(1).copied().unwrap_or(1),
    );
    let mut channels = vec![Channel::UNSEEN; count];
    for (index, row) in real.chunks_exact(size).enumerate() {
        if skipped.get(index) == Some(&true) {
            continue;
        }
        for (channel, &x) in channels[index / rows % heads * size..].iter_mut().zip(row) {
            channel.merge(Channel {
                low: x,
                high: x,
                squares: x * x,
                count: 1.0,
            });
        }
    }
    channels
}
