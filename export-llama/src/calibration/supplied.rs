//! Keeps a part of the user's text from calibration, for the quality check.

const MOST_TOKENS: usize = 512;
/// One token in so many is held out at most.
const ONE_IN: usize = 5;
const LONGEST_PIECE: usize = 128;
/// The KL of a shorter piece is mostly chance.
const SHORTEST_PIECE: usize = 16;
/// A piece whose last tokens stand elsewhere too is a repeat. Its first may be a shared prompt.
const ENDING: usize = 24;

/// Takes pieces from all over `texts`, and returns them. What follows a cut starts anew, after
/// `bos` if the model has one.
pub(super) fn hold_out(texts: &mut Vec<Vec<u32>>, bos: Option<u32>) -> Vec<Vec<u32>> {
    let total: usize = texts.iter().map(Vec::len).sum();
    let wanted = (total / ONE_IN).min(MOST_TOKENS);
    if wanted < SHORTEST_PIECE {
        return Vec::new();
    }
    let longest = wanted.min(LONGEST_PIECE);
    let mut pieces = Vec::new();
    for (index, text) in texts.iter().enumerate() {
        let starts = (0..text.len()).step_by(longest);
        pieces.extend(starts.map(|start| (index, start..text.len().min(start + longest))));
    }
    // In this order, any first few come from all over the text.
    let mut order = Vec::from_iter(0..pieces.len());
    order.sort_by_key(|index| std::cmp::Reverse(index.reverse_bits()));

    let mut room = wanted;
    let mut chosen = Vec::new();
    // Each try reads all of the text, so a text of repeats must not get one for each piece.
    for index in order.into_iter().take(MOST_TOKENS) {
        let (text, range) = &pieces[index];
        let piece = &texts[*text][range.clone()];
        if piece.len() <= room && is_unique(piece, texts) {
            room -= piece.len();
            chosen.push(index);
        }
    }
    chosen.sort_unstable();

    let anew = |rest: &[u32]| Vec::from_iter(bos.iter().chain(rest).copied());
    let mut held_out = Vec::new();
    for &index in chosen.iter().rev() {
        let (text, range) = pieces[index].clone();
        let after = texts[text].split_off(range.end);
        let piece = texts[text].split_off(range.start);
        held_out.push(if range.start == 0 {
            piece
        } else {
            anew(&piece)
        });
        if !after.is_empty() {
            texts.insert(text + 1, anew(&after));
        }
    }
    texts.retain(|text| !text.is_empty());
    held_out
}

fn is_unique(piece: &[u32], texts: &[Vec<u32>]) -> bool {
    let ending = &piece[piece.len().saturating_sub(ENDING)..];
    let windows = texts.iter().flat_map(|text| text.windows(ending.len()));
    windows.filter(|&window| window == ending).nth(1).is_none()
}

#[cfg(test)]
mod tests {
    use rand::{Rng, SeedableRng};

    use super::*;

    #[test]
    fn each_token_is_either_calibrated_on_or_held_out() {
        let mut random = rand_chacha::ChaCha8Rng::seed_from_u64(0);
        for round in 0..200 {
            let bos = (round % 2 == 0).then_some(0);
            let mut ids = 1..;
            let longest = [9, 300, 4000][round % 3];
            let lengths =
                Vec::from_iter((0..1 + round % 17).map(|_| random.random_range(1..longest)));
            let text = |length| Vec::from_iter(ids.by_ref().take(length));
            let mut texts = Vec::from_iter(lengths.iter().copied().map(text));
            let all = texts.concat();

            let held_out = hold_out(&mut texts, bos).concat();
            let mut found = [texts.concat(), held_out.clone()].concat();
            found.retain(|&id| id != 0);
            found.sort_unstable();
            assert_eq!(found, all);
            let held = held_out.iter().filter(|&&id| id != 0).count();
            let most = (all.len() / ONE_IN).min(MOST_TOKENS);
            assert!(
                held <= most && (most < 100 || 2 * held >= most),
                "{lengths:?}: {held}"
            );
        }
    }

    #[test]
    fn a_repeat_is_never_held_out() {
        let repeated = Vec::from_iter(0..60);
        let mut texts = vec![repeated.clone(); 20];
        assert_eq!(hold_out(&mut texts, None), Vec::<Vec<u32>>::new());
        let own = Vec::from_iter(100..160);
        texts.insert(7, own.clone());
        assert_eq!(hold_out(&mut texts, None), [own]);
        assert_eq!(texts, vec![repeated; 20]);
    }
}
