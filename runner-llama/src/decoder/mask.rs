//! The attention mask of the static contract.

/// Which columns each row of one call may attend to. The first `slots` columns are the cache,
/// filled from the left, and the last `width` are the call's own tokens.
#[derive(Clone, Copy, Debug)]
pub(super) struct Mask {
    pub width: usize,
    pub slots: usize,
    /// The tokens before the call.
    pub cached: usize,
    /// The slots after which the cache starts over.
    pub ring: usize,
    /// The most tokens that a row sees, its own included.
    pub window: usize,
}

impl Mask {
    pub fn write<T: Copy>(self, mask: &mut [T], attend: T, hide: T) {
        let rows = mask.chunks_exact_mut(self.slots + self.width);
        for (index, row) in rows.take(self.width).enumerate() {
            let first = (self.cached + index + 1).saturating_sub(self.window);
            let (cache, own) = row.split_at_mut(self.slots);
            cache.fill(hide);
            let start = first.min(self.cached) % self.ring;
            let end = start + self.cached.saturating_sub(first);
            cache[start..end.min(self.ring)].fill(attend);
            cache[..end.saturating_sub(self.ring)].fill(attend);
            own.fill(hide);
            own[first.saturating_sub(self.cached)..=index].fill(attend);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn draw(window: usize) -> Vec<String> {
        let mask = Mask {
            width: 3,
            slots: 4,
            cached: 2,
            ring: usize::MAX,
            window,
        };
        let mut cells = ['?'; 21];
        mask.write(&mut cells, '#', '.');
        cells.chunks(7).map(String::from_iter).collect()
    }

    #[test]
    fn rows_see_the_cache_and_the_tokens_up_to_their_own() {
        assert_eq!(draw(usize::MAX), ["##..#..", "##..##.", "##..###"]);
    }

    #[test]
    fn a_sliding_window_hides_the_oldest_tokens() {
        assert_eq!(draw(2), [".#..#..", "....##.", ".....##"]);
    }
}
